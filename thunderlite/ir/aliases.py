"""Which tensors of a trace share memory, and which statements must therefore keep their order."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

from thunderlite.ir import marks
from thunderlite.ir.proxies import Proxy, TensorProxy
from thunderlite.ir.symbols import DEL, BoundSymbol, Tag
from thunderlite.ir.trace import Trace

Node = TypeVar("Node")

ORDERED_TAGS = frozenset({Tag.RANDOM, Tag.EFFECT, Tag.CONTEXT_MANAGER})


class Aliases:
    """Names each piece of memory by one tensor that lives in it: its storage."""

    def __init__(self, trace: Trace) -> None:
        self._storage: dict[Proxy, Proxy] = {
            tensor: group[0] for group in trace.shared_inputs for tensor in group
        }
        for op in trace.operators():
            if Tag.VIEW in op.tags and op.inputs:
                for view in op.outputs:
                    self._storage[view] = self.storage(op.inputs[0])

    def storage(self, proxy: Proxy) -> Proxy:
        return self._storage.get(proxy, proxy)

    def storages(self, proxies: Iterable[Proxy]) -> set[Proxy]:
        storage = self._storage.get
        return {storage(p, p) for p in proxies if isinstance(p, TensorProxy)}

    def read_by(self, bsym: BoundSymbol) -> set[Proxy]:
        """Taking a view reads no values."""
        return set() if Tag.VIEW in bsym.tags else self.storages(bsym.inputs)

    def written_by(self, bsym: BoundSymbol) -> set[Proxy]:
        return self.storages(bsym.writes) if bsym.writes else set()


def order_constraints(trace: Trace, aliases: Aliases) -> list[dict[int, bool]]:
    """For each statement, the earlier ones that it must follow, by position.

    The flag says whether it must see their writes to memory, which no single kernel can promise.
    """
    producer: dict[Proxy, int] = {}
    users: dict[Proxy, list[int]] = {}
    last_write: dict[Proxy, int] = {}
    reads_since_write: dict[Proxy, list[int]] = {}
    last_ordered: int | None = None
    last_barrier: int | None = None
    constraints: list[dict[int, bool]] = []
    for i, bsym in enumerate(trace.bound_symbols):
        before = {producer[p]: False for p in bsym.inputs if p in producer}
        read, written = aliases.read_by(bsym), aliases.written_by(bsym)
        for storage in written:
            before.update(dict.fromkeys(reads_since_write.pop(storage, ()), False))
        for p in bsym.inputs:
            if bsym.sym is DEL:
                before.update(dict.fromkeys(users.get(p, ()), False))
            users.setdefault(p, []).append(i)
        # Nothing moves past a statement that changes the meaning of what follows.
        if Tag.CONTEXT_MANAGER in bsym.tags or bsym.sym in marks.ALL:
            before.update(dict.fromkeys(range(last_barrier or 0, i), False))
            last_barrier = i
        elif last_barrier is not None:
            before[last_barrier] = False
        if bsym.tags & ORDERED_TAGS:
            if last_ordered is not None:
                before[last_ordered] = False
            last_ordered = i
        if last_write:
            before.update({last_write[s]: True for s in read | written if s in last_write})
        for storage in read - written:
            reads_since_write.setdefault(storage, []).append(i)
        for storage in written:
            last_write[storage] = i
        for p in bsym.outputs:
            producer[p] = i
        constraints.append(before)
    return constraints


def dependencies_first(
    roots: Iterable[Node], dependencies: Callable[[Node], Iterable[Node]]
) -> list[Node]:
    """All that `roots` lead to, each node after its dependencies and no earlier than needed."""
    order: list[Node] = []
    seen: set[Node] = set()
    for root in roots:
        if root in seen:
            continue
        seen.add(root)
        stack = [(root, iter(dependencies(root)))]
        while stack:
            node, remaining = stack[-1]
            for dependency in remaining:
                if dependency not in seen:
                    seen.add(dependency)
                    stack.append((dependency, iter(dependencies(dependency))))
                    break
            else:
                order.append(node)
                stack.pop()
    return order
