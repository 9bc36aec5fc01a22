"""What the first pass of a split kernel stores for the last."""

import pytest
import torch
import torch.nn.functional as F

import thunderlite
from tests.support import assert_same, jit
from tests.triton_executor.checking import check
from thunderlite.fusion import splitting


def centered(g, x, dim):
    return (g - (g * x).sum(dim, keepdim=True)) * x


def returned(a, b, c, x, dim):
    return (g := (a + b) * c), centered(g, x, dim)


def unseen(a, b, c, x, dim):
    return centered((a + b) * c * a.flip(dim), x, dim)


def written_back(a, b, c, x, dim):
    g = (a + b) * c
    result = centered(g, x, dim) + a
    a.copy_(g)
    return result


def cheap(a, b, c, x, dim):
    return centered(a * 2, x, dim)


@pytest.mark.parametrize("dim, shape", [(0, (300, 8)), (0, (300, 5)), (1, (2, 1000))])
@pytest.mark.parametrize("fn", [returned, unseen, written_back, cheap])
def test_results_are_eagers(fn, dim, shape, monkeypatch, device):
    monkeypatch.setattr(splitting, "SMALL", 0)
    monkeypatch.setattr(splitting, "part_count", lambda nest: 1 if nest.part else 2)
    check(
        fn, *torch.randint(-2, 3, (4, *shape)).to(device, torch.float32).unbind(), dim, exact=True
    )


@pytest.mark.parametrize("fn, passes", [(returned, 8), (cheap, 5)])
def test_passes_over_memory(fn, passes):
    tensors = [torch.empty(1 << 18, 64, dtype=torch.bfloat16) for _ in range(4)]
    assert thunderlite.count_bytes(fn, *tensors, 0).total // tensors[0].nbytes == passes


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_max_pooling_saves_a_byte_for_each_window(layout, device):
    def fn(x):
        return F.max_pool2d(x, 3, 2, 1)

    x = torch.randn(2, 4, 9, 8, device=device).contiguous(memory_format=layout).requires_grad_()
    jitted = jit(fn, executors=["triton"])
    assert_same(*(torch.autograd.grad(f(x).square().sum(), x) for f in (jitted, fn)))
    saved = [
        p for p in thunderlite.last_traces(jitted)[-1].output[1] if not p.dtype.is_floating_point
    ]
    assert [(p.dtype, p.strides) for p in saved] == [(torch.uint8, fn(x).stride())]
