"""Prints the statements of a kernel that runs through its rows in loops."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from thunderlite.fusion import coalescing, loops, sums
from thunderlite.fusion.index import Index, Var
from thunderlite.fusion.loops import LoopNest, Node, Store
from thunderlite.ir import Size
from thunderlite.ops import prims
from thunderlite_triton import expressions
from thunderlite_triton.blocks import BlockPrinter
from thunderlite_triton.tiling import Tiling

# Shorter rows would spend most of their time outside the aligned loop.
_MIN_ALIGNED = 8192


def _with_online_sums(nest: LoopNest) -> LoopNest:
    done: dict[Node, Node] = {}
    stores = (
        Store(s.buffer, s.index, loops.rewrite(s.value, {}, sums.online, done)) for s in nest.stores
    )
    return LoopNest(nest.x, nest.r, tuple(stores), nest.origins)


class PassPrinter(BlockPrinter):
    def __init__(self, nest: LoopNest, tiling: Tiling) -> None:
        super().__init__(_with_online_sums(nest), tiling)
        # In a loop over whole blocks that start at a multiple of 16 bytes: the rows it aligns to.
        self.aligned: coalescing.Rows | None = None
        # What the cache should do with the loads of the pass in hand.
        self.eviction: dict[Node, str] = {}

    def is_ragged(self, var: Var) -> bool:
        return super().is_ragged(var) and not (self.aligned and var == self.inner)

    def offset(self, index: Index) -> str:
        if self.aligned and self.inner and (start := coalescing.row_start(index, self.inner)):
            apart = start + self.aligned.start * -1
            if coalescing.is_multiple(apart, self.aligned.unit):
                # In this form Triton sees that it is aligned.
                return f"aligned + {self.index(apart)}".removesuffix(" + 0")
        return self.index(index)

    def load_arguments(self, n: Node, index: Index) -> list[str]:
        hints = [f'eviction_policy="{self.eviction[n]}"'] if n in self.eviction else []
        return super().load_arguments(n, index) + hints

    @contextlib.contextmanager
    def within(self, start: Size, stop: Size) -> Iterator[None]:
        outside = dict(self.names)
        self.line(f"for start in range({self.number(start)}, {self.number(stop)}, RBLOCK):")
        self.indent += "    "
        yield
        self.indent, self.names = self.indent[:-4], outside

    def sweep(self, rows: coalescing.Rows | None, step: Callable[[], None]) -> None:
        """Print the loops that call `step` for each block of a row."""
        r = self.inner
        assert r is not None
        if rows is None:
            with self.within(0, r.size):
                self.open_axis(r, "start")
                step()
            return
        # Whole blocks start at the first aligned element. The rest wraps around to those before it.
        origin = self.assign("i", self.index(rows.start) + " + 0 * x" * (not rows.start.terms))
        shift = rows.unit.bit_length() - 1
        first = self.assign("i", f"(({origin} + {rows.unit - 1}) >> {shift}) * {rows.unit}")
        whole = (r.size - rows.unit + 1) // self.tiling.inner * self.tiling.inner
        with self.within(0, whole):
            self.line(f"aligned = {first} + start + {self.lanes(r)}")
            self.line(f"r = aligned - {origin}")
            self.aligned = rows
            step()
            self.aligned = None
        with self.within(whole, r.size):
            self.open_axis(r, "start")
            self.line(f"r = r + ({first} - {origin})")
            self.line(f"r = tl.where(r < {r.size}, r, r - {r.size})")
            step()

    def accumulate(self, totals: Mapping[Node, str]) -> None:
        for n, total in totals.items():
            if n.data == "exp_sum":
                peak = sums.peak_of(n)
                values = self.contribution(peak)
                values = values if values.isidentifier() else self.assign("t", values)
                for text in expressions.online_step(n.dtype, total, totals[peak], values):
                    self.line(text)
            elif not self.is_running(n, totals):
                self.line(
                    f"{total} = {expressions.combine(n.data, n.dtype, total, self.contribution(n))}"
                )

    def is_running(self, n: Node, reductions: Iterable[Node]) -> bool:
        """Whether it is a maximum that each step reduces in full, for the sake of an "exp_sum"."""
        return any(other.data == "exp_sum" and sums.peak_of(other) is n for other in reductions)

    def loop(self, reductions: Sequence[Node], stores: Sequence[Store]) -> None:
        """One pass over `r`. What does not depend on `r` is computed before it."""
        assert self.inner is not None
        roots = [*(n.args[0] for n in reductions), *(store.value for store in stores)]
        needed = loops.walk(roots, self.names.__contains__)
        self.compute(n for n in needed if self.inner not in n.vars)
        totals = {}
        for n in reductions:
            neutral = prims.identity("sum" if n.data == "exp_sum" else n.data, n.dtype)
            shape = self.shape([self.x] if self.is_running(n, reductions) else self.blocks)
            totals[n] = self.assign("acc", expressions.constant(neutral, n.dtype, shape))

        def step() -> None:
            self.load_early(needed)
            self.compute(roots)
            self.accumulate(totals)
            self.store(stores)

        rows = None
        if self.tiling.x == 1 and type(self.inner.size) is int and self.inner.size > _MIN_ALIGNED:
            accesses = [(n.data, n.index) for n in needed if n.op == "load" and n.index]
            accesses += [(store.buffer, store.index) for store in stores if not store.scatters]
            rows = coalescing.unaligned_rows(accesses, self.inner)
        self.sweep(rows, step)
        for n, total in totals.items():
            if not self.is_running(n, reductions):
                total = self.assign("t", expressions.reduce(n.data, total))
            self.names[n] = total

    def statements(self) -> None:
        """A reduction runs in the pass after those that it needs. Stores wait for the last one."""
        depths, full, last = self.nest.depths, self.nest.row_stores, self.nest.passes
        reductions = [n for n in self.nodes if n.op == "reduce"]
        work = [[n for n in reductions if depths[n] == step + 1] for step in range(last)]
        streamed = [self.streamed(n.args[0] for n in reduced) for reduced in work]
        for loads in streamed[-1:]:
            loads |= self.streamed(store.value for store in full)
        for step, reduced in enumerate(work):
            self.eviction = {n: "evict_first" for loads in streamed[:step] for n in loads}
            self.eviction |= {n: "evict_last" for loads in streamed[step + 1 :] for n in loads}
            self.loop(reduced, full if step == last - 1 else ())
        self.store([store for store in self.stores if store not in full])

    def streamed(self, roots: Iterable[Node]) -> set[Node]:
        """The loads of a pass that no other block shares."""
        nodes = loops.walk(roots, lambda n: len(n.vars) < 2)
        return {n for n in nodes if n.op == "load"}
