import random

import pytest
import torch

import thunderlite
from tests.support import FULL, assert_same, check, fusions, jit, names, verify_all


def copies(jitted):
    return [op for op in thunderlite.last_traces(jitted)[-1].operators() if op.writes]


def test_writes_to_a_temporary_vanish(device):
    def fn(x, w):
        y = torch.nn.functional.linear(x, w)
        row = y[0]
        y += 1
        return y.relu_(), row * 2

    jitted = check(
        fn,
        torch.randn(2, 3, 4, device=device),
        torch.randn(5, 4, device=device),
        executors=["triton"],
    )
    assert not copies(jitted)
    assert len(fusions(jitted)) == 1


def test_successive_writes_to_an_input_become_one_copy(device):
    def fn(p, g):
        p.mul_(0.9).add_(g, alpha=0.1)
        return p.t().sum(0), p

    p, g = torch.randn(2, 3, 4, device=device)
    jitted = check(fn, p.clone(), g.clone(), executors=["triton"])
    assert [op.sym.name for op in copies(jitted)] == ["copy_"]
    assert names(thunderlite.last_traces(jitted)[-1]) == [fusions(jitted)[0].sym.name]
    assert jitted(p, g)[1] is p


def test_a_write_to_one_row_touches_one_row(device):
    def fn(cache, value):
        cache[:, 3] = value.sin()

    jitted = check(
        fn,
        torch.randn(2, 8, 4, device=device),
        torch.randn(2, 4, device=device),
        executors=["triton"],
    )
    assert [t.shape for op in copies(jitted) for t in op.writes] == [(2, 4)]


def test_a_write_rounds_to_its_destination(device):
    def fn(x, y):
        return x.add_(y).float() * 3

    check(
        fn,
        torch.randn(9, device=device).bfloat16(),
        torch.randn(9, device=device),
        executors=["triton"],
    )


def test_writes_that_no_fuser_takes_stay_as_they_are():
    assert names(
        thunderlite.last_traces(check(lambda x: x.add_(1), torch.ones(2), executors=[]))[-1]
    ) == ["add_"]


def test_writing_to_an_expanded_tensor_fails_as_in_eager(device):
    with pytest.raises(RuntimeError, match="more than one element"):
        jit(lambda x: x.expand(3).add_(1), executors=["triton"])(torch.ones(1, device=device))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.long().div_(2),
        lambda x: x.long().mul_(x),
        lambda x: x.bool().add_(x.long()),
        lambda x: torch.add(x, 1, out=x.long()),
        lambda x: torch.neg(x, out=x.double()),
        lambda x: x.add_(x.t()),
        lambda x: x[1:].copy_(x[:-1]),
        lambda x: torch.add(x[:-1], 1, out=x[1:]),
        lambda x: ((y := x + 1).add_(y.t()), x)[1],
    ],
)
def test_a_write_that_eager_refuses_raises(fn, device):
    for run in (fn, jit(fn, executors=["triton"])):
        with pytest.raises(RuntimeError, match=r"cast|dtype|single memory location"):
            run(torch.ones(4, 4, device=device))


def test_a_write_between_inputs_that_overlap_raises(device):
    x = torch.ones(8, device=device)
    with pytest.raises(RuntimeError, match="single memory location"):
        jit(lambda a, b: a.add_(b), executors=["triton"])(x[1:], x[:-1])


def test_the_program_can_handle_a_refused_cast(device):
    def fn(x):
        try:
            return x.div_(2)
        except RuntimeError:
            return x // 2

    check(fn, torch.arange(4, device=device), executors=["triton"])


@pytest.mark.parametrize(
    "write", [lambda a: a.unfold(0, 2, 1).mul_(2), lambda a: a[1:, :2].add_(a[:-1, :2])]
)
def test_a_write_that_depends_on_the_order_of_its_loop_stays_in_torch(write, device):
    def fn(x):
        a = x + 1
        write(a)
        return a

    x = torch.randn(4, 4, device=device)
    jitted = jit(fn, executors=["triton"])
    result = jitted(x)
    assert [op.sym.name for op in copies(jitted)] in (["mul_"], ["add_"])
    # On a GPU the threads of eager's kernel race.
    assert device == "cuda" or torch.equal(result, fn(x))


def test_a_write_from_the_same_place_or_a_separate_one_is_fused(device):
    def fn(x):
        x[:2].mul_(x[:2]).add_(x[2:])

    jitted = check(fn, torch.randn(4, 4, device=device), executors=["triton"])
    assert {op.sym.name for op in copies(jitted)} == {"copy_"}


VIEWS = [
    "{}.t()",
    "{}.reshape(16).view(4, 4)",
    "{}[:]",
    "{}.detach()",
    "{}.contiguous()",
    "{}.reshape(2, 8).reshape(4, 4)",
]
PURE = [
    "{} + {}",
    "{}.sin()",
    "{} @ {} / 4",
    "{}.clone()",
    "{} * {}[1]",
    "{}.sum(0) + {}",
    "{}.cumsum(0)",
    "{}.flip(0)",
    "{} * 1",
]
WRITES = [
    "{}.add_({}.clone())",
    "{}.mul_(0.5)",
    "{}[1].neg_()",
    "{}[:, 1:3] = {}[:, :2].clone()",
    "{}[2] = 3.0",
    "{}.copy_({} + 1)",
    "{}.zero_()",
    "torch.mul({}.clone(), 0.5, out={})",
    "{}.cumsum_(1)",
    "{}.diagonal().tanh_()",
    "{}.clamp_(-1, 1)",
]


def random_program(rng):
    values, lines = ["a", "b", "c"], []
    for i in range(rng.randint(3, 12)):
        kind = rng.choice([VIEWS, PURE, WRITES])
        text = rng.choice(kind).format(*rng.choices(values, k=2))
        if kind is not WRITES:
            values.append(f"v{i}")
            text = f"v{i} = {text}"
        lines.append(text)
        if rng.random() < 0.06:
            lines.append(f"if {rng.choice(values)}[0, 0] > 0.1: {rng.choice(values)}.add_(1)")
    return "\n    ".join(
        ["def fn(a, b, c):", *lines, f"return {', '.join(rng.choices(values, k=3))}"]
    )


def sharing(tensors):
    pointers = [t.untyped_storage().data_ptr() for t in tensors]
    return [pointers.index(p) for p in pointers], [t.stride() for t in tensors]


@pytest.mark.parametrize("seed", range(1500 if FULL else 60))
def test_random_programs_of_views_and_writes(seed, device):
    rng = random.Random(seed)
    namespace = {"torch": torch}
    exec(source := random_program(rng), namespace)
    jitted = jit(namespace["fn"], executors=["triton"])
    for overlap in (False, rng.random() < 0.5):
        data, results = torch.randn(3, 4, 4, device=device), []
        for run in (jitted, namespace["fn"]):
            a, b, c = (t.clone() for t in data)
            inputs = (a, a.t(), c) if overlap else (a, b.t(), c)
            tensors = (*run(*inputs), *inputs)
            results.append((tensors, sharing(tensors)))
        verify_all(jitted)
        try:
            assert_same(*results, rtol=1e-4, atol=1e-4)
        except AssertionError as error:
            raise AssertionError(source) from error
