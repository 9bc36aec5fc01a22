"""The executors in examples/. Without a GPU, their kernels run in Triton's interpreter."""

import runpy
from pathlib import Path

import torch
import torch.nn.functional as F

import thunderlite
from tests.extend.checking import check_gradients, executors_of, leaves
from tests.support import check, names

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_operator_executor(device):
    example = runpy.run_path(str(EXAMPLES / "operator_executor.py"), run_name="__main__")
    assert "my_silu" in names(thunderlite.last_traces(example["jitted"])[-1])
    executors = [example["executor"]]
    jitted = check_gradients(lambda x: F.silu(x.t()), leaves((50, 30), device=device), executors)
    assert "my_silu_backward" in names(thunderlite.last_backward_traces(jitted)[-1])
    x = torch.randn(3, device=device)
    jitted = check(lambda x: (F.silu(x.double()), F.silu(x, inplace=True)), x, executors=executors)
    assert executors_of(jitted).count("mine") == 1


def test_fusion_executor(device):
    def fn(x, y):
        return (x.t().sin() * -2.5).cos() + x.t(), -y * y, x.sum(0) + x

    example = runpy.run_path(str(EXAMPLES / "fusion_executor.py"), run_name="__main__")
    assert executors_of(example["jitted"]) == ["elementwise", "torch"]
    executors = [example["Elementwise"]("elementwise")]
    inputs = leaves((50, 30), 7, device=device)
    jitted = check_gradients(fn, inputs, executors)
    backwards = thunderlite.last_backward_traces(jitted)
    assert "elementwise" in executors_of(jitted)
    assert "elementwise" in [b.executor for b in backwards[-1].bound_symbols]
    with torch.no_grad():
        assert jitted(*inputs)[0].stride() == fn(*inputs)[0].stride()
