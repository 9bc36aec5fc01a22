"""Symbols for PyTorch's operators. What an operator does is read off its schema and its tags."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from thunderlite import distributed_internals as distributed
from thunderlite import torch_internals as internals
from thunderlite.ir import BoundSymbol, Level, Symbol, Tag, TensorProxy, trees
from thunderlite.ops.collectives import is_in_place_collective, waited_for
from thunderlite.ops.dtypes import is_inexact
from thunderlite.ops.launches import is_launch

aten = torch.ops.aten

# Views whose schemas say otherwise, to keep them from autograd's checks.
UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"}
_SOLVERS = ("linalg_eig", "_linalg_", "cholesky", "linalg_lstsq", "masked_scatter")
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
_COPIES = ("cat", "stack", "copy", "copy_", "fill", "fill_")
# PyTorch lacks the tag on these, or on some of their overloads.
_ALSO_POINTWISE = frozenset({"rsub", "floor_divide", "masked_fill", "complex", "polar"})


@functools.cache
def operator_symbol(op: Any, also_written: tuple[int, ...] = ()) -> Symbol:
    """The symbol of an overload such as `torch.ops.aten.add.Tensor`. Its `fn` is that overload."""
    schema = internals.schema_of(op)
    namespace, name = schema.name.split("::")
    written = tuple(
        arg.name if arg.kwarg_only else position
        for position, arg in enumerate(schema.arguments)
        if arg.alias_info is not None and arg.alias_info.is_write
    )
    tags = set()
    returns_alias = any(r.alias_info and not r.alias_info.is_write for r in schema.returns)
    if returns_alias or (namespace == "aten" and name in UNDECLARED_VIEWS):
        tags.add(Tag.VIEW)
    # With no result and no write, an operator is called for a check or some other effect. What
    # another library's operator does besides its result, such as drawing numbers, is unknown.
    if not (schema.returns or written) or namespace not in ("aten", "prims"):
        tags.add(Tag.EFFECT)
    path = f"torch.ops.{op}"
    return Symbol(name, op, Level.OPERATOR, frozenset(tags), written + also_written, path)


@functools.cache
def out_of_place(op: Any) -> Any:
    """`add.Tensor` for `add_.Tensor` and for `add.out`, or None if there is no such operator."""

    def signature(op: Any) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in internals.schema_of(op).arguments if not a.is_out]

    if not isinstance(op, internals.OPERATOR_TYPES) or op.namespace != "aten":
        return None
    packet = getattr(aten, operator_symbol(op).name.removesuffix("_"), None)
    candidates = (getattr(packet, name) for name in (packet.overloads() if packet else ()))
    pure = (c for c in candidates if not internals.schema_of(c).is_mutable)
    return next((c for c in pure if signature(c) == signature(op)), None)


def as_view(op: Any) -> Any:
    """`squeeze.dim` for `squeeze_.dim`. None if no view makes that change of metadata."""
    view = out_of_place(op)
    return view if view is not None and Tag.VIEW in operator_symbol(view).tags else None


@functools.cache
def aten_name(op: Any) -> str:
    """Without its overload. Empty for an operator of another namespace."""
    return str(op.overloadpacket.__name__) if op.namespace == "aten" else ""


def named_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of a call under its name in the schema, defaults included."""
    return {
        arg.name: args[i] if i < len(args) else kwargs.get(arg.name, arg.default_value)
        for i, arg in enumerate(internals.schema_of(op).arguments)
    }


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


def _draws_random_numbers(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    named = named_arguments(op, args, kwargs)
    rate = named.get("dropout_p", named.get("dropout"))
    return not (type(rate) in (int, float) and rate == 0)


def _undeclared_writes(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[int, ...]:
    """The batch norm operators update their running statistics, which their schemas leave out."""
    if "batch_norm" not in op.__name__ or "backward" in op.__name__ or "legit" in op.__name__:
        return ()
    named = named_arguments(op, args, kwargs)
    if not named.get("training", "_stats" in op.__name__):
        return ()
    return tuple(i for i, name in enumerate(named) if name in ("running_mean", "running_var"))


def writes_unseen(op: BoundSymbol) -> bool:
    """Whether it writes to memory directly, past PyTorch's checks and version counters."""
    return is_launch(op) or is_in_place_collective(op) or op.sym.fn is waited_for


def versioned_writes(op: BoundSymbol) -> tuple[TensorProxy, ...]:
    """The writes that autograd sees. Of ATen's, those are to `self` in place, and to `out=`."""
    fn: Any = op.sym.fn
    if writes_unseen(op):
        return ()
    if not op.writes or op.is_composite or getattr(fn, "namespace", None) != "aten":
        return op.writes
    is_in_place = op.sym.name.endswith("_")
    written = tuple(at for at in op.sym.written if is_in_place or type(at) is str)
    return op.replace(sym=replace(op.sym, written=written)).writes


def is_pointwise(op: Any) -> bool:
    """Whether each result depends on one element of each operand, after broadcasting."""
    return torch.Tag.pointwise in op.tags or aten_name(op) in _ALSO_POINTWISE


@functools.cache
def _is_total(op: Any) -> bool:
    """A quick answer for most operators: no values can make this one raise."""
    name = operator_symbol(op).name
    is_partial = name.rstrip("_") in _DIVISIONS or name.startswith("binary_cross")
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return torch.Tag.pointwise in op.tags and not (is_partial or is_random)


def _may_raise(op: Any, args: Sequence[Any], kwargs: Any) -> bool:
    """Errs towards yes. On a GPU a bad index ends the process, so there is nothing to catch."""
    symbol = operator_symbol(op)
    if aten_name(op) == "histc":
        # Only with no range given does it look for one in the values.
        named = named_arguments(op, args, kwargs)
        are_known = {type(named["min"]), type(named["max"])} <= {int, float}
        return not (are_known and -math.inf < named["min"] < named["max"] < math.inf)
    if Tag.EFFECT in symbol.tags or symbol.name.startswith(_SOLVERS):
        # If a collective fails, making it again would not help.
        return not distributed.is_collective(op)
    if _is_total(op):
        return False
    tensors = [t for t in trees.leaves(args) if isinstance(t, TensorProxy)]
    if Tag.VIEW in symbol.tags or not tensors or tensors[0].device.type != "cpu":
        return False
    if torch.Tag.nondeterministic_seeded in op.tags or symbol.name.startswith("binary_cross"):
        return True
    integers = [t for t in tensors if not is_inexact(t.dtype)]
    if symbol.name.rstrip("_") in _DIVISIONS:
        return len(integers) == len(tensors)
    has_indices = len(tensors) > 1 and any(t.dtype != torch.bool for t in integers)
    return has_indices and torch.Tag.pointwise not in op.tags and symbol.name not in _COPIES


def bind_operator(op: Any, *args: Any, output: Any = None, **kwargs: Any) -> BoundSymbol:
    """A statement that calls `op`, with the tags and writes that these arguments give it."""
    found = {
        Tag.RANDOM: _draws_random_numbers(op, args, kwargs),
        Tag.MAY_RAISE: _may_raise(op, args, kwargs),
    }
    tags = frozenset(tag for tag, holds in found.items() if holds)
    symbol = operator_symbol(op, _undeclared_writes(op, args, kwargs))
    return BoundSymbol(symbol, args, kwargs, output, own_tags=tags)
