"""What ranges decide: the dtype of a kernel's indices, and the arithmetic that can go."""

from __future__ import annotations

import math

import torch

from thunderlite.fusion import loops
from thunderlite.fusion.index import Digit, Index, atom_bounds
from thunderlite.fusion.intervals import at_most, inside, interval, single
from thunderlite.fusion.loops import LoopNest, Node, node

# The operand that leaves the other as it is, and whether it may come first.
_NEUTRAL = {
    **dict.fromkeys(("add", "bitwise_or", "bitwise_xor"), (0, True)),
    **dict.fromkeys(("sub", "bitwise_left_shift", "bitwise_right_shift"), (0, False)),
    **{"mul": (1, True), "div": (1, False)},
}


def magnitude(index: Index) -> float:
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
            inner = max(inner, magnitude(atom.base) + room, *numbers[-2:])
        total += abs(c) * max(*map(abs, bounds), 1)
    return max(total, inner)


def index_dtype(nest: LoopNest, padding: int) -> torch.dtype:
    """int32 where every index provably fits. Loops may run up to `padding` past their ends."""
    lengths = [var.size for var in (nest.x, nest.r) if var is not None]
    if any(type(n) is not int for n in lengths):
        return torch.int64
    indices = [*(s.index for s in nest.stores), *(n.index for n in nest.nodes if n.index)]
    largest = max(max(lengths) + padding, *map(magnitude, indices))
    return torch.int32 if largest < 2**31 else torch.int64


def divides_negatives(n: Node) -> bool:
    """Whether it is a division of integers in which rounding to zero is not rounding down."""
    if n.op not in ("div", "fmod") or n.dtype.is_floating_point:
        return False
    ends = interval(n.args[0])
    return ends is None or not at_most(0, ends.low)


def checks_in(root: Node) -> list[Node]:
    return [n for n in loops.walk([root]) if n.op == "check"]


def _is_redundant(test: Node, other: Node) -> bool:
    """`a != b` next to `a < b`, which is what is left of the sign fix-up of `//` and `%`."""
    return test.op == "ne" and other.op == "lt" and test.args == other.args


def _survivor(op: str, x: Node, y: Node, is_first: bool) -> bool:
    """Whether an operator on the integers or bools `x` and `y` gives `x`."""
    a, b = interval(x), interval(y)
    assert a is not None and b is not None
    if op in _NEUTRAL:
        neutral, commutes = _NEUTRAL[op]
        return single(b) == neutral and (is_first or commutes)
    if op in ("minimum", "maximum"):
        return at_most(a.high, b.low) if op == "minimum" else at_most(b.high, a.low)
    if op == "fmod":
        return is_first and inside(a, 1 - b.low, b.low - 1)
    if op == "bitwise_and":
        mask = single(b)
        covers = mask is not None and mask & (mask + 1) == 0 and inside(a, 0, mask)
        return covers or _is_redundant(y, x)
    return False


def _decided(n: Node) -> Node:
    if n.op == "where" and (answer := single(interval(n.args[0]))) is not None:
        return n.args[1] if answer else n.args[2]
    # Floats that compare equal may still differ in the sign of zero.
    if n.dtype.is_floating_point or n.op == "after":
        return n
    if (value := single(interval(n))) is not None:
        return loops.constant(value, n.dtype)
    if n.op == "abs" and (a := interval(n.args[0])) and at_most(0, a.low):
        return n.args[0]
    if len(n.args) == 2 and n.args[0].dtype == n.args[1].dtype == n.dtype:
        for i in (0, 1):
            if _survivor(n.op, n.args[i], n.args[1 - i], is_first=i == 0):
                return n.args[i]
    return n


def simplified(n: Node) -> Node:
    """An elementwise node, or a simpler one that the ranges of its operands make equal to it."""
    if (simpler := _decided(n)) is n:
        return n
    # A bad index still fails, even if nothing depends on what it loads.
    kept = checks_in(simpler)
    return node("after", n.dtype, simpler, *(c for c in checks_in(n) if c not in kept))
