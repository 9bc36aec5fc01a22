"""Each shape of kernel gives eager's values: at any tiling, and at the edges of its masks."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import thunderlite
from tests.triton_executor.checking import check
from tests.triton_executor.test_compiling import assert_all_compile
from thunderlite.fusion import folding, splitting
from thunderlite_triton import bodies, compiler, tiling
from thunderlite_triton.tiling import Tiling

aten = torch.ops.aten


def integers(*shape, device, dtype=torch.int32):
    return torch.randint(-50, 50, shape, device=device).to(dtype)


@pytest.fixture
def tiled(monkeypatch):
    """Sets the tiling of the kernels that reduce long rows, so that small tensors reach it."""

    def set_to(chosen):
        def choose(nest):
            is_long = nest.r is not None and nest.r.size > 40
            return chosen(nest) if is_long else tiling.choose_tiling(nest)

        monkeypatch.setattr(bodies, "choose_tiling", choose)

    return set_to


def held(x, inner, aligns):
    return lambda nest: Tiling(x, inner, 2, -(-nest.r.size // inner), aligns=aligns)


def looped(x, inner, aligns):
    return lambda nest: Tiling(x, inner, 2, 0, aligns=aligns)


TILINGS = [make(x, 32, aligns) for make in (held, looped) for x in (1, 4) for aligns in (0, 1)]


@pytest.mark.parametrize("width", [96, 97, 103, 131])
@pytest.mark.parametrize("chosen", TILINGS)
def test_rows_are_covered_once(chosen, width, tiled, device):
    def fn(x, bias, index):
        row = x[:, 1:] + bias[1:] * bias[index]
        return row.argmax(1), row - row.sum(1, keepdim=True), x[:, 1:].add_(1)

    tiled(chosen)
    x = integers(6, width + 1, device=device, dtype=torch.int16)
    check(fn, x, x[0].clone(), torch.randint(-width, width, (width,), device=device), exact=True)


@pytest.mark.parametrize("parts", [1, 3, 7])
@pytest.mark.parametrize("width", [96, 131])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("aligns", [False, True])
def test_online_sums_in_loops_and_in_parts(aligns, dim, width, parts, tiled, monkeypatch, device):
    def fn(x, y):
        norm = (y - y.mean(dim, keepdim=True)) / y.std(dim, keepdim=True)
        return x.softmax(dim), x.logsumexp(dim), y.var(dim), y.mean(dim), norm

    tiled(lambda nest: Tiling(2, 32, 1, int(not nest.reduces), aligns=aligns))
    monkeypatch.setattr(splitting, "part_count", lambda nest: parts)
    x, y = torch.randn(2, 9, width, device=device)
    x[0] += torch.linspace(-300, 300, width, device=device)
    x[1, :-1] = x[2] = x[7, 1:] = -math.inf
    x[3, 50], x[4, 1], x[5] = math.inf, math.nan, torch.finfo(x.dtype).min
    y[1, -1], y[2, 0], y[3] = math.inf, math.nan, y[3] * 1e15
    x, y = (t if dim else t.t().contiguous() for t in (x, y))
    kernels = check(fn, x, y, rtol=1e-5, atol=1e-5)
    if width == 131 and parts != 7:
        assert_all_compile([kernel.source for kernel in kernels])


@pytest.mark.parametrize("shape, dim", [((3, 40003), 1), ((2, 70001), 1), ((5000, 9), 0)])
def test_a_large_mean_does_not_cancel_a_variance(shape, dim, device):
    x = torch.randn(shape, device=device) + 1e4
    jitted = thunderlite.jit(lambda x: x.var(dim), executors=["triton"], fullgraph=True)
    torch.testing.assert_close(jitted(x), x.double().var(dim).float(), rtol=1e-4, atol=0)
    assert (
        sum(k.get_kernel_source().count("for start") for k in thunderlite.last_kernels(jitted)) == 1
    )


@pytest.mark.parametrize("parts", [2, 5])
def test_a_split_kernel_reads_before_it_writes(parts, monkeypatch, device):
    def fn(x, running):
        first = x - x.amax(1, keepdim=True) + running[:, None]
        total = first.sum(1, dtype=x.dtype)
        x.copy_(first * total[:, None] + running[:, None])
        running.add_(total)
        return first.argmin(1)

    monkeypatch.setattr(splitting, "part_count", lambda nest: parts)
    check(fn, integers(3, 301, device=device), integers(3, device=device), exact=True)


@pytest.mark.parametrize("shape, dim", [((2, 150001), 1), ((9001, 24), 0), ((200003,), 0)])
def test_split_sums_repeat_bit_for_bit(shape, dim, device):
    x = torch.randn(shape, device=device)
    kernels = check(lambda x: x.sum(dim), x, kernels=2, rtol=1e-4, atol=1e-3)
    assert not any("atomic" in kernel.get_kernel_source() for kernel in kernels)
    jitted = thunderlite.jit(lambda x: x.sum(dim), executors=["triton"], fullgraph=True)
    assert torch.equal(jitted(x), jitted(x))


def test_a_split_sum_reads_no_weight_past_the_last_row(device):
    args = integers(61, 4112, device=device), integers(61, 1, device=device)
    check(lambda x, weight: (x * weight).sum(), *args, kernels=2, exact=True)


@pytest.mark.parametrize("rows, width", [(64, 256), (70, 131), (37, 768), (130, 7)])
def test_rows_and_columns_in_one_pass(rows, width, device):
    def fn(g, x, weight):
        weighted = g * weight
        along = (weighted * x).sum(1, keepdim=True, dtype=x.dtype)
        return weighted - x * along, (g * along).sum(0, dtype=x.dtype), (x - 60).amax(0)

    g, x = integers(2, rows, width, device=device)
    first, _ = check(fn, g, x.clone(), integers(width, device=device), kernels=2, exact=True)
    assert first.get_kernel_source().count("tl.load(in0") == first.get_kernel_source().count(
        "tl.store(out0"
    )
    assert "for xstart" in first.get_kernel_source()


def test_a_fold_that_cannot_join_the_rows(device):
    def fn(x):
        centered = x - x.amax(0)
        return centered.sum(1), (centered - centered.amin(1, keepdim=True)).sum(0)

    check(fn, integers(100, 33, device=device), exact=True)


def test_folds_stop_at_the_registers_of_a_block(monkeypatch, device):
    def fn(x):
        row = x.sum(1, keepdim=True)
        return row, *((x * (row + i)).sum(0) for i in range(5))

    monkeypatch.setattr(folding, "part_count", lambda stage: 2)
    kernels = check(fn, integers(5, 8192, device=device, dtype=torch.int64), exact=True)
    totals = [k.get_kernel_source().count("acc") for k in kernels]
    assert sum(map(bool, totals)) > 1


@pytest.mark.parametrize("length", [2, 4, 8, 24])
def test_nested_small_reductions(length, device):
    def fn(a, b):
        distances = ((a - b) ** 2).sum(-1)
        return distances.amax(1), (distances * 2 + 1).argmin(1)

    a, b = integers(9, 1, length, device=device), integers(1, 50, length, device=device)
    check(fn, a, b, kernels=1, exact=True)


def test_a_nested_reduction_under_padding(device):
    def fn(x):
        return F.pad(x.amax(2).flip(1), (2, 1), value=3).sum(1)

    check(fn, integers(5, 20, 3, device=device), kernels=1, exact=True)


@pytest.mark.parametrize("dim", [0, 1])
def test_producers_write_straight_into_a_cat(dim, device):
    def fn(a, b):
        return torch.cat([a.softmax(1), F.layer_norm(b, (40,)), a], dim)

    a, b = torch.randn(2, 30, 40, device=device)
    check(fn, a, b.clone(), kernels=1)
    assert thunderlite.count_bytes(fn, a, b.clone()).total == 5 * a.nbytes


def test_a_cat_that_is_read_again_waits_for_all_pieces(device):
    def fn(x):
        joined = torch.cat([x - x.amax(1, keepdim=True), *(x[:, :i] * i for i in range(1, 6))], 1)
        return joined, joined.flip(1) + 1, joined.sum(1)

    check(fn, integers(7, 20, device=device), exact=True)


def test_a_cat_keeps_channels_last(device):
    x = integers(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    check(lambda x: torch.cat([x * i for i in range(6)], 1), x, kernels=1, exact=True)


@pytest.mark.parametrize("sizes", [(5, 1024, 1, 3000, 48), (300_001, 7, 4096), (33,) * 100])
def test_many_tensors_in_one_launch(sizes, device):
    def fn(rate, *tensors):
        for x, y in zip(tensors[::2], tensors[1::2]):
            x.mul_(rate).add_(y)

    tensors = [integers(n, device=device) for n in sizes for _ in range(2)]
    kernels = check(fn, torch.tensor(3, device=device), *tensors, kernels=1, exact=True)
    assert_all_compile([kernel.source for kernel in kernels])


def test_a_batch_moves_16_bytes_at_a_time_and_takes_unaligned_tensors(device):
    def fn(*tensors):
        return [x * 2 for x in tensors]

    memory = integers(1 << 19, device=device)
    for starts in ((0, 8, 64), (0, 3, 64)):
        tensors = [memory[start : start + 100_000 + 8 * i] for i, start in enumerate(starts)]
        (kernel,) = check(fn, *tensors, kernels=1, exact=True)
    (ptx,) = compiler.ptx_of([kernel.source])
    assert set(re.findall(r"(?:ld|st)\.global\.\w+", ptx)) == {"ld.global.v4", "st.global.v4"}


def test_different_small_kernels_share_a_launch(device):
    def fn(a, b, c, index):
        return a + 1, b.t() * b[0, 0], c[index], (b * 2).amax(1), c.amin(1)

    args = (integers(*shape, device=device) for shape in ((7,), (90, 80), (5, 100)))
    kernels = check(fn, *args, torch.tensor([4, -1], device=device), kernels=1, exact=True)
    assert_all_compile([kernel.source for kernel in kernels])


def test_a_batch_keeps_the_order_of_reads_and_writes(device):
    def fn(a, b, c):
        first = a.flip(0) + 1
        b.copy_(first.flip(0)[:5] * 2)
        second = c.flip(0) + 1
        a.add_(1)
        c.copy_(b.sum() + c)
        return first, second

    check(fn, *(integers(n, device=device) for n in (9, 5, 300)), exact=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fn", [torch.sin, torch.cos])
def test_sine_and_cosine_of_every_16_bit_number(fn, dtype, device):
    x = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    jitted = thunderlite.jit(lambda x: (fn(x), fn(x[20000])), executors=["triton"], fullgraph=True)
    (got, one), want = jitted(x), fn(x.double()).to(dtype)
    assert "half_" in thunderlite.last_kernels(jitted)[0].get_kernel_source()
    assert torch.equal(got.isnan(), want.isnan()) and one == got[20000]
    # Only a result at the very middle between two numbers may round the other way.
    apart = (got.view(torch.int16).int() - want.view(torch.int16).int())[~want.isnan()].abs()
    assert apart.max() <= 1 and apart.sum() <= 16
