"""Lowerings of operators that make, cast or copy tensors.

Keywords such as `dtype` and `memory_format` are already reflected in the operator's output.
"""

from __future__ import annotations

from typing import Any

import torch

from thunderlite.ops import dtypes, prims
from thunderlite.ops.builder import Builder, Value, require
from thunderlite.ops.lowering import lowers


def _filled(b: Builder, value: Any, pin_memory: bool | None = None, **_: Any) -> Value:
    require(not pin_memory and dtypes.fits(value, b.output.dtype))
    return b.tensor(value, b.output.dtype).expand(b.output.shape)


lowers("zeros.default", "zeros_like", "new_zeros", "zero")(lambda b, *_, **kw: _filled(b, 0, **kw))
lowers("ones.default", "ones_like", "new_ones")(lambda b, *_, **kw: _filled(b, 1, **kw))
lowers("full.default", "full_like", "new_full", "scalar_tensor", "fill")(
    lambda b, *args, **kw: _filled(b, args[-1], **kw)
)


@lowers("arange")
def arange(b: Builder, *args: Any, pin_memory: bool | None = None, **_: Any) -> Value:
    start, step = args[0] if len(args) > 1 else 0, args[2] if len(args) > 2 else 1
    dtype, values = b.output.dtype, b.iota(b.output.shape[0])
    require(not pin_memory and dtype != torch.bool)
    if float in map(dtypes.number_type, args) or dtype.is_floating_point:
        require(dtype.is_floating_point)
        on_cpu = b.device.type == "cpu" and dtype not in dtypes.HALVES
        values = values.to(torch.float64 if on_cpu else dtypes.computed_in(dtype))
    values = values if step == 1 else values * step
    return values if start == 0 else values + start


@lowers("clone", "_to_copy")
def to_copy(b: Builder, x: Value, pin_memory: bool | None = None, **_: Any) -> Value:
    require(not pin_memory)
    return x


@lowers("copy.default")
def copy(b: Builder, like: Value, source: Any, non_blocking: bool = False) -> Value:
    return b.tensor(source, like.dtype).expand(like.shape)


@lowers("copy_.default")
def copy_(b: Builder, destination: Value, source: Any, non_blocking: bool = False) -> Value:
    require(not destination.proxy.meta.may_overlap_itself())
    return prims.copy_(destination, copy(b, destination, source))
