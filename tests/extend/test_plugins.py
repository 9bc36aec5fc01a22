"""Packages bring executors by entry point."""

import subprocess
import sys

import pytest
import torch

import thunderlite
from tests.extend.checking import executors_of
from tests.support import check, jit
from thunderlite.extend import get_executor, registry

PROJECT = """
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"

[project]
name = "tiny-plugin"
version = "1.0"

[project.entry-points."thunderlite.executors"]
tiny = "tiny_plugin:executor"
made = "tiny_plugin:Made"
absent = "tiny_plugin:absent"
a_broken = "tiny_broken:executor"
a_number = "tiny_plugin:number"

[tool.setuptools]
py-modules = ["tiny_plugin", "tiny_broken"]
"""
PLUGIN = """
import torch
from thunderlite.extend import OperatorExecutor

class Tiny(OperatorExecutor):
    def is_default_for(self, device_type):
        return device_type == "cpu"

class Made(OperatorExecutor):
    def __init__(self):
        super().__init__("made")

class Absent(Tiny):
    def why_unavailable(self):
        return "Run: pip install tiny-kernels"

executor, absent, number = Tiny("tiny"), Absent("absent"), 3
executor.register_operator("tiny_relu", fn=lambda x: x.clamp(min=0), replaces=torch.relu)
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    project, site = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("site")
    (project / "pyproject.toml").write_text(PROJECT)
    (project / "tiny_plugin.py").write_text(PLUGIN)
    (project / "tiny_broken.py").write_text("import tiny_kernels\n")
    offline = "--no-index --no-deps --no-build-isolation --no-cache-dir --disable-pip-version-check"
    command = [sys.executable, "-m", "pip", "install", *offline.split(), "--target", site, project]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (garbled := site / "garbled-1.0.dist-info").mkdir()
    (garbled / "METADATA").write_text("Name: garbled\nVersion: 1.0\n")
    (garbled / "entry_points.txt").write_text("[thunderlite.executors]\nno equals sign\n")
    return site


@pytest.fixture(autouse=True)
def _installed(site, monkeypatch):
    get_executor("triton")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(registry, "_broken", set())
    yield
    registry._plugins.cache_clear()


def test_an_executor_is_found_by_its_entry_point():
    assert executors_of(check(torch.relu, torch.randn(3), executors=["tiny"])) == ["tiny"]
    assert get_executor("made") is get_executor("made")


def test_errors_say_what_there_is_and_what_to_install():
    with pytest.raises(ValueError, match=r"no executor named 'tinny'.*'tiny', 'torch', 'triton'"):
        jit(torch.relu, executors=["tinny"])
    with pytest.raises(RuntimeError, match=r"'absent' is not available.*pip install tiny-kernels"):
        jit(torch.relu, executors=["absent"])
    with pytest.raises(
        RuntimeError, match=r"'a_broken' is not.*Install 'tiny_kernels'.*tiny.plugin"
    ):
        jit(torch.relu, executors=["a_broken"])
    with pytest.raises(RuntimeError, match="int, which is no executor"):
        jit(torch.relu, executors=["a_number"])


def test_a_broken_entry_point_leaves_the_others_working():
    registry._plugins.cache_clear()
    with pytest.warns(thunderlite.FallbackWarning) as caught:
        for _ in range(2):
            assert executors_of(check(torch.relu, torch.randn(3))) == ["tiny"]
    assert [str(w.message).split("'")[1] for w in caught] == ["a_broken", "a_number"]
