import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import thunderlite
from tests.autograd.checking import agree
from tests.support import assert_same, jit
from thunderlite.autograd import cuts
from thunderlite.transforms import NaNFinder, tied_embeddings

pytestmark = pytest.mark.filterwarnings("error:.*[Ss]parse")

ROWS, WIDTH = 64, 8
EXACT = {"rtol": 0, "atol": 0}


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(tied_embeddings, "LEAST_BYTES", 0)
    monkeypatch.setattr(cuts, "_LEAST_BYTES", 1)


def whole_numbers(*shape, device, dtype=torch.float32):
    """Their sums are exact in any order."""
    return nn.Parameter(torch.randint(-2, 3, shape).to(device, dtype))


def tokens(device, *shape):
    return torch.randint(0, 5, shape or (2, 6)).to(device) * 3


def tied(ids, table, weights, **options):
    x = F.embedding(ids, table, **options)
    for weight in weights:
        x = x + x @ weight
    return F.linear(x, table)


def parameters(device):
    weights = [whole_numbers(WIDTH, WIDTH, device=device) for _ in range(4)]
    return whole_numbers(ROWS, WIDTH, device=device), weights


def gives_rows(jitted):
    traces = thunderlite.last_backward_traces(jitted)
    assert traces
    return any(s.sym.name == "gradient_rows" for trace in traces for s in trace.bound_symbols)


def training(fn, device, ids=None):
    def program(wrap):
        (table, weights), run, found = parameters(device), wrap(fn), []
        for _ in range(4):
            run(tokens(device) if ids is None else ids, table, weights).sum().backward()
            found.append([p.grad.clone() for p in (table, *weights)])
        return found

    return program


def branching(ids, table, weights):
    x = F.embedding(ids, table)
    return F.linear(x @ weights[(ids >= 0).all().item()] + sum(weights).sum(), table)


def looked_up_twice(ids, table, weights):
    x = F.embedding(ids, table) @ weights[0] @ weights[1]
    return F.linear(tied(ids.flip(0), table, weights[2:]) @ table + x, table)


def checkpointed(ids, table, weights):
    x = checkpoint(F.embedding, ids, table, use_reentrant=False)
    return F.linear(x @ sum(weights), table)


PROGRAMS = {
    "plain": tied,
    "padding": lambda *args: tied(*args, padding_idx=3),
    "padding_from_the_end": lambda *args: tied(*args, padding_idx=-ROWS),
    "int32": lambda ids, *args: tied(ids.int(), *args),
    "strided": lambda ids, *args: tied(ids.t()[::2], *args),
    "one_token": lambda ids, *args: tied(ids[0, 0], *args),
    "transposed_gradient": lambda ids, t, ws: F.embedding(ids, t) @ sum(ws) @ t.t().contiguous(),
    "branching": branching,
    "checkpointed": checkpointed,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_rows_are_added_to_the_dense_gradient(name, device):
    assert gives_rows(agree(training(PROGRAMS[name], device), **EXACT))


@pytest.mark.parametrize("head", [F.linear, lambda x, table: x @ table.T])
def test_no_second_table_is_made(head, device):
    def fn(ids, table, weight):
        return head(F.embedding(ids, table) @ weight, table)

    (table, weights), addresses = parameters(device), []
    logits = jit(fn, executors=["triton"])(tokens(device), table, weights[0])
    logits.grad_fn.register_hook(
        lambda grads, _: addresses.extend(g.data_ptr() for g in grads if g.shape == table.shape)
    )
    logits.sum().backward()
    assert addresses == [table.grad.data_ptr()]


def test_a_table_that_is_looked_up_twice(device):
    assert gives_rows(agree(training(looked_up_twice, device)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_two_lookups_in_16_bits(dtype, device):
    def program(wrap):
        table, look_up = whole_numbers(ROWS, WIDTH, device=device, dtype=dtype), wrap(F.embedding)
        x = look_up(tokens(device, 1), table) + look_up(tokens(device, 1), table)
        return torch.autograd.grad(wrap(F.linear)(x, table).sum(), table)

    look_up = agree(program, **EXACT)
    assert (device, dtype) == ("cpu", torch.float16) or gives_rows(look_up)


@pytest.mark.parametrize("looks_up_each", [False, True])
def test_the_gradients_of_several_heads_are_summed_as_they_come(looks_up_each, device):
    look_up, head = (jit(f, executors=["triton"]) for f in (F.embedding, F.linear))
    table, ids = whole_numbers(ROWS, WIDTH, device=device), tokens(device, 6, 2)
    storages, alive, loss = [], [], 0

    def count(grads, _):
        alive.append(sum(not storage.expired() for storage in storages))
        storages.extend(StorageWeakRef(g.untyped_storage()) for g in grads if len(g) == ROWS)

    for x in (look_up(i, table) for i in ids) if looks_up_each else look_up(ids, table):
        logits = head(x, table)
        logits.grad_fn.register_hook(count)
        loss = loss + logits.sum()
    want = torch.autograd.grad(F.linear(F.embedding(ids, table), table).sum(), table)
    assert_same(torch.autograd.grad(loss, table), want, **EXACT)
    assert len(storages) == 6 and max(alive) <= 1 and gives_rows(look_up)


def test_indices_that_change_once_their_node_has_run(device):
    def program(wrap):
        table, ids = whole_numbers(ROWS, WIDTH, device=device), tokens(device)
        look_up, head = wrap(lambda t: F.embedding(ids, t)), wrap(F.linear)

        def refill(*_):
            ids.add_(1)

        x = look_up(table)
        x.grad_fn.register_hook(refill)
        return torch.autograd.grad(head(x, table).sum(), table)

    assert gives_rows(agree(program, **EXACT))


def test_other_embeddings_keep_their_dense_gradients(device):
    def untied(ids, table, weights):
        return F.embedding(ids, table) @ weights[0] @ weights[1] @ weights[2] @ weights[3]

    def by_frequency(*args):
        return tied(*args, scale_grad_by_freq=True)

    assert not gives_rows(agree(training(untied, device), **EXACT))
    assert not gives_rows(agree(training(by_frequency, device)))
    assert not gives_rows(agree(training(tied, device, tokens(device, ROWS // 2)), **EXACT))
    assert not gives_rows(agree(training(tied, device), "torch", **EXACT))


def test_the_gradient_is_dense_whichever_results_a_backward_starts_from(device):
    def both(ids, table, weight):
        x = F.embedding(ids, table) @ weight
        return x, F.linear(x, table)

    def program(wrap):
        (table, weights), found = parameters(device), []
        x, logits = wrap(both)(tokens(device), table, weights[0])
        for loss in (logits.sum(), x.sum(), x.sum() + logits.sum(), x.sum(), logits.sum()):
            found += torch.autograd.grad(loss, table, retain_graph=True)
        return found

    assert gives_rows(agree(program, **EXACT))


def test_a_gradient_that_others_hold_or_that_is_transposed(device):
    def program(wrap):
        table, ids, seen = whole_numbers(ROWS, WIDTH, device=device), tokens(device), []
        table.register_hook(lambda grad: seen.append(grad.clone()))
        look_up, shift = wrap(lambda t: F.embedding(ids, t)), wrap(lambda t: t + 1)
        given = torch.ones(ROWS, WIDTH, device=device)
        for _ in range(2):
            x = look_up(table)
            torch.autograd.backward((x, shift(table)), (torch.ones_like(x), given))
            loss = look_up(table).sum() + shift(table).sum()
            (loss + (table.t() * torch.ones(WIDTH, ROWS, device=device)).sum()).backward()
        return table.grad, given, seen

    assert gives_rows(agree(program, **EXACT))


def test_two_results_of_one_node_are_not_taken_for_each_other(device):
    def program(wrap):
        tables, ids = whole_numbers(2, ROWS, WIDTH, device=device), tokens(device)
        first, second = tables.unbind()
        x = wrap(lambda t: F.embedding(ids, t))(first)
        return torch.autograd.grad(wrap(F.linear)(x, second).sum(), (first, second))

    assert not gives_rows(agree(program, **EXACT))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_row_is_summed_before_it_is_rounded(dtype, device):
    ids = torch.tensor([7] * 4096 + [2, 9, 2], device=device)
    grad = torch.ones(len(ids), WIDTH, dtype=dtype, device=device)
    dense = torch.full((ROWS, WIDTH), 64, dtype=dtype, device=device)
    # On the CPU eager's own sum stalls, and so does this one.
    want = dense + torch.ops.aten.embedding_dense_backward(grad, ids, ROWS, 9, False)
    assert_same(dense + tied_embeddings.gradient_rows(grad, ids, ROWS, 9), want, **EXACT)
    assert device == "cpu" or want[7, 0] == 4096 + 64


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_no_tokens(dtype, device):
    ids, grad = tokens(device, 0), torch.ones(0, WIDTH, dtype=dtype, device=device)
    assert not tied_embeddings.gradient_rows(grad, ids, ROWS, -1).to_dense().any()


def test_changing_lengths_compile_once(device):
    jitted, (table, weights) = jit(tied, executors=["triton"], dynamic=True), parameters(device)
    for length in (5, 3, 40):
        ids = tokens(device, 2, length)
        got, want = (
            torch.autograd.grad(f(ids, table, weights).sum(), table) for f in (jitted, tied)
        )
        assert_same(got, want, **EXACT)
        assert gives_rows(jitted)
    assert thunderlite.cache_misses(jitted) == 1


def test_a_whole_step(device):
    def program(wrap):
        table, weights = parameters(device)

        @wrap
        def step(ids):
            tied(ids, table, weights).sum().backward()
            return table.grad.abs().sum()

        return [step(tokens(device)) for _ in range(3)], table.grad

    assert gives_rows(agree(program))


def test_second_derivatives_and_anomaly_mode(device):
    def program(wrap):
        (table, weights), run, ids = parameters(device), wrap(tied), tokens(device)
        with torch.autograd.set_detect_anomaly(True):
            first = torch.autograd.grad(run(ids, table, weights).sum(), table)
        (grad,) = torch.autograd.grad(run(ids, table, weights).sum(), table, create_graph=True)
        return first, torch.autograd.grad(grad.sum(), table)

    agree(program, **EXACT)


def test_compiled_autograd(device):
    def program(wrap):
        table, weights = parameters(device)
        loss = wrap(tied)(tokens(device), table, weights).sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        return table.grad

    agree(program, **EXACT)


def test_the_tools_take_a_trace_with_rows(device):
    (table, weights), ids = parameters(device), tokens(device)
    jitted = jit(tied, executors=["triton"], transforms=[NaNFinder()])
    jitted(ids, table, weights).sum().backward()
    assert gives_rows(jitted)
    assert "Tied embeddings by rows" in str(thunderlite.explain(jitted))
    assert thunderlite.check(jit(tied, executors=["triton"]), ids, table, weights).ok
