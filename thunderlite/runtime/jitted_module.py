"""What `jit` returns for a module: an instance of a subclass, which keeps no state of the module's.

Attributes are read and written on the original, so the two agree after any change, even of class.
Only methods are bound to the wrapper, so that they call the compiled `forward`.
"""

from __future__ import annotations

import copy
import functools
from types import MethodType
from typing import Any

import torch

from thunderlite.pipeline import Options
from thunderlite.runtime.jitted_function import JittedFunction
from thunderlite.runtime.parts import DispatcherWithParts
from thunderlite.runtime.twin_classes import Twin, real_class, twin_class

# With a prefix, because they hide the module's attributes of the same names.
_SLOTS = ("_thunderlite_original", "_thunderlite_dispatcher")
_OWN = frozenset({*_SLOTS, "__call__", "__new__", "__copy__", "__deepcopy__", "__reduce_ex__"})
_get_own = object.__getattribute__


def _original_of(value: Any) -> Any:
    return _get_own(value, "_thunderlite_original") if isinstance(value, JittedModule) else value


class _Forward(JittedFunction):
    """The function behind a wrapper's `forward`. It runs on the original, as a call does."""

    __slots__ = ()

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        method, dispatcher = MethodType(self._original, _original_of(module)), self._dispatcher
        return dispatcher(method, args, kwargs, functools.partial(dispatcher.in_parts, method))


class JittedModule(Twin):
    __slots__ = ()
    _thunderlite_dispatcher: DispatcherWithParts

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = _get_own(self, "_thunderlite_original")
        dispatcher = _get_own(self, "_thunderlite_dispatcher")
        return dispatcher(module, args, kwargs, functools.partial(dispatcher.in_parts, module))

    def __getattribute__(self, name: str) -> Any:
        if name in _OWN:
            return _get_own(self, name)
        module = _original_of(self)
        cls: Any = type(module)
        value = module.forward if name == "forward" else cls.__getattribute__(module, name)
        is_method = type(value) is MethodType and value.__self__ is module
        if name == "forward":
            dispatcher = self._thunderlite_dispatcher
            if is_method:
                return MethodType(_Forward(value.__func__, dispatcher), self)
            return JittedFunction(value, dispatcher)
        # A hook may hold its module weakly, and must outlive the wrapper.
        is_rebound = is_method and name not in vars(module) and not name.endswith("_hook")
        return MethodType(value.__func__, self) if is_rebound else value

    def __getattr__(self, name: str) -> Any:
        module = _original_of(self)
        return type(module).__getattr__(module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        module = _original_of(self)
        if name == "forward":
            value = _without_jit(value, self)
        setattr(module, name, real_class(value) if name == "__class__" else value)

    def __delattr__(self, name: str) -> None:
        delattr(_original_of(self), name)

    def __copy__(self) -> Any:
        return jit_module(copy.copy(_original_of(self)), self._thunderlite_dispatcher.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        module = copy.deepcopy(_original_of(self), memo)
        # A module that refers to its wrapper has had that copied by now.
        if id(self) in memo:
            return memo[id(self)]
        return jit_module(module, self._thunderlite_dispatcher.options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return jit_module, (_original_of(self), self._thunderlite_dispatcher.options)


def _without_jit(forward: Any, wrapper: JittedModule) -> Any:
    """A patch that is undone writes back the `forward` that it read. The original stays eager."""
    if type(forward) is MethodType and type(forward.__func__) is _Forward:
        if forward.__self__ is wrapper:
            return MethodType(forward.__func__._original, _original_of(wrapper))
    elif type(forward) is JittedFunction and forward._dispatcher is wrapper._thunderlite_dispatcher:
        return forward._original
    return forward


def without_wrapper(fn: Any) -> Any:
    """What a call of `fn` hands to its dispatcher, or `fn` itself if it is not jitted."""
    if type(fn) is MethodType and isinstance(fn.__func__, JittedFunction):
        owner = _original_of(fn.__self__) if type(fn.__func__) is _Forward else fn.__self__
        return MethodType(fn.__func__._original, owner)
    return fn._original if isinstance(fn, JittedFunction) else _original_of(fn)


def jit_module(module: torch.nn.Module, options: Options) -> Any:
    module = _original_of(module)
    wrapper: Any = object.__new__(twin_class(JittedModule, type(module), _SLOTS))
    # For methods that write with `object.__setattr__`.
    object.__setattr__(wrapper, "__dict__", vars(module))
    object.__setattr__(wrapper, "_thunderlite_original", module)
    object.__setattr__(wrapper, "_thunderlite_dispatcher", DispatcherWithParts(options))
    return wrapper
