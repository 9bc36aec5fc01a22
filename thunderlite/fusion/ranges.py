"""How large the indices of a kernel get."""

from __future__ import annotations

import math

import torch

from thunderlite.fusion.index import Digit, Index, atom_bounds
from thunderlite.fusion.loops import LoopNest, Node


def _magnitude(index: Index) -> float:
    """A bound on every value met while computing it, in any order. Infinite if it is symbolic."""
    total, inner = index.constant, 0.0
    if type(total) is not int:
        return math.inf
    total = abs(total)
    for atom, c in index.terms.items():
        bounds = atom_bounds(atom)
        numbers = [c, *(bounds or [None])]
        if isinstance(atom, Digit):
            numbers += [atom.divisor, atom.modulus or 0]
        if bounds is None or any(type(n) is not int for n in numbers):
            return math.inf
        if isinstance(atom, Digit):
            # Rounding a negative number down takes a little more room.
            room = 0 if atom.base.is_nonnegative() else atom.divisor + 2 * (atom.modulus or 0)
            inner = max(inner, _magnitude(atom.base) + room, *numbers[-2:])
        total += abs(c) * max(*map(abs, bounds), 1)
    return max(total, inner)


def index_dtype(nest: LoopNest, padding: int) -> torch.dtype:
    """int32 where every index provably fits. Loops may run up to `padding` past their ends."""
    lengths = [var.size for var in (nest.x, nest.r) if var is not None]
    if any(type(n) is not int for n in lengths):
        return torch.int64
    indices = [*(s.index for s in nest.stores), *(n.index for n in nest.nodes if n.index)]
    largest = max(max(lengths) + padding, *map(_magnitude, indices))
    return torch.int32 if largest < 2**31 else torch.int64


def simplified(n: Node) -> Node:
    """An elementwise node, or a simpler one that the ranges of its operands make equal to it."""
    return n
