"""The decoded form of a code object, the same on every version of Python."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

Instruction = tuple[Callable[[Any, Any, Any], Any], Any]
"""A function of (interpreter, frame, argument), and its argument."""


class Block(enum.Enum):
    EXCEPT = enum.auto()
    FINALLY = enum.auto()
    WITH = enum.auto()
    CLEANUP = enum.auto()  # added by the compiler


@dataclass(slots=True)
class Handler:
    """Where an exception goes."""

    target: int
    depth: int
    pushes_position: bool
    block: Block
    outer: Handler | None = None

    def chain(self) -> Iterator[Handler]:
        handler: Handler | None = self
        while handler is not None:
            yield handler
            handler = handler.outer


@dataclass(slots=True)
class Program:
    instructions: list[Instruction]
    lines: list[int]
    handlers: list[Handler | None]
    names: tuple[str, ...]
    """Of the frame's variables: arguments, other locals, cells, then free variables."""
    cells: frozenset[int]
    """The variables that hold a cell."""
    local_count: int
    """The number of variables before the free ones."""
    keywords: dict[str, int]
    """The arguments that can be passed by name."""
    plain_arity: int
    """The number of arguments if all are positional, else -1."""
