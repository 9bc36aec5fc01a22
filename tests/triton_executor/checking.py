"""Runs a function through the Triton executor and compares it with eager."""

import torch

import thunderlite
from thunderlite.ir import Level, Tag, trees


def left_to_torch(jitted):
    """The names of the operators that compute something outside generated kernels."""
    statements = thunderlite.last_traces(jitted)[-1].bound_symbols
    unfused = (op for b in statements if b.sym.level is not Level.FUSION for op in b.operators())
    return {
        op.sym.name for op in unfused if op.sym.level is Level.OPERATOR and Tag.VIEW not in op.tags
    }


def copy_of(x):
    """A copy with the same strides and the same offset, so also the same alignment."""
    if not isinstance(x, torch.Tensor):
        return x
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def significant_strides(t):
    return [step for step, size in zip(t.stride(), t.shape) if size > 1 and t.numel()]


def check(fn, *args, kernels=None, left=(), exact=False, **tolerances):
    """Compare results, and inputs after the call. Returns the kernels, `kernels` in number."""
    jitted = thunderlite.jit(fn, executors=["triton"], fullgraph=True)
    ours, theirs = [copy_of(x) for x in args], [copy_of(x) for x in args]
    got, expected = trees.leaves((jitted(*ours), ours)), trees.leaves((fn(*theirs), theirs))
    if exact:
        tolerances = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(got, expected, equal_nan=True, **tolerances)
    for a, b in zip(got, expected):
        if isinstance(a, torch.Tensor):
            assert significant_strides(a) == significant_strides(b)
    assert left_to_torch(jitted) <= set(left)
    launched = list(thunderlite.last_kernels(jitted))
    assert launched if kernels is None else len(launched) == kernels, launched
    assert all(kernel.executor == "triton" for kernel in launched)
    return launched


def rms_norm(x, residual, weight):
    x = x + residual
    wide = x.float()
    wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)
    return x, weight * wide.to(x.dtype)


def rotary(q, cos, sin):
    half = cos.shape[-1] // 2
    q = q.view(*q.shape[:2], -1, 2 * half).transpose(1, 2)
    rotated = torch.cat((-q[..., half:], q[..., :half]), -1)
    return q * cos.unsqueeze(1) + rotated * sin.unsqueeze(1)
