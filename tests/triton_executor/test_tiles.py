"""Small matmuls on tensor cores, with their siblings and the work that follows them."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import thunderlite
from tests.ops.recording import record
from tests.support import jit
from tests.triton_executor.checking import check, left_to_torch
from tests.triton_executor.test_compiling import empty, sources
from thunderlite import ops
from thunderlite.fusion.card import H100, card_of
from thunderlite.ops.matmuls import MAX_TILED_ROWS
from thunderlite.transforms.quantization import Int8WeightOnly
from thunderlite_triton import compiler, fuser, tiling


@pytest.fixture(autouse=True)
def _on_any_card(monkeypatch, float32_sums):
    """Large tiles spare the interpreter blocks."""
    monkeypatch.setattr(fuser, "card_of", lambda device: H100)
    if not torch.cuda.is_available():
        monkeypatch.setattr(tiling, "card_of", lambda d: card_of(d)._replace(multiprocessors=8))


@pytest.fixture
def whole(device):
    """Whole numbers, whose sums are exact in float32 in any order, and not in 16 bits."""
    return lambda *shape, dtype=torch.bfloat16: torch.randint(-5, 6, shape).to(device, dtype)


def tiled(kernels):
    return [k.get_kernel_source().count("tl.dot(") for k in kernels]


@pytest.mark.parametrize(
    "rows, count, length, dtype",
    [
        (5, 256, 256, torch.bfloat16),
        (32, 72, 1024, torch.float16),
        (33, 520, 128, torch.bfloat16),
        (100, 344, 192, torch.float16),
        (256, 24, 3072, torch.bfloat16),
    ],
)
@pytest.mark.parametrize("by_columns", [False, True])
def test_a_product_is_rounded_once_with_its_bias(rows, count, length, dtype, by_columns, whole):
    x, bias = whole(rows, length, dtype=dtype), whole(count, dtype=dtype)
    w = whole(length, count, dtype=dtype).t() if by_columns else whole(count, length, dtype=dtype)
    jitted = jit(F.linear, executors=["triton"])
    exact = F.linear(x.double(), w.double(), bias.double()).to(dtype)
    torch.testing.assert_close(jitted(x, w, bias), exact, rtol=0, atol=0)
    assert tiled(thunderlite.last_kernels(jitted)) == [1] and not left_to_torch(jitted)


def written_over(x, w, v):
    return x.copy_(x @ w)


def written_first(x, w, v):
    return x.add_(1) @ w


def weight_written_afterwards(x, w, v):
    y = x @ w
    w.mul_(2)
    return y


PROGRAMS = {
    "a residual and an activation": (lambda x, w, v: (x + x @ w).relu(), [1]),
    "a gate": (lambda x, w, v: (x @ w).relu() * (x @ v.t()), [2]),
    "siblings": (lambda x, w, v: (x @ w, x @ v, x @ w.t()), [3]),
    "four siblings": (lambda x, w, v: (x @ w, x @ v, x @ w.t(), x @ v.t()), [4]),
    "siblings of two widths": (lambda x, w, v: (x @ w, x @ torch.cat([w, v], 1)), [2]),
    "sums of two lengths": (lambda x, w, v: x @ w + x.repeat(1, 2) @ torch.cat([v, w]), [2]),
    "a chain": (lambda x, w, v: (x @ w).sign() @ v, [1, 1]),
    "computed rows": (lambda x, w, v: (x * 2) @ w, [0, 1]),
    "transposed rows": (lambda x, w, v: v[:, :40].t() @ w, [0, 1]),
    "one row many times": (lambda x, w, v: x[:1].expand(9, -1) @ w, [1]),
    "one column many times": (lambda x, w, v: x[:, :1].expand(-1, 256) @ w, [0, 1]),
    "a computed matrix": (lambda x, w, v: x @ (w * v[0] + v[:, :1]), [1]),
    "a constant matrix": (lambda x, w, v: x @ torch.ones_like(w), [1]),
    "a triangle": (lambda x, w, v: x @ w.tril(), [1]),
    "a gathered matrix": (lambda x, w, v: x @ w[v[0].long().abs()], [0, 1]),
    "a transposed result": (lambda x, w, v: (x @ w).t().contiguous(), [1]),
    "halves of a result": (lambda x, w, v: torch.mul(*(x @ w).chunk(2, 1)), [1, 0]),
    "a reduction of the result": (lambda x, w, v: (x @ w + x).amax(1), [1, 0]),
    "a reduction of columns": (lambda x, w, v: (x @ w).amax(0), [1, 0]),
    "a reduction beside it": (lambda x, w, v: x @ w + (x[:, :, None] * w).amax(1), [0, 1]),
    "results of two shapes": (
        lambda x, w, v: x @ w + (x[:20] @ torch.cat([w, v], 1)).view(40, 256),
        [1, 1],
    ),
    "a few rows beside it": (lambda x, w, v: x @ w + x[:1] @ v, [0, 1]),
    "rows that are overwritten": (written_over, [1, 0]),
    "rows that were just written": (written_first, [0, 1]),
    "a weight that is written afterwards": (weight_written_afterwards, [1, 0]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name, whole):
    fn, dots = PROGRAMS[name]
    kernels = check(fn, whole(40, 256), whole(256, 256), whole(256, 256), exact=True)
    assert sorted(tiled(kernels)) == sorted(dots)


def test_tensors_at_odd_addresses(whole):
    x, w = whole(9 * 256 + 8), whole(256 * 256 + 8)
    jitted = jit(torch.mm, executors=["triton"])
    for start in (0, 1):
        args = x[start:][: 9 * 256].view(9, 256), w[start:][: 256 * 256].view(256, 256)
        torch.testing.assert_close(jitted(*args), torch.mm(*args), rtol=0, atol=0)


def test_infinities_and_nans_stay_in_their_rows_and_columns(whole):
    x, w = whole(7, 256), whole(264, 256)
    x[6, 3], w[263, 5] = torch.nan, torch.inf
    check(F.linear, x, w, exact=True)


def test_gradients_under_autocast(whole, device):
    def step(wrap):
        x, w = (t.clone().requires_grad_() for t in given)
        with torch.autocast(torch.device(device).type, torch.bfloat16):
            y = (run := wrap(lambda x, w: F.linear(x, w).relu()))(x, w)
        y.backward(cotangent)
        return run, (y, x.grad, w.grad)

    given = whole(24, 256, dtype=torch.float32), whole(256, 256, dtype=torch.float32)
    cotangent = whole(24, 256)
    jitted, got = step(lambda fn: jit(fn, executors=["triton"]))
    torch.testing.assert_close(got, step(lambda fn: fn)[1], rtol=0, atol=0)
    assert 1 in tiled(thunderlite.last_kernels(jitted))


@torch.no_grad()
def test_int8_weights_are_widened_in_the_kernel(device):
    model, x = nn.Linear(256, 256).to(device, torch.bfloat16), torch.randn(16, 256)
    ours, plain = (
        jit(model, transforms=[Int8WeightOnly()], executors=[name]) for name in ("triton", "torch")
    )
    x = x.to(device, torch.bfloat16)
    torch.testing.assert_close(ours(x), plain(x), rtol=1.6e-2, atol=1e-2)
    assert tiled(thunderlite.last_kernels(ours)) == [1]


@torch.no_grad()
def test_an_encoder_layer_is_four_matmul_launches(device):
    config = transformers.BertConfig(
        hidden_size=256, intermediate_size=512, num_hidden_layers=1, num_attention_heads=4
    )
    exact = transformers.BertModel(config).encoder.layer[0].to(device).eval()
    x = torch.randn(1, 24, 256, device=device)
    want, model, x = exact(x), exact.bfloat16(), x.bfloat16()
    jitted = jit(model, executors=["triton"])
    assert (jitted(x) - want).norm() <= 1.1 * (model(x) - want).norm()
    assert [n for n in tiled(thunderlite.last_kernels(jitted)) if n] == [3, 1, 1, 1]


DECLINED = {
    "many rows": (MAX_TILED_ROWS + 1, 256, 256),
    "a large weight": (8, 2048, 4096),
    "a long sum": (8, 8192, 128),
    "a sum that ends within a step": (8, 264, 256),
    "much work": (256, 2048, 2048),
}


@pytest.mark.parametrize("name", DECLINED)
def test_cublas_keeps(name):
    m, k, n = DECLINED[name]
    assert ops.lower(*record(torch.mm, empty(m, k), empty(k, n)).bound_symbols) is None


def test_cublas_keeps_float32_and_other_cards(monkeypatch):
    def is_taken(dtype):
        (op,) = record(
            torch.mm, empty(8, 256, dtype=dtype), empty(256, 256, dtype=dtype)
        ).operators()
        return fuser.TritonExecutor().would_fuse(op)

    assert is_taken(torch.bfloat16) and not is_taken(torch.float32)
    monkeypatch.setattr(fuser, "card_of", lambda device: H100._replace(generation=8))
    assert not is_taken(torch.bfloat16)


def test_operands_are_loaded_ahead_into_shared_memory():
    def gated(x, w, v):
        return F.gelu(F.linear(x, w)) * F.linear(x, v)

    kernels = [*sources(gated, empty(128, 768), empty(3072, 768), empty(3072, 768))]
    kernels += sources(torch.mm, empty(8, 768), empty(768, 768))
    large, small = compiler.ptx_of(kernels)
    assert "wgmma.mma_async" in large and "mma.sync" in small
    assert all("cp.async.cg" in ptx and "ld.local" not in ptx for ptx in (large, small))
