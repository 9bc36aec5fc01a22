"""Instructions for `match`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..attributes import find_attribute, get_attribute
from ..frame import Frame
from ..host import MISSING
from ..iteration import items
from ..operators import search
from ..protocols import length, to_repr, truth
from ..values import class_flags, class_name, has_type, type_name
from .stack import pop_many

if TYPE_CHECKING:
    from ..machine import Interpreter

# Flags of a type, from CPython's object.h.
SEQUENCE, MAPPING, _MATCHES_SELF = 1 << 5, 1 << 6, 1 << 22


def match_flag(vm: Interpreter, frame: Frame, flag: int) -> None:
    frame.stack.append(bool(class_flags(vm.host.type_of(frame.stack[-1])) & flag))


def push_length(vm: Interpreter, frame: Frame, _: None) -> None:
    frame.stack.append(length(vm, frame.stack[-1]))


def match_keys(vm: Interpreter, frame: Frame, _: None) -> None:
    subject, keys = frame.stack[-2:]
    absent = object()
    values: list[Any] = []
    for position, key in enumerate(keys):
        if search(vm, keys[:position], key):
            raise ValueError(f"mapping pattern checks duplicate key ({to_repr(vm, key)})")
        values.append(vm.invoke(get_attribute(vm, subject, "get"), key, absent))
        if values[-1] is absent:
            frame.stack.append(None)
            return
    frame.stack.append(tuple(values))


def match_class(vm: Interpreter, frame: Frame, positional: int) -> None:
    subject, cls, names = pop_many(frame, 3)
    if not has_type(vm, cls, type):
        raise TypeError("called match pattern must be a class")
    matched = truth(vm, vm.invoke(isinstance, subject, cls))
    frame.stack.append(_captures(vm, subject, cls, positional, names) if matched else None)


def _captures(
    vm: Interpreter, subject: Any, cls: type, positional: int, keywords: tuple[str, ...]
) -> tuple[Any, ...] | None:
    values, names = [], []
    if positional:
        declared = find_attribute(vm, cls, "__match_args__")
        if declared is MISSING:
            values = [subject] if class_flags(cls) & _MATCHES_SELF else []
        elif type(declared) is tuple:
            names = items(vm, declared)
        else:
            raise TypeError(
                f"{class_name(cls)}.__match_args__ must be a tuple (got {type_name(vm, declared)})"
            )
        allowed = len(values) + len(names)
        if positional > allowed:
            raise TypeError(
                f"{class_name(cls)}() accepts {allowed} positional "
                f"sub-pattern{'' if allowed == 1 else 's'} ({positional} given)"
            )
    seen = set()
    for name in (*names[:positional], *keywords):
        if type(name) is not str:
            raise TypeError(f"__match_args__ elements must be strings (got {type_name(vm, name)})")
        if name in seen:
            raise TypeError(f"{class_name(cls)}() got multiple sub-patterns for attribute {name!r}")
        seen.add(name)
        values.append(find_attribute(vm, subject, name))
        if values[-1] is MISSING:
            return None
    return tuple(values)
