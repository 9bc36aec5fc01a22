"""What a call returns belongs to the caller."""

from collections import namedtuple
from dataclasses import dataclass

import torch

from tests.cases._common import data

Extremes = namedtuple("Extremes", "low high")


@dataclass
class Summary:
    extremes: Extremes
    about: dict


def earlier_outputs_survive(compile, device):
    """Later calls do not overwrite the results of earlier ones."""
    fn, w = compile(lambda x, w: (x @ w).relu() + 1), data(device, 8, 8)
    return [fn(data(device, 8, 8), w) for _ in range(6)]


def several_forwards_before_backward(compile, device):
    """Later calls do not overwrite what earlier ones saved for backward."""
    fn, w = compile(lambda x, w: (x @ w).sin().sum()), data(device, 4, 4, grad=True)
    losses = [fn(data(device, 4, 4), w) for _ in range(5)]
    return [torch.autograd.grad(losses[i], w) for i in (2, 0, 4, 1, 3)]


def structured_results(compile, device):
    """Dataclasses, named tuples, dtypes and sizes come back as what they are."""

    def summarise(x):
        about = {"dtype": x.dtype, "shape": x.shape, "device": x.device, "note": None}
        return Summary(Extremes(x.amin(), x.amax()), about)

    fn = compile(summarise)
    results = [fn(data(device, 2, 3)) for _ in range(2)]
    return [(type(r), r.extremes, r.about) for r in results]
