"""The run-time numbers of a backward trace, and the conditions on them under which it is right."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from thunderlite.ir import (
    BoundSymbol,
    Namer,
    NumberProxy,
    Opaque,
    Trace,
    python_symbol,
    sizes,
)
from thunderlite.ops.derived_numbers import RecordedValues
from thunderlite.ops.size_node import SizeNode, condition_for

_CHECK = python_symbol("check", "if not ({0}): return None")
_CHECK_FLOAT = python_symbol("check", "if {0}({1}, {2}): return None")
_CALL = python_symbol("call", "{0}({rest})")


class Numbers(RecordedValues):
    """Derivative formulas may branch on sizes, and do arithmetic on scalars."""

    def __init__(self, values: Mapping[NumberProxy, Any]) -> None:
        super().__init__(Namer(p.name for p in values), "n", _CALL)
        self.given = tuple(values)
        self._values = dict(values)
        self._hints: dict[Any, Any] = {}
        self._guarded: set[Any] = set()

    def from_ir(self, value: Any) -> Any:
        if isinstance(value, NumberProxy):
            expr = value if value.symbol is None else value.symbol
            return SizeNode(self, expr, self._values[value]).wrapped()
        if sizes.is_symbolic(value):
            return SizeNode(self, sizes.plain(value), self.hint(value)).wrapped()
        return value

    def hint(self, value: Any) -> Any:
        if not sizes.is_symbolic(value):
            return self._values[value] if isinstance(value, NumberProxy) else value
        if value not in self._hints:
            known = {p.symbol: v for p, v in self._values.items() if p.symbol is not None}
            self._hints[value] = sizes.plain(sizes.substituted(value, known))
        return self._hints[value]

    def guard(self, expr: Any, value: Any) -> None:
        if expr in self._guarded:
            return
        self._guarded.add(expr)
        if isinstance(expr, NumberProxy):
            self.statements.append(_CHECK_FLOAT.bind(Opaque(operator.ne), expr, value))
        else:
            self.statements.append(_CHECK.bind(condition_for(expr, value)))

    def note_derived(self, proxy: NumberProxy) -> None:
        self._values[proxy] = proxy.hint

    def take_size_conditions(self) -> list[Any]:
        """Those on the sizes of inputs alone. From here on they are taken to hold."""

        def is_on_sizes(check: BoundSymbol) -> bool:
            return check.sym is _CHECK and sizes.is_of_inputs(check.args[0])

        conditions = [check.args[0] for check in self.statements if is_on_sizes(check)]
        self.statements = [s for s in self.statements if not is_on_sizes(s)]
        return conditions

    @property
    def has_conditions(self) -> bool:
        return any(statement.sym is not _CALL for statement in self.statements)

    def trace(self) -> Trace:
        """From the forward's numbers to the backward's, or to None where a condition fails."""
        return Trace("numbers", self.given, tuple(self.statements), tuple(self._values))


def with_conditions(numbers: Trace, conditions: Iterable[Any]) -> Trace:
    """They may be on other symbols with the same names."""
    return numbers.replace(bound_symbols=(*numbers.bound_symbols, *map(_CHECK.bind, conditions)))
