"""Random programs of views, broadcasts, cat, gathers, reductions and writes, against eager.

All values are int64, so results are exact in any order and wrap alike.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F

from tests.triton_executor.checking import check

SEEDS = range(1500 if os.environ.get("THUNDERLITE_FULL_TESTS") == "1" else 80)


def random_shape(rng, numel):
    shape = []
    for _ in range(rng.randint(0, 3)):
        shape.append(rng.choice([d for d in range(1, numel + 1) if numel % d == 0]))
        numel //= shape[-1]
    return [*shape, numel]


def random_expression(rng, values):
    a, b = (rng.choice(list(values)[-5:]) for _ in range(2))
    x, y = values[a], values[b]
    if x.ndim == 0:
        return rng.choice([f"{a}[None]", f"{a} + {b}"])
    dim, other = rng.randrange(x.ndim), rng.randrange(x.ndim)
    size, before = x.shape[dim], ":, " * dim
    start = rng.randrange(size)
    like_a = f"{b}.reshape({list(x.shape)})" if x.numel() == y.numel() else b
    return rng.choice(
        [
            *(f"{a} * 3 + {like_a}", f"{a} - {like_a}", f"torch.maximum({a}, {like_a})"),
            *(f"{a}.reshape({random_shape(rng, x.numel())})" for _ in range(2)),
            f"{a}.permute({rng.sample(range(x.ndim), x.ndim)})",
            f"{a}[{before}{start}::{rng.randint(1, 3)}]",
            f"{a}[{before}:{start + 1}]",
            f"{a}.select({dim}, {start})",
            f"{a}.flip({dim})",
            f"{a}.roll({start}, {dim})",
            f"{a}.unsqueeze({dim}).expand({[*x.shape[:dim], 3, *x.shape[dim:]]})",
            f"{a}.unfold({dim}, {start + 1}, 2)",
            f"{a}.diagonal({rng.randint(-1, 1)}, {dim}, {other})",
            f"torch.cat([{a}, {like_a}, -{a}[{before}{start}:]], {dim})",
            f"torch.stack([{a} + 1, {like_a}], {dim})",
            f"F.pad({a}, {[rng.randint(-1, 2) for _ in range(2)]}, value=7)",
            f"{a}.index_select({dim}, {b}.flatten()[:5] % {size})",
            f"{a}[{before}{b}.flatten()[:5] % {size} - {size * rng.randint(0, 1)}]",
            f"{a}.sum({sorted({dim, other})}, keepdim={rng.random() < 0.5})",
            f"{a} - {a}.amax({dim}, keepdim=True)",
            f"{a} * {like_a}.sum({dim}, keepdim=True)",
            f"{a}.argmin({dim})",
        ]
    )


def random_program(rng, device):
    numel, values, lines = rng.choice([12, 24, 36, 64, 144]), {}, []
    for name in "ab":
        x = torch.randint(-9, 10, random_shape(rng, numel), device=device)
        values[name] = x.permute(rng.sample(range(x.ndim), x.ndim))
    inputs = list(values.values())
    while len(lines) < 9:
        expression = random_expression(rng, values)
        try:
            result = eval(expression, {"torch": torch, "F": F}, values)
        except (RuntimeError, IndexError):
            continue
        if 0 < result.numel() < 2000 and result.ndim < 6:
            values[f"v{len(lines)}"] = result
            lines.append(f"v{len(lines)} = {expression}")
    results = ", ".join(f"{name} + 1" for name in [*rng.sample(list(values), 2), "v8"])
    lines.append(f"results = {results}")
    for name in "ab":
        sources = [other for other, x in values.items() if x.numel() in (1, numel)]
        if rng.random() < 0.5:
            source = rng.choice(sources)
            shape = list(values[name].shape) if values[source].numel() > 1 else []
            lines.append(f"{name}.copy_({source}.reshape({shape}) * 2)")
    return "def fn(a, b):\n    " + "\n    ".join([*lines, "return results"]), inputs


@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(device, seed):
    text, inputs = random_program(random.Random(seed), device)
    print(text, [(x.shape, x.stride()) for x in inputs])
    namespace = {"torch": torch, "F": F}
    exec(text, namespace)
    check(namespace["fn"], *inputs, exact=True)
