"""Fake tensors refuse some calls that kernels take, and take some that kernels refuse."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunderlite
from tests.support import agree, check, jit
from thunderlite.extend import FusionExecutor
from thunderlite.ir import Level
from thunderlite.ops import results


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_dimension_of_no_elements_splits_into_one_piece(dynamic):
    def fn(x):
        return x.split(2, 1), x.t().split(2), x.unsafe_split(3, -1), x.split(2)

    check(fn, torch.ones(3, 0), dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize(
    "unused",
    [
        torch.Tensor.floor_,
        torch.argmax,
        lambda x: x.mul_(2),
        lambda x: x.float() - True,
        lambda x: torch.rsub(x.float(), x),
        lambda x: torch.rsub(x.float(), True),
        lambda x: x.dot(x),
        lambda x: F.pad(x[None], (2, 1), mode="reflect"),
        lambda x: F.avg_pool1d(x[None], 2),
    ],
)
def test_a_dtype_with_no_kernel_raises_even_if_the_result_is_unused(unused, dynamic):
    def fn(x):
        with torch.no_grad():
            unused(x > 0)

    for run in (fn, jit(fn, dynamic=dynamic)):
        with pytest.raises(RuntimeError, match=r"(?i)bool"):
            run(torch.ones(3))


@pytest.mark.parametrize("dtype", [torch.int32, torch.float16])
def test_a_mix_of_dtypes_with_no_kernel_raises(dtype, device):
    x = torch.ones(3, device=device)
    for run in (torch.heaviside, jit(torch.heaviside, executors=["triton"])):
        with pytest.raises(RuntimeError, match="different dtypes"):
            run(x, x.to(dtype))


@pytest.mark.parametrize("reduce", [torch.max, torch.min, torch.argmax, torch.amax])
def test_an_extreme_of_no_elements_raises_even_if_it_is_unused(reduce):
    def fn(x):
        reduce(x)

    with pytest.raises((RuntimeError, IndexError), match="reduction dim"):
        jit(fn)(torch.ones(0, 3))


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize(
    "unused",
    [
        lambda x: F.adaptive_avg_pool2d(x, 2),
        lambda x: F.adaptive_max_pool2d(x, 2),
        lambda x: F.avg_pool2d(x, 1),
        lambda x: F.interpolate(x, size=4),
        lambda x: F.pad(x, (0, 0), mode="replicate"),
        lambda x: x.median(-1),
    ],
)
def test_an_operator_that_refuses_no_pixels_raises_even_if_it_is_unused(unused, dynamic):
    def fn(x):
        unused(x)

    for run in (fn, jit(fn, dynamic=dynamic)):
        with pytest.raises((RuntimeError, IndexError)):
            run(torch.ones(2, 3, 0))


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_batch_of_no_images_is_no_error(dynamic):
    def fn(x, weight):
        return F.adaptive_avg_pool2d(F.conv2d(x, weight), 2), torch.cat([x, x]), x.cumsum(0)

    check(fn, torch.ones(0, 3, 4, 4), torch.ones(2, 3, 1, 1), dynamic=dynamic)


@pytest.mark.parametrize("fn", [torch.rsub, torch.floor_divide])
def test_integers_in_two_orders_give_eagers_strides(fn, device):
    a = torch.arange(1, 11, device=device).view(2, 5)
    b = torch.arange(1, 36, device=device).view(5, 7, 1).permute(1, 2, 0)
    assert jit(lambda a, b: fn(a, b) + 1, executors=["triton"])(a, b).stride() == fn(a, b).stride()


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.empty(23, dtype=torch.bool).bernoulli_(0.5),
        lambda x: torch.randint_like(x > 0, 2),
        lambda x: torch.rand(23, out=torch.empty(0)),
    ],
)
def test_asking_a_kernel_draws_no_random_numbers(draw):
    agree(lambda wrap: (wrap(lambda x: x * draw(x))(torch.ones(23)), torch.rand(2)))


@pytest.mark.parametrize(
    "solve",
    [
        lambda x: torch.cholesky_inverse(x, out=torch.empty(0)),
        lambda x: torch.linalg.solve_ex(x, x[:, :0], check_errors=True).result,
    ],
)
def test_a_kernel_is_not_asked_about_values_that_are_made_up(solve):
    def fn(x):
        try:
            return solve(x)
        except RuntimeError:
            return x * 0

    check(fn, torch.eye(2))


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("is_used", [False, True])
def test_values_that_do_not_broadcast_to_their_indices_raise_eagers_error(is_used, dynamic):
    def fn(x):
        y = x * 2
        y[torch.arange(2)] = x[:2, ::2]
        return y if is_used else x

    jitted = jit(fn, dynamic=dynamic)
    assert torch.equal(jitted(x := torch.ones(3, 2, requires_grad=True)), fn(x))
    with pytest.raises(RuntimeError, match="cannot be broadcast") as caught:
        jitted(torch.ones(3, 3, requires_grad=True))
    assert not isinstance(caught.value, thunderlite.CaptureError)


def test_a_result_of_fixed_sizes_has_eagers_strides_beside_symbolic_ones(device):
    def fn(x, eps):
        return F.batch_norm(x, None, None, training=True, eps=eps) + 1

    for vary_strides in (False, True):
        jitted = jit(fn, executors=["triton"], fullgraph=True)
        for n in (2, 3, 4):
            x = torch.randn(3, n if vary_strides else 2, 3, 3, device=device)[:, 0].permute(1, 2, 0)
            got, want = (run(x, 0.1 if vary_strides else 0.1 / n) for run in (jitted, fn))
            torch.testing.assert_close(got, want, check_stride=True)
        assert thunderlite.last_kernels(jitted)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("put", [torch.index_add, torch.index_copy])
def test_slices_of_another_shape_raise_eagers_error(put, dynamic):
    def fn(x):
        return put(x, 0, torch.arange(2), x[:2, ::2])

    jitted = jit(fn, dynamic=dynamic)
    assert torch.equal(jitted(x := torch.ones(3, 1, requires_grad=True)), fn(x))
    with pytest.raises(RuntimeError, match="shape") as caught:
        jitted(torch.ones(3, 3, requires_grad=True))
    assert not isinstance(caught.value, thunderlite.CaptureError)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize(
    ("classes", "count"), [([0, 3], 3), ([0, -1], 3), ([2, -1], -1), ([], 0), ([], -1)]
)
def test_one_hot_refuses_what_eager_does(classes, count, dynamic):
    jitted = jit(lambda x: F.one_hot(x, count) * 2, executors=["triton"], dynamic=dynamic)
    with pytest.raises(RuntimeError, match=r"(?i)class"):
        jitted(torch.tensor(classes, dtype=torch.long))


@pytest.mark.parametrize(
    "encode",
    [
        lambda x: F.one_hot(x=x, num_classes=5),
        lambda x: F.one_hot(num_classes=5, input=x),
        lambda x: torch.ops.aten.one_hot(x, 5),
        lambda x: torch.ops.aten.one_hot.default(self=x, num_classes=5),
    ],
)
def test_each_spelling_of_one_hot_is_checked(encode):
    x = torch.tensor([[0, 3], [4, 1], [2, 2]]).t()
    jitted = check(lambda x: encode(x) * 2, x, executors=["triton"])
    with pytest.raises(RuntimeError, match=r"(?i)class"):
        jitted(x + 1)


def test_a_program_handles_the_errors_of_one_hot():
    def fn(x):
        try:
            return F.one_hot(x, 3)
        except RuntimeError:
            return F.one_hot(x.long(), 3) * 2

    check(fn, torch.tensor([0, 2], dtype=torch.int32))


@pytest.mark.parametrize("count", [5, -1])
def test_one_hot_is_one_kernel(count, device):
    x = torch.tensor([[0, 3], [4, 1], [2, 2]], device=device).t()
    jitted = check(lambda x: F.one_hot(x, num_classes=count) * 2, x, executors=["triton"])
    assert count < 0 or len(thunderlite.last_kernels(jitted)) == 1


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_view_across_a_size_of_one_needs_fitting_strides(dynamic, device):
    jitted = jit(lambda x: x.view(-1) * 2, executors=["triton"], dynamic=dynamic)
    memory = torch.arange(99.0, device=device)
    for strides in [(6, 1, 2), (9, 1, 3), (12, 1, 4)]:
        x = memory.as_strided((3, 1, 3), strides)
        assert torch.equal(jitted(x), x.view(-1) * 2)
    for strides in [(1, 1, 3), (13, 1, 4)]:
        with pytest.raises(RuntimeError, match="view size is not compatible"):
            jitted(memory.as_strided((3, 1, 3), strides))


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize(
    "put",
    [
        lambda x: x.slice_scatter(x[:3], 0, 1, None, 2),
        lambda x: x.select_scatter(x[0, :1], 0, 1),
        lambda x: x.diagonal_scatter(x[0], offset=1),
    ],
)
def test_a_part_of_another_shape_raises_eagers_error(put, dynamic):
    jitted = jit(lambda x: put(x), executors=["triton"], dynamic=dynamic)
    with pytest.raises(RuntimeError, match="expected src to have a size") as caught:
        jitted(torch.ones(4, 4, requires_grad=True))
    assert not isinstance(caught.value, thunderlite.CaptureError)


@pytest.mark.parametrize("is_used", [False, True])
def test_a_mask_that_fits_only_at_some_sizes_is_guarded(is_used):
    def fn(x):
        y = x[:1] + 1
        y[x[: len(x) // 2] > 0] = -1
        return y if is_used else x

    jitted = jit(fn, executors=["triton"], dynamic=True)
    assert torch.equal(jitted(x := torch.ones(2)), fn(x))
    with pytest.raises(IndexError, match="shape of the mask"):
        jitted(torch.ones(4))


@pytest.mark.parametrize("index", [4, -5])
def test_a_select_out_of_range_raises(index, device):
    jitted = jit(lambda x: (x + 1).select(1, index) * 2, executors=["triton"])
    with pytest.raises(IndexError, match="out of range"):
        jitted(torch.ones(3, 4, device=device))


@pytest.mark.parametrize("are_guarded", [True, False])
def test_sizes_that_an_operator_refuses_leave_no_mark_on_later_calls(are_guarded, monkeypatch):
    if not are_guarded:
        monkeypatch.setattr(results, "_fix_numbers", lambda flat, asker: None)

    def fn(count, x, y):
        count += 1
        return x * count + y

    jitted, count = jit(fn, dynamic=True), torch.zeros(())
    with pytest.raises(RuntimeError, match="must match"):
        jitted(count, torch.ones(2), torch.ones(5))
    assert jitted(count, torch.ones(3), torch.ones(3)).tolist() == [3, 3, 3]
    assert count == 2


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize(
    "norm",
    [
        nn.LayerNorm(3),
        nn.GroupNorm(2, 4),
        nn.BatchNorm1d(4),
        nn.BatchNorm1d(4, affine=False),
        nn.BatchNorm1d(4).eval(),
        nn.InstanceNorm1d(4, affine=True),
    ],
    ids=str,
)
def test_norms_of_half_inputs_with_float32_parameters_on_the_cpu(norm, dynamic):
    """As under the CPU's autocast. A fuser's statistics must be what PyTorch's backward takes."""

    class Forwards(FusionExecutor):
        def can_fuse(self, bsym):
            return bsym.sym.level is Level.OPERATOR and "backward" not in bsym.sym.name

        def compile(self, region):
            return region.python_callable()

    x = torch.randn(5, 4, 3, dtype=torch.bfloat16, requires_grad=True)
    jitted = jit(lambda x: norm(x * 2), executors=[Forwards("forwards")], dynamic=dynamic)
    report = thunderlite.check(jitted, x)
    assert report and "of 'forwards'" in str(report), str(report)


SCATTERS = {
    "slice": lambda x, c: x.slice_scatter(c.expand_as(x)[:, :, 1::2], 2, 1, None, 2),
    "select": lambda x, c: x[:, :1].select_scatter(c.expand(len(x), 1), 2, 1),
    "diagonal": lambda x, c: x[:, : x.shape[1] // 2].diagonal_scatter(c.expand(len(x), 1), 0, 1, 2),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_a_scatter_into_an_expanded_tensor_has_memory_for_each_element(name, device):
    def fn(x, c):
        return SCATTERS[name](x, c).double()

    x = torch.arange(6.0, device=device).view(3, 2, 1).expand(3, 2, 2)
    check(fn, x, torch.tensor(9.0, device=device), executors=["triton"], dynamic=True)


PUTS = {
    "index_copy": lambda x, at, values: x.index_copy_(0, at, values),
    "index_add": lambda x, at, values: x.index_add_(0, at, values),
    "index_put": lambda x, at, values: x.index_put_((at,), values),
    "put": lambda x, at, values: x.put_(at, values),
}


@pytest.mark.parametrize("name", PUTS)
def test_a_source_of_another_dtype_raises_though_nothing_uses_the_result(name):
    def fn(x, at, values):
        PUTS[name](x + 1, at, values)

    args = torch.ones(3), torch.arange(2), torch.ones(2).double()
    with pytest.raises(RuntimeError) as eagers:
        fn(*args)
    with pytest.raises(RuntimeError) as ours:
        jit(fn)(*args)
    assert str(ours.value) == str(eagers.value)
