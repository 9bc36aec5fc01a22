"""Compares programs that take gradients with eager."""

import pytest
import torch
from torch import nn

import thunderlite
from tests.support import assert_same, jit
from thunderlite.ir import verify


class Squash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.tanh_())
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 - ctx.saved_tensors[0] ** 2)


def leaf(*shape, device="cpu", dtype=None):
    return torch.randn(*shape, dtype=dtype).to(device).requires_grad_()


def parameter(*shape):
    return nn.Parameter(torch.randn(shape or (3,)))


def grads_of(fn, p, wrap, backward=True):
    """`p.grad` after each of three calls."""
    jitted, found = wrap(fn), []
    for _ in range(3):
        result = jitted(torch.randn(3))
        if backward:
            result.sum().backward()
        found.append(None if p.grad is None else p.grad.clone())
    return found


def agree(program, executor="triton", **tolerances):
    """`program(wrap)` gives the same whether `wrap` is `jit` or does nothing."""
    jitted, outcomes = [], []

    def compiling(fn):
        jitted.append(jit(fn, executors=[executor]))
        return jitted[-1]

    for wrap in (compiling, lambda fn: fn):
        torch.manual_seed(0)
        outcomes.append(program(wrap))
    assert_same(*outcomes, **tolerances)
    for fn in jitted:
        for trace in (*thunderlite.last_traces(fn), *thunderlite.last_backward_traces(fn)):
            verify(trace)
    return jitted[0]


def agree_on_best_device(program, executor="torch"):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_default_device(device)
    try:
        agree(program, executor)
    finally:
        torch.set_default_device(None)


def agree_in_eager(program):
    torch.manual_seed(0)
    want = program(lambda fn: fn)
    torch.manual_seed(0)
    with pytest.warns(thunderlite.FallbackWarning):
        got = program(thunderlite.jit)
    torch.testing.assert_close(got, want)


def agree_on(fn, *shapes, device="cpu", executor="triton", **tolerances):
    """The results of `fn` on leaves of these shapes, and the gradients of all of them."""

    def program(wrap):
        wrapped, observed = wrap(fn), []
        for _ in range(2):
            inputs = [leaf(*shape, device=device) for shape in shapes]
            result = wrapped(*inputs)
            results = result if isinstance(result, tuple) else (result,)
            outputs = [t for t in results if t.requires_grad]
            torch.autograd.backward(outputs, [torch.randn(t.shape).to(t) for t in outputs])
            observed.append((results, [t.requires_grad for t in results], [t.grad for t in inputs]))
        return observed

    return agree(program, executor, **tolerances)


def saved_by(fn, *args):
    """The result, and the bytes of each storage that is saved for its backward."""
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        return fn(*args), sizes


def nodes_behind(tensor):
    """The names of the nodes of its graph, other than those of leaves."""
    seen, pending = {}, [tensor.grad_fn]
    for node in pending:
        if node is not None and node not in seen and not hasattr(node, "variable"):
            seen[node] = node.name()
            pending += (parent for parent, _ in node.next_functions)
    return list(seen.values())
