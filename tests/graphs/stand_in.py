"""CUDA graphs for the CPU: a capture runs nothing, and a replay works on the same addresses.

A replay also overwrites all that younger graphs of its pool hold, as it may on a card.
"""

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from thunderlite.runtime.graphs import cuda, torch_internals
from thunderlite_triton.kernel import Kernel

_capturing = []


def _each(fn, tree):
    return pytree.tree_map_only(torch.Tensor, fn, tree)


def _as_lazy_as(tensor, made):
    torch._C._set_conj(made, tensor.is_conj())
    torch._C._set_neg(made, tensor.is_neg())
    return made


def unowned(tensor):
    return _as_lazy_as(tensor, torch_internals.unowned(tensor))


def _duplicate(tensor):
    place = tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride()
    return _as_lazy_as(tensor, tensor.new_empty(0).set_(*place))


def _shares_memory(results, tensor):
    memory = tensor.untyped_storage()
    return all(t.untyped_storage() is memory for t in pytree.tree_leaves(results))


class Graph(TorchDispatchMode):
    def __init__(self, younger):
        super().__init__()
        self.steps, self.storages, self.used, self.younger = [], [], [], younger

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # Below autograd, `to` and `reshape` arrive whole, and are views only by their schemas.
        is_view = op.is_view or op is torch.ops.aten._unsafe_view.default
        if is_view and _shares_memory(results := op(*args, **kwargs), args[0]):
            return results
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        if op._schema.is_mutable:
            self.steps.append((op, *_each(unowned, (args, kwargs)), ()))
            return kwargs.get("out", args[0]) if op._schema.returns else None
        with torch.random.fork_rng([]):
            results = op(*_each(_duplicate, args), **kwargs)
        made = [t for t in pytree.tree_leaves(results) if t is not None]
        self.storages += (t.untyped_storage().fill_(0) for t in made)
        if "empty" not in op.__name__:
            self.steps.append((op, *_each(unowned, (args, kwargs, made))))
        return results

    def replay(self):
        for graph in self.younger():
            for storage in graph.storages:
                storage.fill_(255)
        with torch.autocast("cpu", enabled=False):
            for fn, args, kwargs, targets in self.steps:
                results = [t for t in pytree.tree_leaves(fn(*args, **kwargs)) if t is not None]
                for target, result in zip(targets, results):
                    target.copy_(result)


class Memory:
    nbytes = 0

    def __init__(self, device, stream):
        self._graphs = []

    def make_room(self):
        pass

    def capture(self, work, uses_blas):
        age = len(self._graphs)
        self._graphs.append(graph := Graph(lambda: self._graphs[age + 1 :]))
        _capturing.append(graph)
        try:
            with graph:
                outputs = work()
        finally:
            _capturing.pop()
        graph.storages += (t.untyped_storage() for t in outputs if t is not None)
        return graph, outputs


def _copy_each(targets, sources):
    """On a card, this takes 16-bit floats through float32, and all NaNs come back as one."""
    for target, source in zip(targets, sources):
        target.copy_(source)
        if target.dtype in (torch.float16, torch.bfloat16):
            target.view(torch.int16).masked_fill_(target.isnan(), 0x7FFF)


def install(monkeypatch):
    interpret = Kernel.interpret

    def launch(kernel, *args):
        if not _capturing:
            return interpret(kernel, *args)
        # A launcher's allocations pass no dispatch mode.
        _capturing[-1].used += (t.untyped_storage() for t in args if torch.is_tensor(t))
        with torch._C._DisableTorchDispatch():
            _capturing[-1].steps.append((interpret, (kernel, *_each(unowned, args)), {}, ()))
        return None

    monkeypatch.setattr(Kernel, "interpret", launch)
    monkeypatch.setattr(cuda, "supports", lambda device: device.type == "cpu")
    monkeypatch.setattr(cuda, "stream_for", lambda device: None if _capturing else 0)
    monkeypatch.setattr(cuda, "memory", lambda device: (1 << 36, 1 << 36))
    monkeypatch.setattr(cuda, "Memory", Memory)
    monkeypatch.setattr(torch_internals, "copy_each", _copy_each)
