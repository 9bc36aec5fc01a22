"""Eager's rules for dtypes."""

from __future__ import annotations

from typing import Any

import torch

from thunderlite.ir import NumberProxy, sizes

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
NUMBERS = (*FLOATS, *INTEGERS)
EXACT = (*INTEGERS, torch.bool)
ALL = (*NUMBERS, torch.bool)


def is_inexact(dtype: torch.dtype) -> bool:
    """Only such tensors can take a gradient, or hold a NaN."""
    return dtype.is_floating_point or dtype.is_complex


def computed_in(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def number_type(number: Any) -> type:
    """The Python type of a constant or a run-time number."""
    if isinstance(number, NumberProxy):
        return number.python_type
    if sizes.is_symbolic(number):
        return int if getattr(number, "is_integer", False) else object
    return type(number)


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def result_type(*operands: Any) -> torch.dtype:
    """Tensors of no dimensions, and then numbers, count only if they are of a higher category."""
    of_numbers = {bool: torch.bool, int: torch.int64, float: torch.get_default_dtype()}
    by_rank: dict[int, torch.dtype] = {}
    for x in operands:
        if hasattr(x, "shape"):
            rank, dtype = int(not x.shape), x.dtype
        else:
            rank, dtype = 2, of_numbers[number_type(x)]
        by_rank[rank] = torch.promote_types(by_rank.get(rank, dtype), dtype)
    return max((by_rank[rank] for rank in sorted(by_rank)), key=_category)


def fits(number: Any, dtype: torch.dtype) -> bool:
    """False for a constant out of range. Eager raises for some of those, and wraps others."""
    if type(number) not in (int, float) or dtype == torch.bool:
        return True
    if dtype.is_floating_point:
        return not torch.finfo(dtype).max < abs(number) < float("inf")
    return torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max
