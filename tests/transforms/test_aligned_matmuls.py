import itertools

import pytest
import torch
import torch.nn.functional as F

import thunderlite
from tests.autograd.checking import agree
from tests.support import assert_same, jit
from thunderlite.transforms import aligned_matmuls


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(aligned_matmuls, "LEAST_PRODUCTS", -(1 << 40))


def integers(*shape, device):
    """Their sums are exact in any order."""
    return torch.randint(-2, 3, shape).to(device, torch.bfloat16)


def matmuls(trace):
    return [op for op in trace.operators() if op.sym.name in ("mm", "addmm")]


def assert_aligned(trace):
    assert matmuls(trace)
    for op in matmuls(trace):
        assert all(max(t.strides) % 8 == 0 for t in (*op.args[-2:], op.output))


@pytest.mark.parametrize("sizes", [(8, 8, 11), (8, 5, 16), (3, 8, 8), (5, 7, 9)])
@pytest.mark.parametrize("flips", list(itertools.product([False, True], repeat=2)))
def test_the_result_and_its_strides_are_eagers(sizes, flips, at_any_size, device):
    def fn(a, b, *biases):
        return a @ b, *(torch.addmm(bias, a, b, beta=2, alpha=-1) for bias in biases)

    m, k, n = sizes
    matrices = integers(m, k, device=device), integers(k, n, device=device)
    args = [t.t().contiguous().t() if flip else t for t, flip in zip(matrices, flips)]
    args += (integers(*shape, device=device) for shape in [(n,), (m, 1), (m, n), ()])
    jitted = jit(fn, executors=["triton"])
    assert_same(jitted(*args), fn(*args), rtol=0, atol=0, check_stride=True)
    assert_aligned(thunderlite.last_traces(jitted)[-1])


def test_a_backward_pads_its_cotangent_once(at_any_size, device):
    def program(wrap):
        x, w = (integers(*s, device=device).requires_grad_() for s in [(2, 4, 8), (11, 8)])
        y = wrap(F.linear)(x, w)
        return y, torch.autograd.grad(y, (x, w), integers(2, 4, 11, device=device))

    backward = thunderlite.last_backward_traces(agree(program, rtol=0, atol=0))[-1]
    assert_aligned(backward)
    assert sum(op.sym.name == "constant_pad_nd" for op in backward.operators()) == 2


def test_a_write_between_two_matmuls_is_seen(at_any_size, device):
    def fn(a, b):
        first = a @ b
        return first, a @ b.add_(1)

    args = integers(8, 8, device=device), integers(8, 3, device=device)
    assert_same(jit(fn, executors=["triton"])(*(t.clone() for t in args)), fn(*args))


@pytest.mark.parametrize("executor, is_padded", [("triton", True), ("torch", False)])
def test_only_generated_kernels_pad(executor, is_padded, at_any_size, device):
    jitted = jit(torch.mm, executors=[executor])
    jitted(integers(8, 8, device=device), integers(8, 3, device=device))
    (op,) = matmuls(thunderlite.last_traces(jitted)[-1])
    assert op.output.shape == (8, 8 if is_padded else 3)


def test_small_matmuls_stay(device):
    jitted = jit(torch.mm, executors=["triton"])
    jitted(integers(64, 64, device=device), integers(64, 63, device=device))
    assert thunderlite.last_kernels(jitted) == []
