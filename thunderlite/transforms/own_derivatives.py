"""Lets a rewrite give an operator other derivatives than PyTorch has for it.

Only autograd sees the function that does this. Its forward then gets the plain operator back.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from thunderlite.ir import BoundSymbol, Symbol, Trace

# It takes the operator and then its arguments, and returns its results with their history.
Rule = Callable[..., Any]


@dataclass(frozen=True)
class _Differentiable:
    kernel: Symbol
    rule: Rule

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.rule(self.kernel.fn, *args, **kwargs)


@functools.cache
def _symbol_for(kernel: Symbol, rule: Rule) -> Symbol:
    return Symbol(f"differentiable_{kernel.name.lstrip('_')}", _Differentiable(kernel, rule))


def differentiated_by(rule: Rule, op: BoundSymbol) -> BoundSymbol:
    return op.replace(sym=_symbol_for(op.sym, rule))


def with_plain_operators(forward: Trace) -> Trace:
    statements = [
        s.replace(sym=s.sym.fn.kernel) if type(s.sym.fn) is _Differentiable else s
        for s in forward.bound_symbols
    ]
    return forward.replace(bound_symbols=statements)
