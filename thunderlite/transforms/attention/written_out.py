"""Puts a fused kernel in the place of attention that is written out."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from thunderlite.ir import Size, Trace, sizes, trace_pass
from thunderlite.transforms.attention import heads
from thunderlite.transforms.attention.heads import Attend, Repeat
from thunderlite.transforms.attention.kernels import (
    fit_for_kernels,
    fused_kernel_among,
    without_cudnn,
)
from thunderlite.transforms.attention.masks import FAR_BELOW, Form, Masks
from thunderlite.transforms.attention.matching import Masking, Matcher, WrittenOut
from thunderlite.transforms.attention.second_derivatives import twice_differentiable
from thunderlite.transforms.editing import Declined, Editor, not_a_view
from thunderlite.transforms.lookback import Step, Use
from thunderlite.transforms.rewriting import Predicate, is_fused_on
from thunderlite.transforms.settings import in_plain_state

_PARTS = ("torch.ops.aten.bmm.default", "torch.ops.aten._softmax.default")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# Past this width of a head, no kernel beats two matmuls.
_WIDEST = 256
# Kernels launch a block for each batch and each head, along axes that are this long.
_MOST_BLOCKS = 65535
# Up to this length, the memory-efficient kernel reads a mask up to four times as quickly as cuDNN.
_SHORT = 64
# Scores vanish in a sum that is rounded to multiples of this.
_COARSE = 32


@dataclass(frozen=True)
class _Plan:
    scale: float
    is_causal: bool
    # Those that the kernel has to read.
    maskings: list[Masking]
    # For keys and values, or empty if they have all heads.
    repeats: list[Repeat]
    takes_gradient: bool


def _bias(maskings: list[Masking], masks: list[Tensor], batch: Any) -> Tensor:
    """What the masks make of scores that are zero."""
    bias = torch.zeros((), dtype=maskings[0].dtype, device=masks[0].device)
    for masking, mask in zip(maskings, masks):
        mask = mask[(None,) * (len(masking.shape) - mask.ndim)]
        if mask.ndim == 3:
            mask = mask.unsqueeze(0) if mask.shape[0] == 1 else mask.unflatten(0, batch)
        if masking.fill is None:
            bias = (bias + mask).to(masking.dtype)
        else:
            bias = torch.where(mask if masking.seen else ~mask, bias, masking.fill)
    return bias


def _least_that_swallows(maskings: list[Masking]) -> float:
    """The magnitude of a bias under which scores are lost. A fill takes their place."""
    in_a_sum = _COARSE / torch.finfo(maskings[0].dtype).eps
    return in_a_sum if any(m.fill is None for m in maskings) else min(in_a_sum, -FAR_BELOW)


def _attend_masked(
    plan: _Plan, attend: Attend, q: Tensor, k: Tensor, v: Tensor, masks: list[Tensor]
) -> Tensor:
    """A row that is hidden entirely gets eager's weights, where a kernel would give it zeros."""
    bias = _bias(plan.maskings, masks, q.shape[:2])
    top = bias.amax(-1, keepdim=True)
    # Under a huge number, scores are lost and the weights are even. Under an infinite one, NaN.
    has_scores, is_finite = top.abs() < _least_that_swallows(plan.maskings), top.abs() < math.inf
    bias = torch.where(is_finite, bias - top, 0).to(q.dtype)
    bias = bias.expand(-1, -1, -1, k.shape[2]).contiguous()
    result = attend(fit_for_kernels(torch.where(has_scores, q, 0)), k, v, bias, scale=plan.scale)
    if all(m.fill is not None and m.fill > -math.inf for m in plan.maskings):
        return result
    poison = torch.where(is_finite, 0, math.nan).to(q.dtype)
    if plan.takes_gradient:
        # Weights of NaN also reach the gradients of all values.
        poison = poison * v.sum(2, keepdim=True).repeat_interleave(q.shape[1] // v.shape[1], 1)
    return torch.where(is_finite, result, poison)


def _fused(
    plan: _Plan, attend: Attend, shapes: Any, q: Tensor, k: Tensor, v: Tensor, masks: list[Tensor]
) -> Tensor:
    if plan.repeats:
        k, v = (repeat.distinct_heads(t) for repeat, t in zip(plan.repeats, (k, v)))
    else:
        k, v = k.reshape(shapes[1]), v.reshape(shapes[2])
    q, k, v = q.reshape(shapes[0]), fit_for_kernels(k.mT), fit_for_kernels(v)
    if q.shape[0] > _MOST_BLOCKS or q.shape[1] > _MOST_BLOCKS:
        raise Declined
    if plan.maskings:
        result = _attend_masked(plan, attend, q, k, v, masks)
    else:
        result = attend(fit_for_kernels(q), k, v, None, scale=plan.scale, is_causal=plan.is_causal)
    if plan.takes_gradient:
        # The kernel saves its result, which a product doesn't, so the program may change it.
        result = result.clone(memory_format=torch.contiguous_format)
    return not_a_view(result.flatten(0, 1))


class _Fuser:
    def __init__(self, trace: Trace, is_fused: Predicate, is_replaced: Predicate) -> None:
        self._editor, self._is_fused = Editor(trace, is_replaced), is_fused
        self._lookback, self._is_replaced = self._editor.lookback, is_replaced
        self._masks = Masks(self._lookback)

    def run(self) -> Trace:
        matcher = Matcher(self._lookback, self._masks)
        for at, op in enumerate(self._lookback.operators):
            step = self._lookback.step(at) if op.sym.name == "bmm" else None
            found = step and step.result.dtype in _DTYPES and matcher.ending_in(step)
            if step and found and self._pays(found) and (batch := _batch_shape(found)):
                self._fuse(step, found, batch)
        return self._editor.finished()

    def _pays(self, found: WrittenOut) -> bool:
        q, v = found.query.proxy, found.value.proxy
        are_narrow = all(type(t.shape[2]) is int and 1 < t.shape[2] <= _WIDEST for t in (q, v))
        lengths = (*q.shape[:2], v.shape[1])
        # Sizes that depend on data may be zero.
        is_filled = all(n > 0 if type(n) is int else sizes.is_of_inputs(n) for n in lengths)
        return are_narrow and is_filled and is_fused_on(q, self._is_fused)

    def _operand(self, use: Use, shape: tuple[Size, ...]) -> Use:
        """The tensor as it was before the product reshaped it, and so maybe copied it."""
        chain = [use]
        while (step := self._lookback.sole_maker(chain[-1])) and step.keeps_order():
            chain.append(step.args["self"])
        return next((u for u in reversed(chain) if u.proxy.shape == shape), chain[-1])

    def _fuse(self, product: Step, found: WrittenOut, batch: tuple[Size, ...]) -> None:
        editor, lookback = self._editor, self._lookback
        operands = [found.query, found.key, found.value]
        shapes = [(*batch, *use.proxy.shape[1:]) for use in operands]
        operands = list(map(self._operand, operands, shapes))
        lengths = found.query.proxy.shape[1], found.value.proxy.shape[1]
        forms = [self._masks.form(m.mask, lengths, m.seen) for m in found.maskings]
        maskings = [m for m, form in zip(found.maskings, forms) if form is not Form.OPEN]
        maskings, is_causal = (maskings, False) if None in forms else ([], Form.CAUSAL in forms)
        # Eager gives it a gradient of zeros.
        if found.ignored and editor.takes_gradient(product.at, [found.ignored.proxy]):
            return
        given = [use.proxy for use in (*operands, *(m.mask for m in maskings))]
        takes_gradient = editor.takes_gradient(product.at, given)
        # In a row that an added mask hides, scores are lost but their gradients are not.
        if takes_gradient and any(m.fill is None for m in maskings):
            return
        # One dtype must tell under which numbers scores are lost.
        if maskings and (found.is_narrowed or len({m.dtype for m in maskings}) > 1):
            return
        # And the bias alone must tell where.
        if any(m.fill and -m.fill < _least_that_swallows(maskings) for m in maskings):
            return
        plain = _Plan(found.scale, is_causal, maskings, [], takes_gradient)
        is_static = all(type(n) is int for n in (*batch, *lengths))
        suits_cudnn = is_static and (takes_gradient or not maskings or max(lengths) > _SHORT)
        choices: list[tuple[_Plan, Attend, list[Use]]] = []
        if repeats := self._repeats(operands[1:], shapes[1:]):
            shared = _Plan(found.scale, is_causal, maskings, repeats, takes_gradient)
            for attend in heads.ways_to_share(*lengths, repeats[0].times, not is_causal):
                choices.append((shared, attend, [operands[0], *(r.source for r in repeats)]))
        for plan, attend, uses in (*choices, (plain, F.scaled_dot_product_attention, operands)):
            masks = [m.mask for m in maskings]
            if not all(lookback.is_intact(use, product.at) for use in (*uses, *masks)):
                continue
            if takes_gradient and not all(map(lookback.can_be_saved, (*uses, *masks))):
                continue
            args = shapes, *(use.proxy for use in uses), [use.proxy for use in masks]
            fn = functools.partial(_fused, plan, attend)
            new = editor.recorded_at(product.at, fn if suits_cudnn else without_cudnn(fn), *args)
            kernel = fused_kernel_among(new or ())
            if new and kernel and not self._is_replaced(kernel):
                if takes_gradient:
                    new[new.index(kernel)] = twice_differentiable(kernel)
                editor.replace(product.at, new)
                return

    def _repeats(self, uses: list[Use], shapes: list[tuple[Size, ...]]) -> list[Repeat] | None:
        if [use.proxy.shape for use in uses] != shapes:
            return None
        first, second = (heads.repeat_behind(self._lookback, use) for use in uses)
        return [first, second] if first and second and first.times == second.times else None


def _batch_shape(found: WrittenOut) -> tuple[Size, ...] | None:
    """The batch and the heads that the kernel gets."""
    count, *lengths = found.query.proxy.shape[:2] + found.value.proxy.shape[1:2]
    shapes = list({m.shape: None for m in found.maskings if len(m.shape) != 3})
    if len(shapes) > 1 or any(len(shape) != 4 for shape in shapes):
        return None
    shapes = shapes or [s for s in found.shapes if list(s[-2:]) == lengths]
    return next((shape[:2] for shape in shapes if len(shape) == 4), (count, 1))


def may_have_written_attention(trace: Trace, is_fused: Predicate) -> bool:
    found = {op.sym.name: op for op in trace.operators() if op.sym.path in _PARTS}
    return len(found) == 2 and is_fused_on(found["_softmax"].output, is_fused)


@trace_pass("Fuse attention")
def fuse_attention(trace: Trace, is_fused: Predicate, is_replaced: Predicate) -> Trace:
    """The predicates are those of `functionalize`."""
    return in_plain_state(_Fuser(trace, is_fused, is_replaced).run)
