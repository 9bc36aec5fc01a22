"""`backward()` inside a jitted function, where hooks and custom Functions share its state."""

import types
import weakref

import pytest
import torch
from torch import nn

from tests.autograd.checking import agree_in_eager, agree_on_best_device, grads_of, parameter

settings = {}


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -settings["scale"] * grad


def test_a_backward_inside_sees_what_the_call_has_set():
    def program(wrap):
        p, settings["scale"], found = nn.Parameter(torch.ones(2)), 0.0, []

        def f(x, scale):
            settings["scale"] = scale
            Reverse.apply(p * x).sum().backward()

        jitted = wrap(f)
        for scale in (1.0, 2.0, 1.0, 2.0, 1.0):
            p.grad = None
            jitted(torch.ones(2), scale)
            found.append(p.grad)
        return found

    agree_in_eager(program)


class Reentrant(torch.autograd.Function):
    """As in DeepSpeed's and Megatron's checkpoints, and in reversible layers."""

    @staticmethod
    def forward(ctx, module, x):
        ctx.module = module
        ctx.save_for_backward(x)
        return module(x)

    @staticmethod
    def backward(ctx, grad):
        assert torch.autograd._is_checkpoint_valid()
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.module(x).backward(grad)
        return None, x.grad


def test_zero_grad_comes_before_a_nested_backward():
    def program(wrap):
        p, layer = parameter(), nn.Linear(3, 1)

        def f(x):
            layer.zero_grad()
            Reentrant.apply(layer, p * x).sum().backward()

        return grads_of(f, layer.weight, wrap, backward=False)

    agree_on_best_device(program)


def test_a_list_that_a_hook_fills_is_cleared_first():
    def program(wrap):
        p, seen = parameter(), []
        p.register_hook(lambda g: seen.append(g.clone()))

        def f(x):
            seen.clear()
            (p * x).sum().backward()

        grads_of(f, p, wrap, backward=False)
        return seen

    agree_in_eager(program)


def test_a_hook_is_removed_between_two_backwards_inside():
    def program(wrap):
        p = parameter()

        def f(x):
            handle = p.register_hook(lambda g: g * 2)
            (p * x).sum().backward()
            handle.remove()
            (p * x).sum().backward()

        return grads_of(f, p, wrap, backward=False)

    agree_on_best_device(program)


def test_a_hook_sets_a_variable_of_the_call():
    def program(wrap):
        p = parameter()

        def f(x):
            got = None

            def keep(grad):
                nonlocal got
                got = grad

            y = p * x
            y.register_hook(keep)
            y.sin().sum().backward()
            return got

        jitted = wrap(f)
        return [jitted(torch.randn(3)) for _ in range(2)]

    agree_in_eager(program)


def test_a_variable_that_a_hook_reads_changes_between_two_backwards():
    def program(wrap):
        p = parameter()

        def f(x):
            scale, y = 2, p * x
            y.register_hook(lambda g: g * scale)
            y.sum().backward(retain_graph=True)
            scale = 5
            y.sum().backward()

        return grads_of(f, p, wrap, backward=False)

    agree_on_best_device(program)


def test_a_backward_inside_runs_the_hooks_of_accumulate_grad():
    def program(wrap):
        p = parameter()
        node = torch.autograd.graph.get_gradient_edge(p).node
        node.register_prehook(lambda grads: (grads[0] / 2,))
        return grads_of(lambda x: (p * x).sum().backward(), p, wrap, backward=False)

    agree_on_best_device(program)


def test_an_argument_starts_to_require_grad_before_a_backward_inside():
    def program(wrap):
        p = parameter()

        def f(x):
            x.requires_grad_()
            (p * x).sum().backward()
            return x.grad.sign()

        jitted = wrap(f)
        return [jitted(torch.randn(3)) for _ in range(2)]

    agree_on_best_device(program)


@pytest.mark.parametrize("cut", ["detach", "detach_"])
def test_truncated_backpropagation_through_time(cut):
    def program(wrap):
        p = parameter()

        def step(x, h):
            h = (p * x + (h.detach() if cut == "detach" else h.detach_())).tanh()
            h.sum().backward()
            return h

        jitted, h = wrap(step), torch.zeros(3)
        for _ in range(3):
            h = jitted(torch.randn(3), h)
        return p.grad

    agree_on_best_device(program)


def test_a_ctx_holds_a_list_of_constants():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.sizes = list(x.shape)
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return (grad * 2).view(ctx.sizes)

    def program(wrap):
        p = parameter()
        return grads_of(lambda x: Scale.apply(p * x).sum().backward(), p, wrap, backward=False)

    agree_on_best_device(program)


@pytest.mark.parametrize("way", ["property", "getattr", "keyword", "slot", "weakref"])
def test_a_hook_may_reach_what_the_call_has_set_in_any_way(way):
    class State:
        factor = 1.0
        scale = property(lambda self: self.factor)

    class Holder:
        __slots__ = ("state",)

    def program(wrap):
        state, holder, name, p = State(), Holder(), "fac", parameter()
        holder.state, reference = state, weakref.ref(state)
        hooks = {
            "property": lambda g: g * state.scale,
            "getattr": lambda g: g * getattr(state, name + "tor"),
            "keyword": lambda g, *, state=state: g * state.factor,
            "slot": lambda g: g * holder.state.factor,
            "weakref": lambda g: g * reference().factor,
        }
        p.register_hook(hooks[way])

        def f(x):
            state.factor = x.sum().item()
            p.sum().backward()

        return grads_of(f, p, wrap, backward=False)

    agree_in_eager(program)


def test_a_hook_reads_a_tensor_whose_data_the_call_has_set():
    def program(wrap):
        p, mask = parameter(), torch.ones(3)
        p.register_hook(lambda g: g * mask)

        def f(x):
            mask.data = (x > 0).float()
            p.sum().backward()

        return grads_of(f, p, wrap, backward=False)

    agree_in_eager(program)


def test_a_hook_changes_a_number_that_the_call_has_read():
    def program(wrap):
        p, state = parameter(), types.SimpleNamespace(count=0)

        def hook(grad):
            state.count += 1

        def f():
            before = state.count
            p.sum().backward()
            return before, state.count

        p.register_hook(hook)
        wrapped = wrap(f)
        return [wrapped() for _ in range(5)]

    agree_in_eager(program)


def test_a_parameter_that_is_frozen_between_forward_and_backward():
    def program(wrap):
        p, q = parameter(), parameter()

        def f(x):
            loss = (p * q * x).sum()
            q.requires_grad_(False)
            loss.backward()
            q.requires_grad_(True)

        return grads_of(f, p, wrap, backward=False), q.grad

    agree_on_best_device(program)
