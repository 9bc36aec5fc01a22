import gc

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import thunderlite
from tests.graphs.checking import (
    CALLS,
    graphed,
    layers,
    replays_like_eager,
    replays_like_plain_launches,
)
from tests.support import assert_same
from thunderlite.autograd import cuts
from thunderlite.transforms import tied_embeddings


def gradients(model):
    return [p.grad for p in model.parameters()]


def batch(device, rows=4):
    return torch.randn(rows, 8, device=device)


@pytest.mark.parametrize("cudagraphs", [None, True])
def test_training_keeps_every_loss_and_gradient(device, cudagraphs, monkeypatch):
    monkeypatch.setattr(cuts, "_LEAST_BYTES", 1 << 20 if cudagraphs is None else 256)

    def program(wrap, model):
        run, optimizer, kept = wrap(model), torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(CALLS):
            optimizer.zero_grad()
            x = batch(device).requires_grad_()
            (y := run(x)).square().sum().backward()
            optimizer.step()
            kept.append((y, x.grad, gradients(model)))
        return kept

    replays_like_eager(program, layers(device), least=CALLS + 4, cudagraphs=cudagraphs)


def test_gradients_accumulate(device):
    def program(wrap, model):
        run = wrap(model)
        for _ in range(CALLS):
            run(batch(device)).sum().backward()
        return gradients(model)

    replays_like_eager(program, layers(device), least=CALLS + 4)


def test_the_rows_of_a_tied_embedding(device, monkeypatch):
    monkeypatch.setattr(cuts, "_LEAST_BYTES", 256)
    monkeypatch.setattr(tied_embeddings, "LEAST_BYTES", 0)
    runs = []

    def program(wrap, model):
        runs.append(run := wrap(model))
        kept = []
        for _ in range(CALLS):
            model.zero_grad()
            run(torch.randint(6, (8,), device=device)).square().mean().backward()
            kept.append(gradients(model))
        return kept

    table, head = torch.nn.Embedding(64, 8), torch.nn.Linear(8, 64, bias=False)
    head.weight = table.weight
    model = torch.nn.Sequential(table, layers(device), head).to(device)
    replays_like_eager(program, model, least=CALLS)
    assert any("gradient_rows" in str(t) for t in thunderlite.last_backward_traces(runs[0]))


@pytest.mark.parametrize("order", [list, lambda losses: losses[::-1]], ids=["forth", "back"])
@pytest.mark.parametrize("alive", [2, 6])
def test_several_forwards_before_their_backwards(device, order, alive):
    def program(wrap, model):
        run, kept = wrap(model), []
        for _ in range(6):
            for loss in order([run(batch(device)).sum() for _ in range(alive)]):
                kept.append(torch.autograd.grad(loss, list(model.parameters())))
        return kept

    replays_like_eager(program, layers(device), least=CALLS, executors=[])


def test_the_last_result_may_outlive_the_next_call_without_a_backward(device):
    def program(wrap, model):
        run = wrap(model)
        for _ in range(2 * CALLS):
            y = run(batch(device))
        y.sum().backward()
        return y, gradients(model)

    replays_like_eager(program, layers(device), least=2 * CALLS - 6, executors=[])


def test_a_retained_graph_outlasts_later_calls(device):
    def program(wrap, model):
        run, parameters, kept = wrap(model), list(model.parameters()), []
        for i in range(CALLS):
            loss = run(batch(device)).sum()
            kept.append(torch.autograd.grad(loss, parameters, retain_graph=i == 5))
            if i == 5:
                retained = loss
        return kept, torch.autograd.grad(retained, parameters)

    replays_like_eager(program, layers(device), executors=[])


def test_an_older_graph_spares_what_a_younger_one_has_saved(device):
    def program(wrap, model):
        run, kept = wrap(model), []
        with torch.no_grad():
            kept += [run(batch(device)) for _ in range(4)]
        for _ in range(CALLS):
            loss = run(batch(device)).sum()
            with torch.no_grad():
                kept.append(run(batch(device)))
            kept.append(torch.autograd.grad(loss, list(model.parameters())))
        return kept

    replays_like_eager(program, layers(device), least=2 * CALLS, executors=[])


def test_second_derivatives_outlast_later_calls(device):
    def program(wrap, model):
        run, penalties = wrap(model), []
        for _ in range(CALLS):
            x = batch(device).requires_grad_()
            (grad,) = torch.autograd.grad(run(x).sum(), x, create_graph=True)
            penalties.append(grad.square().sum())
        sum(penalties).backward()
        return gradients(model)

    replays_like_eager(program, layers(device), least=3, executors=[])


def test_a_saved_result_that_is_changed_is_still_an_error(device):
    jitted = graphed(lambda x: (x @ x.t()).exp(), executors=[])
    for _ in range(CALLS):
        jitted(batch(device).requires_grad_()).sum().backward()
    replays, y = thunderlite.graph_replays(jitted), jitted(batch(device).requires_grad_())
    assert thunderlite.graph_replays(jitted) > replays
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.mul_(2).sum().backward()


def test_a_checkpoint_around_it_gets_no_graph_that_would_hold_its_memory(device):
    model = layers(device)
    jitted = graphed(model, executors=[])
    for _ in range(CALLS):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            y = jitted(x := batch(device))
    assert not thunderlite.graph_replays(jitted)
    assert_same(y, model(x))


def test_batch_norm_dropout_and_autocast(device):
    def program(model):
        for _ in range(CALLS):
            with torch.autocast(device, torch.bfloat16):
                y = model(batch(device))
            yield torch.autograd.grad(y.float().sin().sum(), list(model.parameters()))
        yield model.state_dict()

    parts = layers(device, depth=1), torch.nn.BatchNorm1d(8, device=device), torch.nn.Dropout()
    replays_like_plain_launches(program, torch.nn.Sequential(*parts))


def test_a_whole_step(device):
    def program(wrap, model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        @wrap
        def step(x):
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return [step(batch(device)) for _ in range(CALLS)], model.state_dict()

    replays_like_eager(program, layers(device, depth=2), least=CALLS + 4)


def test_graphs_go_with_the_function_and_a_pending_backward_is_still_right(device):
    model, x = layers(device), batch(device)
    jitted, want = graphed(model), torch.autograd.grad(model(x).sum(), [*model.parameters()])
    for _ in range(CALLS):
        jitted(x).sum().backward()
    pools = thunderlite.api.dispatcher_of(jitted).graphs.pools
    before, loss = pools.replays, jitted(x).sum()
    assert pools.all and pools.replays == before + 1
    del jitted
    gc.collect()
    assert not pools.all
    assert_same(torch.autograd.grad(loss, [*model.parameters()]), want)
    assert pools.replays == before + 1


def test_conjugates_and_conversions(device):
    def fn(x):
        y = x.mH @ x.to(torch.complex128).conj().to(x.dtype)
        return (y * x).conj(), y.conj().imag.exp()

    def program(wrap):
        run, kept = wrap(fn), []
        for _ in range(CALLS):
            x = torch.randn(4, 4, dtype=torch.complex64, device=device, requires_grad=True)
            y, z = run(x)
            kept.append((y, z, torch.autograd.grad(y.abs().sum() + z.sum(), x)))
        return kept

    replays_like_eager(program, executors=[])


@pytest.mark.parametrize("pack", [torch.Tensor.to_sparse, lambda t: TwoTensor(t, t.clone())])
def test_hooks_may_hand_the_backward_tensors_without_an_address(device, pack):
    def program(wrap):
        run, kept = wrap(torch.mm), []
        for i in range(2 * CALLS):
            x, weight = batch(device), batch(device, 8).requires_grad_()
            with torch.autograd.graph.saved_tensors_hooks(
                torch.clone if CALLS // 2 <= i < 3 * CALLS // 2 else pack, lambda t: t
            ):
                y = run(x, weight)
            kept.append(torch.autograd.grad(y, weight, batch(device)))
        return [(type(grad), getattr(grad, "a", grad)) for (grad,) in kept]

    replays_like_eager(program, executors=[])


def test_pending_calls_do_not_share_an_empty_saved_tensor(device):
    def fn(x, weight):
        y = x.sin() @ weight
        return y.mul_(torch.linalg.det(weight)).sin().sum()

    def program(wrap):
        run, weight, kept = wrap(fn), batch(device, 8), []
        for _ in range(CALLS):
            xs = [batch(device, 0).requires_grad_() for _ in range(2)]
            kept.append(torch.autograd.grad([run(x, weight) for x in xs], xs))
        return kept

    replays_like_eager(program, executors=[])
