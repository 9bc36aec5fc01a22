"""Small matmuls: generated kernels against cuBLAS, on both sides of the limits that choose.

Each figure is that of a chain of layers in a CUDA graph, with more weights than the cache holds.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from measure import step_time

import thunderlite
from thunderlite.ops import matmuls

# Rows, the model's width, and that of its hidden layer.
SHAPES = [
    *((rows, 768, 3072) for rows in (8, 32, 128, 512)),
    (256, 512, 2048),
    (64, 1024, 4096),
    (64, 2048, 8192),
]
_WEIGHT_BYTES = 128 << 20
_LIMITS = ("MAX_TILED_ROWS", "_MAX_TILED_LENGTH", "_MAX_TILED_WEIGHT", "_MAX_TILED_PRODUCTS")


def layers(x: torch.Tensor, weights: list[tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
    for up, down in weights:
        x = x + F.linear(F.gelu(F.linear(x, up)), down)
    return x


def replaying(*args: Any, **limits: int) -> tuple[Callable[[], None], bool]:
    """And whether the matmuls are generated. Each executor remembers what it takes."""
    from thunderlite_triton.fuser import TritonExecutor

    jitted = thunderlite.jit(layers, executors=[TritonExecutor()], fullgraph=True, cudagraphs=False)
    with mock.patch.dict(vars(matmuls), limits):
        torch.testing.assert_close(jitted(*args), layers(*args), rtol=0.05, atol=0.1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        jitted(*args)
    return graph.replay, any(
        "tl.dot" in k.get_kernel_source() for k in thunderlite.last_kernels(jitted)
    )


def main() -> None:
    if not torch.cuda.is_available():
        print("matmuls needs a CUDA GPU, and there is none.")
        return
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Rows | Widths | cuBLAS (us) | Generated (us) | Default |\n" + "| --- " * 5 + "|")
    for rows, width, hidden in SHAPES:
        count = min(-(-_WEIGHT_BYTES // (4 * width * hidden)), 16)
        x, ups, downs = (
            torch.randn(shape, device="cuda", dtype=torch.bfloat16)
            for shape in ((rows, width), (count, hidden, width), (count, width, hidden))
        )
        weights = [(up / width, down / hidden) for up, down in zip(ups, downs)]
        runs = (replaying(x, weights, **dict.fromkeys(_LIMITS, n))[0] for n in (0, 1 << 40))
        times = " | ".join(f"{step_time(run, 20) / count * 1e6:.1f}" for run in runs)
        default = "generated" if replaying(x, weights)[1] else "cuBLAS"
        print(f"| {rows} | {width}, {hidden} | {times} | {default} |", flush=True)


if __name__ == "__main__":
    main()
