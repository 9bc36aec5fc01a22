"""Which reads and sizes one capture takes as run-time values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from thunderlite import torch_internals as internals
from thunderlite.capture.history import History, Pattern, Place
from thunderlite.capture.prologue import PrologueBuilder
from thunderlite.ir import Proxy


class Chosen(NamedTuple):
    places: frozenset[Place]
    # By the name of an input. Those that are constant throughout are left out.
    patterns: Mapping[str, Pattern]


class Choices:
    """With no `history`, everything is a constant."""

    def __init__(self, prologue: PrologueBuilder, history: History | None) -> None:
        self._prologue, self._history = prologue, history
        self._earlier: Chosen | None = None
        self._places: set[Place] = set()
        self._patterns: dict[str, Pattern] = {}

    @property
    def has_any(self) -> bool:
        return bool(self._places or self._patterns)

    def so_far(self) -> Chosen:
        return Chosen(frozenset(self._places), dict(self._patterns))

    def follow(self, earlier: Chosen | None) -> None:
        """The part of a call that has already run must be captured as it was then."""
        self._earlier = earlier

    def keeps_changing(self, place: Place, value: Any, is_argument: bool) -> bool:
        if self._earlier is not None:
            verdict = place in self._earlier.places
        else:
            history = self._history
            verdict = history is not None and history.keeps_changing(place, value, is_argument)
        if verdict:
            self._places.add(place)
        return verdict

    def pattern(self, source: Proxy, tensor: torch.Tensor) -> Pattern | None:
        """None if all its sizes and strides are constants."""
        pattern = None
        if self._earlier is not None:
            pattern = self._earlier.patterns.get(source.name)
        elif self._history is not None and tensor.ndim:
            is_argument = self._prologue.is_argument(source)
            pattern = self._history.pattern(
                source.name, tensor, is_argument, self._is_state(source)
            )
        if pattern is None or pattern.is_constant:
            return None
        self._patterns[source.name] = pattern
        return pattern

    def _is_state(self, source: Proxy) -> bool:
        """Whether it is a module's buffer, a gradient, or kept by an optimizer for a parameter."""
        for step in self._prologue.steps_to(source, 3):
            if any(x is internals.TensorBase.grad for x in step.args):
                return True
            key = step.args[1] if ".get(" in (step.sym.template or "") else None
            if isinstance(key, Proxy) or (type(key) is str and key == internals.MODULE_BUFFERS):
                return True
        return False
