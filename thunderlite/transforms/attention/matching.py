"""Recognises attention that is written out: a product, scales and masks, a softmax, a product.

It looks at ATen's operators, where `matmul`, `einsum` and `bmm` are all one batched product.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from thunderlite.ir import Size
from thunderlite.transforms.attention.kernels import is_safe_scale
from thunderlite.transforms.attention.masks import Masks, hides
from thunderlite.transforms.lookback import Lookback, Step, Use

# From the second product back to the first. With more, it is something else.
_MOST_STEPS = 40


class Masking(NamedTuple):
    mask: Use
    # The scores that it acts on, which it is broadcast to.
    shape: tuple[Size, ...]
    dtype: torch.dtype
    # What a score becomes where the mask is not `seen`. None if the mask is added.
    fill: float | None = None
    seen: bool = True


@dataclass
class WrittenOut:
    """Its operands are those of the products: [n, queries, e], [n, e, keys] and [n, keys, f]."""

    query: Use
    key: Use
    value: Use
    scale: float = 1.0
    # In the program's order.
    maskings: list[Masking] = field(default_factory=list)
    # The shapes that scores and weights have on their way.
    shapes: list[tuple[Size, ...]] = field(default_factory=list)
    # Whether scores are cast to a narrower dtype after a mask has acted on them.
    is_narrowed: bool = False
    # What `baddbmm` multiplies by a `beta` of zero, if it may have a history.
    ignored: Use | None = None


class Matcher:
    def __init__(self, lookback: Lookback, masks: Masks) -> None:
        self._lookback, self._masks = lookback, masks

    def ending_in(self, product: Step) -> WrittenOut | None:
        """All tensors between the two products have no other use."""
        use, dtype, shapes = product.args["self"], product.result.dtype, []
        while (step := self._lookback.sole_maker(use)) and self._only_moves(step, dtype):
            use = step.args["self"]
            shapes.append(use.proxy.shape)
        if step is None or step.name != "_softmax":
            return None
        weights = product.args["self"].proxy
        is_by_row = step.result.shape[-2:] == weights.shape[1:]
        if not is_by_row or step.args["dim"] not in (-1, step.result.ndim - 1):
            return None
        path = self._path_to_product(step.args["self"], dtype, _MOST_STEPS)
        if path is None or (path[0].result.shape, path[0].result.dtype) != (weights.shape, dtype):
            return None
        first, *steps = path
        operands = ("batch1", "batch2") if first.name == "baddbmm" else ("self", "mat2")
        found = WrittenOut(first.args[operands[0]], first.args[operands[1]], product.args["mat2"])
        found.shapes = [*shapes, *(s.result.shape for s in path)]
        pairs = zip(path, steps)
        if not self._take_product(found, first) or not all(self._take(found, *p) for p in pairs):
            return None
        is_aligned = all(m.shape[-2:] == weights.shape[1:] for m in found.maskings)
        return found if is_aligned and is_safe_scale(found.scale) else None

    def _only_moves(self, step: Step, dtype: torch.dtype) -> bool:
        if step.is_cast():
            return {step.result.dtype, step.args["self"].proxy.dtype} <= {dtype, torch.float32}
        return step.keeps_order()

    def _path_to_product(self, use: Any, dtype: torch.dtype, budget: int) -> list[Step] | None:
        """The steps from a product to these scores."""
        step = self._lookback.sole_maker(use) if type(use) is Use and budget else None
        if step is None or step.result.dtype not in (dtype, torch.float32):
            return None
        if step.name in ("bmm", "baddbmm"):
            return [step]
        if step.name in ("add", "mul", "where"):
            operands = [step.args["self"], step.args["other"]]
        elif step.name in ("div", "masked_fill") or self._only_moves(step, dtype):
            operands = [step.args["self"]]
        else:
            return None
        for scores in operands:
            if type(scores) is Use and (
                scores.proxy.shape == step.result.shape or step.keeps_order()
            ):
                # Halving bounds the search through sums of sums.
                left = budget - 1 if scores is operands[0] else budget // 2
                if (path := self._path_to_product(scores, dtype, left)) is not None:
                    return [*path, step]
        return None

    def _number(self, value: Any) -> float | None:
        if type(value) is Use:
            value = self._masks.constant(value)
        return float(value) if type(value) in (int, float) else None

    def _is_fresh(self, use: Use) -> bool:
        """As `q.new_empty(1)` is, which has no history whatever `q` has."""
        while (step := self._lookback.maker(use)) and step.is_cast():
            use = step.args["self"]
        return step is not None and (step.name.startswith("new_") or step.name.endswith("_like"))

    def _take_product(self, found: WrittenOut, step: Step) -> bool:
        if step.name == "bmm":
            return True
        alpha, beta = self._number(step.args["alpha"]), self._number(step.args["beta"])
        found.scale = alpha or 0.0
        if beta == 1:
            found.maskings.append(Masking(step.args["self"], step.result.shape, step.result.dtype))
        elif not self._is_fresh(step.args["self"]):
            found.ignored = step.args["self"]
        return beta in (0, 1)

    def _take(self, found: WrittenOut, before: Step, step: Step) -> bool:
        """Notes what `step` does to the scores, if a kernel can do that."""
        args, shape, dtype = step.args, step.result.shape, step.result.dtype
        if step.is_cast() or step.keeps_order():
            is_narrowing = dtype.itemsize < before.result.dtype.itemsize
            found.is_narrowed |= is_narrowing and bool(found.maskings)
            return True
        is_first = type(args["self"]) is Use and args["self"].proxy is before.result
        other: Any = args.get("value", args.get("other")) if is_first else args["self"]
        if step.name == "add":
            is_mask = type(other) is Use and other.proxy.dtype.is_floating_point
            found.maskings.append(Masking(other, shape, dtype))
            return is_mask and args["alpha"] == 1 and other.proxy.device == step.result.device
        if (number := self._number(other)) is None:
            return False
        if step.name in ("mul", "div"):
            if number <= 0 or args.get("rounding_mode") is not None:
                return False
            return _scale(found, number if step.name == "mul" else 1 / number)
        mask, seen = (
            (args["condition"], is_first) if step.name == "where" else (args["mask"], False)
        )
        found.maskings.append(Masking(mask, shape, dtype, number, seen))
        is_plain = mask.proxy.dtype is torch.bool and mask.proxy.device == step.result.device
        # Another fill raises, or turns infinite on its way into the scores.
        is_held = number == -math.inf or number >= torch.finfo(dtype).min
        return is_plain and is_held and hides(number, dtype)


def _scale(found: WrittenOut, factor: float) -> bool:
    """It also acts on the masks so far."""
    found.scale *= factor
    if any(
        m.fill is None or factor > 1 or not hides(m.fill * factor, m.dtype) for m in found.maskings
    ):
        return False
    found.maskings = [m._replace(fill=m.fill and m.fill * factor) for m in found.maskings]
    return True
