"""Compile time against length: the first call on a chain of operators, each in a new process.

`aot_eager` generates no kernels, and on the CPU neither does thunderlite, so that is the like for
like comparison. On a GPU thunderlite's time includes generating and compiling its kernels.
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from measure import timed

LENGTHS = (500, 5000)
CONTENDERS = ("thunderlite", "aot_eager")


def chain(x: torch.Tensor, y: torch.Tensor, length: int) -> torch.Tensor:
    for _ in range(length // 4):
        x = torch.tanh(x * y + 0.5) - y
    return x


def first_call(name: str, length: int, device: str) -> float:
    def wrap(fn: Any) -> Any:
        if name == "thunderlite":
            import thunderlite

            return thunderlite.jit(fn, fullgraph=True)
        return torch.compile(fn, backend=name, fullgraph=True)

    x, y = torch.randn(2, 64, 64, device=device)
    # Imports and other costs that a process pays once would hide the growth with length.
    wrap(lambda x: x.cos())(x)
    result, seconds = timed(lambda: wrap(chain)(x, y, length))
    torch.testing.assert_close(result, chain(x, y, length), rtol=1e-3, atol=1e-3)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--runs", default=3, type=int, help="take the median of this many")
    options = parser.parse_args()
    where = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"\nFirst call on a chain of operators, in seconds\n{where}, torch {torch.__version__}\n")
    print(f"| | {' | '.join(f'{n:,} operators' for n in LENGTHS)} | Ratio |")
    print("| --- " * (len(LENGTHS) + 2) + "|")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:

        def median(name: str, length: int) -> float:
            runs = (
                pool.submit(first_call, name, length, options.device) for _ in range(options.runs)
            )
            return statistics.median(run.result() for run in runs)

        for name in CONTENDERS:
            short, long = (median(name, length) for length in LENGTHS)
            print(f"| {name} | {short:.2f} | {long:.2f} | {long / short:.1f} |", flush=True)


if __name__ == "__main__":
    main()
