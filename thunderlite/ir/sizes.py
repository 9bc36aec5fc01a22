"""Sizes: plain ints, or sympy expressions over symbols that are inputs of the trace.

sympy is slow, so every helper here takes a quick path for ints.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import sympy
from sympy.printing.precedence import PRECEDENCE
from sympy.printing.str import StrPrinter

Size: TypeAlias = Any  # int | sympy.Expr, which has no type information


class SizeSymbol(sympy.Dummy):
    """An integer known only at run time. `hint` is the value seen while compiling."""

    hint: int

    @classmethod
    def make(cls, name: str, hint: int, *, nonnegative: bool = True) -> SizeSymbol:
        symbol = cls(name, integer=True, **({"nonnegative": True} if nonnegative else {}))
        symbol.hint = hint
        return symbol


class FloorDiv(sympy.Function):
    """Python's `a // b`. sympy's own `floor(a / b)` would print as float arithmetic."""

    is_integer = True

    @classmethod
    def eval(cls, a: Size, b: Size) -> Size | None:
        if a.is_Integer and b.is_Integer:
            return a // b
        if b.is_Integer and b != 0:
            coefficients = a.as_coefficients_dict().values()
            if all(c % b == 0 for c in coefficients):
                return a / b
        return None

    def _eval_is_nonnegative(self) -> bool | None:
        return True if all(arg.is_nonnegative for arg in self.args) else None


class Mod(sympy.Function):
    """Python's `a % b`."""

    is_integer = True

    @classmethod
    def eval(cls, a: Size, b: Size) -> Size | None:
        if a.is_Integer and b.is_Integer:
            return a % b
        if b.is_Integer and b != 0 and not isinstance(FloorDiv(a, b), FloorDiv):
            return sympy.Integer(0)
        return None

    def _eval_is_nonnegative(self) -> bool | None:
        return True if self.args[1].is_nonnegative else None


def is_symbolic(value: Any) -> bool:
    return isinstance(value, sympy.Basic)


def plain(size: Size) -> Size:
    """Turn a sympy constant into an int or a bool."""
    if type(size) is int:
        return size
    if size is sympy.true or size is sympy.false:
        return bool(size)
    return int(size) if isinstance(size, sympy.Integer) else size


def hint(size: Size) -> Any:
    """The value while compiling. Fit for choosing between right answers, and nothing else."""
    if not is_symbolic(size):
        return size
    return plain(size.xreplace({s: sympy.Integer(s.hint) for s in size.free_symbols}))


def numel(shape: Iterable[Size]) -> Size:
    return plain(math.prod(shape))


def contiguous_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step = plain(step * (max(size, 1) if type(size) is int else size))
    return tuple(reversed(strides))


def symbols_in(values: Iterable[Any]) -> list[SizeSymbol]:
    """The symbols that `values` mention, oldest first."""
    found = {s for value in values if is_symbolic(value) for s in value.free_symbols}
    return sorted(found, key=lambda s: s.dummy_index)


class _PythonPrinter(StrPrinter):
    def _print_Dummy(self, symbol: Any) -> str:
        return symbol.name

    def _infix(self, operator: str, expr: Any) -> str:
        return "(" + operator.join(self.parenthesize(a, PRECEDENCE["Pow"]) for a in expr.args) + ")"

    def _print_FloorDiv(self, expr: Any) -> str:
        return self._infix(" // ", expr)

    def _print_Mod(self, expr: Any) -> str:
        return self._infix(" % ", expr)

    def _print_And(self, expr: Any) -> str:
        return self._infix(" and ", expr)

    def _print_Or(self, expr: Any) -> str:
        return self._infix(" or ", expr)

    def _print_Not(self, expr: Any) -> str:
        return f"(not {self._print(expr.args[0])})"

    def _print_Relational(self, expr: Any) -> str:
        return self._infix(f" {expr.rel_op} ", expr)

    def _print_Max(self, expr: Any) -> str:
        return f"max({self.stringify(expr.args, ', ')})"

    def _print_Min(self, expr: Any) -> str:
        return f"min({self.stringify(expr.args, ', ')})"

    def _print_Abs(self, expr: Any) -> str:
        return f"abs({self._print(expr.args[0])})"

    def _print_Piecewise(self, expr: Any) -> str:
        *cases, (default, _) = expr.args
        text = "".join(f"{self._print(v)} if {self._print(c)} else " for v, c in cases)
        return f"({text}{self._print(default)})"


def to_python(size: Size) -> str:
    return _PythonPrinter().doprint(size) if is_symbolic(size) else repr(size)
