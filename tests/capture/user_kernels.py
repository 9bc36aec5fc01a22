"""Triton kernels as users write them."""

import torch
import triton
import triton.language as tl


def one_trial(launch, quantiles):
    """Triton's own benchmark needs a GPU, and takes its time. With this, the first one wins."""
    launch()
    return [1.0] * len(quantiles)


def tuned(kernel, *blocks, **options):
    configs = [triton.Config({"BLOCK": block}) for block in blocks]
    return triton.autotune(configs, key=["n"], do_bench=one_trial, **options)(kernel)


def blocks_for(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


@triton.jit
def add(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(x_ptr + i, mask=i < n) + tl.load(y_ptr + i, mask=i < n)
    tl.store(out_ptr + i, total.to(out_ptr.dtype.element_ty), mask=i < n)


@triton.jit
def scale_(x_ptr, factor, n, stride=1, BLOCK: tl.constexpr = 8):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    at = x_ptr + i * stride
    tl.store(at, tl.load(at, mask=i < n) * factor, mask=i < n)


@triton.jit
def total(x_ptr, sum_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(sum_ptr, tl.sum(tl.load(x_ptr + i, mask=i < n, other=0.0)))


@triton.jit
def _put(where, value):
    tl.store(where, value)


@triton.jit
def _shifted(base, i):
    return base + i


@triton.jit
def copy_by_helpers(x_ptr, out_ptr, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    _put(value=tl.load(_shifted(x_ptr, i)), where=_shifted(out_ptr, i))


@triton.jit
def copy_rows(x_ptr, out_ptr, row_stride, column_stride, COLUMNS: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, COLUMNS)
    tl.store(out_ptr + row * COLUMNS + i, tl.load(x_ptr + row * row_stride + i * column_stride))


@triton.jit
def pad():
    pass


@triton.jit
def touch(x_ptr):
    tl.load(x_ptr)


def added(x, y, kernel=add, **options):
    out = torch.empty_like(x)
    kernel[blocks_for(x.numel())](x, y, out, x.numel(), **options)
    return out


class Square(torch.autograd.Function):
    """Twice its argument, squared, with kernels in both directions."""

    @staticmethod
    def forward(ctx, x):
        doubled = added(x, x, BLOCK=8)
        ctx.save_for_backward(doubled)
        return doubled * doubled

    @staticmethod
    def backward(ctx, grad):
        half = (grad * ctx.saved_tensors[0] * 2).contiguous()
        return added(half, half, BLOCK=8)


def count_launches(monkeypatch):
    """A list that gets the name of each kernel that Triton launches, out of capture's sight."""
    launches = []
    if triton.knobs.runtime.interpret:
        from triton.runtime.interpreter import GridExecutor

        run = GridExecutor.__call__

        def counting(self, *args, **kwargs):
            # One on fake tensors fails before it starts. Newer versions of `wrap_triton` try that.
            run(self, *args, **kwargs)
            launches.append(self.fn.__name__)

        monkeypatch.setattr(GridExecutor, "__call__", counting)
    else:
        from triton.compiler import CompiledKernel

        describe = CompiledKernel.launch_metadata

        def counting(self, *args, **kwargs):
            launches.append(self.name)
            return describe(self, *args, **kwargs)

        monkeypatch.setattr(CompiledKernel, "launch_metadata", counting)
    return launches
