"""Lowerings of the matmuls that are quicker in a generated kernel than in cuBLAS.

With few rows, the time is that of reading the other matrix once. With some more and a small matrix,
it is that of a launch, which siblings and the work that follows can then share.
"""

from __future__ import annotations

from typing import Any

import torch

from thunderlite.ir import BoundSymbol
from thunderlite.ops import dtypes, prims
from thunderlite.ops.builder import Builder, Value, require
from thunderlite.ops.lowering import lowers

aten = torch.ops.aten

# With more rows, the arithmetic takes longer than the read unless tensor cores do it.
MAX_ROWS = 4
# Past one of these limits, cuBLAS measures quicker on tensor cores. See benchmarks/matmuls.py.
MAX_TILED_ROWS = 256
_MAX_TILED_LENGTH, _MAX_TILED_WEIGHT, _MAX_TILED_PRODUCTS = 4096, 1 << 22, 1 << 29
# Each shape is a kernel to compile. A smaller weight is read within the time of any launch, and
# belongs to no model whose steps are worth that.
MIN_WEIGHT = 1 << 16
# In a shorter sum, more time goes into adding up the lanes of a warp than into the products.
_MIN_LENGTH = 128

_MATMULS = (
    aten.mm.default,
    aten.addmm.default,
    aten.mv.default,
    aten.addmv.default,
    aten.bmm.default,
)


def is_matmul(op: BoundSymbol) -> bool:
    """Whether it runs one of the operators that are lowered here, for some arguments."""
    return any(inner.sym.fn in _MATMULS for inner in op.operators())


def _require_weight(x: Value, summed: int, other: int) -> None:
    """Its rows or its columns must move in accesses of 16 bytes."""
    meta, unit = x.proxy.meta, 16 // x.dtype.itemsize
    require(meta.is_static() and x.dtype in (*dtypes.HALVES, torch.float32))
    length, count = x.shape[summed], x.shape[other]
    require(length >= _MIN_LENGTH and count > MAX_ROWS and length * count >= MIN_WEIGHT)
    inner, outer = (summed, other) if meta.strides[summed] == 1 else (other, summed)
    require(meta.strides[inner] == 1 and meta.strides[outer] >= x.shape[inner])
    require(not (x.shape[inner] % unit or meta.strides[outer] % unit or meta.offset % unit))


def _require_small(x: Value, y: Value) -> None:
    (rows, length), weight = x.shape, y.shape[0] * y.shape[1]
    require(type(rows) is int and MAX_ROWS < rows <= MAX_TILED_ROWS and x.dtype in dtypes.HALVES)
    require(type(length) is int and length % 64 == 0 and length <= _MAX_TILED_LENGTH)
    require(weight <= _MAX_TILED_WEIGHT and rows * weight <= _MAX_TILED_PRODUCTS)


def needs_tensor_cores(prim: BoundSymbol) -> bool:
    return prim.sym is prims.dot and prim.output.shape[0] > MAX_ROWS


def _is_few(count: Any) -> bool:
    return type(count) is int and 0 < count <= MAX_ROWS


@lowers("mm.default")
def mm(b: Builder, x: Value, y: Value) -> Value:
    if _is_few(x.shape[0]):
        _require_weight(y, 0, 1)
        return prims.dot(x, y)
    if not _is_few(y.shape[1]):
        _require_weight(y, 0, 1)
        _require_small(x, y)
        return prims.dot(x, y)
    _require_weight(x, 1, 0)
    return prims.dot(y.permute((1, 0)), x.permute((1, 0))).permute((1, 0))


@lowers("mv.default")
def mv(b: Builder, matrix: Value, vector: Value) -> Value:
    _require_weight(matrix, 1, 0)
    row = vector.reshape((1, *vector.shape))
    return prims.dot(row, matrix.permute((1, 0))).reshape(matrix.shape[:1])


@lowers("bmm.default")
def bmm(b: Builder, x: Value, y: Value) -> Value:
    """`matmul` dispatches it for one weight, too, if the rows are a slice of a larger tensor."""
    (batch, rows, length), columns = x.shape, y.shape[2]
    require(_is_few(batch) and _is_few(rows) and _is_few(batch * rows))
    require(batch == 1 or y.proxy.strides[0] == 0)
    _require_weight(y, 1, 2)
    weight = prims.slice(y, 0, 0, 1, 1).reshape((length, columns))
    return prims.dot(x.reshape((batch * rows, length)), weight).reshape(b.output.shape)


def _with_bias(product: Value, bias: Value, dtype: torch.dtype, beta: Any, alpha: Any) -> Value:
    """The sum is rounded once."""
    require(bias.dtype == dtype and all(type(n) in (int, float) and n == 1 for n in (beta, alpha)))
    sizes = zip(bias.shape[::-1], product.shape[::-1])
    require(len(bias.shape) <= len(product.shape) and all(n in (1, own) for n, own in sizes))
    return product + bias.to(product.dtype)


@lowers("addmm.default")
def addmm(b: Builder, bias: Value, x: Value, y: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    return _with_bias(mm(b, x, y), bias, x.dtype, beta, alpha)


@lowers("addmv.default")
def addmv(b: Builder, bias: Value, x: Value, y: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    return _with_bias(mv(b, x, y), bias, x.dtype, beta, alpha)
