"""Optimizer steps, and the `_foreach` operators that they are made of."""

import copy

import pytest
import torch
from torch import optim

import thunderlite
from tests.support import FULL, assert_same, jit, verify_all
from tests.triton_executor.checking import check, left_to_torch

SHAPES = (5, 7), (7,), (3, 4, 2)
# What a step does to its counters, which stay on the CPU.
COUNTING = {"_foreach_add_", "add_", "full"}


class Twins:
    """Two equal optimizers, one of which steps in compiled code."""

    def __init__(self, make, step, device, dtype=torch.float32):
        ours = [torch.nn.Parameter(torch.randn(s, device=device, dtype=dtype)) for s in SHAPES]
        self.parameters = ours, copy.deepcopy(ours)
        self.optimizers = list(map(make, self.parameters))
        self.jitted, self.eager = jit(step, executors=["triton"]), step

    def step(self, *args, **tolerances):
        for ours, theirs in zip(*self.parameters):
            ours.grad = torch.randn_like(ours)
            theirs.grad = ours.grad.clone()
        outcomes = [
            (fn(optimizer, *args), group, [p.grad for p in group], optimizer.state_dict()["state"])
            for fn, optimizer, group in zip(
                (self.jitted, self.eager), self.optimizers, self.parameters
            )
        ]
        torch.testing.assert_close(*outcomes, **tolerances)
        verify_all(self.jitted)

    @property
    def compiles(self):
        return len(thunderlite.cache_miss_reasons(self.jitted))


def just_step(optimizer):
    optimizer.step()


def clip_and_step(optimizer):
    norm = torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5)
    optimizer.step()
    optimizer.zero_grad()
    return norm


OPTIMIZERS = {
    "adamw": lambda ps, **kw: optim.AdamW(
        [{"params": ps[:1]}, {"params": ps[1:], "weight_decay": 0}], 0.1, **kw
    ),
    "adam": lambda ps, **kw: optim.Adam(
        ps, 0.1, weight_decay=0.1, amsgrad=True, maximize=True, **kw
    ),
    "sgd": lambda ps, **kw: optim.SGD(ps, 0.1, momentum=0.9, weight_decay=0.1, **kw),
    "nesterov": lambda ps, **kw: optim.SGD(ps, 0.1, momentum=0.9, nesterov=True, **kw),
    # It reads another tensor too, which ends a segment between a counter's reading and its use.
    "nadam": optim.NAdam,
}
if FULL:
    OPTIMIZERS |= {c.__name__: c for c in (optim.RMSprop, optim.Adamax, optim.Adadelta, optim.ASGD)}


@pytest.mark.parametrize("foreach", [True, False])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_match_eager_and_compile_twice(name, foreach, device):
    twins = Twins(lambda ps: OPTIMIZERS[name](ps, foreach=foreach), just_step, device)
    for _ in range(5):
        twins.step()
    assert twins.compiles == 2
    assert thunderlite.last_kernels(twins.jitted)


@pytest.mark.parametrize("foreach", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_adamw_is_one_launch_that_touches_each_tensor_once(foreach, dtype, device):
    twins = Twins(lambda ps: optim.AdamW(ps, 0.1, foreach=foreach), just_step, device, dtype)
    # Eager's kernels round their scalars to 16 bits in some places, and the moments then cancel.
    tolerances = {"rtol": 1.6e-2, "atol": 1.6e-2} if dtype == torch.bfloat16 else {}
    for _ in range(3):
        twins.step(**tolerances)
    (kernel,) = thunderlite.last_kernels(twins.jitted)
    # The counters of steps are on the CPU, so there they join the launch.
    source, counters = kernel.get_kernel_source(), device == "cpu"
    assert (source.count("tl.load"), source.count("tl.store")) == (4 + counters, 3 + counters)
    assert left_to_torch(twins.jitted) <= COUNTING


@pytest.mark.parametrize("way", ["foreach", "fused"])
@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_clipping_and_a_schedule(name, way, device):
    twins = Twins(lambda ps: OPTIMIZERS[name](ps, **{way: True}), clip_and_step, device)
    schedules = [optim.lr_scheduler.CosineAnnealingLR(o, 10) for o in twins.optimizers]
    for _ in range(6):
        twins.step()
        for schedule in schedules:
            schedule.step()
    assert twins.compiles == 3
    assert not any("norm" in name for name in left_to_torch(twins.jitted))


@pytest.mark.parametrize("way", ["foreach", "fused", None])
def test_a_schedule_of_the_betas(way, device):
    options = {way: True} if way else {"foreach": False}
    twins = Twins(lambda ps: optim.Adam(ps, 0.1, **options), just_step, device)
    schedules = [optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=10) for o in twins.optimizers]
    for _ in range(6):
        twins.step()
        for schedule in schedules:
            schedule.step()
    # PyTorch's fused kernel takes its betas as plain numbers.
    assert twins.compiles == (6 if way == "fused" else 3)


def test_a_tuple_of_changing_floats():
    def fn(x, settings):
        settings["last"] = pair = settings["pair"]
        return x * pair[0] + sum(pair), pair, len(pair), pair == (3.5, 1.0), type(pair)

    jitted, x = jit(fn), torch.randn(3)
    pairs = [(i + 0.5, 1.0) for i in range(5)] + [(1.5, 2.0), [1.5, 1.0], (2, 1.0), (1.5, 1.0, 0.5)]
    for pair in pairs:
        ours, theirs = {"pair": pair}, {"pair": pair}
        assert_same((jitted(x, ours), ours), (fn(x, theirs), theirs))


def test_steps_on_both_sides_of_a_branch(device):
    def step(optimizer, flag):
        optimizer.step()
        optimizer.step()
        if flag:
            optimizer.step()

    twins = Twins(lambda ps: optim.AdamW(ps, 0.1, foreach=True), step, device)
    # The last branch is captured in a call whose first segment has already moved the counters.
    for flag in (0, 0, 0, 1, 1, 0):
        twins.step(torch.tensor(flag, device=device))


@pytest.mark.parametrize(
    "meddle",
    [
        lambda counter: counter.mul_(2),
        lambda counter: counter.add_(1, alpha=3),
        lambda counter: counter.view(1).add_(1),
        lambda counter: counter.add_(torch.tensor(1.0).add_(1)),
    ],
)
def test_a_counter_that_the_program_changes(meddle, device):
    def step(optimizer):
        for state in optimizer.state.values():
            meddle(state["step"])
        optimizer.step()

    twins = Twins(lambda ps: optim.AdamW(ps, 0.1, foreach=True), step, device)
    for _ in range(3):
        twins.step()


def test_counters_that_share_memory(device):
    twins = Twins(lambda ps: optim.AdamW(ps, 0.1, foreach=False), just_step, device)
    for _ in range(2):
        twins.step()
    for optimizer in twins.optimizers:
        first, second, _ = optimizer.state.values()
        second["step"] = first["step"].view(())
    for _ in range(2):
        twins.step()


def test_state_resumes_in_eager_and_back(device):
    twins = Twins(lambda ps: optim.AdamW(ps, 0.1, foreach=True), just_step, device)
    for _ in range(2):
        twins.step()
        twins.step()
        ours, theirs = (copy.deepcopy(o.state_dict()) for o in twins.optimizers)
        twins.optimizers[0].load_state_dict(theirs)
        twins.optimizers[1].load_state_dict(ours)
    twins.step()
    assert twins.compiles == 2


FOREACH = {
    "add_list": lambda f, xs, ys: f("add")(xs, ys, alpha=2),
    "sub_scalars": lambda f, xs, ys: f("sub")(xs, [1.5, 2]),
    "mul_tensor": lambda f, xs, ys: f("mul")(xs, ys[1][0]),
    "div_scalar": lambda f, xs, ys: f("div")(xs, 3),
    "maximum": lambda f, xs, ys: f("maximum")(xs, ys),
    "minimum_scalar": lambda f, xs, ys: f("minimum")(xs, 0.5),
    "lerp_list": lambda f, xs, ys: f("lerp")(xs, ys, ys),
    "lerp_scalars": lambda f, xs, ys: f("lerp")(xs, ys, [0.25, 0.75]),
    "addcmul": lambda f, xs, ys: f("addcmul")(xs, ys, ys, 0.5),
    "addcdiv_scalars": lambda f, xs, ys: f("addcdiv")(xs, ys, ys, [2, -1.0]),
    "pow_scalar": lambda f, xs, ys: f("pow")(xs, 2),
    "pow_list": lambda f, xs, ys: f("pow")(xs, ys),
    "sqrt": lambda f, xs, ys: f("sqrt")(xs),
}


@pytest.mark.parametrize("suffix", ["", "_"])
@pytest.mark.parametrize("name", FOREACH)
def test_foreach(name, suffix, device):
    def fn(a, b, c, d):
        return FOREACH[name](lambda op: getattr(torch, f"_foreach_{op}{suffix}"), [a, b], [c, d])

    a, c = (torch.rand(4, 6, device=device) + 0.1 for _ in range(2))
    b, d = (torch.rand(5, device=device, dtype=torch.float64) + 0.1 for _ in range(2))
    check(fn, a.t(), b, c.t(), d)


def test_foreach_in_the_rest_of_its_forms(device):
    def fn(a, b, empty):
        norms = torch._foreach_norm([a, b], 1), torch._foreach_norm([a, b], dtype=torch.float64)
        powers = torch._foreach_pow(0.9, [a, b])
        torch._foreach_copy_([a], [powers[0]])
        torch._foreach_zero_([b, empty])
        return norms, powers, torch._foreach_max([a, b])

    check(fn, *(torch.randn(s, device=device) for s in ((3, 4), (5,), (0,))), left=["zero_"])


def test_foreach_that_eager_refuses(device):
    x = torch.ones(3, device=device, dtype=torch.int64)
    with pytest.raises(RuntimeError):
        jit(lambda x: torch._foreach_div_([x], 2), executors=["triton"])(x)
