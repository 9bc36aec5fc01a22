"""Choices that follow from how loads lie in memory: loop orders, tiles and split reductions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from thunderlite.fusion.index import Digit, Index, Var
from thunderlite.fusion.loops import Buffer, LoopNest, Node, loads_in
from thunderlite.fusion.proofs import quotient
from thunderlite.ir import sizes

# About as many blocks as keep a large GPU busy, and the outputs of a block that reduces columns.
_BLOCKS = 1024
_COLUMNS_PER_BLOCK = 64
# From here on, the last block of a row wastes little.
_LONG_ROW = 8192


def _extent(variables: Iterable[Var]) -> int:
    return math.prod(sizes.hint(var.size) for var in variables)


def main_index(value: Node) -> Index:
    """The index of the load that moves the most bytes."""
    loads = [n for n in loads_in([value]) if n.index is not None]
    main = max(loads, key=lambda n: (_extent(n.vars), n.dtype.itemsize), default=None)
    return main.index if main and main.index else Index()


def memory_order(variables: Sequence[Var], index: Index) -> list[Var]:
    """Outermost first. Variables that `index` does not move with keep their places."""
    strides = {var: index.stride(var) for var in variables}
    moving = iter(sorted((v for v in variables if strides[v]), key=lambda v: -strides[v]))
    return [next(moving) if strides[var] else var for var in variables]


def _is_columnwise(index: Index, x: Var, r: Var) -> bool:
    return 0 < index.stride(x) < index.stride(r)


def reduces_columns(nest: LoopNest) -> bool:
    """Whether neighbours in memory mostly differ in `x`, and not in `r`."""
    assert nest.r is not None
    votes = sum(
        buffer.meta.dtype.itemsize * (1 if _is_columnwise(index, nest.x, nest.r) else -1)
        for buffer, index in nest.accesses
        if index.stride(nest.x) and index.stride(nest.r)
    )
    return votes > 0


def split_count(kept: Sequence[Var], reduced: Sequence[Var], index: Index) -> int:
    """Into how many parts to cut a reduction that has too few outputs to keep the GPU busy."""
    outputs, length = max(_extent(kept), 1), _extent(reduced)
    if kept and _is_columnwise(index, kept[-1], reduced[-1]):
        blocks = -(-outputs // _COLUMNS_PER_BLOCK)
        if blocks >= _BLOCKS // 2 or length < 2048 or length * outputs < 1 << 17:
            return 1
        wanted = min(2 * _BLOCKS * _COLUMNS_PER_BLOCK // outputs, length // 128)
    elif outputs >= _BLOCKS // 8 or length <= 32768:
        return 1
    else:
        wanted = min(_BLOCKS // outputs, length // 4096)
    return 1 << (wanted.bit_length() - 1)


def transposed_width(nest: LoopNest) -> int | None:
    """The step of a pointwise kernel's `x` at which a large, badly strided access is contiguous."""
    if type(nest.x.size) is not int:
        return None
    for buffer, index in nest.accesses:
        if index.stride(nest.x) * buffer.meta.dtype.itemsize < 32 or index.nodes:
            continue
        for atom, c in index.terms.items():
            if c == 1 and isinstance(atom, Digit) and atom.base == Index.of(nest.x):
                width = atom.divisor
                if type(width) is int and width > 1 and nest.x.size % width == 0:
                    return width
    return None


def row_width(nest: LoopNest) -> int | None:
    """The length of a pointwise kernel's rows, if they are long and it loads one value for each."""
    for _, index in nest.accesses:
        digits = [a for a in index.terms if isinstance(a, Digit) and a.base == Index.of(nest.x)]
        if digits and len(digits) == len(index.terms):
            width = min((digit.divisor for digit in digits), key=sizes.hint)
            if type(width) is int and width >= _LONG_ROW and quotient(nest.x.size, width):
                return width
    return None


class Rows(NamedTuple):
    """Where a row starts in its buffer, and how many of its elements make up a wide access."""

    start: Index
    unit: int


def row_start(index: Index, r: Var) -> Index | None:
    """What is left of an index without `r`, if `r` steps through neighbouring elements."""
    start = index + Index.of(r) * -1
    return None if r in start.vars or start.nodes else start


def is_multiple(index: Index, unit: int) -> bool:
    return all(quotient(c, unit) is not None for c in (index.constant, *index.terms.values()))


def unaligned_rows(accesses: Iterable[tuple[Buffer, Index]], r: Var) -> Rows | None:
    """The rows that move the most bytes, if they don't start and end at multiples of 16 bytes."""
    starts = ((buffer.meta.dtype.itemsize, row_start(index, r)) for buffer, index in accesses)
    rows = [(itemsize, start) for itemsize, start in starts if start is not None]
    if not rows:
        return None
    _, main = max(rows, key=lambda row: (bool(row[1].vars), row[0]))
    unit = 16 // min(itemsize for itemsize, _ in rows)
    return None if is_multiple(main, unit) and r.size % unit == 0 else Rows(main, unit)
