"""Prints what a reduction does before, in and after a loop over a row."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from thunderlite.fusion import loops, online
from thunderlite.fusion.loops import Node
from thunderlite.ops import prims
from thunderlite_triton import expressions
from thunderlite_triton.expressions import combine, constant, reduce
from thunderlite_triton.values import ValuePrinter


def contribution(p: ValuePrinter, kind: str, value: Node, mask: str | None) -> str:
    """A whole block of `value`, which is neutral where `mask` is false."""
    text = p.value(value)
    if len(p.axes.get(value, ())) < 2:
        text = f"tl.broadcast_to({text}, {p.shape(p.blocks)})"
    if mask:
        neutral = loops.constant(prims.identity(kind, value.dtype), value.dtype)
        text = f"tl.where({mask}, {text}, {p.value(neutral)})"
    return text if text.isidentifier() else p.assign("t", text)


class Accumulator:
    """Each lane has a total of its own, so the lanes meet only after the loop."""

    def __init__(self, printer: ValuePrinter, n: Node) -> None:
        self.p, self.node, self.dtype = printer, n, n.dtype
        self.kind = n.data if n.data in loops.COMBINERS else "sum"
        self.value = loops.constant(1, n.dtype) if n.data == "count" else n.args[0]
        self.total = self.new(prims.identity(self.kind, n.dtype))

    def new(self, value: float, shape: str | None = None) -> str:
        shape = shape or self.p.shape(self.p.blocks)
        return self.p.assign("acc", constant(value, self.dtype, shape))

    @property
    def mask(self) -> str | None:
        return self.p.masks.get(self.p.r) if self.p.r else None

    def block(self, kind: str | None = None) -> str:
        return contribution(self.p, kind or self.kind, self.value, self.mask)

    def step(self) -> None:
        self.p.line(f"{self.total} = {combine(self.kind, self.dtype, self.total, self.block())}")

    def close(self, length: str) -> None:
        """Reduce the lanes, after a loop over `length` elements."""
        self.total = self.p.assign("t", reduce(self.kind, self.total))

    def add_edge(self) -> None:
        edge = reduce(self.kind, self.block())
        self.total = self.p.assign("t", combine(self.kind, self.dtype, self.total, edge))

    def results(self) -> dict[Node, str]:
        return {self.node: self.total}


class ExpSum(Accumulator):
    """Each lane also has a maximum. It starts as the least finite number, so -inf adds nothing."""

    def __init__(self, printer: ValuePrinter, n: Node) -> None:
        super().__init__(printer, n)
        self.peak = self.new(torch.finfo(n.dtype).min)

    def exp(self, text: str, sign: int = 1) -> str:
        if self.dtype != torch.float32:
            return f"tl.exp(({text}) * {sign})"
        # It is less exact than libdevice's only for terms that are too small to count.
        return f"flushed_exp2(({text}) * {sign * math.log2(math.e)!r})"

    def step(self) -> None:
        p, values = self.p, self.block("amax")
        # Of the old total and the new term, only the smaller needs a factor.
        gap = p.assign("t", f"{values} - {self.peak}")
        factor = p.assign("t", self.exp(f"tl.abs({gap})", -1))
        rescaled = f"tl.fma({self.total}, {factor}, 1.0)"
        p.line(f"{self.total} = tl.where({gap} > 0, {rescaled}, {self.total} + {factor})")
        p.line(f"{self.peak} = maximum({self.peak}, {values})")

    def close(self, length: str) -> None:
        peak = self.p.assign("t", reduce("amax", self.peak))
        terms = f"{self.total} * {self.exp(f'{self.peak} - {peak}')}"
        self.total, self.peak = self.p.assign("t", reduce("sum", terms)), peak

    def add_edge(self) -> None:
        values = self.block("amax")
        peak = self.p.assign("t", f"maximum({self.peak}, {reduce('amax', values)})")
        old, new = self.exp(f"{self.peak} - {peak}"), reduce("sum", self.exp(f"{values} - {peak}"))
        self.total, self.peak = self.p.assign("t", f"{self.total} * {old} + {new}"), peak

    def results(self) -> dict[Node, str]:
        p, inf = self.p, 'float("inf")'
        total = p.assign("t", f"tl.where({self.peak} == {inf}, {self.peak}, {self.total})")
        peak = p.assign("t", f"tl.where({self.total} == 0, -{inf}, {self.peak})")
        return {self.node: total, online.peak_of(self.node): peak}


class Deviation(Accumulator):
    """Masks cut off only the end of a loop, so all lanes that count have seen equally many."""

    def __init__(self, printer: ValuePrinter, n: Node) -> None:
        super().__init__(printer, n)
        self.mean, self.count = self.new(0), self.new(0, "[]")

    def masked(self, text: str) -> str:
        return self.p.assign("t", f"tl.where({self.mask}, {text}, 0.0)" if self.mask else text)

    def step(self) -> None:
        p = self.p
        p.line(f"{self.count} += 1.0")
        share = p.assign("t", f"1.0 / {self.count}")
        gap = self.masked(f"{p.value(self.value)} - {self.mean}")
        move = p.assign("t", f"{gap} * {share}")
        p.line(f"{self.mean} += {move}")
        p.line(f"{self.total} = tl.fma({gap}, {gap} - {move}, {self.total})")

    def close(self, length: str) -> None:
        p, dtype = self.p, expressions.type_name(self.dtype)
        assert p.r is not None
        counts = p.assign("t", f"(({length} + RBLOCK - 1 - {p.lanes(p.r)}) // RBLOCK).to({dtype})")
        self.count = p.assign("t", f"tl.sum({counts})")
        total = reduce("sum", f"{counts} * {self.mean}")
        mean = p.assign("t", f"{total} / tl.maximum({self.count}, 1.0)")
        gap = p.assign("t", f"{self.mean} - {mean}")
        self.total = p.assign("t", reduce("sum", f"{self.total} + {counts} * {gap} * {gap}"))
        self.mean = mean

    def add_edge(self) -> None:
        p, dtype = self.p, expressions.type_name(self.dtype)
        gap = self.masked(f"{p.value(self.value)} - {self.mean}")
        count = f"tl.maximum({self.count} + tl.sum({self.mask}.to({dtype})), 1.0)"
        move = p.assign("t", f"{reduce('sum', gap)} / {count}")
        rest = self.masked(f"{gap} - {move}")
        moved = f"{self.total} + {self.count} * {move} * {move}"
        self.total = p.assign("t", f"{moved} + {reduce('sum', f'{rest} * {rest}')}")


def accumulators(printer: ValuePrinter, reductions: Sequence[Node]) -> list[Accumulator]:
    kinds = {"exp_sum": ExpSum, "deviation": Deviation}
    given = {online.peak_of(n) for n in reductions if n.data == "exp_sum"}
    return [kinds.get(n.data, Accumulator)(printer, n) for n in reductions if n not in given]
