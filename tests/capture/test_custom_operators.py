"""Operators from `torch.library` under `jit`."""

import itertools

import pytest
import torch
from torch import Tensor
from torch.library import custom_op

import thunderlite
from tests.capture import user_kernels as k
from tests.support import assert_same, check, fusions, jit

FUSED = {"executors": ["triton"]}
_numbers = itertools.count()
calls = []

with_and_without_fake = pytest.mark.parametrize("has_fake", [True, False], ids=["fake", "no_fake"])


def operator(fn, fake=None, mutates=(), define=custom_op):
    op = define(f"custom::op{next(_numbers)}", fn, mutates_args=mutates)
    if fake:
        op.register_fake(fake)
    return op


def like_first(x, *rest, **options):
    return torch.empty_like(x)


@pytest.fixture
def x(device):
    calls.clear()
    return torch.randn(6, device=device)


def assert_same_gradients(fn, *args):
    jitted = jit(fn, **FUSED)
    for _ in range(2):
        outcomes = [(y := f(*args), torch.autograd.grad(y.sum(), args)) for f in (jitted, fn)]
        assert_same(*outcomes)
    assert thunderlite.cache_hits(jitted) == 1
    return jitted


@with_and_without_fake
def test_runs_once_a_call(has_fake, x):
    def shift(
        x: Tensor, others: list[Tensor], bias: Tensor | None = None, *, by: int = 1
    ) -> Tensor:
        calls.append(by)
        return x + sum(others) + by

    op = operator(shift, has_fake and like_first)

    def f(x):
        try:
            return op(x.sin(), [x, x * 2], by=3).cos() + op(x, [x]) + op(x, [x])
        except ValueError:
            return x

    assert fusions(check(f, x, **FUSED))
    assert calls == [3, 1, 1] * 4


@with_and_without_fake
def test_writes_and_returns(has_fake, x):
    def bump(x: Tensor, counts: list[Tensor]) -> tuple[Tensor, Tensor]:
        x.add_(1)
        for count in counts:
            count.mul_(2)
        return x * 2, x.sum()

    fake = has_fake and (lambda x, counts: (torch.empty_like(x), x.new_empty(())))
    op = operator(bump, fake, mutates=("x", "counts"))

    def f(x):
        a, b, before = torch.ones_like(x), torch.ones_like(x), x.sin()
        a.add_(x)
        doubled, total = op(x[1:], [a[::2], b])
        return before, x.sin(), doubled + total, a + 1, b + torch.ones_like(x)

    check(f, x, calls=3, **FUSED)


@pytest.mark.parametrize("mutates", [(), ("x",), "unknown"])
def test_returns_nothing(mutates, x):
    def note(x: Tensor) -> None:
        calls.append(x.sum().item())
        if mutates:
            x.zero_()

    op = operator(note, mutates=mutates)

    def f(x):
        y = x + 1
        op(y), op(y), op(x * 2)
        return y + 1

    jitted = check(f, x, calls=1, **FUSED)
    assert calls[:3] == pytest.approx(calls[3:], rel=1e-5) and len(calls) == 6
    assert len(thunderlite.last_prologue_traces(jitted)) == 1


def test_defined_by_a_schema(x):
    with torch.library._scoped_library("by_schema", "DEF") as library:
        library.define("twice_(Tensor(a!) x) -> Tensor(a!)")
        library.define("halves(Tensor x) -> (Tensor, int)")
        library.impl("twice_", lambda x: x.mul_(2), "CompositeExplicitAutograd")
        library.impl("halves", lambda x: (x / 2, 7), x.device.type.upper())

        def f(x):
            y = torch.ops.by_schema.twice_(x).add_(1)
            half, number = torch.ops.by_schema.halves(y)
            return y is x, half * number

        check(f, x, **FUSED)


@with_and_without_fake
def test_a_size_from_data(has_fake, x):
    def positive(x: Tensor) -> Tensor:
        return x[x > 0]

    def fake(x):
        return x.new_empty(torch.library.get_ctx().new_dynamic_size())

    op = operator(positive, has_fake and fake)
    jitted = jit(lambda x: op(x) * 2, **FUSED)
    for given in (x, x.abs(), -x.abs()):
        assert_same(jitted(given), given[given > 0] * 2)


def cube(x: Tensor) -> Tensor:
    return x**3


def save_input(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])


@with_and_without_fake
def test_registered_autograd(has_fake, x):
    op = operator(cube, has_fake and like_first)
    # Not the true derivative, so that only this formula gives eager's result.
    op.register_autograd(lambda ctx, g: g * ctx.saved_tensors[0] * 5, setup_context=save_input)
    jitted = assert_same_gradients(lambda x: op(x.sin()).cos() * x, x.requires_grad_())
    assert thunderlite.last_backward_traces(jitted)


@pytest.mark.parametrize("way", ["kernel", "operator", "library"])
def test_a_backward_that_no_trace_can_hold(way, x, monkeypatch):
    launches, inner = k.count_launches(monkeypatch), operator(cube)

    def by_kernel(ctx, grad):
        k.pad[(1,)]()
        return k.added(grad.contiguous(), ctx.saved_tensors[0], BLOCK=8)

    with torch.library._scoped_library("with_backward", "DEF") as library:
        if way == "library":
            library.define("cube(Tensor x) -> Tensor")
            library.impl("cube", cube, "CompositeExplicitAutograd")
            op = torch.ops.with_backward.cube.default
            torch.library.register_autograd(op, by_kernel, setup_context=save_input, lib=library)
        else:
            op = operator(cube, like_first)
            backward = by_kernel if way == "kernel" else lambda ctx, grad: inner(grad)
            op.register_autograd(backward, setup_context=save_input)
        assert_same_gradients(lambda x: op(x.sin()).cos(), x.requires_grad_())
    assert launches.count("pad") == (0 if way == "operator" else 4)


def test_a_write_in_training(x):
    def observe(x: Tensor, peak: Tensor) -> None:
        peak.copy_(torch.maximum(peak, x.max()))

    op = operator(observe, mutates=("peak",))

    def f(x):
        y, peak = x.exp(), torch.zeros((), device=x.device)
        op(y.detach(), peak)
        return y / peak

    assert_same_gradients(f, x.requires_grad_())


def test_no_registered_autograd_fails_only_in_the_backward(x):
    op = operator(cube, like_first)
    with pytest.warns(thunderlite.FallbackWarning, match="no autograd formula"):
        y = thunderlite.jit(lambda x: op(x) + 1)(x.requires_grad_())
    assert_same(y, x**3 + 1)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        y.sum().backward()


@pytest.mark.parametrize("has_rule", [False, True])
def test_autocast_reaches_what_the_operator_calls(has_rule, device):
    def square(x: Tensor) -> Tensor:
        return x @ x

    op = operator(square, like_first)
    if has_rule:
        op.register_autocast(device, torch.float16)

    def f(x):
        with torch.autocast(device, torch.bfloat16):
            return op(x + 1) * 2

    check(f, torch.randn(4, 4, device=device), **FUSED)


def test_an_error_follows_the_effects_before_it(x):
    def refuse(x: Tensor) -> Tensor:
        raise ValueError("refused")

    op, log = operator(refuse, like_first), []

    def f(x):
        log.append(x.add_(1).shape)
        return op(x)

    want = x + 1
    with pytest.raises(ValueError, match="refused"):
        jit(f, **FUSED)(x)
    assert_same((x, log), (want, [x.shape]))


def test_triton_op(x, monkeypatch):
    # Under the interpreter, `wrap_triton` takes no kernel but an autotuned one.
    launches, add, scale_ = k.count_launches(monkeypatch), k.tuned(k.add, 8), k.tuned(k.scale_, 8)

    def twice(x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        torch.library.wrap_triton(add)[(1,)](x, x, out, x.numel())
        return out

    def triple_(x: Tensor) -> None:
        torch.library.wrap_triton(scale_)[(1,)](x, 3.0, x.numel())

    op = operator(twice, define=torch.library.triton_op)
    op.register_autograd(lambda ctx, grad: op(grad.contiguous()))
    op_ = operator(triple_, mutates=("x",), define=torch.library.triton_op)
    check(lambda x: (x + 1, op_(x), op(x.sin()) + x), x, **FUSED)
    assert launches.count("add") == launches.count("scale_") == 4
    assert_same(jit(twice)(x), x + x)
    assert_same_gradients(lambda x: op(x.sin()).cos(), x.requires_grad_())


def test_a_kernel_that_a_fake_would_launch_never_gets_a_fake_tensor(x):
    def twice(x: Tensor) -> Tensor:
        return k.added(x, x, BLOCK=8)

    op = operator(twice, fake=twice)
    with torch.library._scoped_library("composite", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", twice, "CompositeImplicitAutograd")
        check(lambda x: torch.ops.composite.twice(op(x.sin()) + 1) + 1, x, **FUSED)
