"""Checks that a trace is well formed."""

from __future__ import annotations

from collections.abc import Iterable

from thunderlite.ir import sizes
from thunderlite.ir.proxies import NumberProxy, Proxy, TensorProxy
from thunderlite.ir.symbols import DEL, BoundSymbol, Tag
from thunderlite.ir.trace import Trace


class InvalidTrace(Exception):
    """A pass or a transform made a trace that can't run."""


class _Verifier:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        # A prologue defines its sizes itself.
        defined = (*trace.inputs, *(p for bsym in trace.bound_symbols for p in bsym.outputs))
        self.sizes = {p.symbol for p in defined if isinstance(p, NumberProxy)}

    def fail(self, where: BoundSymbol | str, problem: str) -> InvalidTrace:
        place = where if isinstance(where, str) else f"`{where.sym.name}`"
        if isinstance(where, BoundSymbol) and where.source is not None:
            place += f" ({where.source.filename}:{where.source.line})"
        return InvalidTrace(f"After {self.trace.provenance.name}: {place} {problem}.")

    def check_block(self, block: Iterable[BoundSymbol], live: set[Proxy]) -> set[Proxy]:
        """Returns what is defined and not deleted at its end."""
        defined = set(live)
        for bsym in block:
            for proxy in bsym.inputs:
                if proxy not in live:
                    state = "was deleted" if proxy in defined else "is not defined"
                    raise self.fail(bsym, f"uses {proxy.name}, which {state}")
            for proxy in bsym.outputs:
                if proxy in defined:
                    raise self.fail(bsym, f"defines {proxy.name} a second time")
            self.check_metadata(bsym)
            if bsym.subsymbols:
                inner = self.check_block(bsym.subsymbols, set(bsym.inputs))
                for proxy in bsym.outputs:
                    if isinstance(proxy, TensorProxy) and proxy not in inner:
                        raise self.fail(bsym, f"returns {proxy.name}, but no subsymbol makes it")
            defined.update(bsym.outputs)
            live.update(bsym.outputs)
            if bsym.sym is DEL:
                live.difference_update(bsym.inputs)
        return live

    def check_metadata(self, bsym: BoundSymbol) -> None:
        tensors = [t for t in bsym.outputs if isinstance(t, TensorProxy)]
        for t in tensors:
            if len(t.shape) != len(t.strides):
                raise self.fail(bsym, f"gives {t.name} {t.ndim} sizes and {len(t.strides)} strides")
        mentioned = [*bsym.flat_args, *(size for t in tensors for size in t.shape)]
        for symbol in sizes.symbols_in(mentioned):
            if symbol not in self.sizes:
                raise self.fail(bsym, f"uses the size {symbol.name}, which is not defined")
        if Tag.VIEW in bsym.tags and not bsym.is_composite:
            base = bsym.inputs[0] if bsym.inputs else None
            if isinstance(base, TensorProxy) and any(t.device != base.device for t in tensors):
                raise self.fail(bsym, f"is a view of {base.name} on another device")


def verify(trace: Trace) -> None:
    """Raise `InvalidTrace` unless each value is defined once, before its use, and consistently."""
    verifier = _Verifier(trace)
    if len(set(trace.inputs)) != len(trace.inputs):
        raise verifier.fail("the signature", "names an input twice")
    live = verifier.check_block(trace.bound_symbols, set(trace.inputs))
    for proxy in trace.outputs:
        if proxy not in live:
            raise verifier.fail("the return value", f"uses {proxy.name}, which is not defined")
