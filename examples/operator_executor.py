"""Replaces `F.silu` with a Triton kernel and its backward.

Without a GPU: TRITON_INTERPRET=1 python examples/operator_executor.py
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import thunderlite
from thunderlite.extend import OperatorExecutor


@triton.jit
def silu_kernel(x_ptr, y_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, at < count)
    tl.store(y_ptr + at, x / (1 + tl.exp(-x)), at < count)


@triton.jit
def silu_backward_kernel(grad_ptr, x_ptr, out_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    grad, x = tl.load(grad_ptr + at, at < count), tl.load(x_ptr + at, at < count)
    sigmoid = 1 / (1 + tl.exp(-x))
    tl.store(out_ptr + at, grad * sigmoid * (1 + x * (1 - sigmoid)), at < count)


def launch(kernel, *tensors):
    tensors = [t.contiguous() for t in tensors]
    out = torch.empty_like(tensors[0])
    kernel[(triton.cdiv(out.numel(), 1024),)](*tensors, out, out.numel(), BLOCK=1024)
    return out


executor = OperatorExecutor("mine")
executor.register_operator(
    "my_silu",
    replaces=F.silu,
    fn=lambda x, inplace: launch(silu_kernel, x),
    backward=lambda grad, x, inplace: launch(silu_backward_kernel, grad, x),
    checker=lambda x, inplace: x.dtype == torch.float32 and x.numel() < 2**31,
)

if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.SiLU()).to(device)
    jitted = thunderlite.jit(model, executors=[executor, "triton"], fullgraph=True)

    x = torch.randn(4, 8, device=device)
    got, want = jitted(x), model(x)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), [*model.parameters()]) for y in (got, want))
    )
    print(thunderlite.last_traces(jitted)[-1])
    print(thunderlite.last_backward_traces(jitted)[-1])
