"""A scatter in place is fused only where that writes no more than eager does."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import thunderlite
from tests.support import jit
from tests.triton_executor.checking import check, left_to_torch


def assigned(t, index, value):
    t[index] = value
    return t


def operands(device):
    return torch.randn(3, 4, device=device), torch.tensor([4, 0, 2], device=device)


@pytest.mark.parametrize(
    "fn, kernels",
    [
        (lambda x, i: x.new_zeros(5, 4).index_add_(0, i, x.sin()), 2),
        (lambda x, i: x.new_ones(5, 4).index_copy_(0, i, x.sin()), 2),
        (lambda x, i: torch.full((3, 5), 0.1, device=x.device).scatter_(1, i[:, None], 0.9), 1),
        (lambda x, i: torch.zeros_like(x).index_fill_(1, i - 1, 2), 2),
        (lambda x, i: assigned(x.new_zeros(5, 4), i, x * 2), 2),
        (lambda x, i: assigned(x.new_zeros(5, 4), i, 1.5), 2),
    ],
)
def test_the_scatter_takes_the_place_of_the_filling(fn, kernels, device):
    check(fn, *operands(device), kernels=kernels)


def test_equal_fillings_are_not_stored_and_copied(device):
    def fn(x, i):
        first, second = x.new_zeros(5, 4), x.new_zeros(5, 4)
        product = first.index_add_(0, i, x)[:3] @ x.t() @ x
        return second.index_add_(0, i, product)

    kernels = check(fn, *operands(device), left=["mm"])
    fills = [s for k in kernels if "atomic_add" not in (s := k.get_kernel_source())]
    assert fills and not any("tl.load" in source for source in fills)


def test_later_writes_and_views_see_the_result(device):
    def fn(x, i):
        out = x.new_zeros(5, 4)
        out.index_add_(0, i, x)
        row = out[4]
        out.index_add_(0, i, x * 2)
        row.mul_(3)
        return out, row

    check(fn, *operands(device), left=["index_add_"])


def earlier_view(x, i):
    out = x.new_zeros(5, 4)
    row = out[4]
    return out.index_add_(0, i, x), row + 1


def earlier_read(x, i):
    out = x.new_ones(5, 4)
    return out * 2, out.index_add_(0, i, x)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: x.index_add_(0, i % 3, x.sin()),
        lambda x, i: (x @ x.t() @ x).index_add_(0, i % 3, x.sin()),
        earlier_view,
        earlier_read,
    ],
)
def test_other_scatters_stay_in_place(fn, device):

    x, i = operands(device)
    jitted = jit(fn, executors=["triton"])
    torch.testing.assert_close(jitted(x.clone(), i), fn(x.clone(), i))
    assert "index_add_" in left_to_torch(jitted) and thunderlite.last_kernels(jitted)


def test_gradients(device):
    def fn(x, i):
        return assigned(x.new_zeros(5, 4), i, x.sin()).cos() * x.new_ones(5, 4).index_add_(0, i, x)

    (x, i), jitted = operands(device), jit(fn, executors=["triton"])
    x.requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(f(x, i).sum(), x) for f in (jitted, fn)))
    assert not left_to_torch(jitted)


def test_sizes_that_depend_on_data(device):
    def fn(x, mask):
        (rows,) = mask.nonzero(as_tuple=True)
        picked = x[rows]
        ones = picked.new_ones(rows.shape[0] + 1, 4).index_add_(0, rows * 0, picked)
        return torch.zeros_like(x).index_copy_(0, rows, picked.sin()), ones

    x, jitted = torch.randn(6, 4, device=device), jit(fn, executors=["triton"])
    for count in (3, 5, 2, 1, 0, 4):
        mask = torch.arange(6, device=device) < count
        torch.testing.assert_close(jitted(x, mask), fn(x, mask))
    assert left_to_torch(jitted) <= {"nonzero"} and thunderlite.last_kernels(jitted)


@pytest.mark.parametrize("executors", [[], ["triton"]], ids=str)
def test_in_a_checkpoint(executors, device):
    def inner(x, i):
        out = x.new_zeros(5, 4).index_add_(0, i, x.sin())
        return assigned(out, out > 0.5, 0.25).cos()

    def fn(x, i):
        return checkpoint(inner, x, i, use_reentrant=False)

    (x, i), jitted = operands(device), jit(fn, executors=executors)
    x.requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(f(x, i).sum(), x) for f in (jitted, fn)))
    assert bool(thunderlite.last_kernels(jitted)) == bool(executors)
