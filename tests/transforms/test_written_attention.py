import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

import thunderlite
from tests.support import jit
from tests.transforms.attending import compare, kernel, lower, operators, qkv, repeated, tensors
from thunderlite.extend import OperatorExecutor


def is_fused(jitted):
    has_softmax = any(op.sym.name == "_softmax" for op in operators(jitted))
    assert has_softmax == (kernel(jitted) is None)
    return not has_softmax


def plain(q, k, v):
    return (q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])).softmax(-1) @ v


def causal(q, k, v):
    scores = (q @ k.mT * 0.3).masked_fill(~lower(q, k), -math.inf)
    weights = F.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype)
    return F.dropout(weights, 0.5, training=False) @ v


def by_einsum(q, k, v):
    scores = torch.einsum("bhid,bhjd->bhij", q * 0.3, k)
    return torch.einsum("bhij,bhjd->bihd", scores.softmax(3), v)


def by_bmm(q, k, v):
    q, k, v = (t.flatten(0, 1) for t in (q, k, v))
    scores = torch.baddbmm(q.new_empty(1), q, k.mT, beta=0, alpha=0.3)
    return torch.bmm(scores.softmax(-1), v)


def in_place(q, k, v):
    scores = q @ k.mT
    scores.masked_fill_(~lower(q, k), -1e9)
    scores /= torch.tensor(8.0).sqrt()
    return (scores.softmax(-1) @ v).mul_(2)


def in_a_checkpoint(q, k, v):
    return checkpoint(causal, q, k, v, use_reentrant=False)


def unaligned(q, k, v):
    return plain(*(F.pad(t, (1, 2))[..., 1:9] for t in (q, k, v)))


@pytest.mark.parametrize(
    "fn", [plain, causal, by_einsum, by_bmm, in_place, in_a_checkpoint, unaligned]
)
def test_spellings(fn, device):
    jitted = compare(fn, *qkv(device, grad=True))
    assert is_fused(jitted) and kernel(jitted)["mask"] is None


def test_grouped_heads_under_autocast(device):
    def fn(q, k, v):
        with torch.autocast(device, torch.bfloat16):
            return causal(q, repeated(k), repeated(v))

    found = kernel(compare(fn, *qkv(device, groups=2, grad=True)))
    assert found["is_causal"] and found["key"].shape[1] == 2


def test_casts_within_a_product_take_gradients(device):
    jitted = jit(torch.autocast(device, torch.bfloat16)(by_bmm), executors=["triton"])
    q, k, v = qkv(device, grad=True)
    (first,) = torch.autograd.grad(jitted(q, k, v).square().sum(), q, create_graph=True)
    assert torch.autograd.grad(first.sum(), k)[0].any() and is_fused(jitted)


def with_a_hidden_row(device):
    seen = torch.rand(2, 1, 6, 6) < 0.6
    seen[..., 0], seen[1, 0, 2] = True, False
    return seen.to(device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("is_infinite", [False, True])
def test_hidden_rows_keep_eagers_values(is_infinite, dtype, device):
    fill = -math.inf if is_infinite else torch.finfo(dtype).min

    def filled(q, k, v, seen):
        return (q @ k.mT * 0.3).masked_fill(~seen, fill).softmax(-1) @ v

    def added(q, k, v, bias):
        return (q @ k.mT * 0.3 + bias).softmax(-1) @ v

    seen, args = with_a_hidden_row(device), qkv(device, dtype=dtype, grad=True)
    assert is_fused(compare(filled, *args, seen))
    bias = torch.randn(2, 4, 6, 6).to(device, dtype).masked_fill(~seen, fill)
    with torch.no_grad():
        assert is_fused(compare(added, *args, bias))


@pytest.mark.parametrize("bias", [-1e7, 1e7, -1e10])
def test_an_added_mask_swallows_scores_only_where_eagers_sum_does(bias, device):
    def added(q, k, v, bias):
        return (q @ k.mT + bias).softmax(-1) @ v

    def also_filled(q, k, v, bias, seen):
        return (q @ k.mT + bias).masked_fill(~seen, -2e7).softmax(-1) @ v

    # Float32 holds whole numbers beside 1e7.
    q, k, v = qkv(device)
    args = q.round(), k.round(), v, torch.full((6, 6), bias, device=device)
    assert is_fused(compare(added, *args))
    compare(also_filled, *args, with_a_hidden_row(device))


def test_an_operand_that_beta_ignores_gets_its_zeros(device):
    def fn(q, k, v, ignored):
        return torch.baddbmm(ignored, q[0], k[0].mT, beta=0).softmax(-1) @ v[0]

    args = *qkv(device, grad=True), *tensors((4, 6, 6), device=device, grad=True)
    compare(fn, *args)
    with torch.no_grad():
        assert is_fused(compare(fn, *args))


def test_a_fill_that_overflows_gives_nan(device):
    def fn(q, k, v, seen):
        return (
            torch.where(seen, q @ k.mT * 0.3, torch.full((), -1e9, device=device)).softmax(-1) @ v
        )

    compare(fn, *qkv(device, dtype=torch.float16), with_a_hidden_row(device))


def test_masks_on_scores_of_two_shapes(device):
    def fn(q, k, v, slopes, seen):
        scores = slopes.baddbmm(q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.3).view(2, 4, 6, 6)
        return scores.masked_fill(~seen, -1e9).softmax(-1) @ v

    args = *qkv(device), *tensors((8, 1, 6), device=device), with_a_hidden_row(device)
    assert is_fused(compare(fn, *args))


def test_an_added_mask_stays_if_gradients_are_taken(device):
    def fn(q, k, v, bias):
        return (q @ k.mT + bias).softmax(-1) @ v

    bias = torch.where(with_a_hidden_row(device), 0, torch.finfo(torch.float32).min)
    assert not is_fused(compare(fn, *qkv(device, grad=True), bias))


def copied_into_views(x):
    buffer = torch.zeros(x.shape, device=x.device)
    buffer[:1].copy_(x[:1])
    return buffer


def added_under_a_view(x):
    buffer = torch.zeros(x.shape, device=x.device)
    view = buffer.view(x.shape)
    buffer.add_(x)
    return view


@pytest.mark.parametrize("through", [copied_into_views, added_under_a_view])
def test_gradients_that_come_through_a_write_to_an_alias(through, device):
    def scaled(q, k, v):
        return plain(through(q), k, v).mul_(2)

    def biased(q, k, v, bias):
        return (q @ k.mT + through(bias)).softmax(-1) @ v

    q, k, v = qkv(device)
    assert not is_fused(compare(biased, q, k, v, *tensors((6, 6), device=device, grad=True)))
    assert is_fused(compare(scaled, q.requires_grad_(), k, v))


def weights_used(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v + weights[..., :1]


def changed_since(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ q.mul_(2)


def changed_through_a_view(q, k, v):
    scores = q @ k.mT
    scores[..., 0] = 0
    return scores.softmax(-1) @ v


@pytest.mark.parametrize(
    "fn",
    [
        weights_used,
        changed_since,
        changed_through_a_view,
        lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
        lambda q, k, v: (q @ k.mT).mT.softmax(-1) @ v,
        lambda q, k, v: (q @ k.mT).softmax(-1).transpose(0, 1) @ v.transpose(0, 1),
        lambda q, k, v: (q @ k.mT).view(2, 4, 3, 12).softmax(-1).view(2, 4, 6, 6) @ v,
        lambda q, k, v: (q @ k.mT * -0.5).softmax(-1) @ v,
        lambda q, k, v: (q @ k.mT * 1e-50).masked_fill(~lower(q, k), -math.inf).softmax(-1) @ v,
        lambda q, k, v: (q @ k.mT).masked_fill(~lower(q, k), -3).softmax(-1) @ v,
        lambda q, k, v: F.dropout((q @ k.mT).softmax(-1), 1.0) @ v,
    ],
)
def test_what_only_looks_like_attention(fn, device):
    assert not is_fused(compare(fn, *qkv(device)))


def test_a_hook_on_the_weights_runs(device):
    def fn(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        weights.register_hook(lambda grad: grad * 2)
        return weights @ v

    assert not is_fused(compare(fn, *qkv(device, grad=True)))


def test_the_result_is_no_view(device):
    def hooked(q, k, v):
        result = by_bmm(q, k, v)
        result.register_hook(lambda grad: grad * 2)
        return result.mul_(3)

    assert is_fused(compare(hooked, *qkv(device, grad=True)))
    assert jit(by_bmm, executors=["triton"])(*qkv(device))._base is None


def test_an_executor_keeps_the_call_that_it_claims(device):
    executor = OperatorExecutor("softmax")
    executor.register_operator("mine", fn=lambda x, dim: x * 0, replaces=torch.Tensor.softmax)
    assert not jit(plain, executors=[executor, "triton"])(*qkv(device)).any()


def test_second_derivatives_and_batched_gradients(device):
    def fn(q, k, v, seen):
        x = causal(q, repeated(k), repeated(v)).tanh()
        return torch.where(seen, x @ q.mT, -1e9).softmax(-1) @ q

    def derivatives(fn):
        result = fn(*args, seen)
        batched = torch.autograd.grad(
            result, args, cotangents, retain_graph=True, is_grads_batched=True
        )
        first = torch.autograd.grad(result.square().sum(), args, create_graph=True)
        return batched, first, torch.autograd.grad(sum(g.sin().sum() for g in first), args)

    args = [(t * 0.5).requires_grad_() for t in qkv(device, groups=2)]
    seen, (cotangents,) = with_a_hidden_row(device), tensors((2, 2, 4, 6, 8), device=device)
    jitted = jit(fn, executors=["triton"])
    torch.testing.assert_close(derivatives(jitted), derivatives(fn))
    assert is_fused(jitted)


def test_symbolic_sizes(device):
    jitted = jit(causal, executors=["triton"])
    for length in (3, 5, 7, 1):
        args = qkv(device, queries=length, keys=length, grad=length > 1)
        assert is_fused(compare(causal, *args, jitted=jitted))
    assert thunderlite.cache_hits(jitted)


# With one key, the gradients of the query and the key are zero, which gives rounding no scale.
@pytest.mark.parametrize(("keys", "grad"), [(1, False), (6, True)])
def test_one_row_with_an_odd_stride(keys, grad, device):
    def odd(t):
        return t.as_strided(t.shape, (32, 8, 1, 1)) if t.shape[2] == 1 else t

    def fn(q, k, v):
        return plain(odd(q), odd(k), odd(v))

    found = kernel(compare(fn, *qkv(device, queries=1, keys=keys, grad=grad)))
    assert all(found[name].strides[2] % 4 == 0 for name in ("query", "key", "value"))


def test_the_eager_attention_of_transformers(device):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 16}
    config = transformers.LlamaConfig(
        num_attention_heads=4, num_key_value_heads=2, attn_implementation="eager", **sizes
    )
    model, ids = transformers.LlamaModel(config).to(device), torch.randint(16, (2, 6)).to(device)
    jitted = jit(model, executors=["triton"])
    got, want = (m(ids, use_cache=False).last_hidden_state for m in (jitted, model))
    torch.testing.assert_close(got, want)
    assert is_fused(jitted) and kernel(jitted)["is_causal"]
