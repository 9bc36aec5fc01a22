"""Finds executors by name: those registered by a call, and plug-ins."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from importlib import metadata

from thunderlite.extend.executors import Executor

ENTRY_POINT_GROUP = "thunderlite.executors"

# Runs whatever no other executor claims, by calling it as it stands in the trace.
TORCH = Executor("torch")

_registered: dict[str, Executor] = {TORCH.name: TORCH}


@functools.cache
def _plugins() -> dict[str, metadata.EntryPoint]:
    return {point.name: point for point in metadata.entry_points(group=ENTRY_POINT_GROUP)}


def register_executor(executor: Executor) -> Executor:
    """Make `executor` known by its name. It replaces an earlier one of that name."""
    if not isinstance(executor, Executor):
        raise TypeError(f"register_executor takes an executor, not {executor!r}")
    if executor.name == TORCH.name and executor is not TORCH:
        raise ValueError('The name "torch" belongs to the executor of last resort')
    _registered[executor.name] = executor
    return executor


def get_executor(name: str) -> Executor:
    if name in _registered:
        return _registered[name]
    if name not in _plugins():
        known = ", ".join(map(repr, sorted({*_registered, *_plugins()})))
        raise ValueError(f"There is no executor named {name!r}. The known ones are {known}.")
    return _plugins()[name].load()


def name_if_known(executor: Executor) -> str | Executor:
    """What to store for an executor, so that another process finds its own instance."""
    is_known = executor.name in _registered or executor.name in _plugins()
    return executor.name if is_known and get_executor(executor.name) is executor else executor


def default_executors() -> tuple[Executor, ...]:
    """The plug-ins that are ready. Each says for which devices it is a default."""
    plugins = map(get_executor, sorted(_plugins()))
    return tuple(executor for executor in plugins if executor.why_unavailable() is None)


def resolve_executors(wanted: Sequence[str | Executor]) -> tuple[Executor, ...]:
    """The executors that `jit` was given, without "torch", which always comes last."""
    if isinstance(wanted, str | Executor):
        raise TypeError(f"executors must be a list, such as [{wanted!r}]")
    executors: dict[str, Executor] = {}
    for item in wanted:
        executor = get_executor(item) if isinstance(item, str) else item
        if not isinstance(executor, Executor):
            raise TypeError(f"executors must hold names or executors, not {item!r}")
        if (reason := executor.why_unavailable()) is not None:
            raise RuntimeError(f"The executor {executor.name!r} is not available. {reason}")
        if executors.setdefault(executor.name, executor) is not executor:
            raise ValueError(f"Two different executors are named {executor.name!r}")
    return tuple(executor for executor in executors.values() if executor is not TORCH)
