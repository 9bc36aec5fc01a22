"""Attribute access and the descriptor protocol."""

from __future__ import annotations

import collections
import ctypes
import functools
import sys
import types
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType, WrapperDescriptorType
from typing import TYPE_CHECKING, Any

from .frame import Frame
from .host import MISSING
from .values import (
    C_METHODS,
    METHODS,
    PRIMITIVES,
    Reentrant,
    class_name,
    field,
    has_type,
    is_subtype,
    native,
    type_name,
)

if TYPE_CHECKING:
    from .machine import Interpreter

Reader = Callable[["Interpreter", Any, type, str], Any]
Writer = Callable[["Interpreter", Any, type, str, Any], None]

_CLASS = object.__dict__["__class__"]
_FIELDS = (
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
    type(vars(collections.namedtuple("Pair", "first"))["first"]),
)


# Descriptors. `obj` is MISSING for a read from the class, and `value` is MISSING for a delete.


def _get_function(vm: Interpreter, fn: Any, obj: Any, cls: Any) -> Any:
    return fn if obj is MISSING else MethodType(fn, obj)


def _get_c_method(vm: Interpreter, method: Any, obj: Any, cls: Any) -> Any:
    if obj is MISSING:
        return method
    owner = method.__objclass__
    if not is_subtype(type(obj), owner) and is_subtype(vm.host.type_of(obj), owner):
        return MethodType(method, obj)  # C code refuses to bind a stand-in
    return method.__get__(obj, cls)


def _get_c_classmethod(vm: Interpreter, method: Any, obj: Any, cls: Any) -> Any:
    return method.__get__(None, cls)


def _get_field(vm: Interpreter, descriptor: Any, obj: Any, cls: Any) -> Any:
    if obj is MISSING:
        return descriptor
    if descriptor is _CLASS:
        return vm.host.type_of(obj)
    if getattr(descriptor, "__name__", "") == "__dict__" and not has_type(vm, obj, type):
        namespace = vm.host.instance_dict(obj)
        if namespace is not None:
            return namespace
    return vm.host.read_field(obj, descriptor)


def _get_property(vm: Interpreter, descriptor: Any, obj: Any, cls: Any) -> Any:
    if obj is MISSING:
        return descriptor
    getter = field(vm, descriptor, property, "fget")
    if getter is None:
        return property.__get__(descriptor, obj)  # raises
    return vm.begin_call(getter, (obj,), {})


def _get_classmethod(vm: Interpreter, descriptor: Any, obj: Any, cls: Any) -> Any:
    fn = field(vm, descriptor, classmethod, "__func__")
    if sys.version_info < (3, 13) and _getter(vm, fn) is not MISSING:
        return begin_bind(vm, fn, cls, cls)
    return MethodType(fn, cls) if callable(fn) else classmethod.__get__(descriptor, None, cls)


def _get_staticmethod(vm: Interpreter, descriptor: Any, obj: Any, cls: Any) -> Any:
    return field(vm, descriptor, staticmethod, "__func__")


def _set_field(vm: Interpreter, descriptor: Any, obj: Any, value: Any = MISSING) -> None:
    vm.host.write_field(obj, descriptor, value)


def _set_property(vm: Interpreter, descriptor: Any, obj: Any, value: Any = MISSING) -> None:
    args = (obj,) if value is MISSING else (obj, value)
    fn = field(vm, descriptor, property, "fdel" if value is MISSING else "fset")
    if fn is not None:
        vm.invoke(fn, *args)
    elif value is MISSING:
        property.__delete__(descriptor, obj)  # raises
    else:
        property.__set__(descriptor, obj, value)  # raises


GETTERS: dict[Any, Callable[..., Any]] = {
    vars(owner)["__get__"]: getter
    for owners, getter in [
        ([FunctionType], _get_function),
        (C_METHODS, _get_c_method),
        ([types.ClassMethodDescriptorType], _get_c_classmethod),
        (_FIELDS, _get_field),
        ([property], _get_property),
        ([classmethod], _get_classmethod),
        ([staticmethod], _get_staticmethod),
    ]
    for owner in owners  # type: ignore[attr-defined]
}
SETTERS: dict[Any, Callable[..., None]] = {
    vars(owner)[name]: _set_property if owner is property else _set_field
    for owner in (property, *_FIELDS)
    for name in ("__set__", "__delete__")
}


def _getter(vm: Interpreter, value: Any) -> Any:
    if value is MISSING or type(value) in PRIMITIVES:
        return MISSING
    return vm.host.lookup(vm.host.type_of(value), "__get__")


def _has_setter(vm: Interpreter, value: Any) -> bool:
    if value is MISSING or type(value) in PRIMITIVES or type(value) in METHODS:
        return False
    cls, lookup = vm.host.type_of(value), vm.host.lookup
    return lookup(cls, "__set__") is not MISSING or lookup(cls, "__delete__") is not MISSING


def _overrides_instance(vm: Interpreter, value: Any) -> bool:
    return _has_setter(vm, value) and _getter(vm, value) is not MISSING


def begin_bind(vm: Interpreter, value: Any, obj: Any, cls: Any) -> Any:
    """What `value`, found on the class `cls`, is when read through `obj`."""
    if type(value) is FunctionType:
        return value if obj is MISSING else MethodType(value, obj)
    getter = _getter(vm, value)
    if getter is MISSING:
        return value
    if type(getter) is WrapperDescriptorType and getter in GETTERS:
        return GETTERS[getter](vm, value, obj, cls)
    return vm.begin_call(getter, (value, None if obj is MISSING else obj, cls), {})


def bind(vm: Interpreter, value: Any, obj: Any, cls: Any) -> Any:
    return vm.finish(begin_bind(vm, value, obj, cls))


def begin_method(vm: Interpreter, method: Any, obj: Any, *args: Any) -> Any:
    """Call `method`, as found on the class of `obj`."""
    if type(method) in METHODS:
        return vm.begin_call(method, (obj, *args), {})
    return vm.begin_call(bind(vm, method, obj, vm.host.type_of(obj)), args, {})


def call_method(vm: Interpreter, method: Any, obj: Any, *args: Any) -> Any:
    return vm.finish(begin_method(vm, method, obj, *args))


# The C implementations of `__getattribute__`. They return MISSING where Python would raise.


def _read_instance(vm: Interpreter, obj: Any, cls: type, name: str) -> Any:
    host = vm.host
    found = host.lookup(cls, name)
    if not _overrides_instance(vm, found):
        namespace = host.instance_dict(obj)
        value = MISSING if namespace is None else host.read_name(namespace, name)
        if value is not MISSING or found is MISSING:
            return value
    return begin_bind(vm, found, obj, cls)


def _read_object(vm: Interpreter, obj: Any, cls: type, name: str) -> Any:
    if not issubclass(cls, type):
        return _read_instance(vm, obj, cls, name)
    return native(vm, object.__getattribute__, obj, name)


def _read_class(vm: Interpreter, obj: Any, metaclass: type, name: str) -> Any:
    on_metaclass = vm.host.lookup(metaclass, name)
    if not _overrides_instance(vm, on_metaclass):
        found = vm.host.lookup(obj, name)
        if found is not MISSING:
            return begin_bind(vm, found, MISSING, obj)
    return begin_bind(vm, on_metaclass, obj, metaclass)


def _read_module(vm: Interpreter, obj: Any, cls: type, name: str) -> Any:
    try:
        value = vm.finish(_read_instance(vm, obj, cls, name))
    except AttributeError:
        value = MISSING
    if value is not MISSING:
        return value
    fallback = vm.host.read_name(vm.host.instance_dict(obj) or {}, "__getattr__")
    return MISSING if fallback is MISSING else vm.begin_call(fallback, (name,), {})


def _read_method(vm: Interpreter, obj: Any, cls: type, name: str) -> Any:
    found = vm.host.lookup(cls, name)
    if found is not MISSING:
        return begin_bind(vm, found, obj, cls)
    return begin_get_attribute(vm, field(vm, obj, MethodType, "__func__"), name)


def _read_super(vm: Interpreter, proxy: Any, cls: type, name: str) -> Any:
    start = field(vm, proxy, super, "__self_class__")
    if start is not None and name != "__class__":
        obj = field(vm, proxy, super, "__self__")
        after = field(vm, proxy, super, "__thisclass__")
        if obj is start:
            obj = MISSING
        elif is_subtype(vm.host.type_of(obj), after):
            start = vm.host.type_of(obj)
        found = vm.host.lookup(start, name, after)
        if found is not MISSING:
            return begin_bind(vm, found, obj, start)
    return _read_instance(vm, proxy, cls, name)


# The C implementations of `__setattr__` and `__delattr__`.


def _write_descriptor(vm: Interpreter, descriptor: Any, obj: Any, value: Any) -> None:
    name, args = ("__delete__", (obj,)) if value is MISSING else ("__set__", (obj, value))
    setter = vm.host.lookup(vm.host.type_of(descriptor), name)
    if setter is MISSING:
        raise AttributeError(name)
    if type(setter) is WrapperDescriptorType and setter in SETTERS:
        SETTERS[setter](vm, descriptor, obj, value)
    else:
        call_method(vm, setter, descriptor, *args)


def _write_object(vm: Interpreter, obj: Any, cls: type, name: str, value: Any) -> None:
    host = vm.host
    if issubclass(cls, type):
        raise TypeError(f"can't apply this __setattr__ to {class_name(cls)} object")
    found = host.lookup(cls, name)
    if _has_setter(vm, found):
        _write_descriptor(vm, found, obj, value)
        return
    namespace = host.instance_dict(obj)
    if namespace is None and found is not MISSING:
        raise AttributeError(f"'{class_name(cls)}' object attribute '{name}' is read-only")
    if namespace is None or (value is MISSING and host.read_name(namespace, name) is MISSING):
        raise no_attribute(vm, obj, name)
    host.write_name(namespace, name, value)


def _write_class(vm: Interpreter, obj: Any, metaclass: type, name: str, value: Any) -> None:
    found = vm.host.lookup(metaclass, name)
    if _has_setter(vm, found):
        _write_descriptor(vm, found, obj, value)
    else:
        vm.host.write_class_attribute(obj, name, value)


# Many C types publish a `__getattribute__` of their own that wraps the same C function as
# `object`'s. Only the address of the function tells.
_slot_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)
_GETATTRO, _SETATTRO = 58, 69  # from typeslots.h, part of the stable ABI
_READERS: dict[int, Reader] = {
    _slot_address(owner, _GETATTRO): reader
    for owner, reader in [
        (MethodType, _read_method),
        (ModuleType, _read_module),
        (super, _read_super),
        (type, _read_class),
        (object, _read_object),
    ]
}
_WRITERS: dict[int, Writer] = {
    _slot_address(type, _SETATTRO): _write_class,
    _slot_address(object, _SETATTRO): _write_object,
}


@functools.cache
def reader_of(slot: WrapperDescriptorType) -> Reader | None:
    """The interpreter's version of a C `__getattribute__`, if it has one."""
    if slot.__name__ != "__getattribute__":
        return None
    return _READERS.get(_slot_address(slot.__objclass__, _GETATTRO))


@functools.cache
def writer_of(slot: WrapperDescriptorType) -> Writer | None:
    """The interpreter's version of a C `__setattr__` or `__delattr__`, if it has one."""
    if slot.__name__ not in ("__setattr__", "__delattr__"):
        return None
    return _WRITERS.get(_slot_address(slot.__objclass__, _SETATTRO))


def no_attribute(vm: Interpreter, obj: Any, name: str) -> AttributeError:
    if has_type(vm, obj, type):
        subject = f"type object '{class_name(obj)}'"
    elif has_type(vm, obj, ModuleType):
        module = vm.host.read_name(vm.host.instance_dict(obj) or {}, "__name__")
        subject = f"module '{module}'" if type(module) is str else "module"
    else:
        subject = f"'{type_name(vm, obj)}' object"
    return AttributeError(f"{subject} has no attribute '{name}'", name=name, obj=obj)


def _begin_find(vm: Interpreter, obj: Any, name: str) -> Any:
    """Read an attribute. Its absence is either MISSING or an AttributeError."""
    if obj is None or issubclass(type(obj), Reentrant):
        return getattr(obj, name, MISSING)
    host = vm.host
    cls = host.type_of(obj)
    method = host.lookup(cls, "__getattribute__")
    reader = reader_of(method) if type(method) is WrapperDescriptorType else None
    try:
        value = reader(vm, obj, cls, name) if reader else begin_method(vm, method, obj, name)
        if type(value) is not Frame and value is not MISSING:
            return value
        fallback = host.lookup(cls, "__getattr__")
        if fallback is MISSING:
            return value
        value = vm.finish(value)
        if value is not MISSING:
            return value
    except AttributeError:
        fallback = host.lookup(cls, "__getattr__")
        if fallback is MISSING:
            raise
    return begin_method(vm, fallback, obj, name)


def begin_get_attribute(vm: Interpreter, obj: Any, name: str) -> Any:
    value = _begin_find(vm, obj, name)
    if value is MISSING:
        raise no_attribute(vm, obj, name)
    return value


def get_attribute(vm: Interpreter, obj: Any, name: str) -> Any:
    return vm.finish(begin_get_attribute(vm, obj, name))


def find_attribute(vm: Interpreter, obj: Any, name: str) -> Any:
    """The attribute, or MISSING."""
    try:
        return vm.finish(_begin_find(vm, obj, name))
    except AttributeError:
        return MISSING


def find_plain_method(vm: Interpreter, obj: Any, name: str) -> Any:
    """The unbound method that `obj.name` would bind, or MISSING if it is anything else."""
    host = vm.host
    cls = host.type_of(obj)
    slot = host.lookup(cls, "__getattribute__")
    if type(slot) is not WrapperDescriptorType or reader_of(slot) is not _read_object:
        return MISSING
    method = host.lookup(cls, name)
    if type(method) not in METHODS or issubclass(cls, (type, Reentrant)):
        return MISSING
    namespace = host.instance_dict(obj)
    return method if namespace is None or host.read_name(namespace, name) is MISSING else MISSING


def set_attribute(vm: Interpreter, obj: Any, name: str, value: Any) -> None:
    """Set an attribute, or delete it if `value` is MISSING."""
    cls = vm.host.type_of(obj)
    method = vm.host.lookup(cls, "__delattr__" if value is MISSING else "__setattr__")
    writer = writer_of(method) if type(method) is WrapperDescriptorType else None
    if writer is not None:
        writer(vm, obj, cls, name, value)
    elif value is MISSING:
        call_method(vm, method, obj, name)
    else:
        call_method(vm, method, obj, name, value)
