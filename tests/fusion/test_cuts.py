"""Which side of a library call does what: moves, shared reads and repeated work."""

import cProfile
import pstats
import random

import pytest
import torch
import torch.nn.functional as F

import thunderlite
from tests.support import check, fusions, jit
from thunderlite import count_bytes
from thunderlite.extend import FusionExecutor, fusing
from thunderlite.fusion import levels


@pytest.fixture
def x(device):
    return torch.rand(8, 8, device=device)


def run(fn, *args):
    """The statements of each region, once the values are found to be eager's."""
    jitted = check(fn, *args, executors=["triton"])
    return [[b.sym.name for b in fusion.subsymbols] for fusion in fusions(jitted)]


def planned(fn, *args):
    return [line.name.removeprefix("triton_") for line in count_bytes(fn, *args).kernels]


def test_work_waits_where_that_spares_a_store(x):
    assert run(lambda a: (c := a.cos()) @ c @ a + c.sin(), x) == [["cos"], ["sin", "add"]]


def test_work_stays_where_its_result_is_small(x):
    assert run(lambda a: (c := a.cos()) @ c + c.sum(1), x) == [["cos", "sum"], ["add"]]


def test_work_moves_next_to_another_reader_of_its_input(x):
    def fn(a, b):
        return a.cos() @ a @ a + b, b.sum(1), b.amax(1)

    assert count_bytes(fn, x, x.clone()).total == (2 + 3 + 3 + 3) * x.nbytes + 2 * x[0].nbytes
    assert run(fn, x, x.clone()) == [["cos"], ["add", "sum", "amax"]]


def test_work_doesnt_pass_a_user_that_has_moved(x):
    def fn(a, b, c):
        # The first sum would like to join `+ b`, but the second has already joined `+ a`.
        sums = (a * b.sum(1)).sum(1)
        return (c @ c + a) @ c + b, sums

    regions = run(fn, x, x + 1, x + 2)
    assert regions == [["sum", "mul", "sum", "add"], ["add"]]


def test_a_tie_stays(x):
    def fn(a):
        c = a.cos()
        return c @ c + c, c.sin()

    assert run(fn, x) == [["cos", "sin"], ["add"]]


def test_a_move_doesnt_pass_a_write(x):
    def fn(a):
        c, d = a.cos(), a.sin()
        product = c @ c
        a.cumsum_(0)
        return product + d + a

    assert run(fn, x)[0] == ["cos", "sin"]


@pytest.mark.parametrize(("budget", "last"), [(1 << 20, "mul_add"), (255, "add")])
def test_a_move_keeps_only_so_much_more_alive(budget, last, x, monkeypatch):
    def fn(a, b):
        return (a @ a) * (a @ b) + (b @ b @ b).cos() @ b

    # Both factors take the place of their product, which is 256 bytes more.
    monkeypatch.setattr(levels, "MEMORY_BUDGET", budget)
    assert planned(fn, x, x.clone())[-1] == last


@pytest.mark.parametrize("source", [lambda a: a, lambda a: a @ a])
def test_readers_of_a_large_tensor_share_a_region(source, x, monkeypatch):
    def fn(a):
        b = source(a)
        cos, sin, sums, tops, ends = b.cos(), b.sin(), b.sum(0), b.amax(1), b.amin(1)
        return cos @ sin, sums, tops, ends

    monkeypatch.setattr(levels, "MEMORY_BUDGET", 16)
    assert run(fn, x) == [["cos", "sin", "sum", "amax", "amin"]]


def test_chunks_that_read_one_tensor_stay_chunks(x, monkeypatch):
    def fn(a):
        return [((a + i) @ a)[0].sum() for i in range(8)]

    monkeypatch.setattr(levels, "MEMORY_BUDGET", 16)
    assert max(region.count("add") for region in run(fn, x)) == 2


def test_slices_are_no_shared_read(x, monkeypatch):
    monkeypatch.setattr(levels, "MEMORY_BUDGET", 16)
    regions = run(lambda a: [row.cos() @ a for row in a.split(2)], x)
    assert [region.count("cos") for region in regions] == [1] * 4


def test_a_cast_is_repeated_on_both_sides(x):
    def fn(a):
        wide = a.float()
        return (wide * 2) @ (wide * 3) + wide

    narrow = x.bfloat16()
    assert count_bytes(fn, narrow).total == 2 * narrow.nbytes + 7 * x.nbytes
    assert run(fn, narrow) == [["float", "mul", "mul"], ["float", "add"]]


def test_a_mask_is_never_stored_and_layers_stay_equal(x):
    def fn(a):
        places = torch.arange(8, device=a.device)
        mask = places[:, None] >= places
        for _ in range(4):
            a = torch.where(mask, a @ a, 0.0).tanh()
        return a

    assert count_bytes(fn, x).total == 4 * 4 * x.nbytes
    jitted = check(fn, x, executors=["triton"])
    assert len(fusions(jitted)) == 4 and len({b.sym for b in fusions(jitted)}) == 1


@pytest.mark.parametrize(
    "write", [lambda a, alias: a.cumsum_(0), lambda a, alias: alias.add_(1), lambda a, _: a.zero_()]
)
def test_nothing_is_repeated_from_a_source_that_changes(write, x):
    def fn(a, alias):
        wide = a.float()
        product = (wide * 2) @ (wide * 3)
        write(a, alias)
        return product + wide

    ours, theirs = x.half(), x.half()
    jitted = jit(fn, executors=["triton"])
    torch.testing.assert_close((jitted(ours, ours[0]), ours), (fn(theirs, theirs[0]), theirs))
    assert "float" not in [b.sym.name for b in fusions(jitted)[-1].subsymbols]


def test_random_numbers_are_drawn_once(x):
    def fn(a):
        noise = F.dropout(torch.ones_like(a)) + torch.rand_like(a)
        return (noise * 2) @ torch.eye(8, device=a.device) - noise * 2 * (a @ a > 0)

    jitted = jit(fn, executors=["triton"])
    assert not jitted(x).any()
    names = [b.sym.name for fusion in fusions(jitted) for b in fusion.subsymbols]
    assert names.count("seeded_uniform") == names.count("seeded_bernoulli") == 1


def test_a_repeat_keeps_no_more_alive(x):
    def fn(a):
        wide = (a @ a).double()
        return wide @ wide + wide

    # The product needs `wide` in memory, and its source would have to stay as well.
    assert run(fn, x) == [["double"], ["add"]]


class InTorch(FusionExecutor):
    """Runs a region as it stands, which is quick enough for many programs."""

    wants_pieces = True

    def can_fuse(self, bsym):
        return thunderlite.extend.get_executor("triton").would_fuse(bsym)

    def compile(self, region):
        return region.python_callable()


STEPS = [
    *[lambda a, b: a.long() @ b.long() % 7] * 4,
    *[lambda a, b: a + b, lambda a, b: a * b % 5, lambda a, b: a.t() - b] * 2,
    lambda a, b: a.to(torch.int16),
    lambda a, b: a.long() + 1,
    lambda a, b: a.sum(0, keepdim=True).expand(4, 4) % 3 + 0,
    lambda a, b: torch.where(a > 1, b, b[0]),
    lambda a, b: (torch.arange(4)[:, None] > torch.arange(4)).long(),
    lambda a, b: a.add_(1),
    lambda a, b: a.cumsum_(0),
    lambda a, b: a[1].mul_(2)[None].expand(4, 4) + 0,
]


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_around_library_calls(seed, monkeypatch):
    rng = random.Random(seed)
    pure = STEPS[:-3] if seed % 2 else STEPS
    program = [(rng.choice(pure), rng.randrange(i), rng.randrange(i)) for i in range(3, 40)]
    returned = [-1, *rng.sample(range(40), 5)]

    def fn(*values):
        values = list(values)
        for step, a, b in program:
            values.append(step(values[a], values[(a + b) // 2]))
        return [values[i] for i in returned]

    monkeypatch.setattr(levels, "MEMORY_BUDGET", rng.choice([64, 1 << 20]))
    args = [torch.randint(5, (4, 4), dtype=t) for t in (torch.int16, torch.int64, torch.int64)]
    check(fn, *args, executors=[InTorch("in_torch")])


def residual_layers(x, narrow, count):
    wide = narrow.float()
    for _ in range(count):
        c = x.cos()
        x = (c @ c + c.sin() * wide + x).tanh()
    return x


def late_sum(x, narrow, count):
    """All of the sum could wait for the end, and every level has a reader of its input."""
    total = narrow.float()
    for _ in range(count):
        x = (x @ x) * narrow
        total = (total + narrow).cos()
    return x + total


@pytest.mark.parametrize("fn", [residual_layers, late_sum])
def test_the_work_grows_linearly(fn, x, monkeypatch):
    partition, calls = fusing.partition, []

    def counted(*args):
        profile = cProfile.Profile()
        steps = profile.runcall(partition, *args)
        calls.append(pstats.Stats(profile).total_calls)
        return steps

    monkeypatch.setattr(fusing, "partition", counted)
    for count in (150, 600):
        count_bytes(fn, x, x.half(), count)
    assert calls[1] < 4.5 * calls[0]
