"""`one_hot` with eager's errors. On traced tensors, PyTorch compares and checks nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from thunderlite.capture.unsupported import invoke
from thunderlite.ops.refusals import KernelRefuses

SPELLINGS = (F.one_hot, torch.ops.aten.one_hot, torch.ops.aten.one_hot.default)


def checked(fn: Any) -> Callable[..., torch.Tensor]:
    def one_hot(*args: Any, **kwargs: Any) -> torch.Tensor:
        # The call as it was written, so that its errors are the program's.
        unchecked: torch.Tensor = invoke(fn, args, kwargs)
        # As a keyword, the tensor has several names.
        input = args[0] if args else next(v for k, v in kwargs.items() if k != "num_classes")
        count = unchecked.shape[-1]
        if input.numel() == 0:
            if count == 0:
                raise KernelRefuses("one_hot can't tell the number of classes from an empty tensor")
            return unchecked
        # This changes no class, and fails for one that is out of range. Fused, it reads no memory.
        classes = torch.arange(count, device=input.device).gather(0, input.reshape(-1))
        return F.one_hot(classes.view(input.shape), count)

    return one_hot
