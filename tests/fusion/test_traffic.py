"""Small programs move no more bytes than `traffic.csv` allows, in units of 4 bytes."""

import csv
import pathlib

import pytest
import torch

import thunderlite
from tests.support import jit
from thunderlite.ir import trees

with (pathlib.Path(__file__).parent / "traffic.csv").open() as table:
    ROWS = {row["name"]: row for row in csv.DictReader(table)}


def shapes(row):
    return [spec.split(":")[1].split("x") for spec in row["inputs"].split()]


# Those with a matrix, and nothing of a higher rank.
FLAT = [name for name, row in ROWS.items() if max(map(len, shapes(row)), default=2) == 2]


def program(row, n, device):
    """The function and its arguments, with `n` in place of 10 and twice that in place of 20."""
    names, args = [], []
    for spec in row["inputs"].split():
        name, shape, *dtype = spec.split(":")
        shape = [{"10": n, "20": 2 * n}.get(size, int(size)) for size in shape.split("x")]
        dtype = getattr(torch, dtype[0]) if dtype else torch.float32
        made = torch.randn(shape) if dtype.is_floating_point else torch.randint(n, shape)
        names.append(name)
        args.append(made.to(device, dtype))
    source = f"lambda {', '.join(names)}: ({row['expression'].replace('10', str(n))})"
    return eval(source, {"torch": torch, "F": torch.nn.functional, "device": device}), args


def limit(row, n):
    """A limit is a number of matrices and of vectors, which its decimal digits give."""
    matrices, vectors = divmod(int(row["limit"]) // 10, 10)
    if row["name"] == "column_softmax":
        matrices += 1  # It may read its input twice.
    return 4 * (matrices * n * n + vectors * n)


def run(fn, args):
    jitted = jit(fn, executors=["triton"])
    return jitted(*args), [kernel.name for kernel in thunderlite.last_kernels(jitted)]


def test_the_table_is_whole():
    assert len(ROWS) == 42 and len(FLAT) == 30


@pytest.mark.parametrize("name", ROWS)
def test_within_the_limit(name, device):
    fn, args = program(ROWS[name], 10, device)
    report = thunderlite.count_bytes(fn, *args)
    assert 0 < report.total <= 4 * int(ROWS[name]["limit"]), report


@pytest.mark.parametrize("name", ROWS)
def test_the_counted_kernels_run_and_give_eagers_values(name, device):
    fn, args = program(ROWS[name], 10, device)
    got, kernels = run(fn, args)
    torch.testing.assert_close(got, fn(*args))
    lines = thunderlite.count_bytes(fn, *args).kernels
    assert set(kernels) == {line.name for line in lines if line.executor == "triton"}
    assert bool(kernels) == (name not in ("matmul", "square_matmul"))
    assert {line.name for line in lines if line.executor != "triton"} <= {"mm"}


@pytest.mark.parametrize("n", [2048, 2047])
@pytest.mark.parametrize("name", FLAT)
def test_within_the_formula_when_large(name, n, device):
    fn, args = program(ROWS[name], n, device)
    report = thunderlite.count_bytes(fn, *args)
    assert 0 < report.total <= 1.05 * limit(ROWS[name], n), report


@pytest.mark.gpu
@pytest.mark.parametrize("n", [2048, 2047])
@pytest.mark.parametrize("name", FLAT)
def test_values_when_large(name, n):
    """Long sums cancel, so the measure is eager's own distance from the result in float64."""
    fn, args = program(ROWS[name], n, "cuda")
    wide = [x.double() if x.is_floating_point() else x for x in args]
    # Its last argument names the dtype.
    exact = fn(*args) if name == "softmax_gradient" else fn(*wide)
    for ours, eager, want in zip(*map(trees.leaves, (run(fn, args)[0], fn(*args), exact))):
        assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype)
        assert (ours - want).norm() <= 2 * (eager - want).norm() + 1.3e-6 * want.norm()
