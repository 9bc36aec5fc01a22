import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import thunderlite
from tests.support import assert_same, check, jit, names
from thunderlite import CaptureError, FallbackWarning
from thunderlite.capture import segments
from thunderlite.runtime import dispatcher
from thunderlite.runtime.dispatcher import MAX_VERSIONS

X = torch.arange(3.0)


def test_the_last_traces_are_those_of_the_last_call():
    jitted = jit(lambda x, flag: {"y": x.sin() if flag else x.cos()})
    assert thunderlite.last_traces(jitted) == thunderlite.last_kernels(jitted) == []
    for flag, name in ((True, "sin"), (False, "cos"), (True, "sin")):
        jitted(X, flag)
        assert names(thunderlite.last_traces(jitted)[-1]) == [name]
    assert (thunderlite.cache_misses(jitted), thunderlite.cache_hits(jitted)) == (2, 1)
    assert "args[1] is True" in str(thunderlite.last_prologue_traces(jitted)[-1])
    assert "{'y': t0}" in str(thunderlite.last_epilogue_traces(jitted)[-1])


def test_the_cache_keeps_no_argument_or_result_alive():
    class Box:
        pass

    def fn(box):
        return box.x[box.x > 0] * 2

    jitted, box = jit(fn), Box()
    box.x = X.clone()
    references = [weakref.ref(value) for value in (box, box.x, jitted(box))]
    del box
    assert [reference() for reference in references] == [None] * 3


def test_threads_that_call_at_once_compile_once(device):
    net = (
        torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.GELU()).to(device).requires_grad_(False)
    )
    jitted, start = jit(net, executors=["triton"]), threading.Barrier(4)

    def work(seed):
        x = X.to(device) + seed
        start.wait()
        for _ in range(5):
            assert_same(jitted(x), net(x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert thunderlite.cache_misses(jitted) == 1


@pytest.mark.parametrize("branches", [False, True])
def test_threads_lose_no_update(branches):
    state, log, start = {"calls": 0, "total": torch.zeros(3)}, [], threading.Barrier(4)

    @jit
    def fn(x):
        state["calls"] += 1
        if branches and x.sum() < 0:
            return
        state["total"] = state["total"] + x[:3]
        log.append(len(x))

    def work(size):
        start.wait()
        for _ in range(5):
            fn(torch.ones(size))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [3, 3, 4, 5]))
    assert_same(state, {"calls": 20, "total": torch.full((3,), 20.0)})
    assert sorted(log) == [3] * 10 + [4] * 5 + [5] * 5


def test_what_others_write_during_a_capture_stays():
    state, log = {}, []

    class Meanwhile(thunderlite.Transform):
        """The first segment is compiled in the middle of the capture."""

        def transform_trace_post_optimization(self, trace, **kwargs):
            if "theirs" not in state:
                state["theirs"] = 1
                log.append("theirs")
            return trace

    def fn(x):
        state["ours"] = 2
        log.append("ours")
        return x.sum().item()

    assert jit(fn, transforms=[Meanwhile()])(X) == 3
    assert (state, log) == ({"theirs": 1, "ours": 2}, ["theirs", "ours"])


def test_branches_have_a_limit_of_their_own(monkeypatch):
    def halvings(x):
        count = 0
        while x > 1:
            x, count = x / 2, count + 1
        return count

    monkeypatch.setattr(dispatcher, "MAX_VERSIONS", 3)
    monkeypatch.setattr(dispatcher, "MAX_COMPILES", 6)
    jitted = jit(halvings)
    assert [jitted(torch.tensor(2.0**k)) for k in range(6)] == list(range(6))
    with pytest.raises(CaptureError, match="limit of 6 compiles of branches"):
        jitted(torch.tensor(2.0**6))


def test_past_the_limit_no_part_is_compiled(monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_VERSIONS", 1)
    jitted = thunderlite.jit(torch.nn.Sequential(torch.nn.Tanh()))
    jitted(X)
    with pytest.warns(FallbackWarning, match="limit"):
        assert_same(jitted(X[:2]), X[:2].tanh())
    assert not thunderlite.last_traces(jitted)


def test_a_function_that_always_falls_back_warns_once(monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_VERSIONS", 3)
    jitted = thunderlite.jit(lambda x: x.numpy().sum())
    with pytest.warns(FallbackWarning) as caught:
        assert [jitted(torch.ones(n)) for n in range(6)] == list(range(6))
    assert len(caught) == 1


def test_a_lock_keeps_threads_apart_around_tensor_writes():
    lock, total = threading.Lock(), torch.zeros(200, 200)

    @jit
    def fn(x):
        with lock:
            total.copy_(total + x @ x + 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fn, [torch.zeros(200, 200)] * 40))
    assert total.eq(40).all()


def test_the_limit_on_compiles():
    def fn(x, k):
        return x * {k: k}[k]

    whole, lenient = jit(fn), thunderlite.jit(fn)
    for k in range(MAX_VERSIONS):
        whole(X, k), lenient(X, k)
    message = rf"limit of {MAX_VERSIONS} compiles.*k == {MAX_VERSIONS - 2}"
    with pytest.raises(CaptureError, match=message):
        whole(X, -1)
    with pytest.warns(FallbackWarning, match=message) as caught:
        assert_same([lenient(X, -1), lenient(X, -2)], [-X, -2 * X])
    assert len(caught) == 1
    assert_same(whole(X, 3), X * 3)


def test_the_limit_on_branches():
    def fn(x):
        while x > 0:
            x.sub_(1)

    x = torch.tensor(segments.MAX_SEGMENTS + 5)
    with pytest.raises(CaptureError, match=f"more than {segments.MAX_SEGMENTS} times"):
        jit(fn)(x)
    assert x == segments.MAX_SEGMENTS + 5


def test_the_limit_on_operators(monkeypatch):
    def forever(x):
        while True:
            x = x + 1

    assert segments.MAX_OPERATORS >= 200_000
    monkeypatch.setattr(segments, "MAX_OPERATORS", 1000)
    with pytest.raises(CaptureError, match="more than 1,000 operators"):
        jit(forever)(X)


def test_recursion_goes_as_deep_as_in_python():
    def descend(x, depth):
        return descend(x + 1, depth - 1) if depth else x

    check(descend, X, sys.getrecursionlimit() - 100)
    with pytest.raises(RecursionError):
        jit(descend)(X, -1)


def test_an_interrupt_leaves_everything_usable():
    class Interrupt(thunderlite.Transform):
        armed = True

        def transform_trace_post_optimization(self, computation_trace, **kwargs):
            if self.armed and "mul" in names(computation_trace):
                raise KeyboardInterrupt
            return computation_trace

    def fn(x, log):
        log.append(1)
        with torch.no_grad():
            return x * 2 if x.add_(1).sum() > 0 and x.mul(3).sum() > 0 else x

    jitted, x, log = jit(fn, transforms=[transform := Interrupt()]), X.clone(), []
    with pytest.raises(KeyboardInterrupt):
        jitted(x, log)
    assert_same((x, log, torch.is_grad_enabled()), (X, [], True))
    transform.armed = False
    assert_same((jitted(x, log), log), ((X + 1) * 2, [1]))


def test_a_transform_changes_the_program_and_a_broken_one_is_named():
    class SinToCos(thunderlite.Transform):
        def transform_traces_pre_prologue(
            self, prologue_trace, computation_trace, epilogue_trace, **kwargs
        ):
            cos = thunderlite.ir.Symbol("cos", torch.cos)
            statements = [
                cos.bind(*b.args, output=b.output) for b in computation_trace.bound_symbols
            ]
            return (
                prologue_trace,
                computation_trace.replace(bound_symbols=statements),
                epilogue_trace,
            )

    class Broken(thunderlite.Transform):
        def transform_trace_post_optimization(self, computation_trace, **kwargs):
            return computation_trace.replace(bound_symbols=[])

    assert_same(jit(torch.sin, transforms=[SinToCos()])(X), X.cos())
    with pytest.raises(thunderlite.ir.InvalidTrace, match="After Broken"):
        jit(torch.sin, transforms=[Broken()])(X)
