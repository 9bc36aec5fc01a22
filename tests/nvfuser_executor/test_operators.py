"""Values at the edges, for each prim and dtype, and what is left to others."""

import math

import pytest
import torch
import torch.nn.functional as F

import thunderlite
from tests.nvfuser_executor.checking import check, jit, kernels_of
from tests.triton_executor.checking import left_to_torch, rms_norm, rotary

INF, NAN = math.inf, math.nan
EDGES = [-INF, -1e30, -2.5, -1.5, -1.0, -0.5, -0.0, 0.0, 1e-30, 0.3, 0.5, 1.0, 1.5, 2.5, INF, NAN]
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
DTYPES = [*FLOATS, torch.int32, torch.int64, torch.bool]
UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor
lgamma log log10 log1p log2 neg reciprocal round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc
isnan isinf signbit"""
BINARY = """add sub mul div atan2 copysign pow fmod remainder maximum minimum fmax fmin eq ne lt le
gt ge"""


def edges(device, dtype):
    return torch.tensor(EDGES, dtype=torch.float64).to(device, dtype)


def pairs(values):
    return torch.cartesian_prod(values, values).t().contiguous().unbind()


@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_unary_operators(device, dtype):
    functions = [getattr(torch, name) for name in UNARY.split()]
    check(lambda x: [fn(x) for fn in functions], edges(device, dtype))


@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_binary_operators(device, dtype):
    functions = [getattr(torch, name) for name in BINARY.split()]
    values = edges(device, dtype)
    # On the CPU, eager's fmod overflows where the quotient does.
    check(lambda a, b: [fn(a, b) for fn in functions], *pairs(values[values != -1e30]))


def test_the_sign_of_zero(device):
    def fn(x):
        zeros = x.abs(), -x, x * -0.0, x + 0.0, x - 0.0, x + -0.0, x.copysign(-x), x.round()
        return [1 / z for z in (*zeros, torch.where(x > 0, -0.0, 0.0), x * 0)]

    check(fn, torch.tensor([-0.0, 0.0, -0.25, 0.25], device=device), exact=True)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integers(device, dtype):
    def fn(a, b):
        divisions = a // b, a % b, a.fmod(b), torch.div(a, b, rounding_mode="trunc"), a // -3, a % 4
        bits = a & b, a | b, a ^ b, ~a, a << b, a >> b, a >> 1
        return *divisions, *bits, a * b, a - b, a.abs(), a.sign(), a.maximum(b), a**3, a / b

    check(fn, *pairs(torch.tensor([-70, -9, -4, -1, 1, 3, 31, 64], dtype=dtype, device=device)))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_ends_of_integers(device, dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max

    def fn(x):
        ends = x == low, x > low, x < high, x.clamp(min=low), torch.full_like(x, low)
        return *ends, x.amax(1), x.amin(1), x.argmax(1), x.argmin(1), x.double()

    x = torch.tensor([[low, low, low], [high, high, high], [-1, low, high]], device=device)
    check(fn, x.to(dtype), exact=True)


def test_int32_wraps_before_it_is_used(device):
    def fn(x):
        return (
            x + 1 > x,
            (x * 48271).long(),
            (-x).long(),
            x.abs() < 0,
            (x << 3).double(),
            x * 2 // 2,
        )

    x = torch.tensor([2**31 - 1, -(2**31), 2**30, 7], dtype=torch.int32, device=device)
    check(fn, x, exact=True)


def test_bools(device):
    def fn(a, b):
        logic = a & b, a | b, a ^ b, ~a, a + b, a * b, a == b, a < b, a.maximum(b), a & True
        return *logic, torch.where(a, b, ~b), a.masked_fill(b, True), a.any(), a.all(), a.sum()

    check(fn, *pairs(torch.tensor([False, True], device=device)), exact=True)


@pytest.mark.parametrize("source", DTYPES)
def test_casts(device, source):
    x = torch.tensor([-300.7, -1.5, -0.0, 0.4, 1.0, 2.5, 257.0, 2049.0], device=device)
    others = [dtype for dtype in DTYPES if dtype != source]

    def fn(x):
        return [x.to(d) for d in others], [x.to(d).to(source).clone() for d in others]

    check(fn, x.to(source), exact=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_constants_keep_their_digits(device, dtype):
    def fn(x):
        third = torch.full_like(x, 1 / 3)
        picked = torch.where(x > 0, third, torch.full_like(x, -INF))
        return (
            third,
            picked,
            x.masked_fill(x < 0, NAN),
            x.masked_fill(x < 0, torch.finfo(dtype).min),
        )

    check(fn, edges(device, dtype), exact=True)


@pytest.mark.parametrize("dims", [0, 1, (0, 2), (0, 1, 2)])
def test_reductions_of_one_tensor(device, dims):
    def fn(x):
        return x.sum(dims), x.amax(dims), x.amin(dims, keepdim=True), x.var(dims), x.mean(dims)

    x = torch.randn(5, 6, 37, device=device)
    check(fn, x)
    x[1, 2, 3], x[4, 0, 36], x[3] = NAN, INF, -INF
    check(lambda x: fn(x)[:3], x)


def test_ties_go_to_the_first(device):
    x = torch.randint(3, (7, 200), device=device).float()
    x[2, 50] = x[2, 60] = NAN
    check(lambda x: (*x.max(1), *x.min(1), x.argmax()), x, exact=True)


def test_reductions_over_repeats(device):
    def fn(x):
        wide = x.expand(3, 4, 5)
        return wide.sum(0), wide.prod(2), wide.amax((0, 1)), (wide + 1).sum()

    check(fn, torch.randn(4, 1, device=device))


PROGRAMS = {
    "rms_norm": (rms_norm, [(2, 5, 64), (2, 5, 64), (64,)]),
    "rotary": (rotary, [(2, 6, 32), (2, 6, 8), (2, 6, 8)]),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (33,), w, b), [(4, 1, 33), (33,), (33,)]),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), [(3, 4, 5, 2), (4,), (4,)]),
    "batch_norm": (lambda x, w: F.batch_norm(x, None, None, w, None, True), [(6, 3, 5), (3,)]),
    "softmax": (lambda x: x.softmax(0) * x.log_softmax(1), [(9, 130)]),
    "activations": (lambda a, b: F.gelu(a) * F.silu(b) + F.gelu(b, approximate="tanh"), [(9,)] * 2),
    "own_transpose": (lambda x: (y := x.exp()) * y.t() + x.t(), [(8, 8)]),
    "outer_product": (lambda x: (y := x.cos())[:, None] * y + x[:, None] * x, [(8,)]),
    "triangle": (lambda x: x.tril(1) + x.triu().t(), [(8, 8)]),
    "repeats": (lambda x: (x * 2)[:, None].expand(3, 2, 4).reshape(6, 4).sin(), [(3, 4)]),
    "pieces": (lambda x: torch.stack([p * p for p in x.tanh().chunk(3, 1)], -1), [(4, 9)]),
    "padding": (lambda x: F.pad(x.sin()[1:, 2], (1, 2), value=3.0), [(5, 4)]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_forward_and_backward(device, name):
    fn, shapes = PROGRAMS[name]
    args = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    jitted, outcomes = jit(fn), []
    for run in (jitted, fn):
        result = run(*args)
        result = result[-1] if isinstance(result, tuple) else result
        weights = torch.linspace(-1, 2, result.numel(), device=device).view(result.shape)
        outcomes.append((result, torch.autograd.grad(result, args, weights)))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)
    assert kernels_of(jitted) and not left_to_torch(jitted) - {"empty"}
    backwards = thunderlite.last_backward_traces(jitted)
    assert any(b.sym.kernels for trace in backwards for b in trace.bound_symbols)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("shape", [(6, 50), (1, 50), (6, 1), (2, 5, 3, 4)])
def test_cross_entropy(device, shape, reduction):
    def fn(x, labels):
        return F.cross_entropy(x.float(), labels, reduction=reduction)

    x = torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True)
    labels = torch.randint(shape[1], (shape[0], *shape[2:]), device=device)
    labels[1:2] = -100
    jitted = jit(fn)
    got, want = (run(x, labels) for run in (jitted, fn))
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), x) for loss in (got, want)))
    assert kernels_of(jitted) and not left_to_torch(jitted)


def test_numbers_that_change_need_no_new_kernel(device):
    def fn(x, scale, shift):
        return x * (scale / 3) + shift, x.half() > scale, torch.full_like(x, scale).exp()

    jitted, x = jit(fn), torch.randn(4, 5, device=device)
    for i in range(8):
        torch.testing.assert_close(jitted(x, 0.1 * i, i + 2), fn(x, 0.1 * i, i + 2))
    assert thunderlite.cache_misses(jitted) < 5 and kernels_of(jitted) and not left_to_torch(jitted)


DECLINED = {
    "hypot": lambda x: x.hypot(x + 1),
    "flip": lambda x: x.flip(0),
    "cumsum": lambda x: x.cumsum(0),
    "index": lambda x: x[(x[0] > 0).long()],
    "gather": lambda x: x.gather(1, (x > 0).long()),
    "_to_copy": lambda x: x.abs().to(torch.uint8).float(),
}


@pytest.mark.parametrize("name", DECLINED)
def test_what_it_declines_runs_in_pytorch(device, name):
    x = torch.randn(4, 5, device=device)
    check(lambda x: DECLINED[name](x.sin() * 3) + 1, x, left=[name])


def test_pytorch_takes_the_views_that_it_declines(device):
    def fn(x):
        return x[::2, 1::3] + 1, x.unfold(1, 3, 1).sum(2), x.exp().diagonal() * 2

    check(fn, torch.randn(6, 8, device=device))


def test_more_than_eight_dimensions(device):
    x = torch.randn((2,) * 9, device=device)
    check(lambda x: (x * 2).flatten().cos(), x, left=["mul"])
