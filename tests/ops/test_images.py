"""Interpolation and padding, forward and backward, at sizes that PyTorch's samples don't have."""

import pytest
import torch
import torch.nn.functional as F

import thunderlite
from tests.operator_coverage import count
from tests.support import jit
from tests.triton_executor.checking import check
from tests.triton_executor.test_compiling import assert_all_compile, empty, sources

aten = torch.ops.aten


def assert_trains_in_kernels(fn, *args):
    args, jitted = [x.requires_grad_() for x in args], jit(fn, executors=["triton"])
    got, want = jitted(*args), fn(*args)
    grad = torch.randn_like(want)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, args, grad)) for y in (got, want)))
    assert thunderlite.last_kernels(jitted)
    assert not [name for _, name, is_fused in count(jitted) if not is_fused]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "size", [{"scale_factor": s} for s in (2, 3, 1.7, 0.6, (41, 1))] + [{"size": (10, 47)}], ids=str
)
def test_nearest(size, layout, device):
    x = torch.randn(1, 4, 7, 23, device=device).contiguous(memory_format=layout)
    check(lambda x: F.interpolate(x, **size) + 1, x, kernels=1, exact=True)


def test_nearest_exact(device):
    x = torch.randn(1, 4, 7, 23, device=device)
    check(lambda x: F.interpolate(x, (11, 9), mode="nearest-exact"), x, exact=True)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("size", [{"scale_factor": 2}, {"scale_factor": 0.7}, {"size": (1, 19)}])
def test_interpolation(mode, align_corners, size, device):
    x = torch.randn(2, 2, 5, 11, device=device)
    check(lambda x: F.interpolate(x.sin(), mode=mode, align_corners=align_corners, **size), x)


def test_a_scale_that_eagers_kernels_disagree_on_stays_in_pytorch(device):
    x = torch.randn(1, 2, 5, 6, device=device)
    check(lambda x: F.interpolate(x, scale_factor=2.1) + 1, x, left=["upsample_nearest2d"])


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("shape, scale", [((5,), 8), ((3, 5), (4, 2)), ((2, 3, 3), (1, 2, 2))])
def test_gradient_of_nearest(mode, shape, scale, device):
    x = torch.randn(2, 3, *shape, device=device)
    assert_trains_in_kernels(lambda x: F.interpolate(x, scale_factor=scale, mode=mode).sin(), x)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@pytest.mark.parametrize(
    "shape, padding",
    [((4,), (3, 3)), ((5,), (0, 2)), ((3, 5), (1, 3, 2, 0)), ((2, 3, 4), (1,) * 6)],
)
def test_gradient_of_padding(mode, shape, padding, device):
    x = torch.randn(2, 3, *shape, device=device)
    assert_trains_in_kernels(lambda x: F.pad(x, padding, mode).sin(), x)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_padding_that_also_crops(mode, device):
    x = torch.randn(2, 6, 7, device=device)
    check(lambda x: F.pad(x, (-2, 3, 2, -1), mode) * 2, x, kernels=1, exact=True)


def test_gradient_of_pixel_shuffle(device):
    x = torch.randn(2, 8, 3, 6, device=device)
    assert_trains_in_kernels(lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).sin(), 3), x)


@pytest.mark.parametrize("dim, shape", [(0, (4, 1, 1)), (2, (1, 1, 5))])
def test_weight_norm(dim, shape, device):
    weight, gain = torch.randn(4, 3, 5, device=device), torch.randn(shape, device=device)
    assert_trains_in_kernels(lambda w, g: aten._weight_norm(w, g, dim), weight, gain)


@pytest.mark.parametrize("eps", [None, 0.2])
def test_gradient_of_logit(eps, device):
    x = torch.linspace(0.05, 0.95, 12, device=device)
    assert_trains_in_kernels(lambda x: x.logit(eps), x)


def test_they_compile():
    x = empty(2, 8, 14, 14)
    kernels = sources(lambda x: aten._upsample_nearest_exact2d(x, [20, 28]), x)
    kernels += sources(lambda x: aten.upsample_bilinear2d(x, [20, 28], False), x)
    kernels += sources(lambda x: aten.reflection_pad2d(x, [1, 2, 3, 4]), x)
    assert_all_compile(kernels)
