"""The boundary between the interpreter and the world.

The interpreter works on real Python values, but it never touches state or runs C code by itself:
it asks its host. The defaults here do what Python does. A subclass can watch every read and write,
and stand in for any call.
"""

from __future__ import annotations

import builtins
import ctypes
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import (
    CellType,
    CodeType,
    FunctionType,
    ModuleType,
)
from typing import Any


class _Missing:
    def __repr__(self) -> str:
        return "MISSING"


MISSING: Any = _Missing()
"""Read where nothing is stored. Writing it deletes."""

# These read a class without asking its metaclass, which could run Python code.
_mro = type.__dict__["__mro__"].__get__
_class_dict = type.__dict__["__dict__"].__get__
_dict_offset = type.__dict__["__dictoffset__"].__get__
# A class can replace the `__dict__` attribute, and some C types have a dict but no such attribute.
_generic_dict_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


class Abort(BaseException):
    """Stops interpretation at once. No `except` or `finally` of the interpreted program sees it."""

    stack: list[tuple[CodeType, int]]
    """The interpreted frames at the point where it was raised, outermost first."""


class UnsupportedCode(Abort):
    """The program does something that the interpreter can't follow."""


@dataclass(frozen=True)
class Redirect:
    """An answer of `Host.intercept`: make this call instead."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Host:
    def type_of(self, value: Any) -> type:
        """The class that decides how `value` behaves. A stand-in may pose as another class."""
        return type(value)

    def is_same(self, a: Any, b: Any) -> bool:
        return a is b

    def concrete(self, value: Any) -> Any:
        """The real str, int or float that a stand-in poses as, for C code that needs one."""
        return value

    def lookup(self, cls: type, name: str, after: type | None = None) -> Any:
        """Find `name` along the MRO of `cls`, unbound. `super()` starts behind `after`."""
        mro = _mro(cls)
        for base in mro if after is None else mro[mro.index(after) + 1 :]:
            value = _class_dict(base).get(name, MISSING)
            if value is not MISSING:
                return value
        return MISSING

    def write_class_attribute(self, cls: type, name: str, value: Any) -> None:
        if value is MISSING:
            type.__delattr__(cls, name)
        else:
            type.__setattr__(cls, name, value)

    def instance_dict(self, obj: Any) -> dict[str, Any] | None:
        """The dict that holds the attributes of an instance, or None if it has none."""
        return _generic_dict_at(id(obj), None) if _dict_offset(type(obj)) else None

    def read_name(self, namespace: dict[str, Any], name: str) -> Any:
        """Read from globals, builtins, an instance dict or a function's keyword defaults."""
        return dict.get(namespace, name, MISSING)

    def write_name(self, namespace: dict[str, Any], name: str, value: Any) -> None:
        if value is MISSING:
            dict.__delitem__(namespace, name)
        else:
            dict.__setitem__(namespace, name, value)

    def read_field(self, obj: Any, descriptor: Any) -> Any:
        """Read a field that C code keeps: a slot, a member or getset descriptor, a tuple getter."""
        return descriptor.__get__(obj, type(obj))

    def write_field(self, obj: Any, descriptor: Any, value: Any) -> None:
        if value is MISSING:
            descriptor.__delete__(obj)
        else:
            descriptor.__set__(obj, value)

    def read_cell(self, cell: CellType) -> Any:
        try:
            return cell.cell_contents
        except ValueError:
            return MISSING

    def write_cell(self, cell: CellType, value: Any) -> None:
        if value is MISSING:
            del cell.cell_contents
        else:
            cell.cell_contents = value

    def import_module(
        self, name: str, namespace: Mapping[str, Any], fromlist: Any, level: int
    ) -> ModuleType:
        return builtins.__import__(name, namespace, None, fromlist, level)

    def intercept(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Asked first about every call. Returns its result, a `Redirect`, or MISSING to go on."""
        return MISSING

    def enter_function(self, fn: FunctionType) -> None:
        """The interpreter is about to rely on the code, globals and closure cells of `fn`."""

    def call_native(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call C code. Methods arrive unbound, as in `list.append` with the list in `args`."""
        return fn(*args, **kwargs)

    def unfollowed_call(self, fn: Any) -> None:
        """C code may run the Python callable `fn` where the interpreter can't follow.

        An example is `__del__`. A host that must see everything aborts here.
        """

    def enter_handler(self, error: BaseException) -> None:
        """An `except`, `finally` or `with` of the program is about to receive `error`."""
