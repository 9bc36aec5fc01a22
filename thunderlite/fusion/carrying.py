"""Finds a value that the first pass of a split kernel should store for the last one.

The passes are separate launches, and the last works out again all that it needs. That is the
cheaper way unless a value comes from several tensors, as the gradient at a residual connection
does, or from much work.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from thunderlite.fusion import loops
from thunderlite.fusion.loops import LoopNest, Node, Store
from thunderlite.ir import sizes

# A card runs about this many instructions in the time that it moves a byte.
_INSTRUCTIONS_PER_BYTE = 10
# Its cache is this many times as quick as its memory.
_CACHE_SPEED = 2
# In bytes for each element. Less is not worth the memory.
_LEAST_GAIN = 1.5


def _is_whole(n: Node) -> bool:
    return len(n.vars) == 2


def _cost(nest: LoopNest, stores: Sequence[Store], known: Node | None) -> float:
    """In bytes for each element, of what these stores need besides `known`."""
    nodes = loops.walk((s.value for s in stores), lambda n: n is known or not _is_whole(n))
    loads = [n for n in nodes if n.op == "load"]
    read = {n.data: n.dtype.itemsize for n in loads}
    volume = max(sizes.hint(nest.volume), 1)
    moved = sum(min(size, sizes.hint(buffer.nbytes) / volume) for buffer, size in read.items())
    cached = sum(n.dtype.itemsize for n in loads) / _CACHE_SPEED
    return max(moved, cached, sum(map(loops.own_cost, nodes)) / _INSTRUCTIONS_PER_BYTE)


def _candidates(nest: LoopNest, stores: Sequence[Store]) -> Iterator[Node]:
    """The last values that wait for no reduction, and those that lead straight to them."""
    last = loops.walk((s.value for s in stores), lambda n: not nest.depths[n] or not _is_whole(n))
    for n in (*(s.value for s in stores), *(x for user in last for x in user.args)):
        while _is_whole(n) and not nest.depths[n] and n.op not in ("load", "scatter"):
            yield n
            if len(sources := [x for x in n.args if _is_whole(x)]) != 1:
                break
            (n,) = sources


def own_store(nest: LoopNest, value: Node) -> Store | None:
    """One that may happen a pass early, and be read back."""
    loaded = {n.data for n in nest.nodes if n.op == "load"}
    plain = (s for s in nest.row_stores if s.buffer.base is None and s.buffer not in loaded)
    return next((s for s in plain if s.value is value and len(s.index.vars) == 2), None)


def worth_carrying(nest: LoopNest, trailing: Sequence[Store]) -> Node | None:
    """`trailing` are the stores of the last pass."""
    reductions = (n for n in nest.nodes if n.op == "reduce" and nest.depths[n] == 1)
    computed, before = set(loops.walk(reductions)), _cost(nest, trailing, None)

    def gain(n: Node) -> float:
        accesses = 1 if own_store(nest, n) else 2
        return before - _cost(nest, trailing, n) - accesses * n.dtype.itemsize

    best = max((n for n in _candidates(nest, trailing) if n in computed), key=gain, default=None)
    return best if best is not None and gain(best) >= _LEAST_GAIN else None
