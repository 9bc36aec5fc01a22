"""Reads a matrix of odd width in bands, so that a reduction of its columns moves in wide accesses.

Its rows start at odd addresses, but every few of them one starts at a multiple of 16 bytes. A band
is that many rows, taken as one long row. Each column then has a result for each row of a band, and
one more for the rows that are left over. Those are combined as the parts of a split reduction are.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from thunderlite.fusion import coalescing, loops
from thunderlite.fusion.index import Index, Var
from thunderlite.fusion.loops import Batch, LoopNest, Node, Store

# With fewer, the results of a band are not small next to the input.
_MIN_BANDS = 32


class Bands(NamedTuple):
    height: int
    number: int
    left_over: int

    def result_count(self, parts: int) -> int:
        """For each column, if the bands are cut into `parts`."""
        return parts * self.height + bool(self.left_over)


def bands_of(nest: LoopNest) -> Bands | None:
    """None unless they make most accesses wide."""
    assert nest.r is not None
    rows, width, unit = nest.r.size, nest.x.size, 16 // nest.itemsize
    if type(rows) is not int or type(width) is not int:
        return None
    height = unit // math.gcd(unit, width)
    if height == 1 or rows < _MIN_BANDS * height:
        return None
    # What belongs to a row would be loaded for each element, since a block may span two rows.
    if any(index.vars == {nest.r} for _, index in nest.accesses):
        return None
    dense = Index.of(nest.r) * width + Index.of(nest.x)
    whole = [index for _, index in nest.accesses if len(index.vars) == 2]
    if 2 * sum(coalescing.is_multiple(i + dense * -1, unit) for i in whole) <= len(whole):
        return None
    # One row alone would not look like columns to the code generator.
    count = rows // height - (rows % height == 1)
    return Bands(height, count, rows - count * height)


def _moved(nest: LoopNest, x: Var, r: Var, column: Index, row: Index, part: Index) -> LoopNest:
    assert nest.r is not None
    variables = {nest.x: column, nest.r: row} | ({nest.part: part} if nest.part else {})
    done: dict[Node, Node] = {}
    # With a rule, the rewrite also enters reductions that have no variables.
    values = (loops.rewrite(s.value, variables, lambda n: n, done) for s in nest.stores)
    stores = (
        Store(s.buffer, s.index.substitute(variables, {}), value)
        for s, value in zip(nest.stores, values)
    )
    return LoopNest(x, r, tuple(stores), nest.origins)


def in_bands(nest: LoopNest, bands: Bands, parts: int) -> LoopNest | Batch:
    """`nest` stores its reductions for `bands.result_count(parts)` parts."""
    width, height = nest.x.size, bands.height
    x, r, p = Var("x", width * height), Var("r", bands.number), Var("p", parts)
    level = Index.of(x) // width
    main = _moved(
        nest, x, r, Index.of(x) % width, Index.of(r) * height + level, Index.of(p) * height + level
    )
    if not bands.left_over:
        return main
    r = Var("r", bands.left_over)
    row, part = Index.of(r) + bands.number * height, Index() + parts * height
    return Batch((main, _moved(nest, nest.x, r, Index.of(nest.x), row, part)))
