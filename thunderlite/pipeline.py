"""The stages that take a captured computation to one that runs, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from thunderlite.extend import Executor
from thunderlite.extend.claiming import Claimer, claim, replace_calls
from thunderlite.extend.fusing import fuse
from thunderlite.extend.registry import default_executors, name_if_known, resolve_executors
from thunderlite.ir import Trace
from thunderlite.transforms import (
    Transform,
    check_inplace_copies,
    cse,
    dce,
    remove_context_manager_prims,
)
from thunderlite.transforms.base import apply_post_optimization, apply_pre_prologue
from thunderlite.transforms.free_early import free_early
from thunderlite.transforms.functionalize import functionalize
from thunderlite.transforms.seeded_random import seed_random_operators


@dataclass(frozen=True)
class Options:
    # None stands for the defaults.
    executors: Sequence[Executor] | None = None
    transforms: Sequence[Transform] = ()
    fullgraph: bool = False
    disable_inplace_copy_check: bool = False
    dynamic: bool | None = None

    def __getstate__(self) -> dict[str, Any]:
        names = None if self.executors is None else list(map(name_if_known, self.executors))
        return {**vars(self), "executors": names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        executors = state["executors"] and resolve_executors(state["executors"])
        vars(self).update(state, executors=executors)


class Stages(NamedTuple):
    """Every version of the three traces, from the one captured to the one that runs."""

    prologues: list[Trace]
    computations: list[Trace]
    epilogues: list[Trace]


def compile_traces(
    prologue: Trace, computation: Trace, epilogue: Trace | None, options: Options
) -> Stages:
    stages = Stages([prologue], [computation], [epilogue] if epilogue else [])
    are_defaults = options.executors is None
    claimer = Claimer(options.executors or default_executors() * are_defaults, are_defaults)

    def run(stage: Callable[..., Trace], *args: Any) -> None:
        stages.computations.append(stage(stages.computations[-1], *args))

    for transform in options.transforms:
        apply_pre_prologue(transform, *stages)
    if claimer.has_replacements:
        run(replace_calls, claimer)
    run(remove_context_manager_prims)
    run(functionalize, claimer.is_fused, claimer.is_replaced)
    run(cse)
    run(seed_random_operators, claimer.is_fused, claimer.is_replaced)
    run(dce)
    run(claim, claimer)
    run(dce)
    run(fuse, claimer)
    run(free_early)
    for transform in options.transforms:
        run(apply_post_optimization, transform)
    if not options.disable_inplace_copy_check:
        check_inplace_copies(stages.computations[-1])
    return stages
