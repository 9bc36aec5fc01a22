"""Random operators as pure functions of a seed, which `transforms/seeded_random.py` puts in.

Each has a seed of its own, so that the layers of a model still give equal regions. `order` lists
the dimensions of the result from the outermost in memory, and elements are counted in that order.
Every formula takes `Value`s or tensors, so it is both the lowering and what PyTorch runs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunderlite.ir import Level, Size, Symbol, Tag, function_symbol
from thunderlite.ops import dtypes, prims
from thunderlite.ops.builder import Value
from thunderlite.ops.layouts import in_order
from thunderlite.ops.lowering import RULES

Shape = Sequence[Size]


def draw_seeds(count: int, device: torch.device) -> tuple[torch.Tensor, ...]:
    """One launch for all of them. They lie 16 bytes apart, since kernels like aligned inputs."""
    limits = torch.iinfo(torch.int64)
    drawn = torch.randint(limits.min, limits.max, (count, 2), dtype=torch.int64, device=device)
    return drawn.select(1, 0).unbind()


def _bits(seed: Any, stream: int, shape: Shape, order: Sequence[int]) -> Any:
    bits = prims.random_bits(seed, stream, tuple(shape[d] for d in order))
    return bits.permute([order.index(d) for d in range(len(shape))])


def _unit(seed: Any, stream: int, shape: Shape, order: Sequence[int], dtype: torch.dtype) -> Any:
    """From 0 up to 1, with no more bits than keep it exact. It takes two streams."""
    bits = _bits(seed, stream, shape, order)
    if dtype != torch.float64:
        return prims.bitwise_right_shift(bits, 8).to(torch.float32) * 2.0**-24
    more = prims.bitwise_right_shift(_bits(seed, stream + 1, shape, order), 11)
    return (bits * 2**21 + more).to(dtype) * 2.0**-53


def _finished(x: Any, order: Sequence[int], dtype: torch.dtype) -> Any:
    return x if isinstance(x, Value) else in_order(x.to(dtype), order)


def seeded_bernoulli(
    seed: Any, p: Any, shape: Shape, order: Sequence[int], dtype: torch.dtype
) -> Any:
    if isinstance(p, int | float):
        return _finished(_bits(seed, 0, shape, order) < round(p * 2**32), order, dtype)
    p = p.to(dtypes.computed_in(p.dtype))
    # As in eager, what is no probability is an error: here that of an index out of range.
    is_valid = prims.index(seed.eq(seed).reshape((1,)), [(~((p >= 0) & (p <= 1))).to(torch.int64)])
    return _finished((_unit(seed, 0, shape, order, p.dtype) < p) & is_valid, order, dtype)


def seeded_uniform(
    seed: Any, low: float, high: float, shape: Shape, order: Sequence[int], dtype: torch.dtype
) -> Any:
    ends = torch.tensor([low, high], dtype=dtype, device="cpu")
    (low, high), last = ends.tolist(), torch.nextafter(ends[1], ends[0]).item()
    x = _unit(seed, 0, shape, order, dtype)
    x = x if (low, high) == (0, 1) else x * (high - low) + low
    # Rounding must not reach `high`.
    return _finished(prims.where(x < last, x, last), order, dtype)


def seeded_normal(
    seed: Any, mean: Any, std: float, shape: Shape, order: Sequence[int], dtype: torch.dtype
) -> Any:
    """By the method of Box and Muller."""
    if dtype == torch.float64:
        above_zero = 1 - _unit(seed, 0, shape, order, dtype)
    else:  # All 32 bits count near 0, which is where the tails come from.
        above_zero = (_bits(seed, 0, shape, order).to(torch.float32) + 0.5) * 2.0**-32
    angle = _unit(seed, 2, shape, order, dtype) * (2 * math.pi)
    x = prims.sqrt(prims.log(above_zero) * -2) * prims.cos(angle)
    x = x * std + (mean if isinstance(mean, int | float) else mean.to(x.dtype))
    return _finished(x, order, dtype)


def dropout(x: Any, mask: Any, scale: float, order: Sequence[int]) -> Any:
    """`native_dropout_backward` is the same product, but on CUDA it doesn't keep the layout."""
    wide = dtypes.computed_in(x.dtype)
    return _finished(x.to(wide) * mask.to(wide) * scale, order, x.dtype)


def _lowered_operator(fn: Callable[..., Any]) -> Symbol:
    symbol = function_symbol(fn, level=Level.OPERATOR)
    RULES[str(symbol.path)] = lambda b, *args: fn(*args)
    return symbol


DRAW_SEEDS = function_symbol(draw_seeds, Tag.RANDOM, level=Level.OPERATOR)
BERNOULLI = _lowered_operator(seeded_bernoulli)
UNIFORM = _lowered_operator(seeded_uniform)
NORMAL = _lowered_operator(seeded_normal)
DROPOUT = _lowered_operator(dropout)
