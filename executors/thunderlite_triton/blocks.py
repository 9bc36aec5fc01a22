"""Prints the statements of a kernel whose blocks hold all their elements at once."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch

from thunderlite.fusion import loops, proofs, ranges
from thunderlite.fusion.index import Atom, Digit, Index, Indirect, Var
from thunderlite.fusion.loops import Buffer, LoopNest, Node, Store
from thunderlite.ir import Size, sizes
from thunderlite.ops import prims
from thunderlite_triton import expressions
from thunderlite_triton.tiling import Tiling

_MAX_EARLY_LOADS = 8
_MAX_EARLY_BLOCK = 8192


def _ceil_div(size: Size, block: int) -> Size:
    return -(-size // block) if type(size) is int else sizes.FloorDiv(size + block - 1, block)


class BlockPrinter:
    """The outer axis of a block is `x`. The inner one is `r`, or `y` if it is part of the grid."""

    def __init__(self, nest: LoopNest, tiling: Tiling) -> None:
        self.tiling = tiling
        self.x, self.inner, self.stores = nest.x, nest.r, nest.stores
        self.reduces = nest.r is not None
        if tiling.width is not None:
            self.x = Var("x", proofs.quotient(nest.x.size, tiling.width))
            self.inner = Var("r" if tiling.looped else "y", tiling.width)
            rows = {nest.x: Index.of(self.x) * tiling.width + Index.of(self.inner)}
            self.stores = tuple(
                Store(s.buffer, s.index.substitute(rows, {}), loops.rewrite(s.value, rows))
                for s in nest.stores
            )
        self.nest = tiled = LoopNest(self.x, self.inner, self.stores, ())
        self.nodes = tiled.nodes
        self.blocks = {self.x: tiling.x} | ({self.inner: tiling.inner} if self.inner else {})
        self.index_type = ranges.index_dtype(tiled, padding=max(self.blocks.values()) + 16)
        loaded = {n.data for n in self.nodes if n.op == "load"}
        stored = {store.buffer for store in self.stores}
        self.in_place = bool(loaded & stored)
        self.counts: collections.Counter[str] = collections.Counter()
        self.pointers = {
            buffer: self.fresh("in" * (buffer in loaded) + "out" * (buffer in stored))
            for buffer in tiled.buffers
        }
        self.numbers: dict[Any, tuple[str, torch.dtype]] = {}
        self.names: dict[Any, str] = {}
        self.lines: list[str] = []
        self.indent = "    "
        # The axes along which each node's Triton value is a block.
        self.axes: dict[Node, frozenset[Var]] = {}
        for n in self.nodes:
            spans = (self.index_axes(n.index) if n.index else frozenset()).union(
                *map(self.axes.__getitem__, n.operands)
            )
            self.axes[n] = frozenset({self.x}) if n.op == "reduce" else spans
            if n.op == "after":
                self.axes[n] = self.axes[n.args[0]]

    def fresh(self, prefix: str) -> str:
        self.counts[prefix] += 1
        return f"{prefix}{self.counts[prefix] - 1}"

    def line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    def assign(self, prefix: str, text: str) -> str:
        self.line(f"{(name := self.fresh(prefix))} = {text}")
        return name

    # Sizes, indices and masks

    def number(self, value: Any, dtype: torch.dtype = torch.int64) -> str:
        if type(value) is int:
            return str(value)
        if value not in self.numbers:
            self.numbers[value] = self.fresh("n"), dtype
        return self.numbers[value][0]

    def divisor(self, size: Size) -> str:
        # Where it is 0 the result is unused, but the compiler may assume that it never is.
        return self.number(size if type(size) is int else sympy.Max(size, 1))

    def is_uniform(self, atom: Atom) -> bool:
        """Whether it is one number for a whole block, so that what it indexes is loaded once."""
        return (
            isinstance(atom, Digit)
            and self.tiling.x > 1
            and atom.base == Index.of(self.x)
            and proofs.quotient(atom.divisor, self.tiling.x) is not None
        )

    def atom(self, atom: Atom) -> str:
        if isinstance(atom, Var):
            return atom.name
        if isinstance(atom, Indirect):
            return self.names[atom.node]
        if atom not in self.names:
            text = "xstart" if self.is_uniform(atom) else self.index(atom.base)
            text = text if text.isidentifier() else f"({text})"
            for operator, size in (("//", atom.divisor), ("%", atom.modulus)):
                if size is None or size == 1:
                    continue
                if atom.base.is_nonnegative():
                    text = f"{text} {operator} {self.divisor(size)}"
                else:  # Triton's operators round towards zero.
                    helper = "floor_div" if operator == "//" else "floor_mod"
                    text = f"{helper}({text}, {self.divisor(size)})"
            self.names[atom] = self.assign("i", text)
        return self.names[atom]

    def index(self, index: Index) -> str:
        parts = [
            self.atom(atom) if c == 1 else f"{self.number(c)} * {self.atom(atom)}"
            for atom, c in index.terms.items()
        ]
        if index.constant != 0 or not parts:
            parts.append(self.number(index.constant))
        return " + ".join(parts).replace("+ -", "- ")

    def shape(self, axes: Iterable[Var]) -> str:
        blocks = (f"{var.name.upper()}BLOCK" if var in axes else "1" for var in self.blocks)
        return f"[{', '.join(blocks)}]"

    def is_ragged(self, var: Var) -> bool:
        return type(var.size) is not int or var.size % self.blocks[var] != 0

    def mask(self, axes: Iterable[Var], guards: Sequence[Node] = ()) -> str:
        edges = [f"{var.name}mask" for var in self.blocks if var in axes and self.is_ragged(var)]
        return " & ".join(edges + [self.value(guard) for guard in guards])

    def index_axes(self, index: Index) -> frozenset[Var]:
        # Not `index.vars`: a gathered value may be a scalar whose check depends on a variable.
        found: set[Var] = set()
        for atom in index.terms:
            if isinstance(atom, Var):
                found.add(atom)
            elif isinstance(atom, Indirect):
                found |= self.axes[atom.node]
            elif not self.is_uniform(atom):
                found |= self.index_axes(atom.base)
        return frozenset(found)

    def offset(self, index: Index) -> str:
        return self.index(index)

    def address(self, buffer: Buffer, index: Index, axes: frozenset[Var]) -> str:
        text, offset = self.pointers[buffer], self.offset(index)
        if offset != "0":
            text += f" + {offset}" if " " not in offset else f" + ({offset})"
        if not axes <= self.index_axes(index):
            text += f" + tl.full({self.shape(axes)}, 0, tl.int32)"
        return text

    # Values

    def value(self, n: Node) -> str:
        if n.op == "constant" and n not in self.names:
            self.names[n] = self.assign("c", expressions.constant(n.data, n.dtype))
        return self.names[n]

    def expression(self, n: Node) -> str:
        if n.index is not None:
            if n.op == "load":
                return f"tl.load({', '.join(self.load_arguments(n, n.index))})"
            if n.op == "position":
                return f"({self.index(n.index)}).to({expressions.type_name(n.dtype)})"
            if n.op == "random":
                return self.random(n, n.index)
            return f"{self.index(Index(n.index.terms))} < {self.number(-n.index.constant)}"
        if n.op == "convert":
            return expressions.convert(self.value(n.args[0]), n.args[0].dtype, n.dtype)
        if n.op == "within":
            return f"{self.value(n.args[0])}.to({expressions.type_name(self.index_type)})"
        if n.op == "check":
            return self.checked(n)
        if n.op == "reduce":
            return expressions.reduce(n.data, self.contribution(n))
        if n.op == "bitwise_not" and n.args[0].op == "negative" and n.args[0].index:
            # In this form Triton sees which runs of elements have the same answer.
            index = n.args[0].index
            return f"{self.index(Index(index.terms))} >= {self.number(-index.constant)}"
        bare = n.op in expressions.INFIX and any(x.op != "constant" for x in n.args)
        args = [
            repr(x.data)
            if bare and x.op == "constant" and expressions.is_plain_literal(x.data, x.dtype)
            else self.value(x)
            for x in n.args
        ]
        return expressions.elementwise(n.op, n.dtype, args)

    def load_arguments(self, n: Node, index: Index) -> list[str]:
        mask = self.mask(self.axes[n], n.args)
        return [self.address(n.data, index, self.axes[n]), *[mask] * bool(mask)]

    def random(self, n: Node, position: Index) -> str:
        """Triton sees that four neighbours in a thread share a counter, and runs Philox once."""

        def tensor(index: Index) -> str:
            text, dtype = self.index(index), expressions.type_name(self.index_type)
            return f"({text})" if index.terms else f"(tl.full([], 0, {dtype}) + {text})"

        group = tensor(position // 4)
        high = f"({group} >> 32).to(tl.int32)" if self.index_type == torch.int64 else "0"
        counter = f"{group}.to(tl.int32), {high}, {n.data}"
        return f"philox_word({self.value(n.args[0])}, {counter}, {tensor(position)} & 3)"

    def checked(self, n: Node) -> str:
        position = self.value(n.args[0])
        valid = self.assign("t", f"({position} >= 0) & ({position} < {self.number(n.data)})")
        mask = self.mask(self.axes[n], n.args[1:])
        self.line(f'tl.device_assert({valid}{f" | ~({mask})" * bool(mask)}, "index out of range")')
        text = f"tl.where({valid}, {position}, 0).to({expressions.type_name(self.index_type)})"
        if self.axes[n] != self.axes[n.args[0]]:
            text = f"tl.broadcast_to({text}, {self.shape(self.axes[n])})"
        return text

    def contribution(self, n: Node) -> str:
        """What a step of a reduction takes in: a whole block, neutral past the end of the row."""
        assert self.inner is not None
        text = self.value(n.args[0])
        if len(self.axes[n.args[0]]) < 2:
            text = f"tl.broadcast_to({text}, {self.shape(self.blocks)})"
        if self.is_ragged(self.inner):
            neutral = loops.constant(prims.identity(n.data, n.dtype), n.dtype)
            text = f"tl.where(rmask, {text}, {self.value(neutral)})"
        return text

    def compute(self, roots: Iterable[Node]) -> None:
        for n in loops.walk(roots, self.names.__contains__):
            if n.op == "number":
                self.names[n] = self.number(n.data, n.dtype)
            elif n.op in ("after", "scatter"):
                self.names[n] = self.value(n.args[0])
            elif n.op != "constant":
                self.names[n] = self.assign("t", self.expression(n))

    def load_early(self, nodes: Iterable[Node]) -> None:
        """Loads that wait for nothing go first, so that their latencies overlap."""
        ready = [n for n in nodes if n.op == "load" and n.index and not n.index.nodes]
        if self.tiling.x * self.tiling.inner > _MAX_EARLY_BLOCK:
            # There are no registers to spare for weights that are needed only after a reduction.
            ready = [n for n in ready if len(n.vars) == 2]
        self.compute(ready[:_MAX_EARLY_LOADS])

    def store(self, stores: Sequence[Store]) -> None:
        self.compute(store.value for store in stores)
        if self.in_place and stores:
            # Several threads may load an element that one of them overwrites.
            self.line("tl.debug_barrier()")
        for store in stores:
            axes = store.index.vars | {self.x} | self.axes[store.value]
            index = (store.scatters and store.value.index) or store.index
            parts = (
                self.address(store.buffer, index, axes),
                self.value(store.value),
                self.mask(axes),
            )
            arguments = ", ".join(filter(None, parts))
            if store.scatters and store.value.data:
                self.line(f'tl.atomic_add({arguments}, sem="relaxed")')
            else:
                self.line(f"tl.store({arguments})")

    # Loops

    def lanes(self, var: Var) -> str:
        text = f"tl.arange(0, {var.name.upper()}BLOCK)"
        if self.index_type == torch.int64:
            text += ".to(tl.int64)"
        if self.inner is not None:
            text += "[:, None]" if var == self.x else "[None, :]"
        return text

    def open_axis(self, var: Var, start: str | None) -> None:
        self.line(f"{var.name} = {f'{start} + ' if start else ''}{self.lanes(var)}")
        if self.is_ragged(var):
            self.line(f"{var.name}mask = {var.name} < {self.number(var.size)}")

    def body(self) -> Size:
        """Print the statements, and return the number of blocks to launch."""
        for var, block in self.blocks.items():
            self.line(f"{var.name.upper()}BLOCK: tl.constexpr = {block}")
        program = "tl.program_id(0)" + ".to(tl.int64)" * (self.index_type == torch.int64)
        count = _ceil_div(self.x.size, self.tiling.x)
        if self.inner is not None and not (self.reduces or self.tiling.looped):
            # Only the first dimension of a grid may be large.
            across = _ceil_div(self.inner.size, self.tiling.inner)
            self.line(f"xstart = {program} // {across} * XBLOCK")
            self.open_axis(self.inner, f"{program} % {across} * YBLOCK")
            count *= across
        else:
            self.line(f"xstart = {program} * XBLOCK")
        self.open_axis(self.x, "xstart")
        self.statements()
        return count

    def statements(self) -> None:
        if self.inner is not None and self.reduces:
            self.open_axis(self.inner, None)
        self.load_early(self.nodes)
        self.store(self.stores)
