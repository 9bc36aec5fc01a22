"""Cuts a capture into segments at the points where Python needs a tensor's values.

At such a point the segment so far runs for real. What it found is an input of the next segment,
whose prologue guards on as much of it as the program goes on to depend on.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from thunderlite.capture import checks
from thunderlite.capture.choices import Choices, Chosen
from thunderlite.capture.modes import ModeTracker, State
from thunderlite.capture.postponing import postpone_writes
from thunderlite.capture.reads import Reads
from thunderlite.capture.runtime_values import RuntimeValues
from thunderlite.capture.tensors import Tensors
from thunderlite.capture.traced_tensor import Memory, Slot
from thunderlite.capture.unsupported import Interrupted, Unsupported
from thunderlite.distributed_internals import has_ranks
from thunderlite.ir import (
    Aliases,
    BoundSymbol,
    Namer,
    NumberProxy,
    Opaque,
    Provenance,
    Proxy,
    Tag,
    TensorProxy,
    Trace,
    marks,
    trees,
)
from thunderlite.ops.collectives import is_collective
from thunderlite.ops.exchanges import Exchanges
from thunderlite.ops.launches import is_launch
from thunderlite.ops.operators import default_generator

_ANOTHER_WAY = "the function takes another way when it is captured again"
MAX_SEGMENTS = 512
MAX_OPERATORS = 500_000


@dataclass(frozen=True)
class Segment:
    """The traces of one stretch of a program.

    The prologue returns `(inputs, objects, at_risk)`. The computation takes what the segment before
    it carried over, then `inputs`. The last one's results go to `epilogue(results, objects)`; any
    other returns what it carries over, then what it found. `at_risk` are the tensors and random
    generators that must be put back if the call ends up running eagerly after all, and `Exchanges`
    if it may make collectives.
    """

    prologue: Trace
    computation: Trace
    epilogue: Trace | None
    # The numbers of the tensors that it carries over.
    carried: tuple[int, ...]
    may_raise: bool
    # Whether the program has a handler for what it may raise.
    in_try: bool
    # The reads and the sizes that it took as run-time values.
    chosen: Chosen
    # Whether the call must keep other threads out. Only the last segment knows.
    is_exclusive: bool = False
    # The name of the statement whose result it finds.
    asks: str = ""
    # How many traced tensors had been made by its end.
    tensor_count: int = 0


@dataclass(frozen=True, eq=False)
class NewLeaf:
    """Among what is at risk: a tensor that comes to require gradients."""

    tensor: torch.Tensor


class Runner(Protocol):
    """Runs the segments of the call that is being captured."""

    # The real values that the last segment to run has carried over.
    carried: Sequence[Any]

    def finished(self, position: int) -> tuple[Segment, Any] | None:
        """A segment and what it found, if it ran before this capture began."""

    def run(self, segment: Segment, inputs: Sequence[Any], at_risk: Sequence[Any]) -> Any:
        """Compile and run a segment, and return what it found."""


def _with_real_flags(trace: Trace, values: Sequence[Any]) -> Trace:
    """The results of earlier segments may require gradients, which their proxies don't say."""
    swaps = {
        p: replace(p, requires_grad=value.requires_grad)
        for p, value in zip(trace.inputs, values)
        if type(p) is TensorProxy and p.requires_grad != value.requires_grad
    }
    if not swaps:
        return trace
    inputs, output, shared = trees.substitute(
        (trace.inputs, trace.output, trace.shared_inputs), swaps
    )
    statements = [bsym.substituted(swaps) for bsym in trace.bound_symbols]
    return trace.replace(
        inputs=inputs, bound_symbols=statements, output=output, shared_inputs=shared
    )


class SegmentBuilder:
    def __init__(
        self,
        reads: Reads,
        tensors: Tensors,
        values: RuntimeValues,
        modes: ModeTracker,
        namer: Namer,
        runner: Runner,
        choices: Choices,
    ) -> None:
        self._choices = choices
        self._reads, self._tensors, self._values = reads, tensors, values
        self._modes, self._namer, self._runner = modes, namer, runner
        self.position = 0
        self._operators = 0
        # The positions of the segments in which the program has made generators.
        self.made_generators: set[int] = set()
        self._carried: dict[Proxy, Memory] = {}
        # Results other than tensors, which are carried to the end of the call.
        self._kept: list[Proxy] = []
        # The number of the checkpoint that the program is in.
        self.checkpoint: int | None = None
        self._begin(modes.snapshot())

    def _begin(self, state: State) -> None:
        self._started = time.perf_counter()
        self.statements: list[BoundSymbol] = self._modes.entering(state)
        if self.checkpoint is not None:
            self.statements.append(marks.CHECKPOINT.bind(self.checkpoint))
        # Whether it gives one of the caller's tensors a new history, which nothing could undo.
        self.rewrites_history = False
        # The caller's tensors that it makes require gradients.
        self.new_leaves: list[Any] = []
        # Inputs that belong in the signature whether or not they are used.
        self.wanted: list[TensorProxy] = []
        self.written: set[Memory] = set()
        self.generators: list[Any] = []
        # By their handles: the collectives that the program has yet to wait for, and their tensors.
        self.unwaited: dict[Any, tuple[BoundSymbol, Sequence[Any]]] = {}
        self.in_try = False
        finished = self._runner.finished(self.position)
        self.has_run = finished is not None
        self._choices.follow(finished and finished[0].chosen)
        self.carried_memory = set(self._carried.values())
        self._inference_flags: set[bool] = set()

    def note(self, operator: BoundSymbol) -> None:
        """Learn of an operator, which may yet end up inside a call."""
        self._operators += 1
        if self._operators > MAX_OPERATORS:
            raise Unsupported(f"the function runs more than {MAX_OPERATORS:,} operators")
        self._inference_flags.add(self._modes.inference)
        if Tag.RANDOM in operator.tags:
            tensors = (t for t in (*operator.inputs, *operator.outputs) if type(t) is TensorProxy)
            self.generators += map(default_generator, {t.device for t in tensors})
            for generator in (g for g in operator.flat_args if isinstance(g, torch.Generator)):
                self.uses_generator(generator)

    def keep(self, name: str, statement: BoundSymbol) -> Proxy:
        """Add a statement whose result the epilogue may need."""
        self._kept.append(result := Proxy(self._namer.numbered(name)))
        self.statements.append(statement.replace(output=result))
        return result

    def uses_generator(self, generator: torch.Generator) -> None:
        # Operators are given other Python objects for a generator, so any that was made may be it.
        if self.made_generators - {self.position}:
            raise Unsupported("a torch.Generator is made, and used after a branch on a tensor")
        self.generators.append(generator)

    def find(self, statement: BoundSymbol, state: State) -> tuple[Any, Proxy]:
        """End the segment with `statement`, and run it. Returns the result and its source."""
        if self.position >= MAX_SEGMENTS:
            raise Unsupported(
                f"one call needs the values of tensors more than {MAX_SEGMENTS} times"
            )
        result = Proxy(self._namer.numbered("found"))
        self.statements.append(statement.replace(output=result))
        live = dict(self._tensors.live)
        later, written = self._postpone(), self.written
        if later:
            self.written = set()
        elif self.rewrites_history:
            raise Unsupported(
                "an argument takes a gradient in place, and then a tensor's values are needed",
                "Clone the argument",
            )
        # A view keeps its base alive, which may be local to a call.
        defined = {*self._carried, *(p for s in self.statements for p in s.outputs)}
        held = self._memories(
            [*self._kept, *(p for s in later for p in s.inputs if p in defined)], live
        )
        finished = self._runner.finished(self.position)
        self._values.guard_sizes_above_one()
        if finished is None:
            defined -= held.keys()
            numbers = tuple({s.proxy: n for n, s in live.items() if s.proxy in defined}.values())
            outputs = (*(live[n].proxy for n in numbers), *held, result)
            segment, inputs, at_risk = self._build(outputs, state, numbers)
            segment = replace(segment, asks=statement.sym.name, tensor_count=self._tensors.count)
            try:
                with self._modes.as_caller():
                    value = self._runner.run(segment, inputs, at_risk)
            except Exception as error:
                raise Interrupted(error) from None
        else:
            # Tensors are carried over by their numbers, so both captures must have counted alike.
            before = finished[0].asks, finished[0].tensor_count
            if before != (statement.sym.name, self._tensors.count):
                raise Unsupported(_ANOTHER_WAY)
            numbers, value = finished[0].carried, finished[1]
            self._reads.prologue.cut(())
            self._values.repeat_guards()
        # A tensor that only awaited the garbage collector the first time may be gone by now.
        self._carried = dict(
            (live[n].proxy, live[n].memory) if n in live else (Proxy("unused"), Memory())
            for n in numbers
        )
        self._carried.update(held)
        prologue = self._reads.prologue
        source = prologue.unpack(result.name, "{0}[{1}]", prologue.found, self.position)
        self.position += 1
        unfinished = self.rewrites_history, self._inference_flags
        self._begin(state)
        if later:
            self.statements, self.written = later, written
            self.rewrites_history, self._inference_flags = unfinished
        return value, source

    def _postpone(self) -> list[BoundSymbol]:
        """Take the statements that are better left to the next segment."""
        externals = self._tensors.externals
        callers = {e.memory for e in self._tensors.callers} & self.written
        if not callers and not any(map(is_launch, self.statements)):
            return []
        inputs = (*self._carried, *self._inputs(self.statements, ()))
        trace = Trace(
            "segment", inputs, tuple(self.statements), (), shared_inputs=self._shared_inputs(inputs)
        )
        memories = {p: externals[p].memory for p in externals} | self._carried
        split = postpone_writes(trace, [p for p in inputs if memories.get(p) in callers])
        if split is None:
            return []
        self.statements = split.now
        return split.later

    def _memories(self, proxies: Sequence[Proxy], live: dict[int, Slot]) -> dict[Proxy, Memory]:
        """For values that the program itself may no longer hold."""
        if not proxies:
            return {}
        aliases = Aliases(Trace("segment", (), tuple(self.statements), ()))
        known: dict[Proxy, Memory] = {aliases.storage(s.proxy): s.memory for s in live.values()}
        known.update({p: e.memory for p, e in self._tensors.externals.items()})
        known.update(self._carried)
        return {p: known.setdefault(aliases.storage(p), Memory()) for p in proxies}

    def finish(self, results: Any, objects: tuple[Any, ...], epilogue: Trace) -> Segment:
        if self._runner.finished(self.position) is not None:
            # Its statements would run a second time.
            raise Unsupported(_ANOTHER_WAY)
        return self._build(results, self._modes.snapshot(), (), objects, epilogue)[0]

    def give_up(self) -> Trace:
        """A prologue that holds for the calls whose capture would stop at the same point."""
        self._values.guard_sizes_above_one()
        return self._reads.prologue.cut(((), (), ()))

    def _build(
        self,
        output: Any,
        state: State,
        carried: tuple[int, ...],
        objects: tuple[Any, ...] = (),
        epilogue: Trace | None = None,
    ) -> tuple[Segment, list[Any], list[Any]]:
        if any(s.sym.name in ("isend", "irecv") for s, _ in self.unwaited.values()):
            # The segment would wait for it, perhaps before the other rank is ready.
            raise Unsupported(
                "a send or a receive is under way where the function ends or needs values",
                "Wait for it sooner",
            )
        statements = (*self.statements, *self._modes.leaving(state))
        externals = self._inputs(statements, output)
        inputs = (*self._carried, *externals)
        in_inference = self._inference_flags == {True} and not self._modes.caller_inference
        computation = Trace(
            "computation",
            inputs,
            statements,
            output,
            shared_inputs=self._shared_inputs(inputs),
            modes=self._modes.of_caller,
            decorators=("torch.inference_mode()",) if in_inference else (),
        )
        computation = self._values.equalities.applied_to(computation)
        numbers = self._numbers(computation)
        given = [self._tensors.externals[p] for p in externals]
        sources = [*(e.source for e in given), *numbers]
        values = [*(e.value for e in given), *map(self._values.hint, numbers)]
        changed = [e.value for e in self._tensors.callers if e.memory in self.written]
        may_raise = any(Tag.MAY_RAISE in s.tags for s in statements)
        generators = list({id(g): g for g in self.generators}.values())
        talks = any(is_collective(op) for s in statements for op in s.operators())
        if epilogue is None and has_ranks():
            talks = talks or any(Tag.EFFECT in s.tags for s in statements)
        at_risk: list[Any] = [*changed, *generators, *[Exchanges] * talks]
        at_risk = at_risk if may_raise or epilogue is None else []
        risk_sources = [
            self._reads.source(x) if self._reads.is_tracked(x) else Opaque(x) for x in at_risk
        ]
        for leaf in self.new_leaves:
            at_risk.append(NewLeaf(leaf))
            risk_sources.append(
                self._reads.prologue.unpack("leaf", "{0}({1})", NewLeaf, self._reads.source(leaf))
            )
        self._reads.guard_distinctness()
        prologue = self._reads.prologue.cut((tuple(sources), objects, tuple(risk_sources)))
        provenance = Provenance("Capture", time.perf_counter() - self._started)
        computation = computation.replace(
            inputs=(*computation.inputs, *numbers), provenance=provenance
        )
        computation = _with_real_flags(computation, (*self._runner.carried, *values))
        prologue = prologue.replace(provenance=provenance)
        epilogue = epilogue and epilogue.replace(provenance=provenance)
        chosen = self._choices.so_far()
        segment = Segment(prologue, computation, epilogue, carried, may_raise, self.in_try, chosen)
        return segment, values, at_risk

    def _inputs(self, statements: Sequence[BoundSymbol], output: Any) -> list[Any]:
        """The tensors that the prologue must supply."""
        used = {p: None for s in statements for p in s.inputs}
        used = dict.fromkeys([*self.wanted, *used, *trees.proxies_in(output)])
        return [p for p in used if p in self._tensors.externals]

    def _numbers(self, computation: Trace) -> list[NumberProxy]:
        """The numbers that it must supply after those."""
        if not self._values.hints:
            return []
        mentioned = computation.mentioned()
        others = {x: None for x in mentioned if type(x) is NumberProxy}
        return list(dict.fromkeys([*self._values.proxies_for(mentioned), *others]))

    def _shared_inputs(self, inputs: Sequence[Proxy]) -> tuple[tuple[TensorProxy, ...], ...]:
        """Group the inputs by memory. The caller's tensors are compared once one changes."""
        callers = self._tensors.callers
        merged: dict[Memory, Memory] = {}
        written = tuple(i for i, caller in enumerate(callers) if caller.memory in self.written)
        if written and len(callers) > 1:
            groups = checks.overlapping([e.value for e in callers], written)
            sources = tuple(e.source for e in callers)
            self._reads.prologue.guard(
                "{0}({1}, {2}) == {3}", checks.overlapping, sources, written, groups
            )
            merged = {
                callers[i].memory: callers[group[0]].memory for group in groups for i in group
            }
        by_memory: dict[Memory, list[TensorProxy]] = {}
        for proxy in inputs:
            if isinstance(proxy, TensorProxy):
                memory = self._carried.get(proxy) or self._tensors.externals[proxy].memory
                by_memory.setdefault(merged.get(memory, memory), []).append(proxy)
        return tuple(tuple(group) for group in by_memory.values() if len(group) > 1)
