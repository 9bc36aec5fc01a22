"""`one_hot` with eager's errors. On traced tensors, PyTorch compares and checks nothing."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from thunderlite.ops.refusals import KernelRefuses


def checked_one_hot(input: torch.Tensor, num_classes: Any = -1) -> torch.Tensor:
    if input.numel() == 0:
        if num_classes <= 0:
            raise KernelRefuses("one_hot can't tell the number of classes from an empty tensor")
        return F.one_hot(input, num_classes)
    count = F.one_hot(input, num_classes).shape[-1]
    # This changes no class, and fails for one that is out of range. Fused, it reads no memory.
    classes = torch.arange(count, device=input.device).gather(0, input.reshape(-1))
    return F.one_hot(classes.view(input.shape), count)
