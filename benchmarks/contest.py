"""Runs each contender in a process of its own, with empty caches."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import queue
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from typing import Any

CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "THUNDERLITE_CACHE_DIR")


def tune_in_turn(turn: Any) -> Callable[[], None]:
    """Inductor would tune poorly if other processes used the GPU while it measures.

    Returns what undoes this.
    """
    from torch._inductor.runtime.benchmarking import benchmarker

    measure = benchmarker.benchmark_gpu

    def alone(fn: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        # A first call may compile, for which the others need not wait.
        fn()
        with turn:
            return measure(fn, *args, **kwargs)

    benchmarker.benchmark_gpu = alone
    return lambda: setattr(benchmarker, "benchmark_gpu", measure)


def _contend(measure: Callable[..., Any], entry: Any, caches: str, *shared: Any) -> None:
    ready, turn, results = shared
    folder = os.path.join(caches, re.sub(r"\W+", "_", str(entry)))
    os.environ.update({key: os.path.join(folder, key) for key in CACHE_VARIABLES})
    try:
        results.put((entry, measure(entry, ready, turn)))
    except Exception:
        print(f"{entry} failed.\n{traceback.format_exc()}", file=sys.stderr, flush=True)
        results.put((entry, None))
        # The others still count on it at each barrier.
        while True:
            ready.wait()


def contest(
    measure: Callable[..., Any], entries: Sequence[Any], caches: str | None = None
) -> dict[Any, Any]:
    """The result of `measure(entry, barrier, lock)` for each entry that does not raise.

    They make their first calls at the same time, and take the lock to be timed one after another.
    An entry finds in the folder `caches` what it has left there in an earlier contest.
    """
    if caches is None:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
            return contest(measure, entries, caches)
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(len(entries)), context.RLock(), context.Queue()
    processes = [
        context.Process(target=_contend, args=(measure, e, caches, *shared)) for e in entries
    ]
    for process in processes:
        process.start()
    results: dict[Any, Any] = {}
    try:
        while len(results) < len(entries):
            if any(process.exitcode for process in processes):
                raise SystemExit("A contender died.")
            with contextlib.suppress(queue.Empty):
                results.update([shared[2].get(timeout=1)])
    finally:
        for entry, process in zip(entries, processes):
            if results.get(entry) is None:
                process.terminate()
            process.join()
    return {entry: result for entry, result in results.items() if result is not None}
