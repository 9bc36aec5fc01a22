"""What can't be captured runs eagerly with one warning, or raises under `fullgraph=True`."""

import random
import warnings
import zlib

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import thunderlite
from tests.support import assert_same, jit
from thunderlite import CaptureError, FallbackWarning

X = torch.tensor([3.0, 1, 2])


class Subclass(torch.Tensor):
    pass


def uses_numpy(x):
    return np.sort(x * 2).tolist()


@torch.compiler.disable
def disabled(x):
    return x + 1


def yields(x):
    yield x


CAUSES = {
    "numpy.sort needs the values of a tensor": (uses_numpy, X),
    "Tensor.numpy": (lambda x: x.numpy().tolist(), X),
    "untyped_storage": (lambda x: (x + 1).untyped_storage().nbytes(), X),
    "crc32 is C code": (lambda x: (zlib.crc32(b"a"), x), X),
    "Subclass is a subclass": (lambda x: x + 1, X.as_subclass(Subclass)),
    "sparse_coo": (lambda x: x.to_dense(), X.to_sparse()),
    "torch.compiler.disable": (lambda x: disabled(x) * 2, X),
    "RandomState|numpy.random": (lambda x: x + np.random.rand() * 0, X),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_one_warning_that_names_the_cause_and_the_line(cause):
    fn, x = CAUSES[cause]
    jitted = thunderlite.jit(fn)
    with pytest.warns(FallbackWarning, match=cause) as caught:
        for _ in range(3):
            assert_same(jitted(x), fn(x))
    (warning,) = (w for w in caught if w.category is FallbackWarning)
    assert f'File "{__file__}", line ' in str(warning.message)
    assert warning.filename == __file__
    assert thunderlite.cache_misses(jitted) == 1
    with pytest.raises(CaptureError, match=cause):
        jit(fn)(x)


def test_the_error_reads_well():
    with pytest.raises(CaptureError) as caught:
        jit(uses_numpy)(X)
    assert str(caught.value) == (
        "numpy.sort needs the values of a tensor.\n"
        f'  File "{__file__}", line {uses_numpy.__code__.co_firstlineno + 1}, in uses_numpy\n'
        "    return np.sort(x * 2).tolist()\n"
        "Use torch.sort, or leave out fullgraph=True to run this function eagerly."
    )
    assert not any("interpreter" in str(entry.path) for entry in caught.traceback)


def test_a_generator_function_runs_eagerly():
    with pytest.warns(FallbackWarning, match="generator"):
        assert list(thunderlite.jit(yields)(1)) == [1]


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("warm", [False, True])
def test_a_failed_capture_leaves_no_mark(fullgraph, warm, capsys):
    def fn(x, state):
        state["calls"].append(random.random())
        state["noise"] = torch.rand(2)
        print("once")
        with torch.no_grad(), torch.autocast("cpu"):
            if x.add_(1).sum() > 0:
                return uses_numpy(x)

    def observe(run):
        torch.manual_seed(0), random.seed(0)
        x, state = X.clone(), {"calls": []}
        try:
            result = run(x, state)
        except CaptureError:
            result = None
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        return result, x, state, modes, torch.rand(1), random.random(), capsys.readouterr().out

    jitted = thunderlite.jit(fn, fullgraph=fullgraph)
    if warm:
        jitted(X - 9, {"calls": []})
        capsys.readouterr()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(2):
            assert_same(observe(jitted), observe((lambda x, state: None) if fullgraph else fn))


def test_a_fallback_is_for_the_calls_that_need_it():
    jitted = thunderlite.jit(lambda x: x * 2)
    with pytest.warns(FallbackWarning):
        jitted(X.to_sparse())
        jitted(X.clone().requires_grad_())
    jitted(X)
    assert thunderlite.last_traces(jitted)


def test_gradients_are_never_lost():
    net, buffer = nn.Linear(3, 1), torch.zeros(1)

    def inside_enable_grad(x):
        with torch.enable_grad():
            return net(x)

    def through_a_write(x):
        buffer.copy_(net(x))

    def of_its_own(x):
        return x.clone().requires_grad_() * 2

    with torch.no_grad():
        assert jit(inside_enable_grad)(X).grad_fn is not None
    jit(through_a_write)(X)
    assert buffer.grad_fn is not None
    assert jit(of_its_own)(X).grad_fn is not None


def test_torch_modes_and_transforms_see_the_operators():
    jitted = thunderlite.jit(lambda x: x @ x)
    x = torch.randn(2, 2)
    jitted(x)
    with pytest.warns(FallbackWarning, match="torch mode"):
        with FlopCounterMode(display=False) as counter:
            jitted(x)
        batched = torch.vmap(jitted)(x[None])
    assert counter.get_total_flops() == 16
    assert_same(batched, (x @ x)[None])


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(3)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.norm(x * float(x.cpu().numpy().max()))


@torch.no_grad()
def test_the_submodules_that_can_be_compiled_are(device):
    net = nn.Sequential(nn.GELU(), nn.Sequential(Awkward(), nn.Softmax(0))).to(device)
    before, x = list(net.modules()), X.to(device)
    jitted = thunderlite.jit(net, executors=["triton"])
    with pytest.warns(FallbackWarning) as caught:
        for _ in range(2):
            assert_same(jitted(x), net(x))
    assert len(caught) == 1
    assert len(thunderlite.last_kernels(jitted)) == 3
    assert net[1][0].calls == 4
    assert list(net.modules()) == before


def test_a_newer_python_says_so_once(monkeypatch):
    monkeypatch.setattr("thunderlite.runtime.dispatcher.SUPPORTED_VERSIONS", ())
    jitted = thunderlite.jit(torch.sin)
    with pytest.warns(FallbackWarning, match="version of Python") as caught:
        assert_same([jitted(X), jitted(X)], [X.sin()] * 2)
    assert len(caught) == 1
