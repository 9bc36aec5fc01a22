"""Convolutions run with their channels last, and nothing outside can tell."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import thunderlite
from tests.support import assert_same, jit, verify_all
from thunderlite import ops
from thunderlite.extend import FusionExecutor
from thunderlite.fusion.launchers import in_torch
from thunderlite.ir import Level
from thunderlite.transforms import channels_last, stem_convolutions


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    """In float32 without TF32, so that a layout changes only the order of a sum."""
    monkeypatch.setattr(channels_last, "LEAST_PRODUCTS", 0)
    monkeypatch.setattr(channels_last, "_may_use_tf32", lambda: True)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def convolutions(traces):
    return [op for t in traces for op in t.operators() if op.sym.name.startswith("convolution")]


def is_turned(op):
    x, weight = op.args[:2] if op.sym.name == "convolution" else op.args[1:3]
    return all(t.strides[1] == 1 or t.shape[1] == 1 for t in (x, weight))


def whole(*shape, device, dtype=torch.float32):
    return torch.randint(-2, 3, shape).to(device, dtype)


def conv(x, w, **options):
    return F.conv2d(x, w, padding=1, **options)


def written_in_place(x, w):
    y = conv(x, w)
    view = y[:, :2]
    z = conv(y.clone(), w)
    view.mul_(2)
    return conv(y, w) + z, view


def input_written_between(x, w):
    y = conv(x.detach(), w.detach())
    with torch.no_grad():
        x.add_(1)
    return conv(x, w) + y


def hooked(x, w):
    y = conv(x, w).relu()
    if y.requires_grad:
        y.register_hook(lambda grad: grad.view(-1).flip(0).view(grad.shape))
    return conv(y, w)


PROGRAMS = {
    "a residual": lambda x, w: (conv(conv(x, w).relu_(), w) + x).relu(),
    "results on the way": lambda x, w: ((y := conv(x, w)), (z := y.relu()), conv(z, w)),
    "views": lambda x, w: conv(conv(x, w).view(2, 4, 5, 6), w).flatten(1),
    "addresses": lambda x, w: conv(x, w).relu().as_strided((5, 4), (7, 2), 3) * 1,
    "a library call": lambda x, w: conv(conv(x, w).cumsum(1), w),
    "pooling": lambda x, w: conv(F.max_pool2d(conv(x, w), 3, 2, 1), w).sum((2, 3)),
    "cat and chunk": lambda x, w: conv(torch.cat(conv(x, w).chunk(2, 1)[::-1], 1), w),
    "a gate by channel": lambda x, w: conv((y := conv(x, w)) * y[:, :, :1, :1].sign(), w),
    "transposed": lambda x, w: F.conv_transpose2d(conv(x, w), w, stride=2),
    "a window of one": lambda x, w: F.conv2d(conv(x, w), w[:, :, :1, :1] * 1, w[:, 0, 0, 0]),
    "one channel": lambda x, w: conv(conv(conv(x, w), w[:1]), w[:, :1] * 1),
    "a checkpoint": lambda x, w: conv(
        checkpoint(lambda y: conv(y.relu(), w).relu(), conv(x, w), use_reentrant=False), w
    ),
    "a branch": lambda x, w: conv(y, w) if (y := conv(x, w)).abs().sum() > 0 else y,
    "a constant": lambda x, w: conv(x - x.new_tensor([1, 2, 3, 4]).view(4, 1, 1), w),
    "constant indices": lambda x, w: conv(conv(x, w)[:, torch.tensor([1, 0, 3, 2])], w),
    "a write in place": written_in_place,
    "a write to the input": input_written_between,
    "a hook": hooked,
}


def outcome(fn, given, takes_gradients):
    args = [t.clone().requires_grad_(takes_gradients) for t in given]
    results = fn(*args)
    results = list(results) if isinstance(results, tuple) else [results]
    if takes_gradients:
        results += torch.autograd.grad(sum((r * r.detach().sign()).sum() for r in results), args)
    return [*results, *args]


@pytest.mark.parametrize("takes_gradients", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_strides_are_eagers(name, takes_gradients, device):
    fn, given = PROGRAMS[name], (whole(2, 4, 6, 5, device=device), whole(4, 4, 3, 3, device=device))
    jitted = jit(fn, executors=["triton"])
    got, want = (outcome(f, given, takes_gradients) for f in (jitted, fn))
    assert_same(got, want, rtol=1e-5, atol=1e-2)
    assert [t.is_contiguous() for t in got] == [t.is_contiguous() for t in want]
    verify_all(jitted)
    assert any(map(is_turned, convolutions(thunderlite.last_traces(jitted)[-1:])))


def test_second_derivatives(device):
    def penalty(fn):
        x, w = (t.clone().requires_grad_() for t in given)
        (grad,) = torch.autograd.grad(fn(x, w).sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), (x, w))

    def fn(x, w):
        return conv(conv(x, w).tanh(), w).view(-1).square()

    given = whole(2, 4, 6, 5, device=device) / 8, whole(4, 4, 3, 3, device=device) / 8
    assert_same(penalty(jit(fn, executors=["triton"])), penalty(fn), rtol=1e-4, atol=1e-4)


def test_second_derivatives_view_what_was_made_from_a_twin(device):
    def penalty(run):
        x, w = (t.clone().requires_grad_() for t in given)
        (grad,) = torch.autograd.grad(run(x, w).sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), (x, w))

    def fn(x, w):
        return (conv(x, w) * torch.arange(2, device=device).view(2, 1, 1, 1, 1)).view(-1).square()

    given = whole(2, 4, 6, 5, device=device), whole(4, 4, 3, 3, device=device)
    assert_same(penalty(jit(fn, executors=["triton"])), penalty(fn), rtol=1e-5, atol=1e-2)


class InTorch(FusionExecutor):
    """Runs its regions as a fuser does whose kernels have failed to compile."""

    def can_fuse(self, bsym):
        return bsym.sym.level is Level.OPERATOR and ops.has_lowering(bsym.sym)

    def compile(self, region):
        return in_torch(region)


NORMS = {
    "after": lambda x, w: F.group_norm(conv(x, w), 2),
    "before": lambda x, w: conv(F.group_norm(x, 2), w),
    "of rows": lambda x, w: F.layer_norm(conv(x, w), (5,)),
    "of squares": lambda x, w: F.rms_norm(conv(x, w), (5,)),
}


@pytest.mark.parametrize("name", NORMS)
def test_pytorchs_norms_get_no_twins(name, device):
    fn, given = NORMS[name], (whole(2, 4, 6, 5, device=device), whole(4, 4, 3, 3, device=device))
    jitted = jit(fn, executors=[InTorch("in_torch")])
    assert_same(*(outcome(f, given, True) for f in (jitted, fn)), rtol=1e-4, atol=1e-3)
    assert all(map(is_turned, convolutions(thunderlite.last_traces(jitted)[-1:])))


@pytest.mark.parametrize("changed", ["input", "result"])
def test_the_source_of_a_saved_copy_may_change(changed, device):
    def fn(x, w):
        source = x if changed == "input" else x * 2
        return source, conv(source.contiguous(), w)

    def gradient(run):
        own = w.clone().requires_grad_()
        source, y = run(x.contiguous(memory_format=torch.channels_last), own)
        source.add_(1)
        return torch.autograd.grad(y.sum(), own)

    x, w = whole(2, 4, 6, 5, device=device), whole(4, 4, 3, 3, device=device)
    assert_same(gradient(jit(fn, executors=["triton"])), gradient(fn), rtol=1e-5, atol=1e-2)


def test_a_network_keeps_one_copy_of_each_image(device):
    def layer(before, after):
        return nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU()

    model = nn.Sequential(*layer(4, 6), nn.MaxPool2d(2), *layer(6, 8), *layer(8, 5)).to(device)
    twin, x = copy.deepcopy(model), torch.randn(3, 4, 6, 8, device=device)
    jitted = jit(twin, executors=["triton"])
    for m in (model, jitted):
        m(x).sin().sum().backward()
    grads = [[p.grad for p in m.parameters()] for m in (twin, model)]
    assert_same(*grads, rtol=1e-3, atol=1e-3, check_stride=True)
    forward, backward = thunderlite.last_traces(jitted), thunderlite.last_backward_traces(jitted)
    assert all(map(is_turned, convolutions([forward[-1], backward[-1]])))
    inner = [p for p in forward[-1].output[1] if p.ndim == 4 and p.shape[:2] in ((3, 6), (3, 8))]
    assert inner and all(p.strides[1] == 1 for p in inner)


def test_sizes_may_change(device):
    jitted, w = (
        jit(PROGRAMS["a residual"], executors=["triton"], dynamic=True),
        whole(4, 4, 3, 3, device=device),
    )
    for shape in ((2, 4, 6, 5), (3, 4, 7, 9)):
        given = whole(*shape, device=device), w
        got, want = (outcome(f, given, True) for f in (jitted, PROGRAMS["a residual"]))
        assert_same(got, want, check_stride=True, rtol=1e-5, atol=1e-2)
    assert all(map(is_turned, convolutions(thunderlite.last_traces(jitted)[-1:])))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("stride", [1, 2, 4])
def test_a_convolution_that_raises_gives_eagers_error(stride, dtype, device):
    x, w = (whole(*s, device=device, dtype=dtype) for s in ((2, 3, 8, 8), (4, 2, 4, 4)))
    with pytest.raises(RuntimeError, match="to have 2 channels"):
        jit(lambda x, w: F.conv2d(x, w, stride=stride), executors=["triton"])(x, w)


def test_small_convolutions_stay(monkeypatch, device):
    monkeypatch.setattr(channels_last, "LEAST_PRODUCTS", 1 << 26)
    jitted = jit(conv, executors=["triton"])
    jitted(whole(2, 4, 6, 5, device=device), whole(4, 4, 3, 3, device=device))
    assert not any(map(is_turned, convolutions(thunderlite.last_traces(jitted)[-1:])))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    "channels, window, stride, padding",
    [(3, (7, 7), 2, 3), (1, (3, 3), 2, 0), (4, (5, 4), (3, 2), (2, 1)), (3, (11, 11), 4, 2)],
)
def test_a_stem_has_stride_one(channels, window, stride, padding, layout, monkeypatch, device):
    def fn(x, w, bias):
        return F.conv2d(x, w, bias, stride, padding).relu_()

    monkeypatch.setattr(stem_convolutions, "LEAST_PRODUCTS", 0)
    x, w, bias = (
        whole(*shape, device=device, dtype=torch.float16)
        for shape in ((2, channels, 17, 16), (8, channels, *window), (8,))
    )
    given, jitted = (x.contiguous(memory_format=layout), w, bias), jit(fn, executors=["triton"])
    got, want = (outcome(f, given, True) for f in (jitted, fn))
    assert_same(got, want, rtol=0, atol=0)
    assert got[0].stride() == want[0].stride()
    (op,) = convolutions(thunderlite.last_traces(jitted)[-1:])
    assert set(op.args[3]) == {1} and op.args[0].shape[1] % 8 == 0
