"""Lowerings of loss functions and their backward operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from thunderlite.ir import Size, sizes
from thunderlite.ops import prims
from thunderlite.ops.activations import log_sigmoid
from thunderlite.ops.builder import Builder, Value, require
from thunderlite.ops.lowering import lowers
from thunderlite.ops.norms import floats
from thunderlite.ops.pointwise import operand
from thunderlite.ops.shapes import positions, resized

_NONE, _MEAN, _SUM = range(3)
# Up to this many terms, the launch is all that a loss costs, in any dtype and on any card.
_FEW_TERMS = 1 << 12


def _total(x: Value) -> Value:
    return prims.sum(x, tuple(range(x.ndim))).reshape(())


# Negative log likelihood. The classes are dimension 1.


def _classes(x: Value, target: Value, ignore_index: Size) -> tuple[Value, Value]:
    """Which targets count, and the targets with 0 for the others. Dimension 1 has size 1."""
    # For a lone sample that is ignored, the devices disagree.
    require(x.ndim >= 2 and 0 not in x.shape and target.shape == (x.shape[0], *x.shape[2:]))
    require(target.dtype == torch.int64 or (target.dtype == torch.uint8 and x.ndim == 2))
    target = target.to(torch.int64).reshape(resized(x, 1, 1))
    counts = target.ne(ignore_index)
    return counts, prims.where(counts, target, 0)


def _class_weights(x: Value, weight: Value, classes: Value) -> Value:
    require(weight.shape == x.shape[1:2] and weight.dtype == x.dtype)
    return floats(prims.index(weight, [classes]))


@lowers("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    b: Builder, x: Value, target: Value, weight: Any, reduction: int, ignore_index: Size
) -> tuple[Value, Value]:
    counts, classes = _classes(x, target, ignore_index)
    losses = -floats(prims.gather(x, 1, classes))
    if weight is None:
        weights = counts.to(losses.dtype)
    else:
        weights = prims.where(counts, _class_weights(x, weight, classes), 0)
        losses = losses * weights
    losses = prims.where(counts, losses, 0)
    if reduction == _NONE:
        return losses.reshape(target.shape), b.full((), 0, losses.dtype)
    loss, total_weight = _total(losses), _total(weights)
    return loss / total_weight if reduction == _MEAN else loss, total_weight


@lowers("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(b: Builder, grad: Value, x: Value, target: Value, *rest: Any) -> Value:
    weight, reduction, ignore_index, total_weight = rest
    counts, classes = _classes(x, target, ignore_index)
    require(grad.shape == target.shape if reduction == _NONE else sizes.numel(grad.shape) == 1)
    slope = -floats(grad).reshape(classes.shape if reduction == _NONE else ())
    if reduction == _MEAN:
        slope = slope / total_weight.to(slope.dtype).reshape(())
    if weight is not None:
        slope = slope * _class_weights(x, weight, classes).to(slope.dtype)
    # The loss itself may be unused, so looking each class up checks it here too.
    columns, checked = positions(b, x.shape, 1), prims.index(b.iota(x.shape[1]), [classes])
    slope = prims.where(counts, slope, 0).to(b.output.dtype)
    return prims.where(columns.eq(checked.to(columns.dtype)), slope, 0)


# Losses that compare element with element


def _operands(b: Builder, *tensors: Value) -> list[Value]:
    """Eager's kernels differ on mixed dtypes and on empty tensors, so those are declined."""
    require(b.output.dtype.is_floating_point)
    require(all(t.dtype == b.output.dtype and 0 not in t.shape for t in tensors))
    return list(map(floats, tensors))


def _reduced(losses: Value, reduction: int) -> Value:
    if reduction == _NONE:
        return losses
    return _total(losses) / sizes.numel(losses.shape) if reduction == _MEAN else _total(losses)


def _shared_out(grad: Value, x: Value, reduction: int) -> Value:
    return grad / sizes.numel(x.shape) if reduction == _MEAN else grad


def _of_difference(name: str, loss: Callable[..., Value], slope: Callable[..., Value]) -> None:
    """Register a loss that is a function of `x - target` and perhaps of a positive width."""

    def widths(b: Builder, given: tuple[Any, ...]) -> list[Value]:
        require(all(type(width) in (int, float) and width > 0 for width in given))
        return [operand(b, width, b.output.dtype, rounded=False) for width in given]

    @lowers(name)
    def forward(b: Builder, x: Value, target: Value, reduction: int = _MEAN, *width: Any) -> Value:
        x, target = _operands(b, x, target)
        return _reduced(loss(x - target, *widths(b, width)), reduction)

    @lowers(f"{name}_backward")
    def backward(b: Builder, grad: Value, x: Value, target: Value, *rest: Any) -> Value:
        grad, x, target = _operands(b, grad, x, target)
        return slope(x - target, *widths(b, rest[1:])) * _shared_out(grad, x, rest[0])


def _huber(error: Value, delta: Any = 1.0) -> Value:
    size = prims.abs(error)
    return prims.where(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta))


def _huber_slope(error: Value, delta: Value) -> Value:
    return prims.minimum(prims.maximum(error, -delta), delta)


def _smooth_l1(error: Value, beta: Any = 1.0) -> Value:
    size = prims.abs(error)
    return prims.where(size < beta, 0.5 * size * size / beta, size - 0.5 * beta)


_of_difference("mse_loss", lambda error: error * error, lambda error: 2 * error)
_of_difference("huber_loss", _huber, _huber_slope)
_of_difference("smooth_l1_loss", _smooth_l1, lambda error, beta: _huber_slope(error, beta) / beta)


def _weighted(b: Builder, x: Value, weight: Value | None) -> Value:
    return x if weight is None else x * _operands(b, weight)[0].to(x.dtype).expand(x.shape)


@lowers("binary_cross_entropy")
def binary_cross_entropy(
    b: Builder, x: Value, target: Value, weight: Any = None, reduction: int = _MEAN
) -> Value:
    require(x.shape == target.shape)
    x, target = _operands(b, x, target)
    # Eager refuses what is no probability. Here that is an index out of range.
    is_valid = (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)
    one = prims.index(b.full((1,), 1, x.dtype), [(~is_valid).to(torch.int64)])
    yes, no = prims.maximum(prims.log(x), -100), prims.maximum(prims.log1p(-x), -100)
    return _reduced(_weighted(b, (target - one) * no - target * yes, weight), reduction)


@lowers("binary_cross_entropy_backward")
def binary_cross_entropy_backward(
    b: Builder, grad: Value, x: Value, target: Value, weight: Any = None, reduction: int = _MEAN
) -> Value:
    require(x.shape == target.shape)
    grad, x, target = _operands(b, grad, x, target)
    # The floor is a float32 number in every dtype.
    floor = b.full((), 1e-12, torch.float32).to(x.dtype)
    slope = (x - target) / prims.maximum((1 - x) * x, floor)
    return _weighted(b, slope, weight) * _shared_out(grad, x, reduction)


@lowers("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    b: Builder,
    x: Value,
    target: Value,
    weight: Any = None,
    positive_weight: Any = None,
    reduction: int = _MEAN,
) -> Value:
    require(x.shape == target.shape)
    x, target = _operands(b, x, target)
    # The steps are eager's. But weights of both signs make the terms cancel, which leaves their
    # rounding and the order of the sum. Where float64 is free, it removes both.
    count = sizes.numel(x.shape)
    if weight is not None and reduction != _NONE and type(count) is int and count <= _FEW_TERMS:
        x, target = x.to(torch.float64), target.to(torch.float64)
    likelihood = log_sigmoid(x)
    if positive_weight is not None:
        extra = _operands(b, positive_weight)[0].to(x.dtype).expand(x.shape) - 1
        likelihood = likelihood * (extra * target + 1)
    return _reduced(_weighted(b, (1 - target) * x - likelihood, weight), reduction)
