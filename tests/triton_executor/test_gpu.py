"""Sizes and features that need a real GPU."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import thunderlite
from tests.triton_executor.checking import check, left_to_torch, rms_norm, rotary

pytestmark = pytest.mark.gpu


def jit(fn):
    return thunderlite.jit(fn, executors=["triton"], fullgraph=True)


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda").to(dtype)


@pytest.mark.parametrize("rows, width", [(4096, 2048), (1000, 4099), (300, 16384), (200, 50257)])
def test_rows(rows, width):
    x, residual = (randn(rows, width, dtype=torch.float32) for _ in range(2))
    check(rms_norm, x, residual, x[0], kernels=1)
    check(lambda x: F.layer_norm(x, (width,)), x, kernels=1)
    check(lambda x: x.softmax(-1), x.bfloat16(), kernels=1)
    check(lambda x: (x.round().sum(0), x.round().sum(), x.argmax(0), x.argmax(1)), x, exact=True)


def test_pointwise_kernels_give_eagers_bits():
    check(rotary, randn(2, 2048, 2048), randn(1, 2048, 64), randn(1, 2048, 64), exact=True)
    check(lambda a, b: F.silu(a) * b, randn(4096, 8192), randn(4096, 8192), exact=True)
    check(lambda a, b: a + b.t(), randn(3000, 2048), randn(2048, 3000), exact=True)
    check(lambda x: x.flip(0, 1) + x.roll(8, 1), randn(2048, 1024), exact=True)


def test_writes_in_place_do_not_race():
    x = randn(3000, 3000, dtype=torch.float32)
    check(lambda x: x.copy_(x.t() + 1), x, exact=True)
    check(lambda x: x.sub_(x.amax(1, keepdim=True)), x, exact=True)


def test_more_elements_than_int32_counts():
    x = torch.zeros(2**16 + 1, 2**15, dtype=torch.int8, device="cuda")
    x[-1, -1], last = 5, torch.tensor([-1], device="cuda")
    plus, peak, where, row = jit(lambda x, i: (x + 1, x.amax(1), x.argmax(), x[i]))(x, last)
    assert (plus[-1, -1], plus[0, 0], peak[-1], peak[0], row[0, -1]) == (6, 1, 5, 0, 5)
    assert where == x.numel() - 1


def test_sums_and_gathers_of_more_elements_than_int32_counts():
    rows, width = 2**16 + 3, 2**15 + 1
    x = torch.randint(-9, 10, (rows, width), dtype=torch.int8, device="cuda")
    order = torch.randperm(rows, device="cuda") - rows // 2
    places = torch.randint(2**31 - 9, x.numel(), (1000,), device="cuda")

    def totals(x):
        return [x.sum(dim, dtype=torch.int8) for dim in (None, 0, 1)]

    for fn, *args in (
        (totals, x),
        (lambda x, weight: [x * weight + 1, x.t().contiguous()], x, x[0]),
        (lambda x, order, places: [x[order] - 1, x.view(-1)[places]], x, order, places),
    ):
        jitted = jit(fn)
        assert all(torch.equal(a, b) for a, b in zip(jitted(*args), fn(*args), strict=True))
        assert thunderlite.last_kernels(jitted) and not left_to_torch(jitted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "rows, width",
    [(40001, 72), (9000, 255), (8192, 768), (3001, 5120), (600, 16384), (130, 70001), (5, 300_000)],
)
def test_the_tilings_of_large_tensors(rows, width, dtype):
    def fn(g, x, weight):
        along = (g * weight * x).amax(1, keepdim=True)
        of_columns = (g * x).sum(0), (x - x.amin(0)).argmax(0), x.sum()
        return g - x * along, *of_columns, (g * weight).sum(1), g * x[:, :1]

    g, x = torch.randint(-1, 2, (2, rows, width), device="cuda").to(dtype)
    check(fn, g, x.clone(), g[0].clone(), exact=True)
    x = randn(rows, width, dtype=dtype)
    check(lambda x: (x.softmax(0), x.log_softmax(1), F.layer_norm(x, (width,)), x.var(0)), x)


def test_current_stream_and_graph_capture():
    jitted, x = jit(lambda x: (x * 2).softmax(-1)), randn(64, 512)
    jitted(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = jitted(x)
    x.copy_(randn(64, 512))
    graph.replay()
    torch.testing.assert_close(result, (x * 2).softmax(-1))


def test_cpu_scalar_next_to_a_cuda_tensor_is_left_to_torch():
    jitted, x = jit(lambda x, s: x * s), randn(8)
    assert torch.equal(jitted(x, torch.tensor(2.0)), x * 2)
    assert left_to_torch(jitted) == {"mul"}


BAD_INDEX = """
import torch, thunderlite
fn = thunderlite.jit(lambda x, i: x[i] + 1, executors=["triton"], fullgraph=True)
fn(torch.ones(4, device="cuda"), torch.tensor([4], device="cuda"))
torch.cuda.synchronize()
"""


def test_bad_index_is_a_device_assert(tmp_path):
    (script := tmp_path / "bad_index.py").write_text(BAD_INDEX)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert done.returncode and "index out of range" in done.stdout + done.stderr


@pytest.mark.parametrize("cudagraphs", [False, True])
def test_kernels_that_overlap_see_each_others_writes(cudagraphs):
    def chain(x):
        for _ in range(12):
            x.copy_((x.flip(0) * 3 + x.amax()) % 1009)
        return x + 0

    jitted = thunderlite.jit(chain, fullgraph=True, cudagraphs=cudagraphs)
    ours = torch.randint(1009, (1 << 21,), device="cuda", dtype=torch.int32)
    theirs = ours.clone()
    assert all(
        map(torch.equal, [jitted(ours) for _ in range(20)], (chain(theirs) for _ in range(20)))
    )
    assert thunderlite.last_kernels(jitted)
