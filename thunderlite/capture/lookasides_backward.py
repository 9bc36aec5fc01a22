"""`backward()` and `autograd.grad` inside a function.

Either ends a segment, whose last step asks PyTorch's autograd for the gradients. That runs the
compiled backwards of all segments so far. Adding the gradients to `.grad` is traced like any other
code, so it fuses with clipping and with the optimizer's step.
"""

from __future__ import annotations

import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from thunderlite import torch_internals as internals
from thunderlite.capture import checks
from thunderlite.capture.gradients import add_node_hook
from thunderlite.capture.lookasides import lookaside
from thunderlite.capture.reads import contents
from thunderlite.capture.runtime_values import POSES
from thunderlite.capture.traced_tensor import TracedTensor, in_trace
from thunderlite.capture.unsupported import Unsupported
from thunderlite.interpreter import Redirect
from thunderlite.ir import Level, Opaque, Symbol, Tag

if TYPE_CHECKING:
    from thunderlite.capture.host import CaptureHost

_ADVICE = "Call backward() outside the function"


def _owned(grad: torch.Tensor, leaf: torch.Tensor, taken: set[int]) -> torch.Tensor:
    """`grad`, fit to become `leaf.grad`: in its own memory, and with the strides of `leaf`."""
    address = grad.untyped_storage().data_ptr()
    is_free = address not in taken and not getattr(leaf, internals.GRAD_HOOKS)
    taken.add(address)
    if is_free and checks.has_layout(grad, leaf.shape, leaf.stride()) and all(grad.stride()):
        return grad if grad.requires_grad else grad.detach()
    return torch.empty_like(leaf).copy_(grad)


def _function(code: Any, namespace: Any, defaults: Any, keywords: Any, *free: Any) -> Any:
    closure = tuple(cell if is_cell else types.CellType(cell) for is_cell, cell in free)
    fn = types.FunctionType(code, namespace, None, defaults, closure)
    fn.__kwdefaults__ = keywords
    return fn


def gradients(
    outputs: Any, inputs: Any, cotangents: Any, bindings: Any, to_keep: bool, **options: Any
) -> Any:
    for bind, target, (build, *parts) in bindings:
        bind(target, build(*parts))
    # On a device's own thread, a hook that calls a jitted function would wait for this call's lock.
    with torch.autograd.set_multithreading_enabled(False):
        grads = torch.autograd.grad(outputs, inputs, cotangents, **options)
    if not to_keep:
        return grads
    taken = {t.untyped_storage().data_ptr() for t in cotangents or () if t is not None}
    with torch.set_grad_enabled(options["create_graph"]):
        return [g if g is None else _owned(g, leaf, taken) for g, leaf in zip(grads, inputs)]


_GRADIENTS = Symbol("gradients", gradients, Level.PYTHON, frozenset({Tag.EFFECT}))


def _frozen(host: CaptureHost, value: Any) -> Any:
    """What a computation can pass for a part of a hook or of a `ctx`."""
    if torch.is_tensor(value):
        return in_trace(host.tensors.traced(value))
    if type(value) in POSES:
        value = host.values.specialize(value)
    if type(value) is tuple:
        host.reads.shallow(value)
        return tuple(_frozen(host, item) for item in value)
    if checks.is_constant(value) or checks.is_permanent(value):
        return Opaque(value)
    if type(value) is types.BuiltinMethodType and not host.reads.is_tracked(value):
        _frozen(host, value.__self__)
        return Opaque(value)
    if not host.reads.is_tracked(value) or id(value) in host.reads.originals:
        raise Unsupported(
            f"a hook or a ctx holds a {type(value).__name__} that the call makes or changes, "
            "and the call runs their backward too",
            _ADVICE,
        )
    host.reads.pin(value)
    return Opaque(value)


def _recipe(host: CaptureHost, value: Any) -> tuple[Any, ...]:
    """A function and its arguments, which give the attributes of a `ctx`, or a hook."""
    if type(value) is dict:
        return Opaque(dict), {name: _frozen(host, item) for name, item in value.items()}
    if type(value) is not types.FunctionType or host.reads.is_tracked(value):
        return Opaque(lambda hook: hook), _frozen(host, value)
    free = [
        (
            is_cell := host.reads.is_tracked(cell),
            _frozen(host, cell if is_cell else cell.cell_contents),
        )
        for cell in value.__closure__ or ()
    ]
    keywords = {name: _frozen(host, item) for name, item in (value.__kwdefaults__ or {}).items()}
    parts = Opaque(value.__code__), Opaque(value.__globals__), _frozen(host, value.__defaults__)
    return Opaque(_function), *parts, keywords, *free


def _tensors(host: CaptureHost, given: Any) -> list[Any]:
    if not torch.is_tensor(given):
        given = host.vm.call(tuple, (given,))
        host.reads.shallow(given)
    items = [given] if torch.is_tensor(given) else contents(given)
    if not all(t is None or torch.is_tensor(t) for t in items):
        raise Unsupported("autograd is given something other than tensors")
    return [t if t is None else host.tensors.traced(t) for t in items]


def _differentiate(
    host: CaptureHost, outputs: Any, inputs: Any, cotangents: Any, to_keep: bool, **options: Any
) -> Any:
    lists = [x if x is None else _tensors(host, x) for x in (outputs, inputs, cotangents)]
    tensors = [t for items in lists for t in items or () if t is not None]
    host.calls.settle_leaves(tensors)
    # The epilogue binds them once more, for any later backward.
    if any(b.bind is add_node_hook for b in host.gradients.bindings):
        raise Unsupported("a grad_fn gets a hook, and the call runs its backward too", _ADVICE)
    bindings = [
        (Opaque(b.bind), b.target.proxy, _recipe(host, b.value)) for b in host.gradients.bindings
    ]
    host.gradients.bindings = []
    arguments = (items and [in_trace(t) for t in items] for items in lists)
    statement = _GRADIENTS.bind(*arguments, bindings, to_keep, **options)
    return host.calls.find(statement, tensors)


@lookaside(torch.autograd.grad)
def _grad(
    host: CaptureHost,
    /,
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> Any:
    options = {"retain_graph": retain_graph, "create_graph": create_graph}
    options |= {"allow_unused": allow_unused, "materialize_grads": materialize_grads}
    if is_grads_batched or isinstance(inputs, dict):
        raise Unsupported("autograd.grad is given batched gradients, or a dict")
    return _differentiate(host, outputs, inputs, grad_outputs, False, **options)


def _accumulate(leaves: Sequence[Any], grads: Sequence[Any], create_graph: bool) -> None:
    """Interpreted once the gradients are known."""
    with torch.set_grad_enabled(create_graph):
        for leaf, grad in zip(leaves, grads):
            if grad is None:
                continue
            if leaf.grad is None:
                leaf.grad = grad
            elif create_graph:
                leaf.grad = leaf.grad + grad
            else:
                leaf.grad.add_(grad)
            for hook in (getattr(leaf, internals.POST_ACCUMULATE_HOOKS) or {}).values():
                hook(leaf)


def _leaves(host: CaptureHost) -> list[TracedTensor]:
    """All that a backward could fill the `grad` of. It leaves out those that it doesn't reach."""
    leaves = [t for t in host.tensors.keeping_grad if t.requires_grad]
    for caller in host.tensors.callers:
        if (traced := host.tensors.traced(caller.value)).requires_grad:
            if not host.reads.field(caller.value, internals.TensorBase.is_leaf):
                raise Unsupported(
                    "backward() may go on into a graph that was recorded before the call",
                    "Detach the arguments",
                )
            leaves.append(traced)
    return leaves


@lookaside(torch.autograd.backward)
def _backward(
    host: CaptureHost,
    /,
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    grad_variables: Any = None,
    inputs: Any = None,
) -> Redirect:
    tensors = _tensors(host, tensors)
    leaves = _leaves(host) if inputs is None else _tensors(host, inputs)
    leaves = list({id(t): t for t in leaves}.values())
    cotangents = grad_variables if grad_tensors is None else grad_tensors
    options = {"retain_graph": retain_graph, "create_graph": create_graph, "allow_unused": True}
    grads = _differentiate(host, tensors, leaves, cotangents, True, **options)
    visible = [t if t.slot.real is None else t.slot.real for t in leaves]
    return Redirect(_accumulate, (visible, grads, create_graph), {})
