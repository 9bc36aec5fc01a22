"""Brings together the parts of a level that read the same tensor, so that it is read once."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Hashable

from thunderlite.fusion.dataflow import Node, Value, awaited, exported, total_bytes

# Saving a read is not worth keeping more than this many times its size alive.
_MAX_RATIO = 4


class _Holding:
    """What a region needs in memory at once."""

    def __init__(self, values: set[Value]) -> None:
        self.values = values
        # The most that one of its parts held by itself.
        self.nbytes = self.alone = total_bytes(values)

    def extra_with(self, other: _Holding) -> int:
        together = self.nbytes + other.nbytes - total_bytes(self.values & other.values)
        return together - max(self.alone, other.alone)

    def absorb(self, other: _Holding) -> None:
        self.nbytes += total_bytes(other.values - self.values)
        self.values |= other.values
        self.alone = max(self.alone, other.alone)


class _Part:
    def __init__(self, component: list[Node], calls: list[int]) -> None:
        self.components = [component]
        self.awaited = _Holding(awaited(component))
        self.held = _Holding(self.awaited.values | exported(component))
        # How many library calls the program makes before it ends. None if its parts differ in that.
        self.gap: int | None = bisect.bisect(calls, max(node.position for node in component))

    def extra_with(self, other: _Part) -> int:
        # With no library call between two parts, the program holds the results of both anyway.
        if self.gap is not None and self.gap == other.gap:
            return self.awaited.extra_with(other.awaited)
        return self.held.extra_with(other.held)

    def absorb(self, other: _Part) -> None:
        one, another = self.components[0][0], other.components[0][0]
        one.partners.append(another)
        another.partners.append(one)
        self.components += other.components
        self.awaited.absorb(other.awaited)
        self.held.absorb(other.held)
        self.gap = self.gap if self.gap == other.gap else None


def pair_readers(nodes: list[Node], components: list[list[Node]], budget: int) -> None:
    """Make partners of them, if that keeps no more alive than `budget` or that tensor's size."""
    readers: dict[tuple[Value, int, Hashable], dict[int, None]] = defaultdict(dict)
    for i, component in enumerate(components):
        for node in component:
            for value, nbytes in node.sources.items():
                if nbytes == value.nbytes:
                    readers[value, node.level, node.kind][i] = None
    shared = [(key[0].nbytes, list(found)) for key, found in readers.items() if len(found) > 1]
    calls = [node.position for node in nodes if node.kind is None]
    parts = {i: _Part(components[i], calls) for i in {i for _, found in shared for i in found}}
    numbers = {components[i][0]: i for i in parts}
    for nbytes, found in sorted(shared, key=lambda item: -item[0]):
        allowed = max(nbytes, min(budget, _MAX_RATIO * nbytes))
        for i, j in itertools.pairwise(found):
            small, large = sorted((parts[i], parts[j]), key=lambda part: len(part.components))
            if small is not large and large.extra_with(small) <= allowed:
                large.absorb(small)
                parts.update({numbers[component[0]]: large for component in small.components})
