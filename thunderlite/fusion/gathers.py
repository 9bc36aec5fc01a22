"""Turns the values of an index tensor into an index expression."""

from __future__ import annotations

from typing import NamedTuple

from thunderlite.fusion.index import Index, Indirect
from thunderlite.fusion.loops import Node, node
from thunderlite.ir import Size


class Located(NamedTuple):
    index: Index
    # What must be checked, even if nothing that is loaded depends on the index.
    checks: tuple[Node, ...]


def located(value: Node, size: Size) -> Located:
    """`value` as an index into a dimension of `size` elements."""
    check = node("check", value.dtype, value, data=size)
    return Located(Index.of(Indirect(check, size)), (check,))
