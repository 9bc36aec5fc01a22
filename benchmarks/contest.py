"""Runs each contender in a process of its own, with empty caches."""

from __future__ import annotations

import multiprocessing.connection
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch

CONTENDERS = ("eager", "torch.compile", "thunderlite")
CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "THUNDERLITE_CACHE_DIR")


def wrap(name: str, model: Any) -> Any:
    if name == "thunderlite":
        import thunderlite

        return thunderlite.jit(model, fullgraph=True)
    return torch.compile(model, fullgraph=True) if name == "torch.compile" else model


def _contend(measure: Callable[..., Any], entry: Any, caches: str, *shared: Any) -> None:
    ready, turn, results = shared
    folder = os.path.join(caches, re.sub(r"\W+", "_", str(entry)))
    os.environ.update({key: os.path.join(folder, key) for key in CACHE_VARIABLES})
    results.put((entry, measure(entry, ready, turn)))


def contest(
    measure: Callable[..., Any], entries: Sequence[Any], caches: str | None = None
) -> dict[Any, Any]:
    """The result of `measure(entry, barrier, lock)` for each entry.

    They make their first calls at the same time, and take the lock to be timed one after another.
    An entry finds in the folder `caches` what it has left there in an earlier contest.
    """
    if caches is None:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
            return contest(measure, entries, caches)
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(len(entries)), context.Lock(), context.Queue()
    processes = [
        context.Process(target=_contend, args=(measure, e, caches, *shared)) for e in entries
    ]
    for process in processes:
        process.start()
    results: dict[Any, Any] = {}
    while len(results) < len(entries):
        if any(process.exitcode for process in processes):
            for process in processes:
                process.terminate()
            raise SystemExit("A contender failed.")
        multiprocessing.connection.wait([p.sentinel for p in processes if p.is_alive()], 1)
        while not shared[2].empty():
            results.update([shared[2].get()])
    return results


def print_kernels(title: str, kernels: Sequence[tuple[str, int, float]], count: int) -> None:
    print(f"\n{title}: {sum(row[2] for row in kernels) * 1e3:.2f} ms on the GPU")
    for kernel, launches, seconds in kernels[:count]:
        print(f"  {seconds * 1e3:7.3f} ms {launches:4} x {kernel[:90]}")
