"""Deletes each tensor after its last use, so that its memory can serve the next."""

from __future__ import annotations

from thunderlite.ir import DEL, BoundSymbol, TensorProxy, Trace, trace_pass


@trace_pass("Free early")
def free_early(trace: Trace) -> Trace:
    # The caller holds the inputs, so deleting them would free nothing.
    handled = {*trace.inputs, *trace.outputs}
    statements: list[BoundSymbol] = []
    for bsym in reversed(trace.bound_symbols):
        if bsym.sym is DEL:
            continue
        used = (*bsym.inputs, *bsym.outputs)
        if dead := [p for p in used if isinstance(p, TensorProxy) and p not in handled]:
            handled.update(dead)
            statements.append(DEL.bind(*dead))
        statements.append(bsym)
    return trace.replace(bound_symbols=statements[::-1])
