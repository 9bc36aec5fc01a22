"""The private names of `nn.Module` that transformed modules need. Check this when torch changes."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.modules.module import _WrappedHook

# Behind `to`, `cuda`, `half` and their like, also those of a parent.
CONVERT = "_apply"
# Called on each module of a load, parents first, with `(state_dict, prefix, ...)`.
LOAD = "_load_from_state_dict"
# The attribute of a state dict that holds the versions of its modules.
VERSIONS = "_metadata"
# It refers weakly to the module that it was registered on.
WrappedHook = _WrappedHook


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its own parameters and buffers by name, any of which may be None."""
    return module._parameters, module._buffers


def memory_of(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, while they live."""
    try:
        return int(tensor.untyped_storage()._cdata)
    except (RuntimeError, ValueError):
        # It is sparse, or its module is lazy.
        return id(tensor)
