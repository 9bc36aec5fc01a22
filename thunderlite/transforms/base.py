"""The base class of users' transforms."""

from __future__ import annotations

import time
from typing import Any

from thunderlite.ir import InvalidTrace, Provenance, Trace, verify


class Transform:
    """Rewrites the traces of a jitted function. Override the hooks that you need."""

    def transform_traces_pre_prologue(
        self, prologue_trace: Trace, computation_trace: Trace, epilogue_trace: Any, **kwargs: Any
    ) -> tuple[Trace, Trace, Any]:
        """Sees the traces as captured. A computation that ends at a branch has no epilogue."""
        return prologue_trace, computation_trace, epilogue_trace

    def transform_trace_post_optimization(self, computation_trace: Trace, **kwargs: Any) -> Trace:
        """Sees the computation once executors have claimed and fused it."""
        return computation_trace


def _checked(trace: Any, transform: Transform, started: float) -> Trace:
    name = type(transform).__name__
    if not isinstance(trace, Trace):
        raise InvalidTrace(f"{name} returned {type(trace).__name__} where a trace is due.")
    trace = trace.replace(provenance=Provenance(name, time.perf_counter() - started))
    verify(trace)
    return trace


def apply_pre_prologue(
    transform: Transform, prologues: list[Trace], computations: list[Trace], epilogues: list[Trace]
) -> None:
    """Extend each history by the trace that `transform` makes of its last."""
    started = time.perf_counter()
    epilogue = epilogues[-1] if epilogues else None
    results = transform.transform_traces_pre_prologue(prologues[-1], computations[-1], epilogue)
    if not isinstance(results, tuple | list) or len(results) != 3:
        raise InvalidTrace(
            f"{type(transform).__name__}.transform_traces_pre_prologue must return three traces."
        )
    for history, trace in zip((prologues, computations, epilogues), results):
        if history and trace is not history[-1]:
            history.append(_checked(trace, transform, started))


def apply_post_optimization(trace: Trace, transform: Transform) -> Trace:
    started = time.perf_counter()
    return _checked(transform.transform_trace_post_optimization(trace), transform, started)
