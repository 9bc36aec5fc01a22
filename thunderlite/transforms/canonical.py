"""Canonical order and names, so that traces which do the same compare equal."""

from __future__ import annotations

import struct
from collections.abc import Hashable
from typing import Any

import torch

from thunderlite.ir import (
    DEL,
    Aliases,
    BoundSymbol,
    NumberProxy,
    Opaque,
    Proxy,
    TensorProxy,
    Trace,
    order_constraints,
    sizes,
    trace_pass,
    trees,
)
from thunderlite.ir.aliases import dependencies_first

_BY_VALUE = frozenset(
    {int, bool, str, bytes, torch.dtype, torch.device, torch.layout, torch.memory_format}
)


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


def structure_of(trace: Trace) -> Hashable:
    """A key that traces share if they differ only in names, made without renaming or printing.

    It holds constants by identity, so it is good only while the trace is alive.
    """
    numbers: dict[Proxy, int] = {}

    def key(x: Any) -> Any:
        kind = type(x)
        if isinstance(x, Proxy):
            if x in numbers:
                return numbers[x]
            numbers[x] = len(numbers)
            if isinstance(x, NumberProxy):
                return kind, x.python_type, x.symbol
            return kind, x.meta if isinstance(x, TensorProxy) else None
        if kind is tuple or kind is list:
            return kind, *map(key, x)
        if kind is float or kind is complex:
            # By its bits, -0.0 differs from 0.0 and NaN equals NaN.
            return kind, struct.pack("dd", x.real, x.imag)
        if kind is dict:
            return kind, *map(key, x.items())
        if kind is slice:
            return kind, key((x.start, x.stop, x.step))
        if kind in _BY_VALUE or sizes.is_symbolic(x):
            return kind, x
        return kind, id(x.value if kind is Opaque else x)

    parts = [trace.decorators, key(trace.inputs), key(trace.shared_inputs)]
    for bsym in trace.bound_symbols:
        sym = bsym.sym
        parts += (
            sym.path or (sym.name, id(sym.fn)),
            sym.template,
            key(bsym.args),
            key(dict(bsym.kwargs)) if bsym.kwargs else None,
            key(bsym.output),
            # Autocast can give one call different operators.
            tuple([getattr(p, "meta", None) for op in bsym.operators() for p in op.outputs]),
        )
    return *parts, key(trace.output)
