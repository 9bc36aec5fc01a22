import pytest
import torch

import thunderlite
from tests.support import assert_same, captured, check, fusions, jit
from thunderlite.ir import BoundSymbol, Level, Symbol, Trace
from thunderlite.transforms import check_inplace_copies


def reads_after_copy(x, y):
    x.copy_(y)
    return x.t().sin()


def reads_the_source(x, y):
    before = x.cos()
    x.copy_(y)
    return before + y.sin()


def as_one_region(trace):
    inner = Trace("region", trace.inputs, trace.bound_symbols, trace.output)
    symbol = Symbol("everything", inner.python_callable(), Level.FUSION)
    fusion = BoundSymbol(symbol, trace.inputs, {}, trace.output, trace.bound_symbols)
    return trace.replace(bound_symbols=[fusion])


class FuseEverything(thunderlite.Transform):
    def transform_trace_post_optimization(self, computation_trace, **kwargs):
        return as_one_region(computation_trace)


def test_refuses_a_read_after_a_copy_in_one_region():
    trace = captured(reads_after_copy, torch.ones(2, 2), torch.ones(2, 2))
    assert check_inplace_copies(trace) == trace
    with pytest.raises(
        NotImplementedError, match=r"sin .* copy_ into x.*disable_inplace_copy_check=True"
    ):
        check_inplace_copies(as_one_region(trace))


def test_allows_reads_before_the_copy_and_of_its_source():
    trace = as_one_region(captured(reads_the_source, torch.ones(2), torch.ones(2)))
    assert check_inplace_copies(trace) == trace


def test_guards_against_a_transform_unless_disabled():
    x, y = torch.zeros(2, 2), torch.ones(2, 2)
    with pytest.raises(NotImplementedError, match="disable_inplace_copy_check=True"):
        jit(reads_after_copy, transforms=[FuseEverything()])(x, y)
    assert not x.any()
    jitted = jit(reads_after_copy, transforms=[FuseEverything()], disable_inplace_copy_check=True)
    assert_same(jitted(x, y), y.sin())


def test_our_own_pipeline_reads_in_a_later_region(device):
    def fn(x, y):
        x[0].copy_(y.cos())
        return x.sin()

    jitted = check(
        fn, torch.randn(3, 4, device=device), torch.randn(4, device=device), executors=["triton"]
    )
    assert len(fusions(jitted)) == 2
