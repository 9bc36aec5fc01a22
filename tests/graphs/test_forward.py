import threading

import pytest
import torch

import thunderlite
from tests.graphs.checking import (
    CALLS,
    graphed,
    layers,
    replays_like_eager,
    replays_like_plain_launches,
)
from tests.support import assert_same, jit
from thunderlite.extend import OperatorExecutor
from thunderlite.runtime.graphs import costs, cuda, recording, shelf, statements


def inputs(device, *shape, count=CALLS):
    return [torch.randn(shape or (4, 8), device=device) for _ in range(count)]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("cudagraphs", [None, True])
def test_every_result_is_the_callers(device, mode, cudagraphs):
    def program(wrap, model):
        run = wrap(model)
        with mode():
            return [run(x) for x in inputs(device)]

    replays_like_eager(program, layers(device), cudagraphs=cudagraphs)


def test_they_can_be_turned_off_and_few_launches_get_none(device):
    for jitted in (graphed(layers(device), cudagraphs=False), graphed(torch.sin, cudagraphs=None)):
        with torch.no_grad():
            for x in inputs(device):
                jitted(x)
        assert thunderlite.last_kernels(jitted) and not thunderlite.graph_replays(jitted)


def test_results_are_ordinary_tensors_that_share_memory_as_in_eager(device):
    def fn(x):
        y = (x.t() * 2).sin()
        return y, y[1:], y.sum().expand(3), x[1], (y > 0), y[:0] + 1

    def program(wrap):
        run, kept = wrap(fn), []
        for x in inputs(device):
            results = run(x)
            results[1].zero_()
            results[3].fill_(1)
            assert results[4].untyped_storage().resizable()
            kept.append((x, results, [t.stride() for t in results[:5]]))
        return kept

    replays_like_eager(program)


@pytest.mark.parametrize(
    "view", [lambda x: x[:, ::2], lambda x: x[:1].expand(4, 8), lambda x: x.t(), lambda x: x[:, 1:]]
)
def test_inputs_of_any_layout_are_copied_in(device, view):
    def program(wrap):
        run = wrap(lambda x, y: x.cos() * y)
        return [run(view(x), x[0, 0]) for x in inputs(device)]

    replays_like_eager(program)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_integers_that_are_packed_into_floats_keep_their_bits(device, dtype):
    def fn(a, b):
        return a.view(torch.int16) ^ b.view(torch.int16), torch.cat([a, b]), torch.cat([b, a])

    def program(wrap):
        # As floats, these are all NaN.
        packed = torch.randint(-100, 0, (CALLS, 2, 8), dtype=torch.int16, device=device)
        run = wrap(fn)
        return [[t.view(torch.int16) for t in run(*pair)] for pair in packed.view(dtype)]

    replays_like_eager(program, executors=[])


def test_an_input_that_is_read_by_address_is_not_copied(device):
    def program(wrap):
        run, xs = wrap(lambda x: x.as_strided((8,), (1,)).sin()), inputs(device, 8, count=2)
        return [run(xs[i % 2].add_(1)[:2]) for i in range(CALLS)]

    replays_like_eager(program)


def test_each_write_happens_once_and_is_counted(device):
    def fn(state, x):
        state[1:].add_(x[1:].sin())
        return state * 2

    def program(wrap):
        run, states, kept = wrap(fn), inputs(device, count=2), []
        for i, x in enumerate(inputs(device, count=2 * CALLS)):
            state = states[i % 2]
            version = state._version
            kept.append((run(state, x), state._version > version))
        return kept, states

    replays_like_eager(program, least=CALLS)


def test_a_write_is_counted_though_the_capture_saw_an_inference_tensor(device):
    jitted = graphed(lambda state: state.add_(1).sin())
    state = torch.zeros(4, device=device)
    with torch.inference_mode():
        # The allocator may give both the same address.
        uncounted = torch.empty(0, device=device).set_(state.untyped_storage())
        for _ in range(CALLS):
            jitted(uncounted)
        replays, version = thunderlite.graph_replays(jitted), state._version
        jitted(state)
    assert_same(state, torch.full_like(state, CALLS + 1))
    assert thunderlite.graph_replays(jitted) == replays + 1 and state._version > version


def test_an_input_that_overlaps_a_written_one_sees_the_write(device):
    def fn(whole, part):
        whole.mul_(0.5).add_(1)
        return part.cos()

    def program(wrap):
        run, (x,) = wrap(fn), inputs(device, count=1)
        return [run(x, x[i % 2]) for i in range(2 * CALLS)]

    replays_like_eager(program)


@pytest.mark.parametrize("how", ["values", "data", "parameter"])
def test_changed_and_replaced_parameters(device, how):
    @torch.no_grad()
    def program(wrap, model):
        run, kept = wrap(model), []
        for i, x in enumerate(inputs(device, count=2 * CALLS)):
            if i in (7, 14):
                kept.append(old := model[0].weight.detach())
                if how == "values":
                    old.mul_(2)
                elif how == "data":
                    model[0].weight.data = old * 2
                else:
                    model[0].weight = torch.nn.Parameter(old * 2)
            kept.append(run(x))
        return kept

    replays_like_eager(program, layers(device), least=CALLS + 4)


def test_changing_sizes_and_numbers(device):
    def program(wrap):
        run = wrap(lambda x, scale, step: (x.t() @ x.sin()) * scale + step)
        calls = enumerate([3, 5, 7] * 8 + list(range(2, 9)))
        return [run(torch.randn(n, 4, device=device), i / 4, i + 2) for i, n in calls]

    replays_like_eager(program, dynamic=True, least=CALLS)


def test_a_graph_that_copies_an_input_takes_the_place_of_one_that_did_not(device):
    jitted, xs = graphed(torch.sin, executors=[]), inputs(device, count=3)
    for x in xs[:1] * 4 + xs * 4:
        assert_same(jitted(x), x.sin())
    (pool,) = thunderlite.api.dispatcher_of(jitted).graphs.pools.all
    assert len(pool) == 1 and thunderlite.graph_replays(jitted) >= CALLS


def test_the_graphs_of_a_stretch_are_bounded_and_stale_ones_give_way(device, monkeypatch):
    monkeypatch.setattr(shelf, "_MOST_GRAPHS", 2)
    jitted = graphed(lambda x: x * 2, executors=[], dynamic=True)
    for size in (2, 3, 4, 5):
        before, x = thunderlite.graph_replays(jitted), torch.randn(size, device=device)
        for _ in range(40):
            assert_same(jitted(x), x * 2)
        assert thunderlite.graph_replays(jitted) > before
    (pool,) = thunderlite.api.dispatcher_of(jitted).graphs.pools.all
    assert len(pool) == 2


def test_random_numbers_are_those_of_plain_launches(device):
    def fn(x):
        return torch.nn.functional.dropout(x) + torch.randn_like(x), torch.randint_like(x, 9)

    def program(jitted):
        x = torch.ones(64, device=device)
        for i in range(CALLS):
            if i == 8:
                torch.manual_seed(1)
            yield jitted(x), torch.rand(2, device=device)

    replays_like_plain_launches(program, fn)


def test_branches_on_values(device):
    def fn(x):
        y = x.sin() @ x.t()
        return y.cos() if y[0, 1] > 0 else y.tanh() + 1

    def program(wrap):
        run = wrap(fn)
        return [run(x) for x in inputs(device, count=2 * CALLS)]

    replays_like_eager(program, least=2 * CALLS)


def test_the_users_code_runs_between_graphs_and_may_keep_what_it_gets(device):
    seen, mine = [], OperatorExecutor("keeping")
    mine.register_operator("kept", fn=lambda x: seen.append(x) or x.erf(), replaces=torch.erf)
    jitted = graphed(lambda x: torch.erf(x.sin()).cos(), executors=[mine, "triton"])
    xs = inputs(device)
    assert_same([jitted(x) for x in xs], [x.sin().erf().cos() for x in xs])
    assert_same(seen, [x.sin() for x in xs])
    assert thunderlite.graph_replays(jitted) >= CALLS


def test_operators_that_may_wait_for_the_card_stay_outside(device):
    def fn(x):
        y = torch.linalg.inv(x.sin() @ x.sin().t() + torch.eye(4, device=x.device))
        y = y + torch.linspace(y.min(), y.max(), 4, device=x.device)
        y = y + torch.searchsorted(x, x, sorter=x.argsort()).sum()
        return torch.fft.rfft(y.cos()).real.exp() + y.cpu().sum()

    def program(wrap):
        run = wrap(fn)
        return [run(x) for x in inputs(device)]

    replays_like_eager(program)


def test_a_large_result_is_made_outside_and_not_copied(device, monkeypatch):
    def copy(targets, sources):
        copied.update(t.shape for t in targets)
        torch._foreach_copy_(targets, sources)

    copied = set()
    monkeypatch.setattr(costs, "MOST_RESULT_BYTES", 64)
    monkeypatch.setattr(recording, "_copy", copy)

    def program(wrap):
        run = wrap(lambda x: x.sin() @ x.t().repeat(1, 8))
        return [run(x) for x in inputs(device)]

    replays_like_eager(program)
    assert copied and (4, 32) not in copied


def test_a_transform_of_executed_traces_turns_them_off_unless_they_are_asked_for(device):
    class Looking(thunderlite.Transform):
        def transform_trace_post_optimization(self, trace, **kwargs):
            return trace

    for cudagraphs in (None, True):
        jitted = graphed(layers(device), transforms=[Looking()], cudagraphs=cudagraphs)
        with torch.no_grad():
            for x in inputs(device):
                jitted(x)
        assert bool(thunderlite.graph_replays(jitted)) == bool(cudagraphs)


def test_after_a_failed_capture_launches_are_plain(device, monkeypatch):
    monkeypatch.setattr(statements, "device_of", lambda bsym, _: bsym.inputs[0].device)
    mine = OperatorExecutor("waiting")
    mine.register_operator("waits", fn=lambda x: x.erf() + 0 * x.sum().item(), replaces=torch.erf)

    def fn(state, x):
        return torch.erf(state.add_(x).sin())

    def program(wrap):
        run, (state,) = wrap(fn), inputs(device, count=1)
        return [(run(state, x), torch.rand(2, device=device)) for x in inputs(device)]

    assert not replays_like_eager(program, least=0, executors=[mine, "triton"])


def test_no_capture_starts_beside_a_thread_that_uses_torch(device):
    def other():
        stop.wait()
        torch.rand(1, device=device)

    stop, jitted = threading.Event(), graphed(torch.sin, executors=[])
    x = torch.randn(4, device=device)
    (thread := threading.Thread(target=other)).start()
    try:
        for _ in range(CALLS):
            jitted(x)
        assert not thunderlite.graph_replays(jitted)
    finally:
        stop.set()
        thread.join()
    for _ in range(2 * CALLS):
        assert_same(jitted(x), x.sin())
    assert thunderlite.graph_replays(jitted)


def test_a_capture_lets_another_thread_wait_for_its_results(monkeypatch):
    def logger():
        stop.wait()

    # PyTorch has one mode for the whole process.
    stop, modes = threading.Event(), [0]
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: modes[-1])
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    (thread := threading.Thread(target=logger)).start()
    try:
        with cuda._waiting_forbidden():
            assert modes[-1] == 0
    finally:
        stop.set()
        thread.join()


def test_threads_share_a_graph(device):
    model = layers(device).requires_grad_(False)
    jitted, xs, results = jit(model, executors=[]), inputs(device, count=200), {}
    for x in xs[:CALLS]:
        jitted(x)
    before = thunderlite.graph_replays(jitted)

    def work(start):
        results.update((i, jitted(xs[i])) for i in range(start, len(xs), 4))

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert_same([results[i] for i in range(len(xs))], list(map(model, xs)))
    assert thunderlite.graph_replays(jitted) > before


def test_tensors_from_python_data_are_made_outside(device):
    def fn(x):
        y = x.sin()[[0, 2]] * torch.tensor(2.0, device=x.device)
        y[0] = 5
        return y + x.new_tensor([[1.0], [2.0]])

    def program(wrap):
        run = wrap(fn)
        return [run(x) for x in inputs(device)]

    replays_like_eager(program, executors=[])


def test_sizes_that_take_turns_do_not_drive_out_each_others_graphs(device, monkeypatch):
    monkeypatch.setattr(shelf, "_MOST_GRAPHS", 2)
    made = []
    add = shelf.Shelf.add
    monkeypatch.setattr(shelf.Shelf, "add", lambda *args: (made.append(1), add(*args)))
    jitted = graphed(lambda x: x * 2, executors=[], dynamic=True)
    inputs = [torch.randn(size, device=device) for size in range(2, 42)]
    for x in inputs * 8:
        assert_same(jitted(x), x * 2)
    assert len(made) == 2 and thunderlite.graph_replays(jitted) >= 10
