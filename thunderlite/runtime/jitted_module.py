"""What `jit` returns for a module: an instance of a subclass that shares the module's `__dict__`.

So the two have the same parameters, children, hooks and attributes, now and after any change.
"""

from __future__ import annotations

import copy
import functools
import types
from dataclasses import dataclass, field
from typing import Any

import torch

from thunderlite import torch_internals as internals
from thunderlite.pipeline import Options
from thunderlite.runtime.dispatcher import Dispatcher


@dataclass
class _State:
    original: torch.nn.Module
    dispatcher: Dispatcher
    # The `_Part` of this module and of each below it, by the id of the original.
    parts: dict[int, Any] = field(default_factory=dict)


class _Twin:
    __slots__ = ()
    _thunderlite: _State

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        # Code such as `type(self)(...)` means the module's own class.
        return cls.__bases__[1](*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        state = self._thunderlite
        return state.dispatcher(
            state.original, args, kwargs, functools.partial(_call_in_parts, state)
        )


class JittedModule(_Twin):
    __slots__ = ()

    @property
    def forward(self) -> Any:
        state = self._thunderlite
        method = state.original.forward

        @functools.wraps(method)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return state.dispatcher(method, args, kwargs)

        return forward

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        state = self._thunderlite
        return jit_module(copy.deepcopy(state.original, memo), state.dispatcher.options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return jit_module, (self._thunderlite.original, self._thunderlite.dispatcher.options)


class _Part(_Twin):
    """Stands for a module inside one that runs eagerly. It hands out its children jitted."""

    __slots__ = ()

    @property
    def _modules(self) -> dict[str, Any]:
        return {
            name: _part(self._thunderlite, child) for name, child in vars(self)["_modules"].items()
        }

    def __getattr__(self, name: str) -> Any:
        if name in vars(self)["_modules"]:
            return _part(self._thunderlite, vars(self)["_modules"][name])
        return super().__getattr__(name)  # type: ignore[misc]

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._thunderlite.original, name, _original(value))

    def __delattr__(self, name: str) -> None:
        delattr(self._thunderlite.original, name)

    def add_module(self, name: str, module: Any) -> None:
        self._thunderlite.original.add_module(name, _original(module))


def _original(value: Any) -> Any:
    return value._thunderlite.original if isinstance(value, _Part) else value


@functools.lru_cache(maxsize=1024)
def _twin_class(mixin: type, cls: type) -> type:
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    names["__slots__"] = ("_thunderlite",)
    return types.new_class(cls.__name__, (mixin, cls), exec_body=lambda body: body.update(names))


def _twin(mixin: type, state: _State) -> Any:
    cls: type = type(state.original)
    twin: Any = object.__new__(_twin_class(mixin, cls))
    object.__setattr__(twin, "__dict__", vars(state.original))
    object.__setattr__(twin, "_thunderlite", state)
    return twin


def _part(parent: _State, module: Any) -> Any:
    if module is None or isinstance(module, _Twin | torch.jit.ScriptModule):
        return module
    if id(module) not in parent.parts:
        # The module that `jit` was given has already warned.
        dispatcher = Dispatcher(parent.dispatcher.options, warns=False)
        parent.parts[id(module)] = _twin(_Part, _State(module, dispatcher, parent.parts))
    return parent.parts[id(module)]


def _call_in_parts(state: _State, /, *args: Any, **kwargs: Any) -> Any:
    module = state.original
    # A hook must be given the module itself.
    is_hooked = any(vars(module)[name] for name in internals.MODULE_HOOKS) or any(
        namespace[name] for namespace, name in internals.GLOBAL_MODULE_HOOKS
    )
    if is_hooked or internals.is_compiler_disabled(getattr(module.forward, "__dict__", {})):
        return module(*args, **kwargs)
    return type(module).__call__(_part(state, module), *args, **kwargs)


def jit_module(module: torch.nn.Module, options: Options) -> Any:
    if isinstance(module, _Twin):
        module = module._thunderlite.original
    return _twin(JittedModule, _State(module, Dispatcher(options)))


def dispatchers_of(module: JittedModule) -> list[Dispatcher]:
    """Its own, then those of the parts that have run by themselves."""
    state = module._thunderlite
    return [state.dispatcher, *(part._thunderlite.dispatcher for part in state.parts.values())]
