"""Lowerings of the backward operators of softmax and of layer, RMS and group norm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from thunderlite.ir import Size, sizes
from thunderlite.ops import prims
from thunderlite.ops.builder import Builder, Value, require
from thunderlite.ops.lowering import lowers
from thunderlite.ops.norms import affine, floats, per_channel, trailing
from thunderlite.ops.reductions import Dims, quick_mean, reduced_dims


def with_gradient(grad: Value, x: Value) -> tuple[Value, Value]:
    """Both in the dtype that the arithmetic uses."""
    require(grad.shape == x.shape and 0 not in x.shape)
    x = floats(x)
    return floats(grad).to(x.dtype), x


def statistic(saved: Value | None, like: Value, shape: Sequence[Size]) -> Value:
    """A mean or a scale from the forward pass, in `shape` and in the dtype of `like`."""
    require(saved is not None and sizes.numel(saved.shape) == sizes.numel(shape))
    assert saved is not None
    return saved.to(like.dtype).reshape(shape)


@lowers("_softmax_backward_data")
def softmax_backward(b: Builder, grad: Value, y: Value, dim: int, input_dtype: Any) -> Value:
    grad, y = with_gradient(grad, y)
    return y * (grad - prims.sum(grad * y, reduced_dims(y, dim)))


@lowers("_log_softmax_backward_data")
def log_softmax_backward(b: Builder, grad: Value, y: Value, dim: int, input_dtype: Any) -> Value:
    grad, y = with_gradient(grad, y)
    return grad - prims.quick_exp(y) * prims.sum(grad, reduced_dims(y, dim))


def _per_row(saved: Value, x: Value, dims: Dims) -> Value:
    return statistic(saved, x, (*x.shape[: dims[0]], *[1] * len(dims)))


def _over_rows(x: Value, dims: Dims) -> Value:
    return prims.sum(x, tuple(range(dims[0]))).reshape(x.shape[dims[0] :])


@lowers("native_layer_norm_backward")
def layer_norm_backward(b: Builder, grad: Value, x: Value, *rest: Any) -> tuple[Value, ...]:
    shape, center, scale, weight, bias, _ = rest
    (grad, x), dims = with_gradient(grad, x), trailing(x, shape, weight, bias)
    scale = _per_row(scale, x, dims)
    normal, weighted = (x - _per_row(center, x, dims)) * scale, affine(grad, weight, None, shape)
    along = quick_mean(weighted * normal, dims)
    of_input = (weighted - quick_mean(weighted, dims) - normal * along) * scale
    return of_input, _over_rows(grad * normal, dims), _over_rows(grad, dims)


@lowers("_fused_rms_norm_backward")
def rms_norm_backward(b: Builder, grad: Value, x: Value, *rest: Any) -> tuple[Value, ...]:
    shape, scale, weight, _ = rest
    (grad, x), dims = with_gradient(grad, x), trailing(x, shape, weight)
    scale = _per_row(scale, x, dims)
    normal, weighted = x * scale, affine(grad, weight, None, shape)
    of_input = (weighted - normal * quick_mean(weighted * normal, dims)) * scale
    return of_input, _over_rows(grad * normal, dims)


@lowers("native_group_norm_backward")
def group_norm_backward(b: Builder, grad: Value, x: Value, *rest: Any) -> tuple[Value, ...]:
    center, scale, weight, batch, channels, pixels, groups, _ = rest
    require(type(channels) is int and type(groups) is int and channels % groups == 0)
    per_channel(x, weight)
    width, shape = channels // groups, x.shape
    require(sizes.numel(shape) == batch * channels * pixels)
    grad, x = (t.reshape((batch, groups, width, pixels)) for t in with_gradient(grad, x))
    center, scale = (statistic(t, x, (batch, groups, 1, 1)) for t in (center, scale))
    normal = (x - center) * scale

    def weighted(t: Value) -> Value:
        return affine(t, weight, None, (groups, width, 1))

    # One pass over the pixels serves all three results.
    sums = prims.sum(grad * normal, (3,)), prims.sum(grad, (3,))
    along, shift = (prims.sum(weighted(t), (2,)) / (width * pixels) for t in sums)
    of_input = (weighted(grad) - shift - normal * along) * scale
    return of_input.reshape(shape), *(prims.sum(t, (0,)).reshape((channels,)) for t in sums)
