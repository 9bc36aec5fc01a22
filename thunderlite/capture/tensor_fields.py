"""The attributes of tensors that C code keeps, such as `shape`, `T` and `grad`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from thunderlite.capture.traced_tensor import TracedTensor
from thunderlite.capture.unsupported import NeedsGradients, Unsupported, invoke
from thunderlite.ops import torch_calls

if TYPE_CHECKING:
    from thunderlite.capture.host import CaptureHost


def read(host: CaptureHost, tensor: torch.Tensor, descriptor: Any) -> Any:
    name = descriptor.__name__
    traced = host.tensors.traced(tensor)
    if name == "data" and traced.slot.real is not None:
        traced.slot.memory.has_hidden_alias = True
    if name in torch_calls.VIEW_PROPERTIES:
        return host.calls.read_view(tensor, name)
    if name in torch_calls.METADATA_QUERIES:
        return invoke(descriptor.__get__, (traced,), {})
    if name not in ("grad", "grad_fn", "is_leaf"):
        raise Unsupported(f"Tensor.{name} is read")
    if type(tensor) is TracedTensor:
        # No tensor that capture makes takes part in autograd.
        return True if name == "is_leaf" else None
    if name == "grad_fn" and tensor.grad_fn is not None:
        raise NeedsGradients("Tensor.grad_fn")
    return host.reads.field(tensor, descriptor)


def write(host: CaptureHost, tensor: torch.Tensor, name: str, value: Any) -> None:
    traced = host.tensors.traced(tensor)
    if name == "requires_grad" and type(value) is bool:
        _set_requires_grad(host, traced, value)
    elif name == "data" and isinstance(value, torch.Tensor):
        old, new = traced.slot, host.tensors.traced(value).slot
        if old.memory is not new.memory or old.proxy.meta != new.proxy.meta:
            host.tensors.rebind(traced, host.calls.read_view(value, "data"))
    else:
        raise Unsupported(f"Tensor.{name} is set")


def _set_requires_grad(host: CaptureHost, traced: TracedTensor, value: bool) -> None:
    if value is traced.requires_grad:
        return
    real = traced.slot.real
    if (value and torch.is_grad_enabled()) or not (
        real is None or host.vm.getattr(real, "is_leaf")
    ):
        raise NeedsGradients("Setting requires_grad")
    invoke(setattr, (traced, "requires_grad", value), {})
    traced.slot.requires_grad = value
    if real is not None:
        host.reads.changed(real)
    host.journal.record(
        "requires_grad", "{0}.requires_grad = {1}", traced if real is None else real, value
    )
