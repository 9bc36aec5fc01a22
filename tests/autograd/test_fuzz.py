"""Random training programs, against eager.

A program is a function of five 4x4 tensors, and a caller that uses its results. As a script, this
file tries more seeds and shrinks what fails:
`python -m tests.autograd.test_fuzz EXECUTOR FIRST LAST`.
"""

import random
import sys
import warnings
from typing import NamedTuple

import pytest
import torch

import thunderlite
from tests.autograd.checking import Squash  # noqa: F401 (the programs name it)
from tests.support import FULL

# Two parameters, a tensor with a history, a leaf, and a constant.
INPUTS = ["p", "q", "h", "x", "c"]
CALLS = 3


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3 / 8

    @staticmethod
    def backward(ctx, grad):
        return grad * 3 / 8 * ctx.saved_tensors[0] ** 2


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.scale * grad, None


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        product = x.tanh() * y
        ctx.save_for_backward(x, y)
        return product, x + y

    @staticmethod
    def backward(ctx, first, second):
        x, y = ctx.saved_tensors
        return first * y * (1 - x.tanh() ** 2) + second, first * x.tanh() + second


def block(x, y):
    h = x @ y
    early = h + 1
    h[1:3] = x[:2] * 2
    return h.t().mul_(0.5).sin() * early


def double(grad):
    return None if grad is None else grad * 2


# Each kind of statement has a weight. `n` is a new name, and `a`, `b` and `d` are earlier ones.
STATEMENTS = {
    "math": (8, [
        "{n} = {a} * {b}", "{n} = {a} + {b}", "{n} = {a} - 2 * {b}", "{n} = {a}.sin()",
        "{n} = {a}.tanh()", "{n} = {a}.relu()", "{n} = {a} @ {b}", "{n} = {a}.softmax(-1)",
        "{n} = {a}.clone()", "{n} = {a} + {b}.sum(0)", "{n} = {a} * {b}.mean()",
        "{n} = torch.where({a} > 0.1, {b}, {d})", "{n} = torch.cat([{a}[:1], {b}[1:]])",
        "{n} = F.layer_norm({a}, (4,), {b}[0], {d}[1])", "{n} = {a}[[0, 2, 2, 1]]",
        "{n} = {a}.cumsum(1)", "{n} = torch.zeros_like({a})", "{n} = ({a} + {b}).sigmoid()",
    ]),
    "view": (3, [
        "{n} = {a}.t()", "{n} = {a}[:]", "{n} = {a}.reshape(16).view(4, 4)", "{n} = {a}",
        "{n} = {a}[1].expand(4, 4)", "{n} = {a}.contiguous()", "{n} = {a}[None].unbind()[0]",
        "{n} = torch.cat([{a}, {b}]).chunk(2)[1]", "{n} = torch.cat([{a}, {b}], 1)[:, 2:6]",
    ]),
    "write": (4, [
        "{a}.mul_({b}.cos())", "{a}.add_({b}.sin())", "{a}.relu_()", "{a}.mul_(0.5)",
        "{a}[1].add_({b}[2].sin())", "{a}[:, 1:3] = {b}[:, :2] * 2", "{a}[0] = 0",
        "{a}.copy_({b} * 2)", "{a}.diagonal().mul_(3)", "{a}.masked_fill_({b} > 0.1, 0.5)",
        "F.silu({a}, inplace=True)", "{a}.t()[2:].sigmoid_()", "{a}.zero_()",
    ]),
    "stop": (2, [
        "{n} = {a}.detach()", "{n} = {a}.data", "with torch.no_grad(): {n} = {a} * {b}",
        "with torch.no_grad(): {a}.mul_(0.9)",
        "{n} = {a}.detach().requires_grad_()", "{n} = {a} + ({b} - {a}).detach()",
    ]),
    "hook": (1, [
        "{a}.register_hook(double)", "{a}.register_hook(lambda g: g if g is None else g + 1)",
        "{a}.retain_grad()",
    ]),
    "branch": (1, [
        "{n} = {a} * {b} if {d}.sum().item() > 0.01 else {a}.sin()",
        "{n} = {a} * {b}.mean().item()",
    ]),
    "mask": (1, [
        "{n} = {a} + {b}[c > 1.3].sin().sum()", "{n} = {a} + ({b}[c[0] > 0.3] @ {d}).sum(0)",
        "{a}[c > 1.3] = {b}[c > 1.3] * 2", "{n} = {a} * {b}[c[0] > 0.3].softmax(0).square().sum()",
    ]),
    "checkpoint": (1, [
        "{n} = checkpoint(block, {a}, {b}, use_reentrant=False)",
        "{n} = checkpoint(lambda t: (t + {b}).tanh(), {a}, use_reentrant=False)",
    ]),
    "function": (1.5, [
        "{n} = Cube.apply({a})", "{n} = Reverse.apply({a}, 0.5)", "{n} = Pair.apply({a}, {b})[0]",
        "{n} = Pair.apply({a}, {b})[1]", "{n} = Squash.apply({a} * 2)", "{n} = Squash.apply({a})",
    ]),
    "backward": (1, [
        "{a}.sum().backward(retain_graph=True)",
        "{a}.backward({b}.detach(), retain_graph=True)",
        "{n} = torch.autograd.grad({a}.sin().sum(), {b}, create_graph=True)[0]",
        "{n} = torch.autograd.grad({a}.sum(), {b}, retain_graph=True)[0]",
        "{a}.sum().backward(retain_graph=True); step.step(); step.zero_grad()",
        "{n} = p.grad * 1",
    ]),
}  # fmt: skip

# What the caller does with the results, `a` and `b`, before its last backward.
AFTERWARDS = [
    "{a}.mul_(2)",
    "{a}[1].add_(q[0])",
    "{a}.register_hook(double)",
    "{a}.retain_grad()",
    "{a}.sum().backward(retain_graph=True)",
    "{a}.t().backward(c.sin(), retain_graph=True)",
    "seen += torch.autograd.grad({a}.sum(), {b}, retain_graph=True, allow_unused=True)",
    "penalize({a}, {b})",
]


def penalize(output, wrt):
    (grad,) = torch.autograd.grad(output.sin().sum(), wrt, create_graph=True)
    grad.square().sum().backward(retain_graph=True)


class Program(NamedTuple):
    body: list[str]
    results: list[str]
    caller: list[str]

    def source(self):
        signature = f"({', '.join(INPUTS)}, step)"
        results = ", ".join(self.results) + ","
        function = [f"def function{signature}:", *self.body, f"return {results}"]
        caller = [
            f"def caller{signature}:",
            f"{results} = seen = list(function{signature})",
            *self.caller,
            "return seen",
        ]
        return "\n    ".join(function) + "\n" + "\n    ".join(caller)


def snapshot(tensor):
    if tensor is None:
        return None
    grad = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
    return {
        "value": tensor.detach().clone(),
        "flags": (tensor.requires_grad, tensor.is_leaf),
        "grad": grad if grad is None else grad.detach().clone(),
    }


def run(program, wrap=lambda fn: fn, device="cpu"):
    """All that the caller can see after each call."""
    scope = {**globals(), "F": torch.nn.functional}
    exec(program.source(), scope)
    scope["function"] = wrap(scope["function"])
    generator = torch.Generator().manual_seed(0)

    def tensor():
        return torch.randn(4, 4, dtype=torch.float64, generator=generator).to(device)

    p, q = torch.nn.Parameter(tensor()), torch.nn.Parameter(tensor())
    step, outcomes = torch.optim.SGD([p, q], lr=0.01, momentum=0.5), []
    has_backward = any(".backward(" in line for line in program.body)
    for call in range(CALLS):
        source, x, c = tensor().requires_grad_(), tensor().requires_grad_(), tensor()
        # The masks select several, none and one.
        if call:
            c.clamp_(max=0.2)[0, 0] = 2.0 * (call - 1)
        # A backward inside is refused if an argument has a history.
        h = source if has_backward else source * 2
        with warnings.catch_warnings(action="ignore"):
            seen = scope["caller"](p, q, h, x, c, step)
        outcomes.append(list(map(snapshot, (p, q, h, x, c, source, *seen))))
    return outcomes


def is_valid(program):
    try:
        outcomes = run(program)
    except Exception:
        return False
    tensors = (t for call in outcomes for s in call if s for t in (s["value"], s["grad"]))
    return all(t is None or bool((t.abs() < 1e6).all()) for t in tensors)


def generate(seed):
    """Statements are added one at a time, and stay if eager takes them."""
    rng = random.Random(seed)
    kinds = ["math", *rng.sample(sorted(STATEMENTS), rng.randint(2, 5))]
    names, program = list(INPUTS), Program([], ["p"], [])

    def filled(template, among, new=None):
        a, b, d = (rng.choice(among[-3:] if rng.random() < 0.5 else among) for _ in range(3))
        return template.format(n=new, a=a, b=b, d=d)

    for i in range(rng.randint(3, 14)):
        (kind,) = rng.choices(kinds, [STATEMENTS[k][0] for k in kinds])
        template = rng.choice(STATEMENTS[kind][1])
        longer = program._replace(body=[*program.body, filled(template, names, f"t{i}")])
        if is_valid(longer):
            program = longer
            names += [f"t{i}"] * ("{n}" in template)
    results = list(dict.fromkeys([names[-1], *rng.sample(names[2:], rng.randint(0, 3))]))
    results = [n for n in results if is_valid(program._replace(results=[n]))] or ["p"]
    program = program._replace(results=results)
    lines = [filled(t, [*INPUTS, *results]) for t in rng.choices(AFTERWARDS, k=rng.randint(0, 3))]
    for _ in range(3):
        used = rng.sample(results, rng.randint(1, len(results)))
        lines.append(f"({' + '.join(f'{n}.sin().sum()' for n in used)}).backward()")
    for line in lines:
        longer = program._replace(caller=[*program.caller, line])
        if is_valid(longer):
            program = longer
            if line.endswith(".backward()"):
                break
    return program


def check(program, executor, device="cpu"):
    def wrap(fn):
        return thunderlite.jit(fn, fullgraph=True, executors=[executor])

    ours, theirs = run(program, wrap, device), run(program, device=device)
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("executor", ["torch", "triton"])
@pytest.mark.parametrize("seed", range(150 if FULL else 15))
def test_a_random_program(seed, executor, device):
    program = generate(seed)
    print(program.source())
    try:
        check(program, executor, device)
    except thunderlite.CaptureError:
        with pytest.warns(thunderlite.FallbackWarning):
            ours = run(program, lambda fn: thunderlite.jit(fn, executors=[executor]), device)
        torch.testing.assert_close(ours, run(program, device=device), rtol=1e-6, atol=1e-6)


def failure(program, executor):
    try:
        check(program, executor)
    except Exception as error:
        return error
    return None


def shrunk(program, error, executor):
    """Drops lines and results for as long as the program fails in the same way."""
    for field in ("caller", "results", "body", "results"):
        for i in reversed(range(len(getattr(program, field)))):
            items = getattr(program, field)
            shorter = program._replace(**{field: items[:i] + items[i + 1 :]})
            if is_valid(shorter) and type(found := failure(shorter, executor)) is type(error):
                program, error = shorter, found
    return program, error


if __name__ == "__main__":
    executor, first, last = sys.argv[1:]
    for seed in range(int(first), int(last)):
        error = failure(program := generate(seed), executor)
        if isinstance(error, thunderlite.CaptureError):
            print(f"refused {seed}: {str(error).splitlines()[0]}", flush=True)
        elif error is not None:
            program, error = shrunk(program, error, executor)
            message = " ".join(str(error).split())
            print(f"FAILED {seed}: {type(error).__name__}: {message}", flush=True)
            print(program.source(), flush=True)
        else:
            print(f"passed {seed}", flush=True)
