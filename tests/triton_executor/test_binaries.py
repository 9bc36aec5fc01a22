"""The disk cache of compiled kernels."""

import json
import os
import subprocess
import sys
import types

import pytest
import torch

import thunderlite
from tests.triton_executor import cached_kernels
from tests.triton_executor.cached_kernels import SOURCE
from thunderlite_triton import binaries, compiler
from thunderlite_triton.kernel import Kernel


def test_a_new_process_needs_no_compiler(tmp_path):
    (tmp_path / "file").touch()
    environment = {name: value for name, value in os.environ.items() if "TRITON" not in name}
    environment["THUNDERLITE_CACHE_DIR"] = str(tmp_path / "ours")
    # Not even root can write there.
    environment["TRITON_CACHE_DIR"] = str(tmp_path / "file" / "tritons")
    command = [sys.executable, "-P", cached_kernels.__file__]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    runs = dict(map(json.loads, done.stdout.splitlines()))
    compiled = [name for name, run in runs.items() if run.pop("imported_triton")]
    assert compiled == ["cold", "truncated", "watched"]
    assert runs["cold"] == runs["warm"] and len(set(runs["cold"]["cubins"])) == 2
    aligned = {name: values[:1] for name, values in runs["cold"].items()}
    assert runs["truncated"] == runs["mended"] == runs["watched"] == aligned
    # The grid, the block, shared memory for a sum of two warps, and the arguments.
    assert aligned["launches"] == [[3, 1, 1, 64, 1, 1, 8, 1600, 3200, 7, 0, 0]]


@pytest.mark.gpu
def test_kernels_from_the_disk_give_the_same_bits(monkeypatch, tmp_path):
    def results():
        monkeypatch.setattr(Kernel, "_known", {})
        jitted = thunderlite.jit(fn, executors=["triton"], fullgraph=True, cudagraphs=False)
        found = [jitted(x[:-1])]
        graph = torch.cuda.CUDAGraph()
        # The kernel for an unaligned input is loaded during the capture.
        with torch.cuda.graph(graph):
            captured = jitted(x[1:])
        graph.replay()
        return [*found, captured.clone()]

    def fn(x):
        return x.view(8, -1).sin().softmax(-1)

    monkeypatch.setenv("THUNDERLITE_CACHE_DIR", str(tmp_path))
    x = torch.randn(8 * 2048 + 1, device="cuda")
    cold = results()
    torch.testing.assert_close(cold, [fn(x[:-1]), fn(x[1:])])
    monkeypatch.delattr(compiler, "begin")
    assert all(map(torch.equal, results(), cold)) and len(list(tmp_path.iterdir())) >= 2


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """Whether a request reaches the compiler."""
    calls = []

    def begin(source, capability, unaligned):
        calls.append(source)
        return lambda: compiler.Compiled(
            compiler.Metadata("total", 2, 8, 0, 0), {"cubin": b"\n\0\n"}
        )

    def compiles(source=SOURCE, capability=90, unaligned=()):
        calls.clear()
        found = binaries.start(source, capability, unaligned).result()
        assert found == (("total", 2, 8, 0, 0, False), {"cubin": b"\n\0\n"})
        return bool(calls)

    monkeypatch.setenv("THUNDERLITE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "begin", begin)
    assert compiles() and not compiles()
    return compiles


def test_the_key_holds_the_kernel_and_the_card(compiles):
    changes = {"text": "pass", "num_warps": 8, "has_asserts": True, "signature": (("x", "*i8"),)}
    assert all(compiles(SOURCE._replace(**{name: value})) for name, value in changes.items())
    assert compiles(capability=80) and compiles(unaligned=(0,)) and compiles(unaligned=(1,))


def test_the_key_holds_tritons_knobs(compiles, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assert not compiles()
    for name in ("DISABLE_LLVM_OPT", "PTXAS_OPTIONS", "TRITON_DISABLE_LINE_INFO"):
        monkeypatch.setenv(name, "1")
        assert compiles() and not compiles()
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(ptxas := tmp_path / "ptxas"))
    for version in ("9.0", "13.0"):
        ptxas.write_text(version)
        assert compiles() and not compiles()


def test_nothing_is_kept_under_a_knob_that_the_key_lacks(compiles, monkeypatch):
    monkeypatch.setattr(compiler, "knobs_in_use", lambda: {"SOMETHING_NEW"})
    assert compiles(capability=80) and compiles(capability=80)


def test_nothing_is_kept_if_a_knob_changes_during_the_compile(compiles, monkeypatch):
    with monkeypatch.context() as patch:
        inner = compiler.begin
        changing = lambda *args: patch.setenv("PTXAS_OPTIONS", "-O0") or inner(*args)  # noqa: E731
        patch.setattr(compiler, "begin", changing)
        assert compiles(capability=80)
    assert compiles(capability=80)


def test_tritons_hooks_see_every_kernel(compiles, monkeypatch):
    monkeypatch.setattr("triton.knobs.compilation.listener", print)
    assert compiles() and compiles()


def test_the_key_holds_tritons_files(compiles, monkeypatch, tmp_path):
    spec = types.SimpleNamespace(origin=str(tmp_path / "__init__.py"))
    monkeypatch.setattr(
        binaries,
        "importlib",
        types.SimpleNamespace(util=types.SimpleNamespace(find_spec=lambda _: spec)),
    )
    monkeypatch.setattr(binaries, "_installation", binaries._installation.__wrapped__)
    for name in ("__init__.py", "_C/libtriton.so", "backends/nvidia/bin/ptxas", "language/core.py"):
        (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        for version in ("3.6", "3.10"):
            file.write_text(version)
            assert compiles() and not compiles()
