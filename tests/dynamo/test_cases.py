"""The programs in `cases/` through the backend, which gets right all that Dynamo itself does."""

import functools

import pytest
import torch

from tests.support import FULL
from tests.test_cases import CASES, assert_equal, observe
from thunderlite.dynamo import ThunderliteCompiler


def through(backend, case, device):
    torch.compiler.reset()
    return observe(case, functools.partial(torch.compile, backend=backend), device)


@pytest.mark.parametrize("executor", ["torch", "triton"] if FULL else ["triton"])
@pytest.mark.parametrize("name", list(CASES)[:: 1 if FULL else 11])
def test_case(name, executor, device):
    case = CASES[name]
    tolerance = getattr(case, "tolerance", None)
    want = observe(case, lambda fn: fn, device)
    got = through(ThunderliteCompiler(executors=[executor], fullgraph=True), case, device)
    try:
        assert_equal(got, want, tolerance)
    except AssertionError:
        # Dynamo's guards miss a few changes. Its graphs, run as they are, then set the bar.
        assert_equal(got, through("eager", case, device), tolerance)
