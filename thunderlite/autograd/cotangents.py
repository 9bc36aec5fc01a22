"""The layouts in which backward traces take their cotangents."""

from __future__ import annotations

import torch

from thunderlite.ir import TensorMeta, TensorProxy
from thunderlite.ops.layouts import in_order


def usual_meta(output: TensorProxy) -> TensorMeta:
    return output.meta.dense()


def in_order_of(tensor: torch.Tensor, meta: TensorMeta) -> torch.Tensor:
    """`tensor`, dense, and with its dimensions in memory in the order that `meta` has them."""
    strided = tensor if tensor.layout is torch.strided else tensor.to_dense()
    return in_order(strided, meta.memory_order())
