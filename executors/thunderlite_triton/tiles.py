"""Prints a kernel that multiplies on tensor cores. See `fusion/tiles.py`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from thunderlite.fusion import loops
from thunderlite.fusion.index import Var
from thunderlite.fusion.loops import LoopNest, Node
from thunderlite.ir import Size
from thunderlite_triton import expressions
from thunderlite_triton.tiling import Tiling, ceil_div
from thunderlite_triton.values import ValuePrinter


class TilePrinter(ValuePrinter):
    """`x` runs over the rows of the results, `r` over their columns, and `k` over a sum."""

    r: Var

    def __init__(self, nest: LoopNest, tiling: Tiling) -> None:
        super().__init__(nest, tiling, padding=max(tiling.x, tiling.inner))

    def var_axes(self, var: Var) -> set[Var]:
        return {var}

    def reduced_axes(self, n: Node) -> frozenset[Var]:
        return frozenset(self.blocks)

    def body(self, block: str) -> Size:
        rows, columns = self.tiling.x, self.tiling.inner
        down, across = ceil_div(self.x.size, rows), ceil_div(self.r.size, columns)
        self.line(f"XBLOCK: tl.constexpr = {rows}")
        self.line(f"RBLOCK: tl.constexpr = {columns}")
        self.line(f"KBLOCK: tl.constexpr = {self.tiling.depth}")
        # Blocks that read the same part of the matrix run at the same time.
        self.line(f"xstart = {self.widened(block)} % {down} * XBLOCK")
        self.open_x(self.x_limit())
        self.line(f"r = {self.widened(block)} // {down} * RBLOCK + {self.lanes(self.r)}")
        if self.r.size % columns:
            self.line(f"rmask = r < {self.r.size}")
            self.masks[self.r] = "rmask"
        dots = self.nest.dots
        self.load_early(n for n in self.nest.nodes if n.vars <= self.blocks.keys())
        for length in dict.fromkeys(n.data[1] for n in dots):
            self.multiply([n for n in dots if n.data[1] == length], Var("k", length))
        self.finish(self.nest.stores)
        return down * across

    @contextlib.contextmanager
    def operand(self, side: int, k: Var) -> Iterator[None]:
        """`k` is the inner axis of the rows, and the outer one of the matrix."""
        names, blocks = self.names, self.blocks
        lanes = self.widened("tl.arange(0, KBLOCK)") + ("[:, None]" if side else "[None, :]")
        self.names = {**names, k: self.assign("k", f"start + {lanes}")}
        self.blocks = {k: "KBLOCK", self.r: "RBLOCK"} if side else {self.x: "XBLOCK", k: "KBLOCK"}
        yield
        self.names, self.blocks = names, blocks

    def multiply(self, dots: Sequence[Node], k: Var) -> None:
        zeros = expressions.constant(0.0, torch.float32, self.shape(self.blocks))
        totals = [self.assign("acc", zeros) for _ in dots]
        bounds = expressions.loop(f"0, {k.size}, KBLOCK", self.tiling.stages)
        with self.within(f"for start in {bounds}"):
            sides: list[list[str]] = []
            for side in (0, 1):
                with self.operand(side, k):
                    sides.append([self.whole_block(n.args[side]) for n in dots])
            for total, left, right in zip(totals, *sides):
                self.line(f"{total} = tl.dot({left}, {right}, {total})")
        self.names.update(zip(dots, totals))

    def whole_block(self, n: Node) -> str:
        self.compute(loops.loads_in([n]))
        self.compute([n])
        if self.axes[n] == self.blocks.keys():
            return self.value(n)
        return self.assign("t", f"tl.broadcast_to({self.value(n)}, {self.shape(self.blocks)})")
