"""Python side effects happen once per call, in order, with real values."""

import contextlib
import io
import random

import torch
from torch import nn

from tests.cases._common import data, raises, twice


def list_append(compile, device):
    """Each call appends exactly one real tensor to a captured list."""
    history = []

    def step(x):
        history.append(x.sum())
        return x * 2

    fn = compile(step)
    return [fn(data(device, 3)) for _ in range(3)], history


def dict_argument_updated(compile, device):
    """Stores and deletions reach the dict that the caller passed."""

    def step(batch):
        batch["score"] = batch.pop("raw").sigmoid()
        batch["done"] = True

    fn, batches = compile(step), [{"raw": data(device, 3)} for _ in range(2)]
    return [fn(batch) for batch in batches], batches


def counter_on_module(compile, device):
    """An integer attribute incremented in forward advances on every call."""

    class Warmup(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps = 0

        def forward(self, x):
            self.steps += 1
            return x * min(self.steps, 3)

    net, x = Warmup(), data(device, 3)
    fn = compile(net)
    return [fn(x) for _ in range(4)], net.steps


def buffer_filled_on_first_call(compile, device):
    """A buffer that forward creates when it is missing is kept for later calls."""

    class Centre(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("origin", None)

        def forward(self, x):
            if self.origin is None:
                self.origin = x.mean(0)
            return x - self.origin

    net = Centre()
    fn = compile(net)
    return [fn(data(device, 4, 3)) for _ in range(3)], net.origin


def mutation_before_exception(compile, device):
    """Whatever was changed before a raise stays changed, exactly once."""

    def step(x, log, limit):
        x.add_(1)
        log.append("started")
        if len(x) > limit:
            raise ValueError("too long")
        log.append("finished")

    fn, x, logs = compile(step), data(device, 3), [[], [], []]
    raised = [raises(ValueError, fn, x, log, n) for log, n in zip(logs, (2, 5, 2))]
    return raised, x, logs


def python_random_advances(compile, device):
    """random.random() is drawn anew on each call and obeys random.seed."""
    fn = compile(lambda x: x + random.random())
    x, runs = torch.zeros(1, device=device), []
    fn(x)
    for _ in range(2):
        random.seed(5)
        runs.append([fn(x).item() for _ in range(3)])
    return {"fresh": len(set(runs[0])) == 3, "repeatable": runs[0] == runs[1]}


def print_on_every_call(compile, device):
    """A print is neither dropped nor repeated."""

    def step(x):
        print("rows:", x.shape[0])
        return x + 1

    fn, text = compile(step), io.StringIO()
    with contextlib.redirect_stdout(text):
        seen = twice(fn, data(device, 3))
    return seen, text.getvalue()
