"""Block sizes and warp counts, from a model of the card."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from thunderlite.fusion import coalescing, loops, online, products, proofs, splitting, tiles
from thunderlite.fusion.card import card_of
from thunderlite.fusion.loops import LoopNest, Node
from thunderlite.ir import Size, sizes

# How many values a thread holds, so that two or more blocks fit a multiprocessor and hide each
# other's waits. Fewer threads to a row also mean fewer steps to reduce it.
_PER_THREAD = 32
_MAX_PER_THREAD = 40
# A block of one warp with fewer elements than this is done sooner than the next can be started.
_MIN_BLOCK = 1024
# From this many instructions on, an element of 16 bits takes longer to compute than to move.
_COSTLY = 20


class Tiling(NamedTuple):
    """A block covers `x` values of the loop nest's `x`, by `inner` values of `r` at a time."""

    x: int
    inner: int
    num_warps: int
    # How many runs of `inner` values a block holds in registers. With none, it loops over them.
    steps: int = 1
    # For a pointwise nest: the length of the rows that it is cut into.
    width: Size | None = None
    # Whether odd ends are handled by themselves, so that the rest moves in wide accesses.
    aligns: bool = False
    # How many steps of a loop are under way at once.
    stages: int = 1
    # How many terms of a sum go to the tensor cores in a step.
    depth: int = 0


def ceil_div(size: Size, block: Size) -> Size:
    if type(size) is int and type(block) is int:
        return -(-size // block)
    return sizes.plain(sizes.FloorDiv(sizes.plain(size + block - 1), block))


def _power_of_two(n: int) -> int:
    """The least one that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def _warps(elements: int, per_thread: int, most: int = 16) -> int:
    return min(_power_of_two(elements // (32 * per_thread)), most)


def _enough_blocks(nest: LoopNest) -> int:
    return 2 * card_of(nest.device).multiprocessors


def _stages(nest: LoopNest, tile: int) -> int:
    """Loads that run two steps ahead wait in shared memory. Asserts and barriers can't."""
    loads = [n for n in nest.nodes if n.op == "load"]
    nbytes = 2 * tile * sum(n.dtype.itemsize for n in loads if nest.r in n.vars)
    in_place = not {n.data for n in loads}.isdisjoint(store.buffer for store in nest.stores)
    in_loop = (n for n in nest.nodes if nest.folds or nest.r in n.vars or n.op == "scatter")
    is_plain = not in_place and all(n.op not in ("check", "within", "scatter") for n in in_loop)
    return 3 if is_plain and 2 * nbytes <= card_of(nest.device).shared_bytes else 1


def _flat(nest: LoopNest, count: int, is_odd: bool) -> Tiling:
    # Each thread moves at least 16 bytes of the narrowest large tensor, if there is enough work.
    cost = sum(loops.own_cost(n) for n in nest.nodes)
    is_costly = nest.itemsize == 2 and _COSTLY <= cost < 4 * _COSTLY
    most = 2048 if nest.itemsize == 1 else 1024
    block = min(most, max(_power_of_two(count // _enough_blocks(nest)), 128))
    if type(nest.x.size) is int:
        block = min(block, _power_of_two(count))
    warps = 2 if is_costly and count > splitting.SMALL else _warps(block, 1, 4)
    return Tiling(block, 1, warps, aligns=is_odd and block == most)


def _is_odd(size: Size) -> bool:
    return proofs.quotient(size, 8) is None


def shared_tiling(nests: Sequence[LoopNest]) -> Tiling:
    """For pointwise nests of any lengths, in one launch."""
    narrowest = min(nests, key=lambda nest: nest.itemsize)
    block = 2048 if narrowest.itemsize == 1 else 1024
    count = sum(sizes.hint(nest.x.size) for nest in nests)
    block = min(block, max(_power_of_two(count // _enough_blocks(narrowest)), 128))
    is_odd = any(_is_odd(nest.x.size) for nest in nests)
    return Tiling(block, 1, 4, aligns=is_odd and block >= 1024)


def _pointwise(nest: LoopNest, count: int) -> Tiling:
    is_small = count < 4096 or (sizes.is_symbolic(nest.x.size) and nest.is_tiny)
    if not is_small and (width := coalescing.transposed_width(nest)):
        tile = 4096 if count >= 4096 * _enough_blocks(nest) else 1024
        side, length = math.isqrt(tile), sizes.hint(width)
        rows = min(_power_of_two(count // length), max(side, tile // _power_of_two(length)))
        columns = min(_power_of_two(length), max(side, tile // rows))
        return Tiling(rows, columns, _warps(rows * columns, 8), width=width)
    if width := coalescing.row_width(nest):
        # What belongs to a row is then loaded and computed once in a block.
        return _rows_without_reduction(coalescing.in_rows(nest, width))._replace(width=width)
    return _flat(nest, count, _is_odd(nest.x.size))


def _rows_without_reduction(nest: LoopNest) -> Tiling:
    assert nest.r is not None
    count, length = max(sizes.hint(nest.x.size), 1), max(nest.capacity(nest.r.size), 1)
    if length >= 2048:
        return Tiling(1, 1024, 2, aligns=True)
    return _held_rows(nest, count, length, 16)


def _has_weights(nest: LoopNest) -> bool:
    """What is loaded for all rows alike can't be aligned with each of them."""
    return nest.x.size != 1 and any(index.vars == {nest.r} for _, index in nest.accesses)


def _held_rows(nest: LoopNest, count: int, length: int, per_thread: int) -> Tiling:
    """A row has as many threads as keep each near `per_thread` values. Short rows share a warp."""
    if count * length < _enough_blocks(nest) * 32 * per_thread * 4 or count < _enough_blocks(nest):
        # With few blocks, latency counts and not bandwidth.
        per_thread = 8
    threads = min(_power_of_two(ceil_div(length * 4, per_thread * 5)), 1024)
    threads = max(threads, min(_power_of_two(length) // 8, 4), 1)
    if length <= 32 and count <= _enough_blocks(nest):
        threads = _power_of_two(length)
    inner = min(threads * 8, _power_of_two(length))
    steps = ceil_div(length, inner)
    rows = max(32 // threads, 1)
    if per_thread > 8:
        rows = max(rows, _power_of_two(_MIN_BLOCK // (inner * steps) + 1) // 2)
    rows = min(rows, _power_of_two(count))
    aligns = length >= 128 and not _has_weights(nest) and per_thread > 8
    return Tiling(rows, inner, max(threads // 32, 1), steps, aligns=aligns or length > 8192)


def _rows(nest: LoopNest, count: int, length: int, may_hold: bool) -> Tiling:
    assert nest.r is not None
    if not nest.reduces:
        return _rows_without_reduction(nest)
    streams = max(sum(n.op == "load" and len(n.vars) == 2 for n in nest.nodes), 1)
    is_few = count * (nest.part.size if nest.part else 1) < _enough_blocks(nest)
    # A block of 32 warps has the multiprocessor to itself, so nothing hides its waits.
    threads = 1024 if is_few or streams > 1 else 512
    per_thread = _PER_THREAD // min(streams, 2)
    if may_hold and length <= threads * per_thread * 5 // 4:
        # Reductions that wait for one another are quicker among fewer warps.
        is_deep = max(nest.depths.values()) > 1 and streams == 1 and nest.itemsize == 2
        doubles = is_deep and length > 2048 and not (_is_odd(nest.r.size) and _has_weights(nest))
        return _held_rows(nest, count, length, per_thread * (1 + doubles))
    span = ceil_div(length, nest.part.size) if nest.part else length
    if _has_weights(nest) and coalescing.unaligned_rows(nest):
        return Tiling(1, 2048, 8, 0, aligns=True)
    rereads = online.with_online_sums(nest).passes > 1
    if rereads and length >= 65536 and streams == 1 and not _has_weights(nest):
        # With one block to a multiprocessor, the second pass finds much of its row in the cache.
        return Tiling(1, 16384, 32, 0, aligns=True)
    inner = min(_power_of_two(max(span, 128)), 8192 if is_few else 4096 if rereads else 2048)
    stages = _stages(nest, inner) if span > 2 * inner else 1
    return Tiling(1, inner, _warps(inner, 16 if span > inner else 8), 0, aligns=True, stages=stages)


def _held_columns(nest: LoopNest, count: int, length: int, columns: int) -> Tiling:
    """Warps that share a column meet slowly, so each gets many of its rows."""
    sector = 32 // nest.itemsize
    columns = min(columns, max(_power_of_two(16384 // length + 1) // 2, sector), 4 * sector)
    per_thread = 16 if count * length <= splitting.SMALL // 8 else 32 if length <= 256 else 64
    warps = min(_warps(columns * length, per_thread, 8), _power_of_two(length // 32))
    inner = min(max(256 * warps // columns, 1), _power_of_two(length))
    inner = _power_of_two(length) if length <= 32 else inner
    return Tiling(columns, inner, warps, ceil_div(length, inner))


def _columns(nest: LoopNest, count: int, length: int, may_hold: bool) -> Tiling:
    sector, parts = 32 // nest.itemsize, nest.part.size if nest.part else 1
    if not nest.reduces:
        columns = min(_power_of_two(count), 8 * sector)
        return Tiling(columns, 2048 // columns, 4)
    # Wide blocks use the memory best, but there must be enough of them.
    columns = _power_of_two(count * parts // _enough_blocks(nest))
    columns = min(max(columns, sector), _power_of_two(count))
    is_small = count * length <= splitting.SMALL
    if may_hold and length <= (splitting.MAX_COLUMN if nest.passes > 1 or is_small else 64):
        return _held_columns(nest, count, length, columns)
    span = ceil_div(length, parts)
    if _is_odd(nest.x.size) and not is_small:
        return Tiling(min(columns, 32), 64, 8, 0)
    columns = min(columns, (8 if nest.row_stores else 4) * sector)
    rows = min(_power_of_two(span), (4096 if is_small else 2048) // columns)
    stages = _stages(nest, columns * rows) if span > 2 * rows else 1
    return Tiling(columns, rows, _warps(columns * rows, 16), 0, stages=stages)


def _folding(nest: LoopNest, length: int) -> Tiling:
    """Few warps with many registers each, since a row waits for all its warps."""
    warps = _power_of_two(ceil_div(length, 32 * _MAX_PER_THREAD))
    inner = min(256 * warps, _power_of_two(length))
    steps = ceil_div(length, inner)
    rows = max(512 // (inner * steps), 1)
    # Short rows lose more on the way through shared memory than they gain by loading ahead.
    stages = _stages(nest, inner * steps) if rows == 1 else 1
    return Tiling(rows, inner, warps, steps, stages=stages)


def _matrices(nest: LoopNest) -> list[Node]:
    return [n for n in nest.nodes if n.op == "load" and len(n.vars) == 2]


def matrix_itemsize(nest: LoopNest) -> int:
    return min((n.dtype.itemsize for n in _matrices(nest)), default=4)


def _matmul(nest: LoopNest, count: int, length: int) -> Tiling:
    matrices, itemsize = max(len(_matrices(nest)), 1), matrix_itemsize(nest)
    sums = sum(n.op == "product" for n in nest.nodes)
    if coalescing.reduces_columns(nest):
        columns = _power_of_two(count // _enough_blocks(nest))
        columns = min(max(columns, 32 // itemsize), 128 // itemsize)
        inner = min(_power_of_two(length), max(8192 // columns // _power_of_two(sums), 32))
        return Tiling(columns, inner, 8, 0)
    run = min(16 // itemsize, 8)
    inner = min(_power_of_two(length), 128 * run)
    warps = max(inner // (32 * run), 1)
    wanted = 8 if nest.passes > 1 or itemsize == 1 else 4
    rows = max(min(wanted // _power_of_two(matrices), 8 // _power_of_two(sums)), 1)
    enough = _enough_blocks(nest) * (4 if wanted == 4 and sums == matrices else 1)
    rows = min(rows, _power_of_two(count // enough + 1))
    steps = ceil_div(length, inner)
    return Tiling(rows, inner, warps, steps if steps * rows * matrices <= 16 else 0)


def _tiles(nest: LoopNest) -> Tiling:
    """The least tiles that all run at once. Each takes as long as its operands need to arrive."""
    card, dots = card_of(nest.device), nest.dots
    width = dots[0].data[0]
    count = nest.x.size // width
    # The quick instructions take 64 rows, and the others are no good for more than 16.
    rows, columns = 16 if count <= 32 else 64, 16
    while columns < 64 and ceil_div(count, rows) * ceil_div(width, columns) > card.multiprocessors:
        columns *= 2
    left, right = (sum(n.dtype.itemsize for n in tiles.streams(dots, side)) for side in (0, 1))
    per_term = rows * max(left, 2) + columns * max(right, 2 * len(dots))
    # The other half is for a block of the next kernel, or of a sibling.
    room = card.shared_bytes // 2
    depth = math.gcd(256, *(n.data[1] for n in dots))
    while depth > 16 and 3 * depth * per_term > room:
        depth //= 2
    stages = min(room // (depth * per_term), 6)
    return Tiling(rows, columns, 4, width=width, stages=stages, depth=depth)


def choose_tiling(nest: LoopNest) -> Tiling:
    if nest.dots:
        return _tiles(nest)
    count = max(sizes.hint(nest.x.size), 1)
    if nest.r is None:
        return _pointwise(nest, count)
    length = max(nest.capacity(nest.r.size), 1)
    if products.is_plain(nest):
        return _matmul(nest, count, length)
    if nest.folds:
        return _folding(nest, length)
    if not nest.reduces and len(nest.row_stores) < len(nest.stores):
        # What is stored once for a row needs one block that has the whole row.
        inner = min(_power_of_two(length), 1024)
        return Tiling(min(1024 // inner, _power_of_two(count)), inner, 4, 0)
    may_hold = nest.part is None and not online.has_online_sums(nest)
    return (_columns if coalescing.reduces_columns(nest) else _rows)(nest, count, length, may_hold)
