"""Collects unpacking steps and guards, and makes prologues of them."""

from __future__ import annotations

import functools
from typing import Any

from thunderlite.capture.checks import GuardFailure
from thunderlite.ir import BoundSymbol, Level, Namer, Proxy, Symbol, Tag, Trace, python_symbol


@functools.cache
def _guard_symbol(condition: str, arity: int) -> Symbol:
    template = f"if not ({condition}): raise {{{arity}}}"
    return Symbol("check", None, Level.PYTHON, frozenset({Tag.DONT_DCE}), template=template)


def call_template(count: int) -> str:
    """A call of the first argument on the `count` after it."""
    return "{0}(" + ", ".join(f"{{{i + 1}}}" for i in range(count)) + ")"


class PrologueBuilder:
    """Templates are format strings over the arguments that follow them."""

    def __init__(self, namer: Namer) -> None:
        self._namer = namer
        # `found` holds what the earlier segments of a call have worked out from tensors' values.
        self.inputs = tuple(Proxy(namer.like(n)) for n in ("fn", "args", "kwargs", "found"))
        self._unpacking: dict[Proxy, BoundSymbol] = {}
        self._guards: list[BoundSymbol] = []

    def unpack(self, name: str | Proxy, template: str, *args: Any) -> Proxy:
        """A value that prologues work out if anything needs it."""
        proxy = Proxy(self._namer.like(name)) if isinstance(name, str) else name
        self._unpacking[proxy] = BoundSymbol(python_symbol("unpack", template), args, {}, proxy)
        return proxy

    def guard(self, condition: str, *args: Any) -> None:
        symbol = _guard_symbol(condition, len(args))
        self._guards.append(BoundSymbol(symbol, (*args, GuardFailure)))

    def cut(self, output: Any) -> Trace:
        """A prologue of the guards since the last cut. It unpacks each value when first needed."""
        statements: list[BoundSymbol] = []
        done: set[Proxy] = set(self.inputs)
        result = BoundSymbol(python_symbol("return", ""), (output,))
        for statement in (*self._guards, result):
            pending = [statement]
            while pending:
                missing = [p for p in pending[-1].inputs if p not in done]
                if missing:
                    pending.extend(self._unpacking[p] for p in reversed(missing))
                elif (ready := pending.pop()).output not in done:
                    statements.append(ready)
                    done.update(ready.outputs)
        self._guards = []
        return Trace("prologue", self.inputs, tuple(statements[:-1]), output)
