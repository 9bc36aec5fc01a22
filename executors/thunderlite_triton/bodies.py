"""Picks the printer for a loop nest."""

from __future__ import annotations

from thunderlite.fusion import coalescing, online, products
from thunderlite.fusion.loops import LoopNest
from thunderlite_triton.flat import FlatPrinter
from thunderlite_triton.products import ProductPrinter
from thunderlite_triton.rows import FoldPrinter, HeldPrinter, LoopPrinter
from thunderlite_triton.tiles import TilePrinter
from thunderlite_triton.tiling import Tiling, choose_tiling
from thunderlite_triton.values import ValuePrinter


def printer_for(nest: LoopNest, tiling: Tiling | None = None) -> ValuePrinter:
    tiling = tiling or choose_tiling(nest)
    if tiling.width is not None:
        nest = coalescing.in_rows(nest, tiling.width)
    if nest.dots:
        return TilePrinter(nest, tiling)
    if nest.r is None:
        return FlatPrinter(nest, tiling)
    if products.is_plain(nest):
        return ProductPrinter(nest, tiling)
    if nest.folds:
        return FoldPrinter(nest, tiling)
    if tiling.steps:
        return HeldPrinter(nest, tiling)
    return LoopPrinter(online.with_online_sums(nest), tiling)
