"""Compiles the memory-bound functions in many processes, which take turns on the GPU."""

from __future__ import annotations

import functools
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import torch
from contest import CACHE_VARIABLES, tune_in_turn
from measure import gpu_time, launch_times, relative_error
from memory_functions import Case

import thunderlite
from thunderlite.ir import trees

# Kernels are compared, so no compiler gets CUDA graphs.
_jit = functools.partial(thunderlite.jit, fullgraph=True, cudagraphs=False)
# The slowest to compile comes first.
COMPILERS: dict[str, Callable[[Any], Any]] = {
    "tuned": lambda fn: torch.compile(
        fn, fullgraph=True, dynamic=False, mode="max-autotune-no-cudagraphs"
    ),
    "inductor": lambda fn: torch.compile(fn, fullgraph=True, dynamic=False),
    "nvfuser": lambda fn: _jit(fn, executors=["nvfuser"]),
    "symbolic": lambda fn: _jit(fn, dynamic=True),
    "thunderlite": _jit,
    "eager": lambda fn: fn,
}
_BYTES_PER_WORKER = 4 << 30
# In a worker, the lock of the GPU.
_turn: Any = None


class Result(NamedTuple):
    case: Case
    compiler: str
    floor_bytes: int
    # The largest of its outputs' errors against eager.
    error: float
    launches: list[tuple[str, float]]


def _start(turn: Any) -> None:
    global _turn
    tune_in_turn(_turn := turn)
    torch._inductor.config.compile_threads = 1
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
    warnings.filterwarnings("ignore", ".*Profiler clears events")
    # The profiler's first use is slow.
    gpu_time(lambda: torch.ones(1, device="cuda"))


def _measure(case: Case, compiler: str) -> Result:
    problem = case.problem()
    fn = COMPILERS[compiler](problem.fn)
    if compiler == "symbolic":
        case.smaller().problem().call(fn)
    got = trees.leaves(problem.call(fn))
    if compiler == "symbolic" and thunderlite.cache_misses(fn) != 1:
        raise RuntimeError(f"{case.name} compiled again: {thunderlite.cache_miss_reasons(fn)}")
    with _turn:
        want = trees.leaves(case.problem().call(problem.fn))
        error = max(relative_error(a, b) for a, b in zip(got, want, strict=True))
        del got, want
        launches = launch_times(lambda: problem.call(fn))
    result = Result(case, compiler, problem.floor_bytes, error, launches)
    problem = None
    torch.cuda.empty_cache()
    return result


def results(jobs: Sequence[tuple[Case, str]], cache: Path) -> Iterator[Result]:
    """One for each case and compiler, as they finish."""
    os.environ.update({key: str(cache / key) for key in CACHE_VARIABLES})
    context = multiprocessing.get_context("spawn")
    count = min(len(os.sched_getaffinity(0)), torch.cuda.mem_get_info()[0] // _BYTES_PER_WORKER)
    pool = ProcessPoolExecutor(max(count, 1), context, _start, (context.RLock(),))
    try:
        for done in as_completed([pool.submit(_measure, *job) for job in jobs]):
            yield done.result()
    finally:
        pool.shutdown(cancel_futures=True)
