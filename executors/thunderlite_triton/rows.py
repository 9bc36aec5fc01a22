"""Prints a kernel whose blocks have rows: held in registers, or run through in loops."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence

from thunderlite.fusion import coalescing, loops
from thunderlite.fusion.loops import LoopNest, Node, Store
from thunderlite.ir import Size
from thunderlite.ops import prims
from thunderlite_triton import expressions
from thunderlite_triton.accumulators import accumulators, contribution
from thunderlite_triton.segments import Segment, SegmentPrinter
from thunderlite_triton.tiling import Tiling, ceil_div

# In a larger block there are no registers to spare for weights that are needed only later.
_MAX_EARLY_BLOCK = 8192


class RowPrinter(SegmentPrinter):
    """A block takes `XBLOCK` rows, or the same part of each of them."""

    def __init__(self, nest: LoopNest, tiling: Tiling) -> None:
        parts = nest.part.size if nest.part else 1
        reach = max(tiling.x, tiling.inner * max(tiling.steps, 1))
        super().__init__(nest, tiling, padding=(parts + 1) * reach + 32)
        nest = self.nest
        self.span = self.part_span()
        self.parts = ceil_div(self.covered, self.span) if self.span and not nest.part else parts
        self.results = [s for s in nest.stores if s not in nest.row_stores]
        assert nest.part or not (self.span and self.results), "Each part would store them."
        self.row_stores = [s for s in nest.row_stores if s not in nest.folds]
        reductions = [n for n in nest.nodes if n.op == "reduce"]
        last = max((nest.depths[n] for n in reductions), default=0)
        # A reduction runs in the pass after those that it needs.
        self.work = [[n for n in reductions if nest.depths[n] == i + 1] for i in range(last)]

    def part_span(self) -> Size | None:
        """How much of a row a block takes, if not all."""
        raise NotImplementedError

    def statements(self) -> None:
        raise NotImplementedError

    def body(self, block: str) -> Size:
        self.line(f"XBLOCK: tl.constexpr = {self.tiling.x}")
        self.line(f"RBLOCK: tl.constexpr = {self.tiling.inner}")
        return self.grid(self.widened(block))

    def grid(self, block: str) -> Size:
        count = ceil_div(self.x.size, self.tiling.x)
        # Only the first dimension of a grid may be large. Neighbouring blocks are so in memory.
        if self.span and coalescing.reduces_columns(self.nest):
            self.line(f"p = {block} // {self.divisor(count)}")
            block = f"{block} % {self.divisor(count)}"
        elif self.span:
            self.line(f"p = {block} % {self.divisor(self.parts)}")
            block = f"{block} // {self.divisor(self.parts)}"
        self.line(f"xstart = {block} * XBLOCK")
        self.open_x(self.x_limit())
        self.open_rows()
        self.statements()
        return count * self.parts

    def edges(self) -> list[Segment]:
        return [self.open_edge("p == 0" if self.span else None)] if self.rows else []

    def hoist(self, roots: Iterable[Node]) -> list[Node]:
        """Compute what does not depend on `r`, and return the rest."""
        needed = loops.walk(roots, self.names.__contains__)
        self.compute(n for n in needed if self.r not in n.vars)
        return [n for n in needed if self.r in n.vars]


class HeldPrinter(RowPrinter):
    """Each element is loaded once, and stays in a register."""

    def part_span(self) -> Size | None:
        span = self.tiling.inner * self.tiling.steps
        if type(self.covered) is not int and (self.nest.reduces or self.nest.folds):
            self.limits.add((self.covered, span))
            return None
        return None if type(self.covered) is int and span >= self.covered else span

    def open_segments(self) -> list[Segment]:
        segments, inner = [], self.tiling.inner
        for step in range(self.tiling.steps):
            start = [f"p * {self.span}"] * bool(self.span) + [str(step * inner)] * bool(step)
            end = (self.parts - 1) * (self.span or 0) + (step + 1) * inner
            is_whole = type(self.covered) is int and end <= self.covered
            limit = None if is_whole else self.number(self.covered)
            segments.append(self.open_segment(" + ".join(start), limit))
        return segments + self.edges()

    def statements(self) -> None:
        segments = self.open_segments()
        self.reduce_rows(segments)
        self.store_rows(segments)

    def reduce_rows(self, segments: Sequence[Segment]) -> None:
        nodes = [n for n in self.nest.nodes if not self.nest.depths[n]]
        self.load_early(n for n in nodes if self.r not in n.vars)
        if self.work and self.tiling.x * self.tiling.inner * self.tiling.steps > _MAX_EARLY_BLOCK:
            nodes = [n for n in nodes if len(n.vars) == 2]
        for segment in segments:
            with self.inside(segment):
                self.load_early(n for n in nodes if self.r in n.vars)
        for reductions in self.work:
            self.hoist(n.args[0] for n in reductions)
            self.reduce(reductions, segments)

    def store_rows(self, segments: Sequence[Segment]) -> None:
        values = [store.value for store in self.row_stores]
        self.hoist([*values, *(store.value for store in self.results)])
        for segment in segments if self.in_place else ():
            with self.inside(segment):
                self.compute(values)
        self.wait_for_loads()
        for segment in segments:
            with self.inside(segment):
                self.store(self.row_stores)
        self.store(self.results)

    def lane_totals(self, n: Node, segments: Sequence[Segment]) -> str:
        """Segments of one length are combined lane by lane, so the lanes meet only once."""
        total = None
        for segment in segments:
            with self.inside(segment):
                self.compute(n.args)
                block = contribution(self, n.data, n.args[0], segment.mask)
            total = self.combined(n, total, block)
        assert total is not None
        return total

    def combined(self, n: Node, total: str | None, more: str) -> str:
        return (
            self.assign("t", expressions.combine(n.data, n.dtype, total, more)) if total else more
        )

    def reduce(self, reductions: Sequence[Node], segments: Sequence[Segment]) -> None:
        sums = [n for n in reductions if n.data == "sum"]
        groups = [sums[i : i + 3] for i in range(0, len(sums), 3)]
        groups += ([n] for n in reductions if n.data != "sum")
        totals: dict[Node, str] = {}
        for _, alike in itertools.groupby(segments, lambda segment: segment.length):
            run = list(alike)
            for group in groups:
                blocks = [self.lane_totals(n, run) for n in group]
                names = [self.fresh("t") for _ in group]
                alone = expressions.reduce(group[0].data, blocks[0])
                self.line(
                    f"{', '.join(names)} = {expressions.sums(blocks) if blocks[1:] else alone}"
                )
                totals |= {n: self.combined(n, totals.get(n), t) for n, t in zip(group, names)}
        self.names |= totals


class FoldPrinter(HeldPrinter):
    """A block takes one group of rows after the other, and keeps a total for each column."""

    def grid(self, block: str) -> Size:
        self.line(f"p = {block}")
        segments, folds = self.open_segments(), [store.value for store in self.nest.folds]
        weights = [n for n in self.nest.nodes if n.op == "load" and n.vars == {self.r}]
        totals = {}
        for segment in segments:
            with self.inside(segment):
                self.load_early(n for n in weights if not self.nest.depths[n])
            for n in folds:
                neutral = prims.identity(n.data, n.dtype)
                text = expressions.constant(neutral, n.dtype, self.shape(self.blocks))
                totals[segment.r, n] = self.assign("acc", text)
        bounds = f"p * XBLOCK, {self.number(self.x.size)}, {self.parts * self.tiling.x}"
        in_loop = [Segment(s.r, s.mask, values=dict(s.values)) for s in segments]
        # Triton loads only whole blocks ahead of time, so a row would wait for its statistics.
        statistics = [n for n in self.nest.nodes if n.op == "load" and n.vars == {self.x}]
        ahead = {n: self.fresh("ahead") for n in statistics if self.is_plain(n)}
        self.load_ahead(ahead, "p * XBLOCK")
        with self.within(f"for xstart in {expressions.loop(bounds, self.tiling.stages)}"):
            self.open_x(self.x_limit())
            self.names |= {n: self.assign("t", name) for n, name in ahead.items()}
            self.load_ahead(ahead, f"xstart + {self.parts * self.tiling.x}")
            self.reduce_rows(in_loop)
            self.fold(in_loop, totals)
            self.store_rows(in_loop)
        for segment in segments:
            with self.inside(segment):
                for n in folds:
                    total = expressions.reduce(n.data, totals[segment.r, n], axis=0)
                    self.names[n] = self.assign("t", total)
                self.store(self.nest.folds)
        return self.parts

    def is_plain(self, load: Node) -> bool:
        """Whether its address follows from `x` alone. Uniform digits are taken of `xstart`."""
        assert load.index is not None
        return not load.operands and not any(map(self.is_uniform, load.index.atoms))

    def load_ahead(self, loads: Mapping[Node, str], start: str) -> None:
        names, masks = self.names, self.masks
        if loads:
            self.line(f"xnext = {start} + {self.lanes(self.x)}")
        self.names, self.masks = {self.x: "xnext"}, {self.x: f"xnext < {self.number(self.x.size)}"}
        for n, name in loads.items():
            self.line(f"{name} = {self.expression(n)}")
        self.names, self.masks = names, masks

    def fold(self, segments: Sequence[Segment], totals: Mapping[tuple[str, Node], str]) -> None:
        folds = [store.value for store in self.nest.folds]
        self.hoist(n.args[0] for n in folds)
        for segment in segments:
            with self.inside(segment):
                for n in folds:
                    self.compute(n.args)
                    total = totals[segment.r, n]
                    block = contribution(self, n.data, n.args[0], self.masks.get(self.x))
                    self.line(f"{total} = {expressions.combine(n.data, n.dtype, total, block)}")


class LoopPrinter(RowPrinter):
    """Each pass runs through the row in a loop. Stores wait for the last one."""

    def part_span(self) -> Size | None:
        part, inner = self.nest.part, self.tiling.inner
        return part and ceil_div(self.covered, part.size * inner) * inner

    def streamed(self, roots: Iterable[Node]) -> set[Node]:
        """The loads of a pass that no other block shares."""
        nodes = loops.walk(roots, lambda n: len(n.vars) < 2)
        return {n for n in nodes if n.op == "load"}

    def statements(self) -> None:
        self.low, self.high = "0", self.number(self.covered)
        if self.span:
            self.line(f"low = p * {self.number(self.span)}")
            self.line(f"high = tl.minimum(low + {self.number(self.span)}, {self.high})")
            self.low, self.high = "low", "high"
        edges = self.edges()
        work = self.work + [[]] * (self.nest.passes - len(self.work))
        streamed = [self.streamed(n.args[0] for n in reduced) for reduced in work]
        streamed[-1] |= self.streamed(store.value for store in self.row_stores)
        for i, reductions in enumerate(work):
            self.eviction = {n: "evict_first" for loads in streamed[:i] for n in loads}
            self.eviction |= {n: "evict_last" for loads in streamed[i + 1 :] for n in loads}
            # Each pass starts where the last one ended, since that part is surest to be cached.
            turns = i % 2 == 1 and not self.span
            turns = turns and all(n.data != "deviation" for n in reductions)
            self.loop(reductions, self.row_stores if i == len(work) - 1 else (), edges, turns)
        self.finish(self.results)

    def loop(
        self,
        reductions: Sequence[Node],
        stores: Sequence[Store],
        edges: Sequence[Segment],
        backwards: bool,
    ) -> None:
        roots = [*(n.args[0] for n in reductions), *(store.value for store in stores)]
        needed, totals = self.hoist(roots), accumulators(self, reductions)
        for edge in edges:
            with self.inside(edge):
                self.load_early(needed)
        bounds, start = f"{self.low}, {self.high}, RBLOCK", "start"
        if backwards:
            last = (ceil_div(self.covered, self.tiling.inner) - 1) * self.tiling.inner
            start = f"{self.number(last)} - start"
        is_whole = type(self.covered) is int and self.covered % self.tiling.inner == 0
        with self.within(f"for start in {expressions.loop(bounds, self.tiling.stages)}"):
            segment = self.open_segment(start, None if is_whole else self.high)
            with self.inside(segment):
                self.load_early(needed)
                self.compute(roots)
                for total in totals:
                    total.step()
                self.finish(stores)
        for total in totals:
            total.close("tl.maximum(high - low, 0)" if self.span else self.high)
        for edge in edges:
            with self.inside(edge):
                self.compute(roots)
                for total in totals:
                    total.add_edge()
                self.finish(stores)
        for total in totals:
            self.names |= total.results()
