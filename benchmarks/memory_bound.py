"""GPU time of memory-bound functions, against the floor and against Inductor.

python benchmarks/memory_bound.py [--only table|sweep] [--out FOLDER]
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from contest import contest
from measure import gpu_time, relative_error
from memory_functions import SWEEP, TABLE, Case, Problem

import thunderlite
from thunderlite.ir import trees

COMPILERS: dict[str, Callable[[Any], Any]] = {
    "inductor": lambda fn: torch.compile(fn, fullgraph=True, dynamic=False),
    "tuned": lambda fn: torch.compile(
        fn, fullgraph=True, dynamic=False, mode="max-autotune-no-cudagraphs"
    ),
    "thunderlite": lambda fn: thunderlite.jit(fn, fullgraph=True),
}
Row = dict[str, Any]


def tune_in_turns(turn: Any) -> None:
    """Inductor would pick poorly if other processes used the GPU while it measures."""
    from torch._inductor.runtime.benchmarking import benchmarker

    measure = benchmarker.benchmark_gpu

    def alone(*args: Any, **kwargs: Any) -> Any:
        with turn:
            return measure(*args, **kwargs)

    benchmarker.benchmark_gpu = alone


def bandwidth() -> float:
    """Bytes a second, read and written, of a large copy."""
    source = torch.randn(1 << 29, device="cuda", dtype=torch.bfloat16)
    target = torch.empty_like(source)
    return 2 * source.nbytes / gpu_time(lambda: target.copy_(source))


def error(case: Case, fn: Callable[..., Any], want: Sequence[torch.Tensor]) -> float:
    got = trees.leaves(case.problem().call(fn))
    return max(relative_error(a, b) for a, b in zip(got, want, strict=True))


def timed(case: Case, compiled: dict[str, Any]) -> Row:
    problem: Problem = case.problem()
    want = trees.leaves(case.problem().call(problem.fn))
    row: Row = {"name": case.name, "rows": case.rows, "width": case.width}
    row |= {"bytes": problem.floor_bytes, "errors": {}}
    for name, fn in {"eager": problem.fn, **compiled}.items():
        row["errors"][name] = error(case, fn, want)
        row[name] = gpu_time(lambda fn=fn: problem.call(fn))
    return row


def measure(cases: Sequence[Case], ready: Any, turn: Any) -> list[Row]:
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
    torch._inductor.config.compile_threads = 1
    tune_in_turns(turn)
    compiled = []
    for case in cases:
        problem = case.problem()
        compiled.append({name: wrap(problem.fn) for name, wrap in COMPILERS.items()})
        for fn in compiled[-1].values():
            problem.call(fn)
        del problem
        torch.cuda.empty_cache()
    # The profiler's first use is slow.
    gpu_time(lambda: torch.ones(1, device="cuda"))
    ready.wait()
    with turn:
        rows = [timed(case, fns) for case, fns in zip(cases, compiled)]
        torch.cuda.empty_cache()
    return rows


def lead(row: Row) -> float:
    return min(row["inductor"], row["tuned"]) / row["thunderlite"]


def print_table(rows: Sequence[Row], rate: float) -> None:
    print("| Function | Shape | Floor | Eager | Inductor | Tuned | thunderlite | Of floor | Lead |")
    print("| --- " * 9 + "|")
    for row in rows:
        times = [row["bytes"] / rate, *(row[name] for name in ("eager", *COMPILERS))]
        cells = [row["name"], f"{row['rows']} x {row['width']}", *(f"{t * 1e6:.1f}" for t in times)]
        print(f"| {' | '.join(cells)} | {times[0] / times[-1]:.0%} | {lead(row):.2f}x |")
    share = statistics.geometric_mean(row["bytes"] / rate / row["thunderlite"] for row in rows)
    leads = list(map(lead, rows))
    print(f"\nTimes in us. Geometric means: {share:.1%} of the floor, and a lead of ", end="")
    print(f"{statistics.geometric_mean(leads):.3f}x. The least lead is {min(leads):.3f}x.\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["table", "sweep"])
    parser.add_argument("--out", type=Path, default=Path(tempfile.gettempdir()))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    table, sweep = TABLE * (options.only != "sweep"), SWEEP * (options.only != "table")
    cases = table + sweep
    count = min(len(os.sched_getaffinity(0)), len(cases), torch.cuda.mem_get_info()[0] // (6 << 30))
    shares = [tuple(cases[i::count]) for i in range(count)]
    results = contest(measure, shares)
    rows = {case: row for share in shares for case, row in zip(share, results[share])}
    rate, card = bandwidth(), torch.cuda.get_device_name()
    options.out.mkdir(parents=True, exist_ok=True)
    found = {"card": card, "rate": rate, "table": [rows[c] for c in table]}
    found["sweep"] = [rows[c] for c in sweep]
    (options.out / "memory_bound.json").write_text(json.dumps(found))
    print(f"{card}: a copy moves {rate / 1e12:.2f} TB/s.\n")
    for part in filter(None, (found["sweep"], found["table"])):
        print_table(part, rate)
    if sweep:
        from sweep_chart import draw

        draw(found, options.out / "sweep.svg")
        print(f"The chart is {options.out / 'sweep.svg'}")
    # Two results in bfloat16 that are both right differ by less than this.
    if wrong := [case for case, row in rows.items() if not row["errors"]["thunderlite"] < 2**-7]:
        raise SystemExit(f"These differ from eager: {wrong}")


if __name__ == "__main__":
    main()
