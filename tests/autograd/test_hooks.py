"""Hooks and custom Functions run as in eager, between compiled nodes."""

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable

import thunderlite
from tests.autograd.checking import agree, agree_on, leaf
from tests.support import jit, names


def hooks_what_is_used_before(x, w):
    h = x @ w
    early = h.cos()
    h.register_hook(lambda grad: grad * 3)
    h.register_hook(lambda grad: grad + 1)
    return early + h


def hooks_then_writes(x, w):
    h = x * w
    h.register_hook(lambda grad: grad.clamp(-0.2, 0.2))
    early = h + 1
    return h.mul_(4).relu_() * early


def hooks_a_view(x, w):
    h = x * w
    row = h[0]
    row.register_hook(lambda grad: grad * 0)
    return row * 2 + h


def hooks_an_input(x, w):
    x.register_hook(lambda grad: grad * w.detach())
    return x.sin()


def removes_a_hook(x, w):
    h = x * w
    h.register_hook(lambda grad: grad * 0).remove()
    return h.sin()


def hooks_after_a_branch(x, w):
    h = x * w
    y = h.sin()
    h.register_hook(lambda grad: grad * 2)
    if y.sum() < 1000:
        h.register_hook(lambda grad: grad + 1)
    return y + h


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor, w):
        ctx.factor, ctx.mask = factor, x > 0
        result = (x * w).exp()
        ctx.save_for_backward(x, None, result, w)
        return result

    @staticmethod
    def backward(ctx, grad):
        x, _, result, w = ctx.saved_tensors
        for_x, _, for_w = ctx.needs_input_grad
        grad = grad * result * ctx.factor
        return grad * w * ctx.mask if for_x else None, None, grad * x if for_w else None


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(x, factor=2.0):
        return x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[1]

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return -ctx.factor * grad, None


class Several(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_non_differentiable(sign := x.sign())
        return x * 2, sign, x.argmax(), "text", x * 3

    @staticmethod
    def backward(ctx, first, sign, place, text, last):
        return first + 5 * last + 1 + sign


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 7


def applies_functions(x, w):
    h = Scaled.apply(x.t(), 3, w[0].expand(4, 4)).sin()
    return Reversed.apply(h) + h + Scaled.apply(h.detach(), 0.5, w)


def uses_some_outputs(x, w):
    first, sign, place, text, _ = Several.apply(x * w)
    return first * sign * len(text), sign, place


def marks_dirty(x, w):
    h = x * w
    early = h + 1
    InPlace.apply(h)
    return h.sin() * early


def defines_a_function(x, w):
    class Rounded(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.round()

        @staticmethod
        def backward(ctx, grad):
            return grad

    return Rounded.apply(x * 3) * w


PROGRAMS = [
    *(hooks_what_is_used_before, hooks_then_writes, hooks_a_view, hooks_an_input, removes_a_hook),
    *(hooks_after_a_branch, applies_functions, uses_some_outputs, marks_dirty, defines_a_function),
]


@pytest.mark.parametrize("executor", ["torch", "triton"])
@pytest.mark.parametrize("fn", PROGRAMS)
def test_gradients(fn, executor, device):
    agree_on(fn, (4, 4), (4, 4), device=device, executor=executor, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fn", PROGRAMS)
def test_a_backward_inside_the_function(fn, device):
    def step(x, w):
        result = fn(x, w)
        (result[0] if isinstance(result, tuple) else result).sum().backward()
        return x.grad * 1

    def program(wrap):
        wrapped = wrap(step)
        return [wrapped(leaf(4, 4, device=device), leaf(4, 4, device=device)) for _ in range(2)]

    agree(program, rtol=1e-4, atol=1e-4)


def test_the_forward_of_a_function_is_fused_with_its_neighbours(device):
    jitted = jit(lambda x: Reversed.apply(Several.apply(x.sin())[0]).cos(), executors=["triton"])
    jitted(leaf(4, device=device))
    assert not {"sin", "mul", "cos"} & set(names(thunderlite.last_traces(jitted)[-1]))


def test_a_function_can_be_differentiated_twice(device):
    def program(wrap):
        x, w = leaf(4, device=device), leaf(4, device=device)
        y = wrap(lambda x, w: Scaled.apply(x.sin(), 2, w * 0.5).tanh().sum())(x, w)
        return torch.autograd.grad(torch.autograd.grad(y, x, create_graph=True)[0].sum(), (x, w))

    agree(program)


def test_hooks_have_their_effects_in_each_backward(device):
    def program(wrap):
        seen, handles, scale = [], [], [1.0]

        def fn(x):
            mine = []
            h = x.exp()
            h.register_hook(seen.append)
            handles.append(h.register_hook(lambda grad: mine.append(grad) or grad * scale[0]))
            return h.sin().sum(), mine

        wrapped, x, found = wrap(fn), leaf(3, device=device), []
        for i in range(3):
            y, mine = wrapped(x)
            scale[0] += 1
            if i == 1:
                handles[-1].remove()
            y.backward()
            found.append(mine)
        return seen, found, x.grad

    agree(program)


def test_a_returned_intermediate_has_all_of_its_gradient(device):
    def program(wrap):
        net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)).to(device)
        kept, seen = [], []
        net[0].register_forward_hook(lambda module, args, out: kept.append(out))
        net[1].register_forward_hook(
            lambda module, args, out: kept.append(out) or out.retain_grad()
        )
        y = wrap(net)(torch.ones(2, 2, 3, device=device)).square().sum()
        kept[0].register_hook(seen.append)
        found = torch.autograd.grad(y, kept[0], retain_graph=True)
        y.backward()
        return found, seen, kept[1].grad

    agree(program)


def test_backward_hooks_of_modules_and_parameters(device):
    def program(wrap):
        net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)).to(device)
        fn, seen = wrap(net), []
        net[2].register_full_backward_hook(lambda m, into, out: seen.append((into, out)))
        net[1].register_full_backward_hook(lambda m, into, out: (into[0] * 2,))
        net[1].register_full_backward_pre_hook(lambda m, out: (out[0] + 1,))
        net[0].weight.register_hook(lambda grad: grad * 3)
        net[0].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        for _ in range(2):
            fn(torch.ones(2, 3, device=device)).sum().backward()
        return seen, [p.grad for p in net.parameters()]

    agree(program)


def test_a_hook_that_shares_new_state_with_a_backward_inside_runs_eagerly():
    def fn(x):
        seen = []
        h = x * 2
        h.register_hook(seen.append)
        h.sum().backward()
        return seen

    with pytest.warns(thunderlite.FallbackWarning, match="holds a list"):
        assert thunderlite.jit(fn)(leaf(2))[0].tolist() == [1, 1]
