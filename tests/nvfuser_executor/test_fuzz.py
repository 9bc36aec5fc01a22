"""Random programs of views, broadcasts, cat, reductions and writes, against eager."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.nvfuser_executor.checking import check
from tests.support import FULL
from tests.triton_executor.test_fuzz import random_program


@pytest.mark.parametrize("seed", range(1500 if FULL else 40))
def test_random_program(device, seed):
    text, inputs = random_program(random.Random(seed), device)
    print(text, [(x.shape, x.stride()) for x in inputs])
    namespace = {"torch": torch, "F": F}
    exec(text, namespace)
    check(namespace["fn"], *inputs, exact=True, left=None)
