"""Functions that take gradients themselves, up to whole steps of training."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunderlite
from tests.architectures import MAKERS
from tests.autograd.checking import agree, leaf
from tests.support import assert_same, jit
from thunderlite.runtime.undo import Undo

OPTIMIZERS = {
    "sgd": lambda ps: torch.optim.SGD(ps, lr=0.1, momentum=0.9, weight_decay=0.01),
    "adamw": lambda ps: torch.optim.AdamW(ps, lr=0.01),
    "foreach": lambda ps: torch.optim.AdamW(ps, lr=0.01, foreach=True),
    "fused": lambda ps: torch.optim.AdamW(ps, lr=0.01, fused=True),
}
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def network(device):
    layers = nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.SiLU(inplace=True), nn.Linear(8, 3)
    net = nn.Sequential(*layers)
    net.unused = nn.Parameter(torch.ones(2))
    return net.to(device)


def batch(device):
    return torch.randn(8, 6).to(device), torch.randint(3, (8,)).to(device)


def step_of(net, optimizer, set_to_none=True):
    def step(x, target):
        loss = F.cross_entropy(net(x), target, label_smoothing=0.1)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad(set_to_none)
        return loss, norm

    return step


@pytest.mark.parametrize("executor", ["torch", "triton"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_whole_step(name, executor, device):
    def program(wrap):
        optimizer = OPTIMIZERS[name]((net := network(device)).parameters())
        step = wrap(step_of(net, optimizer, set_to_none=name != "sgd"))
        results = [step(*batch(device)) for _ in range(6)]
        grads = [p.grad for p in net.parameters()]
        return results, net.state_dict(), optimizer.state_dict(), grads

    jitted = agree(program, executor, **CLOSE)
    assert thunderlite.cache_misses(jitted) <= 3
    assert thunderlite.last_backward_traces(jitted)
    assert bool(thunderlite.last_kernels(jitted)) == (executor == "triton")


def test_eager_resumes_from_the_optimizers_state(device):
    def program(wrap):
        optimizer = OPTIMIZERS["adamw"]((net := network(device)).parameters())
        step = wrap(step_of(net, optimizer))
        for _ in range(3):
            step(*batch(device))
        torch.save((net.state_dict(), optimizer.state_dict()), stored := io.BytesIO())
        optimizer = OPTIMIZERS["adamw"]((net := network(device)).parameters())
        for holder, state in zip((net, optimizer), torch.load(io.BytesIO(stored.getvalue()))):
            holder.load_state_dict(state)
        return step_of(net, optimizer)(*batch(device)), net.state_dict()

    agree(program, **CLOSE)


def test_a_step_with_accumulation_a_schedule_and_a_logged_loss(device):
    def program(wrap):
        optimizer = OPTIMIZERS["adamw"]((net := network(device)).parameters())
        schedule, log = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10), []

        def step(batches):
            optimizer.zero_grad()
            for x, target in batches:
                (loss := F.cross_entropy(net(x), target) / 2).backward()
            optimizer.step()
            log.append(loss.item())

        wrapped = wrap(step)
        for _ in range(8):
            wrapped([batch(device), batch(device)])
            schedule.step()
        return log, net.state_dict(), [p.grad for p in net.parameters()]

    assert thunderlite.cache_misses(agree(program, **CLOSE)) <= 4


def test_a_step_with_a_grad_scaler(device):
    def program(wrap):
        optimizer = OPTIMIZERS["sgd"]((net := network(device)).parameters())
        scaler = torch.amp.GradScaler(device, init_scale=2.0**19, growth_interval=2)

        def step(x, target):
            with torch.autocast(device, torch.float16):
                loss = F.cross_entropy(net(x), target)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        wrapped, scales = wrap(step), []
        for _ in range(6):
            wrapped(*batch(device))
            scales.append(scaler.get_scale())
        assert min(scales) < 2.0**19
        return scales, list(net.parameters())

    agree(program, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MixtralForCausalLM"])
def test_a_whole_step_of_a_stock_model(name):
    model, make_inputs = MAKERS[name]()
    model.set_experts_implementation("eager")

    def program(wrap):
        optimizer = OPTIMIZERS["sgd"]((net := copy.deepcopy(model)).parameters())

        def step(ids):
            loss = net(ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        wrapped = wrap(step)
        return [wrapped(make_inputs()["input_ids"]) for _ in range(3)], net.state_dict()

    agree(program, "torch", **CLOSE)


def test_gradients_own_their_memory_and_have_their_leaves_strides(device):
    def fn(a, b, c, cotangent):
        (a + b + c.t()).backward(cotangent)
        a.grad.mul_(2)

    def program(wrap):
        leaves, cotangent = [leaf(2, 2, device=device) for _ in range(3)], torch.eye(2).to(device)
        wrapped = wrap(fn)
        for _ in range(3):
            wrapped(*leaves, cotangent)
        return [(t.grad, t.grad.stride()) for t in leaves], cotangent

    agree(program)


def test_hooks_of_parameters_run_once(device):
    def program(wrap):
        net, calls, seen = nn.Linear(2, 2).to(device), [], []
        net.weight.register_hook(lambda grad: calls.append(1) or grad * 2)
        net.bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        step = wrap(lambda x: net(x).square().sum().backward())
        for _ in range(3):
            step(torch.ones(2, device=device))
        return calls, seen, net.weight.grad

    agree(program)


def test_a_derivative_inside_can_be_trained_on(device):
    def program(wrap):
        net = nn.Sequential(nn.Linear(3, 8), nn.SiLU(), nn.Linear(8, 1, bias=False)).to(device)

        def forces(x):
            x = x.detach().requires_grad_()
            hidden = net[:2](x)
            return torch.autograd.grad(net[2](hidden).sum(), (x, hidden), create_graph=True)

        wrapped = wrap(forces)
        for _ in range(2):
            sum(t.square().sum() for t in wrapped(torch.randn(4, 3).to(device))).backward()
        return [p.grad for p in net.parameters()]

    agree(program, **CLOSE)


def test_leaves_and_intermediates_made_inside_get_their_gradients(device):
    def fn(x):
        delta = torch.zeros_like(x, requires_grad=True)
        hidden = (x + delta).sin()
        hidden.retain_grad()
        hidden.square().sum().backward()
        return x + delta.grad.sign(), hidden.grad, delta

    def program(wrap):
        wrapped = wrap(fn)
        results = [wrapped(torch.randn(4).to(device)) for _ in range(2)]
        return results, results[1][2].grad, results[1][2].is_leaf

    agree(program)


def test_a_step_that_falls_back_after_its_backward_happens_once():
    def step(net):
        net(torch.ones(2)).sum().backward()
        return net.weight.grad.numpy().sum()

    with pytest.warns(thunderlite.FallbackWarning):
        assert thunderlite.jit(step)(nn.Linear(2, 1)) == 2


def test_a_backward_into_an_earlier_graph_runs_eagerly():
    x = leaf(2)
    with pytest.warns(thunderlite.FallbackWarning, match="before the call"):
        thunderlite.jit(lambda h: h.sum().backward())(x * 3)
    assert_same(x.grad, torch.full((2,), 3.0))


def test_errors_of_a_backward_are_eagers():
    with pytest.raises(RuntimeError, match="only for scalar outputs"):
        jit(lambda x: (x * 2).backward())(leaf(2))
    with pytest.raises(RuntimeError, match="does not require grad"):
        jit(lambda x: x.sum().backward())(torch.ones(2))


def test_asking_for_the_loss_after_the_update_copies_no_parameter(monkeypatch):
    net = nn.Linear(3, 3)
    optimizer = torch.optim.AdamW(net.parameters())

    def step(x):
        (loss := net(x).sum()).backward()
        norm = nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return (loss.detach() * 2).item(), float(norm)

    jitted, copied = jit(step), []
    monkeypatch.setattr(Undo, "save", lambda self, things: copied.extend(things))
    losses = [jitted(torch.ones(3))[0] for _ in range(4)]
    assert copied == [] and losses == sorted(set(losses), reverse=True)
