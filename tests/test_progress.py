import contextlib
import functools
import io
import math
import os
import pty
import select
import threading
import types

import pytest
import torch

import thunderlite
from thunderlite import progress
from thunderlite_triton import TritonExecutor
from thunderlite_triton.kernel import Kernel

ERASE = "\x1b8\x1b[K"


class Terminal:
    def __init__(self):
        self.reader, writer = pty.openpty()
        self.file, self.seen = os.fdopen(writer, "w"), ""

    def wait_for(self, text):
        while text not in self.seen:
            assert select.select([self.reader], [], [], 60)[0], self.seen
            self.seen += os.read(self.reader, 1 << 16).decode()

    def everything(self):
        print("END", file=self.file, flush=True)
        self.wait_for("END")
        return self.seen.partition("END")[0]


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0.01)
    monkeypatch.setattr(progress._Line, "_last", (-math.inf, 0.0))
    terminal = Terminal()
    yield terminal
    terminal.file.close()
    os.close(terminal.reader)


def test_a_compile_shows_its_kernels_and_the_program_prints_its_own(terminal, device):
    class Slow(TritonExecutor):
        def wait_for(self, compiled):
            terminal.wait_for("0 of 1 kernels compiled")
            super().wait_for(compiled)

    def double(x):
        print("mine", file=kept)
        return x * 2

    jitted = thunderlite.jit(double, executors=[Slow()], fullgraph=True)
    x, kept = torch.ones(3, device=device), io.StringIO()
    with contextlib.redirect_stderr(terminal.file):
        result = jitted(x)
    shown = terminal.everything()
    assert "thunderlite: compiling double (" in shown and "kernels compiled" in shown
    assert shown.endswith(ERASE) and "\n" not in shown
    assert result.tolist() == [2, 2, 2] and kept.getvalue() == "mine\n"


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_the_line_is_erased_after_an_error(terminal, error):
    threads = set(threading.enumerate())
    with (
        contextlib.redirect_stderr(terminal.file),
        pytest.raises(error),
        progress.compiling("a"),
        progress.compiling("b"),
        progress.stage("Two\nlines"),
    ):
        terminal.wait_for(r"Two\nlines")
        raise error
    shown = terminal.everything()
    assert shown.endswith(ERASE) and "compiling a" in shown and "compiling b" not in shown
    assert set(threading.enumerate()) <= threads and not progress._lines


def test_a_quick_compile_shows_nothing(terminal, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 3600)
    with contextlib.redirect_stderr(terminal.file), progress.compiling("a"), progress.stage("b"):
        pass
    assert terminal.everything() == ""


def test_compiles_in_a_row_are_one_wait(terminal, monkeypatch):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 3600)
    with contextlib.redirect_stderr(terminal.file):
        for name, gap in (("a", 0), ("b", 5), ("c", 0.5)):
            clock.now += gap
            with progress.compiling(name):
                clock.now += 2000
        with progress.compiling("d"):
            terminal.wait_for("compiling d (4000 s)")


def test_kernels_for_new_sizes_show_too(terminal, device, monkeypatch):
    jitted = thunderlite.jit(
        lambda x: x.softmax(1), executors=["triton"], dynamic=True, fullgraph=True
    )
    jitted(torch.randn(3, 8, device=device))
    monkeypatch.setattr(Kernel, "wait", lambda _: terminal.wait_for("Kernels for new sizes"))
    x = torch.randn(3, 300, device=device)
    with contextlib.redirect_stderr(terminal.file):
        torch.testing.assert_close(jitted(x), x.softmax(1))
    assert terminal.everything().endswith(ERASE) and thunderlite.cache_misses(jitted) == 1


def test_nothing_starts_without_a_terminal(terminal, tmp_path, monkeypatch):
    with open(tmp_path / "log", "w") as log:
        monkeypatch.setenv("TERM", "dumb")
        with contextlib.redirect_stderr(terminal.file), progress.compiling("a"):
            assert not progress._lines
        monkeypatch.setenv("TERM", "xterm")
        for stream in (log, io.StringIO(), None):
            with contextlib.redirect_stderr(stream), progress.compiling("a"), progress.stage("b"):
                assert not progress._lines


def test_names():
    module = torch.nn.Linear(1, 1)
    things = module, module.forward, module.__call__, functools.partial(module), module.train, abs
    assert list(map(progress.name_of, things)) == [*["Linear"] * 4, "Module.train", "abs"]
