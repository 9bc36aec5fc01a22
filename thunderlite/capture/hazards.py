"""Finds the operators that eager may refuse for a reason that their metadata doesn't show."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from thunderlite import torch_internals as internals
from thunderlite.capture.runtime_values import RuntimeValues
from thunderlite.capture.traced_tensor import TracedTensor
from thunderlite.capture.unsupported import raise_for_program
from thunderlite.ir import BoundSymbol, TensorProxy
from thunderlite.ops import dtypes
from thunderlite.ops.operators import named_arguments
from thunderlite.transforms.doubtful_writes import are_same_or_apart

_SCALAR_TYPES = frozenset({"number", "Optional[number]", "Tensor"})


def may_overlap(write: BoundSymbol, flat: Sequence[Any]) -> bool:
    """Whether its destination overlaps itself or an operand."""
    slots = [x.slot for x in flat if type(x) is TracedTensor]
    return any(
        target.proxy.meta.may_overlap_itself()
        or any(
            other.memory is target.memory
            and not are_same_or_apart(target.proxy.meta, other.proxy.meta)
            for other in slots
        )
        for target in slots
        if target.proxy in write.writes
    )


def _fits_all(number: Any, kinds: tuple[torch.dtype, ...]) -> bool:
    is_passable = type(number) is not int or dtypes.fits(number, torch.int64)
    return is_passable and all(dtypes.fits(number, kind) for kind in kinds)


def overflows(values: RuntimeValues, statement: BoundSymbol, args: Any, kwargs: Any) -> bool:
    """Whether a run-time scalar is out of the range of a tensor that it meets. That is guarded."""
    op = statement.sym.fn
    given = named_arguments(op, args, kwargs)
    scalars = [
        given[argument.name]
        for argument in internals.schema_of(op).arguments
        if type(given[argument.name]) in (torch.SymInt, torch.SymFloat)
        and str(argument.type) in _SCALAR_TYPES
    ]
    tensors = (t for t in (*statement.inputs, *statement.outputs) if type(t) is TensorProxy)
    kinds = tuple(dict.fromkeys(t.dtype for t in tensors if t.dtype in dtypes.ALL))
    return not all(values.derive(_fits_all, (scalar, kinds), {}) for scalar in scalars)


def check_position(values: RuntimeValues, tensor: Any, dim: int, index: Any) -> None:
    """The check of `select`, which fake tensors leave out for run-time values."""
    size = tensor.shape[dim] if -tensor.ndim <= dim < tensor.ndim else None
    if size is not None and not -size <= index < size:
        index, size = values.specialize((index, size))
        raise_for_program(
            IndexError(f"index {index} is out of bounds for dimension {dim} with size {size}")
        )
