"""Facts about classes that can be had without running their code."""

from __future__ import annotations

import types
from typing import Any

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

flags_of = type.__dict__["__flags__"].__get__
mro_of = type.__dict__["__mro__"].__get__
namespace_of = type.__dict__["__dict__"].__get__


def is_python_class(cls: type) -> bool:
    """Whether its attributes can be set, which is so for every class that Python code defines."""
    return bool(flags_of(cls) & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE)


def slot_descriptors(cls: type) -> list[Any]:
    namespaces = (n for n in map(namespace_of, mro_of(cls)) if "__slots__" in n)
    return [d for n in namespaces for d in n.values() if type(d) is types.MemberDescriptorType]


def c_base(cls: Any) -> Any:
    """The nearest base that C code defines. It says how an instance is laid out."""
    while is_python_class(cls):
        if type(namespace_of(cls).get("__new__")) is types.BuiltinFunctionType:
            break
        cls = cls.__base__
    return cls
