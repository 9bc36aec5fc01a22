import pytest
import torch
import torch.nn.functional as F

import thunderlite
from tests.support import assert_same, jit, verify_all
from thunderlite.transforms import folded_sums


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(folded_sums, "LEAST_ELEMENTS", 0)


def given(device):
    """Whole numbers, whose sums are exact in any order."""
    shapes = (2, 3, 8), (8, 8), (8, 8), (8,)
    return [torch.randint(-3, 4, shape).to(device, torch.float32) for shape in shapes]


def matmuls(trace):
    return [op.sym.name for op in trace.operators() if "mm" in op.sym.name]


def residuals(x, w, v, b):
    h = x * 2
    h = h + F.linear(h.sign(), w)
    return h + F.linear(h.relu(), v)


def operand_written_before_the_sum(x, w, v, b):
    first, second = x @ w, x @ v
    x.cumsum_(0)
    return first + second


def operand_taken_by_an_earlier_sum(x, w, v, b):
    h = x @ v
    early = h @ w
    return h + x @ w, early + b


def operand_taken_between_two_products(x, w, v, b):
    h = x @ v
    early = h @ w
    return (h + x @ w) @ v + early


PROGRAMS = {
    "products": (lambda x, w, v, b: x @ w + x @ v + x @ v.t(), ["mm", "addmm_", "addmm_"]),
    "residuals": (residuals, ["addmm_", "addmm_"]),
    "a bias": (lambda x, w, v, b: (b + x @ w) @ v, ["addmm", "mm"]),
    "a bias in a kernel that runs anyway": (lambda x, w, v, b: (x @ w + b).relu(), ["mm"]),
    "the caller's tensor": (lambda x, w, v, b: x + x @ w, ["mm"]),
    "a value that is never stored": (lambda x, w, v, b: x * 2 + x @ w, ["mm"]),
    "an addend that is the operand": (lambda x, w, v, b: (h := x @ v) + h @ w, ["mm", "mm"]),
    "one product twice": (lambda x, w, v, b: (h := x @ v) + h, ["mm"]),
    "both returned": (lambda x, w, v, b: ((y := x @ w), (z := x @ v), y + z), ["mm", "mm"]),
    "a view returned": (lambda x, w, v, b: ((y := x @ w)[0], y + x @ v), ["mm", "mm"]),
    "an addend read later": (lambda x, w, v, b: ((y := x @ w) + x @ v) * y, ["mm", "mm"]),
    "a factor": (lambda x, w, v, b: torch.add(x @ w, x @ v, alpha=2), ["mm", "mm"]),
    "a broadcast": (lambda x, w, v, b: x[0] @ w + x @ v, ["mm", "mm"]),
    "a transposed product": (lambda x, w, v, b: (w @ v).t() + (v @ w).t(), ["mm", "mm"]),
    "an operand that is written": (operand_written_before_the_sum, ["mm", "mm"]),
    "an operand that a sum takes": (operand_taken_by_an_earlier_sum, ["mm", "mm", "addmm_"]),
    "an operand that a sum takes, and a residual": (
        operand_taken_between_two_products,
        ["mm", "mm", "addmm_", "addmm_"],
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name, device):
    fn, expected = PROGRAMS[name]
    jitted, args = jit(fn, executors=["triton"]), given(device)
    ours, theirs = ([t.clone() for t in args] for _ in range(2))
    for _ in range(4):
        assert_same((jitted(*ours), ours), (fn(*theirs), theirs), rtol=0, atol=0, check_stride=True)
    verify_all(jitted)
    assert matmuls(thunderlite.last_traces(jitted)[-1]) == expected


def test_the_gradients_of_siblings_add_up_in_place(device):
    def fn(x, w, v, b):
        h = x * b
        return (y := h @ w) + h @ v * y

    def gradients(run):
        own = [t.clone().requires_grad_() for t in args]
        return torch.autograd.grad(run(*own).sum(), own)

    jitted, args = jit(fn, executors=["triton"]), given(device)
    assert_same(gradients(jitted), gradients(fn), rtol=0, atol=0)
    assert "addmm_" in matmuls(thunderlite.last_backward_traces(jitted)[-1])


def test_what_a_backward_needs_is_kept(device):
    def fn(x, w, v, b):
        y = x @ w
        return y.square().sum() * 1, y + x @ v

    def gradients(run):
        own = [t.clone().requires_grad_() for t in args[:3]]
        return torch.autograd.grad(sum(t.sum() for t in run(*own, None)), own)

    args = given(device)
    assert_same(gradients(jit(fn, executors=["triton"])), gradients(fn), rtol=0, atol=0)
