"""Autograd's own rules hold for compiled functions."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunderlite
from tests.autograd.checking import agree, agree_on, leaf, nodes_behind
from tests.support import assert_same, jit, names
from thunderlite.ir import Level

both = pytest.mark.parametrize("executor", ["torch", "triton"])


def silu_in_place(x, w):
    return F.silu(F.linear(x, w), inplace=True)


def product_in_place(x, w):
    return (x @ w).mul_(x).add_(1).tanh_()


def writes_through_views(x, w):
    h = x * 2
    row = h[1]
    h[:, :2] *= w[:, 2:]
    row.mul_(3)
    h.t()[3].copy_(w[0])
    return h + row, row


def fills_a_buffer(x, w):
    out = torch.zeros(3, 4, 4, dtype=x.dtype, device=x.device)
    for i in range(3):
        out[i] = (x * i).sin() @ w
    return out


def writes_unseen(x, w):
    h = (x * w).sigmoid()
    h.data.mul_(0.5)
    return h


def writes_without_grad(x, w):
    h = x + w
    with torch.no_grad():
        h.clamp_(-0.5, 0.5)
    return h * h


def detached_takes_a_history(x, w):
    h = (x * 2).detach()
    h += w
    return h * x


def returns_views(x, w):
    h = x @ w
    a, b = h.chunk(2)
    return a, b.t(), h, x[0], x, (a * b).sum(), h.detach()


def returns_what_it_uses(x, w):
    h = (x @ w).view(16)
    return h, h.sin(), h.sin().sum() * h


def cuts_between_writes(x, w):
    h = x * w
    seen = h + 1
    later = seen.cos()
    h[0] += later[1]
    return seen, later, h * later


def branches(x, w):
    h = (x @ w).tanh()
    row = h[0]
    if h.sum() > 0:
        return h * row
    return h + row.exp()


def selects(x, w):
    h = x * w
    return h[h > 0].square().mean() + h.masked_select(x > 0).sum() + h[h[:, 0] > -9].matmul(w).sum()


def scales_by_a_number(x, w):
    return (x * w.abs().max().item()).abs() ** (1 + w.abs().min().item()) / w.sum().item()


def makes_a_leaf(x, w):
    scale = torch.ones(4, device=x.device, requires_grad=True)
    return x * scale, w.detach().requires_grad_().sin(), scale


def complex_values(x, w):
    return (torch.complex(x, w).conj() * torch.complex(w, x)).abs() + torch.fft.fft(x).real


PROGRAMS = [
    *(silu_in_place, product_in_place, writes_through_views, fills_a_buffer, writes_unseen),
    *(writes_without_grad, detached_takes_a_history, returns_views, returns_what_it_uses),
    *(cuts_between_writes, branches, selects, scales_by_a_number, makes_a_leaf, complex_values),
]


@both
@pytest.mark.parametrize("fn", PROGRAMS)
def test_gradients(fn, executor, device):
    agree_on(fn, (4, 4), (4, 4), device=device, executor=executor, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fn", [f for f in PROGRAMS if f not in (writes_unseen, makes_a_leaf)])
def test_gradients_of_gradients(fn, device):
    def program(wrap):
        x, w = (leaf(4, 4, device=device, dtype=torch.float64) for _ in range(2))
        results = wrap(fn)(x * 1, w)
        results = results if isinstance(results, tuple) else (results,)
        total, found = sum(t.sin().sum() for t in results), []
        for _ in range(2 if fn is complex_values else 3):
            found += torch.autograd.grad(total, (x, w), create_graph=True, materialize_grads=True)
            total = total + sum(g.tanh().sum() for g in found[-2:])
        return found

    agree(program)


def test_the_backward_is_a_fused_trace(device):
    jitted = agree_on(lambda x, w: (x @ w).sin().exp() * 2, (4, 4), (4, 4), device=device)
    first, *_, last = thunderlite.last_backward_traces(jitted)
    assert {"mm", "cos"} <= set(names(first))
    assert names(last).count("mm") == 2
    assert [b.sym.level for b in last.bound_symbols].count(Level.FUSION) == 1
    assert len(thunderlite.last_kernels(jitted)) == 2
    assert all(b.source.filename == __file__ for b in first.bound_symbols)


def test_a_backward_trace_is_there_before_it_runs_and_not_for_inference():
    jitted = jit(torch.sin)
    jitted(leaf(3))
    assert "cos" in names(thunderlite.last_backward_traces(jitted)[-1])
    jitted(torch.ones(3))
    assert thunderlite.last_backward_traces(jitted) == []


@both
def test_an_unused_output_gives_no_gradient_and_no_nan(executor, device):
    def fn(a, b):
        h = a * 0
        return h + 1, h.sqrt() * b

    def program(wrap):
        wrapped, found = wrap(fn), []
        for used in (0, 1, 0):
            a, b = leaf(3, device=device), leaf(3, device=device)
            wrapped(a, b)[used].sum().backward()
            found += a.grad, b.grad
        return found

    agree(program, executor)


def test_independent_outputs_have_a_backward_each(device):
    def program(wrap):
        a, b = leaf(3, device=device), leaf(3, device=device)
        for output in wrap(lambda a, b: (a.exp() * a, b.sin()))(a, b):
            output.sum().backward()
        return a.grad, b.grad

    agree(program)


def test_cotangents_may_have_any_strides(device):
    def program(wrap):
        x, fn = leaf(4, 4, device=device), wrap(lambda x: (x.sin() @ x).flatten().view(4, 4) * x)
        pool = torch.randn(200).to(device)
        strides = [(4, 1), (1, 4), (0, 0), (0, 1), (1, 0), (1, 1), *((n, 2) for n in range(8, 14))]
        return [torch.autograd.grad(fn(x), x, pool.as_strided((4, 4), s, 3)) for s in strides]

    agree(program)


def test_frozen_and_unfrozen_parameters(device):
    def program(wrap):
        net = nn.Sequential(nn.Linear(3, 3), nn.GELU(), nn.Linear(3, 3)).to(device)
        fn, found = wrap(net), []
        for is_frozen in (True, False, True):
            net.zero_grad()
            net[0].requires_grad_(not is_frozen)
            fn(torch.ones(2, 3, device=device)).sum().backward()
            found.append([p.grad for p in net.parameters()])
        return found

    agree(program)


@pytest.mark.parametrize("at_first", [True, False])
def test_a_function_may_freeze_and_unfreeze(at_first, device):
    def program(wrap):
        a, b = nn.Linear(3, 3).to(device), nn.Linear(3, 3).to(device).requires_grad_(at_first)

        def fn(x):
            b.requires_grad_(False)
            y = b(a(x))
            b.requires_grad_(True)
            return y * b(x)

        wrapped = wrap(fn)
        for _ in range(2):
            wrapped(torch.ones(3, device=device)).sum().backward()
        return [p.grad for p in (*a.parameters(), *b.parameters())]

    agree(program)


def test_grad_mode_may_be_turned_on_inside():
    def fn(x):
        with torch.enable_grad():
            y = x.sin()
        return y, y * 2

    with torch.no_grad():
        y, z = jit(fn)(x := leaf(3))
    assert not z.requires_grad
    assert_same(torch.autograd.grad(y.sum(), x)[0], x.cos())


@both
@pytest.mark.parametrize("pick", [lambda h: h, lambda h: h[1:3], lambda h: h.detach()])
def test_an_input_that_is_changed_in_place_gets_the_history(pick, executor, device):
    def fn(h, w):
        before = h + w
        h.mul_(w).tanh_()
        return before * h

    def program(wrap):
        x, w, wrapped = leaf(4, 4, device=device), leaf(4, device=device), wrap(fn)
        for _ in range(2):
            given = pick(h := x * 2)
            (wrapped(given, w).sum() + given.cos().sum() + h.sin().sum()).backward()
        return x.grad, w.grad

    agree(program, executor)


@pytest.mark.parametrize("pick", [lambda w: w, lambda w: w[1:]])
def test_a_leaf_is_not_changed_in_place(pick):
    jitted, w = jit(lambda h: h.add_(1)), leaf(3)
    jitted(pick(w * 1))
    before = w.clone()
    with pytest.raises(RuntimeError, match="leaf"):
        jitted(pick(w))
    assert_same(w, before)


def test_results_may_be_changed_in_place(device):
    def fn(x, w):
        h = F.linear(x, w, w[0])
        return h, h[0], (x + 1).sigmoid() * 2

    def program(wrap):
        x, w = leaf(2, 3, 3, device=device), leaf(3, 3, device=device)
        h, row, other = wrap(fn)(x, w)
        row.mul_(3)
        (h.relu_() + other.add_(1)).sum().backward()
        return x.grad, w.grad

    agree(program)


def test_what_eager_does_not_save_may_change_before_the_backward(device):
    def fn(x, c):
        y = x + c
        return y, (y * 2).exp().tanh()

    def program(wrap):
        x, c = leaf(5, device=device), torch.ones(5, device=device)
        y, z = wrap(fn)(h := x * 1, c)
        for tensor in (h, c, y):
            tensor.detach().zero_()
        return torch.autograd.grad(z.sum(), x)

    agree(program)


@both
def test_a_saved_tensor_that_is_changed_is_an_error_in_the_backward(executor, device):
    def inside(x):
        h = x * 2
        return h.cos(), h.exp().add_(1)

    x = leaf(3, device=device)
    fine, spoiled = jit(inside, executors=[executor])(x)
    assert_same(torch.autograd.grad(fine.sum(), x, retain_graph=True)[0], -2 * (2 * x).sin())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        spoiled.sum().backward()
    y = jit(torch.sin, executors=[executor])(h := x * 1)
    h.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_an_operator_without_a_derivative_is_an_error_in_the_backward():
    y = jit(lambda x: torch.special.zeta(x, 2.0))(leaf(3))
    with pytest.raises(NotImplementedError, match="zeta"):
        y.sum().backward()


def test_a_second_backward_needs_retain_graph():
    y = jit(lambda x: x.sin().sum())(leaf(3))
    y.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        y.backward()


@both
def test_batch_norm_may_run_twice_before_the_backward(executor, device):
    def program(wrap):
        net = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.ReLU(inplace=True)).to(device)
        fn = wrap(net)
        sum(fn(leaf(2, 2, 3, 3, device=device)).square().sum() for _ in range(2)).backward()
        return [p.grad for p in net.parameters()], list(net.buffers())

    agree(program, executor, rtol=1e-3, atol=1e-3)


def test_the_graph_holds_nothing_once_its_results_are_gone(device):
    jitted = jit(lambda x: ((h := x.exp()), (h @ h).tanh()))
    jitted(leaf(3, 3, device=device))
    gc.disable()
    try:
        x = leaf(3, 3, device=device)
        references = [weakref.ref(t.untyped_storage()) for t in (x, *jitted(x))]
        del x
        assert [r() for r in references] == [None] * 3
    finally:
        gc.enable()


def test_a_large_model_gives_its_last_gradients_first():
    net = nn.Sequential(*(m for _ in range(6) for m in (nn.Linear(1500, 1500), nn.Tanh())))
    x, order = torch.randn(2, 1500), []
    for i, layer in enumerate(net[::2]):
        layer.weight.register_hook(lambda grad, i=i: order.append(i))
    y = jit(net)(x)
    assert len(nodes_behind(y)) >= 4
    got = torch.autograd.grad(y.sum(), list(net.parameters()))
    assert set(order[:2]) == {4, 5} and set(order[-2:]) == {0, 1}
    assert_same(got, torch.autograd.grad(net(x).sum(), list(net.parameters())))


def test_the_gradient_follows_what_a_transform_did():
    class SineToCosine(thunderlite.Transform):
        def transform_traces_pre_prologue(self, prologue, trace, epilogue, **kwargs):
            cosine = thunderlite.ir.Symbol("cos", torch.cos, Level.CALL, path="torch.cos")
            statements = [
                cosine.bind(*b.args, output=b.output) if b.sym.name == "sin" else b
                for b in trace.bound_symbols
            ]
            return prologue, trace.replace(bound_symbols=statements), epilogue

    x = leaf(3)
    jit(lambda x: x.sin() * 2, transforms=[SineToCosine()])(x).sum().backward()
    assert_same(x.grad, -2 * x.sin())


def test_a_replaced_call_has_the_gradient_of_the_original():
    calls = []

    def mine(x, shape):
        calls.append(1)
        return F.layer_norm(x, shape)

    executor = thunderlite.extend.OperatorExecutor("mine")
    executor.register_operator("mine", fn=lambda x, s, **_: mine(x, s), replaces=F.layer_norm)

    def fn(x):
        return F.layer_norm(x.exp(), (4,)).sin().sum()

    x = leaf(3, 4)
    assert_same(*(torch.autograd.grad(f(x), x) for f in (jit(fn, executors=[executor]), fn)))
    assert calls == [1]


def test_a_backward_that_cannot_be_traced_runs_eagerly():
    table = nn.Embedding(5, 2, sparse=True)
    with pytest.raises(thunderlite.CaptureError, match="backward needs"):
        jit(table)(torch.tensor([1]))
    with pytest.warns(thunderlite.FallbackWarning, match="backward needs"):
        thunderlite.jit(table)(torch.tensor([1])).sum().backward()
    assert table.weight.grad.is_sparse


@both
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_outside", [True, False])
def test_autocast(is_outside, dtype, executor, device):
    def program(wrap):
        net = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)).to(device)

        def fn(x):
            with torch.autocast(device, dtype):
                h = net(x)
                with torch.autocast(device, enabled=False):
                    exact = net[0](h.float())
                return h, F.mse_loss(net[2](exact), x)

        wrapped, scaler = wrap(fn), torch.amp.GradScaler(device, init_scale=64.0)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast(device, dtype, enabled=is_outside):
                h, loss = wrapped(torch.randn(4, 8).to(device))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return h, loss, [p.grad for p in net.parameters()], scaler.get_scale()

    agree(program, executor, rtol=2e-2, atol=5e-3)


def test_cotangents_that_no_kernel_can_read(device):
    def program(wrap):
        fn, x = wrap(lambda x: (x @ x).sin() + x.sgn()), leaf(3, 3, device=device)
        found = [torch.autograd.grad(y.sum(), x)[0] for y in (fn(x).sgn(), fn(x))]
        return [g + 0 for g in found], torch.autograd.functional.jacobian(fn, x, vectorize=True)

    agree(program, rtol=1e-4, atol=1e-4)


def test_a_sparse_cotangent(device):
    x, rows = leaf(3, 2, device=device), torch.tensor([2, 0], device=device)
    table = jit(torch.sin, executors=["triton"])(x)
    got = torch.autograd.grad(F.embedding(rows, table, sparse=True).sum(), x)
    assert_same(got, torch.autograd.grad(x.sin()[rows].sum(), x))


def test_gradcheck(device):
    fn = jit(lambda x, w: F.layer_norm(x @ w, (3,)).softmax(0) * x, executors=["triton"])
    inputs = [leaf(3, 3, device=device, dtype=torch.float64) for _ in range(2)]
    assert torch.autograd.gradcheck(fn, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(fn, inputs)
