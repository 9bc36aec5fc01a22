"""Why a capture stops, and whose fault an error is."""

from __future__ import annotations

from typing import Any, NoReturn

from thunderlite.interpreter import Abort
from thunderlite.ops.refusals import KernelRefuses


class Unsupported(Abort):
    """The program does something that a trace can't hold."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(cause)
        self.advice = advice


class NeedsMemory(Unsupported):
    """C code handles a tensor's storage, which a traced tensor lacks."""


class Boundary(Unsupported):
    """A wrapper of `torch.distributed` has to run eagerly, around the modules that it holds."""


class Interrupted(Abort):
    """Carries an error that is not the program's past the program's handlers."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def invoke(fn: Any, args: Any, kwargs: Any) -> Any:
    """Make a call for the program. What it raises is the program's to handle."""
    return fn(*args, **kwargs)


def raise_for_program(error: Exception) -> NoReturn:
    """Raise what eager would, for the program to handle."""
    raise error


def is_our_fault(error: BaseException) -> bool:
    """Whether an error arose in capture's own code. The program must never get to swallow that."""
    if isinstance(error, KernelRefuses):
        return False
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        entry = entry.tb_next
    if entry is None or entry.tb_frame.f_code in (invoke.__code__, raise_for_program.__code__):
        return False
    module = entry.tb_frame.f_globals.get("__name__", "")
    return bool(module.startswith(("thunderlite.capture", "thunderlite.ir", "thunderlite.ops")))
