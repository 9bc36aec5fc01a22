"""Statements that tell the autograd transform what operators can't. They compute nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from thunderlite.ir.symbols import Tag, function_symbol


def checkpoint(region: int | None) -> None:
    """What follows is recomputed in the backward, up to the next such mark. None ends a region."""


def reserve_hook(tensor: torch.Tensor) -> Any:
    """Register a hook that does nothing so far, and return its handle."""
    return tensor.register_hook(lambda grad: None)  # type: ignore[no-untyped-call]


class FunctionCall(NamedTuple):
    """The arguments of `custom_function`. None stands for what is not a tensor."""

    cls: type
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    differentiable: Sequence[bool]
    saved: Sequence[Any]
    materialize_grads: bool


def custom_function(*call: Any) -> Any:
    """From here on, the outputs' gradients go to the class's `backward`. Stands for its `ctx`."""


CHECKPOINT = function_symbol(checkpoint, Tag.DONT_DCE)
RESERVE_HOOK = function_symbol(reserve_hook, Tag.EFFECT)
CUSTOM_FUNCTION = function_symbol(custom_function, Tag.EFFECT)
ALL = frozenset({CHECKPOINT, RESERVE_HOOK, CUSTOM_FUNCTION})
