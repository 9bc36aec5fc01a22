"""Tells which Python numbers and strings keep changing, such as a step counter."""

from __future__ import annotations

from typing import Any

# The name of a read, and how many reads of that name came before it in the call.
Place = tuple[str, int]

# Two values are often two modes, each worth its own constants. A third suggests many more.
_VALUES_TO_CHANGE = 3


class History:
    """The values that the captures of one function have read."""

    def __init__(self) -> None:
        self._values: dict[Place, set[Any]] = {}

    def keeps_changing(self, place: Place, value: Any) -> bool:
        values = self._values.setdefault(place, set())
        if len(values) < _VALUES_TO_CHANGE:
            values.add(value if value == value else None)
        return len(values) >= _VALUES_TO_CHANGE
