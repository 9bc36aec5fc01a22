"""Lowerings of reductions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunderlite.ir import Size, sizes
from thunderlite.ops import dtypes, prims
from thunderlite.ops.builder import Builder, Value, require
from thunderlite.ops.lowering import lowers

Dims = tuple[int, ...]


def reduced_dims(x: Value, dim: int | Sequence[int] | None) -> Dims:
    """None and the empty list both stand for all dimensions."""
    listed = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    dims = sorted(map(x.axis, listed))
    require(len(set(dims)) == len(dims))
    return tuple(dims) if x.ndim else ()


def count(x: Value, dims: Dims) -> Size:
    return sizes.numel(x.shape[d] for d in dims)


def widened(x: Value) -> Value:
    """`x` in a dtype that reductions accept."""
    if x.dtype.itemsize >= 4:
        return x
    return x.to(torch.float32 if x.dtype.is_floating_point else torch.int32)


def mean(x: Value, dims: Dims) -> Value:
    return prims.sum(x, dims) / count(x, dims)


def quick_mean(x: Value, dims: Dims) -> Value:
    """With no division for a whole row to wait for. The last bit may be off."""
    total = count(x, dims)
    return prims.sum(x, dims) * (1 / total) if type(total) is int else mean(x, dims)


def _nonempty(x: Value, dims: Dims) -> Value:
    """For reductions that raise when there is nothing to reduce."""
    require(
        all(x.shape[d] > 0 if type(x.shape[d]) is int else x.shape[d].is_positive for d in dims)
    )
    return widened(x)


def _reduction(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register `formula(b, x, dims)` for operators that take `(x, dim, keepdim, *, dtype)`."""

    def register(formula: Callable[..., Any]) -> Callable[..., Any]:
        @lowers(*names)
        def rule(b: Builder, x: Value, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
            return _shaped(b, formula(b, x, reduced_dims(x, dim)))

        return formula

    return register


def _shaped(b: Builder, result: Any) -> Any:
    if isinstance(result, Value):
        return result.reshape(b.output.shape)
    return [value.reshape(t.shape) for value, t in zip(result, b.output)]


@_reduction("sum.default", "sum.dim_IntList")
def _sum(b: Builder, x: Value, dims: Dims) -> Value:
    return prims.sum(widened(x.to(b.output.dtype)), dims)


@_reduction("nansum.default")
def _nansum(b: Builder, x: Value, dims: Dims) -> Value:
    require(x.dtype.is_floating_point and b.output.dtype.is_floating_point)
    x = widened(x.to(b.output.dtype))
    return prims.sum(prims.where(x.ne(x), 0, x), dims)


@_reduction("count_nonzero")
def _count_nonzero(b: Builder, x: Value, dims: Dims) -> Value:
    return prims.sum(x.to(torch.bool).to(torch.int64), dims)


@_reduction("prod.default", "prod.dim_int")
def _prod(b: Builder, x: Value, dims: Dims) -> Value:
    require(b.output.dtype != torch.bool)
    return prims.prod(widened(x.to(b.output.dtype)), dims)


@_reduction("mean.default", "mean.dim")
def _mean(b: Builder, x: Value, dims: Dims) -> Value:
    require(b.output.dtype.is_floating_point)
    # Only the CPU takes the mean of values that it has not yet rounded to a 16-bit result's dtype.
    dtype = dtypes.computed_in(b.output.dtype) if b.device.type == "cpu" else b.output.dtype
    return mean(widened(x.to(dtype)), dims)


@_reduction("amax", "max.default")
def _amax(b: Builder, x: Value, dims: Dims) -> Value:
    return prims.amax(_nonempty(x, dims), dims)


@_reduction("amin", "min.default")
def _amin(b: Builder, x: Value, dims: Dims) -> Value:
    return prims.amin(_nonempty(x, dims), dims)


@_reduction("aminmax.default")
def _aminmax(b: Builder, x: Value, dims: Dims) -> tuple[Value, Value]:
    return _amin(b, x, dims), _amax(b, x, dims)


def _extreme(b: Builder, prim: Callable[..., Value], x: Value, dims: Dims) -> tuple[Value, Value]:
    """The largest or smallest value and its first position. NaN beats every number."""
    x, total = _nonempty(x, dims), count(x, dims)
    best = prim(x, dims)
    positions = b.iota(total).reshape([n if d in dims else 1 for d, n in enumerate(x.shape)])
    if type(total) is int and dtypes.fits(total, torch.int32):
        positions = positions.to(torch.int32)
    return best, prims.amin(prims.where(x.eq(best) | x.ne(x), positions, total), dims)


_reduction("max.dim")(lambda b, x, dims: _extreme(b, prims.amax, x, dims))
_reduction("min.dim")(lambda b, x, dims: _extreme(b, prims.amin, x, dims))
_reduction("argmax")(lambda b, x, dims: _extreme(b, prims.amax, x, dims)[1])
_reduction("argmin")(lambda b, x, dims: _extreme(b, prims.amin, x, dims)[1])


@lowers("any.default", "any.dim", "any.dims")
def _any(b: Builder, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    dims = () if dim == [] else reduced_dims(x, dim)
    return _shaped(b, prims.amax(widened(x.to(torch.bool)), dims) > 0)


@lowers("all.default", "all.dim", "all.dims")
def _all(b: Builder, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return ~_any(b, ~x.to(torch.bool), dim)


def _moments(b: Builder, x: Value, dim: Any, correction: Any) -> tuple[Value, Value]:
    """The variance, from a second pass so that a large mean does not cancel it, and the mean."""
    dims, correction = reduced_dims(x, dim), 1 if correction is None else correction
    require(x.dtype.is_floating_point and type(correction) in (int, float))
    x = widened(x)
    center = mean(x, dims)
    deviation = x - center
    freedom = prims.maximum(b.full((), count(x, dims), x.dtype) - correction, 0)
    return prims.sum(deviation * deviation, dims) / freedom, center


def _spread(name: str, finish: Callable[[Value, Value], Any]) -> None:
    @lowers(f"{name}.correction")
    def rule(b: Builder, x: Value, dim: Any = None, correction: Any = None, **_: Any) -> Any:
        return _shaped(b, finish(*_moments(b, x, dim, correction)))


_spread("var", lambda variance, center: variance)
_spread("std", lambda variance, center: prims.sqrt(variance))
_spread("var_mean", lambda variance, center: (variance, center))
_spread("std_mean", lambda variance, center: (prims.sqrt(variance), center))


@lowers("linalg_vector_norm")
def vector_norm(
    b: Builder, x: Value, order: Any = 2, dim: Any = None, keepdim: bool = False, **_: Any
) -> Value:
    require(x.dtype.is_floating_point and type(order) in (int, float))
    dims, x = reduced_dims(x, dim), widened(x.to(b.output.dtype))
    if order < 0 or order == math.inf:
        _nonempty(x, dims)
    if order == 0:
        norm = prims.sum(x.ne(0).to(x.dtype), dims)
    elif order == 1 or count(x, dims) == 1:
        norm = prims.sum(prims.abs(x), dims)
    elif order == 2:
        norm = prims.sqrt(prims.sum(x * x, dims))
    elif math.isinf(order):
        norm = (prims.amax if order > 0 else prims.amin)(prims.abs(x), dims)
    else:
        norm = prims.pow(prims.sum(prims.pow(prims.abs(x), order), dims), 1 / order)
    return _shaped(b, norm)


def _all_but(x: Value, dim: int) -> Dims:
    # Eager's kernels know only these two.
    require(x.dtype.is_floating_point and x.ndim > 0 and dim in (0, x.ndim - 1))
    return tuple(d for d in range(x.ndim) if d != dim)


def _per_slice(x: Value, dim: int, each: Value) -> Value:
    require(sizes.numel(each.shape) == x.shape[dim])
    return widened(each).reshape([n if d == dim else 1 for d, n in enumerate(x.shape)])


@lowers("_weight_norm_interface.default")
def weight_norm(b: Builder, x: Value, gain: Value, dim: int = 0) -> Any:
    dims, wide = _all_but(x, dim), widened(x)
    require(gain.dtype == x.dtype)
    norm = prims.sqrt(prims.sum(wide * wide, dims))
    return _shaped(b, (_per_slice(x, dim, gain) * wide * (1 / norm), norm))


@lowers("_weight_norm_interface_backward")
def weight_norm_backward(
    b: Builder, grad: Value, x: Value, gain: Value, norm: Value, dim: int
) -> Any:
    require(grad.dtype == x.dtype == gain.dtype and grad.shape == x.shape)
    dims, x, grad = _all_but(x, dim), widened(x), widened(grad)
    inverse, along = 1 / _per_slice(x, dim, norm), prims.sum(grad * x, dims)
    across = inverse * grad - inverse * inverse * inverse * x * along
    return _shaped(b, (_per_slice(x, dim, gain) * across, along * inverse))


@_reduction("logsumexp.default")
def _logsumexp(b: Builder, x: Value, dims: Dims) -> Value:
    x = widened(x.to(b.output.dtype))
    peak = prims.amax(x, dims)
    peak = prims.where(prims.abs(peak).eq(math.inf), 0, peak)
    return prims.log(prims.sum(prims.quick_exp(x - peak), dims)) + peak
