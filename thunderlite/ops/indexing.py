"""Lowerings of gathers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from thunderlite.ir import Size, sizes
from thunderlite.ops import prims
from thunderlite.ops.builder import Builder, Value, broadcast_shapes, require
from thunderlite.ops.lowering import lowers


def _positions(b: Builder, x: Value, indices: Value) -> Value:
    # With nothing to read or to write, no kernel would run to find a bad index.
    require(0 not in x.shape and 0 not in b.output.shape)
    require(indices.dtype in (torch.int32, torch.int64))
    return indices.to(torch.int64)


def from_front(indices: Value, size: Size) -> Value:
    """For the operators in which a negative index counts from the end."""
    return prims.where(indices < 0, indices + size, indices)


def take(x: Value, dims: Sequence[int], indices: list[Value], place: int) -> Value:
    """Index `dims` of `x`, and put the dimensions of the indices at `place` among the others."""
    taken = prims.index(x.permute([*dims, *(d for d in range(x.ndim) if d not in dims)]), indices)
    new, kept = range(indices[0].ndim), range(indices[0].ndim, taken.ndim)
    return taken.permute([*kept[:place], *new, *kept[place:]])


@lowers("embedding")
def embedding(b: Builder, table: Value, indices: Value, *_: Any) -> Value:
    require(table.ndim == 2)
    return prims.index(table, [_positions(b, table, indices)])


@lowers("index_select.default")
def index_select(b: Builder, x: Value, dim: int, indices: Value) -> Value:
    require(x.ndim > 0 and indices.ndim <= 1)
    indices = _positions(b, x, indices).reshape(indices.shape or (1,))
    return take(x, [x.axis(dim)], [indices], x.axis(dim))


@lowers("gather.default")
def gather(b: Builder, x: Value, dim: int, indices: Value, sparse_grad: bool = False) -> Value:
    dim, indices = x.axis(dim), _positions(b, x, indices)
    x, indices = x.reshape(x.shape or (1,)), indices.reshape(indices.shape or (1,))
    require(x.ndim == indices.ndim)
    for d, (have, need) in enumerate(zip(x.shape, indices.shape)):
        require(d == dim or have == need or (type(have) is type(need) is int and need < have))
    return prims.gather(x, dim, indices).reshape(b.output.shape)


@lowers("take.default")
def take_flat(b: Builder, x: Value, indices: Value) -> Value:
    require(indices.dtype == torch.int64)
    return index(b, x.reshape([sizes.numel(x.shape)]), [indices])


@lowers("index.Tensor", "_unsafe_index.Tensor")
def index(b: Builder, x: Value, indices: Sequence[Value | None]) -> Value:
    given = {d: _positions(b, x, i) for d, i in enumerate(indices) if i is not None}
    require(given)
    shape, dims = broadcast_shapes([i.shape for i in given.values()]), list(given)
    wrapped = [from_front(i, x.shape[d]).expand(shape) for d, i in given.items()]
    adjacent = dims[-1] - dims[0] == len(dims) - 1
    return take(x, dims, wrapped, dims[0] if adjacent else 0)
