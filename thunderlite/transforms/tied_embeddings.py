"""Gives the gradient of an embedding as a sparse tensor, if its table has a dense one already.

Autograd then adds the rows in place. A second dense gradient would take a table of zeros, and a
pass over both.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from thunderlite import torch_internals as internals
from thunderlite.ir import (
    BoundSymbol,
    Proxy,
    TensorProxy,
    Trace,
    function_symbol,
    sizes,
    trace_pass,
)
from thunderlite.ops.dtypes import HALVES
from thunderlite.transforms.rewriting import Predicate, is_fused_on, standing_for

_EMBEDDING_BACKWARD = torch.ops.aten.embedding_dense_backward.default

# A pass over a smaller table takes less time than the launches for its rows.
LEAST_BYTES = 64 << 20
_LEAST_ROWS_PER_INDEX = 4


def gradient_rows(grad: Tensor, indices: Tensor, count: int, padding: int) -> Tensor:
    """`embedding_dense_backward` for a table of `count` rows, as a sparse tensor."""
    # Autograd reads them after the node has returned, when the indices may have changed.
    rows, shape = indices.reshape(-1).to(torch.long, copy=True), (count, grad.shape[-1])
    values = torch.where((rows == padding)[:, None], 0, grad.reshape(len(rows), shape[1]))
    if values.dtype in HALVES:
        # Each addition would round. So any one use of a row gets its whole sum, and the rest zeros.
        uses = torch.arange(len(rows), device=rows.device)
        chosen = rows.new_empty(count).scatter_(0, rows, uses)[rows]
        values = _EMBEDDING_BACKWARD(values, chosen, len(rows), -1, False)
    return internals.sparse_rows(rows, values, shape)


_GRADIENT_ROWS = function_symbol(gradient_rows)


def is_large_table(tensor: TensorProxy) -> bool:
    return tensor.ndim == 2 and tensor.nbytes() >= LEAST_BYTES


def _pays(op: BoundSymbol) -> bool:
    if op.sym.fn is not _EMBEDDING_BACKWARD or op.executor or not is_large_table(op.output):
        return False
    _, indices, count, _, by_frequency = op.args
    is_few = sizes.hint(indices.numel()) <= sizes.hint(count) // _LEAST_ROWS_PER_INDEX
    # Two such gradients may meet, and the CPU has no sum of sparse tensors in float16.
    can_be_added = op.output.dtype is not torch.float16 or op.output.device.type != "cpu"
    return is_few and can_be_added and not by_frequency


def embedding_gradients(backward: Trace) -> dict[int, BoundSymbol]:
    """By their positions among the results, the gradients that are better given as rows."""
    found = {}
    for op in filter(_pays, backward.bound_symbols):
        positions = [i for i, result in enumerate(backward.output) if result is op.output]
        if len(positions) == 1 and all(op.output not in s.inputs for s in backward.bound_symbols):
            found[positions[0]] = op
    return found


@trace_pass("Tied embeddings by rows")
def give_rows(backward: Trace, positions: Collection[int], is_fused: Predicate) -> Trace:
    """`positions` are those of the results that autograd will add to a dense tensor."""
    output, namer, steps = list(backward.output), backward.namer(), {}
    for position, op in embedding_gradients(backward).items():
        if position in positions and is_fused_on(op.output, is_fused):
            # No tensor proxy, since those have strides.
            output[position] = rows = Proxy(namer.numbered("rows"))
            steps[op] = standing_for(op, [_GRADIENT_ROWS.bind(*op.args[:4], output=rows)])
    statements = [step for op in backward.bound_symbols for step in steps.get(op, [op])]
    return backward.replace(bound_symbols=statements, output=tuple(output))
