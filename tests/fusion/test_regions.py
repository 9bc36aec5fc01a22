import weakref

import pytest
import torch

import thunderlite
from tests.support import check, fusions, jit, names
from thunderlite.extend import OperatorExecutor
from thunderlite.fusion import levels


@pytest.fixture
def run(device):
    def run(fn, *shapes):
        return check(
            fn, *(torch.randn(shape, device=device) for shape in shapes), executors=["triton"]
        )

    return run


def members(jitted):
    return [[b.sym.name for b in fusion.subsymbols] for fusion in fusions(jitted)]


def test_regions_follow_the_data_and_not_the_position(run):
    def fn(x, w):
        a = x.sin()
        product = x @ w
        return a.cos(), product, w.exp()

    assert members(run(fn, (3, 3), (3, 3))) == [["sin", "cos", "exp"]]


def test_a_region_never_makes_a_cycle(run):
    def fn(x):
        a = x.sin()
        return (a @ x).cos() + a

    assert members(run(fn, (3, 3))) == [["sin"], ["cos", "add"]]


def test_work_at_different_depths_is_joined_where_it_can_be(run):
    def fn(x, w):
        return x.sin() @ w, (x @ w @ w).cos()

    assert members(run(fn, (3, 3), (3, 3))) == [["sin", "cos"]]


def test_work_on_a_weight_waits_for_its_user(run):
    def fn(x, *weights):
        for w in weights:
            x = (x @ (w * 2)).tanh()
        return x

    assert members(run(fn, *[(3, 3)] * 4)) == [["mul"], ["tanh", "mul"], ["tanh", "mul"], ["tanh"]]


def test_a_view_is_taken_inside_a_region_and_again_for_the_caller(run, device):
    jitted = run(lambda x: (x.t().sin(), x.t()), (3, 4))
    assert members(jitted) == [["t", "sin"]]
    x = torch.randn(3, 4, device=device)
    assert jitted(x)[1].data_ptr() == x.data_ptr()


def test_equal_regions_are_compiled_once(run):
    def fn(x):
        for _ in range(5):
            x = (x @ x).tanh() * 0.5
        return x

    jitted = run(fn, (3, 3))
    assert len(fusions(jitted)) == 5
    assert len(thunderlite.last_kernels(jitted)) == 1


def peak_live_products(fn, device):
    """The most results of `torch.mm` that are alive at one time."""
    live, peak = weakref.WeakSet(), [0]

    class Marker:
        pass

    def mm(a, b):
        result = torch.mm(a, b)
        live.add(marker := Marker())
        result.marker, peak[0] = marker, max(peak[0], len(live))
        return result

    counter = OperatorExecutor("counter")
    counter.register_operator("counted_mm", fn=mm, replaces=torch.mm)
    check(fn, torch.randn(4, 4, device=device), executors=[counter, "triton"])
    return peak[0]


def test_dead_values_are_freed_early(device):
    def fn(x):
        for _ in range(6):
            x = torch.mm(x, x).tanh()
        return x

    assert peak_live_products(fn, device) == 1


def test_work_in_chunks_stays_in_chunks(device, monkeypatch):
    def fn(x):
        return sum(torch.mm(x[i % 4 :][:1], x[:, i // 4 % 4 :]).tanh().sum() for i in range(16))

    monkeypatch.setattr(levels, "MEMORY_BUDGET", 32)
    assert peak_live_products(fn, device) <= 6


def empty_autocast(x):
    with torch.autocast(x.device.type, torch.bfloat16):
        pass


def all_dead(x):
    x.sin().cos().sum()
    return x


@pytest.mark.parametrize(
    "fn", [lambda x: None, empty_autocast, all_dead, lambda x: (x[:0] * 2).sin().sum(1)]
)
def test_nothing_to_do_launches_no_kernel(fn, run):
    assert thunderlite.last_kernels(run(fn, (3, 3))) == []


def test_no_arguments_and_no_work():
    jitted = jit(lambda: None, executors=["triton"])
    assert jitted() is None
    assert names(thunderlite.last_traces(jitted)[-1]) == []
