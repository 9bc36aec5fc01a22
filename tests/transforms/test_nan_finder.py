"""`NaNFinder` says the same with and without fused kernels."""

import functools

import pytest
import torch
import torch.nn.functional as F

import thunderlite
from tests.support import assert_same, jit, verify_all
from tests.transforms.hooks import After
from thunderlite.ir import Level, Symbol
from thunderlite.transforms import NaNFinder


@pytest.fixture(params=[[], ["triton"]], ids=["torch", "triton"])
def finding(request):
    # Without fullgraph, so that an eager run would get the chance to hide the error.
    return functools.partial(thunderlite.jit, executors=request.param, transforms=[NaNFinder()])


@pytest.fixture
def x(device):
    return torch.tensor([-1.0, 0.0, 2.0], device=device)


def found(pattern):
    return pytest.raises(FloatingPointError, match=f"(?s){pattern}")


def test_the_operator_in_the_middle_of_a_kernel(finding, x):
    def fn(x):
        y = x * 2
        z = torch.log(y)
        return z.exp().sum()

    jitted = finding(fn)
    assert_same(jitted(x + 2), fn(x + 2))
    verify_all(jitted)
    line = fn.__code__.co_firstlineno + 2
    with found(rf"^`log` gave a NaN in the forward. Its inputs are finite.*line {line}, in fn"):
        jitted(x)
    assert_same(jitted(x + 3), fn(x + 3))
    assert thunderlite.cache_misses(jitted) == 1


def test_the_same_kernels_run(x):
    plain, watched = (
        jit(lambda x: (x * 2).exp().sum(), executors=["triton"], transforms=transforms)
        for transforms in ([], [NaNFinder()])
    )
    assert_same(watched(x), plain(x))
    sources = [
        [k.get_kernel_source() for k in thunderlite.last_kernels(j)] for j in (plain, watched)
    ]
    assert sources[0] == sources[1] != []


def test_it_names_the_call_that_the_user_wrote(finding, x):
    with found(r"^`softmax` gave a NaN in the forward.*softmax\(0\)"):
        finding(lambda x: (x - torch.inf).softmax(0) + 1)(x)
    with found("^`linear` .* holds an infinity"):
        finding(lambda x: F.linear(x.abs(), 1 / x[None]).tanh())(x.requires_grad_())


@pytest.mark.parametrize("is_inside", [False, True])
def test_the_backward(finding, x, is_inside):
    def fn(x):
        y = x.sqrt()
        y = torch.where(x > 0, y, 0)
        loss = y.sum()
        return loss.backward() if is_inside else loss

    x.requires_grad_()
    result = None if is_inside else finding(fn)(x)
    with found(r"in the backward of `sqrt`.*y = x.sqrt\(\)"):
        finding(fn)(x) if is_inside else result.backward()
    assert x.grad is None


def test_a_nan_that_goes_nowhere_is_no_fault(finding, x):
    def fn(x):
        buffer = torch.empty_like(x)
        buffer[:1], buffer[1:] = 1, x.detach()[1:]
        return (
            x.detach().log().nan_to_num(0, 0, 0) + (x * 0).norm() + x.pow(x.detach() * 0) + buffer
        )

    ours, theirs = x.clone().requires_grad_(), x.clone().requires_grad_()
    (result := finding(fn)(ours)).sum().backward()
    fn(theirs).sum().backward()
    assert_same((result, ours.grad), (fn(theirs), theirs.grad))


def test_a_masked_nan_does_not_take_the_blame(finding, x):
    with found("^`acos`"):
        finding(lambda x: x.log().nan_to_num() + x.acos())(x)


def test_a_nan_from_the_caller(finding, x):
    with found("^`cos` .* given a NaN, in data"):
        finding(lambda data: data[:2].cos() * 2)(x.log())


def test_writes_in_place(finding, x):
    def fn(cache, x):
        cache[0].copy_(x).sqrt_()

    jitted, cache = finding(fn), torch.full((2, 3), torch.nan, device=x.device)
    jitted(cache, x.abs())
    with found("^`sqrt_` .* finite"):
        jitted(cache, x)
    with found("^`log_` .* finite"):
        finding(lambda x: x.mul_(2).log_().cumsum_(0))(x)


def test_before_a_branch_and_after_a_lookup(finding, x):
    def fn(x, index):
        return x + 1 if x[index].log().sum() > 0 else x

    jitted, index = finding(fn), torch.tensor([0], device=x.device)
    for _ in range(2):
        with found("^`log`"):
            jitted(x, index)
    assert_same(jitted(x + 5, index), x + 6)


def test_a_nan_that_ends_in_an_index_is_found_and_a_test_for_one_is_fine(finding, x):
    with found("^`log`"):
        finding(lambda x: x.log().argmax() == 1)(x)
    assert finding(lambda x: x.log().isnan().sum() + x.log().isfinite().sum())(x) == 2


def test_finding_draws_no_numbers(finding, x):
    def fn(x):
        return F.dropout(x.expand(8, 3), 0.5) > 0

    outcomes = []
    for jitted in (finding(fn), finding(fn, transforms=[])):
        torch.manual_seed(0)
        outcomes.append((jitted(x), torch.rand(1, device=x.device)))
    assert_same(*outcomes)


def test_a_kernel_that_is_at_fault_itself(x):
    def spoil(trace):
        faulty = Symbol("faulty_kernel", lambda x: (x * torch.nan,), Level.FUSION)
        return trace.replace(bound_symbols=[s.replace(sym=faulty) for s in trace.bound_symbols])

    with found("^The kernel `faulty_kernel`"):
        jit(torch.sin, executors=["triton"], transforms=[After(spoil), NaNFinder()])(x)


def test_counting_bytes_finds_nothing(x):
    def fn(x):
        x.log().sum().backward()

    jitted = jit(fn, transforms=[NaNFinder()])
    x.requires_grad_()
    assert thunderlite.count_bytes(jitted, x).total == thunderlite.count_bytes(fn, x).total
