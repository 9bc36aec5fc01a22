"""Answers a comparison with a uniform random number that no draw could change.

Layer drop asks `torch.rand([]) < p` before each layer, and `p` is mostly 0. The number is still
drawn, but no segment ends there.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from thunderlite.ir import BoundSymbol, TensorProxy

aten = torch.ops.aten
# What each gives for a number below its bound.
_COMPARISONS = {aten.lt.Scalar: True, aten.ge.Scalar: False}
_LAST_STATEMENTS = 8


def sure_truth(tensor: TensorProxy, statements: Sequence[BoundSymbol]) -> bool | None:
    """`bool(tensor)` after these statements, or None if it depends on values."""
    makers: dict[TensorProxy, BoundSymbol] = {}
    for op in (op for s in statements[-_LAST_STATEMENTS:] for op in s.operators()):
        if op.writes:
            makers.clear()
        elif isinstance(op.output, TensorProxy):
            # A factory detaches its result if something else holds that.
            is_detach = op.sym.fn is aten.detach.default
            makers[op.output] = makers.get(op.args[0], op) if is_detach else op
    test = makers.get(tensor)
    if test is None or test.sym.fn not in _COMPARISONS or tensor.numel() != 1:
        return None
    number, bound = test.args
    if number not in makers or makers[number].sym.fn is not aten.rand.default:
        return None
    # A narrower number may be rounded up to 1.
    if number.dtype.itemsize < 4 or type(bound) not in (int, float):
        return None
    return _COMPARISONS[test.sym.fn] == (bound >= 1) if bound <= 0 or bound >= 1 else None
