"""Rewrites subscripts that can't be traced as they stand.

PyTorch's C code would fix the values of their integers, and needs to count what their masks select.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunderlite import torch_internals as internals
from thunderlite.capture.traced_tensor import TracedTensor
from thunderlite.capture.unsupported import raise_for_program

aten = torch.ops.aten

_MASK_DTYPES = (torch.bool, torch.uint8)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8)

Call = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def _with_numbers(call: Call, index: Any) -> Any:
    if type(index) is tuple:
        return tuple(_with_numbers(call, item) for item in index)
    if type(index) is slice:
        return slice(*_with_numbers(call, (index.start, index.stop, index.step)))
    if type(index) is TracedTensor and index.ndim == 0 and index.dtype in _INTEGERS:
        return call(internals.TensorBase.item, (index,), {})
    return index


def _dims_taken(item: Any) -> int:
    if item is None or item is Ellipsis or type(item) is bool:
        return 0
    is_mask = type(item) is TracedTensor and item.dtype in _MASK_DTYPES
    return int(item.ndim) if is_mask else 1


def with_open_integers(call: Call, tensor: Any, index: Any) -> tuple[Any, Any]:
    """A tensor and an index that mean the same. PyTorch too selects by integers first."""
    index = _with_numbers(call, index)
    items = index if type(index) is tuple else (index,)
    kinds = [type(item) for item in items]
    spare = tensor.ndim - sum(map(_dims_taken, items))
    if torch.SymInt not in kinds or list in kinds or tuple in kinds or spare < 0:
        return tensor, index
    dim, rest = 0, []
    for item in items:
        if type(item) is torch.SymInt:
            tensor = call(torch.select, (tensor, dim, item), {})
        else:
            rest.append(item)
            dim += spare if item is Ellipsis else _dims_taken(item)
    return tensor, tuple(rest)


def has_masks(indices: Sequence[Any]) -> bool:
    return any(i is not None and i.dtype in _MASK_DTYPES for i in indices)


def check_masks(tensor: Any, indices: Sequence[Any]) -> None:
    """Fake tensors leave this out, and so would give no guards for it."""
    start = 0
    for index in indices:
        is_mask = index is not None and index.dtype in _MASK_DTYPES
        end = start + (index.ndim if is_mask else 1)
        if is_mask and index.shape != tensor.shape[start:end]:
            raise_for_program(IndexError("The shape of the mask does not match the tensor's"))
        start = end


def without_masks(record: Callable[..., Any], tensor: Any, indices: Sequence[Any]) -> list[Any]:
    """The indices of an operator, with positions for each mask. `record` runs an operator."""
    expanded: list[Any] = []
    for index in indices:
        if index is None or index.dtype not in _MASK_DTYPES:
            expanded.append(index)
            continue
        places = record(aten.nonzero.default, index)
        expanded += (record(aten.select.int, places, 1, d) for d in range(index.ndim))
    return expanded
