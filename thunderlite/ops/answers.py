"""Remembers whether a fuser takes an operator, since finding out means lowering it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from thunderlite.ir import BoundSymbol, NumberProxy, TensorProxy

_MAX_REMEMBERED = 1 << 14


def _key(x: Any) -> Any:
    """All that a lowering may look at in an argument."""
    if isinstance(x, TensorProxy):
        return x.meta
    if isinstance(x, list | tuple):
        return tuple(map(_key, x))
    if isinstance(x, NumberProxy):
        return x.python_type, x.symbol
    return torch.Tensor if isinstance(x, torch.Tensor) else (type(x), x)


class Answers:
    """Calls `decide` once for all the statements that lower alike."""

    def __init__(self, decide: Callable[[BoundSymbol], bool]) -> None:
        self._decide = decide
        self._known: dict[Any, bool] = {}

    def __call__(self, bsym: BoundSymbol) -> bool:
        arguments = _key((bsym.args, tuple(bsym.kwargs.items()), bsym.output))
        key = bsym.sym, arguments, torch.are_deterministic_algorithms_enabled()
        if (answer := self._known.get(key)) is None:
            if len(self._known) >= _MAX_REMEMBERED:
                self._known.clear()
            answer = self._known[key] = self._decide(bsym)
        return answer
