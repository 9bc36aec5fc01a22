"""Runs the trace hooks of a transform, and checks that what they return fits together."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from thunderlite.ir import BoundSymbol, InvalidTrace, Provenance, Symbol, TensorProxy, Trace, trees
from thunderlite.ir.verifier import place_of, verify_edit
from thunderlite.transforms.assumptions import move_to_prologue
from thunderlite.transforms.base import (
    POST_OPTIMIZATION,
    PRE_PROLOGUE,
    Transform,
    call_hook,
    from_transform,
)
from thunderlite.transforms.edited_calls import with_edits_traced


@contextlib.contextmanager
def _blaming(transform: Transform) -> Iterator[None]:
    try:
        yield
    except InvalidTrace as error:
        prefix = f"After {type(transform).__name__}: "
        error.args = (prefix + str(error).removeprefix(prefix),)
        from_transform(error)
        raise


def _verified(trace: Any, before: Trace, provenance: Provenance, is_final: bool) -> Trace:
    if not isinstance(trace, Trace):
        raise InvalidTrace(f"it returned {type(trace).__name__} where the {before.name} is due.")
    for statement in trace.bound_symbols:
        if not isinstance(statement, BoundSymbol):
            raise InvalidTrace(f"the {before.name} has {statement!r} among its statements.")
        if not isinstance(symbol := statement.sym, Symbol):
            raise InvalidTrace(f"a statement has {symbol!r} where a Symbol is due.")
        if not (callable(symbol.fn) or symbol.path or symbol.template):
            raise InvalidTrace(f"{place_of(statement)} has no function to call.")
    trace = with_edits_traced(trace.replace(provenance=provenance), before, is_final)
    verify_edit(trace, before)
    return trace


def _check_inputs(trace: Trace, before: Trace, added: int = 0) -> None:
    if len(trace.inputs) != (given := len(before.inputs) + added):
        raise InvalidTrace(
            f"the {before.name} takes {len(trace.inputs)} inputs, and is given {given}."
        )


def _check_results(trace: Trace, before: Trace, are_relied_on: bool) -> None:
    """They `are_relied_on` where code that takes them is compiled for their shapes and dtypes."""
    (ours, spec), (theirs, old_spec) = trees.flatten(trace.output), trees.flatten(before.output)
    if spec != old_spec:
        raise InvalidTrace(
            f"the {before.name} returns {trace.output!r}, and what follows takes {before.output!r}."
        )
    for new, old in zip(ours, theirs) if are_relied_on else ():
        if isinstance(old, TensorProxy) and _kind(new) != _kind(old):
            raise InvalidTrace(
                f"the {before.name} returns {new!r}, and what follows takes {old!r}."
            )


def _kind(tensor: Any) -> Any:
    return isinstance(tensor, TensorProxy) and (tensor.shape, tensor.dtype, tensor.device)


def _check_prologue(prologue: Trace, before: Trace) -> None:
    _check_inputs(prologue, before)
    parts = prologue.output if isinstance(prologue.output, tuple | list) else ()
    if len(parts) != 3 or not all(isinstance(part, tuple | list) for part in parts):
        raise InvalidTrace("a prologue must return three tuples: inputs, objects and at_risk.")


def apply_pre_prologue(
    transform: Transform, prologues: list[Trace], computations: list[Trace], epilogues: list[Trace]
) -> None:
    """Extend each history by the trace that `transform` makes of its last."""
    started = time.perf_counter()
    before: Any = prologues[-1], computations[-1], epilogues[-1] if epilogues else None
    results = call_hook(transform, PRE_PROLOGUE, *before)
    provenance = Provenance(type(transform).__name__, time.perf_counter() - started)
    with _blaming(transform):
        if not isinstance(results, tuple | list) or len(results) != 3:
            raise InvalidTrace(f"{PRE_PROLOGUE} must return three traces.")
        if before[2] is None and results[2] is not None:
            raise InvalidTrace("a computation that ends at a branch can't have an epilogue.")
        prologue, computation, epilogue = (
            new if new is old else _verified(new, old, provenance, is_final=False)
            for new, old in zip(results, before)
        )
        _check_prologue(prologue, before[0])
        _check_inputs(computation, before[1], len(prologue.output[0]) - len(before[0].output[0]))
        if epilogue is before[2]:
            _check_results(computation, before[1], are_relied_on=epilogue is None)
        else:
            _check_inputs(epilogue, before[2])
        prologue, computation = move_to_prologue(prologue, computation)
    after = prologue, computation, epilogue
    for history, trace in zip((prologues, computations, epilogues), after):
        if history and trace is not history[-1]:
            history.append(trace.replace(provenance=provenance))


def apply_post_optimization(trace: Trace, transform: Transform) -> Trace:
    started = time.perf_counter()
    result = call_hook(transform, POST_OPTIMIZATION, trace)
    provenance = Provenance(type(transform).__name__, time.perf_counter() - started)
    with _blaming(transform):
        result = _verified(result, trace, provenance, is_final=True)
        _check_inputs(result, trace)
        _check_results(result, trace, are_relied_on=False)
    return result
