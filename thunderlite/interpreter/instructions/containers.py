"""Instructions that build and unpack containers.

The container being built is new, so filling it skips the host, unless that hashes a key that could
be a stand-in or have a Python `__hash__`.
"""

from __future__ import annotations

import itertools
import sys
from typing import TYPE_CHECKING, Any

from ..attributes import find_attribute
from ..frame import Frame
from ..host import MISSING
from ..iteration import Iteration, is_iterable, items, mapping_items
from ..protocols import length
from ..values import PRIMITIVES, concrete, native, type_name
from .stack import pop_many

if TYPE_CHECKING:
    from ..machine import Interpreter


def _add(vm: Interpreter, members: set[Any], member: Any) -> None:
    if type(member) in PRIMITIVES:
        members.add(member)
    else:
        native(vm, set.add, members, member)


def _store(vm: Interpreter, mapping: dict[Any, Any], key: Any, value: Any) -> None:
    if type(key) in PRIMITIVES:
        mapping[key] = value
    else:
        native(vm, dict.__setitem__, mapping, key, value)


def build_tuple(vm: Interpreter, frame: Frame, count: int) -> None:
    frame.stack.append(tuple(pop_many(frame, count)))


def build_list(vm: Interpreter, frame: Frame, count: int) -> None:
    frame.stack.append(pop_many(frame, count))


def build_set(vm: Interpreter, frame: Frame, count: int) -> None:
    members: set[Any] = set()
    for member in pop_many(frame, count):
        _add(vm, members, member)
    frame.stack.append(members)


def build_dict(vm: Interpreter, frame: Frame, count: int) -> None:
    flat = pop_many(frame, 2 * count)
    mapping: dict[Any, Any] = {}
    for key, value in zip(flat[::2], flat[1::2]):
        _store(vm, mapping, key, value)
    frame.stack.append(mapping)


def build_dict_from_keys(vm: Interpreter, frame: Frame, count: int) -> None:
    keys = frame.stack.pop()  # a constant
    frame.stack.append(dict(zip(keys, pop_many(frame, count))))


def list_append(vm: Interpreter, frame: Frame, depth: int) -> None:
    value = frame.stack.pop()
    frame.stack[-depth].append(value)


def set_add(vm: Interpreter, frame: Frame, depth: int) -> None:
    member = frame.stack.pop()
    _add(vm, frame.stack[-depth], member)


def dict_add(vm: Interpreter, frame: Frame, depth: int) -> None:
    key, value = pop_many(frame, 2)
    _store(vm, frame.stack[-depth], key, value)


def list_extend(vm: Interpreter, frame: Frame, depth: int) -> None:
    iterable = frame.stack.pop()
    if not is_iterable(vm, iterable):
        raise TypeError(f"Value after * must be an iterable, not {type_name(vm, iterable)}")
    frame.stack[-depth].extend(Iteration(vm, iterable))


def set_update(vm: Interpreter, frame: Frame, depth: int) -> None:
    iterable = frame.stack.pop()
    if type(iterable) in (set, frozenset):
        native(vm, set.update, frame.stack[-depth], iterable)  # gives another order than adding
        return
    for member in Iteration(vm, iterable):
        _add(vm, frame.stack[-depth], member)


def dict_update(vm: Interpreter, frame: Frame, depth: int) -> None:
    source = frame.stack.pop()
    entries = mapping_items(vm, source)
    if entries is None:
        raise TypeError(f"'{type_name(vm, source)}' object is not a mapping")
    for key, value in entries:
        _store(vm, frame.stack[-depth], key, value)


def describe_callee(vm: Interpreter, first: Any, second: Any) -> str:
    """How errors name the function in the two stack slots below the arguments of a call."""
    fn = second if first is MISSING else first
    name, module = find_attribute(vm, fn, "__qualname__"), find_attribute(vm, fn, "__module__")
    if type(name) is not str:
        return f"{type_name(vm, fn)} object"
    return f"{module}.{name}()" if type(module) is str and module != "builtins" else f"{name}()"


def merge_keywords(vm: Interpreter, frame: Frame, depth: int) -> None:
    source = frame.stack.pop()
    keywords = frame.stack[-depth]
    callee = frame.stack[-depth - 3 : -depth - 1]
    entries = mapping_items(vm, source)
    if entries is None:
        raise TypeError(
            f"{describe_callee(vm, *callee)} argument after ** must be a mapping, "
            f"not {type_name(vm, source)}"
        )
    for key, value in entries:
        if not issubclass(vm.host.type_of(key), str):
            raise TypeError("keywords must be strings")
        key = concrete(vm, key, str)
        if key in keywords:
            raise TypeError(
                f"{describe_callee(vm, *callee)} got multiple values for keyword argument '{key}'"
            )
        keywords[key] = value


def _check_unpackable(vm: Interpreter, value: Any) -> None:
    if not is_iterable(vm, value):
        raise TypeError(f"cannot unpack non-iterable {type_name(vm, value)} object")


def unpack(vm: Interpreter, frame: Frame, count: int) -> None:
    source = frame.stack.pop()
    _check_unpackable(vm, source)
    values = list(itertools.islice(Iteration(vm, source), count + 1))
    if len(values) < count:
        raise ValueError(f"not enough values to unpack (expected {count}, got {len(values)})")
    if len(values) > count:
        sized = sys.version_info >= (3, 14) and type(source) in (list, tuple, dict)
        got = f", got {length(vm, source)}" if sized else ""
        raise ValueError(f"too many values to unpack (expected {count}{got})")
    frame.stack += reversed(values)


def unpack_starred(vm: Interpreter, frame: Frame, counts: tuple[int, int]) -> None:
    before, behind = counts
    source = frame.stack.pop()
    _check_unpackable(vm, source)
    values = items(vm, source)
    end = len(values) - behind
    if end < before:
        raise ValueError(
            f"not enough values to unpack (expected at least {before + behind}, got {len(values)})"
        )
    frame.stack += reversed([*values[:before], values[before:end], *values[end:]])
