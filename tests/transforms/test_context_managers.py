import pytest
import torch

import thunderlite
from tests.support import assert_same, captured, check, jit
from thunderlite.ir import Tag
from thunderlite.transforms import remove_context_manager_prims


def nested(x):
    with torch.no_grad():
        a = x.sin()
        with torch.enable_grad(), torch.autocast("cpu", torch.bfloat16):
            b = x @ x
    return a, b, x @ x


def context_prims(trace):
    return [b.sym.name for b in trace.bound_symbols if Tag.CONTEXT_MANAGER in b.tags]


def test_the_prims_are_captured_and_then_moved_into_the_operators():
    x = torch.randn(3, 3)
    trace = captured(nested, x)
    assert context_prims(trace).count("set_grad_enabled") == 4
    assert context_prims(trace).count("set_autocast_enabled") == 2
    stripped = remove_context_manager_prims(trace)
    assert not context_prims(stripped)
    stamps = [(b.sym.name, b.grad_enabled) for b in stripped.bound_symbols]
    assert stamps == [
        ("sin", False),
        ("_to_copy", True),
        ("_to_copy", True),
        ("mm", True),
        ("matmul", True),
    ]
    for version in (trace, stripped, remove_context_manager_prims(stripped)):
        assert_same(version.python_callable()(x), nested(x))


def test_the_callers_autocast_acts_once():
    def fn(x):
        with torch.autocast("cpu", enabled=False):
            full = x @ x
        return full, x @ x

    with torch.autocast("cpu", torch.bfloat16):
        check(fn, torch.randn(3, 3))
        assert torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("scope", [torch.no_grad, torch.inference_mode])
def test_parameters_inside_a_scope_without_gradients(scope):
    net = torch.nn.Linear(3, 3)
    x = torch.randn(2, 3)
    got = check(scope()(lambda x: net(x).relu_()), x)(x)
    assert not got.requires_grad
    assert got.is_inference() == (scope is torch.inference_mode)
    assert torch.is_grad_enabled()
    with scope():
        check(net, x)


def test_a_mode_that_the_function_leaves_changed():
    jitted = jit(lambda x: (torch.set_grad_enabled(False), x + 1)[1])
    for _ in range(2):
        with torch.enable_grad():
            jitted(torch.ones(1))
            assert not torch.is_grad_enabled()
    assert thunderlite.cache_hits(jitted) == 1


def test_modes_hold_across_a_branch():
    def fn(x):
        with torch.no_grad(), torch.autocast("cpu", torch.float16):
            y = x @ x
            y = y @ x if y.sum() > 0 else y.float() @ x.t()
            inside = torch.is_grad_enabled(), torch.get_autocast_dtype("cpu")
        return y, x @ x, inside

    jitted = jit(fn)
    for x in (torch.ones(2, 2), torch.tensor([[0.0, 1], [-1, 0]])) * 2:
        assert_same(jitted(x), fn(x))
