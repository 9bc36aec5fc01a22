"""Loads and launches a cubin through the CUDA driver.

Triton's own launcher costs a run of the C compiler for each signature, and more time a launch.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_void_p
from typing import Any

import torch

from thunderlite_triton.torch_internals import stream_getter

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_DEFAULT_SHARED_LIMIT = 48 * 1024
# CUlaunchConfig: the grid, the block, shared memory, the stream, and a list of attributes.
_CONFIG = "=7I4xQQI4x"
# The CUlaunchAttribute that lets a kernel start early. Older drivers can't put it in a graph.
_EARLY_START = (ctypes.c_uint64 * 9)(6, 1)
_EARLY_START_DRIVER = 12030
# Triton gives every kernel two more pointers, to scratch memory that these kernels don't use.
_SCRATCH_POINTERS = 2


@functools.cache
def _cuda() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int, action: str) -> None:
    if status:
        text = c_char_p()
        _cuda().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA error while {action}: {(text.value or b'?').decode()} ({status})")


def _driver_version() -> int:
    version = c_int()
    _check(_cuda().cuDriverGetVersion(byref(version)), "asking for the driver's version")
    return version.value


@functools.cache
def _primary_context(index: int) -> c_void_p:
    """The context that PyTorch uses on this device."""
    device, context = c_int(), c_void_p()
    _check(_cuda().cuInit(0), "starting the driver")
    _check(_cuda().cuDeviceGet(byref(device), index), "finding the device")
    _check(_cuda().cuDevicePrimaryCtxRetain(byref(context), device), "finding the context")
    return context


class _Memory(threading.local):
    """Each thread's own room for the configuration and the arguments of a launch."""

    def __init__(self, count: int) -> None:
        start, count = struct.calcsize(_CONFIG), count + _SCRATCH_POINTERS
        block = (ctypes.c_uint64 * (start // 8 + count))()
        slots = (c_void_p * count)(*(ctypes.addressof(block) + start + 8 * i for i in range(count)))
        current = c_void_p()
        self.parts = block, slots, current, byref(current)


class Function:
    """A compiled kernel on one device. It stays loaded, since a CUDA graph may refer to it."""

    def __init__(self, compiled: Any, types: Sequence[str], device_index: int) -> None:
        meta = compiled.metadata
        if meta.global_scratch_size or meta.profile_scratch_size:
            raise RuntimeError(
                f"{meta.name} needs scratch memory. Turn off Triton's instrumentation."
            )
        self._name, self._block = meta.name, (1, 1, 32 * meta.num_warps, 1, 1, meta.shared)
        starts_early = meta.launch_pdl and _driver_version() >= _EARLY_START_DRIVER
        self._attributes = ctypes.addressof(_EARLY_START), int(starts_early)
        self._index, self._context = device_index, _primary_context(device_index)
        self._stream = stream_getter()
        codes = "".join({"i64": "q", "fp64": "d"}.get(kind, "Q") for kind in types)
        self._pack = struct.Struct(_CONFIG + codes).pack_into
        self._memory = _Memory(len(types))
        self._cuda = cuda = _cuda()
        module, self._handle, action = c_void_p(), c_void_p(), f"loading {meta.name}"
        _check(cuda.cuCtxPushCurrent_v2(self._context), action)
        try:
            _check(cuda.cuModuleLoadData(byref(module), compiled.asm["cubin"]), action)
            _check(
                cuda.cuModuleGetFunction(byref(self._handle), module, meta.name.encode()), action
            )
            if meta.shared > _DEFAULT_SHARED_LIMIT:
                limit = _MAX_DYNAMIC_SHARED_SIZE_BYTES
                _check(cuda.cuFuncSetAttribute(self._handle, limit, meta.shared), action)
        finally:
            cuda.cuCtxPopCurrent_v2(byref(c_void_p()))

    def launch(self, blocks: int, *args: Any) -> None:
        cuda = self._cuda
        block, slots, current, current_pointer = self._memory.parts
        stream = self._stream(self._index)
        self._pack(block, 0, blocks, *self._block, stream, *self._attributes, *args)
        # A new thread has no context, and the current device may be another one.
        cuda.cuCtxGetCurrent(current_pointer)
        if current.value is None and torch.cuda.current_device() == self._index:
            # As PyTorch's own first kernel would. cuBLAS warns in a thread that has none.
            _check(cuda.cuCtxSetCurrent(self._context), f"launching {self._name}")
            current.value = self._context.value
        if current.value == self._context.value:
            status = cuda.cuLaunchKernelEx(block, self._handle, slots, None)
        else:
            _check(cuda.cuCtxPushCurrent_v2(self._context), f"launching {self._name}")
            status = cuda.cuLaunchKernelEx(block, self._handle, slots, None)
            cuda.cuCtxPopCurrent_v2(current_pointer)
        if status:
            _check(status, f"launching {self._name}")
