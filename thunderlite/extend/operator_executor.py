"""Executors that replace single operations."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from thunderlite.extend.checkers import accepts
from thunderlite.extend.executors import Executor
from thunderlite.ir import BoundSymbol, Level, Symbol
from thunderlite.ops import torch_calls


def _spellings(bsym: BoundSymbol) -> Iterator[tuple[Any, BoundSymbol]]:
    """The functions that a statement is a call of, each with whatever holds its arguments."""
    yield bsym.sym.fn, bsym
    yield getattr(bsym.sym.fn, "overloadpacket", None), bsym
    # `F.relu` and its like only pass their arguments on to the `torch` function of that name.
    if len(bsym.subsymbols) == 1:
        (op,) = bsym.subsymbols
        if bsym.sym.path == f"torch.nn.functional.{op.sym.name}":
            yield getattr(torch, op.sym.name, None), op


class OperatorExecutor(Executor):
    """Runs its own functions in place of functions of torch, or of ATen operators."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._operators: dict[Any, list[tuple[Symbol, Callable[..., bool] | None]]] = {}

    def register_operator(
        self,
        name: str,
        *,
        fn: Callable[..., Any],
        replaces: Callable[..., Any],
        checker: Callable[..., bool] | None = None,
    ) -> Symbol:
        """`fn` takes the arguments of `replaces`. So does `checker`, with proxies for tensors.

        Under autocast, both get the arguments as the program passed them. `fn` then runs under that
        autocast, and its results are converted to the dtypes that the replaced call gives.
        """
        if not torch_calls.is_torch_call(replaces):
            raise TypeError(f"{replaces!r} is neither a function of torch nor an ATen operator")
        symbol = Symbol(name, fn, Level.CALL)
        self._operators.setdefault(replaces, []).append((symbol, checker))
        return symbol

    def replacement(self, bsym: BoundSymbol) -> BoundSymbol | None:
        """The statement that this executor would run for `bsym`, if any."""
        for key, call in _spellings(bsym):
            for symbol, checker in self._operators.get(key, ()):
                if checker is None or accepts(checker, call):
                    # What it stands for stays beneath it, and tells what it reads and writes.
                    operators = tuple(bsym.operators())
                    return bsym.replace(
                        sym=symbol, args=call.args, kwargs=call.kwargs, subsymbols=operators
                    )
        return None
