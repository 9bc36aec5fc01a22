"""Finds keys and values that were repeated for groups of heads, and attends without the copies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from thunderlite.ir import TensorProxy, sizes
from thunderlite.transforms.editing import not_a_view
from thunderlite.transforms.lookback import Lookback, Use

Attend = Callable[..., Tensor]

_IN_ORDER: tuple[int, ...] = (0, 1, 2, 3)


class Repeat(NamedTuple):
    """How a tensor of four dimensions, whose second are heads, came from one with fewer heads."""

    # It has a dimension of one element right after its heads.
    source: Use
    times: int
    # For each dimension of the repeated tensor, that of the source without its spare one.
    order: tuple[int, ...]
    dtype: torch.dtype

    def distinct_heads(self, source: Tensor) -> Tensor:
        heads = source.squeeze(self.order[1] + 1)
        return (heads if self.order == _IN_ORDER else heads.permute(self.order)).to(self.dtype)


def repeat_behind(lookback: Lookback, use: Use) -> Repeat | None:
    """`expand` with `reshape` and `repeat_interleave` come to the same operators."""
    order, dtype = _IN_ORDER, use.proxy.dtype
    while use.proxy.ndim == 4 and (step := lookback.sole_maker(use)) is not None:
        if step.name in ("view", "_unsafe_view") and step.args["self"].proxy.ndim == 5:
            return _repeat(lookback, step.args["self"], use.proxy, order, dtype)
        if (permutation := step.permutation()) is not None:
            order = tuple(permutation[d] for d in order)
        elif step.name != "clone" and not (step.is_cast() and step.result.dtype is dtype):
            return None
        use = step.args["self"]
    return None


def _repeat(
    lookback: Lookback, split: Use, merged: TensorProxy, order: tuple[int, ...], dtype: torch.dtype
) -> Repeat | None:
    copy = lookback.sole_maker(split)
    spread = copy and copy.name == "clone" and lookback.sole_maker(copy.args["self"])
    if not spread or spread.name != "expand" or split.proxy.dtype is not merged.dtype:
        return None
    dim, source = order[1], spread.args["self"]
    before, (heads, times), after = (
        split.proxy.shape[part] for part in (slice(dim), slice(dim, dim + 2), slice(dim + 2, 5))
    )
    is_repeat = source.proxy.shape == (*before, heads, 1, *after) and type(times) is int
    is_merged = merged.shape == (*before, sizes.plain(heads * times), *after)
    return Repeat(source, times, order, dtype) if is_repeat and is_merged else None


def attend_in_groups(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any
) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options)


def attend_folded(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    """The heads of a group become more rows of one head, which every kernel takes."""
    (batch, heads, length, width), groups = q.shape, k.shape[1]
    rows = heads // groups * length
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)]
        if mask.shape[1] != 1:
            mask = mask.expand(-1, -1, length, -1).reshape(mask.shape[0], groups, rows, -1)
        elif mask.shape[2] != 1:
            mask = mask.expand(-1, heads // groups, -1, -1).reshape(mask.shape[0], 1, rows, -1)
    q = q.reshape(batch, groups, rows, width)
    result = F.scaled_dot_product_attention(q, k, v, mask, **options)
    result = result.reshape(batch, heads, length, v.shape[3])
    # The kernel's backward must notice a write to its result.
    return result if result.requires_grad else not_a_view(result)


def ways_to_share(queries: Any, keys: Any, times: int, is_plain: bool) -> list[Attend]:
    """The best first. `queries` and `keys` are lengths. Plain is neither causal nor random."""
    # Folding may copy the queries, the result and the mask, which must cost less than it saves.
    is_short = sizes.hint(queries) * times <= sizes.hint(keys) or queries == 1
    return [attend_in_groups, *([attend_folded] if is_plain and is_short else [])]
