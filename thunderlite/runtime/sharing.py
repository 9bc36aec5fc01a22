"""A transformed module shares tensors with its original, until it changes them for itself.

So a transform costs no memory for what it leaves alone, and an optimizer of either trains both.
"""

from __future__ import annotations

import contextlib
import gc
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from thunderlite import torch_internals as internals
from thunderlite.ir import trees
from thunderlite.ops.operators import bind_operator
from thunderlite.runtime.module_internals import memory_of, tensor_tables

# The live modules that have been copied, or are such copies, by id. A copy whose original is gone
# has its tensors to itself.
_sharers: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def note_sharing(*roots: nn.Module) -> None:
    _sharers.update({id(module): module for root in roots for module in root.modules()})


def _own_tensors(module: nn.Module) -> list[torch.Tensor]:
    tensors = (t for table in tensor_tables(module) for t in table.values())
    return [t for t in tensors if t is not None and not nn.parameter.is_lazy(t)]


def _tensors_of_others(root: nn.Module) -> dict[int, torch.Tensor]:
    """A jitted module has the tables of the module behind it, so those tell modules apart."""
    own = {id(tensor_tables(module)[0]) for module in root.modules()}
    others = (m for m in list(_sharers.values()) if id(tensor_tables(m)[0]) not in own)
    return {id(t): t for module in others for t in _own_tensors(module)}


def _tensors_of(root: nn.Module) -> list[torch.Tensor]:
    return list({id(t): t for module in root.modules() for t in _own_tensors(module)}.values())


def _like(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """Another object in the role of `tensor`, in the memory of `data`."""
    new = data.detach()
    if isinstance(tensor, nn.Parameter):
        new = nn.Parameter(new, tensor.requires_grad)
        if type(new) is nn.Parameter:
            new.__class__ = type(tensor)
    vars(new).update(vars(tensor))
    return new


def _swap(root: nn.Module, swaps: Mapping[int, torch.Tensor]) -> None:
    """In every place, so that tied tensors stay tied."""
    for module in root.modules():
        for table in tensor_tables(module):
            table.update({name: swaps[id(t)] for name, t in table.items() if id(t) in swaps})


def _state(tensor: torch.Tensor) -> tuple[Any, ...]:
    layout = (tensor.stride(), tensor.storage_offset()) if tensor.layout == torch.strided else ()
    return memory_of(tensor), tensor.shape, layout, tensor.dtype, tensor.requires_grad


@contextlib.contextmanager
def rebinding_for_itself(root: nn.Module) -> Iterator[None]:
    """Within it, `p.data = ...` and `requires_grad_` on a tensor of `root` act for it alone."""
    others = _tensors_of_others(root)
    shared = [t for t in _tensors_of(root) if id(t) in others]
    before = [
        (t, _state(t), t.data, t.requires_grad, t.grad if t.is_leaf else None) for t in shared
    ]
    grads = [grad if grad is None else grad.data for *_, grad in before]
    try:
        yield
    finally:
        swaps = {}
        for (tensor, state, data, requires_grad, grad), grad_data in zip(before, grads):
            if _state(tensor) == state:
                continue
            swaps[id(tensor)] = new = _like(tensor, tensor.data)
            new.grad = None if tensor.grad is None else tensor.grad.detach().clone()
            tensor.requires_grad_(False).data = data
            tensor.requires_grad_(requires_grad)
            if grad is not None and grad_data is not None:
                grad.data = grad_data
            tensor.grad = grad
        _swap(root, swaps)


class _Backups(internals.DispatchMode):
    """Copies watched memory before the first operator that writes to it."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._watched = {memory_of(t): t for t in tensors if t.layout == torch.strided}
        self.made: dict[int, tuple[Any, Any]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        places = bind_operator(op, *args, **kwargs).sym.written
        written = [kwargs.get(at) if isinstance(at, str) else args[at : at + 1] for at in places]
        for tensor in filter(torch.is_tensor, trees.leaves(written)):
            if (key := memory_of(tensor)) in self._watched and key not in self.made:
                self.made[key] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        return op(*args, **kwargs)


@contextlib.contextmanager
def changing_for_itself(root: nn.Module) -> Iterator[None]:
    """As `rebinding_for_itself`, also for writes in place. Others see those until it ends."""
    others = _tensors_of_others(root)
    memories = set(map(memory_of, _tensors_of(root)))
    shared = [t for t in others.values() if memory_of(t) in memories]
    backups = _Backups([t.detach() for t in shared])
    with contextlib.ExitStack() as versions:
        for tensor in (t for t in shared if not t.is_inference()):
            versions.enter_context(internals.keeping_version(tensor))
        try:
            with rebinding_for_itself(root), backups:
                yield
        finally:
            _unshare(root, [t for t in _tensors_of(root) if memory_of(t) in backups.made], others)
            for storage, backup in backups.made.values():
                storage.copy_(backup)


def _unshare(root: nn.Module, tensors: list[torch.Tensor], others: Mapping[int, Any]) -> None:
    for tensor in (t for t in tensors if id(t) not in others):
        tensor.data = tensor.detach().clone()
    _swap(root, {id(t): _like(t, t.detach().clone()) for t in tensors if id(t) in others})


def prepare_for_load(root: nn.Module, state_dict: Mapping[str, Any], prefix: str) -> None:
    """Give `root` its own copy of each shared tensor that loading would change."""
    others = _tensors_of_others(root)
    memories = set(map(memory_of, others.values()))
    named = (
        *root.named_parameters(remove_duplicate=False),
        *root.named_buffers(remove_duplicate=False),
    )
    changed = {
        id(t): t
        for name, t in named
        if memory_of(t) in memories and _would_change(t, state_dict.get(prefix + name))
    }
    trained = {key for key, t in changed.items() if key in others and t.requires_grad}
    if trained and _is_in_an_optimizer(trained):
        warnings.warn(
            "This load gives a transformed module its own copies of parameters that it shared with "
            "the original, and an optimizer holds the old ones. To train the transformed module, "
            "make its optimizer after loading.",
            stacklevel=2,
        )
    _unshare(root, list(changed.values()), others)


def _would_change(tensor: torch.Tensor, value: Any) -> bool:
    if not torch.is_tensor(value) or tensor.is_meta:
        return False
    is_comparable = not value.is_meta and value.layout == tensor.layout == torch.strided
    return not (is_comparable and torch.equal(tensor, value.to(tensor)))


def _is_in_an_optimizer(ids: set[int]) -> bool:
    """A parameter doesn't know, and training would go on without a word, and without effect."""
    optimizers = (x for x in gc.get_objects() if issubclass(type(x), torch.optim.Optimizer))
    groups = (group for x in optimizers for group in getattr(x, "param_groups", ()))
    return any(id(p) in ids for group in groups for p in group["params"])
