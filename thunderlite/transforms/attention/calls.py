"""Spares calls of `scaled_dot_product_attention` their needless masks and copies."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from thunderlite import torch_internals as internals
from thunderlite.ir import BoundSymbol, TensorProxy, Trace, trace_pass
from thunderlite.ops.operators import named_arguments
from thunderlite.transforms.attention import heads
from thunderlite.transforms.attention.heads import Attend, Repeat
from thunderlite.transforms.attention.kernels import (
    fit_for_kernels,
    fused_kernel_among,
    is_safe_scale,
    without_cudnn,
)
from thunderlite.transforms.attention.masks import Form, Masks
from thunderlite.transforms.editing import Declined, Editor
from thunderlite.transforms.lookback import Use
from thunderlite.transforms.rewriting import Predicate, is_fused_on
from thunderlite.transforms.settings import Setting, in_plain_state


def arguments_of(call: BoundSymbol) -> dict[str, Any]:
    schema = torch.ops.aten.scaled_dot_product_attention.default
    return named_arguments(schema, call.args, call.kwargs)


def is_attention_call(bsym: BoundSymbol) -> bool:
    """Within a block of `sdpa_kernel`, capture leaves only operators, and so those stay."""
    return bsym.sym.fn is F.scaled_dot_product_attention and bsym.executor is None


def _plans_each_step(call: BoundSymbol) -> bool:
    """Whether cuDNN decodes from a cache that grows, though the user has not asked for it."""
    kernel = fused_kernel_among(call.operators())
    if kernel is None or "cudnn" not in kernel.sym.name or not all(internals.attention_settings()):
        return False
    query, key = kernel.args[:2]
    return query.shape[2] == 1 and type(key.shape[2]) is not int


def _may_gain(call: BoundSymbol, has_copies: bool, is_fused: Predicate) -> bool:
    args = arguments_of(call)
    tensors = [args[name] for name in ("query", "key", "value")]
    may_repeat = has_copies and not args["enable_gqa"]
    if args["attn_mask"] is None and not may_repeat and not _plans_each_step(call):
        return False
    if not all(isinstance(t, TensorProxy) and t.ndim == 4 for t in tensors):
        return False
    if args["scale"] is not None and not is_safe_scale(args["scale"]):
        return False
    # Unlike the fused ones, the math kernel has second derivatives.
    kernel = fused_kernel_among(call.operators())
    return kernel is not None and is_fused_on(tensors[0], is_fused) and not is_fused(call)


def attention_calls(trace: Trace, is_fused: Predicate) -> list[BoundSymbol]:
    """Those that `simplify_attention` may change."""
    if not (calls := list(filter(is_attention_call, trace.bound_symbols))):
        return []
    clones = (op for op in trace.operators() if op.sym.fn is torch.ops.aten.clone.default)
    has_copies = any(isinstance(op.output, TensorProxy) and op.output.ndim == 5 for op in clones)
    return [call for call in calls if _may_gain(call, has_copies, is_fused)]


def _require_one_length(k: Any, v: Any) -> None:
    """PyTorch's CPU kernel refuses others only through a mask, which may be about to go."""
    if k.is_cpu and k.shape[2] != v.shape[2]:
        raise Declined


def _on_distinct_heads(
    attend: Attend, repeats: list[Repeat], q: Any, k: Any, v: Any, mask: Any, options: Any
) -> Any:
    k, v = (fit_for_kernels(r.distinct_heads(t)) for r, t in zip(repeats, (k, v)))
    _require_one_length(k, v)
    return attend(q, k, v, mask, **options)


def _as_given(q: Any, k: Any, v: Any, mask: Any, options: Any) -> Any:
    _require_one_length(k, v)
    return F.scaled_dot_product_attention(q, k, v, mask, **options)


class _Simplifier:
    def __init__(self, trace: Trace, is_replaced: Predicate) -> None:
        self._editor = Editor(trace, is_replaced)
        self._lookback, self._is_replaced = self._editor.lookback, is_replaced
        self._masks = Masks(self._lookback)

    def run(self, results: set[Any]) -> Trace:
        editor = self._editor
        for call, setting in zip(editor.trace.bound_symbols, editor.splicer.settings):
            is_wanted = is_attention_call(call) and call.output in results
            if is_wanted and not any(map(self._is_replaced, call.operators())):
                self._simplify(call, setting)
        return editor.finished()

    def _simplify(self, call: BoundSymbol, setting: Setting) -> None:
        before = fused_kernel_among(call.operators())
        for fn, *args, mask, options in self._spellings(call):
            if mask is None and _plans_each_step(call):
                fn = without_cudnn(fn)
            new = self._editor.recorded(call, setting, fn, *args, mask, options)
            after = fused_kernel_among(new or ())
            # Kernels differ in what they give for a row that a mask hides entirely.
            if new and before and after and (mask is None or after.sym is before.sym):
                return self._editor.replace(call, [op.tagged(*call.own_tags) for op in new])
        if arguments_of(call)["attn_mask"] is not None and len(call.subsymbols) > 1:
            # Its operators convert and pad the mask, which all layers can then share.
            self._editor.open(call)
        return None

    def _spellings(self, call: BoundSymbol) -> Iterator[tuple[Any, ...]]:
        """Functions with their arguments, the best first."""
        args, start = arguments_of(call), self._editor.start_of(call)
        q, k, v, mask = (args[name] for name in ("query", "key", "value", "attn_mask"))
        options = {name: args[name] for name in ("dropout_p", "is_causal", "scale")}
        lengths, form = (q.shape[2], k.shape[2]), None
        if isinstance(mask, TensorProxy) and options["is_causal"] is False:
            form = self._masks.form(Use(mask, start), lengths)
        if form is not None:
            mask, options["is_causal"] = None, form is Form.CAUSAL
        if repeats := self._repeats(call, q, k, v):
            is_plain = options["is_causal"] is False and options["dropout_p"] == 0
            for attend in heads.ways_to_share(*lengths, repeats[0].times, is_plain):
                fn = functools.partial(_on_distinct_heads, attend, repeats)
                yield fn, q, *(r.source.proxy for r in repeats), mask, options
        if form is not None or _plans_each_step(call):
            yield _as_given, q, k, v, mask, {**options, "enable_gqa": args["enable_gqa"]}

    def _repeats(self, call: BoundSymbol, q: Any, k: Any, v: Any) -> list[Repeat] | None:
        lookback, start, repeats = self._lookback, self._editor.start_of(call), []
        is_saved = self._editor.takes_gradient(start, call.inputs)
        for tensor in (k, v):
            readers = (at for at, op in enumerate(call.operators(), start) if tensor in op.inputs)
            repeat = heads.repeat_behind(lookback, Use(tensor, next(readers)))
            if repeat is None or tensor is q or tensor.shape[:2] != q.shape[:2]:
                return None
            if not lookback.is_intact(repeat.source, start):
                return None
            if is_saved and not lookback.can_be_saved(repeat.source):
                return None
            repeats.append(repeat)
        return repeats if repeats[0].times == repeats[1].times else None


@trace_pass("Simplify attention")
def simplify_attention(trace: Trace, calls: list[BoundSymbol], is_replaced: Predicate) -> Trace:
    return in_plain_state(_Simplifier(trace, is_replaced).run, {call.output for call in calls})
