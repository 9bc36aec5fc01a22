import gc
import math
import pickle

import pytest
import sympy
import torch
import torch.nn.functional as F

import thunderlite
from tests.support import assert_same, captured, check, names
from thunderlite.ir import DEL, InvalidTrace, SizeSymbol, Symbol, TensorProxy, Trace, sizes, verify
from thunderlite.ops.fake_tensors import meta_of


def block(x, weight):
    with torch.no_grad():
        y = F.silu(F.linear(x, weight)) * 2
    y[0, ..., 1:] = -math.inf
    return y.softmax(-1).T, y.max(1).indices


def defined_by(text):
    namespace = {}
    exec(text, namespace)
    return namespace["computation"]


def test_every_stage_prints_as_python_that_runs(device):
    x, weight = torch.randn(4, 8, device=device), torch.randn(3, 8, device=device)
    traces = thunderlite.last_traces(check(block, x, weight, executors=["triton"]))
    assert len(traces) > 5
    for trace in traces:
        assert_same(defined_by(str(trace))(x, weight), block(x, weight))
        assert_same(trace.python_callable()(x, weight), block(x, weight))


def test_the_text_finds_its_own_constants_for_as_long_as_the_trace_lives():
    def executed(value):
        def fn(x):
            with torch.autocast("cpu"):
                return x + torch.tensor([1.0, value])

        return thunderlite.last_traces(check(fn, torch.zeros(2), executors=[]))[-1]

    traces = {value: executed(value) for value in (2.0, 3.0)}
    texts = {value: pickle.loads(pickle.dumps(str(trace))) for value, trace in traces.items()}
    for value, text in texts.items():
        assert defined_by(text)(torch.zeros(2)).tolist() == [1.0, value]
    del traces
    gc.collect()
    with pytest.raises(LookupError, match="only while the trace is alive"):
        defined_by(texts[2.0])


def test_the_text_of_a_captured_trace_leaves_the_callers_modes_alone():
    def fn(x):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            return x + 1

    trace = captured(fn, torch.ones(2))
    for run in (trace.python_callable(), defined_by(str(trace))):
        with torch.no_grad(), torch.autocast("cpu", torch.float16):
            run(torch.ones(2))
            assert not torch.is_grad_enabled()
            assert torch.is_autocast_enabled("cpu")
            assert torch.get_autocast_dtype("cpu") == torch.float16


def test_which_layouts_may_overlap_themselves():
    x = torch.empty(4, 6)
    apart = [x, x.t(), x[::2, 1:], x[:0], x[:1, :1].expand(1, 1), x.unfold(1, 2, 2)]
    overlapping = [x[0].expand(2, 6), x.unfold(0, 2, 1), x.as_strided((3, 3), (2, 1))]
    assert not any(meta_of(t).may_overlap_itself() for t in apart)
    assert all(meta_of(t).may_overlap_itself() for t in overlapping)


def test_a_call_has_operators_a_source_line_and_metadata():
    trace = captured(block, torch.randn(4, 8), torch.randn(3, 8))
    linear = trace.bound_symbols[1]
    assert [sub.sym.fn for sub in linear.subsymbols] == [
        torch.ops.aten.t.default,
        torch.ops.aten.mm.default,
    ]
    assert linear.source[:2] == (__file__, block.__code__.co_firstlineno + 2)
    assert linear.args == trace.inputs
    assert (linear.output.shape, linear.output.dtype) == ((4, 3), torch.float32)
    assert (
        f"torch.nn.functional.linear(x, weight)  # f32[4, 3]  test_trace.py:{linear.source.line}"
        in str(trace)
    )


def test_provenance_names_the_pass_and_its_time():
    traces = thunderlite.last_traces(check(lambda x: x + 1, torch.ones(2)))
    assert traces[0].provenance.name == "Capture"
    assert all(
        t.provenance.seconds > 0 and str(t).startswith(f"# {t.provenance}\n") for t in traces
    )


@pytest.mark.parametrize("value", [-0.0, math.nan, -math.inf, 1e-320, 2**62, True, 1 - 2j])
def test_constants_survive_printing(value):
    jitted = check(
        lambda x: torch.full((2,), value).reciprocal() * x, torch.ones(2, dtype=torch.float64)
    )
    assert "full" in names(thunderlite.last_traces(jitted)[-1])


@pytest.mark.parametrize("key", ["a b", "'\n\"", "class", "torch", "len", "0", "", "é", "{0}"])
def test_users_text_stays_text(key):
    check(lambda parts: {key: parts[key] + 1, "name": key}, {key: torch.ones(2)})
    jitted = thunderlite.jit(lambda **parts: parts[key] + 1, fullgraph=True)
    assert_same(jitted(**{key: torch.ones(2)}), torch.full((2,), 2.0))


def test_two_proxies_of_one_name_stay_apart():
    (x,) = captured(lambda x: x, torch.ones(2)).inputs
    other = x.renamed("x")
    trace = Trace("f", (x,), (Symbol("neg", torch.neg).bind(x, output=other),), (x, other))
    assert_same(trace.python_callable()(torch.ones(2)), (torch.ones(2), -torch.ones(2)))


def test_the_verifier_finds_each_kind_of_fault():
    trace = captured(lambda x: x.sin().cos(), torch.ones(2))
    sin, cos = trace.bound_symbols
    crooked = TensorProxy("crooked", sin.output.meta._replace(strides=()))
    unknown = TensorProxy("unknown", sin.output.meta._replace(shape=(SizeSymbol.make("s9", 2),)))
    faults = {
        "`cos`.*is not defined": (cos, sin),
        "a second time": (sin, sin, cos),
        "was deleted": (sin, DEL.bind(sin.output), cos),
        "the return value": (sin,),
        "no subsymbol makes it": (
            sin,
            cos.replace(subsymbols=(cos.subsymbols[0].replace(output=None),)),
        ),
        "1 sizes and 0 strides": (sin.replace(output=crooked),),
        "s9, which is not defined": (sin.replace(output=unknown),),
    }
    verify(trace)
    for message, statements in faults.items():
        with pytest.raises(InvalidTrace, match=message):
            verify(trace.replace(bound_symbols=statements))


def test_sizes_print_with_pythons_meaning():
    n = SizeSymbol.make("n", -7, nonnegative=False)
    for expr in (
        sizes.FloorDiv(n + 2, 3) * 2,
        5 - sizes.Mod(-n, 4),
        sizes.FloorDiv(4 * n, 2),
        sympy.Ne(n, 1) & (n < 0),
    ):
        assert eval(sizes.to_python(expr), {"n": -7}) == sizes.hint(expr)
