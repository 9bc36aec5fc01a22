"""Reading and writing through indices and slices."""

import torch

from tests.cases._common import data, gradients, raises, twice


def negative_indices(compile, device):
    """Negative entries of an index tensor count from the end, in backward too."""
    index = torch.tensor([-1, 0, -5, 4, 2], device=device)
    fn = compile(lambda x, index: x[index] * 2)
    return gradients(fn, data(device, 5, 3, grad=True), index)


def index_out_of_range(compile, device):
    """A bad index raises (always on the CPU: on CUDA it would end the whole run)."""
    fn, x = compile(lambda x, index: x[index] + 1), data("cpu", 4)
    good = fn(x, torch.tensor([3]))
    errors = IndexError, RuntimeError
    return good, [raises(errors, fn, x, torch.tensor([i])) for i in (4, -5)]


def duplicates_accumulate(compile, device):
    """Accumulating writes add every contribution to a repeated index."""

    def step(x, index, values):
        put = x.index_put((index,), values, accumulate=True)
        return put, x.index_add(0, index, values), x.scatter_add(0, index, values)

    index = torch.arange(60, device=device) % 7 // 2
    return twice(compile(step), data(device, 5), index, data(device, 60))


def slices_past_the_ends(compile, device):
    """Slice bounds are clipped, and a reversed range is empty."""
    fn = compile(lambda x: [s + 1 for s in (x[-99:2], x[4:99], x[5:2], x[-6::4])])
    return twice(fn, data(device, 7, 2))


def cache_written_at_a_moving_position(compile, device):
    """Each step writes its own slot of a cache and then reads the updated cache."""

    def step(cache, position, value):
        cache.index_copy_(1, position, value)
        return cache.sum(1)

    fn, cache = compile(step), torch.zeros(2, 4, 3, device=device)
    positions = torch.tensor([[0], [1], [3], [1]], device=device)
    return [fn(cache, p, data(device, 2, 1, 3)) for p in positions], cache
