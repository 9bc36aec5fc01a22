"""The table of models."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from ..host import MISSING
from ..values import C_METHODS, is_subtype

if TYPE_CHECKING:
    from ..machine import Interpreter

F = TypeVar("F", bound=Callable[..., Any])


class Model:
    """Stands for `target`.

    `function` takes the interpreter and the arguments of the call. It returns what a `begin_...`
    function does, or MISSING to have the real function called after all. That also happens when
    the arguments don't fit its signature, so that the error is Python's own.
    """

    def __init__(self, target: Any, function: Callable[..., Any]) -> None:
        self.target = target  # keeps its id from being reused
        self.function = function
        self.owner = target.__objclass__ if type(target) in C_METHODS else None
        code = function.__code__
        self.fewest = code.co_argcount - 1 - len(function.__defaults__ or ())
        self.most = sys.maxsize if code.co_flags & inspect.CO_VARARGS else code.co_argcount - 1
        self.signature = inspect.signature(function)
        self.takes_any_keyword = code.co_flags & inspect.CO_VARKEYWORDS

    def _fits(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if not kwargs or self.takes_any_keyword:
            return self.fewest <= len(args) <= self.most
        try:
            self.signature.bind(None, *args, **kwargs)
        except TypeError:
            return False
        return True

    def begin(self, vm: Interpreter, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._fits(args, kwargs):
            return MISSING
        if self.owner is not None and not is_subtype(vm.host.type_of(args[0]), self.owner):
            return MISSING
        return self.function(vm, *args, **kwargs)


MODELS: dict[int, Model] = {}
"""By the id of the target, since a callable of the program may have a Python `__hash__`."""


def models(*targets: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        for target in targets:
            MODELS[id(target)] = Model(target, function)
        return function

    return register
