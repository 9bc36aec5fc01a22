"""Lets the nodes that use an embedding's table agree on how its gradient is summed.

The sum must be dense, as in eager. So an embedding may give only its rows once another node has
given a dense gradient. Autograd adds those in place only if the dense one comes second.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from thunderlite import torch_internals as internals


@dataclass
class Table:
    """It lies on the table's own autograd node, where other segments and functions find it."""

    # The last backward in which one of our nodes has given it a dense gradient.
    dense_in: int | None = None
    # The uses, other than lookups, whose backwards have yet to run.
    pending: weakref.WeakSet[Use] = field(default_factory=weakref.WeakSet)


@dataclass(eq=False)
class Use:
    table: Table
    # The node through which its gradient goes to the table's.
    relay: Any


def link(
    inputs: Sequence[Any], large: Iterable[int], embedded: Collection[int]
) -> tuple[list[Any], dict[int, Use]]:
    """The inputs for a node, and by position those that it or an earlier node looks rows up in."""
    inputs, uses = list(inputs), {}
    for position in large:
        alias = torch.ops.aten.alias.default(inputs[position])
        if alias.grad_fn is None:
            continue
        node, slot = alias.grad_fn.next_functions[0]
        if position in embedded:
            node.metadata.setdefault((Table, slot), Table())
        if (table := node.metadata.get((Table, slot))) is not None:
            inputs[position], uses[position] = alias, Use(table, alias.grad_fn)
            if position not in embedded:
                table.pending.add(uses[position])
    return inputs, uses


def give_dense(uses: Mapping[int, Use], gradients: Sequence[Any]) -> None:
    """Notes the dense ones among the gradients that a node is about to return."""
    backward = internals.running_backward_number()
    for position, use in uses.items():
        if (gradient := gradients[position]) is None or gradient.layout is not torch.strided:
            continue
        table = use.table
        # Beside others, one that waits would take the memory of another table.
        if table.dense_in != backward and len(table.pending) == 1 and use in table.pending:
            internals.run_last(use.relay)
        table.pending.discard(use)
        table.dense_in = backward


def already_dense(uses: Mapping[int, Use], positions: Iterable[int]) -> tuple[int, ...]:
    backward = internals.running_backward_number()
    # The check for NaNs takes no sparse tensor.
    if backward < 0 or torch.is_anomaly_enabled():
        return ()
    return tuple(i for i in positions if i in uses and uses[i].table.dense_in == backward)
