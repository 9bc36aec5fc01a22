"""Executors that replace single operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from thunderlite.extend.executors import Executor
from thunderlite.ir import BoundSymbol, Level, Symbol
from thunderlite.ops import torch_calls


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
        """`fn` takes the arguments of `replaces`. So does `checker`, with proxies for tensors."""
        if not torch_calls.is_torch_call(replaces):
            raise TypeError(f"{replaces!r} is neither a function of torch nor an ATen operator")
        symbol = Symbol(name, fn, Level.CALL)
        self._operators.setdefault(replaces, []).append((symbol, checker))
        return symbol

    def replacement(self, bsym: BoundSymbol) -> BoundSymbol | None:
        """The statement that this executor would run for `bsym`, if any."""
        for key in (bsym.sym.fn, getattr(bsym.sym.fn, "overloadpacket", None)):
            for symbol, checker in self._operators.get(key, ()):
                if checker is None or checker(*bsym.args, **bsym.kwargs):
                    # What it stands for stays beneath it, and tells what it reads and writes.
                    return bsym.replace(sym=symbol, subsymbols=tuple(bsym.operators()))
        return None
