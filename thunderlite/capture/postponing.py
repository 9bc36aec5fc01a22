"""Leaves writes to the caller's tensors for the next segment, where this one can do without them.

A segment that is not the last must copy all that it overwrites, in case the call starts over. In a
training step that ends with `loss.item()`, that would be every parameter and the optimizer's state.
Launches of the user's kernels wait too, since a call that started over would run them twice.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from thunderlite.ir import Aliases, BoundSymbol, Proxy, Tag, Trace, marks, order_constraints
from thunderlite.ir.aliases import dependencies_first
from thunderlite.ops.launches import is_launch

_MUST_RUN_NOW = frozenset({Tag.RANDOM, Tag.EFFECT, Tag.MAY_RAISE})


class Split(NamedTuple):
    now: list[BoundSymbol]
    later: list[BoundSymbol]


def _sets_a_mode(statement: BoundSymbol) -> bool:
    return Tag.CONTEXT_MANAGER in statement.tags or statement.sym is marks.CHECKPOINT


def _is_urgent(statement: BoundSymbol) -> bool:
    if is_launch(statement):
        return Tag.MAY_RAISE in statement.tags
    return not _MUST_RUN_NOW.isdisjoint(statement.tags)


def postpone_writes(trace: Trace, callers: Collection[Proxy]) -> Split | None:
    """Splits off what the last statement doesn't need, if that holds every write to `callers`."""
    work = [s for s in trace.bound_symbols if not _sets_a_mode(s)]
    if Tag.EFFECT in work[-1].tags:
        return None
    trace_of_work = trace.replace(bound_symbols=work)
    aliases = Aliases(trace_of_work)
    constraints = order_constraints(trace_of_work, aliases)
    urgent = [i for i, s in enumerate(work) if _is_urgent(s) or s is work[-1]]
    now = {work[i] for i in dependencies_first(urgent, constraints.__getitem__)}
    at_risk = aliases.storages(callers)
    if any(at_risk & aliases.written_by(s) for s in now):
        return None
    if not callers and not any(is_launch(s) and s not in now for s in work):
        return None
    return Split(
        [s for s in trace.bound_symbols if s in now or _sets_a_mode(s)],
        [s for s in trace.bound_symbols if s not in now],
    )
