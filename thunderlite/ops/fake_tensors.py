"""Asks PyTorch's fake tensors for the metadata of results, and mends what they get wrong."""

from __future__ import annotations

import functools
import re
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import optree
import torch

from thunderlite import torch_internals as internals
from thunderlite.ir import TensorMeta, TensorProxy, sizes, trees
from thunderlite.ops.operators import aten_name, named_arguments

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# They work in place and return nothing. Fake tensors know only some of their overloads.
_FUSED_OPTIMIZERS = ("_fused_adam_.", "_fused_adamw_.", "_fused_sgd_.", "_fused_adagrad_.")
_SPLITS = {
    torch.ops.aten.split.Tensor: torch.ops.aten.split_with_sizes.default,
    torch.ops.aten.unsafe_split.Tensor: torch.ops.aten.unsafe_split_with_sizes.default,
}
_VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
# They return the normalized tensor, and then two statistics.
_NORMS = re.compile(
    r"_?native_(layer|group|batch)_norm(_legit\w*)?|_batch_norm_(with|no)_update\w*"
)
_lock = threading.RLock()
_fake_tensors = functools.cache(internals.FakeTensors)


class TensorResult(NamedTuple):
    meta: TensorMeta
    # Positions among the flat arguments: of the tensor that this one is, or is a view of.
    same_as: int | None = None
    view_of: int | None = None


class Results(NamedTuple):
    leaves: tuple[Any, ...]
    spec: optree.PyTreeSpec


def to_ir(value: Any) -> Any:
    """A symbolic number as a trace holds it. Any other value stays."""
    return value.node.expr if type(value) in _SYMBOLIC else value


def meta_of(tensor: torch.Tensor) -> TensorMeta:
    return TensorMeta(
        tuple(map(to_ir, tensor.shape)),
        tuple(map(to_ir, tensor.stride())),
        tensor.dtype,
        tensor.device,
        to_ir(tensor.storage_offset()),
        tensor.is_conj(),
        tensor.is_neg(),
    )


def with_stand_ins(meta: TensorMeta, from_ir: Callable[[Any], Any]) -> TensorMeta:
    """`meta` as PyTorch takes it."""
    return meta if meta.is_static() else meta.mapped(from_ir)


def _results_by_schema(op: Any, flat: list[Any], spec: Any) -> Results | None:
    """An operator that returns nothing, or just what it writes to, needs no fake implementation."""
    schema = internals.schema_of(op)
    positions = named_arguments(op, *spec.unflatten(range(len(flat))))
    written = {
        frozenset(arg.alias_info.before_set): positions[arg.name]
        for arg in schema.arguments
        if arg.alias_info and arg.alias_info.is_write and str(arg.type) == "Tensor"
    }
    found: list[Any] = [
        r.alias_info and written.get(frozenset(r.alias_info.before_set)) for r in schema.returns
    ]
    # An `out=` with no elements is there to be resized.
    if any(at is None or flat[at].numel() == 0 for at in found):
        return None
    leaves = tuple(TensorResult(flat[at].meta, at, at) for at in found)
    shape = tuple(found) if len(found) > 1 else next(iter(found), None)
    return Results(leaves, trees.flatten(shape)[1])


def _with_dims_from_the_front(op: Any, args: Any) -> Any:
    """For reductions. In torch 2.11 a fake norm keeps an axis of 1 that is named from the back."""
    names = [arg.name for arg in internals.schema_of(op).arguments]
    if op.namespace != "aten" or "keepdim" not in names or "dim" not in names[: len(args)]:
        return args
    at, rank = names.index("dim"), args[0].ndim
    if not isinstance(args[at], list | tuple):
        return args
    dims = [d + rank if type(d) is int and -rank <= d < 0 else d for d in args[at]]
    return (*args[:at], dims, *args[at + 1 :])


def _without_empty_split(op: Any, args: Any) -> tuple[Any, Any]:
    """Fake tensors fail to split a dimension of no elements, which gives one empty piece."""
    if op in _SPLITS and args[1] > 0 and args[0].ndim and args[0].size((*args, 0)[2]) == 0:
        return _SPLITS[op], (args[0], [0], *args[2:])
    return op, args


def _without_overlap(op: Any, meta: TensorMeta) -> TensorMeta:
    """`slice_scatter` and its like keep their input's strides, but not those of an `expand`."""
    is_spread = any(step == 0 and size != 1 for size, step in zip(meta.shape, meta.strides))
    return meta.dense() if is_spread and aten_name(op).endswith("_scatter") else meta


def _with_mixed_dtypes(op: Any, args: Any, results: list[Any]) -> list[Any]:
    """The CPU's norms take half inputs with float32 parameters. Fake tensors get that wrong."""
    name = aten_name(op)
    is_backward = name == "native_group_norm_backward"
    if not (is_backward or _NORMS.fullmatch(name)):
        return results
    x, *others = (t for t in args if isinstance(t, torch.Tensor))
    if x.device.type != "cpu" or all(t.dtype != torch.float32 for t in others):
        return results
    dtypes = {0: x.dtype} if is_backward else {1: torch.float32, 2: torch.float32}
    return [
        r._replace(meta=r.meta._replace(dtype=dtypes[i])) if r is not None and i in dtypes else r
        for i, r in enumerate(results)
    ]


def _without_inner_ones(op: Any, given: Any, from_ir: Any) -> TensorProxy | None:
    """Fake tensors let `view` merge any two dimensions that have a size of 1 between them."""
    if op not in _VIEWS or given.strides == sizes.contiguous_strides(given.shape):
        return None
    ends = (0, given.ndim - 1)
    kept = [d for d, size in enumerate(given.shape) if d in ends or from_ir(size) != 1]
    if len(kept) == given.ndim:
        return None
    shape, strides = (tuple(part[d] for d in kept) for part in (given.shape, given.strides))
    return TensorProxy(given.name, given.meta._replace(shape=shape, strides=strides))


def _ask_fake_tensors(op: Any, flat: list[Any], spec: Any, from_ir: Any) -> Results:
    def fake(leaf: Any) -> Any:
        if not isinstance(leaf, TensorProxy):
            return from_ir(leaf)
        # How far the real memory reaches is unknown, and `as_strided` may look anywhere in it.
        return _fake_tensors().make(with_stand_ins(leaf.meta, from_ir), 1 << 56)

    def describe(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return to_ir(leaf)
        if leaf.layout != torch.strided or leaf.is_nested or leaf.is_quantized:
            raise NotImplementedError(f"{op} makes a tensor that is not dense")
        tensors = [(i, t) for i, t in enumerate(fakes) if isinstance(t, torch.Tensor)]
        same_as = next((i for i, t in tensors if t is leaf), None)
        view_of = next((i for i, t in tensors if internals.share_storage(t, leaf)), None)
        meta = meta_of(leaf)
        return TensorResult(
            _without_overlap(op, meta) if view_of is None else meta, same_as, view_of
        )

    if op.namespace == "aten" and op.__name__.startswith(_FUSED_OPTIMIZERS):
        return Results((), trees.flatten(None)[1])
    if op.namespace != "aten" and (known := _results_by_schema(op, flat, spec)) is not None:
        return known
    fakes = [fake(leaf) for leaf in flat]
    args, kwargs = spec.unflatten(fakes)
    op, args = _without_empty_split(op, _with_dims_from_the_front(op, args))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        leaves, result_spec = trees.flatten(_fake_tensors().run(op, args, kwargs))
    return Results(tuple(_with_mixed_dtypes(op, args, list(map(describe, leaves)))), result_spec)


def predicted_results(
    op: Any, flat: list[Any], spec: Any, from_ir: Callable[[Any], Any]
) -> Results:
    """`from_ir` gives a symbolic size as PyTorch takes it."""
    with _lock:
        if flat and (squeezed := _without_inner_ones(op, flat[0], from_ir)) is not None:
            _ask_fake_tensors(op, [squeezed, *flat[1:]], spec, from_ir)  # It may raise.
        return _ask_fake_tensors(op, flat, spec, from_ir)
