"""Python that needs a tensor's values compiles whole."""

import math

import pytest
import torch
import torch.nn.functional as F

import thunderlite
from tests.support import assert_same, jit, names, verify_all
from thunderlite.api import dispatcher_of


@pytest.fixture(params=["torch", "triton"])
def agrees(request, device):
    def agrees(fn, *inputs, compiles):
        jitted = jit(fn, executors=[request.param])
        for x in inputs * 2:
            ours, theirs = (torch.as_tensor(x, device=device).clone() for _ in range(2))
            assert_same((jitted(ours), ours), (fn(theirs), theirs))
            verify_all(jitted)
        assert thunderlite.cache_misses(jitted) == compiles
        return jitted

    agrees.fuses = request.param == "triton"
    return agrees


def test_both_sides_of_a_branch_are_fused(agrees):
    def fn(x):
        y = x.sin() * 2
        return y.exp() + x if y.sum() > 0 else y.cos() - x

    jitted = agrees(fn, [1.0, 2], [-1.0, -2], compiles=2)
    assert len(thunderlite.last_kernels(jitted)) == 2 * agrees.fuses


def test_a_prefix_runs_once_whichever_way_the_call_goes(agrees):
    def fn(x):
        y = x + 1
        row = y[:1]
        x.mul_(2)
        if x.sum() > 0:
            row.add_(5)
        while y.max() < 4:
            y += 2
        return y, row

    agrees(fn, [1.0, 2], [-1.0, -2], [-4.0, -9], compiles=3)


def test_numbers_stay_run_time_values(agrees):
    def fn(x):
        n, total = x.argmax().item(), x.sum().item()
        assert isinstance(n, int) and type(total) is float
        mean = total / (n + 1)
        return (
            x * mean + n * 2 - math.sqrt(abs(total)),
            n // 2,
            round(mean, 1),
            f"{n}:{mean:.1f}",
            -n % 3,
        )

    agrees(fn, [1.0, 2, 0], [5.0, 2, 1], [1.0, 2, 4], compiles=1)


def test_tolist_and_sizes_from_data(agrees):
    def fn(x):
        a, b = x[:2].tolist()
        parts = x.split([a, b, len(x) - a - b])
        return (
            [part * 2 for part in parts],
            torch.arange(a + b, device=x.device),
            torch.tensor([a, b]),
        )

    agrees(fn, [2, 3, 0, 0, 0, 0, 0, 0, 0], [4, 2, 1, 1, 1, 1, 1, 1, 1], compiles=1)


def test_a_number_that_python_needs_is_a_branch(agrees):
    def fn(x):
        for i in range(x[0]):
            x = x + [10, 20, 30][x[1]] * 0 + i if i else x
        return x, {1: "one", 2: "two"}[x[0].item() % 2 + 1]

    agrees(fn, [1, 0], [2, 1], compiles=2)


@pytest.mark.parametrize(
    "select",
    [
        lambda x: x[x > 0],
        lambda x: x.nonzero().sum(1) * 1.0,
        lambda x: x.view(4, 2)[x[::2] > 0].softmax(1),
        lambda x: x.masked_select(x > 0),
        lambda x: x[torch.where(x > 0)[0]],
        lambda x: x.relu().unique(),
        lambda x: x.repeat_interleave((x > 0).long()),
    ],
)
def test_a_new_count_does_not_recompile(agrees, select):
    def fn(x):
        chosen = select(x)
        return (chosen.sin() * 2 + chosen.mean()) / chosen.shape[0], len(chosen), chosen.shape

    inputs = [(torch.arange(8.0) - k).relu() for k in (0, 3, 1)]
    jitted = agrees(fn, *inputs, compiles=1)
    assert bool(thunderlite.last_kernels(jitted)) == agrees.fuses
    for x in (torch.zeros(8), torch.eye(8)[2]):
        assert_same(jitted(x), fn(x))


@pytest.mark.parametrize(
    "use",
    [
        lambda n: [10, 20, 30][n],
        lambda n: (10, 20, 30)[:n],
        lambda n: [0] * n,
        lambda n: torch.Size([n, 2]),
        lambda n: list(range(n)),
        math.sqrt,
    ],
)
def test_an_input_that_python_takes_for_a_number(use):
    jitted = jit(lambda n: use(n))
    for n in torch.tensor([1, 2, 1]):
        assert jitted(n) == use(n)


def test_masks_that_write(agrees):
    def fn(x):
        x[x < 0] = 0
        x[x > 2] *= 2
        return x

    agrees(fn, [-1.0, 3, 4, 5], [1.0, 3, 4, -5], compiles=1)


def test_routing_to_experts(device):
    weights, router = torch.randn(3, 4, 4, device=device), torch.randn(4, 3, device=device)

    def fn(x):
        scores, chosen = (x @ router).softmax(1).topk(2)
        out = torch.zeros_like(x)
        for expert, weight in enumerate(weights):
            rows, slots = torch.where(chosen == expert)
            out.index_add_(0, rows, F.silu(F.linear(x[rows], weight)) * scores[rows, slots, None])
        return out

    jitted = jit(fn, executors=["triton"])
    for x in torch.randn(6, 40, 4, device=device):
        assert_same(jitted(x), fn(x), rtol=1e-4, atol=1e-4)
    assert thunderlite.cache_misses(jitted) == 1


def test_values_that_depend_on_no_input_cost_no_branch(agrees):
    def fn(x):
        steps = torch.arange(4, device=x.device)
        steps[0] = 5
        if (steps > 0).all():
            x = x * steps.sum().item()
        return x, steps, steps[steps > 2]

    jitted = agrees(fn, [1.0], [2.0], compiles=1)
    assert len(thunderlite.last_prologue_traces(jitted)) == 1
    x = torch.ones(1)
    for result in jitted(x)[1:]:
        result.zero_()
    assert_same(jitted(x), fn(x))


def test_a_constant_that_takes_in_data_is_no_longer_one(agrees):
    def fn(x):
        flags = torch.zeros(2, device=x.device)
        flags[:1].copy_(x)
        return x + 1 if flags.any() else x - 1

    agrees(fn, [1.0], [0.0], compiles=2)


def test_comparisons_of_whole_tensors(agrees):
    agrees(
        lambda x: (torch.equal(x, x.flip(0)), torch.allclose(x, x.abs()), 1 in x),
        [1.0, 1],
        [-2.0, 3],
        compiles=2,
    )


@pytest.mark.parametrize("autocast", [False, True])
def test_packed_sequences(autocast, device):
    rnn = torch.nn.RNN(2, 3).to(device)

    def fn(x, lengths):
        rnn.flatten_parameters()
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        with torch.autocast(device, enabled=autocast):
            return torch.nn.utils.rnn.pad_packed_sequence(rnn(packed)[0]), rnn(x)

    jitted, x = jit(fn), torch.randn(4, 2, 2, device=device)
    with torch.no_grad():
        for lengths in torch.tensor([[4, 2], [2, 4], [3, 3]]):
            assert_same(jitted(x, lengths), fn(x, lengths))
            traces = thunderlite.last_traces(jitted)
            assert any(name.endswith("rnn_tanh") for trace in traces for name in names(trace))

    def gradients(f):
        (padded, _), (plain, _) = f(x, lengths)
        return torch.autograd.grad(padded.sum() + plain.square().sum(), list(rnn.parameters()))

    # Under autocast, eager sums the gradients of both calls in 16 bits.
    for got, want in zip(gradients(jitted), gradients(fn), strict=True):
        assert (got - want).norm() <= (2e-2 if autocast else 1e-5) * want.norm()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[0, 0].item(),
        lambda x: x[1:, 1:].tolist(),
        lambda x: (h := x[1:, 1:])[h > 0],
        lambda x: h + 1 if (h := F.linear(x[None], x, x[0])).sum() > 0 else h,
    ],
)
def test_a_view_of_a_tensor_that_is_local_to_a_call(agrees, fn):
    agrees(fn, [[1.0, 2, 3], [4, 5, 6], [7, 8, 9]], compiles=1)


def test_a_tensor_as_a_position_or_a_bound(agrees):
    def fn(x):
        x[x[0]] = 7
        return x[: x[1]].sum(), x[x[2]] + 1

    agrees(fn, [3, 2, 4, 0, 1], [4, 3, 3, 5, 1], compiles=1)


@pytest.mark.parametrize(
    "index",
    [
        lambda i: (..., i),
        lambda i: (None, slice(1, None), i, True),
        lambda i: (i, ..., torch.stack([i, i - 1])),
        lambda i: (torch.eye(3, 4, device=i.device).bool(), -i),
        lambda i: (torch.stack([i, i]), i, torch.stack([i, 0 * i])),
    ],
)
def test_a_run_time_integer_among_other_indices(agrees, index):
    def fn(i):
        x = torch.arange(60.0, device=i.device).view(3, 4, 5)
        y = x[index(i)] * 2
        x[index(i)] = -1
        return x, y

    agrees(fn, 1, 2, compiles=1)


def test_a_handler_gets_the_error_of_an_overlapping_write(device):
    def fn(x):
        try:
            x[1:].copy_(x[:-1])
        except RuntimeError:
            return x * 2

    x = torch.arange(4.0, device=device)
    assert_same(jit(fn, executors=["triton"])(x.clone()), fn(x))


def test_a_division_by_a_run_time_zero(agrees):
    def fn(x):
        try:
            return 10 // x.item()
        except ZeroDivisionError:
            return None

    agrees(fn, 3, 0, -4, compiles=2)


def test_a_run_time_number_that_is_out_of_range():
    log = []

    @jit
    def fn(x):
        log.append(1)
        return torch.full((1,), x.item(), dtype=torch.int8)

    assert fn(torch.tensor(5)) == 5
    with pytest.raises(RuntimeError, match="overflow"):
        fn(torch.tensor(1000))
    assert log == [1, 1]


def test_the_other_branch_gets_the_right_tensors_after_a_factory_that_was_new():
    def fn(x):
        noise = torch.rand(3, 41, 7)
        first, second = x + 1, x + 2
        return (first if x.sum() > 0 else second) + noise.shape[0]

    jitted = thunderlite.jit(fn, fullgraph=True)
    for x in (torch.ones(2), -torch.ones(2)):
        assert torch.equal(jitted(x), fn(x))


def with_layer_drop(skips):
    def fn(x):
        for _ in range(3):
            if not skips(torch.rand([])):
                x = x.sin() + 1
        return x

    return fn


def changed_draw(number):
    number.view(1).sub_(0.5)
    return number < 0


def changed_answer(number):
    return (number < 0).logical_not_()


SURE = [lambda u: u < 0.0, lambda u: u < 1, lambda u: u >= 0, lambda u: u >= 1.5]
UNSURE = [lambda u: u < 0.5, lambda u: u - 0.5 < 0, changed_draw, changed_answer]


@pytest.mark.parametrize("skips", [*SURE, *UNSURE])
def test_a_draw_that_cannot_matter_is_made_and_ends_no_segment(skips, device):
    fn, x = with_layer_drop(skips), torch.ones(3, device=device)
    jitted, outcomes = jit(fn), []
    for run in (fn, jitted):
        torch.manual_seed(0)
        outcomes.append(([run(x) for _ in range(8)], torch.rand(2)))
    assert_same(*outcomes)
    assert (len(dispatcher_of(jitted).last) == 1) == (skips in SURE)
