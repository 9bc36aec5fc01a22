"""Kernels that multiply a few vectors with a matrix, and the norms that they compute on the way.

Each block reads all of a vector anyway. It can therefore work out the vector's statistics for
itself, while it waits for its part of the matrix, and a norm needs no launch.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

import torch

from thunderlite.fusion import loops, splitting, views
from thunderlite.fusion.index import Index, Var
from thunderlite.fusion.loops import Buffer, LoopNest, Node, node
from thunderlite.ir import Size

# A block holds the vector in registers for its statistics.
_MAX_NORM_LENGTH = 16384
_MAX_STATISTIC_SIZE = 128


def sums(rows: Node, matrix: Node, count: int, x: Var, r: Var) -> list[Node]:
    """For each of `count` rows, its product with column `x` of the matrix."""

    def factor(tensor: Node, shape: tuple[Size, Size], *at: Index) -> Node:
        value = views.element(tensor, shape, list(at))
        return value if value.dtype == torch.float32 else node("convert", torch.float32, value)

    right = factor(matrix, (r.size, x.size), Index.of(r), Index.of(x))
    lefts = (factor(rows, (count, r.size), Index(constant=i), Index.of(r)) for i in range(count))
    terms = (node("product", torch.float32, left, right) for left in lefts)
    return [node("reduce", torch.float32, term, data="sum") for term in terms]


def is_light(value: Node) -> bool:
    """Whether every block may compute it again for each element of a vector."""
    nodes = loops.walk([value])
    gathers = any(n.op in ("check", "within") for n in nodes)
    return not gathers and sum(map(loops.own_cost, nodes)) < loops.LIBRARY_COST


def may_inline(rows: Node, shape: Sequence[Size], inputs: Container[Buffer]) -> bool:
    """Whether a matmul is quicker if each block computes these rows than if they are stored."""
    loads, along = loops.loads_in([rows]), views.axes(shape)[1]
    if any(n.index and n.index.stride(along) > 1 for n in loads):
        return False
    if rows.op == "load" and not rows.operands:
        return True
    # What only follows from another kernel's results is computed there.
    made = [n for n in loads if n.data not in inputs]
    return shape[0] == 1 and is_light(rows) and not (made and all(n.vars for n in made))


def is_plain(nest: LoopNest) -> bool:
    """Whether it has nothing but sums of products, statistics of the vectors, and what follows."""
    if not nest.multiplies or nest.part or nest.row_stores or type(nest.volume) is not int:
        return False
    for n in (n for n in nest.nodes if n.op == "reduce"):
        below = loops.walk(n.args)
        if n.data != "sum" or any(m.op == "reduce" and m.vars for m in below):
            return False
        if bool(n.vars) != (n.args[0].op == "product"):
            return False
    return True


def _is_statistic(stage: LoopNest) -> bool:
    (store,) = stage.stores
    if stage.x.size != 1 or store.scatters or store.buffer.base:
        return False
    if stage.r is None:
        return is_light(store.value)
    is_short = type(stage.r.size) is int and stage.r.size <= _MAX_NORM_LENGTH
    return is_short and store.value.data == "sum" and is_light(store.value.args[0])


def with_statistics(stages: list[LoopNest]) -> list[LoopNest]:
    """The products compute the sums over their vectors that they would load."""
    if not any(stage.multiplies for stage in stages):
        return stages
    # For buffers of one element: how to compute it, and the loop that this takes.
    known: dict[Buffer, tuple[Node, Var]] = {}

    def inlined(stage: LoopNest, r: Var) -> LoopNest:
        def rule(n: Node) -> Node:
            found = known.get(n.data) if n.op == "load" and not n.args else None
            return found[0] if found and found[1] == r else n

        return stage.rewritten(rule)

    result = []
    for stage in stages:
        buffer = stage.stores[0].buffer
        if stage.r and stage.multiplies and splitting.part_count(stage) == 1:
            stage = inlined(stage, stage.r)
        elif _is_statistic(stage):
            r = stage.r or next((known[b][1] for b in stage.buffers if b in known), None)
            if r and (value := inlined(stage, r).stores[0].value).size <= _MAX_STATISTIC_SIZE:
                known[buffer] = value, r
        else:
            known.pop(buffer, None)
        result.append(stage)
    return result
