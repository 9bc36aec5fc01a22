"""Forward plus backward of stock Llama and GPT-2: eager, torch.compile and thunderlite."""

from __future__ import annotations

import argparse
import copy
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import llama_forward
import torch
from contest import CONTENDERS, contest, print_kernels, wrap
from measure import kernel_times, step_time, timed


def make_gpt2() -> torch.nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config())
    # Left unset, it is logged, which stops torch.compile's capture.
    model.loss_type = "ForCausalLM"
    return model


class Workload(NamedTuple):
    make: Callable[[], Any]
    shape: tuple[int, int]
    autocast: bool


WORKLOADS = {
    "llama_train": Workload(llama_forward.make_model, (2, 2048), autocast=False),
    "gpt2_train": Workload(make_gpt2, (8, 1024), autocast=True),
}


def step(run: Any, model: Any, ids: torch.Tensor, autocast: bool) -> None:
    model.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        loss = run(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()


def gradient_errors(run: Any, model: Any, ids: torch.Tensor, autocast: bool) -> list[float]:
    """Of each parameter, against float32 and without dropout."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    model.zero_grad()
    exact = copy.deepcopy(model).float()
    step(exact, exact, ids, autocast=False)
    step(run, model, ids, autocast)
    pairs = zip(model.parameters(), exact.parameters())
    return [float((p.grad.float() - q.grad).norm() / q.grad.norm()) for p, q in pairs]


def contend(entry: tuple[str, str], ready: Any, turn: Any) -> Any:
    (make, shape, autocast), name = WORKLOADS[entry[0]], entry[1]
    model = make().train()
    ids = torch.randint(0, model.config.vocab_size, shape, device="cuda")
    ready.wait()
    run, first = timed(lambda: ((fn := wrap(name, model)), step(fn, model, ids, autocast))[0])
    model.zero_grad()
    torch.cuda.empty_cache()
    ready.wait()
    with turn:
        seconds = step_time(lambda: step(run, model, ids, autocast), calls=5)
        model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        kernels = kernel_times(lambda: step(run, model, ids, autocast))
        peak = torch.cuda.max_memory_allocated()
        errors = [] if name == "torch.compile" else gradient_errors(run, model, ids, autocast)
        model.zero_grad()
        torch.cuda.empty_cache()
    return seconds, first, peak, errors, kernels


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--without-torch-compile", action="store_true")
    parser.add_argument("--kernels", action="store_true", help="also list the GPU time by kernel")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        print("training needs a CUDA GPU, and there is none.")
        return 0
    names = [n for n in CONTENDERS if n != "torch.compile" or not options.without_torch_compile]
    results = contest(contend, [(w, name) for w in options.workloads for name in names])
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| | | Step (ms) | Speed-up | First step (s) | Peak (GiB) | Mean gradient error |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for workload, name in ((w, name) for w in options.workloads for name in names):
        seconds, first, peak, errors, _ = results[workload, name]
        speed = f"{seconds * 1e3:.1f} | {results[workload, 'eager'][0] / seconds:.2f}x"
        error = f"{sum(errors) / len(errors):.4f}" if errors else ""
        print(f"| {workload} | {name} | {speed} | {first:.1f} | {peak / 2**30:.2f} | {error} |")
    worst = 0.0
    for workload in options.workloads:
        ours, eager = (results[workload, name][3] for name in ("thunderlite", "eager"))
        worst = max(worst, ratio := max(a / b for a, b in zip(ours, eager)))
        print(f"{workload}: no gradient errs more than {ratio:.2f} times as much as eager's.")
        for name in names if options.kernels else ():
            print_kernels(f"{workload}, {name}", results[workload, name][4], 30)
    return int(not worst <= 2)


if __name__ == "__main__":
    sys.exit(main())
