"""What the forward saves, and when the backward lets go of it."""

import itertools
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import thunderlite
from tests.autograd.checking import agree, agree_on, leaf, saved_by
from tests.support import assert_same, jit, names
from thunderlite.fusion import levels
from thunderlite.fusion.max_flow import Network


def saved_beyond_inputs(fn, *args, executor="triton"):
    _, saved = saved_by(jit(fn, executors=[executor]), *args)
    given = {t.untyped_storage().data_ptr() for t in args}
    return sorted(size for address, size in saved.items() if address not in given)


def test_pointwise_work_is_done_again(device):
    x = leaf(64, 64, device=device)
    assert saved_beyond_inputs(lambda x: F.gelu(x.sin().exp()).tanh() * x, x) == []
    assert saved_beyond_inputs(lambda x: F.gelu(x @ x).tanh() @ x, x) == [x.nbytes]


def test_matmuls_and_long_reductions_are_not(device):
    def fn(x, w):
        return F.layer_norm(x @ w, (64,)).softmax(-1) @ w

    x, w = leaf(32, 64, device=device), leaf(64, 64, device=device)
    *statistics, product = saved_beyond_inputs(fn, x, w)
    assert product == x.nbytes and set(statistics) == {32 * 4}
    jitted = agree_on(fn, (32, 64), (64, 64), device=device, rtol=1e-3, atol=1e-3)
    assert names(thunderlite.last_backward_traces(jitted)[-1]).count("mm") == 4


def test_cross_entropy_saves_its_narrow_logits_alone(device):
    x, target = leaf(8, 512, device=device, dtype=torch.bfloat16), torch.arange(8, device=device)
    assert sum(saved_beyond_inputs(lambda x, t: F.cross_entropy(x.float(), t), x, target)) < 100


def test_a_dropout_mask_comes_from_its_seed(device):
    def fn(x):
        return F.dropout(x, 0.25) + 10 * F.dropout(x, 0.5)

    x = torch.ones(4096, device=device, requires_grad=True)
    assert sum(saved_beyond_inputs(fn, x)) <= 64
    jitted = jit(fn, executors=["triton"])
    first, second = jitted(x), jitted(x)
    assert not torch.equal(first, second)
    for y in (first, second):
        assert_same(torch.autograd.grad(y.sum(), x)[0], y.detach())
        assert abs((y == 0).float().mean() - 0.125) < 0.03


@pytest.mark.parametrize("retain_graph", [False, True])
def test_saved_tensors_are_freed_as_the_backward_goes(retain_graph):
    references, alive = [], []

    def count(grad, result):
        alive.append(sum(r() is not None for r in references))
        return grad * (1 - result * result)

    def pack(tensor):
        if not tensor.requires_grad:
            references.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    def fn(x):
        return (((x.tanh() @ x).tanh() @ x).tanh() @ x).sum()

    executor = thunderlite.extend.OperatorExecutor("counting")
    executor.register_operator("count", fn=count, replaces=torch.ops.aten.tanh_backward.default)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = jit(fn, executors=[executor])(leaf(4, 4))
    loss.backward(retain_graph=retain_graph)
    assert alive == ([3, 3, 3] if retain_graph else [3, 2, 1])


def blocks(device, p=0.0):
    def block():
        layers = nn.Linear(8, 32), nn.ReLU(inplace=True), nn.Dropout(p), nn.Linear(32, 8)
        return nn.Sequential(*layers, nn.LayerNorm(8))

    return nn.ModuleList(block() for _ in range(3)).to(device)


def checkpointed(net, use_reentrant):
    def fn(x):
        for block in net:
            x = checkpoint(lambda h, f=block: h + f(h), x, use_reentrant=use_reentrant)
        return x

    return fn


@pytest.mark.parametrize("executor", ["torch", "triton"])
@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_checkpoint_saves_only_its_input(use_reentrant, executor, device):
    def program(wrap):
        net, x = blocks(device), leaf(16, 8, device=device)
        wrap(checkpointed(net, use_reentrant))(x).sin().sum().backward()
        return x.grad, [p.grad for p in net.parameters()]

    agree(program, executor, rtol=1e-4, atol=1e-4)
    net, x = blocks(device), leaf(16, 8, device=device)
    fn = checkpointed(net, use_reentrant)
    saved = saved_beyond_inputs(lambda x, *_: fn(x), x, *net.parameters(), executor=executor)
    assert saved == [x.nbytes] * 2


@pytest.mark.parametrize("executor", ["torch", "triton"])
def test_a_checkpoint_draws_its_masks_once(executor, device):
    def fn(x):
        return checkpoint(lambda h: F.dropout(h * h, 0.5).exp(), x, use_reentrant=False)

    x = leaf(8192, device=device)
    assert sum(saved_beyond_inputs(fn, x, executor=executor)) < x.numel()
    y = jit(fn, executors=[executor])(x)
    state = torch.random.get_rng_state()
    assert_same(
        torch.autograd.grad(y.sum(), x)[0], (4 * x * y * (y != 1)).detach(), rtol=1e-4, atol=1e-2
    )
    assert torch.equal(state, torch.random.get_rng_state())


def test_a_checkpoint_repeats_attention_with_dropout(device):
    def attend(x):
        return F.scaled_dot_product_attention(x.sin(), x, x, dropout_p=0.3).cos()

    def fn(x):
        return checkpoint(attend, x, use_reentrant=False)

    agree_on(fn, (2, 2, 64, 32), device=device, executor="torch", rtol=1e-3, atol=1e-4)
    x = leaf(2, 2, 64, 32, device=device)
    assert sum(saved_beyond_inputs(fn, x, executor="torch")) < x.nbytes / 4


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_jitted_module_inside_eagers_checkpoint(use_reentrant, device):
    def program(wrap):
        net, table = wrap(blocks(device)[0]), nn.Embedding(5, 8).to(device)
        look_up = wrap(lambda x: (x * table(x.argmax(-1) % 5)).sin())
        x = leaf(4, 8, device=device)
        for _ in range(2):
            checkpoint(lambda h: look_up(net(h)), x, use_reentrant=use_reentrant).sum().backward()
        return x.grad, table.weight.grad

    agree(program, rtol=1e-4, atol=1e-4)


def test_a_reentrant_checkpoint_of_constants_has_no_gradient():
    net = nn.Linear(2, 2)
    with pytest.warns(UserWarning, match="None of the inputs"):
        assert not jit(lambda x: checkpoint(net, x, use_reentrant=True))(
            torch.ones(2)
        ).requires_grad


@pytest.mark.parametrize("seed", range(20))
def test_the_cut_is_a_minimum(seed):
    rng, network = random.Random(seed), Network()
    edges = [(*rng.sample(range(8), 2), rng.randint(0, 9)) for _ in range(24)]
    for edge in edges:
        network.add(*edge)

    def capacity(side):
        return sum(c for a, b, c in edges if a in side and b not in side)

    sides = ({0, *rest} for n in range(7) for rest in itertools.combinations(range(1, 7), n))
    assert capacity(network.source_side(0, 7)) == min(map(capacity, sides))


def test_values_are_made_again_in_the_kernels_that_use_them(monkeypatch, device):
    def fn(x, *weights):
        for gate, up, down in zip(*[iter(weights)] * 3):
            x = x + (F.silu(x @ gate) * (x @ up)) @ down / 100
        return x

    # As for large tensors, no region takes in unrelated work.
    monkeypatch.setattr(levels, "MEMORY_BUDGET", 1)
    shapes = [(4, 8), *[(8, 16), (8, 16), (16, 8)] * 3]
    jitted = agree_on(fn, *shapes, device=device, rtol=1e-3, atol=1e-4)
    steps = thunderlite.last_backward_traces(jitted)[-1].bound_symbols
    wide = [b for b in steps if b.sym.kernels and b.outputs[0].shape == (4, 16)]
    assert [(len(b.sym.kernels), len(b.inputs), len(b.outputs)) for b in wide] == [(1, 3, 3)] * 3


@pytest.mark.parametrize("executor", ["torch", "triton"])
def test_a_checkpoint_repeats_batch_norms_and_writes_to_slices(executor, device):
    def make():
        linear, norms = nn.Linear(8, 8).to(device), [nn.BatchNorm1d(8).to(device) for _ in range(3)]

        def block(x):
            for norm in norms:
                y = linear(x)
                early = y + 1
                y[:, :2] = x[:, 2:4] * 2
                x = norm(y).relu_() * early.sin()
            return x

        return lambda x: checkpoint(block, x, use_reentrant=False)

    def program(wrap):
        return torch.autograd.grad(wrap(make())(x := leaf(256, 8, device=device)).sum(), x)

    agree(program, executor, rtol=1e-3, atol=1e-3)
    x = leaf(256, 8, device=device)
    assert sum(saved_beyond_inputs(make(), x, executor=executor)) < x.nbytes / 4


def normed_convolutions(activation, device):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(2, 3, 1), torch.nn.BatchNorm2d(3), activation()
    return torch.nn.Sequential(*layers, torch.nn.Conv2d(3, 1, 1)).to(device, torch.float64)


def test_a_batch_norms_result_is_made_again_though_its_statistics_change(device):
    def state(model):
        # The second call changes the running statistics before the first one's backward.
        (model(x).square().sum() + model(x * 2).sum()).backward()
        return [*(p.grad for p in model.parameters()), *model.buffers()]

    x = torch.randn(4, 2, 5, 6, device=device, dtype=torch.float64)
    ours, theirs = (normed_convolutions(torch.nn.SiLU, device) for _ in range(2))
    jitted = thunderlite.jit(ours, executors=["triton"], fullgraph=True)
    torch.testing.assert_close(state(jitted), state(theirs))
    saved = thunderlite.last_traces(jitted)[-1].output[1]
    assert sum(p.shape == (4, 3, 5, 6) for p in saved) == 2


def test_a_relus_result_is_made_again_for_its_mask_and_for_a_convolution(device):
    def gradients(model):
        return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))

    x = torch.randn(4, 2, 9, 10, device=device, dtype=torch.float64)
    ours, theirs = (normed_convolutions(torch.nn.ReLU, device) for _ in range(2))
    jitted = thunderlite.jit(ours, executors=["triton"], fullgraph=True)
    torch.testing.assert_close(gradients(jitted), gradients(theirs))
    saved = thunderlite.last_traces(jitted)[-1].output[1]
    assert sum(p.shape == (4, 3, 9, 10) for p in saved) == 1
