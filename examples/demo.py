"""Jit a real transformers model, check it against eager, and show its trace and a kernel."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Triton reads this when it is imported, which transformers may do.
    os.environ["TRITON_INTERPRET"] = "1"

import transformers  # noqa: E402

import thunderlite  # noqa: E402

MODEL = "distilbert/distilgpt2"
PROMPT = "A compiler that people can read is a compiler that people can"


def load() -> tuple[Any, torch.Tensor]:
    transformers.logging.set_verbosity_error()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    except Exception as error:
        print(f"Can't load {MODEL} ({type(error).__name__}). Using a Llama with random weights.")
        config = transformers.LlamaConfig(
            vocab_size=1024,
            hidden_size=256,
            intermediate_size=512,
            num_hidden_layers=4,
            num_attention_heads=8,
            num_key_value_heads=2,
        )
        return transformers.LlamaForCausalLM(config), torch.randint(0, 1024, (1, 12))
    print(f"Model: {MODEL}, pretrained.")
    return model, tokenizer(PROMPT, return_tensors="pt").input_ids


def milliseconds(fn: Callable[[], Any], calls: int) -> float:
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        fn()
        if HAS_GPU:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


def show_trace(jitted: Any, lines: int = 36) -> None:
    text = str(thunderlite.last_traces(jitted)[-1]).splitlines()
    body = next(i for i, line in enumerate(text) if line.startswith("    ") and " = " in line)
    print(f"\nThe trace that ran has {len(text)} lines. After its signature, it begins:\n")
    print("\n".join(line[:130] for line in text[body : body + lines]))


def check(jitted: Any, model: Any, ids: torch.Tensor, how: str) -> None:
    got, want = jitted(ids).logits, model(ids).logits
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3)
    print(f"{how} matches eager: the logits differ by at most {(got - want).abs().max():.1e}.")


@torch.no_grad()
def main() -> None:
    device = "cuda" if HAS_GPU else "cpu"
    if HAS_GPU:
        print(f"Running on {torch.cuda.get_device_name()}.")
    else:
        print("There is no GPU, so this runs on the CPU, where thunderlite brings no speed-up.")
    model, ids = load()
    model, ids = model.to(device).eval(), ids.to(device)

    jitted = thunderlite.jit(model, fullgraph=True)
    first = milliseconds(lambda: jitted(ids), 1)
    check(jitted, model, ids, "The jitted model")
    eager, compiled = milliseconds(lambda: model(ids), 20), milliseconds(lambda: jitted(ids), 20)

    fused = jitted
    if not HAS_GPU and (reason := thunderlite.extend.get_executor("triton").why_unavailable()):
        print(f"No kernels can be generated. {reason}")
    elif not HAS_GPU:
        fused = thunderlite.jit(model, executors=["triton"], fullgraph=True)
        check(fused, model, ids, "With its kernels run in Triton's interpreter, it")
    show_trace(fused)
    if kernels := thunderlite.last_kernels(fused):
        print(
            f"\nOne of its {len(kernels)} generated kernels:\n\n{kernels[-1].get_kernel_source()}"
        )
    print(f"First call: {first:.0f} ms. Then {compiled:.2f} ms a call, and eager {eager:.2f} ms.")


if __name__ == "__main__":
    main()
