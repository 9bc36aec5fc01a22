"""Gives each statement to the first executor that wants it, or a part of it."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from thunderlite import ops
from thunderlite.extend.executors import Executor, FusionExecutor
from thunderlite.extend.operator_executor import OperatorExecutor
from thunderlite.extend.registry import TORCH
from thunderlite.ir import BoundSymbol, Level, Tag, TensorProxy, Trace, trace_pass


def _tensors(bsym: BoundSymbol) -> list[TensorProxy]:
    return [p for p in (*bsym.outputs, *bsym.inputs) if isinstance(p, TensorProxy)]


def _fits_a_region(bsym: BoundSymbol) -> bool:
    """Whether a fusion executor may be asked at all. See `FusionExecutor.compile`."""
    tensors = _tensors(bsym)
    return (
        bsym.sym.level is not Level.PYTHON
        and not bsym.tags & {Tag.EFFECT, Tag.DONT_DCE, Tag.CONTEXT_MANAGER}
        and len({t.device for t in tensors}) == 1
        and all(isinstance(p, TensorProxy) for p in bsym.outputs)
        and not any(t.meta.is_conj or t.meta.is_neg for t in tensors)
        and not any(isinstance(x, torch.Tensor) for x in bsym.flat_args)
        and not any(0 in t.strides and t.numel() != 1 for t in bsym.writes)
    )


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
        self._are_defaults = are_defaults
        self.absorbs = functools.cache(self._absorbs)
        self._offer = functools.cache(self._take)

    def _may_try(self, executor: Executor, bsym: BoundSymbol) -> bool:
        if self._are_defaults:
            return all(executor.is_default_for(t.device.type) for t in _tensors(bsym))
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
            if bsym.is_composite and not _is_self_contained(bsym):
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

    def is_fused(self, op: BoundSymbol) -> bool:
        return self.claim(op)[-1].executor in self.fusers

    def claim(self, bsym: BoundSymbol) -> list[BoundSymbol]:
        if bsym.executor is not None:
            return [bsym]
        for executor in self.executors:
            if (taken := self._offer(executor, bsym)) is not None:
                return taken
            if bsym.is_composite and any(self._offer(executor, op) for op in bsym.subsymbols):
                return [claimed for op in bsym.flattened() for claimed in self.claim(op)]
        return [bsym.replace(executor=TORCH.name)]


@trace_pass("Claiming")
def claim(trace: Trace, claimer: Claimer) -> Trace:
    claimed = [result for bsym in trace.bound_symbols for result in claimer.claim(bsym)]
    return trace.replace(bound_symbols=claimed)
