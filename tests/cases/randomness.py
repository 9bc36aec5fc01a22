"""Random operators: eager's distribution and independence, not its exact stream."""

import torch
import torch.nn.functional as F

from tests.cases._common import near, twice, uncorrelated

N = 100_000


def identical_draws_are_not_merged(compile, device):
    """Two draws written the same way are independent and correctly distributed."""
    fn = compile(lambda x: (x + torch.rand_like(x), x + torch.rand_like(x)))
    return [
        (uncorrelated(a, b), near(a.mean(), 0.5), near(b.var(), 1 / 12, 0.005))
        for a, b in twice(fn, torch.zeros(N, device=device))
    ]


def dropout_rate_and_scale(compile, device):
    """Dropout drops the fraction p, rescales the rest, and draws anew on each call."""
    fn = compile(lambda x: F.dropout(x, 0.2))
    a, b, c = (fn(torch.ones(N, device=device)) for _ in range(3))
    return {
        "rate": near((c == 0).float().mean(), 0.2),
        "scale": bool(((c == 0) | ((c - 1.25).abs() < 1e-5)).all()),
        "fresh": uncorrelated(a, b) and uncorrelated(b, c),
    }


def seed_reproduces_results(compile, device):
    """A seed gives the same draws on the first call as on later ones."""
    fn, runs = compile(lambda x: x + torch.randn_like(x)), []
    for seed in (3, 3, 4, 3):
        torch.manual_seed(seed)
        runs.append(fn(torch.zeros(N, device=device)))
    return {
        "first call": torch.equal(runs[0], runs[1]),
        "later call": torch.equal(runs[1], runs[3]),
        "other seed": uncorrelated(runs[1], runs[2]),
        "normal": near(runs[3].mean(), 0) and near(runs[3].std(), 1),
    }


def backward_uses_the_forward_mask(compile, device):
    """Each dropout call's gradient uses the mask that this call drew."""
    x = torch.ones(N, device=device, requires_grad=True)
    outputs = twice(compile(lambda x: F.dropout(x * 3, 0.5)), x)
    return [
        (torch.equal(torch.autograd.grad(y.sum(), x)[0], y), near(y.mean(), 3, 0.1))
        for y in outputs
    ]


def one_draw_has_one_value(compile, device):
    """A draw that is broadcast and used twice has the same value everywhere."""

    def step(x):
        noise = torch.rand(x.shape[0], 1, device=x.device)
        return x + noise, (x - noise).amax(1)

    return [
        (torch.equal(a, -b[:, None].expand_as(a)), near(a.std(), 12**-0.5, 0.03))
        for a, b in twice(compile(step), torch.zeros(2048, 33, device=device))
    ]
