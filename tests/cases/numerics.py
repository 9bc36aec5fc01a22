"""Values at the edges, where generated kernels tend to differ from eager's."""

import torch
import torch.nn.functional as F

from tests.cases._common import INF, NAN, data, exact, tolerance, twice


@exact
def nan_through_max_min_clamp(compile, device):
    """NaN in either operand survives maximum, minimum, clamp, relu and amax."""

    def step(a, b):
        pairs = torch.maximum(a, b), torch.minimum(a, b)
        return pairs, a.clamp(-1, 1), a.relu(), a.amax(1), b.amin(1)

    a, b = data(device, 3, 37), data(device, 3, 37)
    a[0, 0] = a[1, 36] = b[2, 17] = NAN
    return twice(compile(step), a, b)


def argmax_ties_and_nan(compile, device):
    """argmax and argmin pick the first of equal values, and NaN beats all numbers."""
    x = data(device, 3, 131).clamp(-0.5, 0.5)
    x[1, 70] = NAN
    return twice(compile(lambda x: (x.argmax(1), x.argmin(1))), x)


def integer_division_of_negatives(compile, device):
    """// and % round down; fmod and truncating division round towards zero."""

    def step(a, b):
        return a // b, a % b, a.fmod(b), torch.div(a, b, rounding_mode="trunc")

    a = torch.arange(-9, 10, device=device)[:, None]
    return twice(compile(step), a, torch.tensor([-4, -1, 3, 5], device=device))


def int32_wraps_but_sums_widen(compile, device):
    """int32 products wrap before a later cast, while sums are taken in int64."""
    x = torch.tensor([2**31 - 1, 2**30, 77777, 5], dtype=torch.int32, device=device)
    return twice(compile(lambda x: ((x * 48271).long(), x.sum())), x)


def large_int64_values(compile, device):
    """int64 arithmetic stays exact above 2**31 and above 2**53."""

    def step(x):
        stamps = torch.arange(len(x), device=x.device) * 900_000_007
        return stamps + x, x // 3, x == 2**60 + 1

    return twice(compile(step), 2**60 + torch.arange(9, device=device))


@exact
def uint8_wraps_at_each_step(compile, device):
    """uint8 intermediates wrap around before they are compared or widened."""
    x = torch.tensor([0, 3, 99, 130, 255], dtype=torch.uint8, device=device)
    return twice(compile(lambda x: ((x + 200).float(), (x - 9) > 100, (x * 3) // 2)), x)


def bool_arithmetic(compile, device):
    """Adding bools is a logical or, while summing them counts."""

    def step(a, b):
        return (a + b).int(), a * b, ~a ^ b, a.sum(), a.cumsum(0), a + 1

    a = torch.tensor([True, True, False, False], device=device)
    return twice(compile(step), a, a.roll(1))


@exact
def explicit_casts_round(compile, device):
    """A cast to 16 bits and back rounds, and overflows, as written."""
    x = data(device, 40)
    x[0] = 1e5
    fn = compile(lambda x: (x.half().float() * 2, x - x.bfloat16().float()))
    return twice(fn, x)


def half_precision_reductions(compile, device):
    """Reductions over 16-bit floats accumulate in higher precision."""
    x = data(device, 2, 20000).abs()
    fn = compile(lambda a, b: (a.sum(1), (b * 8).mean(1)))
    return twice(fn, x.bfloat16(), x.half())


@tolerance(1e-14, 0)
def float64_constants(compile, device):
    """Python floats keep all their digits and range next to float64 tensors."""
    fn = compile(lambda x: (x * 0.1, x / 3.3, x * 1e-60, x.abs() + 7e80))
    return twice(fn, data(device, 6, dtype=torch.float64))


def softmax_with_masked_rows(compile, device):
    """Masked entries get zero weight; a fully masked row is NaN in that row only."""
    x = data(device, 3, 2500)
    x[0], x[1, :2400] = -INF, -INF
    fn = compile(lambda x: (x.softmax(1), x.log_softmax(1), x.logsumexp(1)))
    return twice(fn, x)


@tolerance(1e-2, 1e-2)
def variance_with_a_large_mean(compile, device):
    """Variance and layer norm do not cancel away when the mean dwarfs the spread."""
    fn = compile(lambda x: (x.var(1), F.layer_norm(x, (96,))))
    return twice(fn, data(device, 4, 96) + 3000)


def pow_edge_cases(compile, device):
    """pow handles negative bases and zero exponents, and is exact for integers."""
    x = torch.tensor([-3.0, -0.5, 0.0, 2.0, NAN], device=device)
    e = torch.tensor([[0.0], [3.0], [-2.0], [0.5]], device=device)
    n = torch.tensor([-7, 0, 3, 11], device=device)
    return twice(compile(lambda x, e, n: (x**e, x**3, x**0, n**17)), x, e, n)
