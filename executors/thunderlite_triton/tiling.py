"""Block sizes and warp counts, from a model of the card."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from thunderlite.fusion import coalescing, online, proofs
from thunderlite.fusion.card import card_of
from thunderlite.fusion.loops import LoopNest
from thunderlite.ir import Size, sizes

# The longest row that a block holds in registers, and the longest column.
_MAX_ROW = 32768
_MAX_COLUMN = 1280


class Tiling(NamedTuple):
    """A block covers `x` values of the loop nest's `x`, by `inner` values of `r` at a time."""

    x: int
    inner: int
    num_warps: int
    # How many runs of `inner` values a block holds in registers. With none, it loops over them.
    steps: int = 1
    # For a pointwise nest: the length of the rows that it is cut into.
    width: int | None = None
    # Whether odd ends are handled by themselves, so that the rest moves in wide accesses.
    aligns: bool = False
    # How many steps of a loop are under way at once.
    stages: int = 1
    turns: bool = True
    hints: bool = True


def ceil_div(size: Size, block: Size) -> Size:
    if type(size) is int and type(block) is int:
        return -(-size // block)
    return sizes.FloorDiv(size + block - 1, block)


def _power_of_two(n: int) -> int:
    """The least one that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def _warps(elements: int, per_thread: int, most: int = 16) -> int:
    return min(_power_of_two(elements // (32 * per_thread)), most)


def _enough_blocks(nest: LoopNest) -> int:
    return 2 * card_of(nest.device).multiprocessors


def _flat(nest: LoopNest, count: int, is_odd: bool) -> Tiling:
    # Each thread moves at least 16 bytes of the narrowest large tensor, if there is enough work.
    most = 2048 if nest.itemsize == 1 else 1024
    block = min(most, max(_power_of_two(count // _enough_blocks(nest)), 128))
    if type(nest.x.size) is int:
        block = min(block, _power_of_two(count))
    return Tiling(block, 1, _warps(block, 1, 4), aligns=is_odd and block == most)


def _is_odd(size: Size) -> bool:
    return proofs.quotient(size, 16) is None and proofs.quotient(size, 8) is None


def shared_tiling(nests: Sequence[LoopNest]) -> Tiling:
    """For pointwise nests of any lengths, in one launch."""
    narrowest = min(nests, key=lambda nest: nest.itemsize)
    block = 2048 if narrowest.itemsize == 1 else 1024
    count = sum(nest.x.size for nest in nests)
    block = min(block, max(_power_of_two(count // _enough_blocks(narrowest)), 128))
    is_odd = any(_is_odd(nest.x.size) for nest in nests)
    return Tiling(block, 1, 4, aligns=is_odd and block >= 1024)


def _pointwise(nest: LoopNest, count: int) -> Tiling:
    if (width := coalescing.transposed_width(nest)) and count >= 4096:
        rows = min(_power_of_two(count // width), max(64, 2048 // _power_of_two(width)))
        columns = min(_power_of_two(width), max(64, 2048 // rows))
        return Tiling(rows, columns, _warps(rows * columns, 16), width=width)
    if width := coalescing.row_width(nest):
        # What belongs to a row is then loaded and computed once in a block.
        return Tiling(1, 2048, 4, width=width, aligns=True)
    return _flat(nest, count, type(nest.x.size) is int and _is_odd(count))


def _steps(length: int, least: int) -> tuple[int, int]:
    """The fewest runs of one length, a power of two, that cover `length` with little to spare."""
    inner = _power_of_two(length)
    while inner > least and ceil_div(length, inner) * inner > length * 1.2:
        inner //= 2
    return inner, ceil_div(length, inner)


def _columns(nest: LoopNest, count: int, length: int, may_hold: bool) -> Tiling:
    sector, parts = 32 // nest.itemsize, nest.part.size if nest.part else 1
    if not nest.reduces:
        columns = min(_power_of_two(count), 8 * sector)
        return Tiling(columns, 2048 // columns, 4)
    columns = _power_of_two(count * parts // _enough_blocks(nest))
    columns = min(max(columns, sector), _power_of_two(count))
    if may_hold and length <= (_MAX_COLUMN if nest.passes > 1 else 256):
        inner, steps = _steps(length, 16)
        columns = min(columns, max(2048 // inner, 2 * sector))
        return Tiling(columns, inner, _warps(columns * inner * steps, 32), steps)
    columns = min(columns, 4 * sector)
    rows = min(_power_of_two(length // parts), 2048 // columns)
    return Tiling(columns, rows, _warps(columns * rows, 8), 0)


def _rows(nest: LoopNest, count: int, length: int, may_hold: bool) -> Tiling:
    enough, aligns = _enough_blocks(nest), length >= 512
    if not nest.reduces:
        inner = min(_power_of_two(length), 2048)
        return Tiling(2048 // inner, inner, 4, aligns=aligns)
    if not may_hold or length > (_MAX_ROW if nest.passes > 1 else 8192):
        rereads = online.with_online_sums(nest).passes > 1
        inner = min(_power_of_two(max(length, 128)), 16384 if rereads else 4096)
        return Tiling(1, inner, _warps(inner, 16, 32), 0, aligns=aligns)
    inner, steps = _steps(length, 256)
    rows = max(min(2048 // (inner * steps), max(count // enough, 128 // inner)), 1)
    rows = min(_power_of_two(rows + 1) // 2, _power_of_two(count))
    # With few blocks, latency counts and not bandwidth, so spread each over more threads.
    per_thread = 16 if count // rows >= enough else 8
    warps = min(_warps(rows * inner * steps, per_thread, 32), max(rows * inner // 256, 1))
    return Tiling(rows, inner, warps, steps, aligns=aligns)


def _folding(nest: LoopNest, length: int) -> Tiling:
    inner, steps = _steps(length, 256)
    rows = max(1024 // inner, 1)
    return Tiling(rows, inner, _warps(rows * inner, 8), steps, stages=3)


def choose_tiling(nest: LoopNest) -> Tiling:
    count = max(sizes.hint(nest.x.size), 1)
    if nest.r is None:
        return _pointwise(nest, count)
    length = max(sizes.hint(nest.r.size), 1)
    if nest.folds:
        return _folding(nest, length)
    may_hold = type(nest.r.size) is int and nest.part is None
    return (_columns if coalescing.reduces_columns(nest) else _rows)(nest, count, length, may_hold)
