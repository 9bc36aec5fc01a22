"""A checker's answer holds for every value that the compiled code is run with."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_same, jit
from thunderlite.extend import OperatorExecutor


@pytest.mark.parametrize(
    "checker, is_used",
    [
        (lambda x: x.shape[0] != 3, False),
        (lambda x: x.numel() <= 4096, False),
        (lambda x: x.ndim == 2 and x.shape[-1] == 4, True),
    ],
)
def test_a_size_from_data(checker, is_used):
    calls, mine = [], OperatorExecutor("mine")
    mine.register_operator(
        "my_gelu", fn=lambda x: calls.append(len(x)) or F.gelu(x), replaces=F.gelu, checker=checker
    )
    jitted, x = jit(lambda x, keep: F.gelu(x[keep]), executors=[mine]), torch.randn(5, 4)
    for count in (2, 3):
        assert_same(jitted(x, torch.arange(5) < count), F.gelu(x[:count]))
    assert calls == [2, 3] * is_used


def test_a_number_from_data():
    mine = OperatorExecutor("mine")
    mine.register_operator(
        "zero", fn=lambda x, k: x * 0, replaces=torch.mul, checker=lambda x, k: k == 0
    )
    jitted = jit(lambda x: torch.mul(x, x.sum().item()), executors=[mine])
    assert [jitted(torch.tensor(value)) for value in (0.0, 2.0)] == [0, 4]
