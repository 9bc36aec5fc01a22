"""Values at the edges."""

import math

import pytest
import torch
import torch.nn.functional as F

import thunderlite
from tests.triton_executor.checking import check
from thunderlite.ops import dtypes

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-40, 1e30, math.inf, -math.inf, math.nan]


def test_squares_that_overflow_give_the_deviation_of_cuda(device):
    x = torch.tensor([2e19, -2e19, 1.0, 2e19], device=device)
    assert thunderlite.jit(lambda x: x.std(), executors=["triton"], fullgraph=True)(x).isinf()
    assert x.std().isinf() == (device == "cuda")


@pytest.mark.parametrize("width", [8, 33])
def test_rms_norm_of_an_infinity_is_its_formulas_at_any_width(width, device):
    x = torch.ones(2, width, device=device)
    x[0, 1] = math.inf
    jitted = thunderlite.jit(
        lambda x: F.rms_norm(x, (width,), eps=1e-3), executors=["triton"], fullgraph=True
    )
    want = x * (x.square().mean(1, keepdim=True) + 1e-3).rsqrt()
    torch.testing.assert_close(jitted(x), want, equal_nan=True)
    assert thunderlite.last_kernels(jitted)


@pytest.mark.parametrize("dtype", dtypes.HALVES)
def test_each_operator_rounds_to_16_bits(device, dtype):
    a, b, c = torch.randn(3, 40, 64, device=device).to(dtype)

    def fn(a, b, c):
        y = a * b + c
        return y, y == y.amax(1, keepdim=True), (a / b - c).float()

    check(fn, a, b, c, exact=True)


@pytest.mark.parametrize("dtype", dtypes.HALVES)
@pytest.mark.parametrize("scale", [65536.0, 1.003, 65536, [1027]])
def test_16_bits_scaled_by_a_wider_tensor_of_one_element(device, dtype, scale):
    x = torch.tensor([0.0, 0.5, 0.25, 0.7, -0.013], device=device).to(dtype)

    def fn(x, s):
        return x * s, x / s, s * x, s / x, x + s, x.clone().mul_(s), x.clone().div_(s)

    check(fn, x, torch.tensor(scale, device=device), exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_arithmetic_is_exact_and_not_contracted(device, dtype):
    a, b, c = torch.randn(3, 4096, device=device, dtype=dtype)
    check(lambda a, b, c: (a * b + c, a / b, a * 0.1, a / 3.3, a * 1e-42), a, b, c, exact=True)


@pytest.mark.parametrize("dtype", dtypes.FLOATS)
def test_special_values(device, dtype):
    x = torch.tensor(SPECIAL, device=device).to(dtype)

    def fn(a, b):
        pairs = torch.maximum(a, b), torch.minimum(a, b), a / b, a**b, a == b, a != b, a >= b
        singles = a.relu(), a.clamp(-1, 1), a.sign(), a.round(), a.sqrt(), a.bool(), a.sigmoid()
        return pairs, singles, 1 / -a, 1 / (a * -0.0), a.isinf(), a.nan_to_num(), a.signbit()

    check(fn, x[:, None], x)


def test_nan_and_ties_in_reductions(device):
    x = torch.randn(4, 131, device=device).clamp(-0.5, 0.5)
    x[1, 70] = x[1, 90] = math.nan
    x[2] = -math.inf
    check(lambda x: (x.amax(1), x.amin(1), x.argmax(1), x.argmin(1), x.max(1), x.argmax()), x)
    check(lambda x: (x.softmax(1), x.log_softmax(1), x.logsumexp(1)), x)


@pytest.mark.parametrize("dtype", [*dtypes.INTEGERS[1:], torch.float32, torch.float64])
def test_division_of_negatives(device, dtype):
    a = torch.arange(-9, 10, device=device).to(dtype)[:, None]
    b = torch.tensor([-4, -1, 3, 5], device=device).to(dtype)

    def fn(a, b):
        floors = a.floor_divide(b), a.floor_divide(-3), a % b, a % 4
        return floors, a.fmod(b), torch.div(a, b, rounding_mode="trunc")

    check(fn, a, b, exact=True)


@pytest.mark.parametrize("dtype", dtypes.INTEGERS)
def test_integers_wrap(device, dtype):
    limits = torch.iinfo(dtype)
    x = torch.tensor([limits.min, limits.max, limits.max // 2, 0, 7], dtype=dtype, device=device)

    def fn(x):
        wrapped = (x + 100).double(), (x * 77).floor_divide(2), (x - 9) > 100, -x, ~x, x.abs(), x**5
        return wrapped, x.sum(), x.amax(), x << 3, x >> 2, x >> 100

    check(fn, x, exact=True)


def test_bools(device):
    a = torch.tensor([True, True, False, False], device=device)
    check(lambda a, b: (a + b, a * b, ~a ^ b, a < b, a.sum(), a + 1, a / 2, a.amax()), a, a.roll(1))


@pytest.mark.parametrize("dtype", dtypes.ALL)
def test_casts_and_promotion(device, dtype):
    x = (torch.rand(50, device=device, dtype=torch.float64) * 100).to(dtype)
    scalar = torch.tensor(2.5, dtype=torch.float64, device=device)
    check(lambda x: [x.to(other, copy=True) for other in dtypes.ALL], x, exact=True)
    check(lambda x, s: (x * s, x + 1, x * 0.5, x > 0.1, x == 3, x < s), x, scalar)


@pytest.mark.parametrize(
    ("dtype", "wide"), [(torch.int32, 2**32), (torch.uint8, -256), (torch.float16, 1e-10)]
)
def test_a_tensor_of_no_dimensions_is_narrowed_to_zero_before_logic(device, dtype, wide):
    def fn(x, s):
        logic = torch.logical_and, torch.logical_or, torch.logical_xor, torch.eq
        return [(op(x, s), op(s, x)) for op in logic], x.clone().logical_and_(s)

    x = torch.arange(3, device=device).to(dtype)
    check(fn, x, torch.tensor(wide, device=device), exact=True)


def test_float64_constants_keep_their_digits(device):
    x = torch.randn(6, device=device, dtype=torch.float64)
    check(lambda x: (x * 0.1, x * 1e-60, x.abs() + 7e80, x.clamp(max=0.1)), x, exact=True)


def test_variance_with_a_large_mean(device):
    x = torch.randn(4, 96, device=device) + 3000
    jitted = thunderlite.jit(lambda x: x.var(1), executors=["triton"], fullgraph=True)
    torch.testing.assert_close(jitted(x), x.double().var(1).float())
    assert thunderlite.last_kernels(jitted)


def test_negative_indices_wrap_where_eager_wraps(device):
    x, i = torch.randn(5, 3, device=device), torch.tensor([-1, 0, -5, 4], device=device)
    check(lambda x, i: (x[i] * 2, x.t()[:, i], x[i, i % 3]), x, i, exact=True)


BAD_INDICES = {
    "too large": (lambda x, i: x[i] + 1, 5),
    "too small": (lambda x, i: x[i] + 1, -6),
    "embedding": (lambda x, i: F.embedding(i, x), -1),
    "index_select": (lambda x, i: x.index_select(0, i), -1),
    "gather": (lambda x, i: x.gather(0, i[:, None]), 1 << 32),
    "one row": (lambda x, i: x[:1][i], 1),
}


@pytest.mark.skipif(torch.cuda.is_available(), reason="a device assert ends the process's CUDA")
@pytest.mark.parametrize("case", BAD_INDICES)
def test_bad_index_raises(case):
    fn, bad = BAD_INDICES[case]
    x, jitted = torch.randn(5, 3), thunderlite.jit(fn, executors=["triton"], fullgraph=True)
    torch.testing.assert_close(jitted(x, torch.tensor([0, 0])), fn(x, torch.tensor([0, 0])))
    assert thunderlite.last_kernels(jitted)
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
        jitted(x, torch.tensor([0, bad]))


def test_indices_outside_their_piece_of_a_cat_are_not_checked(device):
    x, i = torch.randn(5, 3, device=device), torch.tensor([4, 1, 2], device=device)
    check(lambda x, i: torch.cat([x, x.index_select(0, i - 1), x]) * 2, x, i, kernels=1)
