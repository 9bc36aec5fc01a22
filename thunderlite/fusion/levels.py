"""Decides which statements share a region.

Each gets a level, which rises across every dependency that one region can't hold, such as a library
call. Statements of one level can't form a cycle, so they can make a region.
"""

from __future__ import annotations

import itertools

from thunderlite.fusion.dataflow import (
    Node,
    awaited,
    elements,
    exported,
    in_program_order,
    total_bytes,
)
from thunderlite.fusion.delays import delay_where_cheaper
from thunderlite.fusion.shared_reads import pair_readers
from thunderlite.ir import Proxy, Tag

# A region needs all its inputs and outputs in memory at once. Programs that work in chunks to save
# memory would lose that, so regions stop growing sideways at this many bytes of intermediates.
MEMORY_BUDGET = 256 << 20
# However large they are, a region may always wait for this many results of library calls.
_FEW_INPUTS = 6
# How many levels a library call waits for a value that is recomputed along with other work.
_LONGEST_WAIT = 4
_FEW_SIBLINGS = 4


def _assign_levels(nodes: list[Node]) -> None:
    results: dict[int, set[Node]] = {}
    totals: dict[int, int] = {}
    for node in nodes:
        node.level = max([node.floor, *(n.level + (not soft) for n, soft in node.needs.items())])
        calls = {v.maker for v in node.sources if v.maker and v.maker.kind is None}
        if node.kind is None or not calls:
            continue
        while (
            len(held := results.setdefault(node.level, set())) >= _FEW_INPUTS
            and totals[node.level] > MEMORY_BUDGET
            and not calls <= held
        ):
            node.level += 1
        totals[node.level] = totals.get(node.level, 0) + sum(n.nbytes() for n in calls - held)
        held |= calls


def _fused_levels(late: list[Node]) -> dict[Node, int]:
    """For each late node that leads into a kernel of other work, the level of the first such."""
    is_late, levels = set(late), dict[Node, int]()
    for node in reversed(late):
        users = (u for u, soft in node.users.items() if soft and (u in levels or u not in is_late))
        if found := [levels.get(u, u.level) for u in users]:
            levels[node] = min(found)
    return levels


def _hosts(nodes: list[Node], spare: list[Node]) -> dict[Node, set[Node]]:
    """For each spare node, the others that read as much of its sources as it makes."""
    hosts: dict[Node, set[Node]] = {node: set() for node in spare}
    readers: dict[Proxy, list[Node]] = {}
    for node in nodes:
        for p in () if node in hosts else node.reads:
            readers.setdefault(p, []).append(node)
    for node, found in hosts.items():
        size = elements(node.bsym.outputs)
        found.update(r for p in node.reads if elements([p]) >= size for r in readers.get(p, ()))
        for need in node.needs:
            if elements(need.bsym.outputs) >= size:
                found.update(hosts.get(need, [need]))
    return hosts


def _find_floors(nodes: list[Node], late: list[Node]) -> None:
    """Late work runs where it is used, since making a value again early is saving it.

    What only library calls use joins a kernel that reads its sources anyway, if those calls can
    wait for that. So a product is made again along with the gradients of its factors.
    """
    is_late, fused_at = set(late), _fused_levels(late)
    hosts = _hosts(nodes, [node for node in late if node not in fused_at])
    for node in reversed(late):
        limits = {u: u.floor if u in is_late else u.level - (not s) for u, s in node.users.items()}
        urgent = [level for u, level in limits.items() if u in is_late or not _ends_soon(u)]
        if node in fused_at:
            node.floor = min([fused_at[node], *urgent])
            continue
        node.floor = min(limits.values(), default=0)
        levels = {h: fused_at.get(h, h.level) for h in hosts[node] if h.kind == node.kind}
        near = [h for h, level in levels.items() if 0 <= level - node.floor <= _LONGEST_WAIT]
        if near and not urgent:
            host = min(near, key=lambda h: (levels[h], h.position))
            node.floor = levels[host]
            node.partners.append(host)
            host.partners.append(node)


def _pair_siblings(nodes: list[Node]) -> None:
    """The few users of a library call's result read it once, however much else they hold."""
    for call in nodes:
        if call.kind is None and 1 < len(call.users) <= _FEW_SIBLINGS:
            size = elements(call.bsym.outputs)
            whole = [u for u in call.users if u.kind and elements(u.bsym.outputs) == size]
            for one, other in itertools.permutations(whole, 2):
                if one.kind == other.kind:
                    one.partners.append(other)


def _ends_soon(node: Node) -> bool:
    """Whether no library call waits for it, as none does for the gradient of a weight."""
    return all(
        user.kind is not None and not any(u.kind is None for u in user.users) for user in node.users
    )


def _components(nodes: list[Node]) -> list[list[Node]]:
    """The connected parts of each level, in program order."""

    seen: set[Node] = set()
    found = []
    for node in nodes:
        if node.kind is not None and node not in seen:
            seen.add(node)
            found.append(component := [node])
            for member in component:
                for n in (*member.needs, *member.users, *member.partners):
                    if n.level == node.level and n not in seen:
                        seen.add(n)
                        component.append(n)
    return found


def _sink(nodes: list[Node]) -> None:
    """Delay work that makes more than it holds, such as a cast of a weight, until it is used."""
    # Nothing comes after the last level.
    last = max((node.level for node in nodes), default=0)
    for component in sorted(
        _components([n for n in nodes if n.level < last]), key=lambda c: -c[0].level
    ):
        members = set(component)
        limits = [
            user.level - (not soft)
            for node in component
            for user, soft in node.users.items()
            if user not in members
        ]
        if limits and total_bytes(awaited(component)) < total_bytes(exported(component)):
            for node in component:
                node.level = min(limits)


def _merge_neighbours(nodes: list[Node]) -> list[list[Node]]:
    """Join components that follow one another by level, unless a library call lies between them."""
    components = sorted(_components(nodes), key=lambda c: c[0].level)
    if len(components) == 1:
        return [in_program_order(components[0])]
    # Sets of components as bits: all that a node depends on, and those that it can't be fused with.
    ancestors: dict[Node, tuple[int, int]] = {}
    bits = {node: 1 << i for i, component in enumerate(components) for node in component}
    units = [*components, *([node] for node in nodes if node.kind is None)]
    for unit in sorted(units, key=lambda u: u[0].level):
        reached = blocked = 0
        for node in unit:
            for need, soft in node.needs.items():
                if need.level < node.level:
                    inherited = ancestors[need][0] | bits.get(need, 0)
                    reached |= inherited
                    blocked |= ancestors[need][1] if soft else inherited
        ancestors.update(dict.fromkeys(unit, (reached, blocked)))

    groups: list[list[Node]] = []
    group_bits = group_bytes = 0
    for component in components:
        first = component[0]
        held = total_bytes(awaited(component) | exported(component))
        fits = groups and groups[-1][0].kind == first.kind and group_bytes + held <= MEMORY_BUDGET
        if not fits or ancestors[first][1] & group_bits:
            groups.append([])
            group_bits = group_bytes = 0
        groups[-1] += component
        group_bits |= bits[first]
        group_bytes += held
    return [in_program_order(group) for group in groups]


def grouped(nodes: list[Node]) -> list[list[Node]]:
    """The fused ones among `nodes`, which are in program order, by region."""
    _pair_siblings(nodes)
    _assign_levels(nodes)
    if late := [node for node in nodes if node.kind and Tag.LATE in node.bsym.tags]:
        _find_floors(nodes, late)
        _assign_levels(nodes)
    _sink(nodes)
    delay_where_cheaper(nodes, MEMORY_BUDGET)
    pair_readers(nodes, _components(nodes), MEMORY_BUDGET)
    return _merge_neighbours(nodes)
