"""Finds the best place to cut around library calls.

Statements start at their earliest level, so a region stores whatever it can compute. Level by
level, a minimum cut then tells which statements move fewer bytes if they wait for a later one.
"""

from __future__ import annotations

import bisect
import heapq
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from thunderlite.fusion.dataflow import Node, Value, connected_sets, in_program_order, total_bytes
from thunderlite.fusion.max_flow import Network
from thunderlite.ir import Tag

# These keep the work linear: the statements in one cut, the later levels that a set of them tries,
# and the cuts that one statement takes part in.
_MAX_SET = 256
_MAX_TARGETS = 4
_MAX_CUTS = 12

_LATE, _EARLY = "late", "early"


def _is_placed(node: Node) -> bool:
    """Late work has its level already, and the kernel that it joins must stay there too."""
    near = (n for n in (node, *node.needs, *node.partners) if n.level == node.level)
    return any(Tag.LATE in n.bsym.tags for n in near)


def _linked(node: Node) -> Iterable[Node]:
    return (*node.needs, *node.users)


def _able_to_wait(nodes: list[Node], target: int) -> list[Node]:
    """Those whose users all come late enough, or can wait too. Earlier moves may prevent that."""
    able: set[Node] = set()
    for node in reversed(nodes):
        if all(u in able or u.level - (not soft) >= target for u, soft in node.users.items()):
            able.add(node)
    return [node for node in nodes if node in able]


class _Delayer:
    def __init__(self, nodes: list[Node], budget: int) -> None:
        self.last = max((node.level for node in nodes), default=0)
        self.at: dict[int, list[Node]] = defaultdict(list)
        # The levels of the fused readers of a value, in order, and the last level that needs it.
        self.read_at: dict[tuple[Value, Hashable], list[int]] = defaultdict(list)
        self.needed_until: dict[Value, int] = defaultdict(int)
        self.cuts = Counter[Node]()
        # How many more bytes may be kept alive, and the levels at which earlier moves free theirs.
        self.room, self.loans = budget, list[tuple[int, int]]()
        for node in sorted(nodes, key=lambda node: node.level):
            self.enter(node)

    def enter(self, node: Node) -> None:
        for value in node.sources:
            self.needed_until[value.whole] = max(self.needed_until[value.whole], node.level)
        if node.kind is not None:
            self.at[node.level].append(node)
            for value in node.sources:
                bisect.insort(self.read_at[value, node.kind], node.level)

    def move(self, node: Node, target: int) -> None:
        for value in node.sources:
            levels = self.read_at[value, node.kind]
            del levels[bisect.bisect_right(levels, node.level) - 1]
        node.level = target
        self.enter(node)

    def latest_levels(self, level: int) -> dict[Node, int]:
        """For the nodes of this level that could run later, in program order."""
        latest: dict[Node, int] = {}
        for node in reversed(in_program_order(n for n in self.at[level] if n.level == level)):
            limits = (latest.get(u, u.level) - (not soft) for u, soft in node.users.items())
            limit = min(limits, default=self.last)
            if limit > level and self.cuts[node] < _MAX_CUTS and not _is_placed(node):
                latest[node] = limit
        return dict(reversed(latest.items()))

    def targets(self, members: list[Node], latest: dict[Node, int]) -> list[int]:
        """A move gains only next to another reader of what is moved, or of what that reads."""
        found: set[int] = set()
        for node in members:
            for value in (*node.sources, *node.results):
                levels = self.read_at[value, node.kind]
                after = bisect.bisect_right(levels, node.level)
                found.update(n for n in levels[after : after + 1] if n <= latest[node])
        return sorted(found)[:_MAX_TARGETS]

    def better_later(self, members: list[Node], target: int) -> list[Node]:
        """An edge costs its capacity if its tail moves and its head stays."""
        network, level, kind = Network(), members[0].level, members[0].kind
        readers: dict[Value, list[Node]] = {v: [] for node in members for v in node.results}
        for node in members:
            for user in node.users:
                if user.level == level:
                    network.add(node, user)
            for value in node.sources:
                readers.setdefault(value, []).append(node)
        free = set(members)
        for value, nodes in readers.items():
            levels, maker = self.read_at[value, kind], value.maker
            here, there = (
                bisect.bisect_right(levels, n) - bisect.bisect_left(levels, n)
                for n in (level, target)
            )
            # A side pays once, however many readers it has, so each side has a vertex for them all.
            read_late, read_early = (value, _LATE), (value, _EARLY)
            for reader in [*nodes, _LATE] if there else nodes:
                network.add(reader, read_late)
            if maker is not None and maker.level == level:
                is_stored = value.is_stored or here + there < len(levels)
                cost = value.nbytes * (1 if is_stored else 2)
                network.add(read_late, maker if maker in free else _EARLY, cost)
                continue
            network.add(read_late, _EARLY, value.nbytes)
            if here == len(nodes):
                network.add(_LATE, read_early, value.nbytes)
                for reader in nodes:
                    network.add(read_early, reader)
        # It is the smallest side among equal cuts, so ties stay.
        late = network.source_side(_LATE, _EARLY)
        return [node for node in members if node in late]

    def bytes_kept_alive(self, moved: list[Node], target: int) -> int:
        """How much more is in memory between the two levels."""
        made = {value for node in moved for value in node.results}
        read = {value.whole for node in moved for value in node.sources} - made
        longer = (v for v in read if not v.is_held and self.needed_until[v] < target)
        spared = (v for v in made if v.is_held or self.needed_until[v] >= target)
        return total_bytes(longer) - total_bytes(spared)

    def delay(self, members: list[Node], latest: dict[Node, int]) -> None:
        level = members[0].level
        # The users of a node come after it, so the end of a set can move by itself.
        members = members[-_MAX_SET:]
        for target in self.targets(members, latest):
            members = _able_to_wait([n for n in members if n.level == level], target)
            if not members:
                break
            self.cuts.update(members)
            moved = self.better_later(members, target)
            if moved and (extra := self.bytes_kept_alive(moved, target)) <= self.room:
                if extra > 0:
                    self.room -= extra
                    heapq.heappush(self.loans, (target, extra))
                for node in moved:
                    self.move(node, target)

    def visit(self, level: int) -> None:
        while self.loans and self.loans[0][0] <= level:
            self.room += heapq.heappop(self.loans)[1]
        latest = self.latest_levels(level)
        sets = connected_sets(latest, _linked)
        for members in sets:
            self.delay(members, latest)
        if len(sets) < 2:
            return
        # A read is saved only if all its readers leave, though nothing else may connect them.
        latest = self.latest_levels(level)
        beside: dict[Node, list[Node]] = defaultdict(list)
        first: dict[tuple[Value, Hashable], Node] = {}
        for node in latest:
            for value in node.sources:
                beside[node].append(other := first.setdefault((value, node.kind), node))
                beside[other].append(node)
        number = {node: i for i, members in enumerate(sets) for node in members}
        for members in connected_sets(latest, lambda node: (*_linked(node), *beside[node])):
            if len({number.get(node) for node in members}) > 1:
                self.delay(members, latest)


def delay_where_cheaper(nodes: list[Node], budget: int) -> None:
    """Raise levels. At any level, all moves together keep at most `budget` more bytes alive."""
    delayer = _Delayer(nodes, budget)
    for level in range(delayer.last):
        delayer.visit(level)
