"""Instructions that move values on the stack, and helpers for the other families."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..frame import Frame

if TYPE_CHECKING:
    from ..machine import Interpreter


def pop_many(frame: Frame, count: int) -> list[Any]:
    start = len(frame.stack) - count
    values = frame.stack[start:]
    del frame.stack[start:]
    return values


def deliver(frame: Frame, result: Any) -> Frame | None:
    """Push the result of a `begin_...` function, or hand its frame to the dispatch loop."""
    if type(result) is Frame:
        return result
    frame.stack.append(result)
    return None


def push(vm: Interpreter, frame: Frame, value: Any) -> None:
    frame.stack.append(value)


def pop(vm: Interpreter, frame: Frame, _: None) -> None:
    frame.stack.pop()


def copy(vm: Interpreter, frame: Frame, depth: int) -> None:
    frame.stack.append(frame.stack[-depth])


def swap(vm: Interpreter, frame: Frame, depth: int) -> None:
    stack = frame.stack
    stack[-1], stack[-depth] = stack[-depth], stack[-1]


def apply(vm: Interpreter, frame: Frame, fn: Callable[[Interpreter, Any], Any]) -> None:
    """Replace the top of the stack by a function of it."""
    frame.stack[-1] = fn(vm, frame.stack[-1])


def construct(vm: Interpreter, frame: Frame, argument: tuple[Callable[..., Any], int]) -> None:
    """Replace the top values by what a constructor makes of them. It must not look into them."""
    constructor, count = argument
    frame.stack.append(constructor(*pop_many(frame, count)))
