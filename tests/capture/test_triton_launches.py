"""The user's own Triton kernels under `jit`: on the GPU, or else in Triton's interpreter."""

import copy
import functools
import subprocess
import sys
import types

import pytest
import torch
import triton
import triton.language as tl
from torch.utils.checkpoint import checkpoint

import thunderlite
from tests.capture import user_kernels as k
from tests.support import assert_same, check, fusions, jit, names
from thunderlite.ops.launches import is_launch

FUSED = {"executors": ["triton"]}


def launches_of(jitted):
    return list(filter(is_launch, thunderlite.last_traces(jitted)[-1].bound_symbols))


@pytest.fixture
def x(device):
    return torch.randn(20, device=device)


@pytest.fixture
def launched(monkeypatch):
    everything = k.count_launches(monkeypatch)
    return lambda name: everything.count(name)


def test_a_launch_stands_between_fusions(x):
    jitted = check(lambda x, y: k.added(x.sin(), y + 1, BLOCK=8).cos() * 2, x, x + 1, **FUSED)
    (launch,) = launches_of(jitted)
    assert launch.args[0] == (3,) and launch.kwargs == {"BLOCK": 8}
    assert launch.writes == (launch.args[3],)
    assert launch.source.filename == k.__file__
    assert len(fusions(jitted)) == 2 and thunderlite.cache_misses(jitted) == 1


def by_keywords(x):
    out = torch.zeros_like(x)
    k.add[(3, 1)](n=17, out_ptr=out, BLOCK=8, y_ptr=x * 2, x_ptr=x, num_warps=2)
    return out + 1


def with_defaults_in_the_grid(x):
    k.scale_[k.blocks_for(x.numel())](x, 1.5, x.numel())
    return x + 1


def between_reads(x):
    before = x.sin()
    k.scale_[(3,)](x, 2.0, 20)
    return before, x.sin()


def between_writes(x):
    y = x + 1
    y.mul_(2)
    k.scale_[(3,)](y, 3.0, 20)
    y.add_(1)
    x.add_(y)
    k.scale_[(3,)](x, 0.5, 20)
    return y, x.sub_(1)


def on_views(x):
    y = x.cos()
    matrix = y.view(4, 5)
    k.scale_[(1,)](matrix[:, 1], 2.0, 4, matrix.stride(0))
    k.scale_[(1,)](x[5:], 3.0, 5)
    return y * 2, matrix, x.sum()


def on_aliases(x):
    y = x.exp()
    k.add[(3,)](y, y.view(4, 5), y.detach(), 20, 8)
    return y + 1


def beyond_a_view(x):
    y, out = x + 1, x.new_empty(8)
    y[:4].mul_(2)
    k.copy_by_helpers[(1,)](y[:4], out, 8)
    return out


def into_equal_tensors(x):
    a, b, c = (torch.zeros((), device=x.device) for _ in range(3))
    k.total[(3,)](x, a, 20, 8)
    k.total[(3,)](x * 2, b, 20, 8)
    k.total[(3,)](x * 2, b, 20, 8)
    return a + 1, b + 1, c + 1


def before_a_branch(x):
    count = torch.zeros(1, device=x.device)
    k.total[(3,)](x.abs(), count, 20, 8)
    k.scale_[(3,)](x, 2.0, 20)
    return x + 1 if count.item() > 0 else x - 1


def on_a_size_from_data(x):
    positive = x[x > 0]
    return k.added(positive, positive, BLOCK=triton.next_power_of_2(x.numel()))


def on_a_transpose(x):
    matrix, out = (x * 2).view(4, 5).t(), x.new_empty(5, 4)
    k.copy_rows[(5,)](matrix, out, *matrix.stride(), COLUMNS=4)
    return out


def by_run(x):
    k.scale_.run(x, 2.0, 20, grid=(3,), warmup=False)


def in_modes(x):
    with torch.no_grad(), torch.autocast(x.device.type), torch.cuda.device(-1):
        return k.added(x, x, BLOCK=32)


@pytest.mark.parametrize(
    "fn",
    [
        *(by_keywords, with_defaults_in_the_grid, between_reads, between_writes, on_views),
        *(on_aliases, beyond_a_view, into_equal_tensors, before_a_branch, on_a_size_from_data),
        *(on_a_transpose, by_run, in_modes),
    ],
)
def test_as_in_eager(fn, x):
    jitted = check(fn, x, **FUSED)
    assert any(map(is_launch, (s for t in thunderlite.last_traces(jitted) for s in t.operators())))


def test_arguments_that_come_to_share_memory(x):
    def f(a, b):
        before = b + 1
        k.scale_[(1,)](a, 2.0, 8)
        return before, b + 1

    jitted = jit(f, **FUSED)
    for pick in (lambda t: (t[:8].clone(), t[4:12]), lambda t: (t[:8], t[4:12])):
        assert_same(jitted(*pick(x.clone())), f(*pick(x.clone())))


def test_a_number_that_keeps_changing(x):
    def f(x, factor, n):
        k.scale_[k.blocks_for(n)](x, factor, n)
        return x + 1

    jitted = jit(f, **FUSED)
    for n in range(2, 20, 2):
        assert_same(jitted(x.clone(), n / 4, n), f(x.clone(), n / 4, n))
    assert thunderlite.cache_misses(jitted) <= 4


def test_another_kernel_in_the_same_place(x):
    jitted = jit(lambda kernel, x: k.added(x, x, kernel, BLOCK=8))
    assert_same(jitted(k.add, x), x + x)
    assert_same(jitted(subtract, x), x - x)


@triton.jit
def subtract(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, tl.load(x_ptr + i, i < n) - tl.load(y_ptr + i, i < n), i < n)


# Autotuners and heuristics


@triton.jit
def mark(out_ptr, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, tl.num_programs(0) * 100 + BLOCK + EVEN * 0.5, mask=i < n)


def with_evenness(kernel):
    return triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})(kernel)


def invent(configs, named, **kwargs):
    return [triton.Config({"BLOCK": 2})]


@pytest.mark.parametrize(
    "make",
    [
        lambda: k.tuned(with_evenness(mark), 4, 16),
        lambda: k.tuned(with_evenness(mark), 16),
        lambda: k.tuned(with_evenness(mark), 4, 8, prune_configs_by={"early_config_prune": invent}),
        lambda: triton.heuristics({"EVEN": lambda a: a["out_ptr"].numel() > 9})(
            k.tuned(mark, 8, 4)
        ),
        lambda: triton.heuristics({"BLOCK": lambda a: a["n"] // 5})(with_evenness(mark)),
    ],
)
def test_the_grid_follows_the_configuration(make, x):
    kernel = make()

    def f(x):
        out = x * 0
        kernel[lambda meta: (triton.cdiv(out.numel(), meta["BLOCK"]),)](out, x.shape[0])
        return out + x

    jitted = jit(f, **FUSED)
    for given in (x, x, x[:5]):
        assert_same(jitted(given), f(given))
    assert thunderlite.cache_misses(jitted) == 2


def test_tuning_runs_as_often_as_in_eager(x, launched):
    kernel = k.tuned(k.total, 4, 8, reset_to_zero=["sum_ptr"])

    def f(x):
        result = torch.zeros((), device=x.device)
        kernel[k.blocks_for(20)](x, result, 20)
        return result * 2

    jitted = jit(f, **FUSED)
    for launches in (3, 4):
        assert_same(jitted(x), x.sum() * 2)
        assert launched("total") == launches


def sized(n, meta):
    return (triton.cdiv(n, meta["BLOCK"]),)


class Grid:
    def __init__(self, *sizes):
        self.sizes = list(sizes)

    def __call__(self, meta):
        return sized(self.sizes[0], meta)


@pytest.mark.parametrize(
    "grid", [lambda n: functools.partial(sized, n), Grid, lambda n: Grid(n).__call__]
)
def test_other_callables_as_the_grid_of_an_autotuner(grid, x):
    kernel = k.tuned(k.scale_, 4, 8, restore_value=["x_ptr"])
    jitted = jit(lambda x, n: (kernel[grid(n)](x, 2.0, n), x)[1])
    for n in range(1, 20, 3):
        assert_same(jitted(x.clone(), n), torch.cat([x[:n] * 2, x[n:]]))


def test_a_grid_that_would_read_stale_state_is_refused(x):
    kernel, state = k.tuned(k.add, 4, 8), types.SimpleNamespace(n=1)

    def f(x):
        state.n, out = x.numel(), torch.zeros_like(x)
        kernel[lambda meta: sized(state.n, meta)](x, x, out, x.numel())
        return out

    with pytest.warns(thunderlite.FallbackWarning, match="may share 'n'"):
        assert_same(thunderlite.jit(f)(x), x + x)


def test_the_best_configuration_is_not_read_early(x):
    kernel = k.tuned(k.add, 4, 8)
    k.added(x, x, kernel)
    with pytest.raises(thunderlite.CaptureError, match="best_config of add is read after"):
        jit(lambda x: k.added(x, x, kernel) * kernel.best_config.kwargs["BLOCK"])(x)


def test_a_hook_may_write_to_any_argument(x):
    config = triton.Config({"BLOCK": 8}, pre_hook=lambda args: args["y_ptr"].fill_(3))
    kernel = triton.autotune([config], key=[])(k.add)
    check(lambda x, y: (y + 1, k.added(x, y, kernel), y + 1), x, x + 1, **FUSED)


# Kernels that do nothing


def test_idle_kernels_are_launched_once_a_call(x, launched):
    def f(x):
        k.pad[(1,)]()
        k.pad[(1,)]()
        k.touch[(1,)](x.sin())
        k.touch[(1,)](x.sin())
        return x + 1 if x[0] > 0 else x - 1

    jitted = jit(f, **FUSED)
    for calls, given in enumerate((x, x, -x, x, -x), 1):
        jitted(given)
        assert launched("pad") == launched("touch") == 2 * calls


def test_a_function_of_nothing_but_an_empty_kernel(device, launched):
    jitted = jit(lambda: k.pad[(1,)](), **FUSED)
    results = [jitted(), jitted(), k.pad[(1,)]()]
    assert launched("pad") == 3 and len(set(map(id, results))) == 1
    assert names(thunderlite.last_traces(jitted)[-1]) == ["launch_pad"]


@pytest.mark.parametrize("branches", [False, True])
def test_a_call_that_falls_back_launches_once(branches, x, launched):
    def f(x):
        k.pad[(1,)]()
        k.touch[(1,)](x)
        if branches and x.abs().sum() > 0:
            x = x + 1
        return x.cpu().numpy().sum()

    jitted = thunderlite.jit(f)
    with pytest.warns(thunderlite.FallbackWarning):
        jitted(x), jitted(x)
    assert launched("pad") == launched("touch") == 2


def test_neither_a_checkpoint_nor_a_count_launches_again(x, launched):
    def block(x):
        k.pad[(1,)]()
        return k.Square.apply(x.sin()).cos()

    jitted = jit(lambda x: checkpoint(block, x, use_reentrant=False), **FUSED)
    jitted(x.requires_grad_()).sum().backward()
    assert (launched("pad"), launched("add")) == (1, 2)
    assert_same(x.grad, torch.autograd.grad((2 * x.sin()).square().cos().sum(), x)[0])
    count = thunderlite.count_bytes(lambda x: k.added(x, x, BLOCK=8), x.detach())
    assert [(line.name, line.bytes) for line in count.kernels] == [("launch_add", 160)]
    assert launched("add") == 2


# Training


def unseen_by_autograd(x):
    y = x.sin() * 2
    k.scale_[(3,)](y, 3.0, 20)
    return y * y


def reads_what_is_saved(x):
    y = x.exp()
    opaque[(1,)](y)
    return y * k.added(y, x, BLOCK=8)


@triton.jit
def opaque(x_ptr):
    # Nothing is written, but that can't be told from the source.
    if x_ptr is None:
        unknown_function(x_ptr)  # noqa: F821


@pytest.mark.parametrize(
    "fn", [lambda x: k.Square.apply(x.sin()) * x, unseen_by_autograd, reads_what_is_saved]
)
def test_gradients(fn, x):
    jitted = jit(fn, **FUSED)
    x.requires_grad_()
    for _ in range(2):
        outcomes = [(y := f(x), torch.autograd.grad(y.sum(), x)) for f in (jitted, fn)]
        assert_same(*outcomes)


def test_a_whole_step(x):
    def step(w):
        k.Square.apply(w * 2).sum().backward()
        k.scale_[(3,)](w.grad, 0.01, 20)
        with torch.no_grad():
            w -= w.grad
        w.grad = None

    ours, theirs = x.requires_grad_(), copy.deepcopy(x)
    jitted = jit(step, **FUSED)
    for _ in range(2):
        jitted(ours), step(theirs)
        assert_same(ours, theirs)


# Unusual arguments, and errors


@triton.jit
def copy_pair(pair, fn: tl.constexpr, dtype: tl.constexpr, unused):
    i = tl.arange(0, 4)
    fn(pair[1] + i, tl.load(pair[0] + i).to(dtype).to(tl.float32))


def test_tuples_helpers_and_dtypes_as_arguments(x):
    def f(x):
        out = torch.zeros_like(x)
        copy_pair[(1,)]((x + 1, out), k._put, tl.float16, None)
        return out * 2

    check(f, x, **FUSED)


@triton.jit
def copy_tile(source, target):
    target.store([0, 0], source.load([0, 0]).to(target.dtype))


@pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (9, 0), reason="needs TMA"
)
def test_tensor_descriptors(device):
    from triton.tools.tensor_descriptor import TensorDescriptor

    def f(x, target):
        before = target.base + 1
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=device))
        copy_tile[(1,)](TensorDescriptor.from_tensor(x * 2, [16, 16]), target)
        return before, target.base + 1

    x = torch.randn(16, 16, device=device)
    got = jit(f, **FUSED)(x, TensorDescriptor.from_tensor(torch.zeros_like(x), [16, 16]))
    assert_same(got, (torch.ones_like(x), x * 2 + 1))


def test_a_kernel_gets_the_strides_that_it_is_told_of(device):
    @torch.library.custom_op("launches::misdescribed", mutates_args=())
    def misdescribed(x: torch.Tensor) -> torch.Tensor:
        return x.t().contiguous().t()

    misdescribed.register_fake(lambda x: torch.empty_like(x))

    def f(x):
        y, out = misdescribed(x), torch.empty_like(x)
        k.copy_rows[(3,)](y, out, *y.stride(), 4)
        k.scale_[(1,)](y, 2.0, 3, y.stride(0))
        return out, y

    check(f, torch.randn(3, 4, device=device))


@triton.jit
def through_a_table(table_ptr):
    tl.store(tl.load(table_ptr).to(tl.pointer_type(tl.float32)), 5.0)


def test_pointers_from_numbers_are_refused(x):
    def f(x):
        y = x + 1
        through_a_table[(1,)](torch.tensor([y.data_ptr()], device=x.device))
        return y * 2

    with pytest.warns(thunderlite.FallbackWarning, match="makes pointers of numbers"):
        assert thunderlite.jit(f, **FUSED)(x)[0] == 10


def test_a_missing_argument_is_eagers_error(x):
    with pytest.raises(TypeError, match="missing"):
        jit(lambda x: k.add[(1,)](x, x))(x)


def test_a_handler_gets_the_error_of_a_kernel(x):
    def f(x):
        x.add_(1)
        try:
            return k.added(x, x, BLOCK=3)
        except Exception:
            return x * 5

    ours = x.clone()
    assert_same((jit(f)(ours), ours), (f(x), x))


def test_the_code_around_a_kernel_may_ask_about_the_gpu(monkeypatch):
    if not torch.cuda.is_available():
        card = types.SimpleNamespace(multi_processor_count=132)
        monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "_get_device_properties", lambda i: card, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    gpu = torch.device("cuda", 0)

    def f(x):
        with torch.cuda.device(gpu):
            return x * torch.cuda.get_device_properties(gpu).multi_processor_count

    count = torch.cuda.get_device_properties(gpu).multi_processor_count
    assert jit(f)(torch.ones(())) == count


def test_neither_triton_nor_dynamo_is_needed():
    program = """
import sys
sys.modules["triton"] = None
import torch, thunderlite
assert "torch._dynamo" not in sys.modules
f = thunderlite.jit(lambda x: (lambda y: y.sin())(x) + 1, fullgraph=True)
assert f(torch.zeros(2)).tolist() == [1, 1]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
