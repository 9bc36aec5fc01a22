"""Lowerings of softmax and of the normalization layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from thunderlite.ir import Size, sizes
from thunderlite.ops import prims
from thunderlite.ops.builder import Builder, Value, require
from thunderlite.ops.lowering import lowers
from thunderlite.ops.reductions import Dims, mean, quick_mean, reduced_dims, widened


def floats(x: Value) -> Value:
    require(x.dtype.is_floating_point)
    return widened(x)


def _softmax(x: Value, dims: Dims) -> tuple[Value, Value]:
    peak = prims.amax(x, dims)
    weights = prims.quick_exp(x - peak)
    return weights * (1 / prims.sum(weights, dims)), peak


@lowers("_softmax")
def softmax(b: Builder, x: Value, dim: int, half_to_float: bool) -> Value:
    return _softmax(floats(x), reduced_dims(x, dim))[0]


@lowers("_safe_softmax")
def safe_softmax(b: Builder, x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    result, peak = _softmax(floats(x.to(b.output.dtype)), reduced_dims(x, dim))
    return prims.where(peak.eq(-math.inf), 0, result)


@lowers("_log_softmax")
def log_softmax(b: Builder, x: Value, dim: int, half_to_float: bool) -> Value:
    x, dims = floats(x), reduced_dims(x, dim)
    shifted = x - prims.amax(x, dims)
    return shifted - prims.log(prims.sum(prims.quick_exp(shifted), dims))


def affine(x: Value, weight: Value | None, bias: Value | None, shape: Sequence[Size]) -> Value:
    if weight is not None:
        x = x * weight.to(x.dtype).reshape(shape)
    return x if bias is None else x + bias.to(x.dtype).reshape(shape)


def _standardized(x: Value, dims: Dims, eps: Any) -> tuple[Value, Value, Value]:
    require(0 not in x.shape)
    center = mean(x, dims)
    deviation = x - center
    scale = prims.rsqrt(quick_mean(deviation * deviation, dims) + eps)
    return deviation * scale, center, scale


def trailing(x: Value, shape: Sequence[Size], *parameters: Value | None) -> Dims:
    require(shape and x.shape[-len(shape) :] == tuple(shape))
    require(all(p is None or p.shape == tuple(shape) for p in parameters))
    return tuple(range(x.ndim - len(shape), x.ndim))


def per_channel(x: Value, *parameters: Value | None) -> tuple[Size, ...]:
    require(x.ndim >= 2 and all(p is None or p.shape == x.shape[1:2] for p in parameters))
    return (x.shape[1], *[1] * (x.ndim - 2))


@lowers("native_layer_norm")
def layer_norm(
    b: Builder, x: Value, shape: Sequence[Size], weight: Any, bias: Any, eps: Any
) -> tuple[Value, ...]:
    y, center, scale = _standardized(floats(x), trailing(x, shape, weight, bias), eps)
    return affine(y, weight, bias, shape), center, scale


@lowers("_fused_rms_norm")
def rms_norm(
    b: Builder, x: Value, shape: Sequence[Size], weight: Any = None, eps: Any = None
) -> tuple[Value, ...]:
    require(0 not in x.shape)
    x = floats(x)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    scale = prims.rsqrt(quick_mean(x * x, trailing(x, shape, weight)) + eps)
    require(sizes.numel(scale.shape) == b.output[1].numel())
    return affine(x * scale, weight, None, shape), scale.reshape(b.output[1].shape)


@lowers("native_group_norm")
def group_norm(b: Builder, x: Value, weight: Any, bias: Any, *rest: Any) -> tuple[Value, ...]:
    batch, channels, pixels, groups, eps = rest
    require(type(channels) is int and type(groups) is int and channels % groups == 0)
    grouped = floats(x).reshape((batch, groups, channels // groups, pixels))
    y, center, scale = _standardized(grouped, (2, 3), eps)
    y = affine(y.reshape(x.shape), weight, bias, per_channel(x, weight, bias))
    return y, center.reshape((batch, groups)), scale.reshape((batch, groups))
