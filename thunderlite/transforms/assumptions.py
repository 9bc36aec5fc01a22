"""What traced code makes of run-time numbers: conditions on them, and new numbers.

Both become statements of the computation, and from there go to the prologue where that can still
be changed. A condition that fails then compiles again.
"""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any

import sympy

from thunderlite.ir import (
    BoundSymbol,
    Namer,
    NumberProxy,
    Opaque,
    Tag,
    TensorProxy,
    Trace,
    python_symbol,
    sizes,
    trees,
)
from thunderlite.ops.derived_numbers import RecordedValues
from thunderlite.ops.size_node import SizeNode, condition_for
from thunderlite.transforms.base import from_transform

_ASSUME = python_symbol("assume", "if not {0}({1}, {2}): {3}()", Tag.DONT_DCE)
_DERIVE = python_symbol("derive", "{0}({rest})", Tag.DONT_DCE)


def _refuse() -> None:
    raise from_transform(
        RuntimeError(
            "Code that a transform put into an optimized trace holds only for other values of a "
            "run-time number. Put it in with transform_traces_pre_prologue."
        )
    )


class Assumptions(RecordedValues):
    def __init__(self, namer: Namer) -> None:
        super().__init__(namer, "derived_number", _DERIVE)

    def from_ir(self, value: Any) -> Any:
        """A value of a trace, as PyTorch takes it."""
        if isinstance(value, NumberProxy):
            if value.python_type is str:
                self.guard(value, value.hint)
                return value.hint
            expr = value if value.symbol is None else value.symbol
            return SizeNode(self, expr, value.hint).wrapped()
        if sizes.is_symbolic(value):
            return SizeNode(self, sizes.plain(value), sizes.hint(value)).wrapped()
        return value

    def shown(self, tree: Any) -> Any:
        """Arguments for a checker. What it asks of the sizes of inputs is assumed."""

        def size(value: Any) -> Any:
            return self.from_ir(value) if sizes.is_of_inputs(value) else value

        def leaf(x: Any) -> Any:
            is_symbolic = isinstance(x, TensorProxy) and not x.meta.is_static()
            return replace(x, meta=x.meta.mapped(size)) if is_symbolic else size(x)

        return trees.map_leaves(leaf, tree)

    def guard(self, expr: Any, value: Any) -> None:
        if sizes.is_symbolic(expr) and type(value) is not bool:
            expr, value = sympy.Eq(expr, value), True
        args = Opaque(operator.eq), expr, value, _refuse
        if not any(s.sym is _ASSUME and s.args[1:3] == args[1:3] for s in self.statements):
            self.statements.append(_ASSUME.bind(*args))


def move_to_prologue(prologue: Trace, computation: Trace) -> tuple[Trace, Trace]:
    moved = [s for s in computation.bound_symbols if s.sym in (_ASSUME, _DERIVE)]
    if not moved:
        return prologue, computation
    numbers = [p for s in moved for p in s.outputs]
    inputs, *rest = prologue.output
    kept = [s for s in computation.bound_symbols if s.sym not in (_ASSUME, _DERIVE)]
    return (
        prologue.replace(
            bound_symbols=(*prologue.bound_symbols, *moved), output=((*inputs, *numbers), *rest)
        ),
        computation.replace(inputs=(*computation.inputs, *numbers), bound_symbols=kept),
    )


def is_size_condition(bsym: BoundSymbol) -> bool:
    """Whether it is a condition on the sizes of inputs, which a prologue can check."""
    return bsym.sym is _ASSUME and sizes.is_of_inputs(bsym.args[1])


def without_unused_floats(statements: list[BoundSymbol]) -> list[BoundSymbol]:
    """For code of our own, whose arithmetic can't raise."""
    used = {p for s in statements for p in s.inputs}
    return [
        s
        for s in statements
        if s.sym is not _DERIVE or s.output.python_type is not float or s.output in used
    ]


def without_size_conditions(trace: Trace) -> tuple[Trace, list[Any]]:
    """For an optimized trace, whose caller is to check them."""
    moved = list(filter(is_size_condition, trace.bound_symbols))
    if moved:
        trace = trace.replace(bound_symbols=[s for s in trace.bound_symbols if s not in moved])
    return trace, [condition_for(*s.args[1:3]) for s in moved]
