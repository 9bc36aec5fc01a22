"""Constants on the CPU don't keep operators on a GPU from being fused."""

import pytest
import torch

from tests.ops.recording import record
from tests.triton_executor.checking import check
from thunderlite import ops
from thunderlite.ir import verify
from thunderlite.transforms import dce
from thunderlite.transforms.functionalize import functionalize

aten = torch.ops.aten


def assigned(x, index, value):
    x[index] = value
    return x


def constant(value, dtype=None):
    return torch.full((), value, dtype=dtype)


PROGRAMS = {
    "product": lambda x: (x * constant(1.003), constant(0.1, torch.float16) * x),
    "sum": lambda x: (x + constant(3), x.sub(constant(0.5), alpha=2), x / constant(4.0)),
    "in place": lambda x: x.mul_(constant(1.003)),
    "selection": lambda x: (x.maximum(constant(0.1)), x.where(x > constant(0.5), constant(2.0))),
    "fill": lambda x: assigned(x, (slice(None), 0), constant(3.0, x.dtype)),
    "mask": lambda x: aten.index_put_(x, [x[:, 0] > 0], constant(0.1, x.dtype)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", PROGRAMS)
def test_values(name, dtype, device):
    check(PROGRAMS[name], torch.randn(5, 8, device=device).to(dtype), exact=True)


def left_on_the_cpu(fn, x):
    """The meta device stands for a GPU."""
    trace = functionalize(record(fn, x), lambda op: ops.lower(op) is not None, lambda op: False)
    verify(trace)
    return [p for op in dce(trace).bound_symbols for p in op.outputs if p.device.type == "cpu"]


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_constant_is_left(name):
    assert not left_on_the_cpu(PROGRAMS[name], torch.empty(5, 8, device="meta"))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * constant(2.0).add_(1),
        lambda x: x.long() * constant(2.0, torch.float64),
        lambda x: constant(2.0) - x,
    ],
)
def test_constants_that_change_or_decide_the_dtype_stay(fn):
    assert left_on_the_cpu(fn, torch.empty(5, 8, device="meta"))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: assigned(x, x > 0, 0),
        lambda x: assigned(x * 2, x[:, 0, 0] > 0, -float("inf")),
        lambda x: assigned(x.transpose(0, 2), (slice(None), x[0, :, 0] > 0), 1.5),
    ],
)
def test_assigning_a_number_under_a_mask(fn, device):
    check(fn, torch.randn(5, 6, 7, device=device), exact=True)
