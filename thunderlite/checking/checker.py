"""The steps of one check: run both, compare, and on a mismatch look for the cause."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from thunderlite.api import dispatcher_of
from thunderlite.checking.comparing import Verdict, compare, failures, listed
from thunderlite.checking.compiled import Compiled, NotCheckable
from thunderlite.checking.outcomes import GRADIENT, Call, Outcome
from thunderlite.checking.randomness import DrawInTorch, depending_on_draws, draws_its_own
from thunderlite.checking.report import Fault, Report
from thunderlite.checking.scripts import write_for_call
from thunderlite.checking.stages import Search
from thunderlite.extend.failures import describe, quoted
from thunderlite.extend.registry import TORCH, default_executors
from thunderlite.ir import Level, Symbol, TensorProxy
from thunderlite.ops.collectives import is_collective
from thunderlite.ops.random import DRAW_SEEDS
from thunderlite.pipeline import Options
from thunderlite.reports.wording import counted
from thunderlite.runtime.dispatcher import capture_lock
from thunderlite.runtime.graphs import cuda
from thunderlite.runtime.jitted_module import without_wrapper
from thunderlite.runtime.parts import DispatcherWithParts
from thunderlite.transforms.base import MODULE_HOOK, TRACE_HOOKS, names_of, overrides

# A CUDA graph is recorded in the third call at the latest, and this one replays it.
_CALLS_WITH_GRAPHS = 5


def check(fn: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Compare the compiled `fn(*args, **kwargs)` with eager: results, changes and gradients.

    The report is true if all agrees. Otherwise it names the pass or the kernel at fault, and a
    script that reproduces the mismatch. If `fn` is jitted, its options apply. Nothing is changed.
    """
    if not callable(fn):
        raise TypeError(f"check takes a function or a module, not {type(fn).__name__}")
    with capture_lock, contextlib.ExitStack() as stack:
        try:
            return _Checker(fn, args, kwargs, stack).report()
        except NotCheckable as refusal:
            failure = refusal.failure
            what = "It falls back to eager, since" if refusal.falls_back else "It can't be, since"
            advice = f"{failure.advice}." if failure.advice else ""
            headline = f"{_name_of(fn)} was not checked. {what} {failure.cause}."
            return Report(False, headline, (quoted([failure.source]) + advice).rstrip())


def _name_of(fn: Any) -> str:
    fn = without_wrapper(fn)
    name = None if isinstance(fn, torch.nn.Module) else getattr(fn, "__name__", None)
    return name or type(fn).__name__


def _some(labels: Sequence[str]) -> str:
    return ", ".join(labels[:4]) + (f" and {len(labels) - 4:,} more" if len(labels) > 4 else "")


def _claimed(compiled: Compiled) -> dict[Symbol, str | None]:
    """The kernels and operators of executors that its last call ran, each with its executor."""
    steps = (s for stages in compiled.ran for s in stages[-1].bound_symbols)
    return {s.sym: s.executor for s in steps if s.executor not in (None, TORCH.name)}


class _Eager(DispatcherWithParts):
    def __call__(self, fn: Any, args: Any, kwargs: Any, in_parts: Any = None) -> Any:
        return fn(*args, **kwargs)


class _Checker:
    def __init__(self, fn: Any, args: Any, kwargs: Any, stack: contextlib.ExitStack) -> None:
        self._name, self._stack = _name_of(fn), stack
        self._call = Call(without_wrapper(fn), args, kwargs)
        self._own = None if self._call.fn is fn else dispatcher_of(fn)
        options = self._own.options if self._own else Options()
        # It changes no value, and would raise for a NaN that eager gives too.
        self._options = options.without_nan_finders()
        self._reference: Any = self._eager
        self._notes: list[str] = []
        # The labels of what can't be compared.
        self._random: set[str] = set()

    def _inner_dispatchers(self) -> set[DispatcherWithParts]:
        return set(map(dispatcher_of, self._call.snapshot.reach.jitted))

    def _eager(self, /, *args: Any, **kwargs: Any) -> Any:
        """Jitted functions that it calls run eagerly too, and attention takes its usual path."""
        with contextlib.ExitStack() as stack:
            mha = torch.backends.mha
            stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
            for dispatcher in self._inner_dispatchers():
                stack.callback(setattr, dispatcher, "__class__", type(dispatcher))
                dispatcher.__class__ = _Eager
            return self._call.fn(*args, **kwargs)

    def _compile(self, options: Options) -> Compiled:
        history = self._own.history if self._own else None
        compiled = Compiled(self._call.fn, options, history, self._call.snapshot)
        self._stack.callback(compiled.close)
        return compiled

    def _run(self, compiled: Compiled) -> Outcome:
        outcome = self._call.outcome(compiled.run)
        if isinstance(refusal := outcome.error, NotCheckable):
            # If the program itself has raised, eager tells.
            if refusal.failure.error is not None and (error := self._want.error):
                raise error
            raise refusal
        return outcome

    @functools.cached_property
    def _want(self) -> Outcome:
        return self._call.outcome(self._reference)

    def _judge(self, got: Outcome) -> Verdict:
        if got.error is not None and self._want.error is not None:
            raise self._want.error
        verdict = compare(self._call, self._reference, got, self._want)
        differences = {k: v for k, v in verdict.differences.items() if k not in self._random}
        return replace(verdict, differences=differences)

    def report(self) -> Report:
        self._note_transforms()
        compiled = real = self._compile(self._options)
        got = self._run(real)
        draws = any(s.sym is DRAW_SEEDS for stages in real.ran for s in stages[-1].bound_symbols)
        if draws and not failures(got, self._want):
            self._notes.append(
                "Generated kernels draw other random numbers than eager, so their draws were not "
                "compared with eager's. PyTorch drew the numbers for that comparison, and the "
                "kernels that draw were compared with their own operators."
            )
            compiled = self._compile(self._with(transforms=self._options.transforms, draws=True))
            got = self._run(compiled)
        if draws_its_own(compiled.ran) and got.error is None:
            self._random = depending_on_draws(self._call, self._reference, self._want)
        verdict = self._judge(got)
        self._note_gaps(compiled, verdict)
        fault = None
        if verdict.differences:
            fault = self._find_fault(compiled, verdict)
        # The noise of the whole call can hide a wrong kernel, and so can what was not compared.
        elif _claimed(real) and (fault := self._search(real, tries_passes=False)):
            verdict = Verdict(fault.differences)
        elif self._may_use_graphs(compiled):
            verdict, fault = self._with_graphs(compiled)
        if not verdict.differences:
            return Report(True, self._agreement(real, got), notes=self._notes)
        headline = f"{self._name} differs from eager."
        return Report(False, headline, listed(verdict.differences), self._notes, fault)

    def _with(self, transforms: Sequence[Any], draws: bool) -> Options:
        return replace(self._options, transforms=(*transforms, *[DrawInTorch()] * draws))

    def _note_transforms(self) -> None:
        options = self._options
        if options.indispensable:
            self._reference = self._compile(replace(options, executors=())).run
            self._notes.append(
                f"{options.indispensable} changes both the module and its traces, which makes "
                "eager no reference. PyTorch ran the transformed traces in its place."
            )
        elif names := names_of(options.transforms, MODULE_HOOK):
            self._notes.append(
                f"Eager ran the module as {names} made it. The original was not compared."
            )

    def _note_gaps(self, compiled: Compiled, verdict: Verdict) -> None:
        if self._random:
            self._notes.append(
                "An executor's operator draws its own random numbers. These depend on a draw, and "
                f"were not compared: {_some(sorted(self._random))}."
            )
        if verdict.unsettled:
            self._notes.append(
                "These are partly unset, or their form depends on rounding. That much was not "
                f"compared: {_some(verdict.unsettled)}."
            )
        has_run_its_own = any(label.endswith(".grad") for label in self._want.after)
        error = self._want.backward_error
        if error is not None and not has_run_its_own and "a second time" not in str(error):
            self._notes.append(f"No gradients were compared. Eager raises {describe(error)}.")
        if any(d.options != Options() for d in self._inner_dispatchers() - {self._own}):
            self._notes.append(
                "A jitted function that is called inside another becomes a part of it, and its own "
                "options don't apply. To try those, check that function itself."
            )

    def _agreement(self, compiled: Compiled, got: Outcome) -> str:
        if claimed := _claimed(compiled):
            kernels = sum(symbol.level is Level.FUSION for symbol in claimed)
            counts = {"fused region": kernels, "replaced operator": len(claimed) - kernels}
            ran = " and ".join(counted(n, noun) for noun, n in counts.items() if n)
            ran = f"It ran {ran} of {', '.join(map(repr, dict.fromkeys(claimed.values())))}."
        else:
            ran = "No executor took any of it, so PyTorch ran its traces."
        tensors = [label for label, value in got.values.items() if torch.is_tensor(value)]
        gradients = sum(label.startswith(GRADIENT) for label in tensors)
        compared = (
            f"{counted(len(tensors) - gradients, 'result')}, {counted(len(got.after), 'change')}"
            f" and {counted(gradients, 'gradient')}"
        )
        return f"{self._name} agrees with eager in {compared}. {ran}"

    def _may_use_graphs(self, compiled: Compiled) -> bool:
        made = (p for stages in compiled.ran for s in stages[-1].bound_symbols for p in s.outputs)
        devices = {p.device for p in made if isinstance(p, TensorProxy)}
        return compiled.options.cudagraphs is not False and any(map(cuda.supports, devices))

    def _with_graphs(self, compiled: Compiled) -> tuple[Verdict, Fault | None]:
        for _ in range(_CALLS_WITH_GRAPHS - 2):
            self._run(compiled)
        verdict = self._judge(self._run(compiled))
        if not verdict.differences:
            return verdict, None
        if not compiled.graphs.pools.replays:
            return verdict, self._find_fault(compiled, verdict)
        fault = Fault("CUDA graphs", "the replay of a CUDA graph")
        return verdict, write_for_call(fault, self._call, self._options, verdict.differences)

    def _search(self, compiled: Compiled, tries_passes: bool) -> Fault | None:
        if self._talks(compiled):
            return None
        compiled.observer = search = Search(compiled.options, tries_passes)
        self._run(compiled)
        compiled.observer = None
        return search.fault

    @staticmethod
    def _talks(compiled: Compiled) -> bool:
        """Ranks that searched each in its own way would wait for one another."""
        return any(is_collective(op) for stages in compiled.ran for op in stages[0].operators())

    def _find_fault(self, compiled: Compiled, verdict: Verdict) -> Fault | None:
        if self._talks(compiled):
            self._notes.append("The call makes collectives, so no cause was looked for.")
            return None
        if fault := self._search(compiled, tries_passes=True):
            return fault
        fault = next(self._suspects(compiled.options, verdict))
        return write_for_call(fault, self._call, self._options, verdict.differences)

    def _agrees(self, options: Options) -> bool:
        try:
            return not self._judge(self._run(self._compile(options))).differences
        except NotCheckable:
            return False

    def _suspects(self, options: Options, verdict: Verdict) -> Iterator[Fault]:
        """No trace shows the fault by itself, so leave out the transforms and the executors."""
        draws = any(isinstance(t, DrawInTorch) for t in options.transforms)
        transforms = self._options.transforms
        editing = [i for i, t in enumerate(transforms) if overrides(t, *TRACE_HOOKS)]
        if editing and not options.indispensable and self._agrees(self._with((), draws)):
            for i in editing:
                if i == editing[-1] or not self._agrees(self._with(transforms[: i + 1], draws)):
                    name = type(transforms[i]).__name__
                    yield Fault(name, f"the transform {name!r}")
        executors = default_executors() if options.executors is None else options.executors
        for executor in executors:
            others = [e for e in executors if e is not executor]
            if self._agrees(replace(options, executors=others)):
                text = f"the executor {executor.name!r}, or a pass that prepares its work"
                yield Fault(executor.name, text, executor.name)
        if all(
            k.startswith((GRADIENT, "the backward")) or k.endswith(".grad")
            for k in verdict.differences
        ):
            yield Fault("Autograd", "the pass 'Autograd', which plans the backward")
        yield Fault("Capture", "the capture, since no later pass changes what its traces compute")
