"""When sizes turn symbolic, what Python may do with them, and what is guarded."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import thunderlite
from tests.capture import user_kernels
from tests.support import assert_same, jit, verify_all
from thunderlite.errors import FallbackWarning
from thunderlite.ir import sizes


def compiles(fn, *calls, **options):
    """Each call is a shape, or a tuple of arguments. Returns the jitted function."""
    jitted = jit(fn, **options)
    for call in calls:
        args = (torch.randn(call),) if all(type(n) is int for n in call) else call
        assert_same(jitted(*args), fn(*args))
        verify_all(jitted)
    return jitted


def count(fn, *calls, **options):
    return thunderlite.cache_misses(compiles(fn, *calls, **options))


def symbolic_dims(jitted):
    return [sizes.is_symbolic(n) for n in thunderlite.last_traces(jitted)[0].inputs[0].shape]


def test_a_size_turns_symbolic_once_it_has_changed():
    assert symbolic_dims(compiles(torch.sin, (3, 4))) == [False, False]
    jitted = compiles(torch.sin, *((n, 4) for n in range(2, 20)))
    assert symbolic_dims(jitted) == [True, False] and thunderlite.cache_misses(jitted) == 2
    assert count(torch.sin, (2, 4), (3, 4), (3, 5), (9, 9), (2, 7)) == 3


def test_dynamic_true_and_false():
    shapes = (3, 3), (4, 5), (6, 2)
    assert (count(torch.sin, *shapes, dynamic=True), count(torch.sin, *shapes, dynamic=False)) == (
        1,
        3,
    )
    calls = [(torch.ones(n), n * 0.5, n) for n in (3, 4, 5, 6)]
    assert count(lambda x, a, n: x[: n - 1] * a, *calls, dynamic=True) == 1


def test_parameters_and_buffers_start_constant():
    jitted = compiles(torch.nn.BatchNorm1d(4).eval(), (3, 4), (5, 4), dynamic=True)
    x, *state = (p for p in thunderlite.last_traces(jitted)[0].inputs if hasattr(p, "meta"))
    assert not x.meta.is_static() and len(state) == 4 and all(p.meta.is_static() for p in state)


@pytest.mark.parametrize("dynamic", [None, False])
def test_mark_dynamic(dynamic):
    torch._dynamo.mark_dynamic(x := torch.randn(3, 4), 1)
    jitted = compiles(lambda x: x.sum(0), (x,), (3, 9), (3, 5), dynamic=dynamic)
    assert symbolic_dims(jitted) == [False, True] and thunderlite.cache_misses(jitted) == 1


def test_mark_static():
    torch._dynamo.mark_static(x := torch.randn(3, 4), 1)
    assert symbolic_dims(compiles(torch.sin, (x,), dynamic=True)) == [True, False]


IDIOMS = [
    lambda x: x.view(-1).view(x.shape[1], x.shape[0]).t().contiguous(),
    lambda x: x + 1 if x.shape == (x * 2).shape and list(x.size()) != [3, 4] else x,
    lambda x: x if 0 in x.shape or not isinstance(x.shape[0], int) else x / len(x),
    lambda x: x.sum() / x.numel() + x.shape.numel() + math.prod(x.shape),
    lambda x: x / math.sqrt(x.size(-1)) * x.size(0) ** -0.5,
    lambda x: x[: min(len(x), 100), : max(x.shape[1] - 1, 1)],
    lambda x: x[: math.ceil(len(x) / 2), divmod(x.shape[1], 2)[0] :],
    lambda x: torch.ones(len(x), len(x)).tril() @ x + torch.arange(x.shape[1]),
    lambda x: torch.mul(*x.chunk(2, -1)) + x.unflatten(1, (2, -1))[:, 0],
    lambda x: (x.shape, x.shape[0] * 2, x.stride(), f"{x.shape} {len(x):3d}"),
    lambda x: x.new_zeros((*x.shape[:-1], 3)) + torch.zeros(torch.Size([len(x), 1])),
    lambda x: F.pad(x, (0, -x.shape[1] % 5)) * torch.tensor(x.shape).sum(),
    lambda x: F.layer_norm(x, x.shape[-1:])[-1, 1:],
    lambda x: F.max_pool2d(F.interpolate(x[None, None], scale_factor=3), 2),
    lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True),
    lambda x: F.pad(x[:, 1:], (0, 0)) + x[:, 1:].double() + torch.ones_like(x[:, 1:]),
    lambda x: x[x > -9].sum() + (x + 1 if x.abs().sum() > 0 else x),
    lambda x: (torch._check(len(x) > 1), torch.einsum("ab,cb->ac", x, x))[1],
]


@pytest.mark.parametrize("executor", ["torch", "triton"])
@pytest.mark.parametrize("fn", IDIOMS, ids=range(len(IDIOMS)))
def test_python_on_sizes_compiles_once(fn, executor, device):
    with torch.device(device):
        assert count(fn, (5, 6), (7, 10), (6, 6), dynamic=True, executors=[executor]) == 1


def test_a_branch_guards_on_its_condition_alone():
    def fn(x):
        return x * 2 if len(x) > 10 else x + 1 if len(x) % 3 else x - 1

    assert count(fn, *((n,) for n in (4, 5, 7, 8, 10)), dynamic=True) == 1
    assert count(fn, *((n,) for n in range(2, 40)), dynamic=True) == 3


def test_a_value_that_python_needs_is_compiled_for():
    assert count(lambda x: [x[i] for i in range(len(x))], (2, 3), (2, 4), (3, 5), dynamic=True) == 2


def test_sizes_that_must_agree_and_those_that_need_not():
    def pairs(*lengths):
        return [(torch.randn(a), torch.randn(b)) for a, b in lengths]

    assert count(lambda a, b: a.sum() + b.sum(), *pairs((4, 4), (5, 7)), dynamic=True) == 1
    jitted = compiles(torch.add, *pairs((4, 4), (5, 5), (5, 1), (1, 6)), dynamic=True)
    with pytest.raises(RuntimeError, match="must match"):
        jitted(torch.ones(5), torch.ones(7))
    jitted = compiles(lambda a, b: F.pad(a, (0, 1)) * b, *pairs((4, 5), (8, 9)), dynamic=True)
    a, b, _ = thunderlite.last_traces(jitted)[0].inputs
    assert b.shape == (a.shape[0] + 1,) and thunderlite.cache_misses(jitted) == 1


def test_a_length_that_is_passed_beside_its_tensor():
    assert count(lambda x, n: x.view(n, 1), *((torch.ones(n), n) for n in range(5, 12))) == 2


def test_strides_that_change():
    views = [(torch.randn(4, n)[:, -3:],) for n in range(5, 12)]
    assert count(lambda x: x.t() * 2, *views) == 2
    assert count(lambda x: x * 2, *((torch.randn(1, n)[:, -1:],) for n in range(5, 12))) == 2


@pytest.mark.parametrize("fn", [torch.gt, torch.add, lambda a, b: torch.where(a > 0, b, a)])
def test_operands_in_different_orders_give_eagers_strides_at_a_size_of_one(fn, device):
    jitted = jit(fn, dynamic=True, executors=["triton"])
    for n, m in [(2, 3), (8, 3), (2, 1), (1, 3)]:
        a, b = torch.randn(3, 1, n).permute(2, 1, 0).to(device), torch.randn(n, m, 3).to(device)
        got, want = jitted(a, b), fn(a, b)
        assert torch.equal(got, want) and got.squeeze().stride() == want.squeeze().stride()


def test_a_write_that_overlaps_only_at_some_sizes(device):
    def fn(x, like):
        x.unfold(0, len(like), 3).add_(1)

    jitted = jit(fn, dynamic=True, executors=["triton"])
    for width in (2, 5):
        ours, theirs = (torch.zeros(14, device=device) for _ in range(2))
        jitted(ours, torch.ones(width))
        fn(theirs, torch.ones(width))
        assert (device == "cuda" and width == 5) or torch.equal(ours, theirs)
    assert thunderlite.cache_misses(jitted) == 2


def test_a_value_of_sizes_alone_ends_no_segment():
    def fn(x):
        return x + 1 if torch.arange(len(x)).sum() > 10 else x - 1

    jitted = compiles(fn, *((n,) for n in (3, 4, 9, 5, 6, 20)), dynamic=True)
    assert thunderlite.cache_misses(jitted) == 2
    assert len(thunderlite.last_prologue_traces(jitted)) == 1


def test_a_later_segment_is_captured_at_other_sizes():
    def fn(x):
        y = x[1:].squeeze(0) * 2
        return y + len(x) if x.sum() > 0 else y.sum(0) - len(x)

    calls = [(sign * torch.ones(n, 3),) for n, sign in ((4, 1), (2, -1), (5, -1), (1, -1), (2, 1))]
    compiles(fn, *calls, dynamic=True)


def test_results_of_a_call_that_runs_for_real():
    @torch.library.custom_op("symbolic_test::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x, x])

    assert count(lambda x: doubled(x + 1)[: len(x)] * x, *((n, 3) for n in range(3, 12))) == 2


def test_a_recurrent_layer_over_many_lengths(device):
    lstm = torch.nn.LSTM(3, 4).to(device)
    with torch.device(device):
        assert count(lambda x: lstm(x)[0].sum(0), *((n, 2, 3) for n in range(3, 12))) == 2


def test_code_that_reads_the_memory_of_a_symbolic_tensor():
    lstm = torch.nn.LSTM(3, 4)

    def fn(x):
        return lstm(torch.nn.utils.rnn.pack_sequence([x, x[1:]]))[0].data.sum(1)

    compiles(fn, (3, 3), (4, 3), (5, 3))


@torch.library.custom_op("sizes_test::trace", mutates_args=())
def _trace(x: torch.Tensor) -> torch.Tensor:
    return x.trace()


def _trace_backward(ctx, grad):
    if type(ctx.size) is not int:
        raise TypeError("It takes constant sizes only.")
    return torch.eye(ctx.size) * grad


_trace.register_fake(lambda x: x.new_empty(()))
_trace.register_autograd(
    _trace_backward,
    setup_context=lambda ctx, inputs, output: setattr(ctx, "size", inputs[0].size(0)),
)


def test_a_backward_that_takes_constant_sizes_only():
    jitted = jit(lambda x: _trace(x), dynamic=True)
    for n in (3, 4, 3):
        jitted(x := torch.randn(n, n, requires_grad=True)).backward()
        assert torch.equal(x.grad, torch.eye(n))
    assert thunderlite.cache_misses(jitted) == 2


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.pad(x, (2, 0)),
        lambda x: F.pad(x, (0, 99 - x.shape[1])),
        lambda x: x.view(32, 4, -1),
        lambda x: x[:, 1:].double(),
    ],
)
def test_a_backward_fixes_no_size(fn):
    jitted = jit(fn)
    for n in range(8, 48, 4):
        x = torch.randn(32, n, requires_grad=True)
        assert_same(*(torch.autograd.grad(f(x).square().sum(), x) for f in (jitted, fn)))
    assert thunderlite.cache_misses(jitted) == 2


def test_a_checkpoint_recomputes_with_the_version_of_its_forward(device):
    def fn(x, w):
        return (x + w).sin().mean(0) @ w.exp()

    def gradient(f):
        losses = [checkpoint(f, x, w, use_reentrant=False) for x in xs]
        return torch.autograd.grad(sum(losses), w)

    xs = [torch.randn(n, 4, device=device) for n in (3, 5, 3, 6)]
    jitted, w = jit(fn, executors=["triton"]), torch.randn(4, device=device, requires_grad=True)
    assert_same(gradient(jitted), gradient(fn))
    checkpoint(jitted, xs[0], w, use_reentrant=False)
    assert symbolic_dims(jitted) == [False, False]


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic", "area"])
@pytest.mark.parametrize("scale", [2.1, 1.05, 2, (0.6, 1)])
def test_interpolation_picks_eagers_pixels(mode, scale, device):
    def fn(x):
        return F.interpolate(x, scale_factor=scale, mode=mode) * 2

    jitted = jit(fn, executors=["triton"])
    for n in (12, 13, 5, 16):
        x = torch.randn(1 + n % 2, 2, n, n, device=device, requires_grad=True)
        results = [(y, torch.autograd.grad(y.sum(), x)) for y in (jitted(x), fn(x))]
        assert_same(*results, rtol=1e-4, atol=1e-4)
    assert mode == "area" or thunderlite.cache_misses(jitted) <= 3


def test_an_error_that_the_program_reads_has_numbers():
    def fn(x):
        try:
            return x[6]
        except IndexError as error:
            return str(error)

    compiles(fn, (3,), (5,), (9,), dynamic=True)


def test_a_run_time_bound_that_is_nan(device):
    x = torch.randn(4, device=device)
    compiles(
        lambda x, n: x.clamp(max=n) * 2, (x, 0.3), (x, math.nan), dynamic=True, executors=["triton"]
    )


def test_cotangents_of_any_layout(device):
    jitted = jit(torch.sin, dynamic=True, executors=["triton"])
    for n, m in [(3, 4), (5, 2), (1, 4)]:
        x, g = (
            torch.randn(n, m, device=device, requires_grad=True),
            torch.randn(m, 2 * n).to(device),
        )
        for cotangent in (g.t()[:n], g[:, :n].contiguous().t(), g[0, 0].expand(n, m), x.detach()):
            assert_same(*(torch.autograd.grad(f(x), x, cotangent) for f in (jitted, torch.sin)))


def test_an_input_that_eager_does_not_save_may_change_before_the_backward(device):
    jitted = jit(lambda x, w: (x + w).sin(), dynamic=True, executors=["triton"])
    for n in (3, 4):
        x, w = torch.randn(n, 5, device=device), torch.randn(5, device=device, requires_grad=True)
        result, want = jitted(x, w), (x + w).cos().sum(0)
        x.zero_()
        assert_same(torch.autograd.grad(result.sum(), w)[0], want.detach())


def test_a_fallback_is_remembered_for_all_sizes():
    jitted = thunderlite.jit(lambda x: x.numpy().sum())
    with pytest.warns(FallbackWarning):
        assert [jitted(torch.ones(n)) for n in range(2, 90)] == list(range(2, 90))
    assert thunderlite.cache_misses(jitted) == 2


@pytest.mark.parametrize("tuned", [False, True])
def test_the_grid_of_a_users_kernel(tuned, device):
    kernel = user_kernels.tuned(user_kernels.add, 8, 16) if tuned else user_kernels.add
    options = {} if tuned else {"BLOCK": 8}
    jitted = jit(
        lambda x: user_kernels.added(x * 2, x, kernel, **options) + 1, executors=["triton"]
    )
    for n in (5, 9, 20, 41, 64):
        assert_same(jitted(x := torch.randn(n, device=device)), 3 * x + 1)
    assert thunderlite.cache_misses(jitted) == 2


def test_an_operator_that_rounds_a_size_gives_a_size():
    def blocks(x):
        return x.new_ones(math.ceil(x.shape[0] / 4), math.floor((x.shape[0] + 6) / 3))

    with torch.library._scoped_library("rounding", "DEF") as library:
        library.define("blocks(Tensor x) -> Tensor")
        library.impl("blocks", blocks, "CompositeExplicitAutograd")
        calls = [(n,) for n in range(5, 18)]
        jitted = compiles(lambda x: torch.ops.rounding.blocks(x) * 2, *calls, dynamic=True)
    (made, _) = thunderlite.last_traces(jitted)[0].operators()
    assert all(map(sizes.is_of_inputs, made.output.shape)) and thunderlite.cache_misses(jitted) == 1
