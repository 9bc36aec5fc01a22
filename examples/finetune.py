"""Fine-tune a small GPT with a compiled step, and lay its loss curve beside eager's.

The step is one jitted function: forward, backward, clipping and AdamW. The text is Python's own
language reference. Dropout is off, since the two runs would draw different masks.
"""

from __future__ import annotations

import argparse
import copy
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import thunderlite

MODEL = "distilbert/distilgpt2"
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, TOKENS = (8, 128) if DEVICE == "cuda" else (2, 32)


def load(pretrained: bool) -> tuple[Any, torch.Tensor, float]:
    """The model, the tokens of the text, and a learning rate."""
    transformers.logging.set_verbosity_error()
    text = "\n".join(topics.values())
    if pretrained:
        try:
            tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text).input_ids
            model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, **NO_DROPOUT)
            return model, torch.tensor(tokens), 5e-5
        except OSError:
            print(f"Can't load {MODEL}. Using a tiny GPT-2 on bytes, with random weights.")
    sizes = {"vocab_size": 256, "n_positions": TOKENS, "n_embd": 64, "n_layer": 2, "n_head": 4}
    config = transformers.GPT2Config(**sizes, **NO_DROPOUT, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config), torch.tensor(list(text.encode())), 1e-3


def train(model: Any, batches: torch.Tensor, rate: float, wrap: Callable[..., Any]) -> torch.Tensor:
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)

    @wrap
    def step(ids: torch.Tensor) -> torch.Tensor:
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    losses, times = [], []
    for ids in batches:
        started = time.perf_counter()
        losses.append(step(ids).item())
        times.append(time.perf_counter() - started)
    print(f"{sum(times):.1f} s in all, {sorted(times)[len(times) // 2] * 1000:.1f} ms a step")
    return torch.tensor(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument(
        "--pretrained",
        action=argparse.BooleanOptionalAction,
        default=DEVICE == "cuda",
        help=f"start from {MODEL}, as on a GPU, or from a tiny random model, as on a CPU",
    )
    options = parser.parse_args()
    torch.manual_seed(0)
    model, tokens, rate = load(options.pretrained)
    model.to(DEVICE).train()
    starts = torch.randint(len(tokens) - TOKENS, (options.steps, BATCH, 1))
    batches = tokens[starts + torch.arange(TOKENS)].to(DEVICE)
    print("eager: ", end="")
    want = train(copy.deepcopy(model), batches, rate, lambda step: step)
    print("thunderlite: ", end="")
    got = train(model, batches, rate, thunderlite.jit(fullgraph=True))
    print("\nMean loss\nsteps     eager  thunderlite")
    for start in range(0, options.steps, 20):
        span = slice(start, min(start + 20, options.steps))
        print(f"{start + 1:3}-{span.stop:<3} {want[span].mean():7.4f} {got[span].mean():12.4f}")
    print(f"The losses of one step differ by at most {(got - want).abs().max():.1e}.")
    torch.testing.assert_close(got, want, rtol=1e-2, atol=0)


if __name__ == "__main__":
    main()
