"""One line on the terminal that says how far a long compile has got."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
import threading
import time
import types
from collections.abc import Iterator
from typing import Any, ClassVar

_QUIET_SECONDS = 3.0
_REFRESH_SECONDS = 0.25
# Compiles that are no further apart are one wait, as those of a call's segments or regions are.
_GAP_SECONDS = 1.0
# The text goes after the cursor, which stays where it is, so a line that the program has begun
# is kept. Wrapping is off meanwhile: only one row can be erased.
_DRAW = "\x1b7\x1b[?7l{}\x1b[K\x1b[?7h\x1b8"
_ERASE = "\x1b[K"


class _Line:
    # When the last compile ended, and how long the wait had been by then.
    _last: ClassVar[tuple[float, float]] = -math.inf, 0.0

    def __init__(self, name: str, terminal: int) -> None:
        self.name, self.stage = name, "Tracing"
        now, (ended, waited) = time.monotonic(), self._last
        self._began = now - waited if now - ended < _GAP_SECONDS else now
        self._terminal = terminal
        self._is_done = threading.Event()
        self._thread = threading.Thread(target=self._run, name="thunderlite-progress", daemon=True)

    def start(self) -> None:
        # A process that can have no more threads compiles all the same.
        with contextlib.suppress(RuntimeError):
            self._thread.start()

    def stop(self) -> None:
        now = time.monotonic()
        _Line._last = now, now - self._began
        self._is_done.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        is_drawn, pause = False, self._began + _QUIET_SECONDS - time.monotonic()
        while not self._is_done.wait(max(pause, _REFRESH_SECONDS / 10)):
            pause, lines = _REFRESH_SECONDS, _lines.copy()
            # One compile may lie within another, as that of a backward does. The outer one draws.
            if lines[:1] == [self] and not _is_in_background(self._terminal):
                seconds = time.monotonic() - self._began
                text = f"thunderlite: compiling {self.name} ({seconds:.0f} s): {lines[-1].stage}"
                self._write(_DRAW.format(text if text.isprintable() else ascii(text)[1:-1]))
                is_drawn = True
        if is_drawn:
            self._write(_ERASE)

    def _write(self, text: str) -> None:
        # Past `sys.stderr`, which the program may replace while it is captured.
        with contextlib.suppress(OSError):
            os.write(self._terminal, text.encode(errors="replace"))


# The compiles that are under way and have a terminal, the oldest first.
_lines: list[_Line] = []


def _terminal() -> int | None:
    try:
        descriptor = sys.stderr.fileno()
        is_shown = sys.stderr.isatty() and os.isatty(descriptor)
    except Exception:  # It may be any object, None, or closed.
        return None
    return descriptor if is_shown and os.environ.get("TERM") != "dumb" else None


def _is_in_background(terminal: int) -> bool:
    try:
        return os.tcgetpgrp(terminal) != os.getpgrp()
    except (OSError, AttributeError):
        return False


def name_of(what: Any) -> str:
    """It runs none of the program's code."""
    kind = type(what)
    if kind is str:
        return what
    if kind is functools.partial:
        return name_of(what.func)
    if kind is types.MethodType:
        is_whole = name_of(what.__func__).endswith(("forward", "_call_impl", "__call__"))
        return name_of(what.__self__ if is_whole else what.__func__)
    if kind in (types.FunctionType, types.BuiltinFunctionType):
        return what.__qualname__.rpartition("<locals>.")[2]
    return kind.__name__


@contextlib.contextmanager
def compiling(what: Any) -> Iterator[None]:
    """Put this around a compile. `what` is a function, a module, or a name."""
    if (terminal := _terminal()) is None:
        yield
        return
    line = _Line(name_of(what), terminal)
    try:
        _lines.append(line)
        line.start()
        yield
    finally:
        try:
            line.stop()
        finally:
            _lines[:] = [other for other in _lines if other is not line]


@contextlib.contextmanager
def stage(text: str) -> Iterator[None]:
    """What the newest compile is doing within this block."""
    if not (newest := _lines[-1:]):
        yield
        return
    before, newest[0].stage = newest[0].stage, text
    try:
        yield
    finally:
        newest[0].stage = before


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_lines.clear)
