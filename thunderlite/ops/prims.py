"""The prims: the few operations that a fuser has to know.

The operands of an elementwise prim are tensors of one shape and one dtype. Arithmetic never sees
16-bit floats or bools, since lowerings convert them first. Only `clone` promises strides: those of
other values between prims are nominal.
"""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from thunderlite.ir import Level, Size, Tag
from thunderlite.ops import dtypes
from thunderlite.ops.builder import PRIMS, Prim, require

Shape = Sequence[Size]

_FLOATS = (torch.float32, torch.float64)
_NUMBERS = (*_FLOATS, *dtypes.INTEGERS)
_ACCUMULATORS = (*_FLOATS, torch.int32, torch.int64)


def _prim(name: str, fn: Callable[..., Any], meta: Callable[..., Any], **fields: Any) -> Prim:
    PRIMS[name] = Prim(name, fn, Level.PRIM, path=f"{__name__}.{name}", meta=meta, **fields)
    return PRIMS[name]


# Elementwise


def _elementwise(
    name: str,
    accepted: Sequence[torch.dtype] = _FLOATS,
    result: torch.dtype | None = None,
    reference: Callable[..., Tensor] | None = None,
) -> Prim:
    def meta(x: Any, *others: Any) -> tuple[Shape, torch.dtype]:
        require(x.dtype in accepted and all(y.dtype == x.dtype for y in others))
        return x.shape, result or x.dtype

    fn = reference or getattr(torch, name)
    return _prim(name, lambda *xs: fn(*xs).contiguous(), meta, elementwise=True)


acos = _elementwise("acos")
acosh = _elementwise("acosh")
asin = _elementwise("asin")
asinh = _elementwise("asinh")
atan = _elementwise("atan")
atanh = _elementwise("atanh")
ceil = _elementwise("ceil")
cos = _elementwise("cos")
cosh = _elementwise("cosh")
erf = _elementwise("erf")
erfc = _elementwise("erfc")
erfinv = _elementwise("erfinv")
exp = _elementwise("exp")
exp2 = _elementwise("exp2")
expm1 = _elementwise("expm1")
floor = _elementwise("floor")
lgamma = _elementwise("lgamma")
log = _elementwise("log")
log10 = _elementwise("log10")
log1p = _elementwise("log1p")
log2 = _elementwise("log2")
round = _elementwise("round")  # Halves go to the even neighbour.
rsqrt = _elementwise("rsqrt")
sin = _elementwise("sin")
sinh = _elementwise("sinh")
sqrt = _elementwise("sqrt")
tan = _elementwise("tan")
tanh = _elementwise("tanh")
trunc = _elementwise("trunc")

atan2 = _elementwise("atan2")
copysign = _elementwise("copysign")
hypot = _elementwise("hypot")
pow = _elementwise("pow")


# It may err as much as rounding its argument a few times would. That is for an argument that was
# itself just rounded, as in a softmax.
quick_exp = _elementwise("quick_exp", reference=torch.exp)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


abs = _elementwise("abs", _NUMBERS)
neg = _elementwise("neg", _NUMBERS)
add = _elementwise("add", _NUMBERS)
sub = _elementwise("sub", _NUMBERS)
mul = _elementwise("mul", _NUMBERS)
div = _elementwise("div", _NUMBERS, reference=_divide)  # Integers round towards zero.
fmod = _elementwise("fmod", _NUMBERS)
maximum = _elementwise("maximum", _NUMBERS)  # NaN wins, as in `minimum`, `amax` and `amin`.
minimum = _elementwise("minimum", _NUMBERS)

eq = _elementwise("eq", _NUMBERS, torch.bool)
ne = _elementwise("ne", _NUMBERS, torch.bool)
lt = _elementwise("lt", _NUMBERS, torch.bool)
le = _elementwise("le", _NUMBERS, torch.bool)

bitwise_not = _elementwise("bitwise_not", dtypes.EXACT)
bitwise_and = _elementwise("bitwise_and", dtypes.EXACT)
bitwise_or = _elementwise("bitwise_or", dtypes.EXACT)
bitwise_xor = _elementwise("bitwise_xor", dtypes.EXACT)
# The distance is at least 0 and less than the width.
bitwise_left_shift = _elementwise("bitwise_left_shift", dtypes.INTEGERS)
bitwise_right_shift = _elementwise("bitwise_right_shift", dtypes.INTEGERS)


def _where_meta(condition: Any, a: Any, b: Any) -> tuple[Shape, torch.dtype]:
    require(condition.dtype == torch.bool and a.dtype == b.dtype)
    return a.shape, a.dtype


where = _prim("where", lambda *xs: torch.where(*xs).contiguous(), _where_meta, elementwise=True)


def _convert_meta(x: Any, dtype: torch.dtype) -> tuple[Shape, torch.dtype]:
    require(dtype in dtypes.ALL)
    return x.shape, dtype


convert = _prim("convert", lambda x, dtype: x.to(dtype).contiguous(), _convert_meta)


# Making and writing tensors


def _full(shape: Shape, number: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    wide = torch.float64 if isinstance(number, float) else torch.int64
    return torch.full(shape, number, dtype=wide, device=device).to(dtype)


def _clone(x: Tensor, strides: Shape) -> Tensor:
    return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)


def _same(x: Any, *_: Any) -> tuple[Shape, torch.dtype]:
    return x.shape, x.dtype


# The number may be a run-time one. It is converted like a tensor, so it may wrap or overflow.
full = _prim("full", _full, lambda shape, number, dtype, device: (shape, dtype))
iota = _prim(
    "iota",
    lambda length, device: torch.arange(length, device=device),
    lambda length, device: ((length,), torch.int64),
)
clone = _prim("clone", _clone, _same)
copy_ = _prim("copy_", Tensor.copy_, _same, written=(0,))


def philox(seed: Any, *counter: Any) -> tuple[Any, ...]:
    """Philox4x32-10 on int64 arrays, with four words of counter from the lowest up."""
    mask = 0xFFFFFFFF
    a, b, c, d = (word & mask for word in counter)
    for step in range(10):
        # The products wrap around, which keeps their bits.
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a = ((q >> 32) ^ b ^ (seed + step * 0x9E3779B9)) & mask
        c = ((p >> 32) ^ d ^ ((seed >> 32) + step * 0xBB67AE85)) & mask
        b, d = q & mask, p & mask
    return a, b, c, d


def _random_bits(seed: Tensor, stream: int, shape: Shape) -> Tensor:
    count = math.prod(shape)
    group = torch.arange(-(-count // 4), device=seed.device)
    words = philox(seed, group, group >> 32, torch.full_like(group, stream), 0)
    return torch.stack(words, 1).flatten()[:count].view(shape)


def _random_bits_meta(seed: Any, stream: int, shape: Shape) -> tuple[Shape, torch.dtype]:
    require(seed.dtype == torch.int64 and seed.ndim == 0)
    return shape, torch.int64


# Numbers below 2**32, and a pure function. Element `i`, in row-major order, is word `i % 4` of
# Philox4x32-10 with the key `seed` and the counter `i // 4 + stream * 2**64`.
random_bits = _prim("random_bits", _random_bits, _random_bits_meta)


# Views

_VIEW = frozenset({Tag.VIEW})


def _resized(x: Any, dim: int, size: Size) -> Shape:
    return (*x.shape[:dim], size, *x.shape[dim + 1 :])


def _expand_meta(x: Any, shape: Shape) -> tuple[Shape, torch.dtype]:
    require(len(shape) >= x.ndim)
    require(all(a == 1 or a == b for a, b in zip(reversed(x.shape), reversed(shape))))
    return shape, x.dtype


def _slice(x: Tensor, dim: int, start: int, length: int, step: int) -> Tensor:
    return torch.ops.aten.slice(x, dim, start, start + length * step, step)


expand = _prim("expand", Tensor.expand, _expand_meta, tags=_VIEW)
reshape = _prim("reshape", torch.reshape, lambda x, shape: (shape, x.dtype), tags=_VIEW)
permute = _prim(
    "permute", torch.permute, lambda x, dims: ([x.shape[d] for d in dims], x.dtype), tags=_VIEW
)
slice = _prim(
    "slice",
    _slice,
    lambda x, dim, start, length, step: (_resized(x, dim, length), x.dtype),
    tags=_VIEW,
)
# Of the last two dimensions, which are equally long.
diagonal = _prim(
    "diagonal", lambda x: x.diagonal(0, -2, -1), lambda x: (x.shape[:-1], x.dtype), tags=_VIEW
)
unfold = _prim(
    "unfold",
    lambda x, dim, count, size, step: x.unfold(dim, size, step),
    lambda x, dim, count, size, step: ((*_resized(x, dim, count), size), x.dtype),
    tags=_VIEW,
)


# Moving elements


def _cat_meta(xs: Sequence[Any], dim: int) -> tuple[Shape, torch.dtype]:
    require(len({(_resized(x, dim, 0), x.dtype) for x in xs}) == 1)
    return _resized(xs[0], dim, builtins.sum(x.shape[dim] for x in xs)), xs[0].dtype


def _index(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    # Indexing would wrap a negative index, so move it out of range.
    return x[tuple(i.masked_fill(i < 0, n)[None] for i, n in zip(indices, x.shape))][0].contiguous()


flip = _prim("flip", lambda x, dims: x.flip(dims).contiguous(), _same)
cat = _prim("cat", lambda xs, dim: torch.cat(xs, dim).contiguous(), _cat_meta)
# In both gathers, an index that is negative or too large is an error. `index` takes tensors of one
# shape, one for each leading dimension.
index = _prim(
    "index", _index, lambda x, indices: (indices[0].shape + x.shape[len(indices) :], x.dtype)
)
gather = _prim("gather", torch.gather, lambda x, dim, indices: (indices.shape, x.dtype))


def _indices(x: Tensor, places: Sequence[Tensor | int], values: Tensor) -> tuple[Tensor, ...]:
    def index(place: Tensor | int, size: int) -> Tensor:
        if isinstance(place, Tensor):
            return place.masked_fill(place < 0, size)
        counted = torch.arange(values.shape[place], device=x.device)
        return counted.view(-1, *[1] * (values.ndim - place - 1))

    return tuple(map(index, places, x.shape))


def _scatter(x: Tensor, places: Sequence[Tensor | int], values: Tensor, adds: bool) -> Tensor:
    return x.index_put(_indices(x, places, values), values, adds).contiguous()


def _scatter_meta(
    x: Any, places: Sequence[Any], values: Any, adds: bool
) -> tuple[Shape, torch.dtype]:
    require(x.dtype == values.dtype and (x.dtype in _ACCUMULATORS or not adds))
    require(
        len(places) == x.ndim and all(type(p) is int or p.shape == values.shape for p in places)
    )
    return x.shape, x.dtype


# `x`, with each of `values` added to an element or put in its place, in any order. For each
# dimension of `x`, `places` has a tensor of indices, checked as in the gathers, or else the
# dimension of `values` along which the index counts up.
scatter = _prim("scatter", _scatter, _scatter_meta)


def _scatter_in_place(x: Tensor, places: Sequence[Tensor | int], values: Tensor) -> Tensor:
    return x.index_put_(_indices(x, places, values), values)


# It puts `values` into `x` itself, and touches no other element.
scatter_ = _prim(
    "scatter_", _scatter_in_place, functools.partial(_scatter_meta, adds=False), written=(0,)
)


# Reductions. They keep the reduced dimensions, with size 1.


def _reduction(name: str, reference: Callable[..., Tensor]) -> Prim:
    def meta(x: Any, dims: Sequence[int]) -> tuple[Shape, torch.dtype]:
        require(x.dtype in _ACCUMULATORS)
        return [1 if d in dims else size for d, size in enumerate(x.shape)], x.dtype

    def fn(x: Tensor, dims: Sequence[int]) -> Tensor:
        for dim in dims:
            if x.shape[dim] == 0:
                x = x.new_full(_resized(x, dim, 1), identity(name, x.dtype))
            x = reference(x, dim, keepdim=True).to(x.dtype)
        return x.contiguous()

    return _prim(name, fn, meta)


def identity(reduction: str, dtype: torch.dtype) -> float:
    """What a reduction of no elements gives."""
    if reduction in ("sum", "prod"):
        return int(reduction == "prod")
    if dtype.is_floating_point:
        return -math.inf if reduction == "amax" else math.inf
    return torch.iinfo(dtype).min if reduction == "amax" else torch.iinfo(dtype).max


sum = _reduction("sum", torch.sum)
prod = _reduction("prod", torch.prod)
amax = _reduction("amax", torch.amax)
amin = _reduction("amin", torch.amin)


def _dot_meta(rows: Any, matrix: Any) -> tuple[Shape, torch.dtype]:
    require(rows.dtype == matrix.dtype and rows.dtype in (*dtypes.HALVES, torch.float32))
    require(rows.ndim == matrix.ndim == 2 and rows.shape[1] == matrix.shape[0])
    require(type(rows.shape[0]) is int)
    return (rows.shape[0], matrix.shape[1]), torch.float32


# The product of some rows and a matrix. It takes 16-bit floats too, and sums in float32.
dot = _prim("dot", lambda rows, matrix: torch.mm(rows.float(), matrix.float()), _dot_meta)
