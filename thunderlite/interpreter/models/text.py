"""Models of conversions to text and of formatting."""

from __future__ import annotations

import _string  # type: ignore[import-not-found]
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..attributes import get_attribute
from ..host import MISSING
from ..iteration import items
from ..protocols import CONVERSIONS, format_value, get_item, join, to_ascii, to_repr, to_str
from ..values import PRIMITIVES, Reentrant, concrete, field, has_type, native, special, type_name
from .registry import models

if TYPE_CHECKING:
    from ..machine import Interpreter

models(repr, object.__str__)(to_repr)
models(ascii)(to_ascii)


@models(str)
def _str(vm: Interpreter, value: Any, /) -> Any:
    return to_str(vm, value)


@models(format)
def _format(vm: Interpreter, value: Any, spec: Any = "", /) -> Any:
    return format_value(vm, value, spec) if has_type(vm, spec, str) else MISSING


@models(object.__format__, int.__format__, float.__format__, str.__format__)
def _format_plainly(vm: Interpreter, value: Any, spec: Any, /) -> Any:
    if type(spec) is not str or spec or vm.host.type_of(value) in PRIMITIVES:
        return MISSING
    return to_str(vm, value)


@models(BaseException.__str__)
def _message(vm: Interpreter, error: Any, /) -> Any:
    args = items(vm, field(vm, error, BaseException, "args"))
    return to_str(vm, args[0]) if len(args) == 1 else MISSING


@models(str.format)
def _format_arguments(vm: Interpreter, template: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _Fields(vm, args, kwargs).expand(concrete(vm, template, str))


@models(str.format_map)
def _format_mapping(vm: Interpreter, template: Any, mapping: Any, /) -> Any:
    return _Fields(vm, (), mapping).expand(concrete(vm, template, str))


class _Fields:
    """The arguments of one call of `str.format`."""

    def __init__(self, vm: Interpreter, args: tuple[Any, ...], mapping: Any) -> None:
        self.vm, self.args, self.mapping = vm, args, mapping
        self.numbers: Iterator[int] = itertools.count()
        self.is_automatic: bool | None = None

    def expand(self, template: str, depth: int = 0) -> Any:
        if depth > 2:
            raise ValueError("Max string recursion exceeded")
        parts = []
        for literal, name, spec, conversion in _string.formatter_parser(template):
            parts.append(literal)
            if name is None:
                continue
            value = self.find(name)
            if conversion is not None:
                if conversion not in CONVERSIONS:
                    raise ValueError(f"Unknown conversion specifier {conversion}")
                value = CONVERSIONS[conversion](self.vm, value)
            parts.append(format_value(self.vm, value, spec and self.expand(spec, depth + 1)))
        return join(self.vm, parts)

    def find(self, name: str) -> Any:
        first, path = _string.formatter_field_name_split(name)
        if type(first) is str and first:
            value = get_item(self.vm, self.mapping, first)
        else:
            if self.is_automatic is (first != ""):
                ("{}{0}" if self.is_automatic else "{0}{}").format(0)  # raises
            self.is_automatic = first == ""
            number = next(self.numbers) if self.is_automatic else first
            if number >= len(self.args):
                raise IndexError(
                    f"Replacement index {number} out of range for positional args tuple"
                )
            value = self.args[number]
        for is_attribute, key in path:
            value = (
                get_attribute(self.vm, value, key)
                if is_attribute
                else get_item(self.vm, value, key)
            )
        return value


class _Operand(Reentrant):
    """Takes the place of a value on the right of `%`."""

    def __init__(self, vm: Interpreter, value: Any) -> None:
        self._vm, self._value = vm, value

    def __str__(self) -> str:
        return concrete(self._vm, to_str(self._vm, self._value), str)

    def __repr__(self) -> str:
        return concrete(self._vm, to_repr(self._vm, self._value), str)

    def _number(self, cls: type) -> Any:
        names = ("__index__", "__int__", "__float__")
        if all(special(self._vm, self._value, name) is MISSING for name in names):
            raise TypeError(f"must be real number, not {type_name(self._vm, self._value)}")
        return concrete(self._vm, self._vm.invoke(cls, self._value), cls)

    def __index__(self) -> int:
        return self._number(int)

    def __float__(self) -> float:
        return self._number(float)


class _MappingOperand(_Operand):
    def __getitem__(self, key: str) -> Any:
        return self._vm.host.concrete(_operand(self._vm, get_item(self._vm, self._value, key)))


def _operand(vm: Interpreter, value: Any) -> Any:
    return value if vm.host.type_of(value) in PRIMITIVES else _Operand(vm, value)


@models(str.__mod__)
def _interpolate(vm: Interpreter, template: Any, values: Any, /) -> Any:
    if has_type(vm, values, tuple):
        values = tuple([_operand(vm, v) for v in items(vm, native(vm, tuple.__iter__, values))])
    elif special(vm, values, "__getitem__") is MISSING or has_type(vm, values, str):
        values = _operand(vm, values)
    else:
        values = _MappingOperand(vm, values)
    return native(vm, str.__mod__, template, values)
