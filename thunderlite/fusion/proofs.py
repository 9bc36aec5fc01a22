"""What can be proved about sizes. A "no" means only that no proof was found."""

from __future__ import annotations

import functools

import sympy

from thunderlite.ir import Size, sizes


def normal(size: Size) -> Size:
    """One spelling for equal polynomials."""
    return size if type(size) is int else _expanded(size)


def at_most(a: Size, b: Size) -> bool:
    gap = normal(b - a)
    return gap >= 0 if type(gap) is int else bool(gap.is_nonnegative)


def quotient(a: Size, b: Size) -> Size | None:
    """`a / b`, if that is always an integer."""
    if type(a) is int and type(b) is int:
        return a // b if b and a % b == 0 else None
    return _symbolic_quotient(a, b)


def floor_quotient(a: Size, b: Size) -> Size:
    if type(a) is int and type(b) is int:
        return a // b
    if (exact := quotient(a, b)) is not None:
        return exact
    above = quotient(normal(a + 1), b)
    return sizes.plain(sizes.FloorDiv(a, b)) if above is None else normal(above - 1)


@functools.lru_cache(4096)
def _expanded(size: Size) -> Size:
    return sizes.plain(sympy.expand(size))


@functools.lru_cache(4096)
def _symbolic_quotient(a: Size, b: Size) -> Size | None:
    if b == 0:
        return None
    ratio = sympy.cancel(sympy.sympify(a) / b)
    return normal(ratio) if sympy.denom(ratio) == 1 and ratio.is_integer else None
