import torch

from tests.support import assert_same, captured, names
from thunderlite.ir import NumberProxy, Symbol, Tag, verify
from thunderlite.transforms import dce
from thunderlite.transforms.free_early import free_early


def with_dead_code(x):
    x.exp().log()
    return x.sin()


def test_removes_what_nothing_needs():
    trace = captured(with_dead_code, torch.ones(3))
    assert names(dce(trace)) == ["sin"]
    assert names(trace) == ["exp", "log", "sin"]
    assert dce(trace).provenance.name == "Dead code elimination"


def test_keeps_what_is_tagged():
    trace = captured(with_dead_code, torch.ones(3))
    exp, log, sin = trace.bound_symbols
    tagged = trace.replace(bound_symbols=(exp, log.tagged(Tag.DONT_DCE), sin))
    assert names(dce(tagged)) == ["exp", "log", "sin"]


def test_takes_and_returns_the_needed_proxies():
    trace = captured(with_dead_code, torch.ones(3))
    exp, _, sin = trace.bound_symbols
    needed = {exp.output}
    assert names(dce(trace, needed)) == ["exp", "sin"]
    assert needed == {*trace.inputs, exp.output, sin.output}
    assert names(dce(trace, frozenset([exp.output]))) == ["exp", "sin"]


def test_keeps_writes_that_can_be_seen_and_other_effects():
    def fn(x):
        x[1:].add_(1)
        seen, unseen = x.cos(), x.tan()
        seen[0].zero_()
        unseen.mul_(2)
        torch.rand(3)
        torch._assert_async(x.sum())
        return seen

    expected = ["getitem", "add_", "cos", "getitem", "zero_", "rand", "sum", "_assert_async"]
    assert names(dce(captured(fn, torch.ones(3)))) == expected


def test_keeps_running_statistics():
    def fn(x, mean, variance):
        torch.nn.functional.batch_norm(x, mean, variance, training=True)

    assert names(dce(captured(fn, torch.randn(4, 2), torch.zeros(2), torch.ones(2)))) == [
        "batch_norm"
    ]


def test_prunes_subsymbols_that_do_nothing():
    trace = captured(lambda x: x.sin(), torch.ones(3))
    (sin,), (x,) = trace.bound_symbols, trace.inputs
    idle = Symbol("identity", lambda x: x).bind(x, output=x)
    unused = Symbol("neg", torch.neg).bind(x, output=x.renamed("unused"))
    padded = trace.replace(bound_symbols=[sin.replace(subsymbols=(idle, *sin.subsymbols, unused))])
    assert dce(padded).bound_symbols[0].subsymbols == sin.subsymbols


def test_a_number_that_is_produced_twice_is_defined_once():
    trace = captured(lambda x: x, torch.ones(3, 5))
    (x,), rows, columns = trace.inputs, NumberProxy("rows", int), NumberProxy("columns", int)
    length, shape = Symbol("length", len), Symbol("shape", torch.Tensor.size)
    statements = [
        length.bind(x, output=rows),
        length.bind(x, output=rows),
        shape.bind(x, output=(rows, columns)),
    ]
    pruned = dce(trace.replace(bound_symbols=statements, output=(rows, columns)))
    verify(pruned)
    assert names(pruned) == ["length", "shape"]
    assert pruned.python_callable()(torch.ones(3, 5)) == (3, 5)


def test_a_del_keeps_nothing_alive():
    pruned = dce(free_early(captured(with_dead_code, torch.ones(3))))
    verify(pruned)
    assert len(pruned.bound_symbols) == 1
    assert_same(pruned.python_callable()(torch.ones(3)), torch.ones(3).sin())
