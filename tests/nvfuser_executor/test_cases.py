"""The programs of `tests/cases`, and stock models in training, on the stand-in and on the GPU."""

import pytest

import thunderlite
from tests.nvfuser_executor.checking import OnTheCpu, kernels_of, needs_nvfuser
from tests.test_cases import CASES, check_case
from tests.test_training import _exact_eager, compare  # noqa: F401 (a fixture)

STAND_IN = OnTheCpu()

everywhere = pytest.mark.parametrize(
    ("executor", "device"),
    [
        pytest.param(STAND_IN, "cpu", id="stand_in"),
        pytest.param("nvfuser", "cuda", id="real", marks=[pytest.mark.gpu, needs_nvfuser]),
    ],
)


@everywhere
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel"])
def test_training(name, executor, device):
    jitted = compare(name, device, [executor])
    assert kernels_of(jitted)
    for traces in (thunderlite.last_traces(jitted), thunderlite.last_backward_traces(jitted)):
        assert any(k.executor == "nvfuser" for b in traces[-1].bound_symbols for k in b.sym.kernels)


@everywhere
@pytest.mark.parametrize("name", CASES)
def test_case(name, executor, device):
    check_case(name, executor, device)
