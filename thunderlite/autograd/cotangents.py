"""The layouts in which backward traces take their cotangents."""

from __future__ import annotations

import torch

from thunderlite.ir import TensorMeta, TensorProxy, sizes


def usual_meta(output: TensorProxy) -> TensorMeta:
    meta = output.meta
    if not meta.is_dense():
        return TensorMeta.contiguous(meta.shape, meta.dtype, meta.device)
    return TensorMeta(meta.shape, meta.strides, meta.dtype, meta.device)


def in_order_of(tensor: torch.Tensor, meta: TensorMeta) -> torch.Tensor:
    """`tensor`, dense, and with its dimensions in memory in the order that `meta` has them."""
    order = sorted(range(tensor.ndim), key=lambda d: -sizes.hint(meta.strides[d]))
    dense = (tensor if tensor.layout is torch.strided else tensor.to_dense()).permute(order)
    return dense.contiguous().permute([order.index(d) for d in range(tensor.ndim)])
