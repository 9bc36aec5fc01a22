"""Statements that tell the autograd transform what operators can't. They compute nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunderlite.ir.symbols import Level, Symbol, Tag


def checkpoint(region: int | None) -> None:
    """What follows is recomputed in the backward, up to the next such mark. None ends a region."""


def reserve_hook(tensor: torch.Tensor) -> Any:
    """Register a hook that does nothing so far, and return its handle."""
    return tensor.register_hook(lambda grad: None)  # type: ignore[no-untyped-call]


def custom_function(
    cls: type,
    inputs: Sequence[torch.Tensor | None],
    outputs: Sequence[torch.Tensor | None],
    differentiable: Sequence[bool],
    saved: Sequence[torch.Tensor | None],
    materialize_grads: bool,
) -> Any:
    """From here on, the gradients of `outputs` go to `cls.backward`. Stands for its `ctx`."""


def _mark(fn: Callable[..., Any], tag: Tag) -> Symbol:
    return Symbol(fn.__name__, fn, Level.PYTHON, frozenset({tag}), path=f"{__name__}.{fn.__name__}")


CHECKPOINT = _mark(checkpoint, Tag.DONT_DCE)
RESERVE_HOOK = _mark(reserve_hook, Tag.EFFECT)
CUSTOM_FUNCTION = _mark(custom_function, Tag.EFFECT)
