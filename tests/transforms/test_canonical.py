import torch

import thunderlite
from tests.support import assert_same, captured, check
from thunderlite.ir import verify
from thunderlite.transforms import canonicalize_proxies, dce, order_proxies
from thunderlite.transforms.canonical import structure_of

X = torch.randn(3), torch.randn(3)


def canonical(fn):
    trace = canonicalize_proxies(order_proxies(dce(captured(fn, *X))))
    verify(trace)
    return trace


def test_traces_equal_but_for_names_compare_equal():
    def other(left, right):
        left.exp()
        second = right.cos()
        return left.sin() - second

    def one(a, b):
        return a.sin() - b.cos()

    assert captured(one, *X) != dce(captured(other, *X))
    assert canonical(one) == canonical(other)
    assert hash(canonical(one)) == hash(canonical(other))
    assert_same(canonical(other).python_callable()(*X), one(*X))


def test_traces_that_differ_stay_different():
    variants = [lambda a, b: a - b, lambda a, b: b - a, lambda a, b: a * 1, lambda a, b: a * 1.0]
    assert len(set(map(canonical, variants))) == len(variants)


def test_order_keeps_writes_and_draws_in_place():
    def fn(a, b):
        first, old = torch.rand(3), a + 1
        a.mul_(2)
        return torch.rand(3) + a, first, old

    ordered = order_proxies(captured(fn, X[0].clone(), X[1])).python_callable()
    results = []
    for run in (ordered, fn):
        torch.manual_seed(0)
        results.append(run(X[0].clone(), X[1]))
    assert_same(*results)


def test_a_fused_trace_still_runs(device):
    def fn(x):
        return (x.sin() @ x).relu().t()

    x = torch.randn(3, 3, device=device)
    trace = canonicalize_proxies(
        order_proxies(thunderlite.last_traces(check(fn, x, executors=["triton"]))[-1])
    )
    verify(trace)
    assert_same(trace.python_callable()(x), fn(x))


def test_equal_traces_print_alike_with_fusions_and_tensor_constants(device):
    def one(a):
        with torch.autocast(device):
            return a.sin() + torch.tensor([1.0, 2.0], device=device)

    def other(b):
        with torch.autocast(device):
            return b.sin() + torch.tensor([1.0, 2.0], device=device)

    def different(b):
        with torch.autocast(device):
            return b.sin() + torch.tensor([1.0, 3.0], device=device)

    def executed(fn):
        jitted = check(fn, torch.ones(2, device=device), executors=["triton"])
        return canonicalize_proxies(order_proxies(thunderlite.last_traces(jitted)[-1]))

    first, second, third = map(executed, (one, other, different))
    assert first == second != third
    assert str(first) == str(second) != str(third)


def test_structure_ignores_names():
    one = captured(lambda a, b: a[1:].sum() * b + float("nan"), *X)
    other = captured(lambda left, right: left[1:].sum() * right + float("nan"), *X)
    assert len({structure_of(t) for t in (one, other, canonicalize_proxies(one))}) == 1


def test_structure_tells_all_else_apart():
    variants = [
        *(lambda a, b, n=n: a * n - b for n in (0, 0.0, -0.0, False, 1, 1.0, True, 1j)),
        lambda a, b: (a - b) * a,
        lambda a, b: (a - b) * b,
        lambda a, b: (a + b) * b,
        lambda a, b: ((c := a + b) * b, c),
        lambda a, b: torch.add(a, b, alpha=2),
        lambda a, b: torch.add(a, b, alpha=3),
        lambda a, b: a[:1] + b,
        lambda a, b: a[:1:2] + b,
    ]
    traces = [captured(fn, *X) for fn in variants]
    for args in (torch.ones(2, 3).double(), torch.ones(2, 4), torch.ones(3, 2).t()):
        traces.append(captured(variants[0], *args))
    assert len(set(map(structure_of, traces))) == len(traces)
