"""Prints the values and the stores of a loop nest, for the block of elements in hand."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import sympy
import torch

from thunderlite.fusion import loops, proofs, ranges
from thunderlite.fusion.index import Atom, Digit, Index, Indirect, Var
from thunderlite.fusion.loops import Buffer, LoopNest, Node, Store
from thunderlite.ir import Size, sizes
from thunderlite_triton import expressions
from thunderlite_triton.tiling import Tiling
from thunderlite_triton.trigonometry import with_half_trigonometry

_MAX_EARLY_LOADS = 8


class ValuePrinter:
    """The outer axis of a block is `x`, and the inner one is `r`. Subclasses print the loops."""

    def __init__(self, nest: LoopNest, tiling: Tiling, padding: int) -> None:
        nest = with_half_trigonometry(nest)
        self.nest, self.tiling, self.x, self.r = nest, tiling, nest.x, nest.r
        self.num_warps = tiling.num_warps
        # For each axis, the name of the block's length, and of its mask if it has one.
        self.blocks = {var: f"{var.name.upper()}BLOCK" for var in (nest.x, nest.r) if var}
        self.masks: dict[Var, str] = {}
        magnitudes = ranges.index_magnitudes(nest, padding)
        self.index_type = ranges.index_dtype(magnitudes)
        # The kernel is right only while the first of each pair is at most the second.
        self.limits: set[tuple[Size, Size]] = set()
        for magnitude in magnitudes:
            self.needs_room_for(magnitude)
        loaded = {n.data for n in nest.nodes if n.op == "load"}
        stored = {store.buffer for store in nest.stores}
        self.in_place = bool(loaded & stored)
        self.counts: collections.Counter[str] = collections.Counter()
        self.pointers = {
            buffer: self.fresh("in" * (buffer in loaded) + "out" * (buffer in stored))
            for buffer in nest.buffers
        }
        self.numbers: dict[Any, tuple[str, torch.dtype]] = {}
        self.sizes: dict[Size, str] = {}
        self.names: dict[Any, str] = {}
        # What the cache should do with what is loaded.
        self.eviction: dict[Node, str] = {}
        self.lines: list[str] = []
        self.indent = "    "
        # The axes along which each node's Triton value is a block.
        self.axes: dict[Node, frozenset[Var]] = {}
        for n in nest.nodes:
            spans = (self.index_axes(n.index) if n.index else frozenset()).union(
                *map(self.axes.__getitem__, n.operands)
            )
            if n.op in ("reduce", "fold", "dot"):
                spans = self.reduced_axes(n)
            self.axes[n] = self.axes[n.args[0]] if n.op == "after" else spans

    def reduced_axes(self, n: Node) -> frozenset[Var]:
        return frozenset(self.blocks) - {self.r if n.op == "reduce" else self.x}

    def body(self, block: str) -> Size:
        """Print what the block numbered `block` does, and return the number of blocks."""
        raise NotImplementedError

    def fresh(self, prefix: str) -> str:
        self.counts[prefix] += 1
        return f"{prefix}{self.counts[prefix] - 1}"

    def line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    @contextlib.contextmanager
    def within(self, header: str) -> Iterator[None]:
        """A loop or a branch. What is computed in it is forgotten afterwards."""
        outside = dict(self.names), dict(self.masks)
        self.line(f"{header}:")
        self.indent += "    "
        yield
        self.indent, (self.names, self.masks) = self.indent[:-4], outside

    def assign(self, prefix: str, text: str) -> str:
        self.line(f"{(name := self.fresh(prefix))} = {text}")
        return name

    # Sizes, indices and masks

    def needs_room_for(self, size: Size) -> None:
        if self.index_type == torch.int32 and type(size) is not int:
            self.limits.add((size, 2**31 - 1))

    def parameter(self, value: Any, dtype: torch.dtype) -> str:
        if value not in self.numbers:
            self.numbers[value] = self.fresh("n"), dtype
        return self.numbers[value][0]

    def number(self, size: Size) -> str:
        """A size, in the dtype of indices. Triton sees a factor, and keeps accesses wide for it."""
        if type(size := sizes.plain(size)) is int:
            return str(size)
        if size not in self.sizes:
            self.needs_room_for(ranges.absolute(size))
            factor, rest = size.primitive()
            text = (
                f"{self.parameter(rest, torch.int64)}.to({expressions.type_name(self.index_type)})"
            )
            name = self.sizes[size] = self.fresh("s")
            line = f"    {name} = {text if factor == 1 else f'{factor} * {text}'}"
            self.lines.insert(len(self.sizes) - 1, line)
        return self.sizes[size]

    def divisor(self, size: Size) -> str:
        # Where it is 0 the result is unused, but the compiler may assume that it never is.
        if type(size) is int or proofs.at_most(1, size):
            return self.number(size)
        factor, rest = sizes.plain(size).primitive()
        return self.number(factor * sympy.Max(rest, 1))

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
            return self.names.get(atom, atom.name)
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
        lengths = (name if var in axes else "1" for var, name in self.blocks.items())
        return f"[{', '.join(lengths)}]"

    def mask(self, axes: Iterable[Var], guards: Sequence[Node] = ()) -> str:
        edges = [mask for var, mask in self.masks.items() if var in axes]
        return " & ".join(edges + [self.value(guard) for guard in guards])

    def var_axes(self, var: Var) -> set[Var]:
        return {var} & self.blocks.keys()

    def index_axes(self, index: Index) -> frozenset[Var]:
        # Not `index.vars`: a gathered value may be a scalar whose check depends on a variable.
        found: set[Var] = set()
        for atom in index.terms:
            if isinstance(atom, Var):
                found |= self.var_axes(atom)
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
        if ranges.divides_negatives(n):
            args[0] = f"signed({args[0]})"
        return expressions.elementwise(n.op, n.dtype, args)

    def load_arguments(self, n: Node, index: Index) -> list[str]:
        mask = self.mask(self.axes[n], n.args)
        hint = self.eviction.get(n) and f'eviction_policy="{self.eviction[n]}"'
        return list(filter(None, (self.address(n.data, index, self.axes[n]), mask, hint)))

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

    def compute(self, roots: Iterable[Node]) -> None:
        for n in loops.walk(roots, self.names.__contains__):
            if n.op == "number":
                self.names[n] = self.parameter(n.data, n.dtype)
            elif n.op in ("after", "scatter"):
                self.names[n] = self.value(n.args[0])
            elif n.op != "constant":
                self.names[n] = self.assign("t", self.expression(n))

    def load_early(self, nodes: Iterable[Node]) -> None:
        """Loads that wait for nothing go first, so that their latencies overlap."""
        ready = [n for n in nodes if n.op == "load" and n.index and not n.index.nodes]
        self.compute(ready[:_MAX_EARLY_LOADS])

    def wait_for_loads(self) -> None:
        if self.in_place:
            # Several threads may load an element that one of them overwrites.
            self.line("tl.debug_barrier()")

    def store(self, stores: Sequence[Store]) -> None:
        for store in stores:
            self.compute([store.value])
            axes = self.axes[store.value].union(*map(self.var_axes, store.index.vars))
            axes |= set() if store.value.op == "fold" else {self.x}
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

    def finish(self, stores: Sequence[Store]) -> None:
        if stores:
            self.compute(store.value for store in stores)
            self.wait_for_loads()
            self.store(stores)

    # Axes

    def lanes(self, var: Var) -> str:
        text = f"tl.arange(0, {self.blocks[var]})"
        if self.index_type == torch.int64:
            text += ".to(tl.int64)"
        if self.r is not None:
            text += "[:, None]" if var == self.x else "[None, :]"
        return text

    def widened(self, block: str) -> str:
        return block + ".to(tl.int64)" * (self.index_type == torch.int64)

    def open_x(self, limit: str | None) -> None:
        """The block from `xstart` on, which may reach past `limit`."""
        self.line(f"x = xstart + {self.lanes(self.x)}")
        if limit:
            self.line(f"xmask = x < {limit}")
            self.masks[self.x] = "xmask"

    def x_limit(self) -> str | None:
        is_ragged = proofs.quotient(self.x.size, self.tiling.x) is None
        return self.number(self.x.size) if is_ragged else None
