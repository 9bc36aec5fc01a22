"""Splits a kernel that reduces too few rows to keep the GPU busy.

Each pass over the rows becomes two kernels. In the first, each block reduces a part of a row. The
second combines the parts in a fixed order, so results repeat bit for bit.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from thunderlite.fusion import carrying, coalescing, loops, online
from thunderlite.fusion.bands import Bands, bands_of, in_bands
from thunderlite.fusion.card import Card, card_of
from thunderlite.fusion.index import Index, Var
from thunderlite.fusion.loops import Batch, Buffer, LoopNest, Node, Store
from thunderlite.ir import Size, TensorMeta, sizes

# A launch takes about as long as one block needs for this many elements.
_LAUNCH_ELEMENTS = 32768
# Up to this many elements, narrow blocks lose less than one more launch costs.
SMALL = 1 << 22
# A part is at least this many rows of a column, so the scratch is small next to the input.
_MIN_COLUMN_PART = 64
_MIN_ROW_PART = 4096
# The longest columns that a block holds in registers.
MAX_COLUMN = 1280
# One multiprocessor has few gathers under way at a time, so each counts as this many elements.
_GATHER_COST = 32
# The narrowest block of a matmul by columns, and the most elements that a block reads in the time
# of a launch.
_MATMUL_COLUMNS, _MATMUL_BLOCK = 16, 1 << 16


def _gathers(nest: LoopNest) -> bool:
    """Whether each element of a row comes from a place of its own."""
    found = (check for _, index in nest.accesses for check in index.nodes)
    return any(nest.r in check.vars for check in found)


def _cut(length: int, blocks: int, shortest: int, card: Card) -> int:
    """Parts whose length is a power of two, for about eight blocks a multiprocessor."""
    span = max(length * blocks // (8 * card.multiprocessors), shortest)
    span = 1 << (span - 1).bit_length()
    return max(-(-length // span), 2 * (length >= 2 * shortest), 1)


def _is_quick_whole(nest: LoopNest, count: int, length: int, card: Card) -> bool:
    """For a matmul, whose blocks each read at least a row, or a sector of every row."""
    width = _MATMUL_COLUMNS if coalescing.reduces_columns(nest) else 1
    return count >= width * card.multiprocessors or width * length <= _MATMUL_BLOCK


def part_count(nest: LoopNest) -> int:
    """Into how many parts to cut each row."""
    if nest.r is None or nest.part is not None:
        return 1
    card = card_of(nest.device)
    count, length = max(sizes.hint(nest.x.size), 1), sizes.hint(nest.r.size)
    if nest.multiplies and _is_quick_whole(nest, count, length, card):
        return 1
    # A second pass makes one more kernel, and no longer finds its row in the cache.
    rereads = nest.passes > 1 and bool(nest.row_stores)
    if coalescing.reduces_columns(nest):
        sector, line = (min(count, size // nest.itemsize) for size in (32, 128))
        blocks, is_short = -(-count // line), length * sector <= _LAUNCH_ELEMENTS
        if is_short and (rereads or length * count <= SMALL):
            return 1
        is_busy = blocks >= card.multiprocessors * (16 if rereads else 4)
        return 1 if is_busy else _cut(length, blocks, _MIN_COLUMN_PART, card)
    weight = _GATHER_COST if _gathers(nest) else 1
    # A block of 32 warps holds a little more.
    if length * weight <= _LAUNCH_ELEMENTS * (1.25 if rereads else 1):
        return 1
    if count >= card.multiprocessors * (0.75 if rereads else 4):
        return 1
    return _cut(length, count, _MIN_ROW_PART // weight, card)


class _Splitter:
    def __init__(self, nest: LoopNest, parts: int) -> None:
        self.nest, self.x, self.part = nest, nest.x, Var("p", parts)
        # The second kernel of a pass runs through the parts.
        self.r = Var("r", parts)
        self.columns = coalescing.reduces_columns(nest)
        # For each reduction of an earlier pass, the load of its result.
        self.finished: dict[Node, Node] = {}
        self.partials: dict[Node, Buffer] = {}
        self.kernels: list[LoopNest] = []

    def scratch(self, size: Size, dtype: torch.dtype) -> Buffer:
        return Buffer("parts", TensorMeta.contiguous((size,), dtype, self.nest.device))

    def place(self, part: Var) -> Index:
        if self.columns:
            return Index.of(part) * self.x.size + Index.of(self.x)
        return Index.of(self.x) * part.size + Index.of(part)

    def partial(self, reduction: Node) -> Node:
        """The result of a reduction over part `r` of a row."""
        if reduction not in self.partials:
            self.partials[reduction] = self.scratch(self.x.size * self.r.size, reduction.dtype)
        return loops.load(self.partials[reduction], self.place(self.r))

    def add(self, r: Var | None, stores: Iterable[Store], known: dict[Node, Node]) -> None:
        made = tuple(Store(s.buffer, s.index, loops.replace(s.value, known)) for s in stores)
        if made:
            self.kernels.append(LoopNest(self.x, r, made, self.nest.origins))

    def carried(self, trailing: list[Store]) -> list[Store]:
        """What the first pass stores for the last. It may take that store from `trailing`."""
        nest = self.nest
        is_large = nest.r is not None and sizes.hint(nest.volume) > SMALL
        if not (is_large and trailing) or not (value := carrying.worth_carrying(nest, trailing)):
            return []
        if own := carrying.own_store(nest, value):
            trailing.remove(own)
            return [own]
        assert nest.r is not None
        return [Store(self.scratch(nest.volume, value.dtype), self.place(nest.r), value)]

    def run(self) -> list[LoopNest]:
        nest = self.nest
        reductions = [n for n in nest.nodes if n.op == "reduce"]
        last = max((nest.depths[n] for n in reductions), default=0)
        of_rows = nest.row_stores
        results = [store for store in nest.stores if store not in of_rows]
        with_last, trailing = (of_rows, []) if nest.passes == last else ([], of_rows)
        # What the trailing kernel reads can be overwritten only after it. Results wait together,
        # since one may read what another overwrites.
        read = {n.data for n in loops.loads_in(store.value for store in trailing)}
        held_back = results if any(store.buffer in read for store in results) else []
        carried = self.carried(trailing)
        for depth in range(1, last + 1):
            self.partials = {}
            mine = [n for n in reductions if nest.depths[n] == depth]
            whole = {n: online.combined(n, self.partial) for n in mine}
            first = [Store(b, self.place(self.part), n) for n, b in self.partials.items()]
            first += carried if depth == 1 else ()
            self.add(nest.r, [*first, *(with_last if depth == last else ())], self.finished)
            self.finished |= {s.value: loops.load(s.buffer, s.index) for s in carried}
            kept = {n: self.scratch(self.x.size, n.dtype) for n in mine}
            second = [Store(buffer, Index.of(self.x), n) for n, buffer in kept.items()]
            if depth == last and not held_back:
                second += results
            self.add(self.r, second, self.finished | whole)
            self.finished |= {n: loops.load(b, Index.of(self.x)) for n, b in kept.items()}
        self.add(nest.r, trailing, self.finished)
        self.add(None, held_back, self.finished)
        return _without_unread(self.kernels, {store.buffer for store in nest.stores})


def _without_unread(kernels: list[LoopNest], needed: set[Buffer]) -> list[LoopNest]:
    kept = []
    for kernel in reversed(kernels):
        if stores := tuple(store for store in kernel.stores if store.buffer in needed):
            kept.append(LoopNest(kernel.x, kernel.r, stores, kernel.origins))
            needed.update(kept[-1].buffers)
    return kept[::-1]


def _bands(nest: LoopNest) -> Bands | None:
    """They cost one more launch, and a second read of columns that would stay in registers."""
    if nest.r is None or nest.part is not None or not coalescing.reduces_columns(nest):
        return None
    length = sizes.hint(nest.r.size)
    is_held = length <= MAX_COLUMN and nest.passes > 1
    return None if is_held or length * sizes.hint(nest.x.size) <= SMALL else bands_of(nest)


def _split_bands(nest: LoopNest, bands: Bands) -> list[LoopNest | Batch]:
    blocks = -(-nest.x.size * bands.height * nest.itemsize // 128)
    parts = _cut(bands.number, blocks, _MIN_COLUMN_PART, card_of(nest.device))
    kernels = _Splitter(online.with_online_sums(nest), bands.result_count(parts)).run()
    return [in_bands(k, bands, parts) if k.r is nest.r else k for k in kernels]


def split(nest: LoopNest) -> Sequence[LoopNest | Batch]:
    """Kernels that do the work of `nest`: itself, if it has enough rows."""
    if nest.reduces and not nest.multiplies and (bands := _bands(nest)):
        return _split_bands(nest, bands)
    if not nest.reduces or (parts := part_count(nest)) == 1:
        return [nest]
    return _Splitter(online.with_online_sums(nest), parts).run()
