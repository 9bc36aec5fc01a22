"""Operator executors get their calls whole, whatever the passes would make of them."""

import pytest
import torch
import torch.nn.functional as F

import thunderlite
from tests.support import assert_same, check, jit, verify_all
from thunderlite.extend import OperatorExecutor
from thunderlite.transforms import remove_context_manager_prims


class Spy(OperatorExecutor):
    """Replaces a function, by default with itself, and notes the dtypes that it is given."""

    def __init__(self, replaces, fn=None, name="spy"):
        super().__init__(name)
        self.calls = []

        def spy(*args, **kwargs):
            self.calls.append([x.dtype for x in args if torch.is_tensor(x)])
            return (fn or replaces)(*args, **kwargs)

        self.register_operator("spy", fn=spy, replaces=replaces)


def assert_same_with_one_seed(jitted, fn, *args):
    results = []
    for run in (jitted, fn):
        torch.manual_seed(0)
        copies = [x.clone() for x in args]
        results.append((run(*copies), copies))
    assert_same(*results)
    verify_all(jitted)


@pytest.mark.parametrize(
    "replaced, fn",
    [
        (F.rms_norm, lambda x: F.rms_norm(x, (4,)) + 1),
        (F.dropout, lambda x: F.dropout(x, 0.5) + 1),
        (F.silu, lambda x: F.silu(x * 2, inplace=True) + 1),
        (F.silu, lambda x: F.silu(x.mul_(2)[1:], inplace=True).sum() + x),
        (torch.Tensor.add_, lambda x: x.mul_(2).add_(1).mul_(3)),
        (torch.ops.aten.add_.Tensor, lambda x: x.mul_(2).add_(1).mul_(3)),
    ],
)
def test_a_call_that_writes_is_replaced_ahead_of_a_fuser(replaced, fn, device):
    spy = Spy(replaced)
    jitted = jit(fn, executors=[spy, "triton"])
    assert_same_with_one_seed(jitted, fn, torch.randn(4, 4, device=device))
    assert len(spy.calls) == 1


@pytest.mark.parametrize(
    "replaced, fn, calls",
    [
        (F.rms_norm, lambda x: F.rms_norm(x, (4,)), 0),
        (F.silu, lambda x: F.silu(x * 2, inplace=True), 0),
        (F.dropout, lambda x: F.dropout(x, 0.5), 1),
    ],
)
def test_a_fuser_that_comes_first_wins_only_what_it_takes_whole(replaced, fn, calls, device):
    spy = Spy(replaced)
    jitted = jit(fn, executors=["triton", spy])
    assert_same_with_one_seed(jitted, fn, torch.randn(4, 4, device=device))
    assert len(spy.calls) == calls


def test_an_earlier_executor_that_wants_an_operator_wins_the_call():
    part, whole = Spy(torch.ops.aten.mm.default, name="part"), Spy(F.linear)
    check(F.linear, torch.randn(2, 3), torch.randn(4, 3), calls=1, executors=[part, whole])
    assert (len(part.calls), len(whole.calls)) == (1, 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("fuser_first", [False, True])
def test_a_replacement_runs_under_the_programs_autocast(dtype, fuser_first, device):
    def fn(x):
        with torch.autocast(device, dtype):
            y = F.linear(x, x)
        return y * 2, F.linear(x, x)

    spy = Spy(F.linear)
    executors = ["triton", spy] if fuser_first else [spy, "triton"]
    check(fn, torch.randn(4, 4, device=device), calls=1, executors=executors)
    assert spy.calls == [[torch.float32] * 2] * 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_replacement_runs_under_the_callers_autocast(dtype, device):
    def fn(x):
        with torch.autocast(device, enabled=False):
            full = F.linear(x, x)
        return full, F.linear(x, x)

    spy, x = Spy(F.linear), torch.randn(4, 4, device=device)
    with torch.autocast(device, dtype):
        jitted = check(fn, x, calls=1, executors=[spy])
        assert len(spy.calls) == 2
        again = remove_context_manager_prims(thunderlite.last_traces(jitted)[-1])
        assert_same(again.python_callable()(x), fn(x), rtol=0, atol=0)


def test_a_replacement_that_ignores_autocast_gives_the_calls_dtype(device):
    def fn(x):
        with torch.autocast(device, torch.bfloat16):
            return F.linear(x, x) + 1

    spy = Spy(F.linear, lambda x, weight: (x[:, None] * weight).sum(-1))
    check(fn, torch.randint(4, (4, 4), device=device).float(), executors=[spy, "triton"])
    assert spy.calls


def test_a_function_of_torch_is_replaced_behind_its_functional_wrapper():
    def fn(x):
        return torch.nn.functional.relu(x + 1, inplace=False), F.relu(x * 2, inplace=True)

    spy = Spy(torch.relu)
    check(fn, torch.randn(4), calls=1, executors=[spy])
    assert len(spy.calls) == 1
