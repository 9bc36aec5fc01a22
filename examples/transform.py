"""A transform of your own, and the two that come with thunderlite. It runs on the CPU."""

import torch
import torch.nn.functional as F
from torch import nn

import thunderlite
from thunderlite.transforms import Int8WeightOnly, NaNFinder, replace_symbol


class QuickGelu(thunderlite.Transform):
    """Runs a cheaper approximation in place of each GELU. The backward follows by itself."""

    def transform_traces_pre_prologue(self, prologue, computation, epilogue, **kwargs):
        computation = replace_symbol(computation, F.gelu, lambda x: x * torch.sigmoid(1.702 * x))
        return prologue, computation, epilogue


def distance(a, b):
    return (a - b).square().sum().sqrt()


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
    x = torch.randn(8, 64, requires_grad=True)

    jitted = thunderlite.jit(model, transforms=[Int8WeightOnly(), QuickGelu()], fullgraph=True)
    print(f"Largest difference from the original: {(jitted(x) - model(x)).abs().max():.4f}")
    print(thunderlite.last_traces(jitted)[1])
    for name, module in (("Original", model), ("Quantized", jitted)):
        print(f"{name}: {sum(p.nbytes for p in module.parameters()):,} bytes of parameters")

    # Checkpoints can stay in the form of the original.
    jitted.load_original_state_dict(model.state_dict())

    try:
        thunderlite.jit(distance, transforms=[NaNFinder()])(x, x.detach()).backward()
    except FloatingPointError as error:
        print(error)


if __name__ == "__main__":
    main()
