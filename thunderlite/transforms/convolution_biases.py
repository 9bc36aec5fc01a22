"""Takes the bias out of a large convolution, so that it is fused with what comes next.

With cuDNN, PyTorch adds it in a pass of its own, and sums its gradient in another.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from thunderlite.ir import BoundSymbol, TensorProxy, Trace, sizes, trace_pass
from thunderlite.transforms.editing import is_left_to_a_library, with_new_code
from thunderlite.transforms.rewriting import Predicate

LEAST_ELEMENTS = 1 << 20


def _is_wanted(op: BoundSymbol, is_fused: Predicate) -> bool:
    if op.sym.fn is not torch.ops.aten.convolution.default:
        return False
    bias, result = op.args[2], op.output
    if not isinstance(bias, TensorProxy) or not isinstance(result, TensorProxy):
        return False
    # An addition would take some biases for which the convolution raises.
    fits = (bias.shape, bias.dtype, bias.device) == (result.shape[1:2], result.dtype, result.device)
    is_large = sizes.hint(result.numel()) >= LEAST_ELEMENTS
    return fits and is_large and is_left_to_a_library(op, is_fused)


def _bias_apart(op: BoundSymbol, x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Tensor:
    y: Tensor = torch.ops.aten.convolution.default(x, weight, None, *rest)
    return y + bias[(slice(None), *[None] * (y.ndim - 2))]


def has_convolution_biases(trace: Trace, is_fused: Predicate) -> bool:
    return any(_is_wanted(op, is_fused) for op in trace.operators())


@trace_pass("Biases out of convolutions")
def separate_biases(trace: Trace, is_fused: Predicate, is_replaced: Predicate) -> Trace:
    """The predicates are those of `functionalize`."""
    return with_new_code(trace, lambda op: _is_wanted(op, is_fused), _bias_apart, is_replaced)
