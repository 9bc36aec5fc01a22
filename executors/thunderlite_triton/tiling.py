"""Block sizes and warp counts, from a simple model of the GPU."""

from __future__ import annotations

from typing import NamedTuple

from thunderlite.fusion import coalescing
from thunderlite.fusion.loops import LoopNest
from thunderlite.ir import sizes

# Enough blocks to give every SM of a large GPU a few.
_MIN_BLOCKS = 256
# The longest row that 16 warps hold in registers, and the longest column.
_MAX_ROW = 16384
_MAX_COLUMN = 256


class Tiling(NamedTuple):
    """A block covers `x` values of the loop nest's `x`, by `inner` values of a second axis.

    That axis is `r` in a reduction, which takes several steps if `looped`. A pointwise kernel has
    one only if it is transposed or has long rows: `x` is then cut into rows of `width`, which that
    axis runs along.
    """

    x: int
    inner: int
    num_warps: int
    looped: bool = False
    width: int | None = None


def _power_of_two(n: int) -> int:
    """The least one that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def _warps(elements: int, per_thread: int) -> int:
    return min(max(elements // (32 * per_thread), 1), 16)


def _pointwise(nest: LoopNest, count: int) -> Tiling:
    if (width := coalescing.transposed_width(nest)) and count >= 4096:
        rows = min(_power_of_two(count // width), max(64, 2048 // _power_of_two(width)))
        columns = min(_power_of_two(width), max(64, 2048 // rows))
        return Tiling(rows, columns, _warps(rows * columns, 16), width=width)
    if width := coalescing.row_width(nest):
        # What belongs to a row is then loaded and computed once in a block.
        if width % 16 == 0:
            return Tiling(1, 2048, 4, width=width)
        if count // width >= 4 * _MIN_BLOCKS:  # Only a loop can align its accesses to a row.
            return Tiling(1, 2048, 4, looped=True, width=width)
    # Each thread moves at least 16 bytes of the narrowest large tensor, if there is enough work.
    narrowest = min(b.meta.dtype.itemsize for b, i in nest.accesses if i.vars or count <= 1)
    block = min(2048 if narrowest == 1 else 1024, max(_power_of_two(count // _MIN_BLOCKS), 128))
    if type(nest.x.size) is int:
        block = min(block, _power_of_two(count))
    return Tiling(block, 1, min(_warps(block, 1), 4))


def choose_tiling(nest: LoopNest) -> Tiling:
    count = max(sizes.hint(nest.x.size), 1)
    if nest.r is None:
        return _pointwise(nest, count)
    is_static = type(nest.r.size) is int
    length = _power_of_two(nest.r.size if is_static else max(sizes.hint(nest.r.size), 128))
    if coalescing.reduces_columns(nest):
        if length >= 128 and count >= 64 * _MIN_BLOCKS and nest.passes == 1:
            # Whole cache lines, and few registers, so that many blocks hide each other's waits.
            return Tiling(64, 32, 8, looped=True)
        looped = not is_static or length > _MAX_COLUMN
        columns = min(_power_of_two(count), 64 if looped else max(32, 2048 // length))
        rows = min(length, 4096 // columns) if looped else length
        return Tiling(columns, rows, _warps(columns * rows, 16), looped)
    looped = not is_static or length > _MAX_ROW
    if looped:
        # Small blocks overlap their waits best. Large ones leave their rows in L2 for a later pass.
        reads_once = not nest.row_stores
        length = min(length, 4096 if reads_once and count >= 4 * _MIN_BLOCKS else 8192)
    rows = max(min(2048 // length, max(_power_of_two(count // _MIN_BLOCKS), 128 // length)), 1)
    rows = min(rows, _power_of_two(count))
    # With few blocks, latency counts and not bandwidth, so spread each over more threads.
    per_thread = 16 if count // rows >= _MIN_BLOCKS else 8
    return Tiling(rows, length, _warps(rows * length, per_thread), looped)
