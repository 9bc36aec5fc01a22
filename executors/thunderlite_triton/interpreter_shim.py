"""Mends Triton's interpreter, so that it gives a GPU's results for the same source.

Imported only under TRITON_INTERPRET=1. The mends hold only while one of our kernels runs.
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from thunderlite.ops import prims
from thunderlite_triton import compiler

# The interpreter keeps its state in globals.
_LOCK = threading.RLock()
_COMBINERS: dict[str, Any] = {
    **{"maximum": np.max, "minimum": np.min, "multiply": np.prod},
    **{"add_two": np.sum, "add_three": np.sum, "add_four": np.sum},
}


class IndexOutOfRange(IndexError, RuntimeError):
    """Stands for a device assert. Eager raises one or the other, depending on the operator."""


def _tensor(data: Any, like: Any) -> Any:
    return tl.tensor(interpreter.TensorHandle(data, like.scalar), like)


class _Libdevice:
    """The interpreter has no libdevice. PyTorch has the same functions."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        fn = getattr(torch, {"rint": "round"}.get(name, name))

        def call(*args: Any) -> Any:
            arrays = np.broadcast_arrays(*(x.handle.data for x in args))
            if name == "fmod":  # PyTorch's vectorized one overflows for large quotients.
                data = np.fmod(*arrays)
            else:
                data = fn(*(torch.from_numpy(a.copy()) for a in arrays)).numpy()
            is_block = any(x.type.is_block() for x in args)
            dtype = args[0].dtype
            return _tensor(data, tl.block_type(dtype, list(data.shape)) if is_block else dtype)

        return call


def _range(*bounds: Any, num_stages: int = 1) -> range:
    """Triton 3.6 can't take a loop's bounds from run-time values."""
    return range(*(b.handle.data.item() if isinstance(b, tl.tensor) else int(b) for b in bounds))


def _mended_cast(original: Callable[..., Any]) -> Callable[..., Any]:
    """The interpreter's bfloat16 neither rounds to nearest even nor keeps tiny numbers."""

    def cast(self: Any, source: Any, to: Any) -> Any:
        kinds = source.dtype.scalar, to.scalar
        if kinds == (tl.bfloat16, tl.float32):
            data = (source.data.astype(np.uint32) << 16).view(np.float32)
        elif kinds == (tl.float32, tl.bfloat16):
            rounded = torch.from_numpy(source.data.copy()).bfloat16()
            data = rounded.view(torch.int16).numpy().view(np.uint16)
        else:
            return original(self, source, to)
        return interpreter.TensorHandle(data, to.scalar)

    return cast


def _mended_reduce(original: Callable[..., Any]) -> Callable[..., Any]:
    """The interpreter calls a combining function of ours once for each element, which is slow."""

    def reduce(self: Any, inputs: Any) -> Any:
        combine = _COMBINERS.get(self.combine_fn.fn.__name__)
        if combine is None:
            return original(self, inputs)
        data = (combine(x.handle.data, axis=self.axis, keepdims=self.keep_dims) for x in inputs)
        results = tuple(self.to_tensor(d, x.dtype) for d, x in zip(data, inputs))
        return results if len(results) > 1 else results[0]

    return reduce


def _mended_binary(original: Callable[..., Any]) -> Callable[..., Any]:
    """The interpreter gives a comparison the type of its operands, which shows in a broadcast."""

    def binary(self: Any, *args: Any) -> Any:
        result = original(self, *args)
        return (
            interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result
        )

    return binary


def _mended_atomic(original: Callable[..., Any]) -> Callable[..., Any]:
    """The interpreter reads a broadcast operand as if it were dense."""

    def atomic(self: Any, op: Any, *args: Any) -> Any:
        dense = (interpreter.TensorHandle(np.ascontiguousarray(x.data), x.dtype) for x in args[:3])
        return original(self, op, *dense, *args[3:])

    return atomic


def _fma(self: Any, a: Any, b: Any, c: Any) -> Any:
    """The interpreter rounds the product."""
    exact = a.data.astype(np.longdouble) * b.data + c.data
    return interpreter.TensorHandle(exact.astype(c.data.dtype), c.dtype.scalar)


def _dot(self: Any, a: Any, b: Any, total: Any, *precision: Any) -> Any:
    """The interpreter multiplies the bits of bfloat16 as if they were integers."""
    left, right = (self.cast_impl(x, tl.float32).data for x in (a, b))
    return interpreter.TensorHandle(left @ right + total.data, tl.float32)


def _philox(*args: Any) -> list[Any]:
    """Triton's own has the same results, but takes the interpreter over a hundred steps."""
    blocks = [x.shape for x in args if isinstance(x, tl.tensor) and x.type.is_block()]
    arrays = (np.asarray(x.handle.data if isinstance(x, tl.tensor) else x) for x in args)
    words = prims.philox(*np.broadcast_arrays(*(a.astype(np.int64) for a in arrays)))
    like = tl.block_type(tl.uint32, list(words[0].shape)) if blocks else tl.uint32
    return [_tensor(word.astype(np.uint32), like) for word in words]


def _assert(self: Any, condition: Any, message: str) -> None:
    if not condition.data.all():
        raise IndexOutOfRange(message)


@contextlib.contextmanager
def _mended() -> Iterator[None]:
    builder, kind = interpreter.interpreter_builder, interpreter.InterpreterBuilder
    mends = [
        (kind, "cast_impl", _mended_cast(kind.cast_impl)),
        (kind, "binary_op", _mended_binary(kind.binary_op)),
        (kind, "create_assert", _assert),
        (kind, "create_atomic_rmw", _mended_atomic(kind.create_atomic_rmw)),
        (kind, "create_dot", _dot),
        (kind, "create_fma", _fma),
        (tl, "philox", _philox),
        (interpreter.ReduceOps, "apply_impl", _mended_reduce(interpreter.ReduceOps.apply_impl)),
        (
            builder,
            "options",
            dataclasses.replace(builder.options, debug=True, sanitize_overflow=False),
        ),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, mend in mends:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, mend)
        yield


class InterpretedKernel:
    def __init__(self, source: compiler.Source) -> None:
        # The interpreter puts its own in the place of `tl.range` as each kernel starts.
        text = compiler.without_overlap(source.text).replace("tl.range(", "range(")
        namespace = compiler.define(source._replace(text=text))
        namespace.update(libdevice=_Libdevice(), range=_range, flushed_exp2=_Libdevice().exp2)
        namespace.update(parameter=self._parameter)
        self._fn = namespace[source.name]
        self._names = [name for name, _ in source.signature]
        self._types = [kind for _, kind in source.signature]

    def _parameter(self, position: Any, like: Any) -> Any:
        """The kernel calls it directly."""
        value = sys._getframe(1).f_locals[self._names[position.handle.data.item()]]
        assert value.dtype == like.dtype
        return value

    def run(self, blocks: int, args: Sequence[Any]) -> None:
        # Left to itself, the interpreter picks the type of a number by its value.
        numbers = {"i64": (np.int64, tl.int64), "fp64": (np.float64, tl.float64)}
        typed = [
            _tensor(np.array([x], numbers[kind][0]), numbers[kind][1])
            if kind in numbers
            else x.detach()
            for x, kind in zip(args, self._types)
        ]
        try:
            with _LOCK, _mended(), np.errstate(all="ignore"):
                self._fn[(blocks,)](*typed)
        except Exception as error:
            if isinstance(error.__cause__, IndexOutOfRange):
                raise error.__cause__ from None
            raise
