"""Lowerings of padding that repeats elements: by reflection, or by replication of the edge.

The backward folds the margins back, so nothing is scattered and results repeat.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from thunderlite.ir import Size
from thunderlite.ops import prims
from thunderlite.ops.builder import Builder, Value, require
from thunderlite.ops.indexing import take
from thunderlite.ops.lowering import lowers
from thunderlite.ops.norms import floats
from thunderlite.ops.shapes import narrow, padded

# A backward that would load more for each element is left to PyTorch.
_MAX_TAPS = 27


def _margins(x: Value, padding: Sequence[Size]) -> Iterator[tuple[int, int, int, int]]:
    """For each padded dimension: which, its size, and the margins before and after it."""
    require(0 not in x.shape and all(type(p) is int for p in padding))
    for i, (before, after) in enumerate(zip(padding[::2], padding[1::2])):
        dim = x.ndim - 1 - i
        require(type(x.shape[dim]) is int)
        if before or after:
            yield dim, x.shape[dim], before, after


def _reflected(at: Value, size: int, margin: int) -> Value:
    require(margin < size)
    return (size - 1) - prims.abs((size - 1) - prims.abs(at))


def _clamped(at: Value, size: int, margin: int) -> Value:
    return prims.minimum(prims.maximum(at, 0), size - 1)


def _pad(source: Callable[..., Value], b: Builder, x: Value, padding: Sequence[Size]) -> Value:
    require(x.dtype != torch.bool)
    for dim, size, before, after in _margins(x, padding):
        at = b.iota(before + size + after) - before
        x = take(x, [dim], [source(at, size, max(before, after))], dim)
    return x


# From a gradient and its margins to pieces of it, each with the position that it is added at.
Pieces = list[tuple[Value, int]]


def _mirrors(grad: Value, dim: int, size: int, before: int, after: int) -> Pieces:
    require(max(before, after) < size)
    ends = (0, before, 1), (before + size, after, size - 1 - after)
    return [(prims.flip(narrow(grad, dim, i, n), (dim,)), at) for i, n, at in ends if n]


def _edges(grad: Value, dim: int, size: int, before: int, after: int) -> Pieces:
    require(before + after < _MAX_TAPS)
    places = [(i, 0) for i in range(before)] + [(before + size + i, size - 1) for i in range(after)]
    return [(narrow(grad, dim, i, 1), at) for i, at in places]


def _fold(
    pieces_of: Callable[..., Pieces], b: Builder, grad: Value, x: Value, padding: Sequence[Size]
) -> Value:
    require(grad.dtype == x.dtype and grad.ndim == x.ndim)
    grad, taps = floats(grad), 1
    for dim, size, before, after in _margins(x, padding):
        require(min(before, after) >= 0 and grad.shape[dim] == before + size + after)
        pieces = pieces_of(grad, dim, size, before, after)
        taps *= 1 + len(pieces)
        require(taps <= _MAX_TAPS)
        terms = (padded(piece, dim, at, size - at - piece.shape[dim]) for piece, at in pieces)
        grad = sum(terms, narrow(grad, dim, before, size))
    return grad


for _kind, _source, _pieces in (
    ("reflection", _reflected, _mirrors),
    ("replication", _clamped, _edges),
):
    _names = [f"{_kind}_pad{rank}d" for rank in (1, 2, 3)]
    lowers(*_names)(functools.partial(_pad, _source))
    lowers(*(f"{name}_backward" for name in _names))(functools.partial(_fold, _pieces))
