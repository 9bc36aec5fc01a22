"""Canonical order and names, so that traces which do the same compare equal."""

from __future__ import annotations

from thunderlite.ir import (
    DEL,
    Aliases,
    BoundSymbol,
    NumberProxy,
    Proxy,
    Trace,
    order_constraints,
    trace_pass,
    trees,
)
from thunderlite.ir.aliases import dependencies_first


@trace_pass("Order proxies")
def order_proxies(trace: Trace) -> Trace:
    """Define the proxies in an order that follows from the flow of data, whatever their names."""
    statements = trace.bound_symbols
    constraints = order_constraints(trace, Aliases(trace))
    producer = {p: i for i, bsym in enumerate(statements) for p in bsym.outputs}
    roots = [*(producer[p] for p in trace.outputs if p in producer), *range(len(statements))]
    ordered = [statements[i] for i in dependencies_first(roots, constraints.__getitem__)]
    defined = (*trace.inputs, *(p for bsym in ordered for p in bsym.outputs))
    rank = {p: i for i, p in enumerate(defined)}

    def tidy(bsym: BoundSymbol) -> BoundSymbol:
        if bsym.sym is DEL:
            return bsym.replace(args=tuple(sorted(bsym.args, key=rank.__getitem__)))
        return bsym.replace(kwargs=dict(sorted(bsym.kwargs.items())))

    return trace.replace(bound_symbols=map(tidy, ordered))


@trace_pass("Canonicalize proxies", is_canonical=True)
def canonicalize_proxies(trace: Trace) -> Trace:
    """Name the inputs `a0, a1, ...` and all other proxies `t0, t1, ...`, in order of definition."""
    swaps: dict[Proxy, Proxy] = {}
    for prefix, proxies in (("a", trace.inputs), ("t", _defined(trace))):
        # A size is spelled by its symbol wherever it is used, so it keeps that name.
        renamed = (p for p in proxies if not (isinstance(p, NumberProxy) and p.symbol is not None))
        swaps.update({p: p.renamed(f"{prefix}{i}") for i, p in enumerate(renamed)})
    inputs, output, shared = trees.substitute(
        (trace.inputs, trace.output, trace.shared_inputs), swaps
    )
    statements = [bsym.substituted(swaps) for bsym in trace.bound_symbols]
    return trace.replace(
        inputs=inputs, bound_symbols=statements, output=output, shared_inputs=shared
    )


def _defined(trace: Trace) -> list[Proxy]:
    """Those of the top level come first, so that the names that print don't skip numbers."""
    return list({p: None for bsym in (*trace.bound_symbols, *trace.walk()) for p in bsym.outputs})
