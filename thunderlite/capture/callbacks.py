"""Readies hooks and custom backwards for a backward that the call runs itself.

They run for real, in the middle of the call, when the epilogue has yet to build the objects that
the call made and to replay its writes. So they may hold only what can be passed to a computation,
and must not be able to see a write that is still to come.
"""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from thunderlite.capture import checks
from thunderlite.capture.frames import is_library_frame
from thunderlite.capture.gradients import add_node_hook
from thunderlite.capture.reads import container_kind, contents
from thunderlite.capture.runtime_values import POSES
from thunderlite.capture.traced_tensor import in_trace
from thunderlite.capture.unsupported import Unsupported
from thunderlite.ir import Opaque

if TYPE_CHECKING:
    from thunderlite.capture.host import CaptureHost

# What a call of a module or of another object looks up.
_IMPLIED_NAMES = ("forward", "backward", "vjp", "__call__", "__wrapped__", "_modules")


def _refusal(cause: str) -> Unsupported:
    return Unsupported(
        f"{cause}, and the call runs its backward too", "Call backward() outside the function"
    )


def _function(code: Any, namespace: Any, defaults: Any, keywords: Any, *free: Any) -> Any:
    closure = tuple(cell if is_cell else types.CellType(cell) for is_cell, cell in free)
    fn = types.FunctionType(code, namespace, None, defaults, closure)
    fn.__kwdefaults__ = keywords
    return fn


def _frozen(host: CaptureHost, value: Any) -> Any:
    """What a computation can pass for a part of a hook or of a `ctx`."""
    if torch.is_tensor(value):
        return in_trace(host.tensors.traced(value))
    if type(value) in POSES:
        value = host.values.specialize(value)
    is_tracked = host.reads.is_tracked(value)
    is_sizes = type(value) is list and value and all(type(x) is int for x in value)
    if type(value) is tuple or (is_sizes and not is_tracked):
        host.reads.shallow(value)
        return type(value)(_frozen(host, item) for item in value)
    if is_tracked:
        host.reads.pin(value)
    elif type(value) is types.BuiltinMethodType and not checks.is_permanent(value):
        _frozen(host, value.__self__)
    elif not (checks.is_constant(value) or checks.is_permanent(value)):
        raise _refusal(f"a hook or a ctx holds a {type(value).__name__} that the call makes")
    return Opaque(value)


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _codes(constant)


def _recipe(host: CaptureHost, value: Any) -> tuple[Any, ...]:
    """A function and its arguments, which give the attributes of a `ctx`, or a hook."""
    if type(value) is dict:
        return Opaque(dict), {name: _frozen(host, item) for name, item in value.items()}
    if type(value) is not types.FunctionType or host.reads.is_tracked(value):
        return Opaque(lambda hook: hook), _frozen(host, value)
    steps = (step for code in _codes(value.__code__) for step in dis.get_instructions(code))
    assigned = {step.argval for step in steps if step.opname in ("STORE_DEREF", "DELETE_DEREF")}
    free = []
    for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
        is_cell = host.reads.is_tracked(cell)
        if name in assigned and not is_cell:
            raise _refusal(f"a hook assigns to the variable {name}")
        free.append((is_cell, _frozen(host, cell if is_cell else cell.cell_contents)))
    keywords = {name: _frozen(host, item) for name, item in (value.__kwdefaults__ or {}).items()}
    parts = Opaque(value.__code__), Opaque(value.__globals__), _frozen(host, value.__defaults__)
    return Opaque(_function), *parts, keywords, *free


class _Reach:
    """The objects that some code could get at. Of a namespace, only the names that it mentions."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.objects: dict[int, Any] = {}
        self.names: set[Any] = set(_IMPLIED_NAMES)
        self.namespaces: dict[int, Any] = {}
        pending = list(roots)
        while pending:
            for value in pending:
                if id(value) not in self.objects:
                    self.objects[id(value)] = value
                    pending += self._parts(value)
            found = (ns[name] for ns in self.namespaces.values() for name in self.names & ns.keys())
            pending = [value for value in found if id(value) not in self.objects]

    def _parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if issubclass(kind, torch.Tensor) or checks.is_constant(value) or kind in POSES:
            return ()
        if kind is types.FunctionType:
            if not is_library_frame(value.__code__):
                self.names.update(n for code in _codes(value.__code__) for n in code.co_names)
                self.namespaces[id(value.__globals__)] = value.__globals__
            return *(value.__closure__ or ()), *(value.__defaults__ or ())
        if kind is types.CellType:
            return () if value == types.CellType() else (value.cell_contents,)
        if kind in (types.MethodType, types.BuiltinMethodType, staticmethod, classmethod):
            return getattr(value, "__func__", None), getattr(value, "__self__", None)
        if kind is functools.partial:
            return value.func, value.args, value.keywords
        if container_kind(value) is not None:
            items = contents(value)
            return items.values() if type(items) is dict else items
        if issubclass(kind, type):
            self.namespaces[id(value)] = vars(value)
            return value.__mro__
        if kind.__dictoffset__:
            attributes = object.__getattribute__(value, "__dict__")
            self.namespaces[id(attributes)] = attributes
        return (kind,)

    def sees(self, target: Any, key: Any) -> bool:
        if id(target) in self.namespaces:
            return type(key) is not str or key in self.names
        return id(target) in self.objects and not (
            checks.is_constant(target) or torch.is_tensor(target)
        )


def prepared_bindings(host: CaptureHost, hooks_of_leaves: Iterable[Any]) -> list[Any]:
    """What a computation must bind before its backward. The epilogue binds it all once more."""
    bindings = host.gradients.bindings
    if any(b.bind is add_node_hook for b in bindings):
        raise _refusal("a grad_fn gets a hook")
    if roots := [*hooks_of_leaves, *host.gradients.functions, *(b.value for b in bindings)]:
        reach = _Reach(roots)
        for effect in host.journal.effects:
            args = [arg for arg in effect.args if type(arg) is not Opaque]
            if "**" in effect.template:
                args = list(args[0])
            target, key = (args + [None] * 2)[:2]
            if reach.sees(target, key):
                what = repr(key) if type(key) is str else f"a {type(target).__name__}"
                raise _refusal(
                    f"a hook or a custom Function may use {what}, which the call changes"
                )
    return [(Opaque(b.bind), b.target.proxy, _recipe(host, b.value)) for b in bindings]
