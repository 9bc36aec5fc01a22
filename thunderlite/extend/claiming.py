"""Gives each statement to the first executor that wants it, or a part of it."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence

import torch

from thunderlite import ops
from thunderlite.extend.executors import Executor, FusionExecutor
from thunderlite.extend.operator_executor import OperatorExecutor
from thunderlite.extend.registry import TORCH
from thunderlite.ir import BoundSymbol, Level, Namer, Symbol, Tag, TensorProxy, Trace, trace_pass
from thunderlite.transforms.functionalize import pure_steps

_NEVER_FUSED = frozenset({Tag.EFFECT, Tag.DONT_DCE, Tag.CONTEXT_MANAGER})


def _tensors(bsym: BoundSymbol) -> list[TensorProxy]:
    return [p for p in (*bsym.outputs, *bsym.inputs) if isinstance(p, TensorProxy)]


def _all_empty(proxies: Iterable[object]) -> bool:
    shapes = [p.shape for p in proxies if isinstance(p, TensorProxy)]
    return bool(shapes) and all(0 in shape for shape in shapes)


def _needs_no_kernel(bsym: BoundSymbol) -> bool:
    """Whether it reads no elements, or writes none. A `cat` with an empty piece does both."""
    is_empty = _all_empty(bsym.inputs) or _all_empty((*bsym.outputs, *bsym.writes))
    return is_empty and Tag.VIEW not in bsym.tags


def _fits_a_region(bsym: BoundSymbol) -> bool:
    """Whether a fusion executor may be asked at all. See `FusionExecutor.compile`."""
    if bsym.sym.level is Level.PYTHON or not _NEVER_FUSED.isdisjoint(bsym.tags):
        return False
    # Plain loops, since this runs twice or more for each statement of a program.
    for p in bsym.outputs:
        if not isinstance(p, TensorProxy):
            return False
    devices, has_empty = set(), False
    for x in (*bsym.outputs, *bsym.flat_args):
        if isinstance(x, TensorProxy):
            meta = x.meta
            if meta.is_conj or meta.is_neg:
                return False
            devices.add(meta.device)
            has_empty = has_empty or 0 in meta.shape
        elif isinstance(x, torch.Tensor):
            return False
    if bsym.writes and any(t.meta.may_overlap_itself() for t in bsym.writes):
        return False
    return len(devices) == 1 and not (has_empty and _needs_no_kernel(bsym))


def _is_pinned(bsym: BoundSymbol) -> bool:
    """Whether it has a tag that keeps all of it from fusers, though its operators don't show it."""
    return not _NEVER_FUSED.isdisjoint(bsym.own_tags)


def _is_self_contained(call: BoundSymbol) -> bool:
    """Whether a region can hold a call whole: it returns no view of something that it was given."""
    made = set(call.inputs)
    for op in call.operators():
        if Tag.VIEW in op.tags and op.inputs[0] in made:
            made.update(op.outputs)
    return made.isdisjoint(call.outputs) and (not call.writes or len(call.subsymbols) == 1)


class Claimer:
    """The executors of one jitted function, in order of priority."""

    def __init__(self, executors: Sequence[Executor], are_defaults: bool) -> None:
        self.executors = executors
        self.fusers = {e.name: e for e in executors if isinstance(e, FusionExecutor)}
        self.has_replacements = any(isinstance(e, OperatorExecutor) for e in executors)
        self._are_defaults = are_defaults
        # The layers of a model give equal regions, which are compiled once for all its traces.
        self.compiled: dict[Hashable, Symbol] = {}
        self.absorbs = functools.cache(self._absorbs)
        self._offer = functools.cache(self._take)

    def _may_try(self, executor: Executor, bsym: BoundSymbol) -> bool:
        if self._are_defaults:
            devices = {t.meta.device for t in _tensors(bsym)}
            return all(executor.is_default_for(device.type) for device in devices)
        return True

    def _can_fuse(self, fuser: FusionExecutor, bsym: BoundSymbol) -> bool:
        return self._may_try(fuser, bsym) and _fits_a_region(bsym) and fuser.can_fuse(bsym)

    def _absorbs(self, name: str, view: BoundSymbol) -> bool:
        """Whether a fusion executor can do a view within its kernels."""
        fuser = self.fusers[name]
        return view.executor in (name, TORCH.name) and (
            self._can_fuse(fuser, view)
            or (view.is_composite and all(self._can_fuse(fuser, op) for op in view.operators()))
        )

    def _take(self, executor: Executor, bsym: BoundSymbol) -> list[BoundSymbol] | None:
        """What `executor` would run for all of `bsym`."""
        taken = None
        if isinstance(executor, OperatorExecutor) and self._may_try(executor, bsym):
            taken = executor.replacement(bsym)
        elif isinstance(executor, FusionExecutor) and Tag.VIEW not in bsym.tags:
            if _is_pinned(bsym) or (bsym.is_composite and not _is_self_contained(bsym)):
                return None
            if self._can_fuse(executor, bsym):
                taken = bsym
            elif bsym.is_composite:
                # A call of one operator keeps its name in the trace.
                ops_taken = len(bsym.subsymbols) == 1 and self._offer(executor, bsym.subsymbols[0])
                if ops_taken and len(ops_taken) == 1 and ops_taken[0].sym is bsym.subsymbols[0].sym:
                    taken = bsym
            elif bsym.sym.level is Level.OPERATOR:
                return self._take_prims(executor, bsym)
        return None if taken is None else [taken.replace(executor=executor.name)]

    def _take_prims(self, fuser: FusionExecutor, op: BoundSymbol) -> list[BoundSymbol] | None:
        if not (self._may_try(fuser, op) and _fits_a_region(op)):
            return None
        prims = op.replace(subsymbols=ops.lower(op) or ()).flattened()
        if not prims or not all(map(fuser.can_fuse, prims)):
            return None
        return [prim.replace(executor=fuser.name) for prim in prims]

    def _takes_whole(self, fuser: FusionExecutor, bsym: BoundSymbol) -> bool:
        """Whether it would leave none of the work to others, once writes are made pure."""

        def takes(op: BoundSymbol) -> bool:
            return all(self._offer(fuser, step) for step in pure_steps(op, Namer()) or [op])

        work = [op for op in bsym.operators() if Tag.VIEW not in op.tags]
        is_open = bool(work) and not _is_pinned(bsym)
        return bool(self._offer(fuser, bsym)) or (is_open and all(map(takes, work)))

    def _wants_a_part(self, executor: Executor, bsym: BoundSymbol) -> bool:
        if not bsym.is_composite:
            return False
        if isinstance(executor, FusionExecutor):
            if _is_pinned(bsym):
                return False
            if Tag.VIEW in bsym.tags and len(bsym.inputs) > 1:
                # A region takes views of one tensor, as the operators of `view_as` are.
                views = bsym.subsymbols
                return all(len(v.inputs) == 1 and self._can_fuse(executor, v) for v in views)
        return any(self._offer(executor, op) for op in bsym.subsymbols)

    def replacement(self, bsym: BoundSymbol) -> BoundSymbol | None:
        """What an operator executor runs for all of `bsym`, unless an earlier executor wins."""
        if bsym.executor is not None or not self.has_replacements:
            return None
        for executor in self.executors:
            if isinstance(executor, FusionExecutor):
                if self._takes_whole(executor, bsym):
                    return None
            elif taken := self._offer(executor, bsym):
                return taken[0]
            elif self._wants_a_part(executor, bsym):
                return None
        return None

    def is_replaced(self, op: BoundSymbol) -> bool:
        return self.replacement(op) is not None

    def is_fused(self, op: BoundSymbol) -> bool:
        return self.claim(op)[-1].executor in self.fusers

    def claim(self, bsym: BoundSymbol) -> list[BoundSymbol]:
        if bsym.executor is not None:
            return [bsym]
        for executor in self.executors:
            if (taken := self._offer(executor, bsym)) is not None:
                return taken
            if self._wants_a_part(executor, bsym):
                return [claimed for op in bsym.flattened() for claimed in self.claim(op)]
        return [bsym.replace(executor=TORCH.name)]


@trace_pass("Replace calls")
def replace_calls(trace: Trace, claimer: Claimer) -> Trace:
    """Give operator executors their calls, before other passes take those apart."""
    statements = [
        (bsym.is_composite and claimer.replacement(bsym)) or bsym for bsym in trace.bound_symbols
    ]
    return trace.replace(bound_symbols=statements)


@trace_pass("Claiming")
def claim(trace: Trace, claimer: Claimer) -> Trace:
    claimed = [result for bsym in trace.bound_symbols for result in claimer.claim(bsym)]
    return trace.replace(bound_symbols=claimed)
