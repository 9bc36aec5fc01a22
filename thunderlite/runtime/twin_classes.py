"""The class of a jitted module: a subclass of the real class, made without running its code.

What is done to the twin, such as calling it or setting an attribute, is done to the real class.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from typing import Any

from thunderlite.capture.classes import slot_descriptors

# Weak, because a class that is made for one module, as a parametrized one is, holds that module.
_twins: weakref.WeakValueDictionary[tuple[type, int], type] = weakref.WeakValueDictionary()


def real_class(cls: type) -> type:
    return cls.__bases__[1] if isinstance(cls, _TwinType) else cls


class _TwinType(type):
    def __new__(cls, name: str, bases: Any, namespace: Any, /, **kwargs: Any) -> Any:
        return type(name, tuple(map(real_class, bases)), namespace, **kwargs)

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return real_class(cls)(*args, **kwargs)

    def __setattr__(cls, name: str, value: Any) -> None:
        setattr(real_class(cls), name, value)

    def __delattr__(cls, name: str) -> None:
        delattr(real_class(cls), name)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, real_class(cls))

    def __subclasscheck__(cls, subclass: type) -> bool:
        # Not `issubclass`: an abstract class asks each of its subclasses, and so this one again.
        return type.__subclasscheck__(real_class(cls), subclass)

    @property  # type: ignore[misc]
    def __dict__(cls) -> Any:  # type: ignore[override]
        return vars(real_class(cls))

    @property
    def __signature__(cls) -> inspect.Signature:
        return inspect.signature(real_class(cls))


class Twin:
    """The base of a mixin for `twin_class`."""

    # The twin class has the slots, since only one of its bases may.
    __slots__ = ()
    _thunderlite_original: Any

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        real: Any = real_class(cls)
        return real.__new__(real, *args, **kwargs)

    def __init_subclass__(cls) -> None:
        """The real class's may register its subclasses, or need arguments."""

    def __del__(self) -> None:
        """The real class's would release what the original still uses."""


@functools.cache
def _twin_type(metaclass: type) -> Any:
    return type(metaclass.__name__, (_TwinType, metaclass), {})


def _shared_slot(slot: Any) -> property:
    """For `object.__setattr__(self, ...)` and the like, which pass the wrapper's own hooks by."""
    return property(
        lambda twin: slot.__get__(twin._thunderlite_original),
        lambda twin, value: slot.__set__(twin._thunderlite_original, value),
        lambda twin: slot.__delete__(twin._thunderlite_original),
    )


def twin_class(mixin: type[Twin], cls: type, slots: tuple[str, ...]) -> type:
    if (twin := _twins.get((mixin, id(cls)))) is None:
        namespace: dict[str, Any] = {
            **{slot.__name__: _shared_slot(slot) for slot in reversed(slot_descriptors(cls))},
            **{name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")},
            "__slots__": slots,
        }
        # `type.__new__` runs no code of the real metaclass.
        twin = type.__new__(_twin_type(type(cls)), cls.__name__, (mixin, cls), namespace)
        _twins[mixin, id(cls)] = twin
    return twin
