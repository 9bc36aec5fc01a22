"""Scatters as generated kernels."""

import pytest
import torch

import thunderlite
from tests.ops.recording import record
from tests.support import jit
from tests.triton_executor.checking import check, left_to_torch
from tests.triton_executor.test_compiling import assert_all_compile, empty, sources
from thunderlite import ops

aten = torch.ops.aten


def embedding_gradient(grad, ids, rows=11, padding=-1):
    return aten.embedding_dense_backward(grad, ids, rows, padding, False)


@pytest.mark.parametrize("padding", [-1, 3])
def test_embedding_gradient_takes_in_its_producer(padding, device):
    grad, ids = torch.randn(4, 9, 20, device=device), torch.randint(11, (4, 9), device=device)
    _, add = check(lambda g, i: embedding_gradient(g.sin(), i, 11, padding), grad, ids, kernels=2)
    assert "atomic_add" in add.get_kernel_source() and "sin" in add.get_kernel_source()


@pytest.mark.parametrize("width", [20, 16400])
def test_a_scatter_joins_a_row_kernel(width, device):
    grad, ids = torch.randn(5, width, device=device), torch.randint(3, (5,), device=device)
    check(lambda g, i: embedding_gradient(g.softmax(1), i, 3), grad, ids, kernels=2)
    check(lambda g, i: g.new_ones(3).index_add(0, i, g.amax(1)), grad, ids, kernels=2)


def test_halves_add_up_in_float32(device):
    grad = torch.ones(1000, 4, dtype=torch.bfloat16, device=device)
    ids = torch.zeros(1000, dtype=torch.int64, device=device)
    jitted = jit(embedding_gradient, executors=["triton"])
    assert jitted(grad, ids)[:2].tolist() == [[1000] * 4, [0] * 4]
    assert not left_to_torch(jitted)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i, v: x.index_add(0, i, v)[i],
        lambda x, i, v: x.index_add(0, i, v) + x,
        lambda x, i, v: x.index_add(0, i, x).index_add(1, i, v, alpha=2),
        lambda x, i, v: (y := x * 2, y.index_add(0, i, y), y + 1),
        lambda x, i, v: x.copy_(x.index_add(0, i, x)),
        lambda x, i, v: x.t().scatter_add(1, i.expand(6, 6), v).sum(0),
        lambda x, i, v: x.scatter(0, i.view(2, 3), 7),
        lambda x, i, v: x.index_put((i - 6, i[:, None]), v, accumulate=True),
        lambda x, i, v: aten.index_put(x.view(2, 6, 3), [None, i], v[0, :3], True),
        lambda x, i, v: aten.index_put(x.view(3, 2, 6), [i % 3, None, i], v[:, :2], True),
        lambda x, i, v: x[:1].index_add(0, i * 0, v),
    ],
)
def test_readers_see_all_of_a_scatter(fn, device):
    x, v = torch.randint(-9, 9, (2, 6, 6), device=device)
    check(fn, x.clone(), torch.tensor([5, 0, 5, 2, 2, 5], device=device), v, exact=True)


def test_symbolic_sizes(device):
    def fn(x, i, v):
        return x.index_add(0, i, v * 2)

    jitted = jit(fn, executors=["triton"], dynamic=True)
    for rows, count in [(5, 9), (7, 300)]:
        x, v = torch.randn(rows, 3, device=device), torch.randn(count, 3, device=device)
        args = x, torch.randint(rows, (count,), device=device), v
        torch.testing.assert_close(jitted(*args), fn(*args), rtol=1e-4, atol=1e-4)
        assert not left_to_torch(jitted)


def test_one_element_a_row_is_pointwise(device):
    x, i = torch.randn(5, 9, device=device), torch.randint(9, (5, 1), device=device)
    check(lambda x, i: x.scatter(1, i, 2.5) * x.scatter_add(1, i, x), x, i, kernels=1, exact=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a device assert ends the process")
@pytest.mark.parametrize("bad", [-1, 4])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("rows", [1, 4])
def test_indices_are_checked(bad, count, rows):
    jitted = jit(lambda x, i, v: x.index_add(0, i, v), executors=["triton"])
    args = torch.zeros(rows, 3), torch.zeros(count, dtype=torch.int64), torch.ones(count, 3)
    jitted(*args)
    assert not left_to_torch(jitted)
    with pytest.raises((IndexError, RuntimeError)):
        jitted(args[0], args[1] + bad, args[2])


def test_deterministic_mode_leaves_atomics_to_pytorch(device):
    args = torch.randn(9, 4, device=device), torch.randint(11, (9,), device=device)
    jitted = jit(embedding_gradient, executors=["triton"])
    try:
        for deterministic in (False, True, False):
            torch.use_deterministic_algorithms(deterministic)
            torch.testing.assert_close(jitted(*args), embedding_gradient(*args))
            assert bool(thunderlite.last_kernels(jitted)) != deterministic
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "rows, dtype, is_lowered",
    [(128256, torch.bfloat16, False), (128256, torch.float32, True), (512, torch.bfloat16, True)],
)
def test_a_wide_buffer_must_pay_for_itself(rows, dtype, is_lowered):
    args = empty(4096, 2048, dtype=dtype), empty(4096, dtype=torch.int64)
    (statement,) = record(lambda g, i: embedding_gradient(g, i, rows), *args).bound_symbols
    assert (ops.lower(statement) is not None) == is_lowered


def test_scatters_compile():
    ids = empty(70, dtype=torch.int64)
    kernels = sources(lambda g, i: embedding_gradient(g.softmax(1), i, 9, 0), empty(70, 768), ids)
    kernels += sources(lambda x, i: x.scatter(0, i, True), empty(9, dtype=torch.bool), ids)
    for dtype in (torch.float64, torch.int64, torch.int8):
        x = empty(9, dtype=dtype)
        kernels += sources(lambda x, i: x.index_add(0, i, x[:1].expand(70)), x, ids)[1:2]
    assert_all_compile(kernels)


REPLACING = {
    "scatter": lambda x, i, v: x.scatter(0, i[:, None].expand(3, 6), v * 2),
    "index_copy": lambda x, i, v: x.index_copy(1, i, v.t() + 1),
    "index_put": lambda x, i, v: x.index_put((i - 6,), v),
    "index_put of elements": lambda x, i, v: x.index_put((i[:, None], -1 - i), v[:, :3]),
}
FILLING = {
    "index_fill": lambda x, i, v: x.index_fill(1, i.repeat(2) - 6, 4),
    "index_fill with a tensor": lambda x, i, v: x.index_fill(0, i, v.amax()),
    "index_put of one value": lambda x, i, v: x.index_put((i.repeat(2),), v[0, 0]),
    "index_copy of one row": lambda x, i, v: x.index_copy(0, i[:1], v[:1]),
    "mask": lambda x, i, v: x.index_put((x > 0,), v[0, 0]),
    "mask of rows": lambda x, i, v: x.index_put((x[0] > 0,), v[:1]),
    "mask of columns": lambda x, i, v: aten.index_put(x, [None, x[0] > 0], v[:1, :1]),
}


def operands(device, dtype=torch.float32):
    x, v = (torch.randint(-9, 9, (rows, 6), device=device).to(dtype) for rows in (6, 3))
    return x, torch.tensor([5, 0, 2], device=device), v


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64])
@pytest.mark.parametrize("name", REPLACING | FILLING)
def test_scatters_that_replace(name, dtype, device):
    check((REPLACING | FILLING)[name], *operands(device, dtype), exact=True)


def test_one_of_the_values_for_an_element_wins(device):
    v, i = torch.arange(1.0, 301, device=device), torch.arange(300, device=device) % 3
    jitted = jit(lambda i, v: v.new_zeros(4).index_put((i,), v), executors=["triton"])
    *hit, missed = jitted(i, v).tolist()
    assert [value in v[i == at] for at, value in enumerate(hit)] == [True] * 3 and missed == 0
    assert not left_to_torch(jitted)


@pytest.mark.parametrize("name", REPLACING | FILLING)
def test_deterministic_mode_leaves_clashing_values_to_pytorch(name, device):
    fn, args = (REPLACING | FILLING)[name], operands(device)
    jitted = jit(fn, executors=["triton"])
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.equal(jitted(*args), fn(*args))
    finally:
        torch.use_deterministic_algorithms(False)
    assert bool(left_to_torch(jitted)) == (name in REPLACING)


def test_values_that_follow_a_masks_count_stay_in_pytorch(device):
    x, _, v = operands(device)
    mask = torch.arange(6, device=device) % 2 == 0
    check(lambda x, m, v: x.index_put((m,), v) + 1, x, mask, v, left=["index_put"], exact=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a device assert ends the process")
@pytest.mark.parametrize(
    "fn, bad",
    [
        (lambda x, i: x.index_copy(0, i, x[:2]), [-1, 4]),
        (lambda x, i: x.scatter(0, i, x), [-1, 4]),
        (lambda x, i: x.index_fill(0, i, 1), [-5, 4]),
        (lambda x, i: x.index_put((i,), x[:2]), [-5, 4]),
        (lambda x, i: x.take(i), [-5, 4]),
    ],
)
def test_indices_of_replacing_scatters_are_checked(fn, bad):
    x, jitted = torch.randn(4), jit(fn, executors=["triton"])
    jitted(x, torch.tensor([0, 1]))
    assert not left_to_torch(jitted)
    for index in bad:
        for run in (fn, jitted):
            with pytest.raises((IndexError, RuntimeError)):
                run(x, torch.tensor([0, index]))


def test_adding_one_value_to_one_place_many_times(device):
    def fn(x, i, values):
        return x.scatter_add(0, i.expand_as(x), values.expand_as(x))

    x, i = torch.zeros(2, 393, device=device), torch.zeros(1, 1, dtype=torch.long, device=device)
    check(fn, x, i, torch.tensor([[1.0], [2.0]], device=device), exact=True)
