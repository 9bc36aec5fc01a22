"""Lookasides for tensors as Python objects: their text, their copies and their flags."""

from __future__ import annotations

import copy
import operator
from typing import TYPE_CHECKING, Any

import torch

from thunderlite import torch_internals as internals
from thunderlite.capture import checks, tensor_fields
from thunderlite.capture.lookasides import lookaside
from thunderlite.capture.runtime_values import POSES
from thunderlite.capture.unsupported import Unsupported
from thunderlite.interpreter import MISSING, Redirect
from thunderlite.ir import Level, Opaque, Symbol, trees

if TYPE_CHECKING:
    from thunderlite.capture.host import CaptureHost


_REPR = Symbol("repr", repr, Level.PYTHON)
_FORMAT = Symbol("format", format, Level.PYTHON)


@lookaside(torch.Tensor.__repr__)
def _repr(host: CaptureHost, tensor: Any, /, **kwargs: Any) -> Any:
    symbol = (
        Symbol("repr", torch.Tensor.__repr__, Level.PYTHON)
        if kwargs or type(tensor) is torch.nn.Parameter
        else _REPR
    )
    return host.calls.value_of(symbol, tensor, **kwargs)


def _is_run_time(value: Any) -> bool:
    return any(isinstance(x, torch.Tensor) or type(x) in POSES for x in trees.leaves(value))


def _container_repr(items: Any) -> str:
    """Interpreted in place of the C code, which can't print what is known only at run time."""
    if isinstance(items, dict):
        return "{" + ", ".join([f"{key!r}: {value!r}" for key, value in items.items()]) + "}"
    text = ", ".join([repr(item) for item in items])
    return f"[{text}]" if isinstance(items, list) else f"({text}{',' * (len(items) == 1)})"


def _size_repr(size: Any) -> str:
    return f"torch.Size({list(size)})"


@lookaside(torch.Size.__repr__)
def _repr_of_size(host: CaptureHost, size: Any, /) -> Any:
    return Redirect(_size_repr, (size,), {}) if _is_run_time(list(size)) else MISSING


def _results_repr(results: Any, name: str, fields: tuple[str, ...]) -> str:
    lines = ",\n".join([f"{field}={item!r}" for field, item in zip(fields, results)])
    return f"torch.return_types.{name}(\n{lines})"


@lookaside(*(cls.__repr__ for cls in torch.return_types.all_return_types))
def _repr_of_results(host: CaptureHost, results: Any, /) -> Any:
    cls = type(results)
    return Redirect(_results_repr, (results, cls.__name__, cls.__match_args__), {})


@lookaside(list.__repr__, tuple.__repr__, dict.__repr__)
def _repr_of_container(host: CaptureHost, items: Any, /) -> Any:
    return Redirect(_container_repr, (items,), {}) if _is_run_time(items) else MISSING


_INTERPOLATE = Symbol("mod", operator.mod, Level.PYTHON)


@lookaside(str.__mod__)
def _interpolate(host: CaptureHost, template: Any, values: Any, /) -> Any:
    items = values if type(values) is tuple else (values,)
    is_plain = all(
        isinstance(x, torch.Tensor) or type(x) in POSES or checks.is_constant(x) for x in items
    )
    if is_plain and any(isinstance(x, torch.Tensor) for x in items):
        kept = tuple(Opaque(x) if checks.is_constant(x) else x for x in items)
        return host.calls.value_of(_INTERPOLATE, template, kept)
    return MISSING


@lookaside(torch.Tensor.__format__)
def _format(host: CaptureHost, tensor: Any, spec: str, /) -> Any:
    return host.calls.value_of(_FORMAT, tensor, spec)


# Copies and flags


def _refuse_to_copy_autograd_state(host: CaptureHost, tensor: Any) -> None:
    if host.tensors.traced(tensor).requires_grad:
        raise Unsupported("a tensor that requires gradients is copied", "Use clone()")
    if type(tensor) is torch.nn.Parameter or host.vm.getattr(tensor, "grad") is not None:
        raise Unsupported("a parameter, or a tensor with a gradient, is copied")
    if host.vm.truth(host.instance_dict(tensor)):
        raise Unsupported("a tensor with attributes is copied")


@lookaside(torch.Tensor.__deepcopy__)
def _deepcopy(host: CaptureHost, tensor: Any, memo: Any, /) -> Any:
    _refuse_to_copy_autograd_state(host, tensor)
    # Eager copies whole storages, so that the copies of two views are views again.
    traced, earlier = host.tensors.traced(tensor), memo.setdefault(id(_deepcopy), [])
    is_shared = any(t.slot.memory is traced.slot.memory for t in earlier)
    earlier.append(traced)
    memories = [t.slot.memory for t in earlier]
    callers = [e for e in host.tensors.callers if e.memory in memories]
    if last := tuple(i for i, e in enumerate(callers) if e.memory is traced.slot.memory):
        is_shared |= bool(
            host.reads.call(checks.overlapping, tuple(e.value for e in callers), last)
        )
    if is_shared or not traced.slot.proxy.meta.is_dense():
        raise Unsupported("a view is deep-copied, with the memory that it shares")
    return host.vm.call(torch.clone, (tensor,))


@lookaside(copy.copy)
def _copy(host: CaptureHost, value: Any = None, /, **kwargs: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return MISSING
    _refuse_to_copy_autograd_state(host, value)
    return host.vm.call(torch.detach, (value,))


@lookaside(torch.autograd.Variable)
def _variable(host: CaptureHost, /, data: Any, requires_grad: bool = False) -> Any:
    return _requires_grad(host, host.vm.call(torch.detach, (data,)), requires_grad)


@lookaside(internals.TensorBase.requires_grad_)
def _requires_grad(host: CaptureHost, tensor: Any, /, requires_grad: bool = True) -> Any:
    tensor_fields.write(host, tensor, "requires_grad", requires_grad)
    return tensor


@lookaside(internals.TensorBase.detach_)
def _detach_in_place(host: CaptureHost, tensor: Any, /) -> Any:
    tensor_fields.detach_in_place(host, tensor)
    return tensor


@lookaside(internals.LEGACY_CONSTRUCTOR.__instancecheck__)
def _is_legacy_instance(host: CaptureHost, cls: Any, value: Any, /) -> bool:
    return isinstance(value, torch.Tensor) and isinstance(host.tensors.traced(value), cls)
