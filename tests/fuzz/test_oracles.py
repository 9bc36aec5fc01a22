"""The fuzzers find faults that are put in their way, and pass what only rounds differently."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import thunderlite
from tests.fuzz import index_programs, python_oracle, tensor_oracle
from tests.fuzz.rounding import OtherRounding
from tests.fuzz.search import Script, search
from thunderlite.fusion import intervals


def judge(monkeypatch, fn, stand_in, dtype=torch.float32, grad=None):
    """Checks `fn` as if `jit` had made `stand_in` of it."""
    monkeypatch.setattr(thunderlite, "jit", lambda fn, **options: stand_in)
    monkeypatch.setattr(thunderlite, "last_kernels", lambda jitted: [])

    def inputs(tensor, n, m, k):
        return [tensor((n, m), dtype, layout="padded", grad=grad)]

    return tensor_oracle.check(lambda x: [fn(x)], inputs, [(9, 33, 1)])


def write_beside(x):
    x.as_strided([1], [1], x.shape[1]).add_(1)
    return x + 1


@pytest.mark.parametrize(
    ("fn", "wrong", "options", "message"),
    [
        (lambda x: x * 3 + 1, lambda x: (x.double() * 3 + 1).float(), {}, "result 0 differs"),
        (lambda x: x.softmax(1), lambda x: x.softmax(1) * 1.0001, {}, "result 0 differs"),
        (lambda x: x.sum(1), lambda x: x[:, 1:].sum(1), {"dtype": torch.half}, "result 0 differs"),
        (lambda x: x.sin().argmax(1), lambda x: x.argmax(1), {}, "result 0 differs"),
        (lambda x: x + 1, lambda x: (x + 1).t().contiguous().t(), {}, "strides"),
        (lambda x: x[0], lambda x: x[0].clone(), {}, "memory"),
        (lambda x: x * 3, lambda x: x * 3 + 1, {"dtype": torch.int64}, "result 0 differs in 297"),
        (lambda x: x + 1, write_beside, {}, "buffer 0 differs"),
        (lambda x: x.view(-1), lambda x: x.reshape(-1), {}, "exception"),
        (lambda x: x * x, lambda x: x * x.detach(), {"grad": "leaf"}, "gradient 0 differs"),
    ],
)
def test_a_wrong_tensor_fails(fn, wrong, options, message, monkeypatch):
    with pytest.raises(AssertionError, match=message):
        judge(monkeypatch, fn, lambda x: [wrong(x)], **options)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x - x.mean(1, keepdim=True)).sum(1).reciprocal(),
        lambda x: x.softmax(1).sum(1).floor().long(),
        lambda x: x.sin().square() + x.cos().square() == 1,
    ],
)
def test_a_better_rounding_passes(fn, monkeypatch):
    def in_float64(x):
        return [fn(x.double()).to(fn(x).dtype)]

    assert judge(monkeypatch, fn, in_float64) == "compiled"


@pytest.mark.parametrize("attempt", range(10))
def test_runs_with_other_rounding_get_the_same_inputs(attempt):
    def made():
        tensor = tensor_oracle.Inputs("cpu", 0)
        kinds = [(d, k) for d in (torch.float32, torch.int64) for k in (None, "whole", "edges")]
        return [tensor((40,), dtype, values) for dtype, values in kinds]

    with OtherRounding(attempt):
        got = made()
    torch.testing.assert_close(got, made(), rtol=0, atol=0, equal_nan=True)


def test_a_missing_guard_fails(monkeypatch):
    def make(cell):
        return lambda n, *others: n + cell

    monkeypatch.setattr(thunderlite, "jit", lambda fn, **options: lambda n, *others: n + 6)
    python_oracle.check(make, [(True, "w.n += 1")])
    with pytest.raises(AssertionError, match="jitted, call 1, result"):
        python_oracle.check(make, [(True, "pass"), (True, "w.cell.cell_contents += 1")])


def test_a_wrong_range_is_found_and_shrunk(monkeypatch):
    monkeypatch.setitem(intervals._RULES, "sub", intervals._RULES["add"])
    failure = search(index_programs, seed=0, count=100, run=Script.run, shrink_seconds=2)
    assert "'sub'" in failure.script.program or "k.divide" in failure.script.program
    with pytest.raises(AssertionError):
        exec(str(failure), {})


def test_the_command_ends_with_its_totals():
    command = [sys.executable, "-m", "tests.fuzz", "--kind", "index", "--count", "5", "--seed", "0"]
    root = Path(__file__).parents[2]
    output = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout
    assert output.splitlines()[-2].split() == ["all", "5", "0", "0", "0", "0"]


@pytest.mark.parametrize(
    "name", "celu elu hardshrink hardswish hardtanh relu6 selu softshrink".split()
)
def test_the_gradient_at_a_nan_is_that_of_cuda(name, device):
    fn = getattr(torch.nn.functional, name)
    x = torch.full((67,), torch.nan, device=device, requires_grad=True)
    jitted = thunderlite.jit(fn, executors=["triton"], fullgraph=True)
    (got,), (want,) = (torch.autograd.grad(f(x).sum(), x) for f in (jitted, fn))
    # The CPU's scalar loop, which agrees with CUDA, takes the last elements.
    torch.testing.assert_close(got, want[-1].expand(67))
    assert thunderlite.last_kernels(jitted)

    def inputs(tensor, n, m, k):
        return [tensor((n, m), torch.float32, values="edges", grad="leaf")]

    options = {"device": device, "executors": ["triton"]}
    assert tensor_oracle.check(lambda a: [fn(a)], inputs, [(16, 16, 1)], **options) == "kernels"


@pytest.mark.parametrize("first", [torch.sin, lambda a: a.clamp(a, a)])
def test_what_only_eager_saves_may_change_after_a_branch(first, device):
    def fn(a):
        saved = first(a)
        result = a * saved
        if (a > 0).all():
            saved.mul_(2)
        saved[1:].add_(a[1:])
        return [result]

    def inputs(tensor, n, m, k):
        return [tensor((n, m), torch.float32, grad="leaf")]

    a = torch.randn(3, 3, device=device, requires_grad=True)
    jitted = thunderlite.jit(fn, executors=["triton"], fullgraph=True)
    got, want = (torch.autograd.grad(y.sum(), a) for y in (*jitted(a), a * first(a)))
    torch.testing.assert_close(got, want)
    # On a GPU, the oracle passes over a call whose backward raises on the CPU.
    ending = tensor_oracle.check(fn, inputs, [(3, 3, 1)], device=device, executors=["triton"])
    assert ending == ("kernels" if device == "cpu" else "refused")
