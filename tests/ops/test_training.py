"""The operators of training steps at their edges, and the memory that their kernels touch."""

import math

import pytest
import torch
import torch.nn.functional as F

import thunderlite
from tests.ops.recording import Recorder, record
from tests.ops.test_lowering import run_as
from tests.support import FULL, jit
from tests.triton_executor.checking import check, left_to_torch
from thunderlite import ops
from thunderlite.fusion.scheduler import schedule
from thunderlite.ir import Namer, verify
from thunderlite.transforms.functionalize import functionalize

aten = torch.ops.aten
FLOATS = [torch.float32, torch.bfloat16, *[torch.float16, torch.float64] * FULL]
EDGES = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 3.0, -3.0, 25.0, -25.0, 200.0, -200.0, 1e-4]
NOT_FINITE = [math.inf, -math.inf, math.nan]

SLOPES = {
    "threshold": lambda g, x: aten.threshold_backward(g, x, 0.5),
    "tanh": aten.tanh_backward,
    "sigmoid": aten.sigmoid_backward,
    "silu": aten.silu_backward,
    "gelu": aten.gelu_backward,
    "gelu_tanh": lambda g, x: aten.gelu_backward(g, x, approximate="tanh"),
    "softplus": lambda g, x: aten.softplus_backward(g, x, 2, 10),
    "mish": aten.mish_backward,
    "leaky_relu": lambda g, x: aten.leaky_relu_backward(g, x, 0.2, True),
    "elu_of_result": lambda g, x: aten.elu_backward(g, 1.5, 2, 0.5, True, x),
    "hardsigmoid": aten.hardsigmoid_backward,
    "dropout": lambda g, x: aten.native_dropout_backward(g, x > 0, 1.25),
}
# At NaN, the CPU's vector code for these differs from its scalar code and from CUDA.
SLOPES_OF_NUMBERS = {
    "elu": lambda g, x: aten.elu_backward(g, 1.5, 2, 0.5, False, x),
    "hardtanh": lambda g, x: aten.hardtanh_backward(g, x, -1, 3),
    "hardswish": aten.hardswish_backward,
    "softshrink": lambda g, x: aten.softshrink_backward(g, x, 0.5),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", [*SLOPES, *SLOPES_OF_NUMBERS])
def test_activation_gradients_at_edges(name, dtype, device):
    slope = SLOPES.get(name) or SLOPES_OF_NUMBERS[name]
    values = EDGES + NOT_FINITE[: 3 if name in SLOPES else 2]
    x = torch.tensor(values, dtype=dtype, device=device)
    grad = torch.tensor([[2.0], [-0.5], [0.0]], dtype=dtype, device=device).expand(3, len(x))
    x = x.repeat(6, 1).t().contiguous().t()[::2]

    def fn(grad, x):
        return slope(grad, x), slope(grad[0, 0], x[0, 2]), slope(grad[:0], x[:0])

    expected, jitted = fn(grad, x), jit(fn, executors=["triton"])
    torch.testing.assert_close(jitted(grad, x), expected, equal_nan=True)
    # The two that are not empty share a launch.
    (kernel,) = thunderlite.last_kernels(jitted)
    assert kernel.get_kernel_source().count("tl.store") == 2


def test_a_slope_that_eager_refuses_is_refused(device):
    x = torch.randn(4, device=device)
    with pytest.raises(RuntimeError, match="negative slope"):
        jit(lambda x: aten.leaky_relu_backward(x, x, -1.0, True), executors=["triton"])(x)


# Norms


def layer_norm_arguments(device):
    x, grad, weight = (torch.randn(s, device=device) for s in ((6, 10), (6, 10), (10,)))
    return grad, x, *aten.native_layer_norm(x, [10], weight, weight, 1e-5)[1:], weight


@pytest.mark.parametrize("mask", [[True, False, False], [False, True, True], [False, False, True]])
def test_masked_results_cost_nothing(mask, device):
    def fn(grad, x, center, scale, weight):
        return aten.native_layer_norm_backward(grad, x, [10], center, scale, weight, weight, mask)

    args = layer_norm_arguments(device)
    check(fn, *args, kernels=1)
    prims = ops.lower(record(fn, *args).bound_symbols[0])
    assert sum(prim.sym.name == "sum" for prim in prims) == 2 * mask[0] + mask[1] + mask[2]


def test_unused_results_cost_nothing(device):
    def fn(grad, x, center, scale, weight):
        every = [True] * 3
        return aten.native_layer_norm_backward(grad, x, [10], center, scale, weight, weight, every)[
            2
        ]

    (kernel,) = check(fn, *layer_norm_arguments(device), kernels=1)
    assert kernel.get_kernel_source().count("tl.load") == 1


@pytest.mark.parametrize("weighted", [True, False])
def test_fused_rms_norm_backward(weighted, device):
    x, weight = (torch.randn(s, device=device, requires_grad=True) for s in ((3, 5, 8), (5, 8)))
    scale, grad = (x.pow(2).mean((1, 2), keepdim=True) + 1e-3).rsqrt(), torch.randn_like(x)
    results = torch.autograd.grad(
        x * scale * (weight if weighted else 1), (x, weight), grad, allow_unused=True
    )
    args = grad, x, [5, 8], scale, weight if weighted else None, [True, weighted]
    with torch.no_grad():
        run_as(aten._fused_rms_norm_backward.default, args, results)


# Cross entropy


def loss_and_gradient(logits, target, weight, reduction, ignore_index=-100):
    """What autograd dispatches for a cross entropy of float32 logits."""
    forward, backward = aten.nll_loss_forward, aten.nll_loss_backward
    if logits.ndim == 4:
        forward, backward = aten.nll_loss2d_forward, aten.nll_loss2d_backward
    likelihood = logits.float().log_softmax(1)
    loss, total = forward(likelihood, target, weight, reduction, ignore_index)
    grad = backward(
        torch.full_like(loss, 2), likelihood, target, weight, reduction, ignore_index, total
    )
    return loss, aten._log_softmax_backward_data(grad, likelihood, 1, torch.float32)


@pytest.mark.parametrize("reduction", range(3))
@pytest.mark.parametrize("shape", [(6, 5), (6, 5, 2, 3)])
@pytest.mark.parametrize("ignored", [2, 6])
def test_cross_entropy_with_ignored_targets(reduction, shape, ignored, device):
    logits = torch.randn(shape, device=device).bfloat16()
    target = torch.randint(1, 5, (6, *shape[2:]), device=device)
    target[:ignored], logits[:, 0] = -100, -math.inf
    weight = torch.rand(5, device=device) if reduction != 2 else None
    check(lambda *args: loss_and_gradient(*args, reduction), logits, target, weight)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_label_smoothing(reduction, device):
    logits, target = (
        torch.randn(6, 5, device=device),
        torch.tensor([0, 4, 2, 2, 1, 3], device=device),
    )
    options = {"reduction": reduction, "ignore_index": 2, "label_smoothing": 0.1}
    check(lambda x, target: F.cross_entropy(x, target, **options), logits, target)


@pytest.mark.parametrize("bad", [-1, 5, 1 << 32])
@pytest.mark.parametrize("result", [0, 1])
def test_a_target_out_of_range_is_an_error(bad, result, device):
    fn = jit(lambda *args: loss_and_gradient(*args, None, 1)[result], executors=["triton"])
    logits = torch.randn(2, 5, device=device)
    fn(logits, torch.tensor([0, 1], device=device))
    assert any("device_assert" in k.get_kernel_source() for k in thunderlite.last_kernels(fn))
    if device == "cpu":  # On a GPU, the assert ends the process.
        with pytest.raises(IndexError):
            fn(logits, torch.tensor([0, bad]))


def test_what_is_no_probability_is_an_error(device):
    fn, x = jit(F.binary_cross_entropy, executors=["triton"]), torch.rand(4, device=device)
    fn(x, x.clone())
    assert any("device_assert" in k.get_kernel_source() for k in thunderlite.last_kernels(fn))
    if device == "cpu":
        with pytest.raises(RuntimeError, match="between 0 and 1"):
            fn(x + 1, x)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy_writes_nothing_large(smoothing):
    logits, target = torch.randn(256, 40000).bfloat16(), torch.zeros(256, dtype=torch.int64)
    region = record(lambda x: F.cross_entropy(x.float(), target, label_smoothing=smoothing), logits)
    plan = schedule(functionalize(region, lambda op: True, lambda op: False))
    stored = [store.buffer.meta.shape for kernel in plan.kernels for store in kernel.stores]
    # So few rows are each reduced in three parts.
    assert max(map(math.prod, stored)) == 3 * 256


# Batch norm


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("tracks", [True, False])
def test_batch_norm_in_training(dtype, layout, tracks, device):
    def fn(x, weight, bias, *running):
        first = F.batch_norm(x, *running, weight, bias, True, 0.3)
        seen = [t * 2 for t in running if t is not None]
        return first.relu(), seen, F.batch_norm(x + 1, *running, weight, bias, True)

    x = torch.randn(3, 4, 5, 2, device=device).to(dtype, memory_format=layout)
    weight, bias, *running = torch.rand(
        4, 4, device=device, dtype=torch.promote_types(dtype, torch.float32)
    )
    running = [t.clone() if tracks else None for t in running]
    check(fn, x, weight, bias, *running, left=["empty"])


def test_batch_norm_updates_statistics_though_its_result_is_unused(device):
    norm, twin = (torch.nn.BatchNorm1d(3, device=device).requires_grad_(False) for _ in range(2))
    jitted = jit(lambda x: norm(x).shape, executors=["triton"])
    for x in torch.randn(2, 8, 3, device=device):
        assert jitted(x) == twin(x).shape
    torch.testing.assert_close(norm.state_dict(), twin.state_dict())
    assert not left_to_torch(jitted)


def test_a_large_mean_does_not_cancel_the_variance(device):
    def fn(x, variance):
        F.batch_norm(x, torch.zeros_like(variance), variance, training=True, momentum=1.0)

    x = torch.randn(500, 2, device=device) * 0.1 + 1e4
    x[0, 1] = 0
    variance = torch.ones(2, device=device)
    jit(fn, executors=["triton"])(x, variance)
    torch.testing.assert_close(variance, x.double().var(0).float(), rtol=1e-4, atol=0)


def cudnn_pass():
    """A forward and a backward as CUDA dispatches them, with the results of the native kernels."""
    (x, grad), (weight, bias, *running) = (
        torch.randn(2, 4, 3, 5),
        map(torch.clone, torch.rand(4, 3)),
    )
    updated, recorder = [t.clone() for t in running], Recorder()
    y, *saved = aten.native_batch_norm(x, weight, bias, *updated, True, 0.1, 1e-5)
    grads = aten.native_batch_norm_backward(
        grad, x, weight, *updated, *saved, True, 1e-5, [True] * 3
    )
    reserve = torch.empty(0, dtype=torch.uint8)
    forward = x, weight, bias, *running, True, 0.1, 1e-5
    recorder.add(aten.cudnn_batch_norm.default, forward, {}, (y, *saved, reserve))
    backward = x, grad, weight, *running, *saved, 1e-5, reserve
    recorder.add(aten.cudnn_batch_norm_backward.default, backward, {}, grads)
    return recorder.region((y, grads, running)), recorder.inputs.values(), (y, *grads, *updated)


@pytest.mark.parametrize("fuses_backward", [True, False])
def test_a_fused_cudnn_forward_never_meets_cudnns_backward(fuses_backward):
    def is_fused(op):
        return ops.lower(op) is not None and (fuses_backward or "backward" not in op.sym.name)

    region, inputs, expected = cudnn_pass()
    pure = functionalize(region, is_fused, lambda op: False)
    verify(pure)
    assert not any("cudnn" in op.sym.name for op in pure.bound_symbols)
    torch.testing.assert_close(pure.python_callable()(*inputs), expected)


def test_cudnns_backward_lowers_without_its_forward():
    region, inputs, expected = cudnn_pass()
    x, weight, bias, _, _, grad = inputs
    saved = aten.native_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)[1:]
    backward = region.bound_symbols[1]
    assert functionalize(region, lambda op: False, lambda op: False).bound_symbols[1] is backward
    prims = ops.lower(backward, Namer(p.name for p in backward.inputs))
    used = tuple(backward.args[i] for i in (0, 1, 2, 5, 6))
    trace = region.replace(inputs=used, bound_symbols=prims, output=backward.output)
    torch.testing.assert_close(trace.python_callable()(x, grad, weight, *saved), expected[1:4])


# Pooling and slices


@pytest.mark.parametrize("settings", [(3, 2, 1, 1, False), (2, 2, 0, 1, True), (3, 1, 1, 2, False)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_max_pool_on_ties_and_nan(settings, layout, device):
    settings = [[n, n] for n in settings[:4]] + [settings[4]]

    def fn(x):
        y, indices = aten.max_pool2d_with_indices(x, *settings)
        grad = torch.ones_like(y) + indices % 3
        return y, indices, aten.max_pool2d_with_indices_backward(grad, x, *settings, indices)

    x = torch.randint(3, (2, 3, 7, 6), device=device).float()
    x[0, 0, 2:4, 1:5], x[1, 1] = math.nan, -math.inf
    x = x.contiguous(memory_format=layout)
    jitted = jit(fn, executors=["triton"])
    # For a window of -inf, CUDA's kernel for channels last may name an input outside it.
    expected = fn(x.cpu().contiguous())
    torch.testing.assert_close(
        jitted(x), expected, equal_nan=True, check_device=False, rtol=0, atol=0
    )
    assert not left_to_torch(jitted)


@pytest.mark.parametrize(
    "where", [(1, 2, 9, 1), (1, -5, 1 << 62, 2), (0, -9, -1, 3), (-1, 0, 7, 1)]
)
def test_slices_of_gradients(where, device):
    def fn(x):
        part = aten.slice(x, *where) + 1
        rows = aten.select_backward(x[0], x.shape, 0, -2)
        return aten.slice_backward(part, x.shape, *where), aten.slice_scatter(x, part, *where), rows

    check(fn, torch.randn(4, 7, device=device), exact=True)


def test_sizes_from_data(device):
    def fn(x, target):
        x, target = x[target > 0], target[target > 0]
        loss, grad = loss_and_gradient(x, target[: len(x)], None, 1)
        return loss, aten.slice_backward(grad[1:], x.shape, 0, 1, 1 << 62, 1)

    jitted = jit(fn, executors=["triton"])
    for kept in (5, 7):
        x, target = torch.randn(8, 4, device=device), (torch.arange(8, device=device) < kept).long()
        torch.testing.assert_close(jitted(x, target), fn(x, target))
    assert not any("backward" in name or "nll" in name for name in left_to_torch(jitted))
