"""A forward pass of stock Llama at Llama-3.2-1B shapes: eager, torch.compile and thunderlite.

Each contender runs in a process of its own with empty caches. They make their first calls at the
same time, and are then timed one after another.
"""

from __future__ import annotations

import argparse
import sys
from typing import Any

import torch
from contest import CONTENDERS, contest, print_kernels, wrap
from measure import kernel_times, relative_error, step_time, timed

BATCH, TOKENS = 2, 2048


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
        return LlamaForCausalLM(config).to(torch.bfloat16)


@torch.no_grad()
def contend(name: str, ready: Any, turn: Any) -> Any:
    model = make_model().eval()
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
    return step, first, peak, error, kernels


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", action="store_true", help="also list the GPU time by kernel")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        print("llama_forward needs a CUDA GPU, and there is none.")
        return 0
    results = contest(contend, CONTENDERS)
    print(f"\nLlama-3.2-1B shapes, bf16, {BATCH} x {TOKENS} tokens, forward")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| | Step (ms) | Speed-up | First call (s) | Peak (GiB) | Error against fp32 |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in CONTENDERS:
        step, first, peak, error, _ = results[name]
        figures = f"{step * 1e3:.2f} | {results['eager'][0] / step:.2f}x | {first:.1f}"
        print(f"| {name} | {figures} | {peak / 2**30:.2f} | {error:.4f} |")
    for name in CONTENDERS if options.kernels else ():
        print_kernels(name, results[name][4], 14)
    if not results["thunderlite"][3] <= 1.5 * results["eager"][3]:
        print("thunderlite's logits are further from the fp32 ones than eager's.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
