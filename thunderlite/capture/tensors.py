"""Makes traced tensors: for results, and for real tensors, whose metadata it guards."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch

from thunderlite import torch_internals as internals
from thunderlite.capture import checks
from thunderlite.capture.input_sizes import Choose, InputSizes
from thunderlite.capture.journal import Journal
from thunderlite.capture.reads import Reads
from thunderlite.capture.runtime_values import RuntimeValues
from thunderlite.capture.traced_tensor import Memory, Slot, TracedTensor
from thunderlite.capture.unsupported import Unsupported
from thunderlite.ir import Namer, Opaque, Proxy, TensorMeta, TensorProxy, sizes
from thunderlite.ops import histories
from thunderlite.ops.dtypes import is_inexact
from thunderlite.ops.fake_tensors import meta_of, to_ir, with_stand_ins

_SAME_METADATA = (
    "{0}.layout is torch.strided and {0}.dtype is {1} and {0}.device == {2} "
    "and {0}.requires_grad is {3} and not {0}.is_neg()"
)


class External(NamedTuple):
    """A real tensor that a prologue hands to a computation."""

    source: Proxy
    value: torch.Tensor
    memory: Memory


def _refuse_unusual(tensor: torch.Tensor) -> None:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        advice = "Call to_local() outside the function" if hasattr(type(tensor), "to_local") else ""
        raise Unsupported(f"{type(tensor).__name__} is a subclass of torch.Tensor", advice)
    unusual = {
        "nested": tensor.is_nested,
        "quantized": tensor.is_quantized,
        str(tensor.layout).removeprefix("torch."): tensor.layout != torch.strided,
        tensor.device.type: tensor.device.type not in ("cpu", "cuda"),
        "lazily negated": tensor.is_neg(),
    }
    for kind, holds in unusual.items():
        if holds:
            raise Unsupported(f"a {kind} tensor is used")


def _is_quantized_weight(tensor: torch.Tensor) -> bool:
    """As a parameter it is free to save, so a backward makes the floats again."""
    return type(tensor) is torch.nn.Parameter and not is_inexact(tensor.dtype)


def give_history(tensor: torch.Tensor) -> None:
    """Make a traced tensor the result of some operator that autograd has recorded."""
    histories.rebase(tensor, torch.empty((), device="cpu", requires_grad=True))


class Tensors:
    def __init__(
        self, reads: Reads, journal: Journal, values: RuntimeValues, namer: Namer, choose: Choose
    ) -> None:
        self._input_sizes = InputSizes(reads.prologue, values, choose)
        self._reads = reads
        self._journal = journal
        self._values = values
        self._namer = namer
        # How many have been made.
        self.count = 0
        self._devices: dict[torch.device, Opaque] = {}
        self._by_real: dict[int, TracedTensor] = {}
        self.live: weakref.WeakValueDictionary[int, Slot] = weakref.WeakValueDictionary()
        self.externals: dict[TensorProxy, External] = {}
        # Those of them that are the caller's.
        self.callers: list[External] = []
        # Tensors that the program has made require gradients, and that don't yet in the real call.
        self.awaiting_grad: list[TracedTensor] = []
        # Those that the call made and whose `grad` a backward fills.
        self.keeping_grad: list[TracedTensor] = []

    def new_proxy(self, meta: TensorMeta) -> TensorProxy:
        return TensorProxy(self._namer.numbered(), meta)

    def new(self, proxy: TensorProxy, memory: Memory) -> TracedTensor:
        meta = with_stand_ins(proxy.meta, self._values.from_ir)
        tensor = internals.make_wrapper(
            TracedTensor, meta, proxy.requires_grad and proxy.is_parameter
        )
        if proxy.requires_grad and not proxy.is_parameter:
            give_history(tensor)
        tensor.slot = slot = Slot(self.count, proxy, memory)
        self.count += 1
        self.live[slot.number] = slot
        return tensor

    def rebind(self, tensor: TracedTensor, other: TracedTensor) -> None:
        """Make `tensor` what `other` is, as `squeeze_` and `resize_` do. `other` must be new."""
        if (real := tensor.slot.real) is not None:
            self._reads.changed(real)
            self._journal.is_exclusive = True
            self._journal.record("set_data", "{0}.data = {1}", real, other)
        internals.copy_metadata(tensor, other)
        tensor.slot.proxy, tensor.slot.memory = other.slot.proxy, other.slot.memory

    def require_grad(self, tensor: TracedTensor) -> None:
        """Note a new leaf. The real tensor becomes one once autograd meets it, or at the end."""
        tensor.slot.memory.is_constant, tensor.slot.is_new_leaf = False, True
        self.awaiting_grad.append(tensor)
        if tensor.slot.real is None:
            self.keeping_grad.append(tensor)
        self.record_requires_grad(tensor)

    def record_requires_grad(self, tensor: TracedTensor) -> None:
        if (target := tensor.slot.real) is not None:
            self._reads.changed(target)
        how = tensor if target is None else target, tensor.requires_grad
        self._journal.record("requires_grad", "{0}.requires_grad = {1}", *how)

    def known(self, tensor: torch.Tensor) -> TracedTensor | None:
        return tensor if type(tensor) is TracedTensor else self._by_real.get(id(tensor))

    def traced(self, tensor: torch.Tensor) -> TracedTensor:
        if (known := self.known(tensor)) is not None:
            return known
        if not self._reads.is_tracked(tensor):
            raise Unsupported("a tensor comes from C code that thunderlite can't follow")
        source = self._reads.source(tensor)
        meta = self._input_sizes.guarded(source, tensor, self._guard_metadata(source, tensor))
        # Whether it is a leaf is guarded only where the program can tell.
        is_parameter = tensor.is_leaf if tensor.requires_grad else _is_quantized_weight(tensor)
        proxy = TensorProxy(source.name, meta, tensor.requires_grad, is_parameter)
        external = self.externals[proxy] = External(source, tensor, Memory())
        traced = self._by_real[id(tensor)] = self.new(proxy, external.memory)
        traced.slot.real = tensor
        self.callers.append(external)
        return traced

    def found(self, tensor: torch.Tensor, source: Proxy, dynamic_dim: int | None) -> TracedTensor:
        """Trace the real result of an operator. One size of it may differ from call to call."""
        meta = self._guard_metadata(source, tensor)
        if dynamic_dim is None and (opened := self._input_sizes.opened(source, tensor, meta)):
            return self._external(source, tensor, opened)
        if dynamic_dim is not None:
            shape = list(meta.shape)
            size = self._values.make(
                shape[dynamic_dim], "{0}.shape[{1}]", source, dynamic_dim, is_size=True
            )
            shape[dynamic_dim] = to_ir(size)
            strides = sizes.dense_strides(shape, meta.memory_order())
            meta = meta._replace(shape=tuple(shape), strides=strides)
        layout = [tuple(map(self._values.in_prologue, part)) for part in meta[:2]]
        self._reads.prologue.guard("{0}({1}, {2}, {3})", checks.has_layout, source, *layout)
        return self._external(source, tensor, meta)

    def _external(self, source: Proxy, tensor: torch.Tensor, meta: TensorMeta) -> TracedTensor:
        proxy = self.new_proxy(meta)
        external = self.externals[proxy] = External(source, tensor, Memory())
        return self.new(proxy, external.memory)

    def _guard_metadata(self, source: Proxy, tensor: torch.Tensor) -> TensorMeta:
        try:
            _refuse_unusual(tensor)
        except Unsupported:
            # So that the decision to run eagerly is not reused for an ordinary tensor.
            self._reads.prologue.guard("{0}({1})", _is_unusual, source)
            raise
        device = self._devices.setdefault(tensor.device, Opaque(tensor.device))
        guard = self._reads.prologue.guard
        guard(_SAME_METADATA, source, tensor.dtype, device, tensor.requires_grad)
        if tensor.is_complex():
            guard("{0}.is_conj() is {1}", source, tensor.is_conj())
        return meta_of(tensor)

    def guard_offsets(self) -> None:
        """Storage offsets matter to few programs, so they are guarded only on request."""
        for proxy, (source, _, _) in self.externals.items():
            if self._reads.first_time("offset", source):
                offset = proxy.meta.offset
                self._reads.prologue.guard("{0}.storage_offset() == {1}", source, offset)


def _is_unusual(tensor: Any) -> bool:
    try:
        _refuse_unusual(tensor)
    except Unsupported:
        return True
    return False
