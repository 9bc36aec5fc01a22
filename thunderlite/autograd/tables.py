"""Lets the nodes that use an embedding's table agree on how its gradient is summed.

The sum must be dense, as in eager. So an embedding may give only its rows once another node has
given a dense gradient. Autograd adds those in place only if the dense one comes second.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from thunderlite import torch_internals as internals


@dataclass
class Table:
    """It lies on the table's own autograd node, where other segments and functions find it."""

    # The last backward in which one of our nodes has given it a dense gradient.
    dense_in: int | None = None


def link(
    inputs: Sequence[Any], large: Iterable[int], embedded: Collection[int]
) -> tuple[list[Any], dict[int, Table]]:
    """The inputs for a node, and by position those that it or an earlier node looks rows up in."""
    inputs, tables = list(inputs), {}
    for position in large:
        alias = torch.ops.aten.alias.default(inputs[position])
        if alias.grad_fn is None:
            continue
        node, slot = alias.grad_fn.next_functions[0]
        if position in embedded:
            node.metadata.setdefault((Table, slot), Table())
        if (table := node.metadata.get((Table, slot))) is not None:
            inputs[position], tables[position] = alias, table
            if position not in embedded:
                internals.run_last(alias.grad_fn)
    return inputs, tables


def mark_dense(tables: Mapping[int, Table], gradients: Sequence[Any]) -> None:
    for position, table in tables.items():
        if (gradient := gradients[position]) is not None and gradient.layout is torch.strided:
            table.dense_in = internals.running_backward_number()


def already_dense(tables: Mapping[int, Table], positions: Iterable[int]) -> tuple[int, ...]:
    backward = internals.running_backward_number()
    # The check for NaNs takes no sparse tensor.
    if backward < 0 or torch.is_anomaly_enabled():
        return ()
    return tuple(i for i in positions if i in tables and tables[i].dense_in == backward)
