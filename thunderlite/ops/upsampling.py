"""Lowerings of `interpolate`, one dimension after another.

Positions are computed in the floats that CUDA's kernels use, since their rounding decides which
input an output takes.
"""

from __future__ import annotations

import functools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from thunderlite.ir import Size
from thunderlite.ops import prims
from thunderlite.ops.builder import Builder, Value, require
from thunderlite.ops.indexing import take
from thunderlite.ops.lowering import lowers
from thunderlite.ops.norms import floats
from thunderlite.ops.shapes import stretched

# Up to here, float32 holds each position and each half of one.
_MAX_LENGTH = 1 << 22
# A backward that would add more for each element is left to PyTorch.
_MAX_TAPS = 16
# The parameter of Keys's cubic kernel.
_A = -0.75


class _Axis(NamedTuple):
    dim: int
    inputs: int
    outputs: int
    # The distance between two outputs, in inputs.
    step: float

    @property
    def copies(self) -> int | None:
        """How many outputs each input has, if that is a power of two, so that nothing rounds."""
        times = self.outputs // self.inputs
        is_exact = times * self.inputs == self.outputs and self.step * times == 1
        return times if is_exact and times.bit_count() == 1 else None


def _axes(inputs: Sequence[Size], outputs: Sequence[Size], scales: Sequence[Any]) -> list[_Axis]:
    require(0 not in inputs and tuple(inputs[:2]) == tuple(outputs[:2]))
    axes = []
    for dim, scale in zip(range(2, len(inputs)), (*scales, None, None, None)):
        have, want = inputs[dim], outputs[dim]
        require(all(type(n) is int and 0 < n <= _MAX_LENGTH for n in (have, want)))
        require(scale is None or (type(scale) in (int, float) and scale > 0))
        step = have / want if scale is None else 1 / scale
        # At these sizes, some of eager's kernels ignore the scale.
        require(want not in (have, 2 * have) or step == have / want)
        axes.append(_Axis(dim, have, want, step))
    return axes


def _float32(number: float) -> float:
    return float(struct.unpack("f", struct.pack("f", number))[0])


def _sampled(x: Value, axis: _Axis, at: Value) -> Value:
    return take(x, [axis.dim], [prims.minimum(prims.maximum(at, 0), axis.inputs - 1)], axis.dim)


# Nearest


def _has_close_call(axis: _Axis, centre: float) -> bool:
    """Whether an output lies so near the border of two inputs that rounding may move it."""
    positions = ((i + centre) * axis.step for i in range(axis.outputs))
    return any(abs(p - round(p)) < 1e-6 * p for p in positions)


def _nearest(centre: float, b: Builder, x: Value, size: Any, *scales: Any) -> Value:
    require(x.dtype.is_floating_point or x.dtype == torch.uint8)
    for axis in _axes(x.shape, b.output.shape, scales):
        if axis.copies:
            x = stretched(x, axis.dim, axis.copies)
        else:
            # The CPU's kernels round these in other ways, and not all in the same.
            if b.device.type != "cuda" and (centre or x.dtype == torch.float64):
                require(not _has_close_call(axis, centre))
            position = (b.iota(axis.outputs).to(torch.float32) + centre) * _float32(axis.step)
            x = _sampled(x, axis, position.to(torch.int64))
    return x


def _nearest_backward(b: Builder, grad: Value, size: Any, shape: Any, *scales: Any) -> Value:
    require(grad.ndim == b.output.ndim and grad.shape[2:] == tuple(size))
    grad, axes = floats(grad), _axes(b.output.shape, grad.shape, scales)
    require(0 < math.prod(axis.copies or 0 for axis in axes) <= _MAX_TAPS)
    for dim, inputs, outputs, _ in axes:
        times = outputs // inputs
        taps = (prims.slice(grad, dim, i, inputs, times) for i in range(times))
        grad = functools.reduce(operator.add, taps)
    return grad


for _name, _centre in (("upsample_nearest", 0.0), ("_upsample_nearest_exact", 0.5)):
    for _rank in (1, 2, 3):
        lowers(f"{_name}{_rank}d.default")(functools.partial(_nearest, _centre))
        lowers(f"{_name}{_rank}d_backward.default")(_nearest_backward)


# Linear and cubic


def _positions(b: Builder, axis: _Axis, aligns_corners: bool, dtype: torch.dtype) -> Value:
    """Where each output lies among the inputs."""
    step = (axis.inputs - 1) / max(axis.outputs - 1, 1) if aligns_corners else axis.step
    step, counted = step if dtype == torch.float64 else _float32(step), b.iota(axis.outputs)
    if aligns_corners:
        return counted.to(dtype) * step
    # Eager multiplies and subtracts with one rounding, which float64 imitates.
    return ((counted.to(dtype if axis.copies else torch.float64) + 0.5) * step - 0.5).to(dtype)


# From positions to the inputs that count: for each, its index and its weight.
Taps = list[tuple[Value, Value]]


def _linear(position: Value) -> Taps:
    position = prims.maximum(position, 0)
    left = prims.floor(position)
    at, part = left.to(torch.int64), position - left
    return [(at, 1 - part), (at + 1, part)]


def _cubic(position: Value) -> Taps:
    def near(t: Value) -> Value:
        return ((_A + 2) * t - (_A + 3)) * t * t + 1

    def far(t: Value) -> Value:
        return ((_A * t - 5 * _A) * t + 8 * _A) * t - 4 * _A

    left = prims.floor(position)
    at, part = left.to(torch.int64), position - left
    weights = far(part + 1), near(part), near(1 - part), far((1 - part) + 1)
    return [(at + i, weight) for i, weight in enumerate(weights, -1)]


def _interpolate(
    taps_at: Callable[[Value], Taps], b: Builder, x: Value, size: Any, aligns: bool, *scales: Any
) -> Value:
    x, axes = floats(x), _axes(x.shape, b.output.shape, scales)
    # A scale that doesn't fit the sizes leads past the inputs, where eager's kernels differ.
    require(aligns or all((axis.outputs - 0.5) * axis.step <= axis.inputs for axis in axes))
    if x.shape == b.output.shape:
        return x
    for axis in reversed(axes):
        along = (axis.outputs, *[1] * (x.ndim - axis.dim - 1))
        taps = taps_at(_positions(b, axis, aligns, x.dtype))
        terms = [_sampled(x, axis, at) * weight.reshape(along) for at, weight in taps]
        x = functools.reduce(operator.add, terms)
    return x


for _name in ("linear1d", "bilinear2d", "trilinear3d"):
    lowers(f"upsample_{_name}.default")(functools.partial(_interpolate, _linear))
lowers("upsample_bicubic2d.default")(functools.partial(_interpolate, _cubic))
