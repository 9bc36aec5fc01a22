"""Every private name of torch that this plug-in uses."""

from __future__ import annotations

from collections.abc import Callable

import torch


def stream_getter() -> Callable[[int], int]:
    """A function from a device's index to the handle of its current stream."""
    quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return quick or (lambda index: torch.cuda.current_stream(index).cuda_stream)
