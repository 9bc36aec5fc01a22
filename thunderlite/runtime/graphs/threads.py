"""Tells whether a capture could disturb another thread.

While one is under way, CUDA refuses to wait for the whole card, and PyTorch to draw random numbers.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from types import FrameType

from thunderlite.runtime.graphs import torch_internals as internals

_NAMES = frozenset({"torch", "cuda"})
_WAITING = ("threading", "queue", "selectors", "concurrent", "multiprocessing")


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _works_with_torch(frame: FrameType) -> bool:
    """PyTorch's own threads, such as the one that pins a loader's batches, don't mind a capture."""
    module = _module(frame)
    if module.startswith(("thunderlite.runtime.", "torch.nn.", "torch.autograd")):
        return True
    return not module.startswith("torch.") and not _NAMES.isdisjoint(frame.f_code.co_names)


def _may_use_the_card(top: FrameType, is_main: bool) -> bool:
    if top.f_code is internals.BACKWARD_ENTRY:
        return False
    if is_main and _module(top).partition(".")[0] in _WAITING:
        return False
    return any(map(_works_with_torch, _stack(top)))


def _other_threads() -> dict[int, FrameType]:
    tops = sys._current_frames()
    # Held here, this frame would be in a cycle, and with it the tensors of its callers.
    del tops[threading.get_ident()]
    return tops


def others_may_use_the_card() -> bool:
    main = threading.main_thread().ident
    return any(_may_use_the_card(top, thread == main) for thread, top in _other_threads().items())


def others_may_read_tensors() -> bool:
    """As a logger does by `float(loss)`. Any code may, except the standard library's."""
    tops = (top for top in _other_threads().values() if top.f_code is not internals.BACKWARD_ENTRY)
    packages = {_module(frame).partition(".")[0] for top in tops for frame in _stack(top)}
    return not packages <= sys.stdlib_module_names
