import pytest
import torch
import torch.nn.functional as F

import thunderlite
from tests.support import jit
from tests.transforms.attending import compare, operators, tensors
from thunderlite.transforms import convolution_biases


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(convolution_biases, "LEAST_ELEMENTS", 1)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def biases(jitted):
    return [op.args[2] for op in operators(jitted) if op.sym.name == "convolution"]


@pytest.mark.parametrize(
    ("convolve", "shapes"),
    [
        (F.conv1d, [(2, 4, 9), (6, 4, 3)]),
        (F.conv2d, [(4, 7, 6), (6, 4, 3, 3)]),
        (F.conv3d, [(2, 4, 3, 4, 5), (6, 4, 1, 2, 2)]),
        (lambda *args: F.conv2d(*args, groups=6, padding="same"), [(2, 6, 5, 5), (6, 1, 3, 3)]),
        (lambda *args: F.conv_transpose2d(*args, stride=2), [(2, 4, 3, 3), (4, 6, 3, 3)]),
    ],
)
def test_values_strides_and_gradients(convolve, shapes, device):
    args = tensors(*shapes, (6,), device=device, grad=True)
    jitted = compare(lambda *args: convolve(*args).relu_(), *args)
    assert biases(jitted) == [None] and thunderlite.last_kernels(jitted)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_under_autocast_at_any_batch_size(layout, device):
    def fn(*args):
        with torch.autocast(device, torch.bfloat16):
            return F.conv2d(*args)

    jitted = jit(fn, executors=["triton"])
    for batch in (2, 3, 1):
        x, *rest = tensors((batch, 8, 5, 4), (8, 8, 3, 3), (8,), device=device, grad=True)
        assert biases(compare(fn, x.contiguous(memory_format=layout), *rest, jitted=jitted)) == [
            None
        ]


def test_a_bias_of_one_element_raises_as_in_eager(device):
    args = tensors((2, 4, 9), (6, 4, 3), (1,), device=device)
    with pytest.raises(RuntimeError, match="expected bias"):
        jit(lambda *args: F.conv1d(*args), executors=["triton"])(*args)
