"""Finds the calls that fake tensors take and kernels refuse.

If nothing used the result of such a call, no kernel would run, and eager's error would be lost.
"""

from __future__ import annotations

import re
import warnings
from typing import Any

import torch

from thunderlite.ir import NumberProxy, TensorProxy, sizes, trees
from thunderlite.ops import layouts
from thunderlite.ops.dtypes import is_inexact
from thunderlite.ops.fake_tensors import Results, TensorResult
from thunderlite.ops.operators import aten_name, is_pointwise, operator_symbol

# Where each has the values that it puts at indices.
_SOURCES = {"index_copy": 3, "index_add": 3, "index_put": 2, "put": 2}
_PARTS = {
    torch.ops.aten.slice_scatter.default: torch.ops.aten.slice.Tensor,
    torch.ops.aten.select_scatter.default: torch.ops.aten.select.int,
    torch.ops.aten.diagonal_scatter.default: torch.ops.aten.diagonal.default,
}
# Of a tensor that is made for a trial run.
_MOST_ELEMENTS = 1 << 22
# The same, for the many operators on integers that nearly always have a kernel.
_FEW_ELEMENTS = 1 << 16


class KernelRefuses(RuntimeError):
    """Fake tensors take a call for which eager raises."""


def example_number(leaf: Any) -> Any:
    return leaf.python_type(1) if isinstance(leaf, NumberProxy) else sizes.hint(leaf)


def check_call(op: Any, flat: list[Any], spec: Any, results: Results) -> None:
    if op.namespace != "aten":
        return
    _check_source(op, flat, spec)
    _check_part(op, flat, spec)
    # A trial must not advance a generator.
    if operator_symbol(op).tags or torch.Tag.nondeterministic_seeded in op.tags:
        return
    tensors = [x for x in flat if isinstance(x, TensorProxy)]
    # An `out=` is a keyword, and has no elements if it is there to be resized.
    args = spec.unflatten(flat)[0]
    operands = [x for x in trees.leaves(args) if isinstance(x, TensorProxy)]
    is_empty = any(0 in x.shape for x in operands)
    if is_pointwise(op) or any(tag.name == "reduction" for tag in op.tags):
        has_bools = is_pointwise(op) and bool in map(type, flat)
        dtypes = {x.dtype for x in tensors}
        if is_empty or has_bools or len(dtypes) > 1 or not all(map(is_inexact, dtypes)):
            _try_on_ones(op, flat, spec, longest=1, is_empty=is_empty)
    elif is_empty:
        # Made-up values could be what it refuses, so there must be none but weights.
        if aten_name(op) == "convolution" or all(0 in x.shape for x in tensors):
            _try_at_full_size(op, flat, spec, tensors)
    elif _computes_on_exact_dtypes(flat, tensors):
        made = [leaf.meta.shape for leaf in results.leaves if isinstance(leaf, TensorResult)]
        shapes = [x.shape for x in tensors] + made
        if all(map(_is_known, flat)) and all(map(_is_small, shapes)):
            _try_on_ones(op, flat, spec, longest=_FEW_ELEMENTS)
        elif not any(isinstance(x, list | tuple) for x in args):
            # With no list among the arguments, there are no sizes that a result could have.
            _try_on_ones(op, flat, spec, longest=1)


def _computes_on_exact_dtypes(flat: list[Any], tensors: list[TensorProxy]) -> bool:
    """Whether it takes bools, or integers that can't be indices, and moves nothing to a device."""
    exact = {x.dtype for x in tensors if not is_inexact(x.dtype)}
    are_values = exact == {torch.bool} or (bool(exact) and len(tensors) == 1)
    return are_values and not any(isinstance(x, torch.device) for x in flat)


def _is_small(shape: Any) -> bool:
    return all(map(_is_known, shape)) and sizes.hint(sizes.numel(shape)) <= _FEW_ELEMENTS


def _check_source(op: Any, flat: list[Any], spec: Any) -> None:
    """Fake tensors put any dtype at indices, and slices of any shape."""
    name = aten_name(op).rstrip("_")
    if (position := _SOURCES.get(name)) is None or len(args := spec.unflatten(flat)[0]) <= position:
        return
    target, source = args[0], args[position]
    # Under a mask, a single value is a fill.
    if source.dtype != target.dtype and (name != "index_put" or source.numel() != 1):
        raise KernelRefuses(f"{name} puts {source.dtype} into {target.dtype}")
    if name in ("index_add", "index_copy") and target.ndim and source.ndim:
        due = list(target.shape)
        due[args[1]] = args[2].numel()
        pairs = [(m, n) for m, n in zip(due, source.shape) if _is_known(m) and _is_known(n)]
        if target.ndim != source.ndim or any(sizes.hint(m) != sizes.hint(n) for m, n in pairs):
            raise KernelRefuses(f"{name} puts slices of another shape into its tensor")
    if name == "index_put" and all(map(_is_known, flat)):
        _check_broadcast(*args[:3])


def _on_meta(x: TensorProxy) -> torch.Tensor:
    return torch.empty([sizes.hint(n) for n in x.shape], dtype=x.dtype, device="meta")


def _check_broadcast(target: TensorProxy, indices: list[Any], values: TensorProxy) -> None:
    # How many elements a mask picks is not known yet.
    if values.ndim and all(i is None or i.dtype in (torch.int32, torch.int64) for i in indices):
        due = torch.ops.aten.index(_on_meta(target), [i and _on_meta(i) for i in indices]).shape
        pairs = zip(reversed(values.shape), reversed(due))
        if values.ndim > len(due) or any(sizes.hint(m) not in (1, n) for m, n in pairs):
            raise KernelRefuses("index_put has values of another shape than its indices pick")


def _check_part(op: Any, flat: list[Any], spec: Any) -> None:
    """Fake tensors let `slice_scatter` and its like put in a part of any shape."""
    if (view := _PARTS.get(op)) is None or not all(map(_is_known, flat)):
        return
    (base, part, *place), kwargs = spec.unflatten(map(sizes.hint, flat))
    if view(_on_meta(base), *place, **kwargs).shape != tuple(map(sizes.hint, part.shape)):
        raise KernelRefuses(f"{aten_name(op)} is given a part of another shape than its place")


def _refusal(op: Any, leaves: list[Any], spec: Any) -> str | None:
    args, kwargs = spec.unflatten(leaves)
    try:
        with warnings.catch_warnings(action="ignore"):
            op(*args, **kwargs)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return str(error)
    return None


def _try_on_ones(op: Any, flat: list[Any], spec: Any, longest: int, is_empty: bool = False) -> None:
    """For `floor` of bools, or `max` of no elements. Sizes are cut down to `longest`."""

    def tiny(leaf: Any, on_cpu: bool) -> Any:
        if not isinstance(leaf, TensorProxy):
            return example_number(leaf)
        shape = [min(sizes.hint(size), longest) for size in leaf.shape]
        return torch.ones(shape, dtype=leaf.dtype, device="cpu" if on_cpu else leaf.device)

    # The CPU is asked first, since a GPU would load each kernel.
    for on_cpu in (True, False):
        message = _refusal(op, [tiny(x, on_cpu) for x in flat], spec)
        if message is None:
            return
        if not is_empty and not re.search("not (yet )?implemented for|not support", message):
            return
    raise KernelRefuses(message)


def _is_known(leaf: Any) -> bool:
    """Whether its hints are this call's values. Those of numbers from data are only guesses."""
    if isinstance(leaf, TensorProxy):
        return all(map(_is_known, leaf.shape))
    return (
        sizes.is_of_inputs(leaf) if sizes.is_symbolic(leaf) else not isinstance(leaf, NumberProxy)
    )


def _try_at_full_size(op: Any, flat: list[Any], spec: Any, tensors: list[TensorProxy]) -> None:
    """For a pool or a resampling of no pixels, where the other arguments depend on the sizes."""
    if not all(map(_is_known, flat)) or layouts.is_being_captured([x.meta for x in tensors]):
        return
    if any(sizes.hint(x.numel()) > _MOST_ELEMENTS for x in tensors):
        return
    leaves = [
        layouts.zeros_like(x.meta) if isinstance(x, TensorProxy) else sizes.hint(x) for x in flat
    ]
    if (message := _refusal(op, leaves, spec)) is not None:
        raise KernelRefuses(message)
