"""Gives tensors a place in PyTorch's autograd graph, without touching their values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from thunderlite import torch_internals as internals


class Rebase(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        ctx.is_view = internals.base_of(tensor) is not None
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> Any:  # type: ignore[override]
        # Given None for a view, autograd would drop the gradient of the rest of its base too.
        return torch.zeros_like(grad) if ctx.is_view and grad is not None else None, grad


def rebase(tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """From now on, the gradient of `tensor` goes to `source`, as after `tensor.copy_(source)`."""
    with torch.enable_grad(), internals.keeping_version(tensor):
        Rebase.apply(tensor, source)  # type: ignore[no-untyped-call]
    return tensor


def placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """One element of memory, to stand in the graph for a tensor whose values no one needs."""
    return torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)


class Handle(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return placeholder(tensor.shape, tensor.dtype, tensor.device)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return grad


def handle(tensor: torch.Tensor) -> torch.Tensor:
    """Leads gradients to `tensor`, and keeps no memory alive that the graph doesn't."""
    if tensor.is_leaf or not any(tensor.stride()):
        return tensor
    return Handle.apply(tensor)  # type: ignore[no-untyped-call,no-any-return]
