"""Memory of the card and of the host over many steps of decoding and of training."""

from __future__ import annotations

import itertools
import resource
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from workloads import WORKLOADS

import thunderlite

# Python's allocator takes and returns memory in pieces of 1 MiB.
_HOST_NOISE = 4 << 20


def memory() -> tuple[int, int, int]:
    torch.cuda.synchronize()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), resident


def decoding() -> tuple[Any, Callable[[], Any]]:
    workload = WORKLOADS["llama_decode"]
    model = workload.make()
    run = thunderlite.jit(model, fullgraph=True)
    return run, workload.step(model, run, True)


def training() -> tuple[Any, Callable[[], Any]]:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 4, "n_embd": 256, "n_head": 4, "vocab_size": 8192}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model.loss_type = "ForCausalLM"
    run, optimizer = thunderlite.jit(model, fullgraph=True), torch.optim.AdamW(model.parameters())
    batches = itertools.cycle(torch.randint(8192, (16, 8, 128)).unbind())

    def step() -> float:
        ids = next(batches).clone()
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = run(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    return run, step


def main() -> int:
    if not torch.cuda.is_available():
        print("long_runs needs a CUDA GPU, and there is none.")
        return 0
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| | Step | Allocated (MiB) | Reserved (MiB) | Host (MiB) | Replays |")
    print("| --- " * 6 + "|")
    has_grown, has_replayed = False, True
    for make, steps in ((training, 500), (decoding, 10_000)):
        with torch.device("cuda"):
            run, step = make()
        readings = []
        for done in range(1, steps + 1):
            step()
            if done in (steps // 10, steps // 2, steps):
                readings.append(memory())
                figures = " | ".join(f"{nbytes / 2**20:.1f}" for nbytes in readings[-1])
                replays = thunderlite.graph_replays(run)
                print(f"| {make.__name__} | {done:,} | {figures} | {replays:,} |", flush=True)
        allocated, reserved, host = (b - a for a, b in zip(readings[0], readings[-1]))
        has_grown |= allocated > 0 or reserved > 0 or host > _HOST_NOISE
        has_replayed &= thunderlite.graph_replays(run) > 0
    if has_grown:
        print("Memory has grown.")
    if not has_replayed:
        print("No CUDA graph was replayed.")
    return int(has_grown or not has_replayed)


if __name__ == "__main__":
    sys.exit(main())
