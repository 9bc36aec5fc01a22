import warnings

import pytest

from tests.nvfuser_executor.checking import DEVICE


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture(autouse=True)
def _every_fusion_compiles():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "nvFuser could not compile")
        yield
