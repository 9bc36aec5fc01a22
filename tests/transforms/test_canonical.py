import torch

import thunderlite
from tests.support import assert_same, captured, check
from thunderlite.ir import verify
from thunderlite.transforms import canonicalize_proxies, dce, order_proxies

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
