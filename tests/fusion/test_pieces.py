import itertools

import pytest
import torch

import thunderlite
from tests.support import fusions
from tests.triton_executor.checking import check
from thunderlite.extend import FusionExecutor
from thunderlite.fusion import wide_regions
from thunderlite.fusion.pieces import MAX_WHOLE, Step, cuts
from thunderlite.fusion.wide_regions import MAX_WIDE
from thunderlite.ir import Level


def lengths(fn, *args, executor="triton"):
    """The length of each region, and how many of the regions were compiled."""
    jitted = thunderlite.jit(fn, executors=[executor], fullgraph=True)
    torch.testing.assert_close(jitted(*args), fn(*args))
    found = fusions(jitted)
    return [len(b.subsymbols) for b in found], len({b.sym for b in found})


@pytest.mark.parametrize("period", [1, 4, 7, 23, 61])
def test_a_loop_is_cut_at_one_point_of_its_body(period):
    found = cuts([Step(f"op{i % period}", 4, min(i + 1, 2999)) for i in range(3000)], 4)
    assert {i % period for i in found} == {0}
    # Only the last cut may come early, to leave enough for a piece.
    assert len({b - a for a, b in itertools.pairwise([0, *found[:-1]])}) == 1


def test_a_loop_that_follows_other_work_is_cut_evenly():
    names = [f"other{i}" for i in range(50)] + [f"op{i % 7}" for i in range(2000)]
    found = cuts([Step(name, 4, min(i + 1, 2049)) for i, name in enumerate(names)], 4)
    assert len(found) > 10 and len({i % 7 for i in found}) == 1


def test_a_cut_goes_where_the_least_crosses():
    steps = [Step("op", 4 if i % 50 == 7 else 8, min(i + 1, 999)) for i in range(1000)]
    assert {i % 50 for i in cuts(steps, 8)} == {8}


def test_no_cut_where_many_values_cross():
    steps = [Step("op", 4, min(i + 20, 399) if i < 399 else i) for i in range(600)]
    assert cuts(steps, 4)[0] == 400


def test_equal_pieces_are_compiled_once(device):
    def fn(x, y):
        for _ in range(200):
            x = ((x * y + 0.5).abs() - y).clamp(-2, 2)
        return x

    found, compiled = lengths(fn, *torch.rand(2, 8, device=device))
    assert sum(found) == 1000 and max(found) <= MAX_WHOLE and compiled <= 3


def test_pieces_that_differ_in_a_number_are_kept_apart(device):
    def fn(x):
        for i in range(700):
            x = x + (1 if i == 400 else 2)
        return x

    check(fn, torch.arange(8, device=device), exact=True)


def test_a_broadcast_is_not_stored_for_a_cut(device):
    def fn(x):
        pairs, total = x[:, None] - x, 0
        for i in range(100):
            total = total + (pairs * i).sum(1)
        return total

    (length,), _ = lengths(fn, torch.arange(8, device=device))
    assert length > MAX_WHOLE


def test_views_and_writes_across_pieces(device):
    def fn(x, y, z):
        row, kept = y[1], []
        for i in range(100):
            x = (x.t() + row) % 7
            z.add_(x)
            if i % 30 == 0:
                kept.append(x)
        y.mul_(x)
        return kept

    check(fn, *torch.randint(9, (3, 4, 4), device=device), exact=True)


def test_other_executors_get_whole_regions():
    class Whole(FusionExecutor):
        def can_fuse(self, bsym):
            return True

        def compile(self, region):
            return region.python_callable()

    def fn(x):
        for _ in range(400):
            x = x + 1
        return x

    assert lengths(fn, torch.zeros(3), executor=Whole("whole")) == ([400], 1)


def region_lengths(fn, *args):
    """From the plan alone, so that the tensors may be large."""
    seen = []

    class Lengths(thunderlite.Transform):
        def transform_trace_post_optimization(self, computation_trace, **kwargs):
            statements = computation_trace.bound_symbols
            seen.extend(len(b.subsymbols) for b in statements if b.sym.level is Level.FUSION)
            return computation_trace

    thunderlite.count_bytes(thunderlite.jit(fn, transforms=[Lengths()]), *args)
    return seen


def tensors(count, size):
    return [torch.empty(size + i) for i in range(count)]


def in_a_loop(params, grads):
    for p, g in zip(params, grads):
        p.mul_(0.9).sub_(g.sign() * 0.1)
        # PyTorch runs this, after the update has read the gradient.
        g.data.zero_()


def with_foreach(params, grads):
    torch._foreach_mul_(params, 0.9)
    torch._foreach_sub_(params, torch._foreach_mul(torch._foreach_sign(grads), 0.1))


@pytest.mark.parametrize("size", [4, 1 << 20])
@pytest.mark.parametrize("update", [in_a_loop, with_foreach])
def test_the_updates_of_all_parameters_share_a_region(update, size):
    assert region_lengths(update, tensors(150, size), tensors(150, size)) == [750]


def test_a_wide_region_is_cut_where_no_value_crosses():
    params, grads = tensors(450, 4), tensors(450, 4)
    assert region_lengths(with_foreach, params, grads) == [MAX_WIDE, 450 * 5 - MAX_WIDE]


def test_a_shared_number_doesnt_make_one_chain(device, monkeypatch):
    def fn(scale, *params):
        factor = scale.sum() % 5
        for p in params:
            p.mul_(factor).add_(1).mul_(p)
        return factor

    monkeypatch.setattr(wide_regions, "MAX_WIDE", 200)
    args = [torch.arange(3, device=device) + i for i in range(81)]
    assert sorted(region_lengths(fn, *args)) == [124, 198]
    check(fn, *args, exact=True)


def test_a_long_chain_among_short_ones_is_still_cut(device):
    def fn(x, *others):
        for _ in range(300):
            x = x + 1
        return x, [(y * 2 + 1).abs() for y in others]

    found, _ = lengths(fn, *torch.rand(101, 2, device=device).clone().unbind())
    assert found[-1] == 300 and sum(found[:-1]) == 300 and max(found[:-1]) <= MAX_WHOLE
