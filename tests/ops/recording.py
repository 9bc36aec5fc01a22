"""Builds regions straight from dispatched operators, for tests that need no capture."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from thunderlite.ir import Namer, TensorMeta, TensorProxy, Trace, trees
from thunderlite.ops.operators import bind_operator, operator_symbol


class Recorder(TorchDispatchMode):
    """Runs operators and records them. With `device`, the proxies claim to be on that device."""

    def __init__(self, device=None):
        super().__init__()
        self.device = device and torch.device(device)
        self.namer = Namer()
        self.statements = []
        self.inputs = {}
        self._known = {}

    def _new(self, t):
        if not isinstance(t, torch.Tensor):
            return t
        meta = TensorMeta(tuple(t.shape), t.stride(), t.dtype, self.device or t.device)
        self._known[id(t)] = TensorProxy(self.namer.numbered(), meta), t
        return self._known[id(t)][0]

    def proxy(self, t):
        if not isinstance(t, torch.Tensor):
            return t
        if id(t) not in self._known:
            self.inputs[self._new(t)] = t
        return self._known[id(t)][0]

    def add(self, op, args, kwargs, result):
        args, kwargs = trees.map_leaves(self.proxy, (args, kwargs))
        in_place = operator_symbol(op).written == (0,)
        output = trees.map_leaves(self.proxy if in_place else self._new, result)
        self.statements.append(bind_operator(op, *args, output=output, **kwargs))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.add(op, args, kwargs or {}, result)
        return result

    def region(self, result):
        outputs = tuple(self.proxy(t) for t in trees.leaves(result))
        return Trace("region", tuple(self.inputs), tuple(self.statements), outputs)


def record(fn, *args, device=None):
    with Recorder(device) as recorder:
        result = fn(*args)
    return recorder.region(result)
