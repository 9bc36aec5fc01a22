"""Holds what an executor's function returns to the metadata that the trace relies on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from thunderlite.ir import BoundSymbol, Proxy, TensorMeta, TensorProxy, sizes
from thunderlite.ops.layouts import laid_out, steps_agree
from thunderlite.ops.replacements import local_aliases


class Mismatch(Exception):
    """Its text goes on from the name of the function."""


class Due(NamedTuple):
    """A tensor among the results. Positions count the flat arguments."""

    meta: TensorMeta
    # The argument that it is, or is a view of.
    same_as: int | None = None
    view_of: int | None = None


def results_due(call: BoundSymbol) -> Any:
    """Its output, with a `Due` for each tensor, `Proxy` for what is unknown, and else None."""
    aliases = local_aliases(call)
    places = {x: i for i, x in enumerate(call.flat_args) if isinstance(x, Proxy)}

    def due(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(due, value))
        if isinstance(value, TensorProxy):
            return Due(value.meta, places.get(value), places.get(aliases.storage(value)))
        return Proxy if isinstance(value, Proxy) else None

    return due(call.output)


def address_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def check_tensor(got: Any, shape: Sequence[Any], device: torch.device, what: str) -> None:
    if not isinstance(got, torch.Tensor):
        raise Mismatch(f"returned {type(got).__name__} for {what}, where a tensor is due")
    if got.shape != shape and (
        got.ndim != len(shape) or any(type(b) is int and a != b for a, b in zip(got.shape, shape))
    ):
        shapes = f"{list(got.shape)} for {what}, where {list(shape)}"
        raise Mismatch(f"returned the shape {shapes} is due")
    if got.device != device or got.layout is not torch.strided:
        found = f"a {got.layout} tensor on {got.device}".replace("torch.", "")
        raise Mismatch(f"returned {found} for {what}, where a strided one on {device} is due")


class Conformer:
    """For one call. `given` are its flat arguments, and `formal` the same as the trace has them."""

    def __init__(self, given: Sequence[Any], formal: Sequence[Any], written: Sequence[int]) -> None:
        self._given, self._formal, self._written = given, formal, written
        self._in_use = {address_of(t) for t in given if isinstance(t, torch.Tensor)}

    def conform(self, got: Any, due: Any, what: str = "its result") -> Any:
        if type(due) is Due:
            return self._tensor(got, due, what)
        if type(due) is not tuple:
            return None if due is None else got
        if not isinstance(got, tuple | list) or len(got) != len(due):
            found = f"{len(got)} values" if isinstance(got, tuple | list) else type(got).__name__
            raise Mismatch(f"returned {found} for {what}, where {len(due)} values are due")
        return tuple([self.conform(a, b, f"{what}[{i}]") for i, (a, b) in enumerate(zip(got, due))])

    def _shape(self, meta: TensorMeta) -> tuple[Any, ...]:
        """With the sizes that the arguments tell."""
        if all(type(n) is int for n in meta.shape):
            return meta.shape
        known: dict[Any, Any] = {}
        for formal, value in zip(self._formal, self._given):
            if isinstance(formal, TensorMeta):
                known.update(p for p in zip(formal.shape, value.shape) if type(p[0]) is not int)
            elif sizes.is_symbolic(formal):
                known[formal] = value
        return tuple(n if type(n) is int else sizes.plain(n.xreplace(known)) for n in meta.shape)

    def _tensor(self, got: Any, due: Due, what: str) -> torch.Tensor:
        meta = due.meta
        if due.same_as is not None and (got is None or due.same_as not in self._written):
            return self._given[due.same_as]
        check_tensor(got, self._shape(meta), meta.device, what)
        if got.dtype != meta.dtype:
            # A kernel of its own knows nothing of autocast.
            if not (torch.is_autocast_enabled(meta.device.type) and got.is_floating_point()):
                raise Mismatch(f"returned {got.dtype} for {what}, where {meta.dtype} is due")
            got = got.to(meta.dtype)
        if due.same_as is not None:
            # A function that stands for a write in place may return the new values instead.
            target = self._given[due.same_as]
            if got.data_ptr() != target.data_ptr():
                target.detach().copy_(got)
            return target
        if due.view_of is not None:
            is_shared = address_of(got) == address_of(self._given[due.view_of])
            if not (is_shared and steps_agree(got, meta.strides)):
                view = f"a view of its argument with the strides {meta.strides}"
                raise Mismatch(f"returned another tensor for {what}, where {view} is due")
            return got
        return self.new(got, meta)

    def new(self, got: torch.Tensor, meta: TensorMeta) -> torch.Tensor:
        """With memory of its own, since what follows may write to it."""
        is_shifted = got.storage_offset() != 0 and meta.offset == 0
        must_copy = is_shifted or address_of(got) in self._in_use
        got = laid_out(got.detach() if got.requires_grad else got, meta, must_copy)
        self._in_use.add(address_of(got))
        if meta.is_conj:
            return got.conj_physical().conj()
        return got
