"""Records prims, so that a lowering reads like the formula that it stands for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from thunderlite.ir import BoundSymbol, Namer, Size, Symbol, TensorMeta, TensorProxy, sizes

# Every prim by its name.
PRIMS: dict[str, Prim] = {}


class Unsupported(Exception):
    """A lowering raises this to leave an operator to PyTorch."""


def require(condition: Any) -> None:
    if not condition:
        raise Unsupported


@dataclass(frozen=True, eq=False, repr=False)
class Prim(Symbol):
    """Called on `Value`s it records itself; called on tensors it runs its reference, `fn`."""

    # From the arguments to the shape and dtype of the result.
    meta: Callable[..., tuple[Sequence[Size], torch.dtype]] | None = None
    elementwise: bool = False

    def __call__(self, *args: Any) -> Any:
        for arg in args:
            first = arg[0] if type(arg) is list and arg else arg
            if isinstance(first, Value):
                return first.builder.emit(self, *args)
        assert self.fn is not None
        return self.fn(*args)


def _binary(name: str, swapped: bool = False) -> Callable[[Value, Any], Value]:
    return lambda a, b: PRIMS[name](b, a) if swapped else PRIMS[name](a, b)


class Value:
    """A tensor inside a lowering. Its operators broadcast and take numbers, but never promote."""

    def __init__(self, builder: Builder, proxy: TensorProxy) -> None:
        self.builder = builder
        self.proxy = proxy
        self.shape = proxy.shape
        self.dtype = proxy.dtype
        self.ndim = proxy.ndim

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", True)
    __le__, __ge__ = _binary("le"), _binary("le", True)
    __and__ = _binary("bitwise_and")
    __or__ = _binary("bitwise_or")
    __xor__ = _binary("bitwise_xor")
    eq, ne = _binary("eq"), _binary("ne")

    def __neg__(self) -> Value:
        return PRIMS["neg"](self)

    def __invert__(self) -> Value:
        return PRIMS["bitwise_not"](self)

    def __bool__(self) -> bool:
        raise TypeError("A lowering can't branch on the values of a tensor.")

    def to(self, dtype: torch.dtype) -> Value:
        return self if dtype == self.dtype else PRIMS["convert"](self, dtype)

    def reshape(self, shape: Sequence[Size]) -> Value:
        return self if tuple(shape) == self.shape else PRIMS["reshape"](self, tuple(shape))

    def expand(self, shape: Sequence[Size]) -> Value:
        return self if tuple(shape) == self.shape else PRIMS["expand"](self, tuple(shape))

    def permute(self, dims: Sequence[int]) -> Value:
        return self if list(dims) == sorted(dims) else PRIMS["permute"](self, tuple(dims))

    def axis(self, dim: int) -> int:
        """`dim` counted from the front. A tensor of no dimensions accepts 0 and -1."""
        rank = max(self.ndim, 1)
        require(type(dim) is int and -rank <= dim < rank)
        return dim % rank


def broadcast_shapes(shapes: Sequence[Sequence[Size]]) -> tuple[Size, ...]:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for i, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                require(result[i] == 1 or result[i] == size)
                result[i] = size
    return tuple(result)


def _unwrapped(arg: Any) -> Any:
    if type(arg) is list:
        return [_unwrapped(x) for x in arg]
    return arg.proxy if isinstance(arg, Value) else arg


class Builder:
    """The prims of one operator. `output` is that operator's, and tells its shapes and dtypes."""

    def __init__(self, output: Any, device: torch.device, namer: Namer) -> None:
        self.output = output
        self.device = device
        self.bound_symbols: list[BoundSymbol] = []
        self._namer = namer

    def emit(self, prim: Prim, *args: Any) -> Value:
        if prim.elementwise:
            args = self._aligned(args)
        assert prim.meta is not None
        shape, dtype = prim.meta(*args)
        meta = TensorMeta.contiguous(map(sizes.plain, shape), dtype, self.device)
        if prim.name == "clone":
            meta = meta._replace(strides=tuple(args[1]))
        proxy = TensorProxy(self._namer.numbered("p"), meta)
        self.bound_symbols.append(BoundSymbol(prim, tuple(map(_unwrapped, args)), {}, proxy))
        return Value(self, proxy)

    def full(self, shape: Sequence[Size], number: Any, dtype: torch.dtype) -> Value:
        return self.emit(PRIMS["full"], tuple(shape), number, dtype, self.device)

    def iota(self, length: Size) -> Value:
        return self.emit(PRIMS["iota"], length, self.device)

    def tensor(self, x: Any, dtype: torch.dtype) -> Value:
        """A value or a number, as a value of `dtype`."""
        return x.to(dtype) if isinstance(x, Value) else self.full((), x, dtype)

    def _aligned(self, args: Sequence[Any]) -> tuple[Value, ...]:
        values = [x for x in args if isinstance(x, Value)]
        shape, dtype = broadcast_shapes([x.shape for x in values]), values[-1].dtype
        return tuple(
            x.expand(shape) if isinstance(x, Value) else self.full(shape, x, dtype) for x in args
        )
