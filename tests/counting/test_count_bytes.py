import copy
import itertools
import os
import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import thunderlite
from tests.architectures import MAKERS
from tests.support import assert_same, jit
from thunderlite import count_bytes
from thunderlite.counting.planned import PlannedRegion
from thunderlite.extend import FusionExecutor, OperatorExecutor
from thunderlite_triton.kernel import Kernel


def summary(report):
    return [(line.name, line.bytes) for line in report.kernels]


def generated(report):
    return [line.name for line in report.kernels if line.executor == "triton"]


@pytest.fixture
def x(device):
    return torch.rand(10, 10, device=device)


@pytest.mark.parametrize(
    ("fn", "total"),
    [
        (lambda a: a @ a, 800),
        (lambda a: a @ a.t(), 800),
        (lambda a: a[:5] @ a[5:].t(), 500),
        (lambda a: a[:5].cos() + a[5:], 600),
        (lambda a: a.add_(1), 400),
        (lambda a: a.cumsum_(0), 400),
        (lambda a: a[0].zero_(), 400),
        (lambda a: a.cos().sin().exp(), 800),
        (lambda a: torch.zeros_like(a), 400),
        (lambda a: a.t().unsqueeze(0).expand(3, 10, 10), 0),
        (lambda a: (torch.empty_like(a), a.new_empty(4), a.contiguous(), a.data), 0),
        (lambda a: a[:0].cos(), 0),
        (lambda a: a.sort(), 1600),
    ],
)
def test_whole_distinct_buffers_count(fn, total, x):
    assert count_bytes(fn, x).total == total
    assert count_bytes(jit(fn, executors=[]), x).total >= total


def test_an_expanded_input_counts_what_it_holds(x):
    assert count_bytes(torch.cos, x[0].expand(10, 10)).total == 440


def test_the_report(x):
    report = count_bytes(lambda a, w, fn: fn(a.cos() @ w, 1), x, x.clone(), fn=torch.sum)
    assert summary(report) == [("triton_cos", 800), ("mm", 1200), ("triton_sum", 440)]
    assert [line.executor for line in report.kernels] == ["triton", "torch", "triton"]
    first, product, _ = report.kernels
    assert [m.name for m in product.reads] == ["t0", "w"] and product.reads[0] is first.writes[0]
    assert str(report).splitlines()[0] == "  800  triton_cos  a: f32[10, 10] -> t0: f32[10, 10]"
    assert str(report).splitlines()[-1] == "2,440  bytes in 3 launches"


def test_scratch_counts(device):
    first, second = count_bytes(torch.sum, torch.ones(1 << 20, device=device)).kernels
    (scratch,) = first.writes
    assert second.reads == (scratch,)
    assert (first.bytes, second.bytes) == ((4 << 20) + scratch.bytes, scratch.bytes + 4)


def test_equal_regions_count_each_time_under_their_own_names(x):
    def fn(a):
        for _ in range(3):
            a = (a @ a).tanh()
        return a

    lines = count_bytes(fn, x).kernels
    assert [line.bytes for line in lines] == [800] * 6
    assert all(a.writes == b.reads for a, b in itertools.pairwise(lines))


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel"])
def test_the_kernels_are_those_that_run(name, device, monkeypatch):
    model, make_inputs = MAKERS[name]()
    model, ids = model.to(device).train(), make_inputs()["input_ids"].to(device)

    def step():
        model(input_ids=ids, labels=ids).loss.backward()

    counted = generated(count_bytes(step))
    launched, interpret = [], Kernel.interpret
    monkeypatch.setattr(
        Kernel, "interpret", lambda k, *args: launched.append(k.name) or interpret(k, *args)
    )
    jitted = jit(step, executors=["triton"])
    jitted()
    assert counted and set(counted) == {k.name for k in thunderlite.last_kernels(jitted)}
    assert device == "cuda" or counted == launched


def test_it_needs_no_gpu_no_interpreter_and_no_kernel():
    program = """
import sys, torch, thunderlite
fn = lambda a: (a.cos() @ a).softmax(1)
for given in (fn, thunderlite.jit(fn), thunderlite.jit(fn, executors=["triton"])):
    print(thunderlite.count_bytes(given, torch.ones(10, 10)).total)
print(thunderlite.count_bytes(lambda a: a.sin().cos() if a.sum() > 0 else a, torch.ones(9)).total)
from thunderlite_triton.kernel import Kernel
print(len(Kernel._known))
"""
    env = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    env["CUDA_VISIBLE_DEVICES"] = ""
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert done.stdout.split() == ["2800", "2800", "2800", "110", "0"], done.stderr


def test_nothing_is_computed_for_a_training_step(x, monkeypatch):
    def refuse(*args):
        raise AssertionError("something was computed")

    monkeypatch.setattr(PlannedRegion, "__call__", refuse)
    library = OperatorExecutor("library")
    library.register_operator("my_mm", fn=refuse, replaces=torch.ops.aten.mm.default)
    w = nn.Parameter(x.clone())

    def step(a):
        torch.mm(a, w).tanh().sum().backward()
        with torch.no_grad():
            w.sub_(w.grad)

    report = count_bytes(jit(step, executors=[library, "triton"]), x)
    assert [line for line in summary(report) if line[0] == "my_mm"] == [("my_mm", 1200)] * 2
    assert report.kernels[-1].bytes == 800


@pytest.mark.parametrize(("sign", "last"), [(1, ("triton_cos", 800)), (-1, ("mm", 800))])
def test_a_branch_counts_the_way_that_the_data_takes(sign, last, x):
    report = count_bytes(lambda a: a.cos() if a.sum() > 0 else a @ a, sign * x)
    assert [line.bytes for line in report.kernels] == [401, 1, 800]
    assert summary(report)[-1] == last


def test_sizes_that_depend_on_data(device):
    report = count_bytes(lambda a: a.nonzero() * 2, torch.arange(4.0, device=device))
    assert summary(report) == [("nonzero", 16 + 24), ("triton_mul", 48)]


@pytest.mark.parametrize(("sign", "last"), [(1, "triton_cos"), (-1, "triton_sin")])
def test_a_branch_on_a_gradient(sign, last, x):
    def fn(a):
        (grad,) = torch.autograd.grad((a * a).sum(), a)
        return grad.cos() if grad.sum() > 0 else grad.sin()

    assert generated(count_bytes(fn, (sign * x).requires_grad_()))[-1] == last


def test_a_custom_backward_counts(x):
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a):
            return a * 2

        @staticmethod
        def backward(ctx, grad):
            return grad @ grad

    report = count_bytes(lambda a: Reversed.apply(a).cos().sum().backward(), x.requires_grad_())
    assert ("mm", 800) in summary(report)


def test_a_checkpoint_counts_its_work_twice(x):
    def products(wrap):
        report = count_bytes(lambda a: wrap(block, a).sum().backward(), x.requires_grad_())
        return [line.name for line in report.kernels].count("mm")

    def block(a):
        return F.dropout(a @ a).sin()

    assert products(lambda f, a: f(a)) == 3
    assert products(lambda f, a: checkpoint(f, a, use_reentrant=False)) == 4


@pytest.mark.parametrize("branches", [False, True])
@pytest.mark.parametrize("has_stepped", [False, True])
def test_it_changes_nothing(branches, has_stepped, x, device):
    model = nn.Sequential(nn.Linear(10, 10), nn.BatchNorm1d(10), nn.Dropout()).to(device)
    optimizer, log, seen = torch.optim.AdamW(model.parameters()), [], []
    model[0].weight.register_hook(seen.append)

    def step(a):
        a.mul_(2 + random.random())
        loss = model(a).square().mean()
        loss.backward()
        optimizer.step()
        if branches and model[0].weight.sum() < 1e9:
            a.add_(torch.poisson(a.abs()))
        log.append(len(log))

    def state():
        tensors = [x, *model.parameters(), *model.buffers()]
        grads = [p.grad for p in model.parameters()]
        generators = random.getstate(), torch.get_rng_state()
        rest = optimizer.state_dict(), log, len(seen), [t._version for t in tensors]
        return copy.deepcopy(([t.detach() for t in tensors], grads, generators, rest))

    if has_stepped:
        step(x)
    before = state()
    assert count_bytes(step, x).total > 0
    assert_same(state(), before, rtol=0, atol=0)
    step(x)
    assert len(seen) == 1 + has_stepped


def test_a_graph_from_before_the_call_stays_usable(x):
    y = x.requires_grad_().sin()
    report = count_bytes(lambda a, b: torch.autograd.grad(b.exp().sum(), a), x, y)
    assert ("cos", 800) in summary(report)
    y.sum().backward()
    assert_same(x.grad, x.detach().cos())


def test_a_new_leaf_is_given_back(x):
    assert count_bytes(lambda a: a.requires_grad_().cos().sum().backward(), x).total > 0
    assert not x.requires_grad and x.grad is None


def test_what_is_jitted_keeps_its_options_and_its_cache(x, device):
    class Seen(thunderlite.Transform):
        calls = 0

        def transform_trace_post_optimization(self, computation_trace, **kwargs):
            self.calls += 1
            return computation_trace

    model = nn.Sequential(nn.ReLU(), nn.Tanh())
    jitted = jit(model, executors=[], transforms=[seen := Seen()])
    jitted(x)
    traces = thunderlite.last_traces(jitted)
    for fn in (jitted, jitted.forward):
        assert summary(count_bytes(fn, x[:5])) == [("relu", 400), ("tanh", 400)]
    assert seen.calls == 3
    assert (thunderlite.cache_hits(jitted), thunderlite.cache_misses(jitted)) == (0, 1)
    assert list(map(id, thunderlite.last_traces(jitted))) == list(map(id, traces))
    assert count_bytes(model, x).total == 800


def test_a_jitted_method(x):
    class Scaler:
        scale = 2

        @thunderlite.jit(executors=[])
        def apply(self, a):
            return a * self.scale + 1

    assert summary(count_bytes(Scaler().apply, x)) == [("mul", 800), ("add", 800)]


def test_a_region_of_another_executor_is_one_launch(x):
    class Whole(FusionExecutor):
        def can_fuse(self, bsym):
            return True

        def compile(self, region):
            raise AssertionError("it was compiled")

    jitted = jit(lambda a: (a @ a).cos(), executors=[Whole("whole")])
    assert summary(count_bytes(jitted, x)) == [("whole", 800)]


def test_what_cant_be_captured_raises(x):
    with pytest.raises(thunderlite.CaptureError, match=r"test_count_bytes\.py"):
        count_bytes(lambda a: a.cpu().numpy().argsort(), x)


def test_an_operator_that_fails_raises_its_error_and_leaves_no_mark(x):
    before = x.clone()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        count_bytes(lambda a: a.add_(1) @ a[:3], x)
    assert torch.equal(x, before)


def test_it_takes_only_callables():
    with pytest.raises(TypeError, match="a function or a module"):
        count_bytes(3)
