"""Proves, from the operators that build a mask, that it is causal or that it hides nothing.

An element of the mask is worked out for a row and a column that are symbols. Positions are then
linear in those two, so a comparison that holds at the corners of a region holds all over it.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from thunderlite.ir import Proxy, Size, sizes
from thunderlite.transforms.lookback import Lookback, Step, Use

# A score that is this far below others has no weight.
FAR_BELOW = -1e7

_ROW, _COLUMN = (sympy.Dummy(name, integer=True) for name in ("row", "column"))
_LATER_COLUMN = sympy.Dummy("later", integer=True, positive=True)
_MOST_STEPS = 200
_POSITIONS = (torch.int64, torch.int32)
_FILLED = {"ones": 1, "zeros": 0, "zero": 0}
_Corners = Sequence[tuple[Size, Size]]


class Form(enum.Enum):
    OPEN = "Each query sees all keys."
    CAUSAL = "Each query sees the keys up to its own position."


class _Unknown(Exception):
    pass


def hides(number: float, dtype: torch.dtype) -> bool:
    """Whether a score with this number added, or in its place, has no weight beside others."""
    return number <= max(FAR_BELOW, 0.9 * torch.finfo(dtype).min)


def _broadcast(index: Sequence[Any], shape: Sequence[Size], own: Sequence[Size]) -> list[Any]:
    """From an index into `shape`, the index into a tensor that is broadcast to it."""
    pairs = list(zip(reversed(own), reversed(shape), reversed(index)))[::-1]
    if len(own) > len(shape) or any(size not in (1, full) for size, full, _ in pairs):
        raise _Unknown
    return [0 if size == 1 else i for size, _, i in pairs]


def _position(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.dtype in _POSITIONS:
        value = int(value)
    # A larger number could overflow.
    if sizes.is_symbolic(value) or (type(value) is int and abs(value) < 1 << 30):
        return value
    raise _Unknown


def _single(value: Any, step: Step) -> torch.Tensor:
    if type(value) not in (bool, int, float):
        raise _Unknown
    return torch.full((), value, dtype=step.result.dtype, device="cpu")


class _Region:
    """An element is a tensor of one value, or an integer that is linear in row and column."""

    def __init__(self, lookback: Lookback, corners: _Corners) -> None:
        self._lookback, self._corners, self._steps = lookback, corners, 0

    def _is_nonnegative(self, position: Any) -> bool:
        """The answer must be the same all over the region."""
        values = [sizes.substituted(position, {_ROW: i, _COLUMN: j}) for i, j in self._corners]
        if all(sizes.is_nonnegative(sizes.plain(n)) for n in values):
            return True
        if all(sizes.is_nonnegative(sizes.plain(-n - 1)) for n in values):
            return False
        raise _Unknown

    def element(self, use: Any, index: Sequence[Any]) -> Any:
        self._steps += 1
        step = self._lookback.maker(use) if type(use) is Use else None
        if step is None or self._steps > _MOST_STEPS:
            raise _Unknown
        name, args = step.name.removeprefix("new_").removesuffix("_like"), step.args
        if name in _FILLED:
            return _single(_FILLED[name], step)
        if name in ("full", "fill", "scalar_tensor"):
            return _single(args.get("fill_value", args.get("value", args.get("s"))), step)
        if name == "arange" and step.result.dtype in _POSITIONS:
            start, stride = _position(args.get("start", 0)), _position(args.get("step", 1))
            return sympy.sympify(start + stride * index[0])
        if name in ("tril", "triu"):
            above = index[-1] - index[-2] - _position(args["diagonal"])
            is_kept = self._is_nonnegative(above if name == "triu" else -above)
            return self.element(args["self"], index) if is_kept else _single(0, step)
        if (moved := _index_into_source(step, index)) is not None:
            return self.element(args["self"], moved)
        if name == "_to_copy":
            value = self.element(args["self"], index)
            if isinstance(value, torch.Tensor):
                return value.to(step.result.dtype)
            if step.result.dtype in _POSITIONS:
                return value
        elif torch.Tag.pointwise in step.fn.tags or name == "masked_fill":
            return self._pointwise(step, index)
        raise _Unknown

    def _pointwise(self, step: Step, index: Sequence[Any]) -> Any:
        def operand(x: Any) -> Any:
            if type(x) is Use:
                value = self.element(x, _broadcast(index, step.result.shape, x.proxy.shape))
                # Having dimensions counts in the promotion of dtypes, and a view may change that.
                is_single = isinstance(value, torch.Tensor)
                return value.reshape((1,) * bool(x.proxy.ndim)) if is_single else value
            if isinstance(x, Proxy | torch.Tensor):
                raise _Unknown
            return x

        args = {name: operand(x) for name, x in step.args.items()}
        if not any(map(sizes.is_symbolic, args.values())):
            return step.fn(**args).to(step.result.dtype)
        if step.name in ("le", "lt", "ge", "gt"):
            ahead = _position(args["self"]) - _position(args["other"])
            margin = (ahead if step.name[0] == "g" else -ahead) - int(step.name[1] == "t")
            return _single(self._is_nonnegative(margin), step)
        if step.name in ("add", "sub") and step.result.dtype in _POSITIONS and args["alpha"] == 1:
            sign = 1 if step.name == "add" else -1
            return sympy.sympify(_position(args["self"]) + sign * _position(args["other"]))
        raise _Unknown


def _index_into_source(step: Step, index: Sequence[Any]) -> list[Any] | None:
    """For a view or a copy: which element of its argument this one is."""
    if type(source := step.args.get("self")) is not Use:
        return None
    shape, own = step.result.shape, source.proxy.shape
    if (order := step.permutation()) is not None:
        return [index[order.index(d)] for d in range(len(order))]
    if step.name in ("expand", "detach"):
        return _broadcast(index, shape, own)
    if step.name == "slice":
        dim, start = step.args["dim"] % len(own), _position(step.args["start"] or 0)
        if not sizes.is_nonnegative(start):
            return None
        return [start + step.args["step"] * i if d == dim else i for d, i in enumerate(index)]
    if step.keeps_order() and [n for n in shape if n != 1] == [n for n in own if n != 1]:
        long = (i for i, size in zip(index, shape) if size != 1)
        return [0 if size == 1 else next(long) for size in own]
    return None


class Masks:
    """To be used in a plain state, since it computes with real tensors."""

    def __init__(self, lookback: Lookback) -> None:
        self._lookback = lookback
        self._remembered = functools.cache(self._value)

    def _value(self, use: Use, lengths: tuple[Size, Size], corners: _Corners) -> Any:
        shape = use.proxy.shape
        try:
            # A symbol each, or a batch's position would cancel a head's.
            index = [*(sympy.Dummy(integer=True) for _ in shape[:-2]), _ROW, _COLUMN]
            index = _broadcast(index, (*shape[:-2], *lengths), shape)
            value = _Region(self._lookback, corners).element(use, index)
        except Exception:
            return None  # An operator may also refuse the single values that it is tried on.
        return value.item() if isinstance(value, torch.Tensor) else None

    def constant(self, use: Use) -> Any:
        """The number that a tensor of one element holds, if the trace tells."""
        return self._value(use, (1, 1), ((0, 0),)) if use.proxy.numel() == 1 else None

    def form(self, use: Use, lengths: tuple[Size, Size], seen: bool = True) -> Form | None:
        """`lengths` are those of queries and keys. A boolean mask has `seen` where one is."""
        if (maker := self._lookback.maker(use)) is None:
            return None
        # All layers that share a mask then ask one question.
        use, dtype = use._replace(at=maker.at + 1), use.proxy.dtype
        last_row, last = (sizes.plain(n - 1) for n in lengths)

        def value(*corners: tuple[Size, Size]) -> Any:
            return self._remembered(use, lengths, corners)

        visible = seen if dtype is torch.bool else 0
        if value((0, 0), (0, last), (last_row, 0), (last_row, last)) == visible:
            return Form.OPEN
        if last_row == 0 or value((0, 0), (last_row, 0), (last_row, last_row)) != visible:
            return None
        # Nothing lies above the diagonal of one key, so a symbolic length may be taken to be more.
        end = last if sizes.is_nonnegative(sizes.plain(last - 1)) else _LATER_COLUMN
        if (above := value((0, 1), (0, end), (end - 1, end))) is None:
            return None
        if dtype is torch.bool:
            return Form.CAUSAL if above != seen else None
        return Form.CAUSAL if dtype.is_floating_point and hides(above, dtype) else None
