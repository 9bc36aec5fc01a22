import warnings

import pytest
import torch

import thunderlite


@pytest.fixture(autouse=True)
def _fresh_dynamo_and_no_fallback():
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.simplefilter("error", thunderlite.FallbackWarning)
        yield
    torch.compiler.reset()
