"""Compile time against length: the first call on a chain of operators, each in a new process."""

from __future__ import annotations

import multiprocessing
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


def first_call(name: str, length: int) -> float:
    def wrap(fn: Any) -> Any:
        if name == "thunderlite":
            import thunderlite

            return thunderlite.jit(fn, fullgraph=True)
        return torch.compile(fn, backend=name, fullgraph=True)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, y = torch.randn(2, 64, 64, device=device)
    # Imports and other costs that a process pays once would hide the growth with length.
    wrap(lambda x: x.cos())(x)
    result, seconds = timed(lambda: wrap(chain)(x, y, length))
    torch.testing.assert_close(result, chain(x, y, length), rtol=1e-3, atol=1e-3)
    return seconds


def main() -> None:
    where = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"\nFirst call on a chain of operators, in seconds\n{where}, torch {torch.__version__}\n")
    print(f"| | {' | '.join(f'{n:,} operators' for n in LENGTHS)} | Ratio |")
    print("| --- " * (len(LENGTHS) + 2) + "|")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for name in CONTENDERS:
            short, long = (pool.submit(first_call, name, length).result() for length in LENGTHS)
            print(f"| {name} | {short:.2f} | {long:.2f} | {long / short:.1f} |", flush=True)


if __name__ == "__main__":
    main()
