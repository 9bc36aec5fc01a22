"""Makes a scatter pure if it is the first use of a filled tensor, as in `zeros(...).scatter_(...)`.

A pure scatter writes all of its result. That costs nothing more than eager's only where it takes
the place of the filling. Every other scatter in place stays as it is, and touches few elements.
"""

from __future__ import annotations

from typing import Any

import torch

from thunderlite.ir import BoundSymbol, Proxy, Tag, TensorProxy, Trace, sizes
from thunderlite.ops import dtypes, prims
from thunderlite.ops.operators import bind_operator, out_of_place
from thunderlite.transforms.rewriting import Predicate, rewritten, standing_for

aten = torch.ops.aten

_SCATTERS = frozenset("scatter_ scatter_add_ index_add_ index_copy_ index_fill_ index_put_".split())
_ZEROS = aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default
_ONES = aten.ones.default, aten.ones_like.default, aten.new_ones.default
_FULLS = aten.full.default, aten.full_like.default, aten.new_full.default


def _is_scatter(op: BoundSymbol) -> bool:
    return op.sym.name in _SCATTERS and op.sym.written == (0,)


def pure_scatter(op: BoundSymbol, base: TensorProxy | None = None) -> BoundSymbol | None:
    """A statement that defines the destination of `op`, by scattering to a copy of `base`."""
    if not _is_scatter(op) or (pure := out_of_place(op.sym.fn)) is None:
        return None
    target, *rest = op.args
    base = base or target.renamed("base")
    return bind_operator(pure, base, *rest, output=target, **op.kwargs)


def _filling(bsym: BoundSymbol) -> Any:
    """The number, if all that the statement does is to make a contiguous tensor of it."""
    op, *others = bsym.operators()
    if op.sym.fn not in (*_ZEROS, *_ONES, *_FULLS) or others or bsym.tags or bsym.executor:
        return None
    number, made = op.args[-1] if op.sym.fn in _FULLS else int(op.sym.fn in _ONES), op.output
    is_plain = made.strides == sizes.contiguous_strides(made.shape) and made.dtype in dtypes.ALL
    if not is_plain or op.kwargs.get("pin_memory") or type(number) not in (bool, int, float):
        return None
    return number if dtypes.fits(number, made.dtype) and bsym.outputs == (made,) else None


def with_pure_first_scatters(trace: Trace, is_fused: Predicate, is_replaced: Predicate) -> Trace:
    if not any(map(_is_scatter, trace.operators())):
        return trace
    namer, statements = trace.namer(), list[BoundSymbol | None]()
    # For each filled tensor that nothing has used: where it is made, and its number.
    unused: dict[Proxy, tuple[int, Any]] = {}

    def rule(op: BoundSymbol) -> list[BoundSymbol] | None:
        target = op.args[0]
        if target not in unused or op.executor or op.tags - {Tag.MAY_RAISE} or is_replaced(op):
            return None
        place, number = unused[target]
        # As a prim, the filling is never shared with another, and so never stored by itself.
        base = TensorProxy(namer.numbered(), target.meta)
        fill = prims.full.bind(base.shape, number, base.dtype, base.device, output=base)
        scatter = pure_scatter(op, base)
        if scatter is None or not (is_fused(fill) and is_fused(scatter)):
            return None
        statements[place] = None
        return standing_for(op, [fill, scatter])

    for bsym in trace.bound_symbols:
        uses = [x for op in bsym.operators() for x in op.flat_args if isinstance(x, Proxy)]
        for proxy in unused.keys() & uses:
            if uses.count(proxy) > 1:
                del unused[proxy]
        statements += rewritten(bsym, _is_scatter, rule)
        for proxy in (*bsym.inputs, *uses):
            unused.pop(proxy, None)
        if (number := _filling(bsym)) is not None:
            unused[bsym.outputs[0]] = len(statements) - 1, number
    return trace.replace(bound_symbols=filter(None, statements))
