"""Random operators inside kernels: their distributions, their masks and their seeds."""

import math

import pytest
import torch
import torch.nn.functional as F

import thunderlite
from tests.ops.recording import record
from tests.support import fusions, jit, names, verify_all
from tests.triton_executor.checking import left_to_torch
from thunderlite.fusion.scheduler import schedule
from thunderlite.ir import TensorMeta, TensorProxy, Trace, trees
from thunderlite.ops import prims, random
from thunderlite.transforms.seeded_random import seed_random_operators
from thunderlite_triton import compiler, executor
from thunderlite_triton.printer import print_kernel

N = 1 << 20 if torch.cuda.is_available() else 4096


def fused(fn, *args, left=(), **options):
    jitted = jit(fn, executors=["triton"], **options)
    result = jitted(*args)
    verify_all(jitted)
    assert thunderlite.last_kernels(jitted)
    assert left_to_torch(jitted) == {"draw_seeds", *left}
    return result, jitted


def uncorrelated(a, b):
    return torch.corrcoef(torch.stack([a, b]))[0, 1].abs() < 5 / math.sqrt(len(a))


def seeded(jitted, *args):
    torch.manual_seed(5)
    return jitted(*args)


def test_the_reference_gives_the_known_answer_of_philox():
    bits = prims.random_bits(torch.tensor(0), 0, (4,))
    assert bits.tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize(
    "fn, mean, variance",
    [
        (lambda x: torch.rand(N, device=x.device, dtype=x.dtype), 0.5, 1 / 12),
        (lambda x: torch.empty_like(x).uniform_(-1, 3), 1, 4 / 3),
        (lambda x: torch.randn_like(x), 0, 1),
        (lambda x: torch.randn_like(x) ** 2, 1, 2),
        (lambda x: (x + 1).normal_(2, 0.5), 2, 0.25),
        (lambda x: torch.normal(x, 2.0), 0.25, 4),
        (lambda x: torch.bernoulli(x), 0.25, 3 / 16),
        (lambda x: torch.bernoulli(x, 0.75), 0.75, 3 / 16),
        (lambda x: F.dropout(x * 4, 0.2), 1, 0.25),
        (lambda x: torch.native_dropout(x * 4, 0.5, True)[0], 1, 1),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_distributions(fn, mean, variance, dtype, device):
    got, _ = fused(fn, torch.full((N,), 0.25, dtype=dtype, device=device))
    assert got.dtype == dtype
    got = got.double()
    assert abs(got.mean() - mean) < 5 * math.sqrt(variance / N)
    assert abs(got.var() / variance - 1) < 15 / math.sqrt(N)
    assert all(uncorrelated(got[lag:], got[:-lag]) for lag in (1, 2, 4))


def test_edges_are_exact(device):
    def fn(x, p):
        halves = [torch.rand_like(x, dtype=d) for d in (torch.bfloat16, torch.float16)]
        return torch.bernoulli(x, 0.0), torch.bernoulli(x, 1.0), torch.bernoulli(p), halves

    x = torch.zeros(N, device=device)
    p = (torch.arange(N, device=device) % 2).float()
    (never, always, either, halves), _ = fused(fn, x, p)
    assert not never.any() and always.all() and torch.equal(either, p)
    assert all(h.min() >= 0 and 0.99 < h.max() < 1 for h in halves)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_returns_its_mask(dtype, device):
    x = torch.randn(6, 50, 7, device=device).to(dtype).permute(2, 0, 1)
    (y, mask), _ = fused(lambda x: torch.native_dropout(x, 0.3, True), x)
    assert (y.stride(), mask.stride(), mask.dtype) == (x.stride(), x.stride(), torch.bool)
    assert torch.equal(y, (x.float() * mask * (1 / 0.7)).to(dtype))


@pytest.mark.parametrize("dynamic", [False, True])
def test_values_do_not_depend_on_the_kernel(dynamic, device):
    x = torch.zeros(37, 150, device=device)
    uses = [
        lambda u: u.t().contiguous(),
        lambda u: u.amax(0),
        lambda u: u - u.amax(1, keepdim=True),
        lambda u: u[3, 5] * 2,
        lambda u: torch.cat([u[:, 1::3], u.flip(1)], 1),
    ]
    whole = seeded(jit(lambda x: torch.rand_like(x), executors=["triton"]), x)
    for use in uses:
        _, jitted = fused(lambda x, use=use: use(torch.rand_like(x)), x, dynamic=dynamic)
        assert torch.equal(seeded(jitted, x), use(whole))


def test_pytorch_gives_the_same_numbers(device):
    def fn(x):
        wide = torch.rand_like(x, dtype=torch.float64)
        return torch.rand_like(x), wide, torch.bernoulli(x), F.dropout(x, 0.4), torch.randn_like(x)

    x = torch.rand(9, 31, device=device).t()
    _, jitted = fused(fn, x)
    traces = thunderlite.last_traces(jitted)
    unfused = next(t for t in traces if "draw_seeds" in names(t)).python_callable()
    got, want = seeded(jitted, x), trees.leaves(seeded(unfused, x))
    torch.testing.assert_close(got[:3], tuple(want[:3]), rtol=0, atol=0)
    torch.testing.assert_close(got[3:], tuple(want[3:]), check_stride=True)


def region_of_bits(shape, device):
    """The last 8 elements of each row of so many random numbers."""
    seed = TensorProxy("seed", TensorMeta((), (), torch.int64, device))
    whole = TensorProxy("whole", TensorMeta.contiguous(shape, torch.float32, device))
    draw = random.UNIFORM.bind(seed, 0, 1, shape, (0, 1), torch.float32, output=whole)
    tail = record(lambda x: x[:, -8:] * 1, torch.empty(shape, device="meta"), device=device)
    steps = [s.substituted({tail.inputs[0]: whole}) for s in tail.bound_symbols]
    return Trace("region", (seed,), (draw, *steps), tail.output)


def test_elements_far_apart_differ(device):
    seed = torch.tensor(-12345, device=device)
    (got,) = executor.compile(region_of_bits((8, 2**32), seed.device)).fn(seed)
    assert got.unique().numel() == 64


def test_layers_share_a_draw_and_a_kernel(device):
    def fn(x, w):
        for _ in range(4):
            x = F.layer_norm(x + F.dropout(x @ w, 0.1), (32,))
        return x

    args = torch.randn(64, 32, device=device), torch.randn(32, 32, device=device)
    _, jitted = fused(fn, *args, left=["mm"])
    assert names(thunderlite.last_traces(jitted)[-1]).count("draw_seeds") == 1
    assert [len(f.sym.kernels) for f in fusions(jitted)] == [1] * 4
    assert len({f.sym for f in fusions(jitted)}) == 1


def test_seeding_inside_the_function(device):
    def fn(x):
        before = torch.rand_like(x)
        torch.manual_seed(1)
        first, second = torch.rand_like(x), torch.rand_like(x)
        torch.manual_seed(1)
        return before, first, second, torch.rand_like(x)

    (before, first, second, again), _ = fused(fn, torch.zeros(N, device=device))
    assert torch.equal(first, again)
    assert uncorrelated(before, first) and uncorrelated(first, second)


def test_fills_of_memory_that_others_see(device):
    def fn(x):
        y = x + 1
        row = y[0]
        y.uniform_(2, 3)
        x[:, ::2].uniform_(4, 5)
        return row * 1, y, torch.empty_like(x).normal_().uniform_(6, 7)

    x = torch.zeros(4, 6, device=device)
    (row, y, twice), _ = fused(fn, x)
    assert torch.equal(row, y[0]) and (y.floor() == 2).all() and (twice.floor() == 6).all()
    assert (x[:, ::2].floor() == 4).all() and not x[:, 1::2].any()


def test_what_stays_with_pytorch_keeps_its_numbers(device):
    generator = torch.Generator(device)
    x = torch.ones(50, device=device)
    for fn, executors in [
        (lambda x: F.dropout(x, 0.5) + torch.randn_like(x), ["torch"]),
        (lambda x: x + torch.rand(50, generator=generator.manual_seed(1), device=device), None),
        (lambda x: torch.normal(x, x) + torch.randint_like(x, 9), None),
    ]:
        jitted = jit(fn, executors=executors or ["triton"])
        torch.testing.assert_close(seeded(jitted, x), seeded(fn, x))


@pytest.mark.parametrize(
    "fn", [lambda x: x.uniform_(2, 1), lambda x: x.normal_(0, -1), lambda x: x.bernoulli_(1.5)]
)
def test_bad_parameters_raise(fn, device):
    with pytest.raises(RuntimeError):
        thunderlite.jit(fn, executors=["triton"])(torch.zeros(3, device=device))


def test_philox_runs_once_for_four_elements():
    def fn(x, residual):
        y = torch.native_dropout(x, 0.1, True)[0] + residual
        return y, torch.native_layer_norm(y, (768,), None, None, 1e-5)[0]

    x = torch.empty(8192, 768, dtype=torch.bfloat16, device="meta")
    sources = []
    for program in (fn, lambda x, residual: torch.native_dropout(x, 0.1, True)[0]):
        region = record(program, x, x.float(), device="cuda:0")
        region = seed_random_operators(region, lambda op: True, lambda op: False)
        draw, *steps = region.bound_symbols
        region = region.replace(inputs=(*region.inputs, *draw.outputs), bound_symbols=steps)
        sources += (print_kernel(nest).source for nest in schedule(region).kernels)
    # A thread has 24 and 8 elements, and a run of Philox takes at most 20 products.
    products = [ptx.count("mul.hi.u32") for ptx in compiler.ptx_of(sources)]
    assert len(products) == 2 and 0 < products[0] <= 6 * 20 and 0 < products[1] <= 2 * 20
