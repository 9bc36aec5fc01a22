"""The programs in `cases/`, on which compilers go wrong, with eager as the oracle.

A case is a function `name(compile, device)`. It wraps something with `compile`, calls it and
returns all that can be observed. It runs once with the identity as `compile`, and once with `jit`.
"""

import importlib
import inspect
import pathlib
import random

import pytest
import torch

import thunderlite
from tests.cases._common import INPUTS

TOLERANCES = {
    torch.float64: (1e-10, 1e-12),
    torch.float32: (1e-4, 1e-5),
    torch.float16: (2e-3, 2e-3),
    torch.bfloat16: (2e-2, 2e-2),
}
CASES = {
    f"{path.stem}.{name}": case
    for path in sorted((pathlib.Path(__file__).parent / "cases").glob("[a-z]*.py"))
    for name, case in vars(importlib.import_module(f"tests.cases.{path.stem}")).items()
    if inspect.isfunction(case)
    and list(inspect.signature(case).parameters) == ["compile", "device"]
}


def observe(case, compile, device):
    random.seed(0)
    torch.manual_seed(0)
    INPUTS.manual_seed(1)
    return case(compile, device)


def assert_equal(got, want, tolerance):
    if isinstance(want, torch.Tensor):
        rtol, atol = (want.dtype in TOLERANCES and (tolerance or TOLERANCES[want.dtype])) or (0, 0)
        torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)
        return
    assert type(got) is type(want)
    if isinstance(want, dict):
        assert_equal(list(got.items()), list(want.items()), tolerance)
    elif isinstance(want, list | tuple):
        for a, b in zip(got, want, strict=True):
            assert_equal(a, b, tolerance)
    else:
        assert got == want


def check_case(name, executor, device):
    case = CASES[name]
    want = observe(case, lambda fn: fn, device)
    got = observe(case, thunderlite.jit(executors=[executor], fullgraph=True), device)
    assert_equal(got, want, getattr(case, "tolerance", None))


@pytest.mark.parametrize("executor", ["torch", "triton"])
@pytest.mark.parametrize("name", CASES)
def test_case(name, executor, device):
    check_case(name, executor, device)
