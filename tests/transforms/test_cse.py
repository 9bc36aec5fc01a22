import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_same, captured, check, names
from thunderlite.ir import verify
from thunderlite.transforms import cse
from thunderlite.transforms.free_early import free_early


def merged(fn, *args):
    trace = cse(captured(fn, *[a.clone() for a in args]))
    verify(trace)
    torch.manual_seed(0)
    got = trace.python_callable()(*[a.clone() for a in args])
    torch.manual_seed(0)
    assert_same(got, fn(*[a.clone() for a in args]))
    return trace


def test_rewrites_later_uses_subsymbols_and_the_return_value():
    def fn(x):
        first = x.sin().exp()
        again = x.sin()
        return first * again.exp(), again

    trace = merged(fn, torch.randn(3))
    sin, exp, mul = trace.bound_symbols
    assert mul.args == mul.subsymbols[0].args == (exp.output, exp.output)
    assert trace.output == (mul.output, sin.output)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.rand(x.shape),
        torch.randn_like,
        lambda x: F.dropout(x, 0.5),
        lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    ],
)
def test_never_merges_random_operators(draw):
    assert len(merged(lambda x: draw(x) - draw(x), torch.randn(1, 2, 4, 8)).bound_symbols) == 3


def test_merges_attention_without_dropout():
    attend = F.scaled_dot_product_attention
    trace = merged(lambda x: attend(x, x, x) + attend(x, x, x), torch.randn(1, 2, 4, 8))
    assert names(trace) == ["scaled_dot_product_attention", "add"]


def test_reads_on_either_side_of_a_mutation_stay_apart():
    def fn(x):
        before = x.cos()
        x.t()[0].add_(1)
        return before + x.cos() + x.cos()

    assert names(merged(fn, torch.randn(2, 2))).count("cos") == 2


def test_a_result_that_is_later_mutated_stays_its_own():
    def fn(x):
        a, b = x.cos(), x.cos()
        b[0] = 5
        return a + b + x.cos()

    assert names(merged(fn, torch.randn(3))).count("cos") == 2


def test_symbols_of_different_executors_stay_apart():
    trace = captured(lambda x: x.sin() + x.sin(), torch.randn(3))
    a, b, add = trace.bound_symbols
    for second, count in (("one", 2), ("other", 3)):
        statements = a.replace(executor="one"), b.replace(executor=second), add
        assert len(cse(trace.replace(bound_symbols=statements)).bound_symbols) == count


def test_equal_numbers_of_different_kinds_stay_apart():
    def fn(x):
        return torch.stack([(x * k).double().reciprocal() for k in (1, 1.0, True, 0.0, -0.0, 1)])

    for x in (torch.tensor([True, False]), torch.randn(2)):
        assert names(merged(fn, x)).count("mul") == 5


def test_calls_under_different_modes_stay_apart():
    def fn(x):
        with torch.autocast("cpu", torch.bfloat16):
            low = x @ x
        return low + x @ x

    assert names(merged(fn, torch.randn(3, 3))).count("matmul") == 2


@pytest.mark.parametrize("executor", ["torch", "triton"])
def test_separate_results_stay_separate(executor, device):
    def fn(x):
        return (x + 1).sum(), x + 1, (x + 1)[:2], x + 1, x.view(-1), x.view(-1)

    x = torch.randn(4, device=device)
    _, *copies, first_view, second_view = check(fn, x, executors=[executor])(x)
    assert len({t.untyped_storage().data_ptr() for t in copies}) == 3
    assert first_view is not second_view


def test_a_merged_value_is_not_deleted_too_early():
    trace = cse(free_early(captured(lambda x: x.sin().exp() + x.sin().cos(), torch.ones(3))))
    verify(trace)
    assert names(trace).count("sin") == 1
