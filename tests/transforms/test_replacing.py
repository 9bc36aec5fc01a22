"""`replace_symbol` and `replace_pattern`. Replacements compute something else, so that it shows."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import thunderlite
from tests.support import assert_same, captured, jit, names, verify_all
from tests.transforms.hooks import After, Before
from thunderlite.ir import InvalidTrace
from thunderlite.transforms import replace_pattern, replace_symbol

aten = torch.ops.aten


def same_as(expected, fn, transform, *args, **options):
    """Results, arguments and gradients are those of `expected`."""
    jitted = jit(fn, transforms=transform if type(transform) is list else [transform], **options)
    for _ in range(2):
        found = []
        for run in (jitted, expected):
            own = [a.detach().clone().requires_grad_(a.requires_grad) for a in args]
            if (result := run(*own)).requires_grad:
                result.float().square().sum().backward()
            found.append((result, result.stride(), own, [a.grad for a in own]))
        assert_same(*found)
    verify_all(jitted)
    return jitted


def leaf(*shape, device="cpu"):
    return torch.randn(*shape, device=device, requires_grad=True)


@pytest.mark.parametrize("target", [torch.relu, F.relu, torch.Tensor.relu, aten.relu])
def test_every_spelling_is_replaced_and_the_backward_follows(target):
    same_as(
        lambda x: x.sin().sin().sin(),
        lambda x: nn.ReLU()(torch.relu(x.relu())),
        Before(replace_symbol, target, torch.sin),
        leaf(3),
    )


def test_a_function_whose_arguments_differ_in_order_is_another():
    def fn(x):
        return x.where(x > 0, -x) + torch.where(x > 0, x, -x)

    transform = Before(replace_symbol, torch.where, lambda c, a, b: a)
    same_as(lambda x: x.abs() + x, fn, transform, leaf(4))


def test_the_replacement_is_fused(device):
    transform = Before(replace_symbol, F.gelu, lambda x: x * torch.sigmoid(1.702 * x))
    jitted = same_as(
        lambda x: x * torch.sigmoid(1.702 * x) + 1,
        lambda x: nn.GELU()(x) + 1,
        transform,
        leaf(4, 8, device=device),
        executors=["triton"],
    )
    assert len(thunderlite.last_kernels(jitted)) == 2
    assert len(names(thunderlite.last_traces(jitted)[-1])) == 1


def test_an_argument_that_matters_is_not_dropped():
    jitted = jit(nn.GELU("tanh"), transforms=[Before(replace_symbol, F.gelu, lambda x: x)])
    with pytest.raises(TypeError, match=r"(?s)approximate.*in place of `gelu`.*Before"):
        jitted(leaf(3))


def test_a_checker_chooses():
    transform = Before(replace_symbol, torch.sin, torch.cos, checker=lambda x: x.ndim == 2)
    same_as(lambda x: x.cos().sum(0).sin(), lambda x: x.sin().sum(0).sin(), transform, leaf(2, 3))


def test_an_operator_is_found_inside_a_call():
    transform = Before(replace_symbol, aten.mm.default, lambda a, b: (a @ b).tanh())
    same_as(lambda x, w: F.linear(x, w).tanh(), F.linear, transform, leaf(2, 3, 4), leaf(5, 4))


def test_transforms_see_each_other_s_calls_in_order():
    first = Before(replace_symbol, torch.sin, lambda x: x.cos() * 2)
    second = Before(replace_symbol, torch.cos, torch.exp)
    same_as(lambda x: x.exp() * 2, torch.sin, [first, second], leaf(3))
    same_as(lambda x: x.cos() * 2, torch.sin, [second, first], leaf(3))


@pytest.mark.parametrize(
    "replacement",
    [
        lambda x: x,
        lambda x: x.t().contiguous().t() * 2,
        lambda x: x[0].expand(2, 3),
        lambda x: torch.cat([x, x * 2])[2:],
        lambda x: x * torch.tensor([1.0, 2.0, 3.0]) + torch.arange(3),
        lambda x: x + (x.round() - x).detach(),
        lambda x: x.clone().mul_(2),
    ],
)
def test_a_result_has_the_strides_and_the_own_memory_of_the_old_one(replacement):
    same_as(
        lambda x: replacement(x).clone(memory_format=torch.contiguous_format).view(6).add_(1),
        lambda x: x.neg().view(6).add_(1),
        Before(replace_symbol, torch.neg, replacement),
        leaf(2, 3),
    )


def test_a_call_in_place_stays_in_place():
    def fn(x):
        F.relu(y := x * 2, inplace=True)
        return y

    same_as(lambda x: (x * 2).sin(), fn, Before(replace_symbol, F.relu, torch.sin), leaf(3))


def test_several_results():
    transform = Before(replace_symbol, torch.max, lambda x, dim: x.min(dim))
    same_as(
        lambda x: x.min(1).values * x.min(1).indices,
        lambda x: torch.mul(*x.max(1)),
        transform,
        leaf(4, 5),
    )


@pytest.mark.parametrize("is_inside", [False, True])
def test_the_replacement_runs_under_the_autocast_of_the_call(is_inside):
    def under_autocast(fn):
        return torch.autocast("cpu", torch.bfloat16)(fn) if is_inside else fn

    transform = Before(replace_symbol, F.linear, lambda x, w: (x @ w.T).tanh())
    with torch.autocast("cpu", torch.bfloat16, enabled=not is_inside):
        same_as(
            under_autocast(lambda x, w: (x @ w.T).tanh()),
            under_autocast(lambda x, w: F.linear(x, w)),
            transform,
            leaf(2, 4),
            leaf(3, 4),
        )


def test_grad_modes_inside_and_around_the_replacement():
    def scaled(x):
        with torch.no_grad():
            scale = x.abs().max()
        return x / scale

    def program(act):
        return lambda x: act(x) * torch.no_grad()(lambda: act(x))()

    transform = Before(replace_symbol, torch.sin, scaled)
    same_as(program(scaled), program(torch.sin), transform, leaf(3))
    with torch.inference_mode():
        same_as(scaled, torch.sin, transform, torch.randn(3))


def test_a_tensor_from_outside_is_read_on_each_call():
    scale, x = torch.ones(3), torch.randn(3)
    jitted = jit(torch.sin, transforms=[Before(replace_symbol, torch.sin, lambda x: x * scale)])
    assert_same(jitted(x), x)
    scale.fill_(2)
    assert_same(jitted(x), x * 2)


def test_run_time_numbers_and_sizes_stay_right():
    def replacement(x, k):
        return x * (k + 0.5) / x.shape[0] if x.shape[0] > 3 else x - k

    def program(mul):
        def fn(x, k):
            y = mul(x[x > 0], k)
            return y + 1 if y.sum() > 0 else y

        return fn

    jitted = jit(program(torch.mul), transforms=[Before(replace_symbol, torch.mul, replacement)])
    for count, k in [(5, 1.0), (6, 2.0), (7, 3.0), (8, 4.0), (2, 5.0), (3, 6.0), (9, 7.0)]:
        x = torch.arange(count - 9.0, count + 1)
        assert_same(jitted(x, k), program(replacement)(x, k))
    assert thunderlite.cache_hits(jitted) >= 2


def test_after_optimization_it_reaches_the_backward():
    x = leaf(3)
    transform = After(replace_symbol, torch.cos, lambda x: x * 2)
    jit(torch.sin, executors=[], transforms=[transform])(x).sum().backward()
    assert_same(x.grad, x.detach() * 2)


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad * 2)


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (lambda x: x.sum(), r"gives cpu f32\[\], where cpu f32\[3\] is due"),
        (lambda x: x.double(), r"gives cpu f64\[3\]"),
        (lambda x: None, "gives nothing"),
        (lambda x: x if x.sum() > 0 else -x, "needs the values"),
        (lambda x: x[x > 0], "can't be told from metadata"),
        (Doubling.apply, "backward would be lost"),
        (nn.Linear(3, 3), "from outside that requires grad"),
        (lambda x, total=torch.zeros(3): total.add_(x), "writes to a tensor from outside"),  # noqa: B008
    ],
)
def test_a_replacement_that_does_not_fit_is_named(replacement, message):
    jitted = jit(lambda x: x.sin(), transforms=[Before(replace_symbol, torch.sin, replacement)])
    with pytest.raises(InvalidTrace, match=rf"(?s)`sin` \(.*test_replacing.py.*{message}.*Before"):
        jitted(leaf(3))


def test_bad_arguments():
    trace = captured(torch.sin, torch.ones(2))
    assert replace_symbol(trace, torch.cos, torch.tan) is trace
    assert replace_pattern(trace, lambda x: x.cos(), torch.tan) is trace
    with pytest.raises(TypeError, match="neither a function of torch"):
        replace_symbol(trace, "sin", torch.cos)
    with pytest.raises(TypeError, match="takes a trace"):
        replace_pattern(None, torch.sin, torch.cos)
    for pattern, message in [
        (lambda x: x if x.sum() > 0 else -x, "can't branch"),
        (lambda x: x, "must compute one tensor"),
        (lambda x, y: x.sin(), "parameter y"),
        (lambda x: x.sin_(), "in place"),
    ]:
        with pytest.raises(TypeError, match=message):
            replace_pattern(trace, pattern, torch.cos)


def swish(x):
    return x * torch.sigmoid(x)


def gated(x):
    a, b = x.chunk(2, dim=-1)
    return torch.cat([F.silu(a) * b, b], -1)


@pytest.mark.parametrize(
    ("pattern", "program"),
    [
        (swish, swish),
        (swish, lambda x: x.sigmoid().mul(x)),
        (lambda x: 1 / (1 - x.exp()), None),
        (lambda x: 2 * -x / 3, lambda x: x.neg().mul(2).div(3)),
        (lambda x: x - x.mean(-1, keepdim=True), lambda x: x - torch.mean(x, 1, True)),
        (lambda x: x.relu() ** 2, lambda x: nn.ReLU()(x).pow(2)),
        (lambda x: F.softmax(x / x.shape[-1] ** 0.5, dim=-1), lambda x: (x / 2.0).softmax(1)),
        (lambda x: x - x.max(1, keepdim=True).values, None),
        (lambda x: (x @ x.T)[:, :1] * x, None),
        (lambda x: F.layer_norm(x, x.shape[-1:]).float().to(x.dtype), None),
        (gated, None),
    ],
)
def test_a_pattern_matches_however_it_is_spelled(pattern, program):
    jitted = same_as(
        lambda x: x.exp().cos() + 1,
        lambda x: (program or pattern)(x.exp()) + 1,
        Before(replace_pattern, pattern, torch.cos),
        leaf(3, 4),
    )
    assert names(thunderlite.last_traces(jitted)[1]) == ["exp", "cos", "add"]


def changes_its_input(x):
    gate = (y := x * 1).sigmoid()
    return y.add_(1) * gate


def changes_its_gate(x):
    (gate := (y := x.detach()).sigmoid())[0] = 5
    return y * gate


def hooks_its_gate(x):
    (gate := x.sigmoid()).register_hook(lambda grad: grad * 2)
    return x * gate


@pytest.mark.parametrize(
    ("pattern", "program"),
    [
        (swish, lambda x: x * (x + 1).sigmoid()),
        (swish, lambda x: x * torch.no_grad()(lambda: x.sigmoid())()),
        (swish, changes_its_input),
        (swish, changes_its_gate),
        (swish, hooks_its_gate),
        (lambda x: x.sin() * 2, lambda x: x.sin() * 3),
        (lambda x: x.sin() - x, lambda x: x - x.sin()),
        (lambda x: x.sin() + x, lambda x: x.sin().add(x, alpha=2)),
        (lambda x: F.gelu(x), lambda x: F.gelu(x, approximate="tanh")),
        (lambda x: x.softmax(0), lambda x: x.softmax(1)),
        (lambda x: x.chunk(2)[0].repeat(2, 1), lambda x: x.chunk(2)[1].repeat(2, 1)),
        (lambda x: x.half().float(), lambda x: x.bfloat16().float()),
    ],
)
def test_what_only_looks_alike_stays(pattern, program):
    same_as(program, program, Before(replace_pattern, pattern, torch.cos), leaf(4, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_parameters_match_tensors_and_numbers_and_casts_may_be_absent(dtype):
    def norm(x, weight, eps):
        wide = x.to(torch.float32)
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
        return weight * wide.to(x.dtype)

    same_as(
        lambda x, w: (x * w + 0.25) * w + 0.5,
        lambda x, w: norm(norm(x, w, 0.25), w, 0.5),
        Before(replace_pattern, norm, lambda x, weight, eps: x * weight + eps),
        leaf(3, 4).to(dtype),
        leaf(4).to(dtype),
    )


def test_a_part_that_is_used_elsewhere_stays_and_matches_do_not_overlap():
    def fn(x):
        gate = x.sigmoid()
        return x * gate + gate

    transform = Before(replace_pattern, swish, torch.cos)
    same_as(lambda x: x.cos() + x.sigmoid(), fn, transform, leaf(3))
    same_as(
        lambda x: x.cos() * 2,
        lambda x: checkpoint(swish, x, use_reentrant=False) * 2,
        transform,
        leaf(3),
    )
    twice = Before(replace_pattern, lambda x: x.sin().sin(), torch.exp)
    same_as(lambda x: x.exp().sin(), lambda x: x.sin().sin().sin(), twice, leaf(3))


def test_a_checker_chooses_among_matches():
    transform = Before(replace_pattern, swish, torch.cos, checker=lambda x: x.ndim == 1)
    same_as(lambda x: swish(x)[0].cos(), lambda x: swish(swish(x)[0]), transform, leaf(2, 3))


def test_running_statistics_take_no_gradient():
    edit = Before(lambda trace: replace_symbol(trace, F.batch_norm, F.batch_norm))
    ours, theirs, x = torch.nn.BatchNorm1d(4), torch.nn.BatchNorm1d(4), torch.randn(3, 4)
    assert_same(jit(ours, transforms=[edit])(x), theirs(x))
    assert_same(ours.running_var, theirs.running_var)


def test_a_custom_operator_brings_its_backward():
    @torch.library.custom_op("replacing::passing", mutates_args=())
    def passing(x: torch.Tensor) -> torch.Tensor:
        return x.round()

    passing.register_fake(torch.empty_like)
    passing.register_autograd(lambda ctx, grad: grad * 3)
    edit = Before(lambda trace: replace_symbol(trace, torch.sin, lambda x: passing(x)))
    x = torch.randn(4, requires_grad=True)
    (y := jit(lambda x: x.sin(), transforms=[edit])(x)).sum().backward()
    assert_same((y.detach(), x.grad), (x.detach().round(), torch.full((4,), 3.0)))


def test_a_tensor_whose_gradient_is_asked_for_stays_in_the_way():
    def fn(x):
        gate = x.sigmoid()
        return torch.autograd.grad((x * gate).sum(), gate)[0]

    edit = Before(lambda trace: replace_pattern(trace, lambda x: x * x.sigmoid(), F.silu))
    x = torch.randn(4, requires_grad=True)
    assert_same(jit(fn, transforms=[edit])(x), fn(x))
