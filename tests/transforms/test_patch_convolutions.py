import pytest
import torch
import torch.nn.functional as F

from tests.support import jit
from tests.transforms.attending import compare, operators, tensors


def convolves(jitted):
    return any(op.sym.name == "convolution" for op in operators(jitted))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_values_strides_and_gradients(layout, device):
    def fn(x, weight, bias):
        return F.conv2d(x, weight, bias, stride=(4, 5))

    shapes = (2, 3, 9, 15), (8, 3, 4, 5), (8,)
    x, *rest = tensors(*shapes, device=device, dtype=torch.bfloat16, grad=True)
    assert not convolves(compare(fn, x.contiguous(memory_format=layout), *rest))


def test_three_dimensions_under_autocast_at_any_batch_size(device):
    def fn(x, weight):
        with torch.autocast(device, torch.bfloat16):
            return F.conv3d(x, weight, stride=(2, 4, 4))

    jitted = jit(fn, executors=["triton"])
    for batch in (2, 3, 5):
        args = tensors((batch, 1, 4, 8, 4), (8, 1, 2, 4, 4), device=device)
        assert not convolves(compare(fn, *args, jitted=jitted))


@pytest.mark.parametrize(
    "options", [{"stride": 2}, {"padding": 1}, {"dilation": 2}, {"groups": 3}], ids=str
)
def test_other_convolutions_stay(options, device):
    shapes = (2, 3, 8, 8), (6, 3 // options.get("groups", 1), 4, 4)
    args = tensors(*shapes, device=device, dtype=torch.bfloat16)
    assert convolves(compare(lambda x, w: F.conv2d(x, w, **{"stride": 4, **options}), *args))


@pytest.mark.parametrize("executors", [[], ["triton"]], ids=str)
def test_a_wrong_number_of_channels_raises_as_in_eager(executors, device):
    args = tensors((2, 2, 8, 8), (8, 3, 4, 4), device=device, dtype=torch.bfloat16)
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        jit(lambda x, w: F.conv2d(x, w, stride=4), executors=executors)(*args)


def test_the_result_is_no_view(device):
    def plain(x, weight):
        return F.conv2d(x, weight, stride=4)

    def hooked(x, weight):
        result = plain(x, weight)
        result.register_hook(lambda grad: grad * 2)
        return result.mul_(3)

    x, weight = tensors((2, 3, 8, 8), (8, 3, 4, 4), device=device, dtype=torch.bfloat16, grad=True)
    x = x.contiguous(memory_format=torch.channels_last)
    assert not convolves(compare(hooked, x, weight))
    with torch.no_grad():
        assert jit(plain, executors=["triton"])(x, weight)._base is None
