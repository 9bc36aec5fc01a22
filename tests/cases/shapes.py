"""Unusual sizes and memory layouts, of inputs and of outputs."""

import torch
import torch.nn.functional as F

from tests.cases._common import data, gradients, twice


def empty_tensors(compile, device):
    """Empty inputs give empty results, or the reduction's neutral value."""
    fn = compile(lambda x: (x * 2, x.sum(0), x.mean(0), x.sum(1), x.t() @ x))
    return [fn(data(device, rows, 3)) for rows in (2, 0, 0)]


def zero_dim_tensors(compile, device):
    """0-dim tensors keep their rank and do not widen the dtype of larger operands."""
    fn = compile(lambda s, x: (s * 2, s.sum(0), s * x, s[None] * x))
    return twice(fn, data(device, dtype=torch.float64), data(device, 3))


def size_one_dimensions(compile, device):
    """Broadcasting, squeeze and gradient shapes follow which sizes are 1 this time."""
    fn = compile(lambda a, b: (a * b).squeeze())
    shapes = [((3, 4), (3, 4)), ((3, 1), (1, 4)), ((1, 4), (1, 1))]
    return [
        gradients(fn, data(device, *a, grad=True), data(device, *b, grad=True)) for a, b in shapes
    ]


def expanded_input(compile, device):
    """An input with stride 0 counts each repeat, also after a dense call."""
    fn = compile(lambda x: (x.tanh(), x.sum(0), x.sum(1)))
    bases = data(device, 5, 6), data(device, 1, 6), data(device)
    return [fn(base.expand(5, 6)) for base in bases]


def channels_last_is_preserved(compile, device):
    """Pointwise operators, pooling and padding keep a channels-last layout."""

    def step(x):
        return x.relu() + 1, F.max_pool2d(x, 2), F.pad(x, (1, 1, 1, 1), "replicate")

    x = data(device, 2, 3, 4, 6).contiguous(memory_format=torch.channels_last)
    return [(y, y.stride()) for ys in twice(compile(step), x) for y in ys]


def output_strides(compile, device):
    """A pointwise result has its input's layout, and contiguous() is obeyed."""
    fn = compile(lambda x: (x * 2 + 1, (x * 3).contiguous(), x.t().exp()))
    inputs = data(device, 4, 5), data(device, 5, 4).t()
    return [(y, y.stride()) for x in inputs for y in fn(x)]


def storage_offsets(compile, device):
    """Windows of one buffer are read from their own, possibly unaligned, offsets."""
    fn, buffer = compile(lambda x: (x[2:] * 2, x.view(8, 8)[3])), data(device, 200)
    return [fn(buffer[start : start + 64]) for start in (0, 64, 1, 131)]


def many_sequence_lengths(compile, device):
    """Sizes used as numbers stay right across a dozen different lengths."""
    fn = compile(lambda x: x[x.shape[0] // 2 :].sum(0) / x.shape[0])
    return [fn(data(device, n, 3)) for n in (4, 7, 1, 2, 16, 17, 3, 64, 65, 5, 9, 4)]
