"""Refuses fused regions that read memory after writing to it."""

from __future__ import annotations

from thunderlite.ir import Aliases, BoundSymbol, Level, Proxy, Tag, Trace, trace_pass


class InplaceCopyError(NotImplementedError):
    """A fused region reads the destination of a copy after that copy."""


def _reads(op: BoundSymbol) -> list[Proxy]:
    if Tag.VIEW in op.tags:
        return []
    used = op.flat_args[1:] if op.sym.name == "copy_" else op.flat_args
    return [x for x in used if isinstance(x, Proxy)]


@trace_pass("Check in-place copies")
def check_inplace_copies(trace: Trace) -> Trace:
    """Raise `InplaceCopyError` if a region has such a read, and otherwise change nothing.

    The threads of a kernel run in no fixed order, so the read could see the old values or the new.
    """
    aliases = Aliases(trace)
    for fusion in trace.bound_symbols:
        if fusion.sym.level is not Level.FUSION:
            continue
        copies: dict[Proxy, Proxy] = {}
        for member in fusion.subsymbols:
            for op in member.operators():
                for tensor in _reads(op):
                    if (destination := copies.get(aliases.storage(tensor))) is not None:
                        raise InplaceCopyError(_message(fusion, member, tensor, destination))
                copies.update({aliases.storage(t): t for t in op.writes})
    return trace


def _message(fusion: BoundSymbol, reader: BoundSymbol, tensor: Proxy, destination: Proxy) -> str:
    what = "it" if tensor is destination else f"{destination.name}, which shares its memory"
    where = f" ({reader.source.filename}:{reader.source.line})" if reader.source else ""
    return (
        f"{reader.sym.name}{where} reads {tensor.name} after a copy_ into {what}, within the fused "
        f"region {fusion.sym.name}, where it could see the old values or the new. Read the source "
        "of the copy instead, or pass disable_inplace_copy_check=True to jit if that is safe."
    )
