"""Whole models: eager, the modes of torch.compile, and thunderlite.

Each contender has a process of its own, with empty caches. Those of a model make their first calls
at the same time, but for max-autotune, which tunes after them. Then they are timed in turn.
"""

from __future__ import annotations

import argparse
import copy
import gc
import json
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from contest import contest, tune_in_turn
from measure import kernel_times, step_time, timed
from workloads import HEADLINE, WORKLOADS, Step, Workload

PEERS = ("default", "reduce-overhead")
TUNED = "max-autotune"
OURS = {"thunderlite": None, "thunderlite-no-cudagraphs": False}
CONTENDERS = ("eager", *PEERS, TUNED, *OURS)
# Enough for any contender to have captured its graphs, and for ours to have its quick guards.
_WARM_UP = 10
# Enough for the step that is checked to run by graphs.
_BEFORE_CHECK = 4
_BATCH_SECONDS = 0.15


class Figures(NamedTuple):
    step: float
    first_call: float
    reserved: int
    error: float | None
    replays: int | None
    kernels: list[tuple[str, int, float]]


def wrap(contender: str, model: Any) -> Any:
    if contender in OURS:
        import thunderlite

        return thunderlite.jit(model, fullgraph=True, cudagraphs=OURS[contender])
    return model if contender == "eager" else torch.compile(model, mode=contender)


def _outcome(workload: Workload, model: Any, run: Any, may_autocast: bool) -> list[torch.Tensor]:
    torch.manual_seed(1)
    step = workload.step(model, run, may_autocast)
    for _ in range(_BEFORE_CHECK):
        step()
    return [step(), *(p.grad for p in model.parameters() if p.grad is not None)]


def error_of(workload: Workload, model: Any, run: Any) -> float:
    """Of the result and all gradients together, against float32 and without dropout."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    model.zero_grad()
    exact = copy.deepcopy(model).float()
    want = _outcome(workload, exact, exact, may_autocast=False)
    got = _outcome(workload, model, run, may_autocast=True)
    # A loss would outweigh its gradients.
    pairs = list(zip(got, want))[len(want) > 1 :]
    squares = torch.tensor([[(a.float() - b).norm(), b.norm()] for a, b in pairs]).square().sum(0)
    return float((squares[0] / squares[1]).sqrt())


def _set_up(entry: tuple[str, str]) -> tuple[Any, Any, Step]:
    workload = WORKLOADS[entry[0]]
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = workload.make()
    step = workload.step(model, run := wrap(entry[1], model), True)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return model, run, step


def _first_call(entry: tuple[str, str], step: Step, ready: Any, turn: Any) -> float:
    ready.wait()
    if is_tuned := entry[1] == TUNED:
        undo = tune_in_turn(turn)
        ready.wait()
    seconds = timed(step)[1]
    print(f"{', '.join(entry)}: first call {seconds:.1f} s", file=sys.stderr, flush=True)
    if is_tuned:
        # Later steps hold the turn, for which a backward would wait in autograd's thread.
        undo()
    else:
        ready.wait()
    return seconds


def _give_memory_back(model: Any) -> None:
    model.zero_grad()
    gc.collect()
    torch.cuda.empty_cache()


def contend(entry: tuple[str, str], ready: Any, turn: Any) -> Figures:
    (name, contender), (model, run, step) = entry, _set_up(entry)
    first_call = _first_call(entry, step, ready, turn)
    _give_memory_back(model)
    ready.wait()
    with turn:
        for _ in range(_WARM_UP):
            step()
        calls = max(3, round(_BATCH_SECONDS / timed(step)[1]))
        seconds, reserved = step_time(step, calls), torch.cuda.max_memory_reserved()
        kernels = kernel_times(step)
        progress = f"{seconds * 1e3:.2f} ms, {reserved / 2**30:.2f} GiB"
        print(f"{name}, {contender}: {progress}", file=sys.stderr, flush=True)
        replays = sys.modules["thunderlite"].graph_replays(run) if contender in OURS else None
        del step
        if contender not in ("eager", *OURS):
            # Its graphs hold memory that the float32 models need.
            torch.compiler.reset()
            del run
        _give_memory_back(model)
    ready.wait()
    if contender not in ("eager", *OURS):
        return Figures(seconds, first_call, reserved, None, replays, kernels)
    with turn:
        error = error_of(WORKLOADS[name], model, run)
        del run
        _give_memory_back(model)
    return Figures(seconds, first_call, reserved, error, replays, kernels)


def start_again(entry: tuple[str, str], ready: Any, turn: Any) -> float:
    return _first_call(entry, _set_up(entry)[-1], ready, turn)


def print_rows(name: str, row: dict[str, Figures]) -> None:
    for contender, f in row.items():
        figures = f"{f.step * 1e3:.2f} | {f.first_call:.1f} | {f.reserved / 2**30:.2f}"
        error = "" if f.error is None else f"{f.error:.4f}"
        graphs = {None: "", 0: "no"}.get(f.replays, "yes")
        print(f"| {name} | {contender} | {figures} | {error} | {graphs} |", flush=True)


def print_kernels(title: str, kernels: Sequence[tuple[str, int, float]], count: int) -> None:
    print(f"\n{title}: {sum(row[2] for row in kernels) * 1e3:.2f} ms on the GPU")
    for kernel, launches, seconds in kernels[:count]:
        print(f"  {seconds * 1e3:7.3f} ms {launches:4} x {kernel[:90]}")


def print_leads(results: dict[str, dict[str, Figures]]) -> None:
    """Over whichever of the two peers has the quicker step."""
    steps, first_calls = {}, []
    for name, row in results.items():
        if "thunderlite" not in row or not (peers := [row[mode] for mode in PEERS if mode in row]):
            return
        peer = min(peers, key=lambda figures: figures.step)
        steps[name] = peer.step / row["thunderlite"].step
        first_calls.append(peer.first_call / row["thunderlite"].first_call)
    mean = statistics.geometric_mean
    print("\nLead in the step: " + ", ".join(f"{name} {x:.2f}x" for name, x in steps.items()))
    print(f"Geometric mean: step {mean(steps.values()):.2f}x, first call {mean(first_calls):.1f}x")


def print_warm_starts(names: list[str], caches: str) -> None:
    found = contest(start_again, [(n, c) for n in names for c in ("eager", "thunderlite")], caches)
    print("\n| First call in a new process (s) | eager | thunderlite, warm cache |")
    print("| --- " * 3 + "|")
    for name in names:
        print(f"| {name} | {found[name, 'eager']:.1f} | {found[name, 'thunderlite']:.1f} |")


def save(results: dict[str, dict[str, Figures]], path: Path) -> None:
    models = {name: {c: f._asdict() for c, f in row.items()} for name, row in results.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"card": torch.cuda.get_device_name(), "models": models}))


def are_right(results: dict[str, dict[str, Figures]]) -> bool:
    wrong = [
        name
        for name, row in results.items()
        for contender in OURS.keys() & row.keys()
        if "eager" in row and not row[contender].error <= 1.5 * row["eager"].error  # type: ignore[operator]
    ]
    if wrong:
        print(f"Further from float32 than eager is: {', '.join(wrong)}.")
    return not wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads",
        nargs="+",
        default=list(HEADLINE),
        help=f"of {', '.join(WORKLOADS)}; those that are joined by + share the card",
    )
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS[:-1])
    parser.add_argument("--kernels", action="store_true", help="also list the GPU time by kernel")
    parser.add_argument("--no-warm-start", action="store_true", help="leave out the second process")
    parser.add_argument("--save", type=Path, help="where to write the figures, for models_chart.py")
    parser.add_argument("--caches", help="a folder to keep: a second run's first calls are warm")
    options = parser.parse_args()
    groups = [group.split("+") for group in options.workloads]
    if unknown := {name for group in groups for name in group} - WORKLOADS.keys():
        parser.error(f"there is no workload named {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        print("models needs a CUDA GPU, and there is none.")
        return 0
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| | | Step (ms) | First call (s) | Peak reserved (GiB) | Error against fp32 | Graphs |")
    print("| --- " * 7 + "|")
    results: dict[str, dict[str, Figures]] = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        caches = options.caches or temporary
        for names in groups:
            found = contest(contend, [(n, c) for n in names for c in options.contenders], caches)
            for name in names:
                results[name] = {
                    c: found[name, c] for c in options.contenders if (name, c) in found
                }
                print_rows(name, results[name])
            if options.save:
                save(results, options.save)
        print_leads(results)
        if "thunderlite" in options.contenders and not options.no_warm_start:
            print_warm_starts(list(results), caches)
    for name, row in results.items() if options.kernels else ():
        for contender, figures in row.items():
            print_kernels(f"{name}, {contender}", figures.kernels, 20)
    is_complete = all(len(row) == len(options.contenders) for row in results.values())
    return int(not (are_right(results) and is_complete))


if __name__ == "__main__":
    sys.exit(main())
