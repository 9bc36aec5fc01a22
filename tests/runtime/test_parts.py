"""A call that falls back runs on the program's own objects, and compiles the modules it calls."""

import copy
import gc
import pickle
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import thunderlite
from tests.support import assert_same, check, names
from thunderlite import FallbackWarning
from thunderlite.torch_internals import COMPILED_CALL

X = torch.tensor([3.0, -1, 2])


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield
    assert vars(nn.Module)[COMPILED_CALL] is None


class Eager(nn.Module):
    """Can't be captured. Its `forward` is `body(self, x)`."""

    def __init__(self, body, **children):
        super().__init__()
        self.body = body
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        x.numpy()
        return self.body(self, x)


class Compiles(thunderlite.Transform):
    count = 0

    def transform_trace_post_optimization(self, computation_trace, **kwargs):
        self.count += 1
        return computation_trace


def fall_back(jitted, calls=2):
    """The result of the last call, after one warning in all."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [jitted(X) for _ in range(calls)]
    assert [w.category for w in caught].count(FallbackWarning) == 1
    return results[-1]


def compiled(jitted):
    """The torch calls that ran compiled."""
    traces = thunderlite.last_traces(jitted)
    return [name for t in traces if t.provenance.name == "Capture" for name in names(t)]


def test_the_program_sees_its_own_modules():
    def body(self, x):
        return self, type(self), list(self.children()), self.act(x) * scales[self.act]

    net = Eager(body, act=nn.Tanh())
    scales = {net.act: 2}
    jitted = thunderlite.jit(net)
    assert_same(fall_back(jitted), (net, Eager, [net.act], X.tanh() * 2))
    assert compiled(jitted) == ["tanh"]


def test_the_program_can_change_and_copy_its_modules():
    def body(self, x):
        self.layers.insert(0, copy.deepcopy(self.layers[-1]))
        self.table.pop("unused")
        return self.layers(x)

    table = nn.ModuleDict({"unused": nn.ReLU()})
    net = Eager(body, layers=nn.Sequential(nn.Linear(3, 3)), table=table)
    assert_same(fall_back(thunderlite.jit(net), calls=1), net.layers(X))
    assert len(net.layers) == 2 and not table
    assert type(pickle.loads(pickle.dumps(net.layers))[0]) is nn.Linear


def test_hooks_get_their_own_modules_once_a_call():
    seen = []
    net = Eager(lambda self, x: self.act(x), act=nn.Tanh())
    net.register_forward_pre_hook(lambda module, args: seen.append(module))
    net.act.register_forward_hook(lambda module, args, out: seen.append(module) or out.cos())
    jitted = thunderlite.jit(net)
    assert_same(fall_back(jitted), X.tanh().cos())
    assert seen == [net, net.act] * 2
    assert compiled(jitted) == ["tanh", "cos"]


def test_a_call_method_of_a_part_runs_once():
    class Doubled(nn.Tanh):
        def __call__(self, x):
            return super().__call__(x) * 2

    jitted = thunderlite.jit(Eager(lambda self, x: self.act(x), act=Doubled()))
    assert_same(fall_back(jitted), X.tanh() * 2)
    assert compiled(jitted) == ["tanh"]


def test_functions_and_methods_run_in_parts_too():
    net = Eager(lambda self, x: self.act(x), act=nn.Tanh())
    for jitted in (thunderlite.jit(lambda x: net(x)), thunderlite.jit(net).forward):
        assert_same(fall_back(jitted), X.tanh())
        assert compiled(jitted) == ["tanh"]


def test_the_traces_are_those_of_the_last_call():
    net = Eager(lambda self, x: (self.a if x[0] > 0 else self.b)(x), a=nn.Tanh(), b=nn.Sigmoid())
    jitted = thunderlite.jit(net)
    fall_back(jitted)
    jitted(-X)
    assert compiled(jitted) == ["sigmoid"]


def test_a_module_that_each_call_makes_is_compiled_once():
    compiles = Compiles()
    jitted = thunderlite.jit(Eager(lambda self, x: nn.Softmax(0)(x)), transforms=[compiles])
    assert_same(fall_back(jitted, calls=5), X.softmax(0))
    assert compiles.count == 1


def test_modules_of_one_class_have_their_own_limits(monkeypatch):
    monkeypatch.setattr("thunderlite.runtime.dispatcher.MAX_COMPILES", 2)
    layers = nn.ModuleList(nn.Linear(3, n) for n in range(1, 5))
    jitted = thunderlite.jit(Eager(lambda self, x: [layer(x) for layer in layers]))
    assert_same(fall_back(jitted), [layer(X) for layer in layers])
    assert compiled(jitted) == ["linear"] * 4


@pytest.mark.parametrize(
    "disable",
    [torch.compiler.disable, lambda module: torch.compiler.disable(lambda x: module(x))],
    ids=["module", "function"],
)
def test_nothing_under_compiler_disable_is_compiled(disable):
    disabled, after = disable(nn.Sequential(nn.Sigmoid())), nn.Tanh()
    jitted = thunderlite.jit(lambda x: after(disabled(x)))
    assert_same(fall_back(jitted), X.sigmoid().tanh())
    assert compiled(jitted) == ["tanh"]


def test_torch_compile_works_inside_a_fallback():
    class Doubled(nn.Sigmoid):
        def __call__(self, x):
            return super().__call__(x) * 2

    act, own = Doubled(), nn.Sequential(nn.Tanh())
    function = torch.compile(lambda x: act(x), backend="eager", fullgraph=True)
    own.compile(backend="eager")
    jitted = thunderlite.jit(Eager(lambda self, x: own(function(x))))
    assert_same(fall_back(jitted), (X.sigmoid() * 2).tanh())


def test_a_jitted_part_keeps_its_own_cache():
    inner = thunderlite.jit(nn.Tanh())
    assert_same(fall_back(thunderlite.jit(Eager(lambda self, x: inner(x)))), X.tanh())
    assert (thunderlite.cache_misses(inner), thunderlite.cache_hits(inner)) == (1, 1)


def test_other_threads_notice_nothing():
    compiles, act = Compiles(), nn.Sigmoid()
    before, during = check(nn.Sequential(act), X), thunderlite.jit(nn.Sequential(act))

    def elsewhere():
        with torch.no_grad():
            return [act(X), before(X), during(X)]

    def body(self, x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(elsewhere).result()

    jitted = thunderlite.jit(Eager(body), transforms=[compiles])
    assert_same(fall_back(jitted), elsewhere())
    assert compiles.count == 0
    assert thunderlite.cache_misses(before) == thunderlite.cache_misses(during) == 1


def test_a_fallback_outlasts_that_of_another_thread():
    started, may_end = threading.Event(), threading.Event()
    first = thunderlite.jit(Eager(lambda self, x: (started.set(), may_end.wait(60))))

    def body(self, x):
        may_end.set()
        running.result()
        return self.act(x)

    second = thunderlite.jit(Eager(body, act=nn.Tanh()))
    with pytest.warns(FallbackWarning), ThreadPoolExecutor(1) as pool:
        running = pool.submit(first, X)
        assert started.wait(60)
        second(X)
    assert compiled(second) == ["tanh"]


def test_nothing_is_left_behind_or_kept_alive():
    layers = [nn.Linear(3, 3)]
    before, alive = dict(vars(layers[0])), weakref.ref(layers[0])
    jitted = thunderlite.jit(Eager(lambda self, x: (layers[0](x), getattr(self, COMPILED_CALL))))
    assert fall_back(jitted)[1] is None
    assert compiled(jitted) == ["linear"] and vars(layers[0]) == before
    layers.clear()
    gc.collect()
    assert alive() is None


def test_an_error_in_a_part_is_the_programs():
    jitted = thunderlite.jit(Eager(lambda self, x: self.linear(x), linear=nn.Linear(2, 2)))
    with pytest.warns(FallbackWarning), pytest.raises(RuntimeError, match="shapes cannot be"):
        jitted(X)


def test_gradients_flow_through_the_parts():
    net = Eager(lambda self, x: self.linear(x), linear=nn.Linear(3, 1))
    with torch.enable_grad():
        fall_back(thunderlite.jit(net)).backward()
    assert_same(net.linear.weight.grad, X[None])


@pytest.mark.filterwarnings("ignore:.*torch.jit.*(deprecated|not supported)")
def test_a_torchscript_part_runs_as_it_is():
    traced = torch.jit.trace(nn.Sequential(nn.Linear(3, 3)), X)
    jitted, want = thunderlite.jit(nn.Sequential(traced, nn.Tanh())), traced(X).tanh()
    assert_same(fall_back(jitted), want)
    assert compiled(jitted) == ["tanh"]
