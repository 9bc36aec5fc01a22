"""Lowerings of batch norm and its backward.

In training these are the pure forms. `transforms/expansions.py` makes them out of the operators
that update running statistics in place.
"""

from __future__ import annotations

from typing import Any

import torch

from thunderlite.ops import prims
from thunderlite.ops.builder import Builder, Value, require
from thunderlite.ops.lowering import lowers
from thunderlite.ops.norm_gradients import statistic, with_gradient
from thunderlite.ops.norms import affine, floats, per_channel
from thunderlite.ops.reductions import Dims, count, mean


def _all_but_channels(x: Value) -> Dims:
    return (0, *range(2, x.ndim))


@lowers("_native_batch_norm_legit_no_training")
def in_inference(
    b: Builder, x: Value, weight: Any, bias: Any, center: Any, variance: Any, _: Any, eps: Any
) -> list[Value]:
    require(center is not None and variance is not None)
    x, shape = floats(x), per_channel(x, weight, bias, center, variance)
    center, scale = center.to(x.dtype), prims.rsqrt(variance.to(x.dtype) + eps)
    y = affine((x - center.reshape(shape)) * scale.reshape(shape), weight, bias, shape)
    # What is saved for the backward pass is empty on some devices.
    saved = zip(b.output[1:], (center, scale, scale))
    return [y, *(b.full(t.shape, 0, t.dtype) if 0 in t.shape else value for t, value in saved)]


@lowers("native_batch_norm", "cudnn_batch_norm")
def batch_norm(b: Builder, *args: Any) -> list[Value]:
    *tensors, training, momentum, eps = args
    require(not training)
    return in_inference(b, *[*tensors, momentum, eps])


def _moments(x: Value) -> tuple[Value, Value]:
    """The mean and the biased variance of each channel, in float64.

    A channel is too large to stay in a cache, so a second pass would read all of it again. Squares
    of float32 numbers are exact in float64, and what cancels in their mean is less than the
    rounding of the inputs.
    """
    dims = _all_but_channels(x)
    if x.dtype == torch.float64:
        deviation = x - (center := mean(x, dims))
        return center, mean(deviation * deviation, dims)
    # The mean may be worked out again for each element, where a division in float64 would show.
    wide, share = x.to(torch.float64), 1 / x.builder.full((), count(x, dims), torch.float64)
    center = prims.sum(wide, dims) * share
    return center, prims.maximum(prims.sum(wide * wide, dims) * share - center * center, 0)


def _in_training(x: Value, weight: Any, bias: Any, eps: Any) -> tuple[Value, ...]:
    """The result, and the mean, the scale and the variance of each channel."""
    require(0 not in x.shape)
    x, shape = floats(x), per_channel(x, weight, bias)
    center, variance = (t.reshape(shape[:1]) for t in _moments(x))
    spread = variance + eps
    scale = prims.where(spread.eq(0), 0, 1 / prims.sqrt(spread)).to(x.dtype)
    center = center.to(x.dtype)
    factor = affine(scale.reshape(shape), weight, None, shape)
    return affine((x - center.reshape(shape)) * factor, None, bias, shape), center, scale, variance


@lowers("_native_batch_norm_legit.no_stats")
def without_statistics(b: Builder, x: Value, *rest: Any) -> tuple[Value, ...]:
    weight, bias, training, _, eps = rest
    require(training)
    return _in_training(x, weight, bias, eps)[:3]


@lowers("_native_batch_norm_legit_functional")
def with_statistics(b: Builder, x: Value, *rest: Any) -> tuple[Value, ...]:
    weight, bias, running_mean, running_variance, training, momentum, eps = rest
    require(training)
    per_channel(x, running_mean, running_variance)
    y, center, scale, variance = _in_training(x, weight, bias, eps)
    size = b.full((), count(x, _all_but_channels(x)), variance.dtype)
    rate = b.full((), momentum, center.dtype)

    def moved(old: Value, new: Value) -> Value:
        return old.to(rate.dtype) * (1 - rate) + new.to(rate.dtype) * rate

    unbiased = variance * (size / (size - 1))
    return y, center, scale, moved(running_mean, center), moved(running_variance, unbiased)


@lowers("native_batch_norm_backward")
def backward(b: Builder, grad: Value, x: Value, *rest: Any) -> tuple[Value, ...]:
    weight, running_mean, running_variance, center, scale, training, eps, _ = rest
    (grad, x), shape, dims = with_gradient(grad, x), per_channel(x, weight), _all_but_channels(x)
    if training:
        center, scale = statistic(center, x, shape), statistic(scale, x, shape)
    else:
        center = statistic(running_mean, x, shape)
        scale = prims.rsqrt(statistic(running_variance, x, shape) + eps)
    deviation = x - center
    of_weight, of_bias = prims.sum(grad * deviation, dims) * scale, prims.sum(grad, dims)
    if training:
        share = 1 / b.full((), count(x, dims), x.dtype)
        grad = grad - of_bias * share - deviation * (of_weight * scale * share)
    of_input = grad * affine(scale, weight, None, shape)
    return of_input, of_weight.reshape(shape[:1]), of_bias.reshape(shape[:1])


@lowers("cudnn_batch_norm_backward")
def cudnn_backward(b: Builder, x: Value, grad: Value, *rest: Any) -> tuple[Value, ...]:
    # What cuDNN calls the saved variance is the scale. Its reserve holds nothing that is needed.
    *tensors, eps, _ = rest
    return backward(b, grad, x, *tensors, True, eps, None)
