"""The symbol of an operator executor's function, and what its statements do to their inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from thunderlite.ir import Aliases, BoundSymbol, Proxy, Symbol, TensorProxy, Trace

Autocast = tuple[tuple[str, torch.dtype], ...]


class Derivative(Protocol):
    """Makes the statements that stand for a replacement in backward traces."""

    # Whether the executor has a backward of its own, and whether that takes the forward's result.
    has_backward: bool
    needs_result: bool

    def backward_of(
        self,
        call: BoundSymbol,
        grads: Sequence[TensorProxy | None],
        saved: Mapping[Proxy, Proxy],
        results: Sequence[TensorProxy],
        wanted: Sequence[TensorProxy],
        numbers: Sequence[Proxy],
    ) -> BoundSymbol:
        """A statement, with no output yet, that gives a gradient for each of the `wanted` inputs.

        `grads` has one for each of `tensor_results(call)`. `saved` names the inputs anew.
        """


@dataclass(frozen=True, eq=False, repr=False)
class Replacement(Symbol):
    """Its statement has the operators of the call that it replaces as subsymbols."""

    derivative: Derivative = field(kw_only=True)
    # They are those of a meta function, and must never run.
    is_described: bool = False
    # The autocast that the program makes the call under.
    autocast: Autocast = ()


def local_aliases(call: BoundSymbol) -> Aliases:
    """The memory that a statement's own operators make tensors share."""
    return Aliases(Trace("call", call.inputs, (call,), ()))


def written_inputs(call: BoundSymbol) -> list[Any]:
    """The inputs that it changes, directly or through views of its own."""
    written = local_aliases(call).written_by(call) if call.writes else ()
    return [p for p in call.inputs if p in written]


def returns_view_of_input(call: BoundSymbol) -> bool:
    return not local_aliases(call).storages(call.outputs).isdisjoint(call.inputs)


def is_simple_write(call: BoundSymbol) -> bool:
    """Whether it changes one tensor as `add_` does: directly, and with no other result."""
    return written_inputs(call) == [call.output] and call.output in call.writes


def tensor_results(call: BoundSymbol) -> list[Any]:
    """The tensors that get their values from it."""
    made = [p for p in call.outputs if isinstance(p, TensorProxy)]
    return [call.output] if is_simple_write(call) else made
