"""The table of functions that capture stands in for. The `lookasides_*` modules fill it.

A lookaside takes the host, then the call's arguments. It returns the result, a `Redirect`, or
MISSING to have the call made as usual.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# By id, since a callable need not be hashable. Each entry keeps its function alive.
LOOKASIDES: dict[int, tuple[Any, Callable[..., Any]]] = {}


def lookaside(*functions: Any) -> Callable[[F], F]:
    def register(handler: F) -> F:
        LOOKASIDES.update({id(fn): (fn, handler) for fn in functions})
        return handler

    return register


def lookaside_with_callee(*functions: Any) -> Callable[[F], F]:
    """For a lookaside that serves several functions. It is told which one, after the host."""

    def register(handler: F) -> F:
        for fn in functions:
            lookaside(fn)(
                lambda host, /, *args, _fn=fn, **kwargs: handler(host, _fn, *args, **kwargs)
            )
        return handler

    return register
