import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import thunderlite
from tests.support import jit
from tests.transforms.attending import compare, operators, outcome, qkv, tensors
from thunderlite.transforms.attention import math_kernel

HALF = torch.bfloat16


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch, device):
    """Only a GPU has a product of two dtypes, so the CPU is given one."""
    monkeypatch.setattr(math_kernel, "LEAST_PRODUCTS", 1)
    with torch.library._scoped_library("aten", "IMPL") as library:
        if device == "cpu":
            monkeypatch.setattr(math_kernel, "has_tensor_cores", lambda device: True)
            library.impl("bmm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")
        yield


def biased(q, k, v, bias, **options):
    """With the heads innermost, as a table of relative positions gives them."""
    return F.scaled_dot_product_attention(q, k, v, bias.permute(2, 0, 1)[None], **options)


def arguments(device, dtype=HALF, **options):
    bias = tensors((6, 6, 4), device=device, dtype=dtype, grad=True)
    return [*qkv(device, dtype=dtype, grad=True, **options), *bias]


def operand_dtypes(ops):
    return {op.args[0].dtype for op in ops if op.sym.name.endswith("bmm")}


@pytest.mark.parametrize("options", [{}, {"scale": 1.0}, {"scale": 0.3}, {"enable_gqa": True}])
def test_no_product_is_left_in_float32(options, device):
    args = arguments(device, groups=2 if "enable_gqa" in options else 4)
    jitted = compare(lambda *args: biased(*args, **options), *args)
    assert operand_dtypes(operators(jitted)) == {HALF}
    assert operand_dtypes(thunderlite.last_backward_traces(jitted)[0].operators()) == {HALF}
    assert thunderlite.last_kernels(jitted)


def test_large_scores_are_not_rounded(device):
    q, k, v, bias = arguments(device)
    # Scores near 1,000 that differ by about one.
    q, k = (torch.cat([t.detach(), torch.full_like(t, 20)], -1) for t in (q, k))
    assert operand_dtypes(operators(compare(biased, q, k, v, bias))) == {HALF}


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(HALF).min])
def test_a_hidden_row_has_eagers_result_and_gradients(fill, device):
    args = arguments(device)
    args[3].data[2] = fill
    assert operand_dtypes(operators(compare(biased, *args))) == {HALF}


def test_check_takes_the_rounding_for_no_fault(device):
    assert thunderlite.check(jit(biased, executors=["triton"]), *arguments(device))


def test_without_gradients(device):
    args = [t.detach() for t in arguments(device)]

    def fn(q, k, v, bias):
        # Five dimensions, which no fused kernel takes.
        return F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)

    assert operand_dtypes(operators(compare(fn, *args))) == {HALF}


def test_under_autocast_in_a_checkpoint_with_symbolic_sizes(device):
    def fn(*args):
        with torch.autocast(device, HALF):
            return checkpoint(biased, *args, scale=0.5, use_reentrant=False)

    jitted = compare(fn, *arguments(device, torch.float32), dynamic=True)
    assert operand_dtypes(operators(jitted)) == {HALF}


def test_dropout_hides_the_same_weights_in_the_backward(device):
    q, k, _, bias = arguments(device)
    v = torch.eye(6, dtype=HALF, device=device).expand(2, 4, 6, 6).clone().requires_grad_()
    jitted = jit(lambda *args: biased(*args, dropout_p=0.5), executors=["triton"])
    weights = jitted(q, k, v, bias)
    assert operand_dtypes(operators(jitted)) == {HALF}
    assert 0.3 < (weights == 0).float().mean() < 0.7
    assert torch.equal(torch.autograd.grad(weights, v, v.detach())[0], weights.mT)


def test_second_derivatives(device):
    def second(fn):
        def run(*args):
            first = torch.autograd.grad(fn(*args).float().square().sum(), args, create_graph=True)
            return first[0]

        return outcome(run, arguments)

    arguments = [*qkv(device, dtype=HALF, grad=True)]
    arguments += tensors((6, 6, 4), device=device, dtype=HALF, grad=True)
    jitted = jit(biased, executors=["triton"])
    for got, want in zip(second(jitted), second(biased), strict=True):
        assert (got - want).float().norm() < 0.03 * want.float().norm()
    assert operand_dtypes(operators(jitted)) == {HALF}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_dtypes_stay(dtype, device):
    assert operand_dtypes(operators(compare(biased, *arguments(device, dtype)))) == {torch.float32}


def test_the_math_kernel_stays_exact_for_whoever_asks_for_it(device):
    def scoped(*args):
        with sdpa_kernel(SDPBackend.MATH):
            return biased(*args)

    assert operand_dtypes(operators(compare(scoped, *arguments(device)))) == {torch.float32}
    with sdpa_kernel(SDPBackend.MATH):
        assert operand_dtypes(operators(compare(biased, *arguments(device)))) == {torch.float32}
