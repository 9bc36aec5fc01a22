"""The node of a custom `autograd.Function` whose forward has run as part of a compiled one."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

# What the node's forward hands on. An argument would show in `ctx.needs_input_grad`.
_current = threading.local()
_twins: weakref.WeakKeyDictionary[type, Any] = weakref.WeakKeyDictionary()


def _forward(ctx: Any, *inputs: Any) -> Any:
    outputs, differentiable, saved, materialize_grads = _current.call
    _current.call = ctx
    outputs = tuple(t if t is None else t.detach() for t in outputs)
    ctx.save_for_backward(*(outputs[t] if type(t) is int else t for t in saved))
    pairs = zip(outputs, differentiable)
    ctx.mark_non_differentiable(*(t for t, holds in pairs if t is not None and not holds))
    ctx.set_materialize_grads(materialize_grads)
    return outputs


def _twin(cls: Any) -> Any:
    """A Function of the same name and with the same backward."""
    if cls not in _twins:
        name = "backward" if cls.vjp is torch.autograd.Function.vjp else "vjp"
        alive = weakref.ref(cls)

        def backward(ctx: Any, *grads: Any) -> Any:
            return getattr(alive(), name)(ctx, *grads)

        members = {"forward": staticmethod(_forward), "backward": staticmethod(backward)}
        _twins[cls] = type(cls)(cls.__name__, (torch.autograd.Function,), members)
    return _twins[cls]


def apply_custom_function(
    cls: Any,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    differentiable: Sequence[bool],
    saved: Sequence[Any],
    materialize_grads: bool,
) -> tuple[Any, tuple[Any, ...]]:
    """Returns the `ctx`, and the outputs with their history. An int in `saved` names an output."""
    _current.call = outputs, differentiable, saved, materialize_grads
    try:
        results = _twin(cls).apply(*inputs)
        # The graph may outlive the trace, which is what holds the class otherwise.
        _current.call.thunderlite_function = cls
        return _current.call, results
    finally:
        del _current.call
