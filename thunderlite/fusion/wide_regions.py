"""Cuts a long region of many independent chains, such as an optimizer's step, between the chains.

Their kernels can share launches, so such a region stays much wider than a piece of one long chain.
"""

from __future__ import annotations

from collections.abc import Callable

from thunderlite.fusion.dataflow import Node, connected_sets, elements, in_program_order
from thunderlite.fusion.pieces import MAX_WHOLE

MAX_WIDE = 2000
# One number with this many users, such as the factor of clipping, doesn't make one chain of them.
_MANY_USERS = 16
# With more such numbers in a row, the region is a loop in which each round needs the last.
_MAX_PHASES = 4


def _chains(group: list[Node]) -> list[list[Node]]:
    """In an order that runs."""
    members = set(group)
    # How many widely used numbers lie between each node and the end.
    phases: dict[Node, int] = {}
    for node in reversed(group):
        users = [phases[user] for user in node.users if user in members]
        is_hub = len(users) >= _MANY_USERS and elements(node.bsym.outputs) == 1
        phases[node] = max(users, default=0) + is_hub
    if max(phases.values()) >= _MAX_PHASES:
        phases = dict.fromkeys(group, 0)

    def neighbours(node: Node) -> list[Node]:
        return [n for n in (*node.needs, *node.users) if phases.get(n) == phases[node]]

    return sorted(connected_sets(group, neighbours), key=lambda chain: -phases[chain[0]])


def cut_between_chains(
    group: list[Node], cut_chain: Callable[[list[Node]], list[list[Node]]]
) -> list[list[Node]]:
    """The parts of `group`. `cut_chain` gives those of a chain that is too long for a kernel."""
    chains = _chains(group)
    if sum(len(chain) for chain in chains if len(chain) <= MAX_WHOLE) <= MAX_WHOLE:
        return cut_chain(group)
    parts: list[list[Node]] = []
    wide: list[Node] = []
    for chain in chains:
        is_long = len(chain) > MAX_WHOLE
        if wide and (is_long or len(wide) + len(chain) > MAX_WIDE):
            parts.append(in_program_order(wide))
            wide = []
        if is_long:
            parts += cut_chain(chain)
        else:
            wide += chain
    return [*parts, in_program_order(wide)] if wide else parts
