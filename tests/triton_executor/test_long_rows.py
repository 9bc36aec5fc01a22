"""The reductions of training: long rows, the gradient of a loss, and sums of columns."""

import math
import re

import pytest
import torch

from tests.ops.recording import record
from tests.triton_executor.checking import check
from tests.triton_executor.test_compiling import assert_all_compile, empty, sources
from thunderlite.fusion import coalescing, splitting
from thunderlite.fusion.scheduler import schedule
from thunderlite_triton import compiler
from thunderlite_triton.printer import print_kernel

aten = torch.ops.aten
WIDE_LOAD = r"ld\.global\S*\.v4|cp\.async\S*global.*0x10"
ODD = 32768 + 8192 + 3


def kernels_of(fn, *args):
    return schedule(record(fn, *args)).kernels


@pytest.mark.parametrize("fn", [torch.softmax, torch.log_softmax, torch.logsumexp])
@pytest.mark.parametrize("width", [ODD, ODD + 13])
def test_online_sums_at_their_edges(fn, width, device, monkeypatch):
    monkeypatch.setattr(splitting, "part_count", lambda nest: 1)
    x = torch.randn(8, width, dtype=torch.float32, device=device)
    x[0] += torch.linspace(-300, 300, width, device=device)
    x[1, :-1] = x[2] = -math.inf
    x[3, 9000], x[4, 1] = math.inf, math.nan
    x[5] = torch.finfo(x.dtype).min
    x[6] += 1e4
    (kernel,) = check(
        lambda x: fn(x, 1), x, kernels=1, rtol=1e-5, atol=1e-5 * (fn != torch.softmax) + 1e-12
    )
    passes = kernel.get_kernel_source().count("for start in")
    assert passes == (1 if fn is torch.logsumexp else 2)


def test_online_sums_of_columns_and_of_doubles(device):
    x = torch.randn(300, 5, dtype=torch.float64, device=device) * 30
    check(lambda x: (x.softmax(0), x.argmax(0)), x, kernels=1)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32])
@pytest.mark.parametrize("width", [ODD, ODD + 5, 16384 + 8192 + 16])
def test_unaligned_rows_are_covered_once(dtype, width, device):
    def fn(x, bias):
        row = x[:, 1:] + bias[1:]
        return row.argmax(1), row - row.sum(1, keepdim=True), x[:, 1:].add_(1)

    x = torch.randint(-50, 50, (4, width + 1), dtype=dtype, device=device)
    check(fn, x, x[0].clone(), exact=True)


@pytest.mark.parametrize("width", [1001, 8192 + 16, 8192 + 2048 + 7])
def test_pointwise_work_on_long_rows(width, device):
    x, scale = torch.randn(2, 3, width, device=device), torch.randn(3, 1, device=device)
    (kernel,) = check(lambda x, scale: x * scale, x, scale, kernels=1, exact=True)
    assert "XBLOCK: tl.constexpr = 1\n" in kernel.get_kernel_source()


@pytest.mark.parametrize("off", [0.0, 0.25, math.inf])
def test_a_one_hot_sum_needs_no_loop(off, device):
    def fn(x, target, slope):
        is_target = torch.arange(x.shape[1], device=x.device) == target
        return x * torch.where(is_target, slope, off).sum(1, keepdim=True)

    target = torch.tensor([[0], [39], [40], [-1], [7]], device=device)
    args = torch.randn(5, 40, device=device), target, torch.randn(5, 1, device=device)
    (kernel,) = check(fn, *args, kernels=1)
    assert "tl.sum" not in kernel.get_kernel_source()


def loss_gradient(logits, target, one):
    scores = logits.float().log_softmax(1)
    grad = aten.nll_loss_backward(one, scores, target, None, 1, -100, one)
    return aten._log_softmax_backward_data(grad, scores, 1, torch.float32).to(logits.dtype)


def test_the_gradient_of_cross_entropy(device):
    target = torch.tensor([3, -100, ODD - 1], device=device)
    logits, one = torch.randn(3, ODD, device=device), torch.ones((), device=device)
    check(loss_gradient, logits, target, one, kernels=3, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("rows, width", [(8192, 50257), (4096, 128256)])
def test_a_large_loss_reads_wide_and_seldom(rows, width):
    args = empty(rows, width), empty(rows, dtype=torch.int64), empty(dtype=torch.float32)
    *_, backward = sources(loss_gradient, *args)
    (forward,) = sources(lambda x: x.float().logsumexp(1), args[0])
    assert [k.text.count("for start in") for k in (forward, backward)] == [1, 2]
    one, other = compiler.ptx_of([forward, backward])
    assert re.search(WIDE_LOAD, one) and re.search(WIDE_LOAD, other)
    assert "st.global.v4" in other


def norm_gradients(grad, x, center, scale, weight):
    shape = x.shape[1:]
    return aten.native_layer_norm_backward(
        grad, x, shape, center, scale, weight, weight, [True] * 3
    )


@pytest.mark.parametrize("rows, width", [(8192, 768), (4096, 2048)])
def test_gradients_of_weights_share_a_wide_pass(rows, width):
    shapes = (rows, width), (rows, width), (rows, 1), (rows, 1), (width,)
    args = [empty(*shape, dtype=torch.float32) for shape in shapes]
    both, of_parts = kernels_of(norm_gradients, *args)
    assert (both.r.size, len(both.folds), len(of_parts.stores)) == (width, 2, 2)
    scratch = sum(store.buffer.nbytes for store in both.folds)
    assert print_kernel(both).blocks >= 256 and scratch <= args[0].nbytes / 8
    assert_all_compile(sources(norm_gradients, *args))


def test_a_value_for_each_row_leaves_a_column_sum_coalesced():
    args = empty(4096, 2048), empty(4096, 2048), empty(4096, 1, dtype=torch.float32)
    first, _ = kernels_of(lambda g, x, scale: (g * x * scale).sum(0), *args)
    assert coalescing.reduces_columns(first)


@pytest.mark.parametrize("rows, width", [(8192, 128), (4200, 70)])
def test_split_column_sums(rows, width, device):
    def fn(g, x, scale):
        return (g * x * scale).sum(0), g.sum(0)

    g, x = torch.randint(-9, 9, (2, rows, width), device=device).float()
    check(fn, g, x.clone(), x[:, :1].clone(), kernels=2, exact=True)


def test_squares_around_another_center_than_the_mean_keep_an_infinity(device):
    def fn(x):
        return (x - x.mean(1, keepdim=True).clamp(-1, 1)).square().sum(1)

    x = torch.randn(2, 50000, device=device)
    x[0, 7] = torch.inf
    check(fn, x)


def test_a_fold_with_a_scale_for_each_sample(device):
    def fn(x, scale):
        y = x * scale
        return y.sum(-1), y.sum((0, 1))

    x, scale = (torch.randint(-9, 10, s, device=device).float() for s in ((9, 16, 64), (9, 1, 1)))
    assert "acc" in check(fn, x, scale, exact=True)[0].get_kernel_source()


@pytest.mark.parametrize("dim", [0, 1])
def test_a_reduction_that_a_constant_makes_needless(device, dim):
    def fn(x, a):
        mask = torch.ones(3, dtype=torch.bool, device=x.device)
        return mask, torch.where(mask, a, x.sum(dim))

    x, a = torch.randn(3000, 3, device=device), torch.randn(3, device=device)
    x = x.t().contiguous() if dim else x
    check(fn, x, a, exact=True)
    check(lambda x, a: (*fn(x, a), x * 2, a.add_(1)), x, a, exact=True)
