"""Spells out a short reduction inside the reduction that uses it, so its result is never stored."""

from __future__ import annotations

import functools
import math
from collections.abc import Set

from thunderlite.fusion import loops
from thunderlite.fusion.index import Index
from thunderlite.fusion.loops import Buffer, LoopNest, Node, node
from thunderlite.ir import sizes

_MAX_LENGTH = 32
_MAX_NODES = 320
# Spelled out, neighbours in memory are loaded one by one. For longer runs of them, that costs more
# than storing the result does.
_MAX_RUN = 8


def _is_spread(load: Node) -> bool:
    """Whether it reads most elements of its buffer more than once."""
    count = math.prod(sizes.hint(var.size) for var in load.vars)
    return count > 1.5 * sizes.hint(sizes.numel(load.data.meta.shape))


def _is_short(stage: LoopNest) -> bool:
    r = stage.r
    if r is None or type(r.size) is not int or r.size > _MAX_LENGTH:
        return False
    varying = [n for n in stage.nodes if r in n.vars]
    if len(varying) * r.size > _MAX_NODES:
        return False
    # What is broadcast comes from the cache.
    streamed = (n for n in varying if n.op == "load" and not _is_spread(n))
    return r.size <= _MAX_RUN or not any(n.index and n.index.stride(r) == 1 for n in streamed)


def _spelled_out(stage: LoopNest, load: Node) -> Node:
    """The element of a reduction's result that `load` reads."""
    assert stage.r is not None and load.index is not None
    reduction = stage.stores[0].value
    terms = (
        loops.rewrite(reduction.args[0], {stage.x: load.index, stage.r: Index(constant=i)})
        for i in range(stage.r.size)
    )
    op = loops.COMBINERS[reduction.data]
    total = functools.reduce(lambda a, b: node(op, a.dtype, a, b), terms)
    return loops.guarded(total, load.args[0]) if load.args else total


def _nested(stages: list[LoopNest]) -> set[Buffer]:
    """The buffers whose elements are each read once by a stage, on the way to a reduction."""
    leading, repeated = set[Buffer](), set[Buffer]()
    for stage in reversed(stages):
        leads = stage.r is not None or stage.stores[0].buffer in leading
        seen = set()
        for n in stage.nodes:
            if n.op == "load":
                if _is_spread(n) or n.data in seen or (stage.r and stage.r not in n.vars):
                    repeated.add(n.data)
                seen.add(n.data)
        if leads:
            leading |= seen
    return leading - repeated


def with_nested_reductions(stages: list[LoopNest], overwritten: Set[Buffer]) -> list[LoopNest]:
    """`overwritten` are the inputs whose memory the last stages write to."""
    if not any(map(_is_short, stages)):
        return stages
    nested, short, result = _nested(stages), dict[Buffer, LoopNest](), []

    writes = (stage for stage in stages if stage.stores[0].buffer in overwritten)
    read_late = {buffer for stage in writes for buffer in stage.buffers}

    def inline(n: Node) -> Node:
        return _spelled_out(short[n.data], n) if n.op == "load" and n.data in short else n

    for stage in stages:
        buffer = stage.stores[0].buffer
        if not short.keys().isdisjoint(stage.buffers):
            stage = stage.rewritten(inline)
        would_read_new = buffer in read_late and not overwritten.isdisjoint(stage.buffers)
        if buffer in nested and _is_short(stage) and not would_read_new:
            short[buffer] = stage
        else:
            result.append(stage)
    return result
