"""Lowerings of pooling in two dimensions, and of its backward.

Windows are unrolled into taps. In the backward pass each input looks at the few windows that can
hold it, so nothing is scattered and results repeat.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from thunderlite.ir import Size
from thunderlite.ops import prims
from thunderlite.ops.builder import Builder, Value, require
from thunderlite.ops.indexing import take
from thunderlite.ops.lowering import lowers
from thunderlite.ops.norms import floats
from thunderlite.ops.reductions import mean
from thunderlite.ops.shapes import padded, resized, stretched

# Larger windows are left to PyTorch, whose kernels loop.
_MAX_TAPS = 25
# A tap's place in its window is one byte: the row, and then this many bits for the column.
_COLUMN_BITS = 4
_PLACES_PER_ROW = 1 << _COLUMN_BITS
_NOWHERE = 255


class _Axis(NamedTuple):
    """How windows move along one dimension, of `length` inputs and `windows` outputs."""

    dim: int
    length: int
    windows: int
    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def overlaps(self) -> int:
        """How many windows can hold one input."""
        return self.dilation * (self.kernel - 1) // self.stride + 1


def _axes(
    inputs: Sequence[Size],
    outputs: Sequence[Size],
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
) -> list[_Axis]:
    require(len(inputs) in (3, 4) and tuple(inputs[:-2]) == tuple(outputs[:-2]))
    settings = kernel, stride or kernel, padding, dilation
    require(all(len(pair) in (1, 2) for pair in settings))
    axes = [
        _Axis(len(inputs) - 2 + i, inputs[i - 2], outputs[i - 2], *(s[-i] for s in settings))
        for i in (0, 1)
    ]
    require(all(type(n) is int for axis in axes for n in axis))
    require(0 not in inputs and 0 < axes[0].length * axes[1].length < 1 << 30)
    return axes


def _along(b: Builder, axis: _Axis, ndim: int, size: int) -> Value:
    return b.iota(size).to(torch.int32).reshape((size, *[1] * (ndim - axis.dim - 1)))


def _starts(b: Builder, axis: _Axis, ndim: int) -> Value:
    return _along(b, axis, ndim, axis.windows) * axis.stride - axis.padding


def _sampled(x: Value, dim: int, start: int, size: int, step: int, fill: Any) -> Value:
    """Elements `start`, `start + step` and so on, with `fill` for those outside `x`."""
    first = max(-(start // step), 0)
    end = min((x.shape[dim] - 1 - start) // step + 1, size)
    if end <= first:
        return x.builder.full(resized(x, dim, size), fill, x.dtype)
    inside = prims.slice(x, dim, start + first * step, end - first, step)
    return padded(inside, dim, first, size - end, fill)


def _places(*counts: int) -> list[tuple[int, ...]]:
    require(counts[0] * counts[1] <= _MAX_TAPS)
    return list(itertools.product(*map(range, counts)))


def _tap(x: Value, axes: Sequence[_Axis], place: Sequence[int], fill: Any) -> Value:
    """For each window, its input at `place`."""
    for axis, i in zip(axes, place):
        x = _sampled(x, axis.dim, i * axis.dilation - axis.padding, axis.windows, axis.stride, fill)
    return x


def _spread(y: Value, axes: Sequence[_Axis]) -> Value:
    """The value of each window, once for each step to the next."""
    for axis in axes:
        y = stretched(y, axis.dim, axis.stride)
    return y


def _holder(y: Value, axes: Sequence[_Axis], back: Sequence[int], fill: Any) -> Value:
    """For each input, the last window that starts no later, or the one `back` windows before.

    `y` is spread.
    """
    for axis, i in zip(axes, back):
        y = _sampled(y, axis.dim, axis.padding - i * axis.stride, axis.length, 1, fill)
    return y


def _added(terms: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, terms)


# Maximum


def _taps_in_padding(b: Builder, axis: _Axis, ndim: int) -> Value:
    outside = prims.maximum(axis.padding - _along(b, axis, ndim, axis.windows) * axis.stride, 0)
    return outside if axis.dilation == 1 else (outside + (axis.dilation - 1)) / axis.dilation


@lowers("max_pool2d_with_indices")
def max_pool(b: Builder, x: Value, *settings: Any) -> tuple[Value, Value]:
    rows, columns = axes = _axes(x.shape, b.output[0].shape, *settings[:4])
    require(max(rows.kernel, columns.kernel) <= _PLACES_PER_ROW)
    # If all is -inf, the first input wins, and never the padding.
    row, column = (_taps_in_padding(b, axis, x.ndim) for axis in axes)
    x, winner = floats(x), row * _PLACES_PER_ROW + column
    best = b.full((), -torch.inf, x.dtype)
    for i, j in _places(rows.kernel, columns.kernel):
        tap = _tap(x, axes, (i, j), -torch.inf)
        wins = (tap > best) | tap.ne(tap)
        best = prims.where(wins, tap, best)
        winner = prims.where(wins, i * _PLACES_PER_ROW + j, winner)
    # The indices follow from this byte, so it is all that a backward pass needs saved.
    winner = prims.clone(winner.to(torch.uint8), b.output[1].strides).to(torch.int32)
    row = _starts(b, rows, x.ndim) + prims.bitwise_right_shift(winner, _COLUMN_BITS) * rows.dilation
    column = _starts(b, columns, x.ndim) + (winner & (_PLACES_PER_ROW - 1)) * columns.dilation
    return best, row * columns.length + column


def _as_places(b: Builder, indices: Value, axes: Sequence[_Axis]) -> Value:
    """Where they lie from the starts of their windows."""
    line = indices / axes[1].length
    row = line - _starts(b, axes[0], indices.ndim)
    column = indices - line * axes[1].length - _starts(b, axes[1], indices.ndim)
    is_near = ((row | column) & -_PLACES_PER_ROW).eq(0)
    return prims.where(is_near, row * _PLACES_PER_ROW + column, _NOWHERE).to(torch.uint8)


@lowers("max_pool2d_with_indices_backward")
def max_pool_backward(b: Builder, grad: Value, x: Value, *rest: Any) -> Value:
    *settings, _, indices = rest
    rows, columns = axes = _axes(x.shape, grad.shape, *settings)
    require(indices.shape == grad.shape and indices.dtype == torch.int64)
    grad, indices = _spread(floats(grad), axes), indices.to(torch.int32)
    # Each index is read by all inputs of its window, so it is narrowed first where that can be.
    is_narrow = all(axis.overlaps * axis.stride < _PLACES_PER_ROW for axis in axes)
    winners = _spread(_as_places(b, indices, axes) if is_narrow else indices, axes)

    def wins(back: Sequence[int]) -> Value:
        if not is_narrow:
            here = b.iota(rows.length * columns.length).to(torch.int32).reshape(x.shape[-2:])
            return _holder(winners, axes, back, -1).eq(here)
        row, column = (
            prims.fmod(_along(b, axis, x.ndim, axis.length) + axis.padding, axis.stride)
            + i * axis.stride
            for axis, i in zip(axes, back)
        )
        own = (row * _PLACES_PER_ROW + column).to(torch.uint8)
        return _holder(winners, axes, back, _NOWHERE).eq(own)

    return _added(
        prims.where(wins(back), _holder(grad, axes, back, 0), 0)
        for back in reversed(_places(rows.overlaps, columns.overlaps))
    )


# Average


def _divisor(
    b: Builder, like: Value, axes: Sequence[_Axis], with_padding: bool, override: Any
) -> Any:
    if override is not None:
        require(override != 0)
        return override
    area: Any = 1
    for axis in axes:
        margin = axis.padding if with_padding else 0
        reach = (axis.windows - 1) * axis.stride - axis.padding + axis.kernel
        if margin == axis.padding and reach <= axis.length + margin:
            area = area * axis.kernel
        else:
            start = _starts(b, axis, like.ndim)
            end = prims.minimum(start + axis.kernel, axis.length + margin)
            area = area * (end - prims.maximum(start, -margin)).to(like.dtype)
    return area


@lowers("avg_pool2d")
def avg_pool(
    b: Builder,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    with_padding: bool = True,
    override: Any = None,
) -> Value:
    x, axes = floats(x), _axes(x.shape, b.output.shape, kernel, stride, padding)
    total = _added(_tap(x, axes, place, 0) for place in _places(*(a.kernel for a in axes)))
    return total / _divisor(b, x, axes, with_padding, override)


@lowers("avg_pool2d_backward")
def avg_pool_backward(b: Builder, grad: Value, x: Value, *rest: Any) -> Value:
    kernel, stride, padding, _, with_padding, override = rest
    grad, axes = floats(grad), _axes(x.shape, grad.shape, kernel, stride, padding)
    shares = _spread(grad / _divisor(b, grad, axes, with_padding, override), axes)

    def share(back: Sequence[int]) -> Value:
        term = _holder(shares, axes, back, 0)
        for axis, i in zip(axes, back):
            if (room := axis.kernel - i * axis.stride) < axis.stride:
                place = prims.fmod(_along(b, axis, x.ndim, axis.length) + axis.padding, axis.stride)
                term = prims.where(place < room, term, 0)
        return term

    return _added(map(share, reversed(_places(*(axis.overlaps for axis in axes)))))


# Adaptive average. Cut a line into `m` equal parts and into `n`: a window holds the inputs whose
# parts its own part overlaps, and so an input is in the windows whose parts its part overlaps.


def _overlapped(b: Builder, parts: int, others: int) -> tuple[Value, Value]:
    """For each of `parts`, the first of the `others` that it overlaps, and how many."""
    at = b.iota(parts)
    first = at * others / parts
    return first, ((at + 1) * others + (parts - 1)) / parts - first


def _sum_of_overlapped(b: Builder, x: Value, shape: Sequence[int]) -> Value:
    (height, width), (rows, columns) = x.shape[-2:], shape
    (top, tall), (left, wide) = _overlapped(b, rows, height), _overlapped(b, columns, width)
    top, tall = top.reshape((rows, 1)), tall.reshape((rows, 1))
    longest = (
        max(-(-(i + 1) * others // parts) - i * others // parts for i in range(parts))
        for parts, others in ((rows, height), (columns, width))
    )

    def tap(i: int, j: int) -> Value:
        at = prims.minimum(top + i, height - 1), prims.minimum(left + j, width - 1)
        found = take(x, [x.ndim - 2, x.ndim - 1], [t.expand(shape) for t in at], x.ndim - 2)
        return prims.where((tall > i) & (wide > j), found, 0)

    return _added(itertools.starmap(tap, _places(*longest)))


def _window_areas(b: Builder, axes: Sequence[_Axis], dtype: torch.dtype) -> Value:
    tall, wide = (_overlapped(b, axis.windows, axis.length)[1] for axis in axes)
    return (tall.reshape((axes[0].windows, 1)) * wide).to(dtype)


def _even_windows(axes: Sequence[_Axis]) -> list[int] | None:
    require(all(axis.windows > 0 for axis in axes))
    is_even = all(axis.length % axis.windows == 0 for axis in axes)
    return [axis.length // axis.windows for axis in axes] if is_even else None


@lowers("_adaptive_avg_pool2d")
def adaptive_avg_pool(b: Builder, x: Value, size: Sequence[int]) -> Value:
    x, axes = floats(x), _axes(x.shape, b.output.shape, (1,))
    if (kernel := _even_windows(axes)) is None:
        return _sum_of_overlapped(b, x, b.output.shape[-2:]) / _window_areas(b, axes, x.dtype)
    if kernel[0] * kernel[1] <= _MAX_TAPS:
        return avg_pool(b, x, kernel)
    tiles = x.reshape((*x.shape[:-2], axes[0].windows, kernel[0], axes[1].windows, kernel[1]))
    return mean(tiles, (x.ndim - 1, x.ndim + 1)).reshape(b.output.shape)


@lowers("_adaptive_avg_pool2d_backward")
def adaptive_avg_pool_backward(b: Builder, grad: Value, x: Value) -> Value:
    grad, axes = floats(grad), _axes(x.shape, grad.shape, (1,))
    if (kernel := _even_windows(axes)) is None:
        return _sum_of_overlapped(b, grad / _window_areas(b, axes, grad.dtype), x.shape[-2:])
    return avg_pool_backward(b, grad, x, kernel, (), (0,), False, True, None)
