"""Corrects the strides that fake tensors predict, by running the real kernel on zeros.

Programs can see strides, and whether `view` works or `contiguous` copies depends on them. Kernels
choose them in ways that PyTorch's predictions miss: by backend, or where a size is 1.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from thunderlite.ir import Tag, TensorMeta, TensorProxy, sizes, trees
from thunderlite.ops.dtypes import is_inexact
from thunderlite.ops.operators import default_generator, is_pointwise, operator_symbol

# Their results are contiguous whatever they are given, and they cost the most to run.
_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm"})
# Zeros could be out of range for other operators that take integers, which a GPU doesn't survive.
_SAFE_WITH_INDICES = ("index", "gather", "scatter", "cat", "max_unpool")
_REJECTS_ZEROS = frozenset({"multinomial"})
_CHOOSES_BY_BACKEND = ("attention", "conv", "fft", "linalg")
_MANY_BYTES = 64 << 20


def zeros_like(meta: TensorMeta) -> torch.Tensor:
    """A real tensor with this metadata. Symbolic sizes take their hints."""
    shape, strides = ([sizes.hint(n) for n in part] for part in (meta.shape, meta.strides))
    extent = sum(max(size - 1, 0) * step for size, step in zip(shape, strides)) + 1
    return torch.zeros(extent, dtype=meta.dtype, device=meta.device).as_strided(shape, strides)


def in_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """`tensor`, dense, and with these dimensions from the outermost in memory."""
    dense = tensor.permute(list(order)).contiguous()
    return dense.permute([order.index(d) for d in range(tensor.ndim)])


def steps_agree(tensor: torch.Tensor, strides: Sequence[Any]) -> bool:
    """As `sizes.same_strides`, where a symbolic stride agrees with any."""
    steps = zip(tensor.shape, tensor.stride(), strides)
    return 0 in tensor.shape or all(n == 1 or a == b or type(b) is not int for n, a, b in steps)


def laid_out(tensor: torch.Tensor, meta: TensorMeta, must_copy: bool = False) -> torch.Tensor:
    """`tensor`, or a copy, with the strides of `meta`. Symbolic ones give only their order."""
    must_copy = must_copy or tensor.is_conj() or tensor.is_neg()
    if not must_copy and tensor.stride() == meta.strides:
        return tensor
    if not meta.is_static():
        return in_order(tensor.clone() if must_copy else tensor, meta.memory_order())
    if not must_copy and steps_agree(tensor, meta.strides):
        return tensor.as_strided(meta.shape, meta.strides)
    copy = torch.empty_strided(meta.shape, meta.strides, dtype=tensor.dtype, device=tensor.device)
    distinct = tuple(slice(None if step else 1) for step in meta.strides)
    copy[distinct].copy_(tensor[distinct])
    return copy


def is_standard(meta: TensorMeta) -> bool:
    return meta.strides == sizes.contiguous_strides(meta.shape)


def _is_worth_running(op: Any, given: Sequence[TensorMeta], made: Sequence[TensorMeta]) -> bool:
    symbol, metas = operator_symbol(op), (*given, *made)
    if Tag.VIEW in symbol.tags:
        return op.namespace == "aten" and any(1 in meta.shape for meta in made)
    if symbol.tags or symbol.name in _PRODUCTS | _REJECTS_ZEROS or not given:
        return False
    if all(len(m.shape) < 2 or 0 in m.shape for m in made) or any(0 in m.shape for m in given):
        return False
    if is_pointwise(op):
        return not all(map(is_standard, metas))
    has_integers = any(not (is_inexact(m.dtype) or m.dtype is torch.bool) for m in given)
    # A lone tensor has nothing to be an index into.
    if has_integers and len(given) > 1 and not symbol.name.startswith(_SAFE_WITH_INDICES):
        return False
    return any(part in symbol.name for part in _CHOOSES_BY_BACKEND) or not all(
        map(is_standard, metas)
    )


def _stand_ins(op: Any, flat: list[Any]) -> Iterator[Any]:
    # Those of one layout share their memory, as the queries, keys and values of attention do.
    made: dict[TensorMeta, torch.Tensor] = {}
    for leaf in flat:
        if not isinstance(leaf, TensorProxy):
            yield leaf
            continue
        meta = leaf.meta._replace(offset=0)
        # A view needs no memory, and is the same code on every device.
        if Tag.VIEW in operator_symbol(op).tags:
            meta = meta._replace(device=torch.device("meta"))
        if meta not in made or 0 in meta.shape:
            # Integer division refuses zeros.
            made[meta] = zeros_like(meta).fill_(1) if is_pointwise(op) else zeros_like(meta)
        yield made[meta].detach()


@contextlib.contextmanager
def _generators_kept(op: Any, flat: list[Any], device: torch.device) -> Iterator[None]:
    generators = []
    if torch.Tag.nondeterministic_seeded in op.tags:
        generators = [default_generator(device), *(x for x in flat if type(x) is torch.Generator)]
    states = [generator.get_state() for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states):
            generator.set_state(state)


def _reserved_bytes() -> int:
    return torch.cuda.memory_reserved() if torch.cuda.is_initialized() else 0


@contextlib.contextmanager
def trial_memory_returned() -> Iterator[None]:
    """For a compile. The blocks that its trial runs leave in PyTorch's cache may fit nothing."""
    before = _reserved_bytes()
    yield
    if _reserved_bytes() - before >= _MANY_BYTES and not torch.cuda.is_current_stream_capturing():
        torch.cuda.empty_cache()


def is_being_captured(given: Sequence[TensorMeta]) -> bool:
    """Whether a trial run on such tensors would become part of the user's CUDA graph."""
    return any(m.device.type == "cuda" for m in given) and torch.cuda.is_current_stream_capturing()


def measured(
    op: Any, flat: list[Any], spec: Any, predicted: list[TensorMeta], resized: Collection[int] = ()
) -> list[TensorMeta]:
    """`predicted`, the static metadata of the tensors that `op` returns, with the real strides.

    `resized` are the positions in `flat` of the empty `out=` tensors that get new memory.
    """
    given = [x.meta for i, x in enumerate(flat) if isinstance(x, TensorProxy) and i not in resized]
    if not _is_worth_running(op, given, predicted) or is_being_captured(given):
        return predicted
    try:
        args, kwargs = spec.unflatten(list(_stand_ins(op, flat)))
        with _generators_kept(op, flat, given[0].device):
            results = [x for x in trees.leaves(op(*args, **kwargs)) if torch.is_tensor(x)]
    except (RuntimeError, IndexError, ValueError):
        # Zeros are no valid input for it, or memory is short.
        return predicted
    if len(results) != len(predicted):
        return predicted
    return [
        meta._replace(strides=real.stride()) if real.shape == meta.shape else meta
        for meta, real in zip(predicted, results)
    ]
