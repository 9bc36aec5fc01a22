"""What `jit` returns can be used wherever the original could."""

import copy
import functools
import inspect
import io
import pickle

import pytest
import torch
from torch import nn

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
