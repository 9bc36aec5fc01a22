"""Arithmetic on run-time numbers that no size expression can spell, as statements of a trace."""

from __future__ import annotations

from typing import Any

from thunderlite.ir import BoundSymbol, Namer, NumberProxy, Opaque, SizeSymbol, Symbol
from thunderlite.ops.fake_tensors import to_ir
from thunderlite.ops.size_node import Values


class RecordedValues(Values):
    """Its guards and its arithmetic land in `statements`."""

    def __init__(self, namer: Namer, prefix: str, call: Symbol) -> None:
        """`call` takes a function and its arguments. `prefix` starts the names of its results."""
        self._namer, self._prefix, self._call = namer, prefix, call
        self.statements: list[BoundSymbol] = []

    def derive(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hint = fn(*(x.node.hint if hasattr(x, "node") else x for x in args), **kwargs)
        if not any(hasattr(x, "node") for x in args):
            return hint
        name = self._namer.numbered(self._prefix)
        symbol = SizeSymbol.make(name, hint, nonnegative=False) if type(hint) is int else None
        proxy = NumberProxy(name, type(hint), symbol, hint)
        self.note_derived(proxy)
        self.statements.append(self._call.bind(Opaque(fn), *map(to_ir, args), output=proxy))
        if type(hint) is bool:
            self.guard(proxy, hint)
            return hint
        return self.from_ir(proxy)

    def note_derived(self, proxy: NumberProxy) -> None:
        """Called before anything asks for its value."""
