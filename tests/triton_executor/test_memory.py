"""Layouts of inputs and outputs, and writes to inputs."""

import threading

import pytest
import torch

import thunderlite
from tests.ops.recording import record
from tests.triton_executor.checking import check
from thunderlite_triton import executor

LAYOUTS = {
    "transposed": lambda x: x[:12, :12].contiguous().t(),
    "sliced": lambda x: x[::2, 3:15],
    "expanded": lambda x: x[0, :12].expand(12, 12),
    "unaligned": lambda x: x.flatten()[1:145].view(12, 12),
    "overlapping": lambda x: x.flatten()[:23].unfold(0, 12, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_input_strides(device, layout):
    x = LAYOUTS[layout](torch.randn(24, 24, device=device))
    check(lambda x: (x * 2, x.sum(0), x.amax(1), (x + 1).contiguous(), x.flip(1)), x)


def test_channels_last_is_kept(device):
    x = torch.randn(2, 3, 4, 6, device=device).contiguous(memory_format=torch.channels_last)
    check(lambda x: (x.relu() + 1, (x * 2).contiguous(), x.mean((2, 3))), x)


def test_one_kernel_serves_every_alignment(device):
    jitted = thunderlite.jit(lambda x: x * 2 + 1, executors=["triton"], fullgraph=True)
    buffer = torch.randn(1 << 19, device=device).bfloat16()
    for start in (0, 1, 8, 4):
        x = buffer[start : start + (1 << 18)]
        assert torch.equal(jitted(x), x * 2 + 1)
    assert thunderlite.last_kernels(jitted)


def test_launcher_takes_other_strides_than_it_was_made_for(device):
    def fn(x, y):
        x.copy_(x * 2 + y)
        return (y + 1,)

    x, y = torch.randn(2, 5, 5, device=device)
    launch = executor.compile(record(fn, x.clone(), y)).fn
    written = x.t().contiguous().t()
    version = written._version
    (result,) = launch(written, y.t().contiguous().t())
    assert torch.equal(written, x * 2 + y) and written._version > version
    assert torch.equal(result, y + 1) and result.is_contiguous()


def test_update_in_place_is_one_kernel_and_bumps_the_version(device):
    x, y = torch.randn(2, 300, device=device)
    check(lambda x, y: x.mul_(0.5).add_(y), x, y, kernels=1, exact=True)
    target = torch.zeros(8, device=device)
    version = target._version
    thunderlite.jit(lambda x: x.add_(1), executors=["triton"], fullgraph=True)(target)
    assert target._version > version


def swap(a, b):
    kept = a.clone()
    a.copy_(b)
    b.copy_(kept)


def shift(a, b):
    a[:, 1:] = a[:, :-1].clone()


def read_then_write(a, b):
    before = a.t() * b
    a.neg_()
    return before, a.amax(0)


def subtract_own_maximum(a, b):
    a.sub_(a.amax(1, keepdim=True))
    b.sub_(b.amax())


@pytest.mark.parametrize(
    "fn", [lambda a, b: a.copy_(a.t() + 1), swap, shift, read_then_write, subtract_own_maximum]
)
def test_reads_see_the_values_from_before_a_write(device, fn):
    a, b = (torch.randn(150, 150, device=device) for _ in range(2))
    check(fn, a, b, exact=True, left=["slice_scatter"])


def test_scalar_that_is_updated_while_a_large_kernel_reads_it(device):
    def fn(x, clock):
        result = x * clock
        clock.add_(2)
        return result, x * clock

    check(fn, torch.randn(5000, device=device), torch.ones((), device=device), exact=True)


def test_overlapping_inputs_of_a_region(device):
    base = torch.randn(3001, device=device)
    expected = torch.cat([base[:1], base[1:] + base[:-1]])
    region = record(lambda a, b: [a.copy_(a + b)][:0], base[1:].clone(), base[:-1].clone())
    executor.compile(region.replace(shared_inputs=(region.inputs,))).fn(base[1:], base[:-1])
    assert torch.equal(base, expected)


def test_calls_from_other_threads(device):
    jitted = thunderlite.jit(lambda x: x * 2 + 1, executors=["triton"], fullgraph=True)
    inputs, results = [torch.randn(500, device=device) for _ in range(4)], {}
    jitted(inputs[0])

    def work(i):
        results[i] = [jitted(inputs[i]) for _ in range(10)]

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(torch.equal(y, x * 2 + 1) for i, x in enumerate(inputs) for y in results[i])


def test_an_index_that_is_gathered_from_one_element(device):
    def fn(table, one, zeros):
        index = one.index_select(0, zeros)
        return table[index] + 1, torch.arange(9, device=table.device)[index].sum()

    table, one = torch.arange(9.0, device=device), torch.tensor([4], device=device)
    check(fn, table, one, torch.zeros(5, dtype=torch.int64, device=device), exact=True)


def test_a_short_reduction_that_is_written_reads_old_values(device):
    def elsewhere(x, y):
        sums = x.sum(1)
        total = sums.sum()
        x.zero_()
        y.copy_(sums)
        return total

    def into_itself(x, y):
        sums = x.sum(1)
        x[:, 0] = sums.flip(0)
        return sums.amax()

    for fn in (elsewhere, into_itself):
        check(fn, torch.randn(3000, 4, device=device), torch.randn(3000, device=device))


def test_results_of_a_split_reduction_read_old_values(device):
    def fn(x, a, b):
        sums = x.sum(1)
        y = x * sums[:, None] + a[:, None]
        a.add_(b + sums)
        b.add_(sums)
        return y

    x, a, b = (torch.randint(-3, 4, shape, device=device) for shape in ((2, 50000), (2,), (2,)))
    check(fn, x, a, b, exact=True)


def test_a_chain_of_transposing_reshapes_is_cut(device):
    def fn(x):
        for _ in range(20):
            x = x.reshape(6, 35).t().reshape(10, 21).t().reshape(210)
        return x + 1

    kernels = check(fn, torch.randn(210, device=device), exact=True)
    assert all(kernel.get_kernel_source().count("//") < 200 for kernel in kernels)
