"""Matmuls for tensor cores, of which a block takes a tile of the results.

To the scheduler such a matmul is a pointwise stage over its results. What follows from them joins
it, and so do its siblings, but it keeps its own loop: it is never placed in that of another kernel.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch

from thunderlite.fusion import loops, views
from thunderlite.fusion.index import Index, Var
from thunderlite.fusion.loops import Node, node

# Each has a tile of sums in registers, and one of its matrix in shared memory.
_MAX_DOTS = 3


def dot(rows: Node, matrix: Node, length: int, x: Var, width: int) -> Node:
    """Result `x`, in rows of `width`, of a product whose sums have `length` terms."""
    k, at = Index.of(Var("k", length)), Index.of(x)
    left = views.element(rows, (x.size // width, length), [at // width, k])
    right = views.element(matrix, (length, width), [k, at % width])
    return node("dot", torch.float32, left, right, data=(width, length))


def is_ready(rows: Node, shape: tuple[int, int]) -> bool:
    """Whether they can go from memory to the tensor cores as they lie."""
    is_plain = rows.op == "load" and not rows.operands
    return is_plain and rows.index is not None and rows.index.stride(views.axes(shape)[1]) == 1


def may_share(dots: Iterable[Node]) -> bool:
    """Whether one kernel can compute them."""
    found = set(dots)
    return len(found) <= _MAX_DOTS and len({n.data[0] for n in found}) <= 1


def streams(dots: Iterable[Node], side: int) -> list[Node]:
    """The loads that bring in the rows (0) or the matrices (1)."""
    return [n for n in loops.loads_in(d.args[side] for d in dots) if len(n.vars) == 2]
