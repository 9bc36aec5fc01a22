"""`jit`, and the functions that show what it did."""

from __future__ import annotations

import functools
import types
from collections.abc import Sequence
from typing import Any

import torch

from thunderlite import progress
from thunderlite.autograd import Backward
from thunderlite.counting import ByteCount, count_call
from thunderlite.extend import Executor, Kernel
from thunderlite.extend.registry import resolve_executors
from thunderlite.ir import Trace
from thunderlite.pipeline import Options, Stages
from thunderlite.reports import Report, report_on
from thunderlite.runtime.jitted_function import JittedFunction, jit_function
from thunderlite.runtime.jitted_module import JittedModule, transform_and_jit, without_wrapper
from thunderlite.runtime.parts import DispatcherWithParts
from thunderlite.transforms import Transform
from thunderlite.transforms.base import MODULE_HOOK, TRACE_HOOKS, overrides

_NOT_GIVEN: Any = object()


def jit(
    fn_or_module: Any = _NOT_GIVEN,
    executors: Sequence[str | Executor] | None = None,
    transforms: Sequence[Transform] = (),
    fullgraph: bool = False,
    dynamic: bool | None = None,
    cudagraphs: bool | None = None,
    disable_inplace_copy_check: bool = False,
) -> Any:
    """Compile a function or a module, on each call that no earlier one has compiled code for.

    Args:
        fn_or_module: Left out, `jit(...)` is a decorator.
        executors: Names or executors, in order of priority. "torch" always comes last.
        transforms: `Transform` instances, applied in order. One that changes the module gets a
            copy of it, with the same tensors.
        fullgraph: Raise `CaptureError` where the function would otherwise run eagerly.
        dynamic: By default a size turns symbolic once it has changed, and a Python number that
            keeps changing becomes a run-time value. True starts so. False keeps them constant.
        cudagraphs: By default, CUDA graphs replay launches wherever that is safe and pays. True
            uses them wherever it is safe, and False nowhere.
        disable_inplace_copy_check: Skip `transforms.check_inplace_copies`.
    """
    for name, value in (("dynamic", dynamic), ("cudagraphs", cudagraphs)):
        if value is not None and not isinstance(value, bool):
            raise TypeError(f"{name} must be None, True or False, not {value!r}")
    if not isinstance(transforms, Sequence) or not all(
        isinstance(t, Transform) for t in transforms
    ):
        raise TypeError(f"transforms must be a list of Transform instances, not {transforms!r}")
    options = Options(
        None if executors is None else resolve_executors(executors),
        tuple(transforms),
        fullgraph,
        disable_inplace_copy_check,
        dynamic,
        cudagraphs,
    )
    if fn_or_module is _NOT_GIVEN:
        return functools.partial(_wrap, options=options)
    return _wrap(fn_or_module, options)


def _wrap(fn_or_module: Any, options: Options) -> Any:
    if isinstance(fn_or_module, torch.nn.Module):
        return transform_and_jit(fn_or_module, options)
    if not callable(fn_or_module):
        raise TypeError(f"jit takes a function or a module, not {type(fn_or_module).__name__}")
    for transform in options.transforms:
        if overrides(transform, MODULE_HOOK) and not overrides(transform, *TRACE_HOOKS):
            raise TypeError(
                f"{type(transform).__name__} changes modules, and would do nothing to a function. "
                "Jit the module with it, and call the result from the function."
            )
    return jit_function(fn_or_module, options)


def dispatcher_of(jitted: Any) -> DispatcherWithParts:
    if isinstance(jitted, types.MethodType):
        jitted = jitted.__func__
    if isinstance(jitted, JittedModule):
        return jitted._thunderlite_dispatcher
    if isinstance(jitted, JittedFunction):
        return jitted._dispatcher
    raise TypeError(f"Expected what thunderlite.jit returned, not {type(jitted).__name__}")


def _last_stages(jitted: Any) -> list[Stages]:
    return [entry.stages for entry in dispatcher_of(jitted).last]


def _last_backwards(jitted: Any) -> list[Backward]:
    return [backward for stages in _last_stages(jitted) for backward in stages.backwards][::-1]


def last_traces(jitted: Any) -> list[Trace]:
    """The computation of the last call at each stage: `[0]` as captured, `[-1]` as executed.

    A call that branched on a tensor's values has several computations, which follow one another.
    """
    return [trace for stages in _last_stages(jitted) for trace in stages.computations]


def last_backward_traces(jitted: Any) -> list[Trace]:
    """The backward of the last call at each stage: `[0]` as derived, `[-1]` as executed.

    A backward that is cut into several autograd nodes has several traces, which follow one another
    as they run. Before a node has run, its trace is the one for the gradients of all its outputs.
    """
    return [trace for backward in _last_backwards(jitted) for trace in backward.stages()]


def last_prologue_traces(jitted: Any) -> list[Trace]:
    """The guards of the last call, and the unpacking of its inputs."""
    return [trace for stages in _last_stages(jitted) for trace in stages.prologues]


def last_epilogue_traces(jitted: Any) -> list[Trace]:
    """The side effects of the last call, and the building of its result."""
    return [trace for stages in _last_stages(jitted) for trace in stages.epilogues]


def last_kernels(jitted: Any) -> list[Kernel]:
    """The distinct generated kernels of the last call, then those of its backward once it ran."""
    executed = [stages.computations[-1] for stages in _last_stages(jitted)]
    executed += (b.last.stages[-1] for b in _last_backwards(jitted) if b.last is not None)
    kernels = (k for trace in executed for bsym in trace.bound_symbols for k in bsym.sym.kernels)
    return list({id(kernel): kernel for kernel in kernels}.values())


def cache_hits(jitted: Any) -> int:
    """How many calls found what they needed in the cache."""
    return dispatcher_of(jitted).hits


def cache_misses(jitted: Any) -> int:
    """How many calls did not."""
    return dispatcher_of(jitted).misses


def cache_miss_reasons(jitted: Any) -> list[str]:
    """For each compile, the guard that had failed, as its prologue spells it."""
    dispatcher = dispatcher_of(jitted)
    return [*dispatcher.miss_reasons, *dispatcher.part_reasons]


def graph_replays(jitted: Any) -> int:
    """How many times a CUDA graph has run for it, forward or backward."""
    return dispatcher_of(jitted).graphs.pools.replays


def explain(jitted: Any, *, profile: bool = False) -> Report:
    """A report on what was compiled and what fell back, to print or to `save` as an HTML page.

    Compiles and fallbacks are those of all calls so far, and traces and kernels those of the last.
    With `profile`, each kernel is timed on a GPU. That takes none of the program's tensors.
    """
    return report_on(progress.name_of(without_wrapper(jitted)), dispatcher_of(jitted), profile)


def count_bytes(fn: Any, /, *args: Any, **kwargs: Any) -> ByteCount:
    """The memory traffic of `fn(*args, **kwargs)` on a GPU. This needs no GPU, and changes nothing.

    Each generated kernel and each library call counts the distinct buffers that it reads or writes,
    whole. If `fn` is jitted, its executors and transforms apply.
    """
    if not callable(fn):
        raise TypeError(f"count_bytes takes a function or a module, not {type(fn).__name__}")
    original = without_wrapper(fn)
    options = Options() if original is fn else dispatcher_of(fn).options
    # Counting leaves results uninitialized, and the finder would find NaNs in them.
    return count_call(original, args, kwargs, options.without_nan_finders())
