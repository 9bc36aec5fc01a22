"""Triton's spelling of dtypes, constants and elementwise prims."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from thunderlite.ops.dtypes import HALVES

# In the language, and in a signature.
_TYPES = {
    torch.bool: ("int1", "i1"),
    torch.uint8: ("uint8", "u8"),
    torch.int8: ("int8", "i8"),
    torch.int16: ("int16", "i16"),
    torch.int32: ("int32", "i32"),
    torch.int64: ("int64", "i64"),
    torch.float16: ("float16", "fp16"),
    torch.bfloat16: ("bfloat16", "bf16"),
    torch.float32: ("float32", "fp32"),
    torch.float64: ("float64", "fp64"),
}

INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "eq": "==", "ne": "!=", "lt": "<", "le": "<="},
    **{"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"},
    **{"bitwise_left_shift": "<<", "bitwise_right_shift": ">>"},
}

# Functions that a kernel's source includes if it uses them: their parameters, and then their lines.
HELPERS = {
    "maximum": ("a, b", "return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)"),
    "minimum": ("a, b", "return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)"),
    "clamp": ("a, limit", "return tl.minimum(tl.maximum(a, -limit), limit)"),
    "multiply": ("a, b", "return a * b"),
    "floor_div": ("a, b", "return tl.where(a < 0, a - b + 1, a) // b"),
    "floor_mod": ("a, b", "return (a % b + b) % b"),
    "philox_word": (
        "seed, low, high, stream, word",
        "a, b, c, d = tl.philox(seed, low, high, stream, 0)",
        "even, odd = tl.where(word < 2, a, c), tl.where(word < 2, b, d)",
        "return tl.where(word & 1 == 0, even, odd).to(tl.int64)",
    ),
}


def type_name(dtype: torch.dtype) -> str:
    return f"tl.{_TYPES[dtype][0]}"


def signature_type(dtype: torch.dtype) -> str:
    return _TYPES[dtype][1]


def is_plain_literal(value: Any, dtype: torch.dtype) -> bool:
    """Whether Triton reads the bare number as this value, next to a tensor of this dtype."""
    if dtype == torch.float32:
        return 1e-37 < abs(value) < 1e38 or repr(value) == "0.0"
    return dtype in (torch.int32, torch.int64) and abs(value) < 2**31


def constant(value: Any, dtype: torch.dtype, shape: str = "[]") -> str:
    if dtype in HALVES:
        return f"{constant(value, torch.float32, shape)}.to({type_name(dtype)})"
    if repr(value) == "-0.0":  # Triton takes every zero for +0.0.
        return f"({constant(0.0, dtype, shape)} * -1.0)"
    literal = repr(value) if math.isfinite(value) else f'float("{value}")'
    return f"tl.full({shape}, {literal}, {type_name(dtype)})"


def convert(text: str, source: torch.dtype, target: torch.dtype) -> str:
    """Take the same steps as eager, since each of them may round or wrap."""
    if (source in HALVES or target in HALVES) and torch.float32 not in (source, target):
        return convert(convert(text, source, torch.float32), torch.float32, target)
    if target == torch.bool:
        return f"{text} != 0"
    if source.is_floating_point and not target.is_floating_point and target.itemsize < 4:
        text += ".to(tl.int64)" if target == torch.uint8 else ".to(tl.int32)"
    return f"{text}.to({type_name(target)})"


def elementwise(op: str, dtype: torch.dtype, args: Sequence[str]) -> str:
    listed, is_float = ", ".join(args), dtype.is_floating_point
    if op in INFIX:
        return f" {INFIX[op]} ".join(args)
    if op in ("where", "abs"):
        return f"tl.{op}({listed})"
    if op in ("maximum", "minimum"):
        return f"{op}({listed})" if is_float else f"tl.{op}({listed})"
    if op == "neg":  # Triton's minus is `0 - x`, which loses the sign of a zero.
        return f"{listed} * -1.0" if is_float else f"-{listed}"
    if op == "bitwise_not":
        return f"{listed} ^ 255" if dtype == torch.uint8 else f"~{listed}"
    # In float32, `/` and `tl.sqrt` are approximate.
    if op in ("div", "sqrt") and dtype == torch.float32:
        return f"tl.{op}_rn({listed})"
    if op == "div":
        return (" / " if is_float else " // ").join(args)
    if op == "fmod" and not is_float:
        return " % ".join(args)
    return f"libdevice.{'rint' if op == 'round' else op}({listed})"


def combine(reduction: str, dtype: torch.dtype, a: str, b: str) -> str:
    op = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}[reduction]
    return elementwise(op, dtype, (a, b))


def online_step(dtype: torch.dtype, total: str, peak: str, values: str) -> list[str]:
    """Take a block into a maximum, and into a sum of exponentials that is relative to it.

    `tl.exp` is less exact than libdevice's only for terms that are too small to count.
    """
    finite = f"clamp({peak}, {constant(torch.finfo(dtype).max, dtype)})"
    return [
        f"old = {finite}",
        f"{peak} = maximum({peak}, {reduce('amax', values)})",
        f"new = {finite}",
        f"{total} = {total} * tl.exp(old - new) + tl.exp({values} - new)",
    ]


def reduce(reduction: str, text: str) -> str:
    if reduction in ("sum", "exp_sum"):
        return f"tl.sum({text}, 1, keep_dims=True)"
    # `tl.max` and `tl.min` drop NaN.
    helper = {"prod": "multiply", "amax": "maximum", "amin": "minimum"}[reduction]
    return f"tl.reduce({text}, 1, {helper}, keep_dims=True)"
