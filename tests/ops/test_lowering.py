"""Operators that the CPU does not dispatch, and what lowerings decline."""

import pytest
import torch
import torch.nn.functional as F

from tests.ops.recording import Recorder, record
from thunderlite import ops
from thunderlite.ir import trees
from thunderlite_triton import executor

aten = torch.ops.aten


def run_as(op, args, results):
    """Run `op` in generated kernels, as if PyTorch had dispatched it and given `results`."""
    recorder = Recorder()
    recorder.add(op, args, {}, results)
    assert executor.can_fuse(recorder.statements[0])
    compiled = executor.compile(recorder.region(results))
    torch.testing.assert_close(compiled.fn(*recorder.inputs.values()), trees.leaves(results))
    return compiled.kernels


@pytest.mark.parametrize("eps", [None, 1e-3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_rms_norm(device, dtype, eps):
    x, weight = (torch.randn(s, device=device).to(dtype) for s in ((3, 5, 8), (5, 8)))
    used = eps or torch.finfo(torch.float32).eps
    scale = (x.float().pow(2).mean((1, 2), keepdim=True) + used).rsqrt()
    results = (x * scale * weight).to(dtype), scale
    assert len(run_as(aten._fused_rms_norm.default, (x, [5, 8], weight, eps), results)) == 1


def test_cudnn_batch_norm_in_inference(device):
    x, (weight, bias, mean, var) = (
        torch.randn(2, 3, 4, device=device),
        torch.rand(4, 3, device=device),
    )
    nothing = [x.new_empty(0), x.new_empty(0), x.new_empty(0, dtype=torch.uint8)]
    results = F.batch_norm(x, mean, var, weight, bias), *nothing
    args = x, weight, bias, mean, var, False, 0.1, 1e-5
    assert len(run_as(aten.cudnn_batch_norm.default, args, results)) == 1


def test_softmax_from_half_to_float(device):
    x = torch.randn(3, 9, device=device).half()
    recorder, result = Recorder(), x.float().softmax(1)
    recorder.add(aten._softmax.default, (x, 1, True), {}, result)
    torch.testing.assert_close(executor.compile(recorder.region(result)).fn(x), (result,))


def test_prims_print_as_python_that_runs():
    x = torch.randn(4, 3)
    region = record(torch.sigmoid, x.t())
    trace = region.replace(bound_symbols=ops.lower(region.bound_symbols[0], region.namer()))
    assert "thunderlite.ops.prims.exp(" in str(trace)
    torch.testing.assert_close(
        trace.python_callable()(x.t()), (x.t().sigmoid(),), check_stride=True
    )


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * 1j,
        lambda x: x.view(torch.int32),
        lambda x: x.to("meta"),
        lambda x: x[x > 0],
        lambda x: x.long() ** x.long(),
        lambda x: x.to(torch.uint8) < 300,
        lambda x: x.half() // 3,
        lambda x: x.clamp(min=float("nan")),
        lambda x: x.add_(1),
        lambda x: torch.add(x, x, out=x),
        lambda x: F.batch_norm(x[:, None], None, None, training=True),
    ],
)
def test_declined(fn):
    assert None in map(ops.lower, record(fn, torch.ones(4)).bound_symbols)


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    (statement,) = record(torch.neg, torch.ones(4)).bound_symbols
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert executor.can_fuse(statement)
    monkeypatch.delenv("TRITON_INTERPRET")
    assert not executor.can_fuse(statement)
