"""Guards what C code is about to look at when it hashes, compares or prints a value."""

from __future__ import annotations

import functools
import types
from typing import Any

import torch

from thunderlite.capture import checks
from thunderlite.capture.classes import is_python_class, slot_descriptors
from thunderlite.capture.reads import Reads, container_kind, contents
from thunderlite.capture.runtime_values import POSES
from thunderlite.capture.unsupported import Unsupported
from thunderlite.interpreter import is_reentrant

_VIEWS: tuple[Any, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_LOOKING = ("__eq__", "__hash__", "__lt__", "__repr__", "__str__")


def inspect_deeply(reads: Reads, value: Any, user: str, *, hashing: bool = False) -> None:
    """`user` names the C function.

    Where it runs a Python `__hash__`, `__eq__` or `__repr__`, that method is taken to depend on its
    object's attributes alone.
    """
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        kind = type(item)
        if id(item) in seen or checks.is_constant(item) or checks.is_permanent(item):
            continue
        seen.add(id(item))
        reads.compared(item)
        if kind in POSES:
            raise Unsupported(f"{user} is given a number that comes from a tensor's values")
        if issubclass(kind, torch.Tensor):
            if not hashing:
                raise Unsupported(f"{user} needs the values of a tensor")
        elif kind is types.MappingProxyType:
            pending.append(checks.mapping_behind(item))
        elif container_kind(item) is not None:
            reads.shallow(item)
            held = contents(item)
            pending += [*held, *held.values()] if isinstance(held, dict) else held
        elif kind is slice:
            pending += (item.start, item.stop, item.step)
        elif isinstance(item, _VIEWS) and not reads.is_tracked(item):
            pending += item
        elif is_reentrant(item):
            continue
        elif isinstance(item, types.SimpleNamespace) and not hashing:
            pending.append(reads.instance_dict(item))
        elif isinstance(item, BaseException) and not hashing:
            pending += (reads.field(item, vars(BaseException)["args"]), reads.instance_dict(item))
        elif kind is functools.partial and not (hashing or reads.is_tracked(item)):
            pending += (item.args, item.keywords)
        elif not is_python_class(kind):
            if reads.is_tracked(item) and kind is not object and kind is not types.FunctionType:
                _pin_if_immutable(reads, item, user)
        elif isinstance(item, int | float | complex | str | bytes):
            if reads.is_tracked(item):
                # No guard can name the value of an instance of a subclass.
                reads.pin(item)
        elif any(_is_python_method(kind, name) for name in _LOOKING[: 2 if hashing else None]):
            if kind.__dictoffset__:
                pending.append(reads.instance_dict(item))
            pending += (reads.field(item, slot) for slot in slot_descriptors(kind))


def _is_python_method(cls: type, name: str) -> bool:
    return isinstance(getattr(cls, name), types.FunctionType)


def _pin_if_immutable(reads: Reads, value: Any, user: str) -> None:
    if type(value).__hash__ is None:
        raise Unsupported(f"{user} reads a {type(value).__name__} from outside the call")
    reads.pin(value)
