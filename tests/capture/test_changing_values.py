"""A Python number or string that keeps changing becomes a run-time value."""

import collections
import dataclasses
import functools
import itertools
import random
import types

import pytest
import torch
import torch.nn.functional as F

import thunderlite
from tests.support import agree, assert_same, jit

X = torch.arange(3.0)
CALLS = 10


def counts_in_an_attribute():
    state = types.SimpleNamespace(steps=0)

    def fn(x):
        state.steps += 1
        return x * state.steps, state.steps

    return fn


def counts_in_a_cell():
    steps = 0

    def fn(x):
        nonlocal steps
        steps += 2
        return x + steps, steps

    return fn


def counts_in_a_list():
    steps = [0, 5]

    def fn(x):
        steps[0] += 1
        steps[-1] -= steps[0]
        return x + steps[0], steps[1]

    return fn


def sums_in_a_dict():
    state = {"total": 0.5}

    def fn(x):
        state["total"] += x.sum().item()
        return x / state.get("total")

    return fn


def reads_what_it_appended():
    history = []

    def fn(x):
        history.append(x.sum().item())
        return x * history[-1]

    return fn


def fills_a_cache(device):
    cache = types.SimpleNamespace(rows=torch.zeros(CALLS + 1, 3, device=device), length=0)

    def fn(x):
        cache.rows[cache.length] = x
        cache.length += 1
        return cache.rows[: cache.length].sum(0)

    return fn


@pytest.mark.parametrize("executor", ["torch", "triton"])
@pytest.mark.parametrize(
    "make",
    [
        *(counts_in_an_attribute, counts_in_a_cell, counts_in_a_list, sums_in_a_dict),
        *(reads_what_it_appended, fills_a_cache),
    ],
)
def test_state_that_changes_on_every_call(make, executor, device):
    def program(wrap):
        fn = wrap(make(device) if make is fills_a_cache else make())
        return [fn(X.to(device) + i) for i in range(CALLS)]

    assert thunderlite.cache_misses(agree(program, executors=[executor])) <= 3


def test_arguments():
    def fn(x, step, *, rate, name):
        return x * rate + step // 2, f"{name}!", isinstance(step, int), type(rate), step is None

    def program(wrap):
        jitted = wrap(fn)
        return [jitted(X, i, rate=0.9**i, name=f"n{i}") for i in range(CALLS)]

    assert thunderlite.cache_misses(agree(program)) == 3


def test_a_number_of_another_type_compiles_again():
    jitted = jit(lambda x, k: x * k)
    for k in (1, 2, 3, 4, 2.5, True, 5):
        assert_same(jitted(X.long(), k), X.long() * k)


def test_dynamic_false_keeps_them_constant():
    jitted = jit(lambda x, k: x * k, dynamic=False)
    for k in range(5):
        assert_same(jitted(X, k), X * k)
    assert thunderlite.cache_misses(jitted) == 5


@pytest.mark.parametrize(
    "use",
    [
        lambda state: (state["k"], sum(state.values())),
        lambda state: (state["k"], state.update(k=3), state["k"]),
        lambda state: (state["k"], state.pop("k"), state.get("k")),
        lambda state: (state["k"], dict(state), state == {"k": 4}),
        lambda state: (state["k"] % 2 == 0, [1, 2, 3, 4, 5, 6, 7][: state["k"]]),
        lambda state: (X.sum().item() > 0, state["k"], X.repeat(state["k"])),
    ],
)
def test_other_ways_to_read_a_changing_value(use):
    def program(wrap):
        jitted, states = wrap(use), [{"k": k} for k in (1, 2, 3, 4, 5, 3, 6)]
        return [jitted(state) for state in states], states

    agree(program)


def test_what_needs_a_real_number_gets_one():
    def fn(k):
        return {k} < {1, 2, 3, 4}, str([[k]]), bytes([k]), k.to_bytes(1), [k, 2].index(2)

    agree(lambda wrap: [(jitted := wrap(fn))(0), *map(jitted, range(1, 7))])


def test_a_branch_that_is_new_after_a_value_became_a_run_time_one():
    def fn(x, k):
        y = x * k
        return y + k if y.sum() > 0 else y - k

    def program(wrap):
        jitted = wrap(fn)
        return [jitted(x, k) for x in (X, -X) for k in (1, 2, 3, 4, 5)]

    agree(program)


def test_an_item_at_a_run_time_position():
    names, rates = [f"class {i}" for i in range(CALLS)], (0.1, 0.2, 0.3)

    def program(wrap):
        jitted = wrap(lambda x: (names[x.argmax().item()], x * random.choice(rates)))
        results = [jitted(row) for row in torch.eye(CALLS)]
        names.reverse()
        results.append(jitted(torch.eye(CALLS)[0]))
        names.reverse()
        return results

    assert thunderlite.cache_misses(agree(program)) == 1


@dataclasses.dataclass(frozen=True, slots=True)
class Step:
    number: int


@pytest.mark.parametrize(
    "make, use",
    [
        (Step, lambda step: X * step.number),
        (lambda i: collections.Counter(step=i), lambda counts: X * counts["step"]),
        (lambda i: {0: i}, lambda steps: X * steps[0]),
        (int, lambda seed: torch.manual_seed(seed) and torch.rand(2)),
    ],
)
def test_other_places_of_a_changing_number(make, use):
    jitted = agree(lambda wrap: list(map(wrap(use), map(make, range(1, CALLS)))))
    assert thunderlite.cache_misses(jitted) == 3


def probes(x, i):
    try:
        x[i]
    except IndexError:
        return "outside"


def writes_a_row(x, i):
    try:
        x[i] = 0
    except IndexError:
        x.neg_()


def fills_16_bits(x, i):
    try:
        return x.half().masked_fill(x > 0, -(10.0**i))
    except RuntimeError:
        return "overflow"


@pytest.mark.parametrize("executor", ["torch", "triton"])
@pytest.mark.parametrize(
    "fn",
    [
        *(probes, writes_a_row, fills_16_bits),
        lambda x, i: F.dropout(x[:i], training=False).mul_(2),
        lambda x, i: (kept := F.dropout(x[:i] + 1, 0.5)) * (kept - 2 * (x[:i] + 1)),
        lambda x, i: F.interpolate(x[:i].view(-1, 1, 2, 2).byte().cpu(), (3, 5), mode="bilinear"),
        lambda x, i: torch.tensor(10.0 ** (7 * i)),
        lambda x, i: x.mul_(2 ** (57 + i) // 2),
        lambda x, i: ("%(i)s" % {"i": i}, repr(KeyError(f"{i}")), hash(Step(i))),  # noqa: UP031
        lambda x, i: [key for key, _ in itertools.groupby([f"l{i}", "l4"])],
    ],
)
def test_uses_of_a_run_time_number(fn, executor, device):
    def program(wrap):
        jitted, inputs = wrap(fn), [torch.arange(20.0, device=device).view(5, 4) for _ in range(7)]
        return [jitted(x, i) for i, x in enumerate(inputs, 1)], inputs

    agree(program, executors=[executor])


def test_effects_before_a_cache_overflows(device):
    def program(wrap):
        cache, count, log = torch.zeros(5, device=device), torch.zeros((), device=device), []

        @wrap
        def step(i):
            log.append(i)
            count.add_(1)
            cache[i] = count

        for i in range(5):
            step(i)
        with pytest.raises(IndexError):
            step(5)
        return cache, count, log

    agree(program, executors=["triton"])


def test_a_cached_function_with_a_changing_keyword():
    table = functools.cache(lambda n: torch.arange(n))
    jitted = jit(lambda n: table(n=n))
    assert all(jitted(n) is table(n=n) for n in range(5))
