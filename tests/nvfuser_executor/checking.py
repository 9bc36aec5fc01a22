"""Runs a function through the nvFuser executor and compares it with eager.

With a GPU that is the real library. Without one it is the stand-in, on CPU tensors.
"""

import importlib.util

import pytest
import torch

import thunderlite
import thunderlite_nvfuser
from tests.triton_executor.checking import copy_of, left_to_torch, significant_strides
from thunderlite.ir import trees

IS_REAL = torch.cuda.is_available() and importlib.util.find_spec("nvfuser_direct") is not None
DEVICE = "cuda" if IS_REAL else "cpu"

needs_nvfuser = pytest.mark.skipif(not IS_REAL, reason="needs nvFuser and a CUDA GPU")


class OnTheCpu(thunderlite_nvfuser.NvFuserExecutor):
    device_type = "cpu"

    def why_unavailable(self):
        return None

    @property
    def library(self):
        return importlib.import_module("tests.nvfuser_executor.stand_in")


NVFUSER = "nvfuser" if IS_REAL else OnTheCpu()


def jit(fn, executors=(NVFUSER,), **options):
    return thunderlite.jit(fn, executors=list(executors), fullgraph=True, **options)


def kernels_of(jitted):
    """Those of nvFuser, none of which may have given way to PyTorch."""
    kernels = [k for k in thunderlite.last_kernels(jitted) if k.executor == "nvfuser"]
    assert all("__global__" in kernel.get_kernel_source() for kernel in kernels)
    return kernels


def storages(tensors):
    """Which of them share memory."""
    addresses = [t.untyped_storage().data_ptr() for t in tensors if t.numel()]
    return [addresses.index(address) for address in addresses]


def check(fn, *args, kernels=None, left=(), exact=False, **tolerances):
    """Compare results, and inputs after each of two calls, with their strides and their memory."""
    jitted = jit(fn)
    ours, theirs = [copy_of(x) for x in args], [copy_of(x) for x in args]
    if exact:
        tolerances = {"rtol": 0, "atol": 0}
    for _ in range(2):
        got, want = trees.leaves((jitted(*ours), ours)), trees.leaves((fn(*theirs), theirs))
        torch.testing.assert_close(got, want, equal_nan=True, **tolerances)
        got, want = ([t for t in found if torch.is_tensor(t)] for found in (got, want))
        assert list(map(significant_strides, got)) == list(map(significant_strides, want))
        assert storages(got) == storages(want)
    assert left is None or left_to_torch(jitted) == set(left)
    launched = kernels_of(jitted)
    assert left is None or (launched if kernels is None else len(launched) == kernels), launched
    return jitted
