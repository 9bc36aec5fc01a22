"""The code in the docs runs, with the asserts that it has."""

import re
from pathlib import Path

import torch

import thunderlite

DOCS = Path(__file__).parents[1] / "docs"


def run(page, tmp_path, **names):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    (script := tmp_path / "page.py").write_text("\n".join(blocks))
    exec(compile(script.read_text(), script, "exec"), names)
    return names


def test_extending(tmp_path, recwarn):
    names = run("extending.md", tmp_path, __name__="page")
    x = names["x"]
    torch.testing.assert_close(names["jitted"](x), x.sin().cos() @ x.t())
    assert not [w for w in recwarn if w.category is thunderlite.FallbackWarning]


def test_torch_compile(tmp_path):
    torch.compiler.reset()
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()), torch.randn(2, 4)
    given = {"torch": torch, "thunderlite": thunderlite, "model": model, "x": x}
    names = run("torch_compile.md", tmp_path, **given)
    torch.testing.assert_close(names["compiled"](x), model(x))
    assert len(names["backend"].subgraph_infos[0].jitted_parts) == 1
