"""How the benchmarks time a call."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch


def wait() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def timed(fn: Callable[[], Any]) -> tuple[Any, float]:
    """The result of one call, and its wall time in seconds."""
    wait()
    start = time.perf_counter()
    result = fn()
    wait()
    return result, time.perf_counter() - start


def step_time(fn: Callable[[], Any], calls: int = 10, batches: int = 5) -> float:
    """Seconds a call: the median over batches of calls, after one batch to warm up."""

    def batch() -> None:
        for _ in range(calls):
            fn()

    return statistics.median([timed(batch)[1] for _ in range(batches + 1)][1:]) / calls


def kernel_times(fn: Callable[[], Any]) -> list[tuple[str, int, float]]:
    """The name, launches and total seconds of each GPU kernel of one call, slowest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        timed(fn)
    rows = [(e.key, e.count, e.self_device_time_total / 1e6) for e in profile.key_averages()]
    return sorted((row for row in rows if row[2]), key=lambda row: -row[2])


def launch_times(fn: Callable[[], Any], calls: int = 9) -> list[tuple[str, float]]:
    """The name and median seconds of each kernel or copy of a call, after two calls to warm up."""
    for _ in range(2):
        timed(fn)
    for _ in range(5):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            timed(lambda: [fn() is None for _ in range(calls)])
        events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
        events.sort(key=lambda e: e.time_range.start)
        each, rest = divmod(len(events), calls)
        if each and not rest:
            runs = (events[i::each] for i in range(each))
            return [(r[0].name, statistics.median(e.device_time for e in r) / 1e6) for r in runs]
    raise RuntimeError("The profiler keeps losing events.")


def gpu_time(fn: Callable[[], Any]) -> float:
    return sum(seconds for _, seconds in launch_times(fn))


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got.float() - want.float()).norm() / want.float().norm())
