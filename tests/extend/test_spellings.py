"""Executors and `replace_symbol` find a function however it is spelled, and call theirs alike."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.extend.checking import Counting
from tests.support import assert_same, jit
from tests.transforms.hooks import Before
from thunderlite.transforms import replace_symbol

aten = torch.ops.aten
X = torch.linspace(-1, 2, 16).view(4, 4)

# What is replaced, the program, and a replacement that gives the negative.
CALLS = {
    "method": (torch.matmul, lambda x: x.matmul(x), lambda a, b: -(a @ b)),
    "function": (torch.Tensor.mul, lambda x: torch.mul(x, 3), lambda a, b: -3 * a),
    "functional": (F.relu, lambda x: x.relu(), lambda x, inplace: -x.clamp(min=0)),
    "module": (torch.softmax, nn.Softmax(0), lambda x, dim: -x.log_softmax(dim).exp()),
    "operator": (aten.linear, lambda x: F.linear(x, x), lambda x, w, bias: -x @ w.t()),
    "spare_keyword": (F.gelu, nn.GELU(), lambda x: -x * (1 + torch.erf(x * 0.5**0.5)) / 2),
}


@pytest.mark.parametrize("by_executor", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_it_is_found(name, by_executor):
    target, program, fn = CALLS[name]

    def checker(x, *rest):
        return x.size(-1) == 4 and x.dim() == 2 and x.is_contiguous() and not x.is_cuda

    if by_executor:
        jitted = jit(program, executors=[Counting(target, fn, checker=checker)])
    else:
        edit = Before(lambda trace: replace_symbol(trace, target, fn, checker=checker))
        jitted = jit(program, transforms=[edit])
    assert_same(jitted(X), -program(X))


@pytest.mark.parametrize(
    "target, program",
    [
        (torch.where, lambda x: x.where(x > 0, -x)),
        (torch.flip, lambda x: x.flip(0)),
        (torch.softmax, lambda x: F.softmax(x, 0, 3, torch.float64)),
    ],
)
def test_arguments_that_would_mean_something_else_are_not_handed_over(target, program):
    executor = Counting(target)
    assert_same(jit(program, executors=[executor])(X), program(X))
    assert executor.calls == 0


def test_a_keyword_that_matters_is_not_dropped():
    jitted = jit(nn.GELU("tanh"), executors=[Counting(F.gelu, lambda x: F.gelu(x))])
    with pytest.raises(TypeError, match="approximate"):
        jitted(X)
