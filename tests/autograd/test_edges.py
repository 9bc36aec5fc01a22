"""Programs at the edges of autograd's rules. They give eager's results, or else run in eager."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import thunderlite
from tests.autograd.checking import (
    Squash,
    agree_in_eager,
    agree_on_best_device,
    grads_of,
    parameter,
)


def test_assigning_data_keeps_the_gradient():
    def program(wrap):
        w, b = parameter(), parameter()

        def f(x):
            w.data = w.data.clamp(-0.5, 0.5)
            return w * x + b

        return grads_of(f, w, wrap)

    agree_in_eager(program)


def test_assigning_data_of_an_intermediate_keeps_its_history():
    def program(wrap):
        w = parameter()

        def f(x):
            h = w * x
            h.data = h.data.sign()
            return h * x + w

        return grads_of(f, w, wrap)

    agree_in_eager(program)


def test_a_function_saves_the_argument_that_it_marks_dirty():
    def program(wrap):
        p, jitted = parameter(), wrap(lambda h: Squash.apply(h))
        for _ in range(2):
            jitted(p * 2).sum().backward()
        return p.grad

    agree_on_best_device(program)


@pytest.mark.parametrize("change", ["data.add_", "data =", "fused SGD"])
def test_a_bias_that_eager_does_not_save_changes_without_a_new_version(change):
    def program(wrap):
        w, b = parameter(4, 4), parameter(4)
        jitted = wrap(lambda x: (x @ w + b).tanh().sum())
        for _ in range(2):
            loss = jitted(torch.randn(3, 4))
            if change == "data.add_":
                b.data.add_(1)
            elif change == "data =":
                b.data = b.data + 1
            else:
                b.grad = torch.ones(4)
                torch.optim.SGD([b], 0.5, fused=True).step()
            loss.backward()
        return w.grad

    agree_on_best_device(program, "triton")


def test_a_hook_on_a_view_of_an_input_whose_own_view_is_returned():
    def program(wrap):
        p = parameter(3, 3)

        def f(x):
            t = p.t()
            t.register_hook(lambda g: g * 2)
            return t[0]

        return grads_of(f, p, wrap)

    agree_on_best_device(program)


def two_heads(p, q):
    def f(x):
        h = (p * x).sin()
        return h.sum(), (h * q).sum()

    return f


def test_the_hook_of_a_parameter_that_feeds_an_unused_output_does_not_run():
    def program(wrap):
        p, q = parameter(), parameter()
        q.register_hook(lambda g: g * 2)
        jitted = wrap(two_heads(p, q))
        for _ in range(2):
            jitted(torch.randn(3))[0].backward()
        return p.grad

    agree_on_best_device(program)


def test_an_unused_output_runs_no_post_accumulate_hook():
    def program(wrap):
        p, q, calls = parameter(), parameter(), []
        q.register_post_accumulate_grad_hook(lambda t: calls.append(1))
        jitted = wrap(two_heads(p, q))
        for _ in range(2):
            jitted(torch.randn(3))[0].backward()
        return len(calls)

    agree_on_best_device(program)


def test_an_unused_output_leaves_the_graph_behind_its_input_alone():
    def program(wrap):
        p, q = parameter(), parameter()

        def f(x, y):
            h = (p * x).sin()
            return h.sum(), (h * y).sum()

        jitted = wrap(f)
        for _ in range(2):
            y = q.exp()
            y.sum().backward()
            jitted(torch.randn(3), y)[0].backward()
        return p.grad, q.grad

    agree_on_best_device(program)


def test_two_losses_that_share_only_a_step_which_saves_nothing():
    def program(wrap):
        p = parameter()

        def f(x):
            h = p.double()
            return (h * x).sin().sum(), (h * x).cos().sum()

        jitted = wrap(f)
        for _ in range(2):
            for loss in jitted(torch.randn(3)):
                loss.backward()
        return p.grad

    agree_on_best_device(program)


def test_a_small_slice_that_eager_does_not_save_may_change():
    def program(wrap):
        w, buffer = parameter(4, 4), torch.randn(6, 4)
        jitted = wrap(lambda x, y: (x @ w + y).tanh().sum())
        for _ in range(2):
            loss = jitted(torch.randn(3, 4), buffer[3])
            buffer.normal_()
            loss.backward()
        return w.grad

    agree_on_best_device(program, "triton")


def test_the_backward_of_a_custom_operator_needs_real_tensors():
    @torch.library.custom_op("tests::by_numpy", mutates_args=())
    def by_numpy(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    by_numpy.register_fake(lambda x: torch.empty_like(x))
    by_numpy.register_autograd(lambda ctx, grad: torch.from_numpy(grad.numpy() * 2))
    p = parameter()
    with pytest.warns(thunderlite.FallbackWarning, match="can't be traced"):
        thunderlite.jit(lambda x: by_numpy(x))(p).sum().backward()
    assert p.grad.tolist() == [2, 2, 2]


def test_an_argument_that_is_changed_after_the_call_fails_only_the_steps_that_saved_it():
    def program(wrap):
        p = parameter()

        def f(h):
            y = h + 1
            h.relu_()
            return y

        jitted = wrap(f)
        for _ in range(2):
            y = jitted(h := p * 2)
            h.mul_(2)
            y.sum().backward()
        return p.grad

    agree_on_best_device(program)


def test_a_returned_result_may_change_if_its_gradient_is_not_asked_for():
    def program(wrap):
        p = parameter()

        def f(x):
            h = p * x
            return h.sum(), h.softmax(0)

        jitted = wrap(f)
        for _ in range(2):
            loss, probabilities = jitted(torch.randn(3))
            probabilities *= 100
            loss.backward()
        return p.grad

    agree_on_best_device(program)


def test_an_argument_starts_to_require_grad_and_a_later_branch_goes_another_way():
    def program(wrap):
        def f(x):
            x.requires_grad_()
            h = x * 2
            return h.sin() if h.sum() > 0 else h.cos()

        jitted = wrap(f)
        return [jitted(torch.full((2,), v)) for v in (-1.0, 1.0, -1.0, 1.0)]

    agree_on_best_device(program)


def test_an_input_behind_a_custom_function_and_an_unused_output_gets_none():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    def program(wrap):
        p, q = parameter(), parameter()
        jitted = wrap(lambda x, y: ((h := (p * x).sin()).sum(), (h * y).sum()))
        for _ in range(2):
            jitted(torch.randn(3), Twice.apply(q))[0].backward()
        return q.grad

    agree_on_best_device(program)


def test_a_second_backward_gives_none_to_an_input_that_feeds_an_unused_output():
    def program(wrap):
        p, q = parameter(), parameter()
        jitted = wrap(lambda x, y: ((h := x.sin().sin()).sum(), (h * y).sum()))
        for _ in range(2):
            (grad,) = torch.autograd.grad(jitted(p, q * 2)[0], p, create_graph=True)
            grad.sum().backward()
        return q.grad

    agree_on_best_device(program)


def test_a_view_that_is_made_to_require_grad_is_a_leaf():
    def f(x):
        view = x.flatten().requires_grad_()
        return view.is_leaf, view.grad_fn

    agree_on_best_device(lambda wrap: wrap(f)(torch.ones(2, 2)))


@pytest.mark.parametrize("name", ["cse", "dce", "order_proxies"])
@pytest.mark.parametrize("is_inside", [True, False])
def test_public_passes_keep_hooks_functions_and_checkpoints(name, is_inside):
    class Pass(thunderlite.Transform):
        def transform_traces_pre_prologue(self, prologue, trace, epilogue, **kwargs):
            return prologue, getattr(thunderlite.transforms, name)(trace), epilogue

    def f(p):
        a, b = p.sin(), p.sin()
        a.register_hook(lambda g: g * 0)
        h = Squash.apply(a + b) * checkpoint(torch.tanh, p * 2, use_reentrant=False)
        return h.sum().backward() if is_inside else h

    found = []
    for run in (thunderlite.jit(f, fullgraph=True, transforms=[Pass()]), f):
        if (h := run(p := torch.arange(3.0).requires_grad_())) is not None:
            h.sum().backward()
        found.append(p.grad)
    torch.testing.assert_close(*found)


def test_an_input_that_overlaps_itself_takes_a_gradient_in_place():
    def f(x):
        x[0].mul_(3)
        return x.sin()

    def program(wrap):
        w = parameter()
        wrap(f)((w * 2).expand(2, *w.shape)).sum().backward()
        return w.grad

    agree_in_eager(program)


def test_an_input_has_no_history_until_it_takes_a_gradient_in_place():
    def f(h, c, d):
        c *= h  # This saves `h` only if `c` has a history.
        h[0] = 1
        torch._foreach_add_([h, d], 1)
        return c + h

    def program(wrap):
        w = parameter()
        c, d = torch.full_like(w, 2), torch.ones_like(w)
        wrap(f)(w * 2, c, d).sum().backward()
        return w.grad, c.requires_grad, d.requires_grad

    agree_on_best_device(program)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def in_a_checkpoint(a):
    return torch.utils.checkpoint.checkpoint(lambda x: (x + 1) ** 2, a, use_reentrant=False)


# Eager saves the exponent, though the gradient has no use for it.
@pytest.mark.parametrize(
    "saves", [torch.abs, lambda a: 2**a, lambda a: Square.apply(a), in_a_checkpoint]
)
def test_a_saved_input_that_is_changed_through_another_raises_in_the_backward(saves):
    def late(a, b):
        result = saves(a)
        b[1] = 1
        return result

    def early(a, b):
        unsaved = a + 1
        b[1] = 1
        return a.abs() + 0 * unsaved

    a = torch.tensor([-1.0, -2.0], requires_grad=True)
    with pytest.warns(thunderlite.FallbackWarning, match="changed through another"):
        result = thunderlite.jit(late)(a, a.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
    a = torch.tensor([-1.0, -2.0], requires_grad=True)
    thunderlite.jit(early, fullgraph=True)(a, a.detach()).sum().backward()
    assert a.grad.tolist() == [-1.0, 1.0]
