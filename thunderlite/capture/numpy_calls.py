"""NumPy on constants, as in `np.sqrt(width)`, is worked out during capture."""

from __future__ import annotations

import types
from typing import Any

import torch

from thunderlite.capture.natives import NativeCalls, describe, unknown
from thunderlite.capture.unsupported import Unsupported
from thunderlite.ir import trees

# Names that start so read or change something other than their arguments.
_IMPURE = (
    "load",
    "save",
    "from",
    "tofile",
    "dump",
    "genfrom",
    "memmap",
    "set",
    "err",
    "print",
    "get",
)
_PURE_MODULES = ("numpy", "numpy.linalg", "numpy.fft")
_CALLABLE_TYPES = (types.FunctionType, types.BuiltinFunctionType, type)


def _module(fn: Any) -> str:
    kind = type(fn)
    if kind is types.MethodDescriptorType or kind is types.WrapperDescriptorType:
        return str(fn.__objclass__.__module__)
    if kind in _CALLABLE_TYPES or kind.__module__.startswith("numpy"):
        return str(getattr(fn, "__module__", None) or kind.__module__)
    return (
        "numpy.random"
        if kind.__name__ == "cython_function_or_method" and "numpy" in str(fn.__module__)
        else ""
    )


def is_numpy(fn: Any) -> bool:
    return _module(fn).partition(".")[0] == "numpy"


def call(natives: NativeCalls, fn: Any, args: Any, kwargs: Any) -> Any:
    name, module = getattr(fn, "__name__", ""), _module(fn)
    if any(isinstance(x, torch.Tensor) for x in trees.leaves((args, kwargs))):
        # An array on the left of an operator gives way to a tensor.
        if name.startswith("__") and hasattr(torch.Tensor, f"__r{name[2:]}"):
            return NotImplemented
        advice = f"Use torch.{name}" if hasattr(torch, name) else ""
        raise Unsupported(f"{describe(fn)} needs the values of a tensor", advice)
    is_pure = module in _PURE_MODULES or module.startswith(("numpy._core", "numpy.core"))
    if (
        not is_pure
        or name.startswith(_IMPURE)
        or any(map(_is_function, trees.leaves((args, kwargs))))
    ):
        raise unknown(fn)
    return natives.pure(fn, args, kwargs)


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)
