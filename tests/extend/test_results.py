"""What an operator returns is made to fit the trace, or refused with the user's line."""

import pytest
import torch
import torch.nn.functional as F

import thunderlite
from tests.extend.checking import Counting, executors_of
from tests.support import assert_same, check, jit
from thunderlite.extend import FusionExecutor


@pytest.mark.parametrize(
    "mine, message",
    [
        (lambda x: x[:1].relu(), r"shape \[1, 3\] for its result, where \[2, 3\] is due"),
        (lambda x: x.relu().double(), "torch.float64 for its result, where torch.float32 is due"),
        (lambda x: x.relu().to("meta"), "on meta for its result"),
        (lambda x: None, "NoneType for its result, where a tensor is due"),
        (lambda x: (x.relu(),), "tuple for its result"),
        (lambda x: x.relu_(), "changed an argument in place"),
    ],
)
def test_a_wrong_result_is_refused(mine, message):
    jitted = jit(lambda x: torch.relu(x + 1) * x, executors=[Counting(torch.relu, mine)])
    with pytest.raises(
        RuntimeError, match=f"(?s)'my_op' of the executor 'mine'.*{message}"
    ) as info:
        jitted(torch.randn(2, 3))
    assert "torch.relu(x + 1) * x" in str(info.value)


def test_a_wrong_number_of_results_is_refused():
    executor = Counting(torch.sort, lambda x: [x.sort().values])
    with pytest.raises(RuntimeError, match="1 values for its result, where 2 values are due"):
        jit(lambda x: torch.sort(x), executors=[executor])(torch.randn(3))


def test_a_wrong_size_from_data_is_refused():
    jitted = jit(lambda x: torch.relu(x[x > 0]), executors=[Counting(torch.relu, lambda x: x[1:])])
    with pytest.raises(
        thunderlite.CaptureError, match=r"shape \[3\] for its result, where \[4\] is due"
    ):
        jitted(torch.ones(4))


@pytest.mark.parametrize(
    "mine",
    [
        lambda x: x.t().contiguous().relu().t(),
        lambda x: x.relu().contiguous(),
        lambda x: torch.cat([x, x.relu()], 1)[:, x.shape[1] :],
    ],
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_other_strides_become_eagers(mine, is_transposed, device):
    def fn(x):
        y = torch.relu(x.t() if is_transposed else x)
        return y, (y.t() if is_transposed else y).view(-1) + 1

    x = torch.randn(2, 3, device=device)
    jitted = check(fn, x, executors=[Counting(torch.relu, mine), "triton"])
    assert jitted(x)[0].stride() == fn(x)[0].stride()


def test_an_argument_that_is_handed_back_is_copied():
    executor = Counting(torch.abs, lambda x: x)
    check(lambda x: torch.abs(x).add_(1), torch.rand(3), executors=[executor])
    assert executor.calls == 2


def test_a_write_in_place_may_return_the_new_values():
    def fn(x):
        F.silu(x[1:], inplace=True)
        x += 1
        return x * 2

    silu = Counting(F.silu, lambda x, inplace: F.silu(x))
    add = Counting(torch.Tensor.add_, name="add")
    check(fn, torch.randn(3), executors=[silu, add])
    assert (silu.calls, add.calls) == (2, 2)


def test_autograd_learns_of_a_kernels_write():
    executor = Counting(torch.Tensor.neg_, lambda x: (x.data.neg_(), None)[1])
    x, weight = torch.randn(3), torch.randn(3, requires_grad=True)
    loss = (x * weight).sum()
    jit(lambda x: x.neg_(), executors=[executor])(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_view_must_stay_one():
    executor = Counting(torch.t, lambda x: x.t().clone())
    with pytest.raises(RuntimeError, match="where a view of its argument"):
        jit(lambda x: torch.t(x), executors=[executor])(torch.randn(2, 3))


def test_an_operators_own_error_keeps_its_type():
    with pytest.raises(ZeroDivisionError, match="Raised by the operator 'my_op'"):
        jit(lambda x: F.gelu(x), executors=[Counting(F.gelu, lambda x: 1 / 0)])(torch.randn(3))


@pytest.mark.parametrize("replaces", [torch.ops.aten.linear, torch.ops.aten.linear.default])
def test_an_operator_that_is_never_dispatched(replaces):
    jitted = check(F.linear, torch.randn(2, 3), torch.randn(4, 3), executors=[Counting(replaces)])
    assert executors_of(jitted) == ["mine"]


def test_equal_calls_are_merged():
    def fn(x):
        a = F.gelu(x)
        return a + F.gelu(x)

    assert executors_of(check(fn, torch.randn(3), executors=[Counting(F.gelu)])).count("mine") == 1


def python_gelu(x):
    return F.gelu(x)


@pytest.mark.parametrize("replaces", [F.gelu, torch.ops.aten.gelu, python_gelu])
def test_a_checker_that_raises_has_declined(replaces):
    def fn(x):
        try:
            return python_gelu(x.add_(1))
        except Exception:
            return None

    broken = Counting(replaces, name="broken", checker=lambda x: x.shape[1] > 1)
    executors, x = [broken, Counting(replaces)], torch.zeros(3)
    message = f"(?s)checker of 'my_op' of the executor 'broken'.*IndexError.*{__file__}"
    with pytest.raises(thunderlite.CaptureError, match=message):
        jit(fn, executors=executors)(x)
    assert not x.any()
    jitted = thunderlite.jit(fn, executors=executors)
    with pytest.warns(thunderlite.FallbackWarning, match=message) as caught:
        assert_same(jitted(x), fn(torch.zeros(3)))
    assert len(caught) == 1 and executors_of(jitted)[-1] == "mine"


def test_a_checker_may_ask_what_it_would_ask_a_tensor():
    def facts(x):
        layout = tuple(x.size()), x.size(-1), x.stride(), x.stride(0), x.is_contiguous(), x.dim()
        return layout, x.is_cuda, x.is_cpu, x.is_floating_point(), x.element_size(), x.numel()

    for x in (torch.randn(2, 3), torch.randn(2, 3).t(), torch.randn(3, 1).t().half()):
        seen = []
        executor = Counting(F.gelu, checker=lambda x, seen=seen: seen.append(facts(x)))
        check(F.gelu, x, executors=[executor])
        assert seen[0] == facts(x)


class Sines(FusionExecutor):
    def __init__(self, fn):
        super().__init__("sines")
        self.fn = fn

    def can_fuse(self, bsym):
        return bsym.sym.fn is torch.ops.aten.sin.default

    def compile(self, region):
        return self.fn


def test_the_results_of_a_fusion_executor_are_checked():
    x = torch.randn(5, 3).t()
    jitted = jit(torch.sin, executors=[Sines(lambda x: [x.contiguous().sin()])])
    assert jitted(x).stride() == x.stride() and jitted(x).equal(x.contiguous().sin())
    with pytest.raises(RuntimeError, match="executor 'sines' returned Tensor"):
        jit(torch.sin, executors=[Sines(torch.sin)])(x[:1])
