"""A registered operator, and the function that a trace calls for it."""

from __future__ import annotations

import copy
import types
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from thunderlite.extend.failures import quoted
from thunderlite.extend.modules import STATE, Slot, with_state
from thunderlite.extend.results import Conformer, Mismatch, results_due
from thunderlite.ir import BoundSymbol, SourceLine, TensorProxy, sizes, trees
from thunderlite.ops.operators import versioned_writes
from thunderlite.ops.replacements import local_aliases
from thunderlite.ops.signatures import adapted
from thunderlite.torch_internals import version_of


@dataclass(frozen=True, eq=False)
class Operator:
    executor: str
    name: str
    fn: Callable[..., Any]
    replaces: Callable[..., Any]
    checker: Callable[..., Any] | None
    meta: Callable[..., Any] | None
    backward: Callable[..., Any] | None

    def __str__(self) -> str:
        return f"{self.name!r} of the executor {self.executor!r}"

    @property
    def bound(self) -> int:
        """How many arguments of a statement the user's functions don't get: a method's owner."""
        return int(isinstance(self.replaces, types.MethodType))

    def taking(self, fn: Any, count: int, keywords: Collection[str], extra: int = 0) -> Any:
        """One of the user's functions, for a statement with such arguments."""
        names = [name for name in keywords if name != STATE]
        return adapted(fn, self.replaces, count - self.bound, names, extra)


def guarded_call(fn: Any, args: Any, kwargs: Any, unchanged: Sequence[Any]) -> Any:
    """Call it without autograd, and see that it leaves the tensors among `unchanged` alone."""
    tensors = [t for t in unchanged if isinstance(t, torch.Tensor)]
    versions = list(map(version_of, tensors))
    if torch.is_grad_enabled():
        with torch.no_grad():
            result = fn(*args, **kwargs)
    else:
        result = fn(*args, **kwargs)
    if versions != list(map(version_of, tensors)):
        raise Mismatch("changed an argument in place, which other operators may still read")
    return result


class Site:
    """Runs an operator for all calls that are alike, and makes its results fit the trace."""

    def __init__(
        self, operator: Operator, call: BoundSymbol, slots: Sequence[Slot], keys: Any
    ) -> None:
        """If the program gets a dict, the statement's output has the values of these `keys`."""
        self.operator, self.slots, self.keys = operator, slots, keys
        self.sources: dict[SourceLine | None, None] = {}
        self._due = results_due(call)
        self._formal = tuple(
            x.meta if isinstance(x, TensorProxy) else x if sizes.is_symbolic(x) else None
            for x in call.flat_args
        )
        self._written: tuple[int, ...] = ()
        self._versioned: tuple[int, ...] = ()
        if call.writes:
            seen = [t for op in call.operators() for t in versioned_writes(op)]
            self._written, self._versioned = _places(call, call.writes), _places(call, seen)
        self._fn = operator.taking(operator.fn, len(call.args), call.kwargs)
        places = tuple((id(s.root), s.name) for s in slots)
        form = len(call.args), tuple(call.kwargs), self._formal, self._written, self._versioned
        self._key = operator, form, self._due, places, keys

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Site) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = trees.leaves((args, kwargs))
        args, kwargs = with_state(self.slots, args, kwargs)
        try:
            # Other arguments may share a version counter with one that it is meant to change.
            unchanged = () if self._written else given
            result = guarded_call(self._fn, args[self.operator.bound :], kwargs, unchanged)
            if self.keys is not None:
                if not (isinstance(result, dict) and result.keys() >= set(self.keys)):
                    raise Mismatch(f"returned no dict with the keys {list(self.keys)}")
                result = [result[key] for key in self.keys]
            result = Conformer(given, self._formal, self._written).conform(result, self._due)
        except Mismatch as mismatch:
            raise self.error(f"The operator {self.operator} {mismatch}") from None
        except Exception as error:
            error.add_note(self.with_lines(f"Raised by the operator {self.operator}"))
            raise
        for at in self._versioned:
            # A kernel's write tells autograd nothing.
            torch.autograd.graph.increment_version(given[at])
        return result

    def in_torch(self) -> Site:
        """One that runs the call which the operator replaces."""
        plain = copy.copy(self)
        plain._fn = self.operator.replaces
        return plain

    def with_lines(self, text: str) -> str:
        return f"{text}.\n{quoted(self.sources)}".rstrip()

    def error(self, text: str) -> RuntimeError:
        return RuntimeError(self.with_lines(text))


def _places(call: BoundSymbol, written: Sequence[TensorProxy]) -> Any:
    """The positions among its flat arguments of those that hold this memory."""
    storages = local_aliases(call).storages(written)
    return tuple(
        i for i, x in enumerate(call.flat_args) if isinstance(x, TensorProxy) and x in storages
    )
