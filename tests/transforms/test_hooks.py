"""The trace hooks of `Transform`: what they may change, and what happens when they go wrong."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunderlite
from tests.support import assert_same, jit
from tests.transforms.hooks import After, Before, OnAll, OnModule
from thunderlite import FallbackWarning
from thunderlite.ir import InvalidTrace, Level, Proxy, Symbol, Tag, TensorProxy
from thunderlite.transforms import replace_symbol

X = torch.arange(1.0, 4.0)


def step(fn, *tags):
    return Symbol(fn.__name__, fn, Level.PYTHON, frozenset(tags))


def edit_each(trace, name, edit):
    statements = [edit(s) if s.sym.name == name else s for s in trace.bound_symbols]
    return trace.replace(bound_symbols=statements)


def branching(x):
    y = x.sin()
    return y.sin() if y.sum() > 0 else -y.sin()


def test_the_base_class_does_nothing():
    jitted = jit(linear := nn.Linear(3, 2), transforms=[thunderlite.Transform()])
    assert_same(jitted(X), linear(X))
    assert_same(jitted.original_state_dict(), linear.state_dict())
    assert not jitted.eval().training and not linear.training


def test_the_order_of_hooks():
    log = []

    class Logging(thunderlite.Transform):
        def __init__(self, name):
            self.name = name

        def transform_module(self, model):
            log.append(f"module {self.name}")

        def transform_traces_pre_prologue(self, *traces, **kwargs):
            log.append(f"captured {self.name}")
            return traces

        def transform_trace_post_optimization(self, trace, **kwargs):
            log.append(f"{trace.name} {self.name}")
            return trace

    jitted = jit(nn.Linear(3, 2), transforms=[Logging("a"), Logging("b")])
    for _ in range(2):
        jitted(X).sum().backward()
    stages = ["module", "captured", "computation", "backward"]
    assert log == [f"{stage} {name}" for stage in stages for name in "ab"]
    log.clear()
    assert_same(jit(torch.sin, transforms=[Logging("a")])(X), X.sin())
    assert log == ["captured a", "computation a"]


def test_each_segment_is_transformed_and_the_branch_follows():
    jitted = jit(branching, transforms=[Before(replace_symbol, torch.sin, torch.cos)])
    for x in (X, X / 4, X):
        sign = 1 if x.cos().sum() > 0 else -1
        assert_same(jitted(x), sign * x.cos().cos())


@pytest.mark.parametrize("executors", [[], ["triton"]])
def test_a_call_that_is_edited_by_hand_does_what_it_prints(executors, device):
    def edit(trace):
        trace = edit_each(trace, "mul", lambda s: s.replace(args=(s.args[0], 5)))
        cos = Symbol("cos", torch.cos, Level.CALL)
        return edit_each(trace, "sin", lambda s: s.replace(sym=cos))

    x = X.to(device, copy=True).requires_grad_()
    result = jit(lambda x: x.sin() * 2, transforms=[Before(edit)], executors=executors)(x)
    result.sum().backward()
    assert_same((result, x.grad), (x.cos() * 5, -x.sin() * 5))


def test_the_prologue_gets_a_guard_and_an_input_in_every_segment():
    state = {"scale": torch.full((3,), 2.0), "version": 0}

    def edit(prologue, computation, epilogue):
        def scale():
            return state["scale"]

        def check(version=state["version"]):
            assert state["version"] == version

        source, (inputs, *rest) = Proxy("scale"), prologue.output
        steps = step(check).bind(), step(scale).bind(output=source)
        prologue = prologue.replace(
            bound_symbols=(*prologue.bound_symbols, *steps), output=((*inputs, source), *rest)
        )
        factor = TensorProxy("scale", computation.inputs[0].meta)
        mul = Symbol("mul", torch.mul)
        computation = edit_each(
            computation, "sin", lambda s: mul.bind(s.args[0], factor, output=s.output)
        )
        return prologue, computation.replace(inputs=(*computation.inputs, factor)), epilogue

    jitted = jit(branching, transforms=[OnAll(edit)])
    assert_same(jitted(X), X * 4)
    state["scale"] = torch.full((3,), 3.0)
    assert_same((jitted(X), thunderlite.cache_misses(jitted)), (X * 9, 1))
    state["version"] += 1
    assert_same((jitted(X), thunderlite.cache_misses(jitted)), (X * 9, 2))
    assert thunderlite.last_prologue_traces(jitted)[-1].provenance.name == "OnAll"
    assert thunderlite.count_bytes(jitted, X).total > 0


def test_a_prologue_that_converts_an_input_acts_on_the_first_call_too():
    def edit(prologue, computation, epilogue):
        (inputs, *rest), negated = prologue.output, Proxy("negated")
        if epilogue is None:
            statements = (*prologue.bound_symbols, step(torch.neg).bind(inputs[0], output=negated))
            output = (negated, *inputs[1:]), *rest
            prologue = prologue.replace(bound_symbols=statements, output=output)
        return prologue, computation, epilogue

    jitted = jit(branching, transforms=[OnAll(edit)])
    assert_same([jitted(X), jitted(X)], [branching(-X)] * 2)


def test_the_epilogue_builds_another_result():
    def edit(prologue, computation, epilogue):
        return prologue, computation, epilogue and epilogue.replace(output={"y": epilogue.output})

    jitted = jit(branching, transforms=[OnAll(edit)])
    assert_same([jitted(X), jitted(X)], [{"y": branching(X)}] * 2)


def without(name):
    return lambda t: t.replace(bound_symbols=[s for s in t.bound_symbols if s.sym.name != name])


def as_call_of(symbol):
    return lambda t: edit_each(t, "sin", lambda s: symbol.bind(*s.args, output=s.output))


@pytest.mark.parametrize("hook", [Before, After])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (without("sin"), r"`exp` \(.*test_hooks.py:\d+\) uses t0, .* the result of `sin`"),
        (without("exp"), "the return value uses t1, .* the result of `exp`"),
        (lambda t: t.replace(bound_symbols=t.bound_symbols * 2), "`sin` .* a second time"),
        (as_call_of(Symbol("sum", torch.sum)), r"`sum` gives cpu f32\[\], where cpu f32\[3\]"),
        (as_call_of(Symbol("mm", torch.mm)), "`mm` can't take its arguments"),
        (as_call_of(Symbol("nothing")), "`nothing` has no function"),
        (lambda t: edit_each(t, "sin", lambda s: s.replace(sym=torch.cos)), "a Symbol is due"),
        (lambda t: edit_each(t, "sin", lambda s: None), "None among its statements"),
        (lambda t: None, "NoneType where the computation is due"),
        (lambda t: t.replace(inputs=(*t.inputs, Proxy("more"))), "takes 2 inputs, and is given 1"),
        (lambda t: t.replace(output=(t.output, t.output)), "what follows takes"),
    ],
)
def test_a_broken_trace_names_the_transform_and_the_symbol(hook, edit, message):
    jitted = thunderlite.jit(lambda x: x.sin().exp(), transforms=[hook(edit)])
    with pytest.raises(InvalidTrace, match=f"^After {hook.__name__}: .*{message}"):
        jitted(X)


def failing_step(prologue):
    failing = step(torch.sin).bind("text")
    return prologue.replace(bound_symbols=(*prologue.bound_symbols, failing))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda p, c, e: c, "must return three traces"),
        (lambda p, c, e: (p, c, None), "NoneType where the epilogue is due"),
        (lambda p, c, e: (p, c, e or c), "ends at a branch can't have an epilogue"),
        (lambda p, c, e: (p.replace(output=()), c, e), "three tuples"),
        (lambda p, c, e: (failing_step(p), c, e), r"the prologue fails .* at `sin\('text'\)`"),
    ],
)
def test_broken_prologues_and_epilogues(edit, message):
    with pytest.raises(InvalidTrace, match=f"^After OnAll: .*{message}"):
        thunderlite.jit(
            lambda x: x * x.sum().item(),
            transforms=[
                OnAll(lambda p, c, e: edit(p, c, e) if e or "branch" in message else (p, c, e))
            ],
        )(X)


@pytest.mark.parametrize("where", ["captured", "computation", "backward"])
def test_what_a_transform_raises_reaches_the_caller_and_undoes_the_call(where):
    armed, log = [True], []

    def throw(trace, name):
        if armed and trace.name == name:
            raise KeyError("mine")
        return trace

    def fn(x, table):
        log.append(1)
        F.embedding(x.add_(1), table).sum().backward()

    transform = Before(throw, "computation") if where == "captured" else After(throw, where)
    jitted = thunderlite.jit(fn, transforms=[transform])
    x, table = torch.zeros(2, dtype=torch.long), torch.ones(2, 2, requires_grad=True)
    with pytest.raises(KeyError, match=rf"Raised by {type(transform).__name__}\.transform_trace"):
        jitted(x, table)
    assert (x.tolist(), log, table.grad) == ([0, 0], [], None)
    armed.clear()
    jitted(x, table)
    assert (x.tolist(), log, table.grad.tolist()) == ([1, 1], [1], [[0, 0], [2, 2]])


def test_an_error_of_a_step_that_a_transform_added_is_not_hidden_by_eager():
    def refuse():
        raise ValueError("refused")

    def add(trace):
        return trace.replace(bound_symbols=(*trace.bound_symbols, step(refuse, Tag.EFFECT).bind()))

    jitted = thunderlite.jit(lambda x, i: x[i], transforms=[After(add)])
    with pytest.raises(ValueError, match="refused"):
        jitted(X, torch.tensor([0]))
    with pytest.raises(IndexError):
        jitted(X, torch.tensor([7]))


class Uncapturable(nn.Linear):
    def forward(self, x):
        x.numpy()
        return super().forward(x)


def test_a_fallback_runs_the_transformed_module():
    model = Uncapturable(3, 2)
    jitted = thunderlite.jit(model, transforms=[OnModule(lambda m: nn.init.zeros_(m.weight))])
    with pytest.warns(FallbackWarning):
        assert_same([jitted(X), jitted(X)], [model.bias + 0] * 2)


def test_a_fallback_names_the_transforms_that_it_goes_without():
    jitted = thunderlite.jit(Uncapturable(3, 2), transforms=[Before(lambda trace: trace)])
    with pytest.warns(FallbackWarning, match="eagerly, without what Before would do"):
        jitted(X)


def test_so_does_a_call_that_starts_over_for_the_sake_of_a_handler():
    def fn(x):
        try:
            return torch.linalg.cholesky(x)
        except RuntimeError:
            return x.sin()

    with pytest.warns(FallbackWarning, match="without what Before would do"):
        jit(fn, transforms=[Before(lambda trace: trace)])(-torch.eye(2))


def test_a_module_that_needs_its_traces_never_runs_eagerly():
    class Both(Before):
        def transform_module(self, model):
            pass

    jitted = thunderlite.jit(Uncapturable(3, 2), transforms=[Both(lambda trace: trace)])
    for _ in range(2):
        with pytest.raises(thunderlite.CaptureError, match=r"(?s)x.numpy\(\).*Both changes both"):
            jitted(X)


def test_inside_another_jitted_function_the_transforms_still_act():
    inner = jit(torch.sin, transforms=[Before(replace_symbol, torch.sin, torch.cos)])
    with pytest.warns(FallbackWarning, match="Give Before to the outer one"):
        assert_same(thunderlite.jit(lambda x: inner(x) * 2)(X), X.cos() * 2)


def test_a_transform_of_modules_refuses_a_function():
    with pytest.raises(TypeError, match="OnModule changes modules"):
        jit(nn.Linear(2, 2).forward, transforms=[OnModule(print)])
