"""All that graphs ask of the card and of PyTorch's allocator."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from thunderlite.collector import collector_paused
from thunderlite.distributed_internals import has_ranks
from thunderlite.runtime.graphs import threads
from thunderlite.runtime.graphs import torch_internals as internals

# Each has workspaces of cuBLAS for as long as the process lives.
_MOST_STREAMS = 8
_NON_BLOCKING = 1

_lock = threading.RLock()
_twins: dict[tuple[int, int], _Twin] = {}
# Graphs that died during a capture, which destroying them would have broken.
_dead: list[torch.cuda.CUDAGraph] = []
# Those whose capture CUDA has called off. PyTorch's allocators may still point to them.
_broken: list[torch.cuda.CUDAGraph] = []


def supports(device: torch.device) -> bool:
    """Graphs rely on the pools of PyTorch's own allocator."""
    return (
        device.type == "cuda"
        and torch.version.hip is None
        and torch.cuda.get_allocator_backend() == "native"
        and "PYTORCH_NO_CUDA_MEMORY_CACHING" not in os.environ
    )


def stream_for(device: torch.device) -> int | None:
    """The handle of the current stream, or None if no graph can be launched into it."""
    if internals.current_device() != device.index or internals.is_capturing():
        return None
    return int(internals.current_stream(device.index))


def can_capture_for(device: torch.device, stream: int) -> bool:
    return (device.index, stream) in _twins or len(_twins) < _MOST_STREAMS


def memory(device: torch.device) -> tuple[int, int]:
    """The bytes that no one uses, and those of the whole card."""
    free, total = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device), total


class _Twin:
    """The stream that captures for one of the program's. No other work ever runs on it."""

    def __init__(self, device: torch.device) -> None:
        # PyTorch hands out each of its own streams many times.
        handle = ctypes.c_void_p()
        torch.cuda.mem_get_info(device)  # It gives a new thread its context.
        if status := ctypes.CDLL("libcuda.so.1").cuStreamCreate(
            ctypes.byref(handle), _NON_BLOCKING
        ):
            raise RuntimeError(f"CUDA error {status} while making a stream")
        self.device, self.stream = device, torch.cuda.ExternalStream(handle.value, device)
        self._workspaces = torch.cuda.graph_pool_handle()

    @contextlib.contextmanager
    def in_turn(self) -> Iterator[None]:
        """A capture first resets the seed that graphs on the default stream may be reading."""
        others = {torch.cuda.current_stream(self.device), torch.cuda.default_stream(self.device)}
        for other in others:
            self.stream.wait_stream(other)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            for other in others:
                other.wait_stream(self.stream)

    def make_workspaces(self) -> None:
        """Graphs keep their addresses, though PyTorch may free them whenever another graph dies."""
        matrix = torch.zeros(16, 16, dtype=torch.float16, device=self.device)
        with internals.allocating_for_good(self.device.index, self._workspaces):
            torch.addmm(matrix[0], matrix, torch.mm(matrix, matrix))


@contextlib.contextmanager
def _waiting_forbidden() -> Iterator[None]:
    """An operator that waits for the card then raises before CUDA can call the capture off."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        # The mode holds for all threads, and CUDA lets the others wait for their own streams.
        if not threads.others_may_read_tensors():
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)


class Graph:
    def __init__(self, graph: torch.cuda.CUDAGraph) -> None:
        self._graph, self.replay = graph, graph.replay
        self._is_capturing, self._dead = internals.is_capturing, _dead

    def __del__(self) -> None:
        # After a fault of the card, or in a forked process, there is no asking.
        with contextlib.suppress(RuntimeError):
            if self._is_capturing():
                self._dead.append(self._graph)


class Memory:
    """A pool of the allocator, for graphs that run on one stream. It goes with the last of them."""

    def __init__(self, device: torch.device, stream: int) -> None:
        with _lock:
            if (key := (device.index, stream)) not in _twins:
                _twins[key] = _Twin(device)
        self._device, self._twin = device, _twins[key]
        self._pool = torch.cuda.graph_pool_handle()
        self.nbytes = 0

    def make_room(self) -> None:
        """Give back what plain launches have left cached, which a graph can't use."""
        # This waits for the card, which may be waiting for a rank that waits for this one.
        if not has_ranks():
            torch.cuda.empty_cache()

    def capture(self, work: Callable[[], Any], uses_blas: bool) -> tuple[Graph, Any]:
        """A graph of what `work` launches, none of which has run, and what it returned."""
        with _lock, collector_paused(), self._twin.in_turn():
            _dead.clear()
            if uses_blas:
                self._twin.make_workspaces()
            before = torch.cuda.memory_reserved(self._device)
            try:
                with _waiting_forbidden():
                    return self._capture(work, self._pool)
            finally:
                self.nbytes += max(0, torch.cuda.memory_reserved(self._device) - before)

    def _capture(self, work: Callable[[], Any], pool: Any) -> tuple[Graph, Any]:
        graph = torch.cuda.CUDAGraph()
        # The first graph makes tensors for the generator, which later ones change in any mode.
        with torch.inference_mode(False):
            graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            result = work()
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                self._recover(graph, pool)
                raise
        return Graph(graph), result

    def _recover(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        _broken.append(graph)
        with contextlib.suppress(RuntimeError):
            internals.stop_allocating(self._device.index, pool)
        if pool is self._pool:
            # The generator refuses to draw until some capture has come to its end.
            self._capture(lambda: None, torch.cuda.graph_pool_handle())
