"""A cached trace may be reused only while everything it assumed still holds."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.cases._common import NAN, data, twice

GAIN = ACTIVATION = None


def globals_rebound(compile, device):
    """Rebinding a global number or a global function changes the next call."""
    global GAIN, ACTIVATION
    fn, x = compile(lambda x: ACTIVATION(x) * GAIN), data(device, 5)
    GAIN, ACTIVATION = 2.0, lambda x: x.relu()
    seen = twice(fn, x)
    GAIN = -3.0
    seen.append(fn(x))
    ACTIVATION = torch.tanh
    return seen, fn(x)


def closure_cells_rebound(compile, device):
    """Rebinding a captured number or a captured tensor changes the next call."""
    power, bias, x = 2, data(device, 5), data(device, 5)
    fn = compile(lambda x: x**power + bias)
    seen = twice(fn, x)
    power = 3
    seen.append(fn(x))
    bias = data(device, 5)
    return seen, fn(x)


def closures_from_one_factory(compile, device):
    """Functions that share their code but not their cells do not share results."""

    def combine_with(method):
        return lambda a, b: method(a, b) + 1

    a, b = data(device, 4), data(device, 4)
    methods = (torch.Tensor.sub, torch.Tensor.maximum, torch.Tensor.__mul__)
    return [twice(compile(combine_with(m)), a, b) for m in methods]


def module_attribute_changed(compile, device):
    """A plain attribute of a nested module is read anew on every call."""
    net = nn.Sequential(nn.LeakyReLU(0.1), nn.Softmax(dim=0))
    fn, x = compile(net), data(device, 4, 4)
    seen = twice(fn, x)
    net[0].negative_slope = 0.9
    seen.append(fn(x))
    net[1].dim = 1
    return seen, fn(x)


def train_eval_switch(compile, device):
    """Batch norm updates its statistics in training mode and uses them in eval mode."""
    net = nn.BatchNorm1d(3).to(device)
    fn, seen = compile(net), []
    for training in (True, True, False, True, False):
        net.train(training)
        seen.append(fn(data(device, 8, 3) + 2))
    return seen, dict(net.named_buffers())


def forward_hook_added_and_removed(compile, device):
    """A hook registered after the first call runs, and stops running once removed."""
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh()).to(device)
    fn, x = compile(net), data(device, 2, 3)
    seen = twice(fn, x)
    handle = net[0].register_forward_hook(lambda module, args, out: -out)
    seen.append(fn(x))
    handle.remove()
    return seen, fn(x)


def class_attribute_changed(compile, device):
    """A class attribute can change, and an instance attribute can come to hide it."""

    class Settings:
        margin = 0.5

    settings, x = Settings(), data(device, 5)
    fn = compile(lambda x: x - settings.margin)
    seen = twice(fn, x)
    Settings.margin = 4.0
    seen.append(fn(x))
    settings.margin = -1.0
    return seen, fn(x)


def dict_order(compile, device):
    """Dicts with the same keys in another order are iterated in that order."""
    fn = compile(lambda parts: torch.cat([v * 2 for v in parts.values()]))
    a, b = data(device, 3), data(device, 3)
    return twice(fn, {"a": a, "b": b}), fn({"b": b, "a": a})


def equal_scalars_of_different_type(compile, device):
    """1, 1.0 and True are equal, yet give results of different dtypes."""
    fn = compile(lambda mask, k: mask * k)
    mask = torch.tensor([True, False, True], device=device)
    return [fn(mask, k) for k in (1, 1.0, True, 1)]


def signed_zero_and_nan_scalars(compile, device):
    """0.0 and -0.0 are different arguments, and NaN is a valid one."""
    fn, x = compile(lambda x, k: (x * k).reciprocal()), data(device, 4)
    return [fn(x, k) for k in (0.0, -0.0, NAN, NAN, 0.0)]


def float_argument_keeps_changing(compile, device):
    """A float that is passed on to an operator is honoured on every call."""
    fn = compile(lambda x, eps: F.layer_norm(x * eps, (6,), eps=eps))
    x = data(device, 2, 6)
    return [fn(x, eps) for eps in (0.1, 0.4, 0.9, 2.5)]


def dtype_argument(compile, device):
    """A dtype passed as an argument is part of what selects the trace."""
    fn, x = compile(lambda x, dtype: (x * 4).to(dtype)), data(device, 5)
    return [fn(x, d) for d in (torch.float64, torch.int32, torch.float16)]


def default_dtype_changed(compile, device):
    """Factories and integer division follow the default dtype of each call."""
    fn = compile(lambda n: (n / 3, torch.ones(2, device=n.device)))
    n = torch.arange(4, device=device)
    seen = twice(fn, n)
    torch.set_default_dtype(torch.float64)
    seen.append(fn(n))
    torch.set_default_dtype(torch.float32)
    return seen, fn(n)


def grad_mode_changed(compile, device):
    """A function first called under no_grad is differentiable when called outside."""
    fn, x = compile(lambda x: x.sin() * x), data(device, 4, grad=True)
    with torch.no_grad():
        before = fn(x)
    during = fn(x)
    with torch.no_grad():
        after = fn(x)
    during.sum().backward()
    return [y.requires_grad for y in (before, during, after)], x.grad
