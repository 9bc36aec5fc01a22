"""Instructions for attributes, subscripts, operators and formatting."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .. import attributes, operators, protocols
from ..frame import Frame
from ..host import MISSING
from ..operators import Operator
from .stack import deliver, pop_many

if TYPE_CHECKING:
    from ..machine import Interpreter


def load_attribute(vm: Interpreter, frame: Frame, name: str) -> Frame | None:
    return deliver(frame, attributes.begin_get_attribute(vm, frame.stack.pop(), name))


def load_method(vm: Interpreter, frame: Frame, name: str) -> Frame | None:
    obj = frame.stack.pop()
    method = attributes.find_plain_method(vm, obj, name)
    frame.stack.append(method)
    return deliver(
        frame, attributes.begin_get_attribute(vm, obj, name) if method is MISSING else obj
    )


def store_attribute(vm: Interpreter, frame: Frame, name: str) -> None:
    attributes.set_attribute(vm, frame.stack.pop(), name, frame.stack.pop())


def delete_attribute(vm: Interpreter, frame: Frame, name: str) -> None:
    attributes.set_attribute(vm, frame.stack.pop(), name, MISSING)


def call_super(vm: Interpreter, frame: Frame, has_arguments: bool) -> Frame | None:
    fn, cls, obj = pop_many(frame, 3)
    return deliver(frame, vm.begin_call(fn, (cls, obj) if has_arguments else (), {}))


def load_item(vm: Interpreter, frame: Frame, _: None) -> Frame | None:
    key = frame.stack.pop()
    return deliver(frame, protocols.begin_get_item(vm, frame.stack.pop(), key))


def store_item(vm: Interpreter, frame: Frame, _: None) -> None:
    value, container, key = pop_many(frame, 3)
    protocols.set_item(vm, container, key, value)


def delete_item(vm: Interpreter, frame: Frame, _: None) -> None:
    protocols.delete_item(vm, *pop_many(frame, 2))


def unary(vm: Interpreter, frame: Frame, op: Operator) -> Frame | None:
    return deliver(frame, operators.begin_unary(vm, op, frame.stack.pop()))


def binary(vm: Interpreter, frame: Frame, op: Operator) -> Frame | None:
    right = frame.stack.pop()
    return deliver(frame, operators.begin_binary(vm, op, frame.stack.pop(), right))


def compare(vm: Interpreter, frame: Frame, op: Operator) -> Frame | None:
    right = frame.stack.pop()
    return deliver(frame, operators.begin_compare(vm, op, frame.stack.pop(), right))


def to_bool(vm: Interpreter, frame: Frame, negate: bool) -> None:
    frame.stack[-1] = protocols.truth(vm, frame.stack[-1]) != negate


def identity(vm: Interpreter, frame: Frame, negate: bool) -> None:
    right = frame.stack.pop()
    frame.stack[-1] = operators.is_same(vm, frame.stack[-1], right) != negate


def contains(vm: Interpreter, frame: Frame, negate: bool) -> None:
    container = frame.stack.pop()
    frame.stack[-1] = operators.contains(vm, container, frame.stack[-1]) != negate


def format_value(vm: Interpreter, frame: Frame, _: None) -> None:
    spec = frame.stack.pop()
    frame.stack[-1] = protocols.format_value(vm, frame.stack[-1], spec)


def build_string(vm: Interpreter, frame: Frame, count: int) -> None:
    frame.stack.append(protocols.join(vm, pop_many(frame, count)))
