"""Chooses where to cut a region that is too long for one kernel.

Long regions come from unrolled loops. A cut depends on the statements around it and not on its
position, so a loop is cut at the same point of its body each time. The pieces are then equal, and
are compiled once.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

# A region up to this long stays whole.
MAX_WHOLE = 256
# The length of a piece, where the flow of data allows. Storing and loading a few values costs
# little next to this much work, and a kernel of twice the length takes twice as long to compile.
_SHORTEST, _LONGEST = 96, 160
_SHORTEST_LAST = 32
# How many values may cross a cut.
_MAX_CROSSING = 4
# How many statements tell one point of a loop's body from another.
_CONTEXT = 32


class Step(NamedTuple):
    """A statement of a region."""

    name: str
    # The size of its results, and the position of the last statement that needs it, or its own.
    nbytes: int
    last_use: int


def cuts(steps: Sequence[Step], max_bytes: int) -> list[int]:
    """The positions at which new pieces start. No value larger than `max_bytes` crosses a cut."""
    # Both hold the change from one position to the next.
    counts, totals = [0] * (len(steps) + 1), [0] * (len(steps) + 1)
    for position, (_, nbytes, last_use) in enumerate(steps):
        count = 1 if nbytes <= max_bytes else _MAX_CROSSING + 1
        counts[position + 1] += count
        counts[last_use + 1] -= count
        totals[position + 1] += nbytes
        totals[last_use + 1] -= nbytes
    is_narrow = [count <= _MAX_CROSSING for count in itertools.accumulate(counts)]
    crossing = list(itertools.accumulate(totals))
    names = [step.name for step in steps]
    found: list[int] = []
    start = 0
    while len(steps) - start > _LONGEST:
        window = [i for i in range(start + _SHORTEST, start + _LONGEST + 1) if is_narrow[i]]
        if window:
            start = min(window, key=lambda i: (crossing[i], names[max(i - _CONTEXT, 0) : i], -i))
        else:
            # Nothing crosses the end, so the search stops there at the latest.
            start = is_narrow.index(True, start + _LONGEST)
        if len(steps) - start >= _SHORTEST_LAST:
            found.append(start)
    return found
