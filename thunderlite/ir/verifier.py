"""Checks that a trace is well formed."""

from __future__ import annotations

from collections.abc import Iterable

from thunderlite.ir import sizes
from thunderlite.ir.proxies import NumberProxy, Proxy, TensorProxy
from thunderlite.ir.symbols import DEL, BoundSymbol, Tag
from thunderlite.ir.trace import Trace


class InvalidTrace(Exception):
    """A pass or a transform made a trace that can't run."""


def place_of(bsym: BoundSymbol) -> str:
    """A statement as a message names it."""
    line = f" ({bsym.source.filename}:{bsym.source.line})" if bsym.source else ""
    return f"`{bsym.sym.name}`{line}"


class _Verifier:
    def __init__(self, trace: Trace, before: Trace | None) -> None:
        self.trace, self.before = trace, before
        # A prologue defines its sizes itself.
        defined = (*trace.inputs, *(p for bsym in trace.bound_symbols for p in bsym.outputs))
        self.sizes = {p.symbol for p in defined if isinstance(p, NumberProxy)}

    def fail(self, where: BoundSymbol | str, problem: str) -> InvalidTrace:
        place = where if isinstance(where, str) else place_of(where)
        return InvalidTrace(f"After {self.trace.provenance.name}: {place} {problem}.")

    def undefined(self, proxy: Proxy) -> str:
        statements = self.before.bound_symbols if self.before else ()
        maker = next((bsym for bsym in statements if proxy in bsym.outputs), None)
        return "is not defined" + (f". It was the result of {place_of(maker)}" if maker else "")

    def check_block(self, block: Iterable[BoundSymbol], live: set[Proxy]) -> set[Proxy]:
        """Returns what is defined and not deleted at its end."""
        defined = set(live)
        for bsym in block:
            for proxy in bsym.inputs:
                if proxy not in live:
                    state = "was deleted" if proxy in defined else self.undefined(proxy)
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
    verify_edit(trace, None)


def verify_edit(trace: Trace, before: Trace | None) -> None:
    """As `verify`. From the trace that it was made of, a message can tell what has gone missing."""
    verifier = _Verifier(trace, before)
    if len(set(trace.inputs)) != len(trace.inputs):
        raise verifier.fail("the signature", "names an input twice")
    live = verifier.check_block(trace.bound_symbols, set(trace.inputs))
    for proxy in trace.outputs:
        if proxy not in live:
            problem = f"uses {proxy.name}, which {verifier.undefined(proxy)}"
            raise verifier.fail("the return value", problem)
