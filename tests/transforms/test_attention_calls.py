import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import thunderlite
from tests.support import jit
from tests.transforms.attending import compare, kernel, lower, operators, qkv, repeated, tensors
from thunderlite.extend import OperatorExecutor
from thunderlite.transforms.attention import heads

attend = F.scaled_dot_product_attention
HALF = torch.bfloat16


def padding(device, *shape):
    mask = torch.rand(shape) < 0.7
    mask[..., 0] = True
    return mask.to(device)


def shared(q, k, v, mask=None, **options):
    return attend(q, repeated(k), repeated(v), mask, **options)


def interleaved(q, k, v):
    k, v = (t.transpose(1, 2).repeat_interleave(2, dim=2).transpose(1, 2) for t in (k, v))
    return attend(q, k, v, is_causal=True)


@pytest.mark.parametrize("fn", [shared, interleaved])
def test_grouped_heads_are_not_copied(fn, device):
    assert kernel(compare(fn, *qkv(device, groups=2, dtype=HALF, grad=True)))["key"].shape[1] == 2


def test_grouped_heads_of_one_token_under_a_mask_and_autocast(device):
    def fn(*args):
        with torch.autocast(device, HALF):
            return shared(*args)

    args = *qkv(device, groups=2, queries=1, keys=16), padding(device, 2, 1, 1, 16)
    assert kernel(compare(fn, *args))["key"].shape[1] == 2


@pytest.mark.parametrize("shape", [(2, 1, 1, 16), (3, 16), (2, 4, 1, 16), (1, 4, 3, 16)])
def test_groups_fold_into_the_queries(shape, device, monkeypatch):
    monkeypatch.setattr(heads, "attend_in_groups", lambda *args, **kwargs: 1 / 0)
    dtype = HALF if shape[0] == 2 else torch.float32
    args = qkv(device, groups=2, queries=3, keys=16, dtype=dtype, grad=shape == (3, 16))
    assert kernel(compare(shared, *args, padding(device, *shape)))["query"].shape == (2, 2, 6, 8)


def test_a_folded_result_is_no_view(device, monkeypatch):
    monkeypatch.setattr(heads, "attend_in_groups", lambda *args, **kwargs: 1 / 0)
    jitted = jit(shared, executors=["triton"])
    assert jitted(*qkv(device, groups=2, queries=1, keys=16))._base is None
    assert kernel(jitted)["query"].shape == (2, 2, 2, 8)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("groups", [2, 4])
def test_values_of_another_length_than_the_keys_are_refused(groups, dynamic, device):
    def fn(q, k, v):
        return (shared if groups == 2 else attend)(q, k, v, torch.zeros(q.shape[2], k.shape[2]))

    jitted = jit(fn, executors=["triton"], dynamic=dynamic)
    q, k, v = qkv("cpu", groups=groups, keys=7)
    # Beside a GPU, Triton fuses nothing on the CPU, and so the call is not rewritten.
    assert (kernel(compare(fn, q, k, v, jitted=jitted))["mask"] is None) == (device == "cpu")
    for run in (fn, jitted):
        with pytest.raises(RuntimeError, match="size"):
            run(q, k, v[:, :, :5].contiguous())


def tiled(q, k, v):
    k, v = (t[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2) for t in (k, v))
    return attend(q, k, v)


def changed_since(q, k, v):
    keys = repeated(k)
    k.add_(k)
    return attend(q, keys, repeated(v))


def copy_changed(q, k, v):
    keys = repeated(k)
    keys[:, 0] = 1
    return attend(q, keys, repeated(v))


@pytest.mark.parametrize("fn", [tiled, changed_since, copy_changed])
def test_other_copies_stay(fn, device):
    assert kernel(compare(fn, *qkv(device, groups=2, dtype=HALF)))["key"].shape[1] == 4


def test_a_hook_on_the_copy_sees_its_gradient(device):
    def fn(q, k, v):
        keys = repeated(k)
        keys.register_hook(lambda grad: grad * 2)
        return attend(q, keys, repeated(v))

    compare(fn, *qkv(device, groups=2, dtype=HALF, grad=True))


def positions(q, k):
    rows, columns = (torch.arange(t.shape[2], device=q.device) for t in (q, k))
    return rows[:, None], columns[None]


def filled_in_place(q, k):
    bias = torch.zeros(q.shape[2], k.shape[2], device=q.device)
    return bias.masked_fill_(lower(q, k).logical_not(), -math.inf)


def changed_through_a_view(q, k):
    mask = lower(q, k)
    mask[0] = True
    return mask


def full(q, k, value):
    return q.new_full((q.shape[2], k.shape[2]), value)


def shifted_by_batch_and_head(q, k):
    rows, columns = positions(q, k)
    batches, heads = (torch.arange(n, device=q.device) for n in q.shape[:2])
    return rows + heads[:, None, None] >= columns + batches[:, None, None, None]


CAUSAL = [
    lower,
    filled_in_place,
    lambda q, k: torch.ge(*positions(q, k))[None, None].expand(2, 1, -1, -1),
    lambda q, k: ~torch.lt(*positions(q, k)),
    lambda q, k: full(q, k, -math.inf).triu(1),
    lambda q, k: (1 - lower(q, k).float()) * torch.finfo(torch.float32).min,
    lambda q, k: (torch.sub(*positions(q, k)) < 6) & lower(q, k),
    lambda q, k: q.new_ones(9, 9).triu().t()[2:8, 2:8] != 0,
]
OPEN = [
    lambda q, k: q.new_zeros(2, 1, 1, k.shape[2]),
    lambda q, k: positions(q, k)[1] <= positions(q, k)[0] + 5,
]
NEITHER = [
    changed_through_a_view,
    shifted_by_batch_and_head,
    lambda q, k: lower(q, k) | q.new_ones(2, 4).triu(1).bool()[:, :, None, None],
    lambda q, k: lower(q, k).t(),
    lambda q, k: lower(q, k).float(),
    lambda q, k: full(q, k, -math.inf).triu(2),
    lambda q, k: full(q, k, -5).triu(1),
    lambda q, k: torch.where(lower(q, k), full(q, k, 0).half(), q.new_full((), -1e5).expand(6, 6)),
    lambda q, k: (torch.sub(*positions(q, k)) < 5) & lower(q, k),
    lambda q, k: positions(q, k)[1] <= positions(q, k)[0] + 4,
    lambda q, k: q.new_ones(9, 9).tril()[3:9, 2:8] != 0,
    lambda q, k: q.new_ones(6, 6).tril().bool()[:2].view(2, 1, 1, 6),
    lambda q, k: lower(q, k) | (q[0, 0, :, :6] > 0),
]


@pytest.mark.parametrize("build", [*CAUSAL, *OPEN, *NEITHER])
def test_a_mask_goes_only_if_the_trace_tells_its_values(build, device):
    args = kernel(compare(lambda q, k, v: attend(q, k, v, build(q, k).contiguous()), *qkv(device)))
    assert (args["mask"] is not None, args["is_causal"]) == (build in NEITHER, build in CAUSAL)


@pytest.mark.parametrize("scale", [-0.5, 0.0, 1e-50])
def test_a_mask_stays_unless_the_scale_is_positive(scale, device):
    jitted = compare(lambda q, k, v: attend(q, k, v, lower(q, k), scale=scale), *qkv(device))
    assert kernel(jitted)["mask"] is not None


def test_a_callers_mask_is_read_on_each_call(device):
    q, k, v = qkv(device)
    jitted = compare(attend_to := lambda *args: attend(*args), q, k, v, lower(q, k))
    compare(attend_to, q, k, v, padding(device, 6, 6), jitted=jitted)


class Zeros(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.zeros_like(x)

    @staticmethod
    def backward(ctx, grad):
        return grad


def test_a_constant_mask_that_takes_a_gradient_stays(device):
    def fn(q, k, v, bias):
        return (q @ k.mT + Zeros.apply(bias)).softmax(-1) @ v

    compare(fn, *qkv(device, grad=True), *tensors((6, 6), device=device, grad=True))


def test_symbolic_sizes(device):
    def fn(q, k, v):
        return shared(q, k, v, torch.ge(*positions(q, k)))

    jitted = jit(fn, executors=["triton"], dynamic=True)
    for length in (5, 7, 11):
        args = qkv(device, groups=2, queries=length, keys=length, dtype=HALF, grad=True)
        found = kernel(compare(fn, *args, jitted=jitted))
        assert found["is_causal"] and found["mask"] is None
    assert thunderlite.cache_hits(jitted)


def test_layers_share_one_converted_mask(device):
    def fn(q, k, v, mask):
        return attend(attend(q, k, v, mask), k, v, mask)

    last = thunderlite.last_traces(compare(fn, *qkv(device), padding(device, 2, 1, 6, 6)))[-1]
    assert [op.sym.name for op in last.operators()].count("where") == 1


def test_the_users_choices_stand(device):
    def fn(q, k, v):
        return shared(q, k, v, lower(q, k))

    def scoped(*args):
        with sdpa_kernel(SDPBackend.MATH):
            return fn(*args)

    args, calls = qkv(device, groups=2), []
    assert kernel(compare(scoped, *args)) is None
    with sdpa_kernel(SDPBackend.MATH):
        assert kernel(compare(fn, *args)) is None
    executor = OperatorExecutor("attention")
    executor.register_operator("mine", fn=lambda *a: calls.append(a) or attend(*a), replaces=attend)
    jit(fn, executors=[executor, "triton"])(*args)
    assert calls[-1][1].shape[1] == 4 and calls[-1][3].dtype is torch.bool


def test_without_a_fuser_nothing_changes(device):
    def fn(q, k, v):
        x = shared(q, k, v, lower(q, k))
        return (x @ q.mT).softmax(-1) @ q

    args = tensors((2, 4, 6, 8), (2, 2, 6, 8), (2, 2, 6, 8), device=device)
    jitted = jit(fn, executors=[])
    assert torch.equal(jitted(*args), fn(*args))
    assert not kernel(jitted)["is_causal"] and "_softmax" in {
        op.sym.name for op in operators(jitted)
    }


def test_a_growing_cache_needs_no_plan_for_each_length(device):
    def fn(q, k, v):
        return attend(q, k, v, enable_gqa=True)

    jitted = jit(fn, executors=["triton"])
    for length in (4, 5, 6):
        compare(fn, *qkv(device, groups=2, queries=1, keys=length, dtype=HALF), jitted=jitted)
    assert kernel(jitted) and not any("cudnn" in op.sym.name for op in operators(jitted))
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_copy_that_raises_does_so_as_in_eager(device):
    def fn(q, k, v):
        return attend(q, k, v)[0].clone(memory_format=torch.channels_last)

    with pytest.raises(RuntimeError, match="rank 4"):
        jit(fn, executors=["triton"])(*qkv(device))
