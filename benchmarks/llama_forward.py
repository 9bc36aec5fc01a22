"""A forward pass of stock Llama at Llama-3.2-1B shapes: eager, torch.compile and thunderlite.

Each contender runs in a process of its own with empty caches. They make their first calls at the
same time, and are then timed one after another.
"""

from __future__ import annotations

import argparse
import multiprocessing.connection
import os
import sys
import tempfile
from typing import Any

import torch
from measure import kernel_times, relative_error, step_time, timed

CONTENDERS = ("eager", "torch.compile", "thunderlite")
BATCH, TOKENS = 2, 2048
CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "THUNDERLITE_CACHE_DIR")


def make_model() -> torch.nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return LlamaForCausalLM(config).to(torch.bfloat16).eval()


def wrap(name: str, model: torch.nn.Module) -> Any:
    if name == "thunderlite":
        import thunderlite

        return thunderlite.jit(model, fullgraph=True)
    return torch.compile(model, fullgraph=True) if name == "torch.compile" else model


@torch.no_grad()
def contend(name: str, ready: Any, turn: Any, results: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update({key: os.path.join(folder, key) for key in CACHE_VARIABLES})
        model = make_model()
        ids = torch.randint(0, model.config.vocab_size, (BATCH, TOKENS), device="cuda")
        ready.wait()
        (run, _), first = timed(lambda: ((fn := wrap(name, model)), fn(ids)))
        del _
        ready.wait()
        with turn:
            step = step_time(lambda: run(ids))
            torch.cuda.reset_peak_memory_stats()
            kernels = kernel_times(lambda: run(ids))
            peak = torch.cuda.max_memory_allocated()
            logits = run(ids).logits
            error = relative_error(logits, model.float()(ids).logits)
        results.put((name, (step, first, peak, error, kernels)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", action="store_true", help="also list the GPU time by kernel")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        print("llama_forward needs a CUDA GPU, and there is none.")
        return 0
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(len(CONTENDERS)), context.Lock(), context.Queue()
    processes = [context.Process(target=contend, args=(name, *shared)) for name in CONTENDERS]
    for process in processes:
        process.start()
    results: dict[str, Any] = {}
    while len(results) < len(CONTENDERS):
        if any(process.exitcode for process in processes):
            for process in processes:
                process.terminate()
            return 1
        multiprocessing.connection.wait([p.sentinel for p in processes if p.is_alive()], 1)
        while not shared[2].empty():
            results.update([shared[2].get()])

    print(f"\nLlama-3.2-1B shapes, bf16, {BATCH} x {TOKENS} tokens, forward")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| | Step (ms) | Speed-up | First call (s) | Peak (GiB) | Error against fp32 |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in CONTENDERS:
        step, first, peak, error, _ = results[name]
        figures = f"{step * 1e3:.2f} | {results['eager'][0] / step:.2f}x | {first:.1f}"
        print(f"| {name} | {figures} | {peak / 2**30:.2f} | {error:.4f} |")
    for name in CONTENDERS if options.kernels else ():
        print(f"\n{name}")
        for kernel, launches, seconds in results[name][4][:14]:
            print(f"  {seconds * 1e3:7.3f} ms {launches:4} x {kernel[:90]}")
    if not results["thunderlite"][3] <= 1.5 * results["eager"][3]:
        print("thunderlite's logits are further from the fp32 ones than eager's.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
