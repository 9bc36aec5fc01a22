"""The backend together with `jit`, transforms, executors and compiled autograd."""

import pytest
import torch
from torch import nn

import thunderlite
from tests.extend.checking import Counting
from tests.support import assert_same, jit
from tests.transforms.hooks import Before
from thunderlite.dynamo import ThunderliteCompiler
from thunderlite.transforms import Int8WeightOnly, NaNFinder, replace_symbol

X = torch.linspace(-1, 2, 8).view(2, 4)
COSINES = Before(lambda trace: replace_symbol(trace, torch.sin, torch.cos))


@pytest.mark.parametrize("backend", ["eager", ThunderliteCompiler(fullgraph=True)])
def test_jitted_code_under_torch_compile_still_runs_jitted(backend):
    model = nn.Linear(4, 4)
    function, module = jit(lambda x: x.sin(), transforms=[COSINES]), jit(model)
    compiled = torch.compile(lambda x: module(function(x)) * module.bias, backend=backend)
    assert_same(compiled(X), model(X.cos()) * model.bias)
    assert_same(torch.compile(function, backend=backend)(X), X.cos())
    assert_same(torch.compile(module, backend=backend)(X), model(X))
    assert thunderlite.cache_hits(module) + thunderlite.cache_misses(module) == 2


@pytest.mark.parametrize("as_options", [False, True])
def test_jit_keeps_the_transforms_of_a_backend(as_options):
    given = {"transforms": [COSINES]}
    backend = ThunderliteCompiler(**({} if as_options else given))
    compiled = torch.compile(
        lambda x: x.sin(), backend=backend, options=given if as_options else None
    )
    with pytest.warns(thunderlite.FallbackWarning, match="torch.compile that has transforms"):
        assert_same(thunderlite.jit(lambda x: compiled(x) * 2)(X), X.cos() * 2)


def test_what_a_graph_cannot_show_is_named():
    with pytest.raises(TypeError, match="Int8WeightOnly changes modules"):
        ThunderliteCompiler(transforms=[Int8WeightOnly()])
    with pytest.warns(thunderlite.FallbackWarning, match="no Python functions"):
        ThunderliteCompiler(executors=[Counting(nn.Linear.forward)])


def test_messages_name_the_users_line():
    def fn(x):
        y = x.abs() - 5
        return y.log() + 1

    with pytest.raises(FloatingPointError, match=r"in fn\n +return y.log\(\) \+ 1"):
        torch.compile(fn, backend=ThunderliteCompiler(transforms=[NaNFinder()]))(X)


def test_compiled_autograd():
    def step(x):
        model(x).sin().sum().backward()

    model = nn.Linear(4, 4)
    want = torch.autograd.grad(model(X).sin().sum(), model.weight)[0]
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(step, backend=(backend := ThunderliteCompiler(fullgraph=True)))(X)
    assert thunderlite.last_backward_traces(backend.subgraph_infos[0].jitted_parts[0])
    assert_same(model.weight.grad, want)
