"""Computes a cheap value again in a later region, where that moves fewer bytes than loading it.

The region gets a copy of the statements, as it does of views. Their results stay local to it.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import NamedTuple

from thunderlite import ops
from thunderlite.fusion.dataflow import Node, Value, elements
from thunderlite.ir import Level, Tag

# The longest path through the statements that are repeated for one value, and all their prims.
_MAX_DEPTH = 9
_MAX_PRIMS = 48
# What is so much smaller than a value, as a norm's statistics are, may be kept alive for it.
_MUCH_SMALLER = 64
# About one instruction each. Only these are repeated for each element of a broadcast.
_LIGHT = frozenset(
    """convert clone full iota where abs neg add sub mul maximum minimum eq ne lt le
    bitwise_not bitwise_and bitwise_or bitwise_xor""".split()
)


class _Work(NamedTuple):
    prims: int
    is_light: bool


class _Recipe(NamedTuple):
    steps: dict[Node, _Work]
    # What the region must load that it doesn't yet.
    loads: dict[Value, int]


def _work(node: Node) -> _Work | None:
    """None unless it is pure and elementwise, so never for a reduction, a gather or a draw."""
    bsym = node.bsym
    if node.kind is None or len(bsym.outputs) != 1 or bsym.writes or bsym.tags - {Tag.LATE}:
        return None
    if any(value.is_changed for value in (*node.sources, *node.results)):
        return None
    symbols = []
    for op in bsym.operators():
        if (prims := (op,) if op.sym.level is Level.PRIM else ops.lower(op)) is None:
            return None
        symbols += [prim.sym for prim in prims if Tag.VIEW not in prim.sym.tags]
    heavy = [symbol for symbol in symbols if symbol.name not in _LIGHT]
    if not all(isinstance(symbol, ops.Prim) and symbol.elementwise for symbol in heavy):
        return None
    return _Work(len(symbols), not heavy)


class _Repeater:
    def __init__(self, groups: list[list[Node]]) -> None:
        self.home = {node: i for i, group in enumerate(groups) for node in group}
        # For each group, the values that it loads or makes.
        self.has = [{v for n in group for v in (*n.sources, *n.results)} for group in groups]
        self.loaded: set[Value] = set()
        self.copies: dict[Node, set[int]] = defaultdict(set)
        self.work = functools.cache(_work)

    def traffic(self, loads: dict[Value, int]) -> int:
        unstored = (v for v in loads if not v.is_stored and v not in self.loaded)
        return sum(loads.values()) + sum(v.nbytes for v in unstored)

    def recipe(self, node: Node, group: int, is_broadcast: bool, depth: int) -> _Recipe | None:
        if not depth or (work := self.work(node)) is None or (is_broadcast and not work.is_light):
            return None
        steps, loads, size = {node: work}, dict[Value, int](), elements(node.bsym.outputs)
        for value, nbytes in node.sources.items():
            if value in self.has[group]:
                continue
            maker, inner = value.maker, None
            if maker is not None and node.needs[maker]:
                is_spread = is_broadcast or elements(maker.bsym.outputs) < size
                inner = self.recipe(maker, group, is_spread, depth - 1)
            if inner is not None and self.traffic(inner.loads) < self.traffic({value: nbytes}):
                steps.update(inner.steps)
                loads.update(inner.loads)
            else:
                loads[value] = nbytes
        if sum(work.prims for work in steps.values()) > _MAX_PRIMS:
            return None
        return _Recipe(steps, {v: n for v, n in loads.items() if v.maker not in steps})

    def decide(self, maker: Node, value: Value) -> None:
        away: dict[int, list[Node]] = defaultdict(list)
        for reader in value.readers:
            if self.home.get(reader, self.home[maker]) != self.home[maker]:
                away[self.home[reader]].append(reader)
        recipes, gains, size = dict[int, _Recipe](), dict[int, int](), elements(maker.bsym.outputs)
        for group, readers in away.items():
            if all(reader.needs[maker] for reader in readers):
                spans = (elements((*r.bsym.inputs, *r.bsym.outputs)) for r in readers)
                if recipe := self.recipe(maker, group, max(spans) > size, _MAX_DEPTH):
                    recipes[group] = recipe
                    read = min(value.nbytes, sum(reader.sources[value] for reader in readers))
                    gains[group] = read - self.traffic(recipe.loads)
        # If no region loads it, its write is saved too, and its sources may take its memory.
        kept = {v.whole for r in recipes.values() for v in r.loads if not v.whole.is_held}
        is_spared = (
            not value.is_stored
            and len(recipes) == len(away)
            and sum(-gain for gain in gains.values() if gain < 0) < value.nbytes
            and sum(v.nbytes for v in kept) <= value.nbytes
        )
        for group in away:
            recipe = recipes.get(group)
            longer = (v.whole for v in recipe.loads if not v.whole.is_held) if recipe else ()
            is_free = sum(v.nbytes for v in longer) * _MUCH_SMALLER <= value.nbytes
            if recipe and (is_spared or (gains[group] > 0 and is_free)):
                for step in recipe.steps:
                    self.copies[step].add(group)
                    self.has[group].update((*step.sources, *step.results))
                self.loaded.update(recipe.loads)
            else:
                self.loaded.add(value)


class Members(NamedTuple):
    """The statements of a region, in program order, and those of them that are copies."""

    nodes: list[Node]
    copies: set[Node]


def with_repeats(nodes: list[Node], groups: list[list[Node]]) -> list[Members]:
    """For each group. A statement leaves its own group if only its copies are still used."""
    repeater = _Repeater(groups)
    fused = [node for node in nodes if node.kind is not None]
    for node in fused:
        for value in node.results:
            if any(repeater.home.get(r) != repeater.home[node] for r in value.readers):
                repeater.decide(node, value)
    found = [Members([], set()) for _ in groups]
    wanted: dict[Value, set[int]] = defaultdict(set)
    for node in reversed(fused):
        places = {repeater.home[node]}
        if copies := repeater.copies.get(node):
            (value,) = node.results
            is_needed = value.is_stored or not wanted[value] <= copies
            places = (wanted[value] & copies) | (places if is_needed else set())
        for group in places:
            found[group].nodes.append(node)
            if group != repeater.home[node]:
                found[group].copies.add(node)
            for source in node.sources:
                wanted[source].add(group)
    return [Members(members.nodes[::-1], members.copies) for members in found]
