"""The base class of users' transforms."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from thunderlite.ir import Trace

MODULE_HOOK = "transform_module"
PRE_PROLOGUE = "transform_traces_pre_prologue"
POST_OPTIMIZATION = "transform_trace_post_optimization"
TO_TRANSFORMED = "transform_state_dict_for_submodule"
TO_ORIGINAL = "reverse_transform_state_dict_for_submodule"
TRACE_HOOKS = (PRE_PROLOGUE, POST_OPTIMIZATION)
MODULE_HOOKS = (MODULE_HOOK, TO_TRANSFORMED, TO_ORIGINAL)

_MARK = "_thunderlite_is_from_transform"


class Transform:
    """Changes a jitted module, or the traces of anything jitted. Override the hooks you need."""

    def transform_module(self, model: torch.nn.Module) -> None:
        """Changes `model` in place, once, in `jit`. It is a copy, which the jitted module runs."""

    def transform_traces_pre_prologue(
        self, prologue_trace: Trace, computation_trace: Trace, epilogue_trace: Any, **kwargs: Any
    ) -> tuple[Trace, Trace, Any]:
        """Sees the traces as captured, so the backward follows its changes.

        A computation that ends at a branch on a tensor has None for an epilogue.
        """
        return prologue_trace, computation_trace, epilogue_trace

    def transform_trace_post_optimization(self, computation_trace: Trace, **kwargs: Any) -> Trace:
        """Sees a forward or a backward once executors have claimed and fused it."""
        return computation_trace

    def transform_state_dict_for_submodule(
        self, model: torch.nn.Module, submodule_name: str, state_dict: dict[str, Any]
    ) -> dict[str, Any]:
        """From a submodule's original entries to its transformed ones. Keys lack its prefix."""
        return state_dict

    def reverse_transform_state_dict_for_submodule(
        self, model: torch.nn.Module, submodule_name: str, state_dict: dict[str, Any]
    ) -> dict[str, Any]:
        """From a submodule's transformed entries to its original ones. Keys lack its prefix."""
        return state_dict


def overrides(transform: Transform, *hooks: str) -> bool:
    """Whether it has its own version of any of these hooks."""
    return any(
        getattr(getattr(transform, hook), "__func__", None) is not getattr(Transform, hook)
        for hook in hooks
    )


def names_of(transforms: Iterable[Transform], *hooks: str) -> str:
    """The names of those that override any of the hooks, for a message. Empty if none does."""
    return ", ".join(dict.fromkeys(type(t).__name__ for t in transforms if overrides(t, *hooks)))


def call_hook(transform: Transform, hook: str, *args: Any, about: str = "") -> Any:
    """What it raises keeps its type, and says where it comes from."""
    try:
        return getattr(transform, hook)(*args)
    except Exception as error:
        error.add_note(f"Raised by {type(transform).__name__}.{hook}{about}.")
        from_transform(error)
        raise


def from_transform(error: Exception) -> Exception:
    """Mark an error that is not the program's, so that running eagerly would only hide it."""
    vars(error)[_MARK] = True
    return error


def is_from_transform(error: BaseException) -> bool:
    return _MARK in vars(error)
