"""Moves the products of PyTorch's math kernel for attention to the tensor cores.

That kernel takes the calls that no fused one does, and multiplies float32 copies of bfloat16
tensors. Here the operands are bfloat16 again. Scores, masks, softmax and dropout stay as they are,
so hidden rows, random numbers and second derivatives do too.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from thunderlite import torch_internals as internals
from thunderlite.ir import BoundSymbol, TensorProxy, Trace, sizes, trace_pass
from thunderlite.transforms.attention.calls import arguments_of, is_attention_call
from thunderlite.transforms.attention.kernels import is_safe_scale
from thunderlite.transforms.editing import Editor
from thunderlite.transforms.own_derivatives import differentiated_by
from thunderlite.transforms.rewriting import Predicate, is_fused_on
from thunderlite.transforms.settings import in_plain_state

aten = torch.ops.aten
# Small gradients of the scores would vanish in float16.
_NARROW = torch.bfloat16
LEAST_PRODUCTS = 1 << 24


def has_tensor_cores(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


class _WideProduct(torch.autograd.Function):
    """PyTorch has no derivative for a product whose result is wider than its operands."""

    @staticmethod
    def forward(ctx: Any, bmm: Any, a: Tensor, b: Tensor, dtype: torch.dtype) -> Any:
        ctx.save_for_backward(a, b)
        return bmm(a, b, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        a, b = ctx.saved_tensors
        grad = grad.to(a.dtype)
        return None, aten.bmm(grad, b.mT), aten.bmm(a.mT, grad), None


def _scores(scale: float, q: Tensor, k: Tensor) -> Any:
    """The kernel gave each operand the root of the scale. Without it, they round back exactly."""
    q, k = ((t / math.sqrt(scale)).to(_NARROW) for t in (q, k))
    return aten.bmm.dtype(q, k, torch.float32) * scale


def _weighted(weights: Tensor, v: Tensor) -> Tensor:
    return weights.to(_NARROW).bmm(v.to(_NARROW)).float()


def _scale_of(call: BoundSymbol) -> Any:
    args = arguments_of(call)
    width = args["query"].shape[-1]
    return width**-0.5 if args["scale"] is None and type(width) is int else args["scale"]


def _pays(call: BoundSymbol, is_fused: Predicate) -> bool:
    result = call.output
    products = [op for op in call.operators() if op.sym.fn is aten.bmm.default]
    if len(products) != 2 or not isinstance(result, TensorProxy) or result.dtype is not _NARROW:
        return False
    query, scores = products[0].args[0], products[0].output
    return (
        scores.dtype is torch.float32
        and sizes.hint(scores.numel() * query.shape[2]) >= LEAST_PRODUCTS
        and is_safe_scale(_scale_of(call))
        # Whoever turns the other kernels off may want this one's precision.
        and all(internals.attention_settings())
        and is_fused_on(result, is_fused)
        and not any(map(is_fused, products))
        and has_tensor_cores(result.device)
    )


def has_math_attention(trace: Trace, is_fused: Predicate) -> bool:
    return any(is_attention_call(s) and _pays(s, is_fused) for s in trace.bound_symbols)


def _narrow(editor: Editor, call: BoundSymbol) -> None:
    operators = enumerate(call.operators(), editor.start_of(call))
    products = [(at, op) for at, op in operators if op.sym.fn is aten.bmm.default]
    codes: list[Any] = [functools.partial(_scores, _scale_of(call)), _weighted]
    for (at, op), code in zip(products, codes):
        if not (new := editor.recorded_at(at, code, *op.args)):
            continue
        if editor.takes_gradient(at, op.inputs):
            new = [
                differentiated_by(_WideProduct.apply, s) if s.sym.fn is aten.bmm.dtype else s
                for s in new
            ]
        editor.replace(at, new)


@trace_pass("Attention on tensor cores")
def narrow_math_attention(trace: Trace, is_fused: Predicate, is_replaced: Predicate) -> Trace:
    """The predicates are those of `functionalize`."""
    editor = Editor(trace, is_replaced)
    calls = [
        s
        for s in editor.trace.bound_symbols
        if is_attention_call(s) and _pays(s, is_fused) and not any(map(is_replaced, s.operators()))
    ]

    def rewrite() -> None:
        for call in calls:
            _narrow(editor, call)

    in_plain_state(rewrite)
    return editor.finished()
