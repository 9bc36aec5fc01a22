"""The cache of a jitted function: a tree, which branches where Python needs a tensor's values."""

from __future__ import annotations

import linecache
from dataclasses import dataclass, field
from typing import Any

from thunderlite import autograd
from thunderlite.capture import Failure, Segment
from thunderlite.pipeline import Options, Stages, compile_traces


class NotCompiled(Exception):
    """A segment was captured, but the call has to run eagerly all the same."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@dataclass(eq=False)
class Entry:
    """A compiled segment, or a note that calls which get here run eagerly."""

    prologue: Any
    stages: Stages
    computation: Any = None
    epilogue: Any = None
    segment: Segment | None = None
    failure: Failure | None = None
    # The ways in which a call has gone on from here, the one last taken first.
    next: list[Entry] = field(default_factory=list)

    @classmethod
    def compiled(cls, segment: Segment, options: Options) -> Entry:
        try:
            stages = compile_traces(
                segment.prologue, segment.computation, segment.epilogue, options
            )
        except autograd.Untraceable as error:
            raise NotCompiled(Failure(str(error), "", error.source, segment.prologue)) from None
        prologue, computation, epilogue = (
            t[-1].python_callable() if t else None for t in stages[:3]
        )
        if computation and stages.join:
            computation = autograd.joined(computation, stages.join.python_callable())
        return cls(prologue, stages, computation, epilogue, segment)

    @classmethod
    def eager(cls, failure: Failure) -> Entry:
        assert failure.prologue is not None
        return cls(
            failure.prologue.python_callable(), Stages([failure.prologue], [], []), failure=failure
        )

    def why_not(self, *call: Any) -> str | None:
        """The guard that fails for this call, as the prologue has it, or None if all hold."""
        try:
            self.prologue(*call)
        except Exception as error:
            entry: Any = error.__traceback__
            frame, line = entry.tb_next.tb_frame, entry.tb_next.tb_lineno
            text = linecache.getline(frame.f_code.co_filename, line).strip()
            return text.removeprefix("if not (").removesuffix("): raise GuardFailure")
        return None
