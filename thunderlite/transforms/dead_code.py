"""Dead code elimination."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from thunderlite.ir import (
    DEL,
    Aliases,
    BoundSymbol,
    NumberProxy,
    Proxy,
    Tag,
    Trace,
    trace_pass,
    trees,
)

# A draw advances its generator, which later draws, here or in the caller, depend on.
_KEPT = frozenset({Tag.DONT_DCE, Tag.EFFECT, Tag.RANDOM, Tag.CONTEXT_MANAGER})


@trace_pass("Dead code elimination")
def dce(trace: Trace, needed_proxies: Collection[Proxy] | None = None) -> Trace:
    """Remove what neither the result, an effect nor a symbol tagged `DONT_DCE` depends on.

    The proxies in `needed_proxies` stay too. If that is a `set`, it gains all that are needed.
    """
    needed = needed_proxies if isinstance(needed_proxies, set) else set(needed_proxies or ())
    needed.update(trace.outputs)
    aliases = Aliases(trace)
    statements = _first_definitions(trace.bound_symbols)
    kept = _sweep(statements, needed, aliases.storages((*needed, *trace.inputs)), aliases)
    kept = [_without_idle_subsymbols(bsym, aliases) for bsym in kept]
    defined = {*trace.inputs, *(p for bsym in kept for p in bsym.outputs)}
    return trace.replace(bound_symbols=keep_deletions_of(defined, kept))


def needed_for(trace: Trace) -> Trace:
    """Just the statements that the result depends on, in a trace that has no effects."""
    aliases, needed = Aliases(trace), set(trace.outputs)
    kept = _sweep(trace.bound_symbols, needed, aliases.storages(needed), aliases)
    return trace.replace(bound_symbols=kept)


def keep_deletions_of(proxies: set[Proxy], statements: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """Strike all other proxies from the `del` statements."""
    narrowed = (
        s.replace(args=tuple(p for p in s.args if p in proxies)) if s.sym is DEL else s
        for s in statements
    )
    return [s for s in narrowed if s.sym is not DEL or s.args]


def _sweep(
    statements: Sequence[BoundSymbol], needed: set[Proxy], observed: set[Proxy], aliases: Aliases
) -> list[BoundSymbol]:
    """`observed` are the storages whose contents something later on may look at."""
    kept = []
    for bsym in reversed(statements):
        if bsym.sym is DEL:
            kept.append(bsym)
        elif (
            not needed.isdisjoint(bsym.outputs)
            or not _KEPT.isdisjoint(bsym.tags)
            or not observed.isdisjoint(aliases.written_by(bsym))
        ):
            kept.append(bsym)
            needed.update(bsym.inputs)
            observed |= aliases.read_by(bsym)
    return kept[::-1]


def _without_idle_subsymbols(bsym: BoundSymbol, aliases: Aliases) -> BoundSymbol:
    if not bsym.subsymbols:
        return bsym
    needed = set(bsym.outputs)
    kept = _sweep(bsym.subsymbols, needed, aliases.storages((*needed, *bsym.inputs)), aliases)
    subsymbols = tuple(_without_idle_subsymbols(sub, aliases) for sub in kept)
    return bsym if subsymbols == bsym.subsymbols else bsym.replace(subsymbols=subsymbols)


def _first_definitions(statements: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """Where a number is produced twice, as by two queries of one size, let the first define it."""
    seen: set[Proxy] = set()
    result = []
    for bsym in statements:
        numbers = [p for p in bsym.outputs if isinstance(p, NumberProxy)]
        if repeated := {p: None for p in numbers if p in seen}:
            bsym = bsym.replace(output=trees.substitute(bsym.output, repeated))
        seen.update(numbers)
        result.append(bsym)
    return result
