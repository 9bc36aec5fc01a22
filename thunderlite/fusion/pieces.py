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
# The length of a piece, where the flow of data allows. Storing and loading a few values takes
# about as long as 128 instructions, so a longer kernel gains little, and is slower to compile.
_SHORTEST, _LONGEST = 64, 128
# How many values may cross a cut.
_MAX_CROSSING = 4
# How many statements tell one point of a loop's body from another. No last piece is shorter.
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
    start, last = 0, len(steps) - _CONTEXT

    def rank(i: int) -> tuple[int, bool, list[str], int]:
        following = names[i : i + _CONTEXT]
        return crossing[i], following != names[start : start + _CONTEXT], following, -i

    while len(steps) - start > _LONGEST:
        places = (i for i in range(start + _SHORTEST, last + 1) if is_narrow[i])
        if (first := next(places, None)) is None:
            break
        window = range(first, min(start + _LONGEST, last) + 1)
        start = min((i for i in window if is_narrow[i]), key=rank, default=first)
        found.append(start)
    return found
