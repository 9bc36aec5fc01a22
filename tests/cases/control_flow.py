"""Python decisions and shapes that depend on tensor values."""

import torch

from tests.cases._common import data, gradients


def branch_on_a_value(compile, device):
    """The branch, and its gradient, follow the data of each call."""

    def clip(x):
        size = x.norm()
        return x / size if size > 1 else x * 2

    fn, x = compile(clip), data(device, 5)
    return [gradients(fn, (x * k).requires_grad_()) for k in (9, 0.01, 5)]


def loop_until_small(compile, device):
    """A while loop runs as often as the data of each call demands."""

    def shrink(x):
        rounds = 0
        while x.abs().max() > 1:
            x, rounds = x / 2, rounds + 1
        return x, rounds

    fn = compile(shrink)
    return [fn(torch.full((3,), top, device=device)) for top in (3.0, 0.5, 13.0)]


def item_used_as_a_size(compile, device):
    """A number taken out of a tensor is not frozen at its first value."""
    fn = compile(lambda x, lengths: x[:, : lengths.max().item()] * 2)
    x, batches = data(device, 2, 6), torch.tensor([[2, 1], [3, 5], [0, 0]])
    return [fn(x, lengths.to(device)) for lengths in batches]


def selection_by_mask(compile, device):
    """Boolean selection and one-argument where give data-dependent sizes."""
    fn, x = compile(lambda x: (x[x > 0] * 2, torch.where(x < 0))), data(device, 3, 4)
    return [fn(x + shift) for shift in (0, 1, -50)]
