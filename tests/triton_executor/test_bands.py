"""Reductions of the columns of a matrix whose width is odd."""

import math
import re

import pytest
import torch

from tests.triton_executor.checking import check
from tests.triton_executor.test_compiling import empty, sources
from tests.triton_executor.test_long_rows import WIDE_LOAD, kernels_of
from thunderlite.fusion import splitting
from thunderlite.fusion.loops import Batch
from thunderlite_triton import compiler


@pytest.fixture
def banded(monkeypatch):
    """Lets small matrices take the way of large ones, and checks that one did."""
    seen, in_bands = [], splitting.in_bands
    monkeypatch.setattr(splitting, "SMALL", 0)
    monkeypatch.setattr(splitting, "MAX_COLUMN", 0)
    monkeypatch.setattr(splitting, "in_bands", lambda *args: seen.append(args) or in_bands(*args))
    yield
    assert seen


@pytest.mark.parametrize("rows, width", [(128, 7), (129, 33), (131, 6), (1030, 5)])
def test_each_element_counts_once(rows, width, device, banded):
    def fn(x, of_column):
        of_row = torch.arange(rows, device=x.device)[:, None] % 7
        y = x * of_row + of_column
        return y, y.sum(0), y.argmax(0), y - y.amin(0), (x * 0 + of_row).sum(0)

    x = torch.randint(-9, 9, (rows, width), device=device).float()
    check(fn, x, x[0].clone(), exact=True)


@pytest.mark.parametrize("rows", [256, 257, 263])
def test_writes_in_place(rows, device, banded):
    x = torch.randint(-9, 9, (rows, 11), device=device).half()
    check(lambda x: x.sub_(x.amax(0)).add_(1).sum(0), x, exact=True)


@pytest.mark.parametrize("rows", [128, 133, 643])
def test_online_sums(rows, device, banded):
    x = torch.randn(rows, 7, device=device)
    check(lambda x: torch.var_mean(x, 0), x + 1000, rtol=1e-4, atol=0)
    x[:, 0] += torch.linspace(-300, 300, rows, device=device)
    x[:-1, 1] = x[:, 2] = -math.inf
    x[-1, 3], x[5, 4] = math.inf, math.nan
    check(lambda x: x.softmax(0), x, rtol=1e-5, atol=1e-12)


def test_a_large_matrix_moves_in_wide_accesses():
    x = empty(16380, 4097)
    first, _ = kernels_of(lambda x: (x.cos(), x.sum(0)), x)
    assert isinstance(first, Batch)
    assert [(n.x.size, n.r.size) for n in first.members] == [(8 * 4097, 2047), (4097, 4)]
    (ptx,) = compiler.ptx_of(sources(lambda x: (x.cos(), x.sum(0)), x)[:1])
    assert re.search(WIDE_LOAD, ptx) and "st.global.v4" in ptx


def test_a_value_for_each_row_is_not_loaded_for_each_element():
    kernels = kernels_of(lambda x, y: (x * y).sum(0), empty(16380, 4097), empty(16380, 1))
    assert kernels[0].x.size == 4097
