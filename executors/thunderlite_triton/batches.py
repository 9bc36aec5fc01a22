"""Prints a batch: a function for each different member, and a kernel that picks a block's work.

Triton can't index its parameters, so a tree of branches looks up the buffers. A table in device
memory would have to be copied there on each call.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from thunderlite.fusion.batching import is_elementwise
from thunderlite.fusion.loops import Batch, LoopNest
from thunderlite_triton import expressions
from thunderlite_triton.bodies import printer_for
from thunderlite_triton.flat import FlatPrinter
from thunderlite_triton.tiling import shared_tiling


class _Call(NamedTuple):
    arguments: list[str]
    blocks: int


class BatchPrinter:
    def __init__(self, batch: Batch) -> None:
        self.pointers = {buffer: f"ptr{i}" for i, buffer in enumerate(batch.buffers)}
        self.numbers: dict[Any, tuple[str, torch.dtype]] = {}
        self.lines: list[str] = []
        self.functions: list[str] = []
        self.num_warps = 1
        self.any_length = [n for n in batch.members if is_elementwise(n) and n.x.size < 1 << 30]
        self.tiling = self.any_length and shared_tiling(self.any_length)
        # The calls of each function, by its parameters, their types, and its lines.
        self.calls: dict[tuple[tuple[str, ...], Any, tuple[str, ...]], list[_Call]] = {}
        for nest in batch.members:
            self.add(nest)

    def add(self, nest: LoopNest) -> None:
        lengths = [str(nest.x.size)] * (nest in self.any_length)
        p = (
            FlatPrinter(nest, self.tiling, "length")
            if self.tiling and lengths
            else printer_for(nest)
        )
        blocks = p.body("block")
        self.num_warps = max(self.num_warps, p.num_warps)
        for value, (_, dtype) in p.numbers.items():
            self.numbers.setdefault(value, (f"number{len(self.numbers)}", dtype))
        parameters = [*p.pointers.values(), *(name for name, _ in p.numbers.values())]
        arguments = [*map(self.pointers.__getitem__, p.pointers)]
        arguments += (self.numbers[value][0] for value in p.numbers)
        types = *(b.meta.dtype for b in p.pointers), *(dtype for _, dtype in p.numbers.values())
        key = (*parameters, *["length"] * len(lengths)), types, tuple(p.lines)
        self.calls.setdefault(key, []).append(_Call(arguments + lengths, blocks))

    def branch(self, starts: Sequence[int], indent: str, leaf: Callable[[int, str], None]) -> None:
        """Print `leaf` for the last of `starts` that the block has reached."""

        def between(low: int, high: int, indent: str) -> None:
            if high - low == 1:
                return leaf(low, indent)
            middle = (low + high) // 2
            self.lines.append(f"{indent}if block < {starts[middle]}:")
            between(low, middle, indent + "    ")
            self.lines.append(f"{indent}else:")
            between(middle, high, indent + "    ")

        between(0, len(starts), indent)

    def call(
        self, name: str, parameters: Sequence[str], calls: list[_Call], first: int, indent: str
    ) -> None:
        starts = [*itertools.accumulate((call.blocks for call in calls[:-1]), initial=first)]
        rows = [[str(start), *call.arguments] for start, call in zip(starts, calls)]
        # Only what differs between the calls is looked up.
        names = [f"{name}_{parameter}" for parameter in ("first", *parameters)]
        varying = [i for i, column in enumerate(zip(*rows)) if len(set(column)) > 1]

        def look_up(row: int, indent: str) -> None:
            self.lines += (f"{indent}{names[i]} = {rows[row][i]}" for i in varying)

        self.branch(starts, indent, look_up)
        start, *arguments = (names[i] if i in varying else x for i, x in enumerate(rows[0]))
        self.lines.append(f"{indent}{name}({', '.join([f'block - {start}', *arguments])})")

    def body(self, block: str) -> int:
        groups = list(self.calls.items())
        counts = (sum(call.blocks for call in calls) for _, calls in groups)
        *starts, total = itertools.accumulate(counts, initial=0)

        def call(i: int, indent: str) -> None:
            (parameters, _, lines), calls = groups[i]
            self.functions.append(expressions.function(f"body{i}", ["block", *parameters], lines))
            self.call(f"body{i}", parameters, calls, starts[i], indent)

        self.lines.append(f"    block = {block}")
        self.branch(starts, "    ", call)
        return total
