"""Moves the effect of `no_grad`, `enable_grad` and `autocast` into the operators."""

from __future__ import annotations

from thunderlite.ir import BoundSymbol, Level, Tag, TensorProxy, Trace, contexts, trace_pass


@trace_pass("Remove context manager prims")
def remove_context_manager_prims(trace: Trace) -> Trace:
    """Stamp each symbol with its grad mode, and spell out the casts that autocast makes."""
    grad_enabled, autocast = trace.modes.grad_enabled, set(trace.modes.autocast_devices)
    statements: list[BoundSymbol] = []
    for bsym in trace.bound_symbols:
        if bsym.sym is contexts.SET_GRAD_ENABLED:
            (grad_enabled,) = bsym.args
        elif bsym.sym is contexts.SET_AUTOCAST_ENABLED:
            device, enabled = bsym.args
            autocast = autocast | {device} if enabled else autocast - {device}
        elif Tag.CONTEXT_MANAGER not in bsym.tags:
            if bsym.grad_enabled is None:
                bsym = bsym.replace(grad_enabled=grad_enabled)
            # The operators of a call were recorded below autocast, so its casts are among them.
            is_cast = autocast and bsym.sym.level is Level.CALL and Tag.VIEW not in bsym.tags
            statements += bsym.flattened() if is_cast and bsym.subsymbols else (bsym,)
    # The caller's modes must not act on the operators a second time.
    decorators = [f"torch.autocast({d!r}, enabled=False)" for d in trace.modes.autocast_devices]
    differentiable = any(isinstance(p, TensorProxy) and p.requires_grad for p in trace.inputs)
    if trace.modes.grad_enabled and differentiable:
        decorators.append("torch.no_grad()")
    decorators = list(dict.fromkeys([*trace.decorators, *decorators]))
    return trace.replace(bound_symbols=statements, decorators=tuple(decorators))
