"""What `jit` returns can be used wherever the original could."""

import abc
import copy
import functools
import gc
import inspect
import io
import pickle
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import thunderlite
from tests.support import assert_same, check, jit

X = torch.arange(3.0)


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x, scale=1):
        return self.linear(x).tanh() * scale

    def twice(self, x):
        return self.forward(self(x))


@thunderlite.jit(fullgraph=True)
def decorated(x, k=2):
    """Multiplies."""
    return x * k


class Doubler:
    @jit
    def apply(self, x):
        return x * 2


def test_a_jitted_module_is_its_module():
    net = Net()
    before = type(net), dict(vars(net))
    jitted = check(net, X)
    assert isinstance(jitted, Net) and repr(jitted) == repr(net)
    assert all(a is b for a, b in zip(jitted.parameters(), net.parameters(), strict=True))
    assert inspect.signature(jitted.forward) == inspect.signature(net.forward)
    assert (type(net), vars(net)) == before
    other = Net()
    jitted.load_state_dict(other.state_dict())
    Net().load_state_dict(jitted.state_dict())
    assert_same(jitted(X), other(X))
    assert jitted.eval() is jitted and not net.training


def test_its_other_methods_call_the_compiled_forward():
    jitted = jit(net := Net())
    assert_same(jitted.twice(X), net.twice(X))
    assert thunderlite.cache_misses(jitted) + thunderlite.cache_hits(jitted) == 2


def test_it_survives_to():
    jitted = check(net := Net(), X)
    assert jitted.to(torch.float64) is jitted
    assert_same(jitted(X.double()), net(X.double()))


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_it_survives_copying(duplicate, device):
    x = X.to(device)
    jitted = check(Net().to(device), x, executors=["triton"])
    want, twin = jitted(x), duplicate(jitted)
    jitted.linear.weight.zero_()
    assert_same(twin(x), want)
    assert isinstance(twin, Net) and thunderlite.last_kernels(twin)


def test_a_shallow_copy_has_attributes_of_its_own():
    jitted = jit(Net())
    other = copy.copy(jitted).eval()
    assert jitted.training and other.linear is jitted.linear
    assert_same(other(X), jitted(X))
    assert thunderlite.last_traces(other)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_module_that_refers_to_its_wrapper_can_be_copied(duplicate):
    jitted = jit(net := Net())
    net.owners = [jitted]
    other = duplicate(jitted)
    assert other.owners[0] is other is not jitted
    assert_same(other(X), net(X))


def test_forward_is_a_bound_method():
    jitted = jit(net := Net())
    assert inspect.ismethod(jitted.forward) and jitted.forward.__self__ is jitted
    assert jitted.forward == jitted.forward and jitted.forward.__name__ == "forward"
    assert type(jitted).forward is Net.forward
    assert_same(jitted.forward(X), net(X))
    assert thunderlite.last_traces(jitted.forward)


def test_forward_can_be_wrapped():
    jitted, want = jit(net := Net()), net(X) + 1
    inner = jitted.forward
    jitted.forward = lambda x: inner(x) + 1
    assert_same([jitted(X), jitted.forward(X), net(X)], [want] * 3)


def test_forward_can_be_patched_and_put_back():
    jitted, want = jit(net := Net()), net(X)
    with mock.patch.object(jitted, "forward", torch.neg):
        assert_same(jitted(X), -X)
    assert_same(jitted(X), want)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jitted, "forward", torch.neg)
        assert_same(jitted.forward(X), -X)
    assert_same(jitted(X), want)
    assert net.forward.__func__ is Net.forward and net.forward.__self__ is net


@pytest.mark.parametrize("through_wrapper", [False, True])
def test_a_change_of_class_reaches_both(through_wrapper):
    jitted = check(linear := nn.Linear(3, 3), X)
    target = jitted if through_wrapper else linear
    parametrizations.weight_norm(target)
    linear.parametrizations.weight.original0.mul_(2)
    assert isinstance(jitted, type(linear)) and type(linear) is not nn.Linear
    assert_same([jitted(X), jitted.weight], [linear(X), linear.weight])
    parametrize.remove_parametrizations(target, "weight")
    assert type(linear) is jitted.__class__ is nn.Linear
    assert_same([jitted(X), jitted.weight], [linear(X), linear.weight])


def test_a_lazy_module_becomes_its_final_class():
    jitted = thunderlite.jit(lazy := nn.LazyLinear(2))
    with pytest.warns(thunderlite.FallbackWarning):
        assert_same(jitted(X), lazy(X))
    assert isinstance(jitted, nn.Linear) and repr(jitted) == repr(lazy)


def test_no_code_of_the_class_sees_a_subclass_made():
    made = []

    class Registering(abc.ABCMeta):
        def __init__(cls, name, bases, namespace, **kwargs):
            made.append(cls)

    class Base(nn.Module, metaclass=Registering):
        def __init_subclass__(cls, key):
            made.append(key)

    class Negate(Base, key="negate"):
        def forward(self, x):
            return -x

    jitted = check(Negate(), X)
    assert made == [Base, "negate", Negate]
    assert isinstance(jitted, Base) and not isinstance(Net(), Base)


def test_the_class_of_a_wrapper_stands_for_the_real_one():
    class Counter(nn.Module):
        count = 0

        def __init__(self, step=1):
            super().__init__()
            self.step = step

        def bump(self):
            type(self).count += self.step
            self.__class__.count += self.step

    jitted = jit(counter := Counter())
    jitted.bump()
    twin = type(jitted)
    assert Counter.count == twin.count == 2
    assert type(twin(2)) is type(twin.__new__(twin)) is Counter and isinstance(counter, twin)
    assert inspect.signature(twin) == inspect.signature(Counter)
    assert type("Derived", (twin,), {}).__bases__ == (Counter,)


def test_a_graph_module_can_be_recompiled():
    jitted = jit(graph_module := torch.fx.symbolic_trace(lambda x: torch.sin(x)))
    assert_same(jitted(X), X.sin())
    next(node for node in jitted.graph.nodes if node.target is torch.sin).target = torch.cos
    jitted.recompile()
    assert_same([jitted(X), graph_module(X)], [X.cos()] * 2)


def test_slots_are_shared():
    class Scale(nn.Module):
        __slots__ = ("k",)

        def forward(self, x):
            return x * self.k

        def freeze(self, k):
            object.__setattr__(self, "k", k)

    jitted = jit(scale := Scale())
    jitted.k = 2
    assert_same(jitted(X), X * 2)
    jitted.freeze(3)
    assert_same([jitted(X), jitted.k, scale.k], [X * 3, 3, 3])


def test_only_the_original_is_finalized():
    finalized = []

    class Resource(Net):
        def __del__(self):
            finalized.append(type(self))

    resource = Resource()
    check(resource, X)
    gc.collect()
    assert not finalized
    del resource
    gc.collect()
    assert finalized == [Resource]


def test_a_module_with_a_class_of_its_own_is_freed():
    linear = parametrizations.weight_norm(nn.Linear(3, 3))
    jit(linear)
    alive = weakref.ref(linear)
    del linear
    gc.collect()
    assert alive() is None


def test_a_jitted_function_can_use_a_jitted_module():
    jitted = jit(Net())
    outer = check(lambda x: jitted.twice(x) + jitted.linear.bias * isinstance(jitted, Net), X)
    assert thunderlite.cache_misses(outer) == 1


def test_a_jitted_container_can_be_sliced():
    jitted = jit(nn.Sequential(nn.ReLU(), nn.Tanh(), nn.Sigmoid()))
    assert_same(jitted[1:](X), X.tanh().sigmoid())


def test_a_jitted_child_of_an_eager_or_a_jitted_parent():
    parent = nn.Sequential(jit(net := Net()), nn.Tanh())
    assert list(parent.state_dict()) == ["0.linear.weight", "0.linear.bias"]
    assert_same(parent(X), net(X).tanh())
    check(parent, X)


def test_decorators():
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Multiplies.")
    assert list(inspect.signature(decorated).parameters) == ["x", "k"]
    assert_same(decorated(X, k=3), X * 3)
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert_same(thunderlite.jit(torch.neg)(X), -X)


def test_methods_partials_and_callable_objects():
    class Scaler:
        def __init__(self, k):
            self.k = k

        @jit
        def apply(self, x):
            return x * self.k

        def __call__(self, x):
            return x + self.k

    assert_same([Scaler(2).apply(X), Scaler(3).apply(X)], [X * 2, X * 3])
    assert thunderlite.cache_misses(Scaler(1).apply) == 2
    for fn in (Scaler(2), Net().twice, functools.partial(Net(), scale=2), torch.Tensor.sin):
        check(fn, X)


def test_it_binds_as_the_original_does():
    class Scaler:
        k = 2

        @jit
        @jit
        def twice_jitted(self, x):
            return x * self.k

        @jit
        @functools.cache  # noqa: B019
        def cached(self, n):
            return n * self.k

        @jit
        @staticmethod
        def static(x):
            return x * 2

        @classmethod
        @jit
        def of_class(cls, x):
            return x * cls.k

        builtin = jit(torch.neg)

    class Tensor(torch.Tensor):
        sine = thunderlite.jit(torch.Tensor.sin)

    scaler = Scaler()
    for method in (scaler.twice_jitted, scaler.static, Scaler.static, scaler.of_class):
        assert_same(method(X), X * 2)
        assert thunderlite.last_traces(method)
        check(lambda x, method=method: method(x), X)
    assert_same([scaler.cached(2), scaler.builtin(X)], [4, -X])
    check(lambda x: scaler.twice_jitted(x) + scaler.static(x) + scaler.builtin(x), X)
    with pytest.warns(thunderlite.FallbackWarning, match="subclass"):
        assert X.as_subclass(Tensor).sine().tolist() == X.sin().tolist()


def test_a_decorated_method_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(Doubler.apply)) is Doubler.apply


def test_a_function_shares_its_attributes():
    def scale(x):
        scale.calls += 1
        return x * scale.k

    scale.calls, scale.k = 0, 2
    jitted = jit(scale)
    jitted.k = 3
    assert_same([jitted(X), jitted.calls, scale.k], [X * 3, 1, 3])
    assert functools.wraps(jitted)(lambda x: x).k == 3
    assert functools.wraps(scale)(jitted).__wrapped__ is inspect.unwrap(scale) is scale
    del jitted.k
    assert not hasattr(scale, "k")


def test_a_decorated_function_keeps_state_on_itself():
    @jit
    def count(x):
        count.calls += 1
        return x * count.calls

    count.calls = 0
    assert_same([count(X), count(X), count.calls], [X, X * 2, 2])


def test_a_jitted_function_can_be_a_key():
    scales = {decorated: 3}
    check(lambda x: x * scales[decorated], X)


def test_a_jitted_function_inside_another_is_a_part_of_it():
    inner = jit(torch.sin)
    outer = check(lambda x: inner(x) + decorated(x), X)
    assert [b.sym.name for b in thunderlite.last_traces(outer)[0].bound_symbols] == [
        "sin",
        "mul",
        "add",
    ]
    check(outer, X)


def test_bad_arguments_get_clear_errors():
    with pytest.raises(TypeError, match="a function or a module, not int"):
        thunderlite.jit(3)
    with pytest.raises(TypeError, match="Transform instances"):
        thunderlite.jit(torch.sin, transforms=[thunderlite.Transform])
    with pytest.raises(TypeError, match=r"what thunderlite\.jit returned"):
        thunderlite.last_traces(torch.sin)
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'x'"):
        decorated()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_torchscript_module_runs_eagerly():
    x = torch.ones(2)
    traced = torch.jit.trace(torch.nn.Tanh(), x)
    with pytest.warns(thunderlite.FallbackWarning):
        assert_same(thunderlite.jit(traced)(x), x.tanh())


def test_deep_recursion_through_the_jitted_name():
    @jit
    def count(x, n):
        return x if n == 0 else count(x + 1, n - 1)

    assert count(torch.zeros(()), 700) == 700


def test_a_hook_outlives_the_wrapper_that_registered_it():
    module, seen = torch.nn.Linear(2, 2), []
    jit(module).register_load_state_dict_pre_hook(lambda hooked, *args: seen.append(hooked))
    gc.collect()
    module.load_state_dict(module.state_dict())
    assert seen == [module]
