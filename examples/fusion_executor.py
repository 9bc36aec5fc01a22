"""A fusion executor that turns each run of elementwise operators into one Triton kernel.

Without a GPU: TRITON_INTERPRET=1 python examples/fusion_executor.py
"""

import linecache

import torch
import triton
import triton.language as tl

import thunderlite
from thunderlite.extend import FusionExecutor

aten = torch.ops.aten
CODE = {
    aten.add.Tensor: "{} + {}",
    aten.mul.Tensor: "{} * {}",
    aten.neg.default: "-{}",
    aten.sin.default: "tl.sin({})",
    aten.cos.default: "tl.cos({})",
}


class Elementwise(FusionExecutor):
    def can_fuse(self, bsym):
        def fits(x):
            if type(x) in (int, float):
                return abs(x) < 2**31
            is_float = getattr(x, "dtype", None) == torch.float32
            return is_float and x.shape == bsym.output.shape and x.numel() < 2**31

        if bsym.sym.fn not in CODE or bsym.kwargs:
            return False
        is_static = all(type(size) is int for size in bsym.output.shape)
        return is_static and all(map(fits, bsym.args))

    def compile(self, region):
        ops, tensors = list(region.operators()), (*region.inputs, *region.output)
        names = {x: f"v{i}" for i, x in enumerate([*region.inputs, *(op.output for op in ops)])}
        lines = [f"def kernel({', '.join(f'{names[x]}_ptr' for x in tensors)}):"]
        lines.append("at = tl.program_id(0) * 1024 + tl.arange(0, 1024)")
        # A region may hold chains of different sizes, so each tensor has its own mask.
        for x in region.inputs:
            lines.append(f"{names[x]} = tl.load({names[x]}_ptr + at, at < {x.numel()})")
        for op in ops:
            operands = (names.get(x, x) for x in op.args)
            lines.append(f"{names[op.output]} = {CODE[op.sym.fn].format(*operands)}")
        for y in region.output:
            lines.append(f"tl.store({names[y]}_ptr + at, {names[y]}, at < {y.numel()})")
        kernel = define("\n    ".join(lines) + "\n")
        blocks = triton.cdiv(max(y.numel() for y in region.output), 1024)

        def run(*inputs):
            results = [inputs[0].new_empty(y.shape) for y in region.output]
            kernel[(blocks,)](*(x.contiguous() for x in inputs), *results)
            return results

        return run


def define(source):
    """Triton reads a kernel's source back, so it needs a name in linecache."""
    filename, namespace = f"<kernel {hash(source)}>", {"tl": tl, "__name__": __name__}
    linecache.cache[filename] = len(source), None, source.splitlines(True), filename
    exec(compile(source, filename, "exec"), namespace)
    return triton.jit(namespace["kernel"])


if __name__ == "__main__":

    def fn(x, y):
        return (x.sin() * y + 1).cos() @ y

    x, y = torch.randn(2, 8, 8, device="cuda" if torch.cuda.is_available() else "cpu")
    jitted = thunderlite.jit(fn, executors=[Elementwise("elementwise")], fullgraph=True)
    torch.testing.assert_close(jitted(x, y), fn(x, y))
    print(thunderlite.last_traces(jitted)[-1])
