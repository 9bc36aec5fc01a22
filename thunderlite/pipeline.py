"""The stages that take a captured computation to one that runs, in order."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from thunderlite import autograd, records
from thunderlite.extend import Executor, FusionExecutor
from thunderlite.extend.claiming import Claimer, claim, replace_calls
from thunderlite.extend.fusing import fuse
from thunderlite.extend.registry import name_if_known, resolve_executors
from thunderlite.ir import Trace
from thunderlite.ir.guards import with_size_guards
from thunderlite.records import Stage
from thunderlite.recovery import recovering
from thunderlite.transforms import (
    NaNFinder,
    Transform,
    check_inplace_copies,
    cse,
    dce,
    remove_context_manager_prims,
)
from thunderlite.transforms.aligned_matmuls import align_matmuls, has_unaligned_matmuls
from thunderlite.transforms.applying import apply_post_optimization, apply_pre_prologue
from thunderlite.transforms.assumptions import without_size_conditions
from thunderlite.transforms.attention.calls import attention_calls, simplify_attention
from thunderlite.transforms.attention.math_kernel import has_math_attention, narrow_math_attention
from thunderlite.transforms.attention.written_out import fuse_attention, may_have_written_attention
from thunderlite.transforms.call_sites import with_backward_sites, with_call_sites
from thunderlite.transforms.channels_last import has_convolutions_to_turn, turn_convolutions
from thunderlite.transforms.convolution_biases import has_convolution_biases, separate_biases
from thunderlite.transforms.folded_sums import fold_sums, has_large_products
from thunderlite.transforms.free_early import free_early
from thunderlite.transforms.functionalize import functionalize
from thunderlite.transforms.late_waits import has_collectives, wait_late
from thunderlite.transforms.own_derivatives import with_plain_operators
from thunderlite.transforms.patch_convolutions import convolve_patches, has_patch_convolutions
from thunderlite.transforms.seeded_random import seed_random_operators
from thunderlite.transforms.stem_convolutions import deepen_stems, has_stem_convolutions
from thunderlite.transforms.tied_embeddings import give_rows

_log = logging.getLogger("thunderlite.passes")


@dataclass(frozen=True)
class Options:
    # None stands for the defaults.
    executors: Sequence[Executor] | None = None
    transforms: Sequence[Transform] = ()
    fullgraph: bool = False
    disable_inplace_copy_check: bool = False
    dynamic: bool | None = None
    cudagraphs: bool | None = None
    # The names of the transforms whose module may make sense only together with their traces.
    indispensable: str = ""

    @property
    def takes_symbolic_sizes(self) -> bool:
        fusers = (e for e in self.executors or () if isinstance(e, FusionExecutor))
        return all(fuser.takes_symbolic_sizes for fuser in fusers)

    def without_nan_finders(self) -> Options:
        others = [t for t in self.transforms if not isinstance(t, NaNFinder)]
        return replace(self, transforms=others)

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
    # If it needs gradients, the last computations are forwards, and this gives their results.
    join: Trace | None = None
    backwards: Sequence[autograd.Backward] = ()


def _run(traces: list[Trace], stage: Callable[..., Trace], *args: Any) -> None:
    traces.append(made := stage(traces[-1], *args))
    _log.debug("%s: %s leaves %d statements", made.name, made.provenance, len(made.bound_symbols))


def _rewrite(traces: list[Trace], claimer: Claimer) -> None:
    """These come before autograd, which then gives the backward of the new code."""
    if calls := attention_calls(traces[-1], claimer.is_fused):
        _run(traces, simplify_attention, calls, claimer.is_replaced)
    if may_have_written_attention(traces[-1], claimer.is_fused):
        _run(traces, fuse_attention, claimer.is_fused, claimer.is_replaced)
    if has_math_attention(traces[-1], claimer.is_fused):
        _run(traces, narrow_math_attention, claimer.is_fused, claimer.is_replaced)
    if has_patch_convolutions(traces[-1], claimer.is_fused):
        _run(traces, convolve_patches, claimer.is_fused, claimer.is_replaced)
    if has_stem_convolutions(traces[-1], claimer.is_fused):
        _run(traces, deepen_stems, claimer.is_fused, claimer.is_replaced)
    if has_convolution_biases(traces[-1], claimer.is_fused):
        _run(traces, separate_biases, claimer.is_fused, claimer.is_replaced)


def _simplify(
    traces: list[Trace], claimer: Claimer, is_forward: bool = False, all_pure: bool = False
) -> None:
    _run(
        traces,
        functionalize,
        (lambda op: True) if all_pure else claimer.is_fused,
        claimer.is_replaced,
    )
    _run(traces, cse)
    _run(traces, seed_random_operators, claimer.is_fused, claimer.is_replaced)
    _run(traces, dce)
    if has_convolutions_to_turn(traces[-1], claimer.is_fused):
        _run(traces, turn_convolutions, claimer.is_fused, claimer.is_replaced, is_forward)


def _execute(traces: list[Trace], claimer: Claimer, options: Options) -> list[Any]:
    """Returns the conditions on sizes under which the last trace is the one to run."""
    if has_unaligned_matmuls(traces[-1]):
        _run(traces, align_matmuls, claimer.is_fused, claimer.is_replaced)
        _run(traces, cse)
    if has_large_products(traces[-1]):
        _run(traces, fold_sums, claimer.is_fused, claimer.is_replaced)
    _run(traces, claim, claimer)
    _run(traces, dce)
    _run(traces, fuse, claimer)
    if has_collectives(traces[-1]):
        _run(traces, wait_late)
    _run(traces, free_early)
    for transform in options.transforms:
        _run(traces, apply_post_optimization, transform)
    if not options.disable_inplace_copy_check:
        check_inplace_copies(traces[-1])
    traces[-1], assumed = without_size_conditions(traces[-1])
    return [*assumed, *claimer.take_size_conditions()]


def _compile_backward(
    traces: list[Trace], sparse: Sequence[int], claimer: Claimer, options: Options
) -> list[Any]:
    traces[-1] = with_backward_sites(traces[-1])
    if sparse:
        _run(traces, give_rows, sparse, claimer.is_fused)
    _simplify(traces, claimer)
    return _execute(traces, claimer, options)


def compile_traces(
    prologue: Trace, computation: Trace, epilogue: Trace | None, options: Options
) -> Stages:
    stages = Stages([prologue], [computation], [epilogue] if epilogue else [])
    traces = stages.computations
    claimer = Claimer(options.executors, options.fullgraph)
    forward_compile = records.running()

    def compile_backward(backward: list[Trace], sparse: Sequence[int]) -> list[Any]:
        with records.compiling_backward(forward_compile, backward[-1].provenance.seconds):
            return recovering(lambda: _compile_backward(backward, sparse, claimer, options))

    for transform in options.transforms:
        apply_pre_prologue(transform, stages.prologues, traces, stages.epilogues)
    traces[-1] = with_call_sites(traces[-1])
    if claimer.has_replacements:
        _run(traces, replace_calls, claimer)
    _rewrite(traces, claimer)
    _run(traces, remove_context_manager_prims)
    if autograd.needs_autograd(traces[-1]):
        with records.stage(Stage.BACKWARD):
            forward, join, backwards = autograd.differentiate(traces[-1])
        stages = stages._replace(join=join, backwards=backwards)
        traces.append(with_plain_operators(forward))
        # A checkpoint can recompute only what is pure.
        _simplify(
            traces, claimer, is_forward=True, all_pure=any(b.region is not None for b in backwards)
        )
        _run(traces, autograd.save_or_recompute, backwards, claimer.is_fused, compile_backward)
        # Values that are no longer saved may now be merged.
        _run(traces, cse)
    else:
        _simplify(traces, claimer)
    conditions = _execute(traces, claimer, options)
    if conditions := [*conditions, *(c for b in stages.backwards for c in b.size_conditions)]:
        _run(stages.prologues, with_size_guards, conditions)
    return stages
