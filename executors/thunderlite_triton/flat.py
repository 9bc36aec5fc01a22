"""Prints a pointwise kernel whose blocks are runs of `x`."""

from __future__ import annotations

from thunderlite.fusion.loops import LoopNest
from thunderlite.ir import Size
from thunderlite_triton.tiling import Tiling, ceil_div
from thunderlite_triton.values import ValuePrinter


class FlatPrinter(ValuePrinter):
    def __init__(self, nest: LoopNest, tiling: Tiling, length: str | None = None) -> None:
        """`length` names a variable that holds the size of `x`, for a body that serves many."""
        super().__init__(nest, tiling, padding=tiling.x)
        self.length = length

    def block(self, limit: str | None) -> None:
        self.open_x(limit)
        self.load_early(self.nest.nodes)
        self.finish(self.nest.stores)

    def body(self, block: str) -> Size:
        self.line(f"XBLOCK: tl.constexpr = {self.tiling.x}")
        self.line(f"xstart = {self.widened(block)} * XBLOCK")
        limit = self.length or self.x_limit()
        if limit and self.tiling.aligns:
            # A mask that may end anywhere makes accesses narrow, so only the last block has it.
            with self.within(f"if xstart + XBLOCK <= {limit}"):
                self.block(None)
            with self.within("else"):
                self.line(f"last = xstart + {self.lanes(self.x)}")
                self.line(f"xmask = last < {limit}")
                self.names[self.x], self.masks[self.x] = "last", "xmask"
                self.finish(self.nest.stores)
        else:
            self.block(limit)
        return ceil_div(self.x.size, self.tiling.x)
