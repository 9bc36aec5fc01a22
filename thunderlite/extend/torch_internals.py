"""The private names of torch that executors need."""

from __future__ import annotations

import torch

# The attributes in which a module keeps its tensors, and its children.
TENSOR_TABLES = ("_parameters", "_buffers")
CHILDREN = "_modules"


def version_of(tensor: torch.Tensor) -> int:
    """It goes up with each write by one of PyTorch's operators. Inference tensors have none."""
    return 0 if tensor.is_inference() else tensor._version
