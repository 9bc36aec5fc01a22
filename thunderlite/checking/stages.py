"""Finds the first pass or kernel that changes what a trace computes, on the call's real values.

Each stage of a trace runs in PyTorch beside the one before it. Each statement of an executor runs
beside the operators that it stands for.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from thunderlite.autograd import saving
from thunderlite.checking.pairs import Pair, detached, results_of, returning, run_and_undo
from thunderlite.checking.report import Fault
from thunderlite.checking.scripts import write_for_pair
from thunderlite.extend.gradients import SiteBackward
from thunderlite.extend.registry import TORCH
from thunderlite.extend.sites import Site
from thunderlite.ir import BoundSymbol, Level, NumberProxy, Symbol, Tag, Trace, trees
from thunderlite.ops.fallback import for_torch
from thunderlite.ops.random import DRAW_SEEDS
from thunderlite.ops.replacements import Replacement
from thunderlite.pipeline import Options

_BACKWARD = "backward"
_OF_PYTHON = Symbol("audit", level=Level.PYTHON, tags=frozenset({Tag.DONT_DCE}))


def _is_differentiable(trace: Trace) -> bool:
    """Autograd can't follow an executor's function, or grad modes that have become stamps."""
    is_plain = all(s.executor is None and s.grad_enabled is None for s in trace.bound_symbols)
    return is_plain and trace.name != _BACKWARD


def _is_a_forward(trace: Trace) -> bool:
    """It returns two lists, and the second is only what it saves for the backward."""
    output = trace.output
    return type(output) is tuple and [*map(type, output)] == [list, list]


def _draws_seeds(trace: Trace) -> bool:
    return any(s.sym is DRAW_SEEDS for s in trace.bound_symbols)


def _matched(before: Trace, after: Trace) -> list[tuple[Any, Any]]:
    """The outputs of the two that should be equal."""
    old, new = results_of(before), results_of(after)
    if _is_a_forward(before) != _is_a_forward(after):
        return [(p, p) for p in old if p in new]
    if _is_a_forward(before) and after.provenance.name == saving.PASS_NAME:
        return list(zip(before.output[0], after.output[0]))
    return list(zip(old, new)) if len(old) == len(new) else []


def _reference(bsym: BoundSymbol) -> Sequence[BoundSymbol] | None:
    """What PyTorch would run for a statement of an executor's own, or None for any other."""
    symbol = bsym.sym
    if bsym.executor in (None, TORCH.name) or Tag.RANDOM in bsym.tags:
        return None
    is_described = isinstance(symbol, Replacement) and symbol.is_described
    if symbol.level is Level.FUSION or (isinstance(symbol, Replacement) and not is_described):
        return bsym.subsymbols
    fn = symbol.fn
    if not (isinstance(fn, SiteBackward) or (is_described and isinstance(fn, Site))):
        return None
    if (plain := fn.in_torch()) is None:
        return None
    return [bsym.replace(sym=replace(symbol, name=f"{symbol.name}_in_torch", fn=plain))]


def _opened(trace: Trace) -> Trace:
    """With the statements of its fusions, which only this process could run, in their places."""
    parts = (s.subsymbols if s.sym.level is Level.FUSION else (s,) for s in trace.bound_symbols)
    return trace.replace(bound_symbols=[s for part in parts for s in part])


def _sources(trace: Trace) -> tuple[Any, ...]:
    return tuple(s.source for s in _opened(trace).bound_symbols)


class Search:
    """An observer of a compiled call. It keeps the first fault."""

    def __init__(self, options: Options, tries_passes: bool) -> None:
        self._tries_passes = tries_passes
        self._transforms = {type(t).__name__ for t in options.transforms}
        # What these do to traces makes up for what they have done to the module.
        self._intended = options.indispensable.split(", ")
        self.fault: Fault | None = None

    def __call__(self, stages: Sequence[Trace], inputs: Sequence[Any]) -> None:
        is_backward = stages[0].name == _BACKWARD
        # As derived, a backward takes the forward's values, and not what that saves.
        stages = stages[1:] if is_backward else stages
        where = "the backward" if is_backward else "the forward"
        audited: set[Symbol] = set()
        differentiates = True
        for before, after in zip((None, *stages), stages):
            differentiates = differentiates and _is_differentiable(after)
            given = functools.partial(detached, inputs, differentiates)
            # A transform may have added inputs, which then come last.
            runnable = functools.partial(self._runnable, differentiates, stages[-1].inputs)
            if self.fault is None and after.provenance.name not in self._transforms:
                self._audit(runnable(after), given(), audited, where)
            if self.fault is None and before is not None and self._tries_passes:
                self._compare(runnable(before), runnable(after), given, where)

    @staticmethod
    def _runnable(differentiates: bool, inputs: Sequence[Any], trace: Trace) -> Trace:
        trace = trace.replace(inputs=(*trace.inputs, *inputs[len(trace.inputs) :]))
        return trace if differentiates else for_torch(trace)

    def _compare(self, before: Trace, after: Trace, given: Callable[[], Any], where: str) -> None:
        name = after.provenance.name
        is_same = (before.bound_symbols, before.output) == (after.bound_symbols, after.output)
        if is_same or name in self._intended or _draws_seeds(before) != _draws_seeds(after):
            return
        matched = {
            getattr(old, "name", str(old)): (old, new) for old, new in _matched(before, after)
        }
        expected, actual = (
            returning(trace, {name: both[side] for name, both in matched.items()})
            for side, trace in enumerate((before, after))
        )
        pair = Pair(expected, actual, given())
        if not pair.judge()[0].differences:
            return
        kind = "transform" if name in self._transforms else "pass"
        opened = Pair(for_torch(_opened(expected)), for_torch(_opened(actual)), pair.inputs)
        pair = opened if opened.judge()[0].differences else pair
        narrow = None
        with contextlib.suppress(Exception):  # The whole traces show it too.
            narrow = pair.narrowed()
        sources = (*_sources(narrow.actual), *_sources(narrow.expected))[::-1] if narrow else ()
        self._blame(narrow or pair, name, f"the {kind} {name!r}, in {where}", sources)

    def _audit(self, trace: Trace, inputs: Sequence[Any], audited: set[Symbol], where: str) -> None:
        numbers = tuple(p for p in trace.inputs if isinstance(p, NumberProxy))
        trace = returning(trace, {})

        def steps() -> Iterator[BoundSymbol]:
            for bsym in trace.bound_symbols:
                if bsym.sym not in audited and (reference := _reference(bsym)):
                    given = tuple(dict.fromkeys((*bsym.inputs, *numbers)))
                    examine = functools.partial(self._examine, bsym, reference, given, where)
                    yield replace(_OF_PYTHON, fn=examine).bind(*given)
                yield bsym

        statements = list(steps())
        audited.update(bsym.sym for bsym in trace.bound_symbols)
        if len(statements) > len(trace.bound_symbols):
            # If a statement raises, either it is at fault or the pass that made it.
            with contextlib.suppress(Exception):
                run_and_undo(trace.replace(bound_symbols=statements), inputs)

    def _examine(
        self, bsym: BoundSymbol, reference: Any, given: Any, where: str, *values: Any
    ) -> None:
        if self.fault is not None:
            return
        is_fusion = bsym.sym.level is Level.FUSION
        outputs = {p.name: p for p in trees.proxies_in(bsym.output)}
        alone = Trace("alone", given, (bsym,), None)
        plain = alone.replace(bound_symbols=reference)
        if autocast := getattr(bsym.sym, "autocast", ()):
            # Its operators have their casts among them.
            off = tuple(f"torch.autocast({device!r}, enabled=False)" for device, _ in autocast)
            plain = plain.replace(decorators=off)
        traces = (returning(trace, outputs) for trace in (for_torch(plain), alone))
        pair = Pair(next(traces), next(traces), detached(values, differentiates=False))
        if pair.judge()[0].differences:
            name, kind = bsym.sym.name, "kernel" if is_fusion else "operator"
            text = f"the {kind} {name!r} of the executor {bsym.executor!r}, in {where}"
            self._blame(pair, name, text, _sources(alone), bsym.executor)

    def _blame(self, pair: Pair, name: str, text: str, sources: Any, executor: Any = None) -> None:
        verdict, got = pair.judge()
        fault = Fault(name, text, executor, sources, verdict.differences)
        self.fault = write_for_pair(fault, pair, got)
