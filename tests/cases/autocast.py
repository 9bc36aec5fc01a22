"""Mixed precision: which operators run in which dtype."""

import torch

from tests.cases._common import data, twice


def autocast_around_the_call(compile, device):
    """The caller's autocast state and dtype apply to each call."""
    fn, seen = compile(lambda a, b: (a @ b, a + b)), []
    a, b = data(device, 4, 4), data(device, 4, 4)
    for dtype in (None, torch.bfloat16, torch.float16, None):
        with torch.autocast(device, dtype, enabled=dtype is not None):
            seen.append(fn(a, b))
    return seen


def nested_disabled_region(compile, device):
    """One product written in, within and after nested regions has each one's dtype."""

    def step(a, b):
        with torch.autocast(device, torch.bfloat16):
            low = a @ b
            with torch.autocast(device, enabled=False):
                full = a @ b
            low_again = b @ a
        return low, full, low_again, b @ a

    return twice(compile(step), data(device, 4, 4), data(device, 4, 4))


def empty_region(compile, device):
    """A region with nothing in it affects neither later operators nor the caller."""

    def step(a):
        with torch.autocast(device, torch.bfloat16):
            pass
        return a @ a

    return twice(compile(step), data(device, 4, 4)), torch.is_autocast_enabled(device)


def backward_of_a_disabled_region(compile, device):
    """What runs in float32 in forward also runs in float32 in backward."""

    def step(x, w):
        with torch.autocast(device, enabled=False):
            return (x @ w).sin()

    x, w = data(device, 8, 8), data(device, 8, 8, grad=True)
    with torch.autocast(device, torch.bfloat16):
        outputs = twice(compile(step), x, w)
    return outputs, [torch.autograd.grad(y.sum(), w) for y in outputs]
