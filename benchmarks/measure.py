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


def gpu_time(fn: Callable[[], Any], calls: int = 9) -> float:
    """Seconds a call in GPU kernels and copies: the median, after two calls to warm up."""
    for _ in range(2):
        timed(fn)
    for _ in range(5):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            timed(lambda: [fn() is None for _ in range(calls)])
        events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
        times = [e.device_time / 1e6 for e in sorted(events, key=lambda e: e.time_range.start)]
        each, rest = divmod(len(times), calls)
        if each and not rest:
            return statistics.median(sum(times[i : i + each]) for i in range(0, len(times), each))
    raise RuntimeError("The profiler keeps losing events.")


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got.float() - want.float()).norm() / want.float().norm())
