"""What `jit` returns for a function."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

from thunderlite.pipeline import Options
from thunderlite.runtime.dispatcher import Dispatcher


class JittedFunction:
    __slots__ = ("__dict__", "__weakref__", "_dispatcher", "_original")

    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._original = fn
        self._dispatcher = Dispatcher(options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._dispatcher(self._original, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        binds = instance is not None and isinstance(self._original, types.FunctionType)
        return types.MethodType(self, instance) if binds else self

    def __deepcopy__(self, memo: dict[int, Any]) -> JittedFunction:
        return JittedFunction(copy.deepcopy(self._original, memo), self._dispatcher.options)

    def __reduce__(self) -> Any:
        # A decorated function's name leads to this object, so the original can't be pickled by it.
        name = getattr(self._original, "__qualname__", "")
        if getattr(self._original, "__globals__", {}).get(name) is self:
            return name
        return JittedFunction, (self._original, self._dispatcher.options)

    def __repr__(self) -> str:
        return f"<jitted {self._original!r}>"
