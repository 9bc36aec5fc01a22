"""Operator executors replace Python functions and methods."""

import copy
import functools
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunderlite
from tests.extend.checking import Counting, check_gradients, executors_of, leaves
from tests.support import agree, assert_same, check, jit, names
from thunderlite.extend import OperatorExecutor

pytestmark = pytest.mark.filterwarnings("error::thunderlite.FallbackWarning")


def scaled(x, scale=2.0, *, shift=1):
    return x.sin() * scale + shift


def in_numpy(x):
    return torch.from_numpy(np.tanh(x.detach().numpy()))


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.randn(4)), 1e-3

    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)


def fused_norm(self, x):
    return F.rms_norm(x, x.shape[-1:], self.weight, self.eps)


def twice(fn, device="cpu"):
    norm = Norm().to(device)
    return [fn(norm, torch.randn(2, 4).to(device)) for _ in range(2)], norm.weight


@pytest.mark.parametrize(
    "mine",
    [
        lambda x, scale, shift: x.sin() * scale + shift,
        lambda t, k, /, shift: t.sin() * k + shift,
        lambda t, scale=-1, block=128, shift=-1: t.sin() * scale + shift * block / 128,
        lambda *args, **kwargs: scaled(*args, **kwargs),
    ],
)
def test_keywords_and_defaults(mine):
    def fn(x):
        return scaled(x), scaled(x, 3), scaled(shift=x, x=x + 1), scaled(x, scale=4, shift=5)

    executor = Counting(scaled, mine, checker=lambda t, k: t.ndim == 1 and k > 0, name="a")
    with pytest.raises(thunderlite.CaptureError, match="unexpected keyword argument 'shift'"):
        jit(fn, executors=[executor])(torch.randn(3))
    executor = Counting(scaled, mine, checker=lambda t, k, **_: t.ndim == 1 and k > 0)
    check(fn, torch.randn(3), executors=[executor])
    assert executor.calls == 8


def test_keywords_and_defaults_of_torch():
    def fn(x):
        return F.linear(weight=x, input=x + 1), F.linear(x, x, bias=x[0])

    executor = Counting(F.linear, lambda a, w, b: a @ w.T + (0 if b is None else b))
    check(fn, torch.randn(3, 3), executors=[executor])
    assert executor.calls == 4


@pytest.mark.parametrize(
    "original",
    [
        lambda x: (x.sin(), [x.argmax(), None], 3),
        lambda x: {"b": x.sin(), "a": x.cos().t()},
        lambda x: (x, x * 2, x.t()),
        lambda x: x.exp().chunk(2, -1),
        lambda x: x.sum(0).expand(4, 4),
        lambda x: x.max(0),
    ],
)
def test_several_results(original, device):
    executor, x = Counting(original), torch.randn(4, 4, device=device)
    check(lambda x: original(x + 1), x, executors=[executor, "triton"])
    assert executor.calls == 2


def test_a_method_is_replaced_for_every_instance_and_sees_changes():
    model, x = nn.Sequential(Norm(), Norm()), torch.randn(2, 4)
    executor = Counting(Norm.forward, fused_norm, checker=lambda self, x: self.eps < 1)
    jitted = jit(model, executors=[executor], dynamic=False)
    for eps, count in ((1e-3, 2), (0.5, 2), (2.0, 1), (0.1, 2), (0.2, 2), (3.0, 1)):
        executor.calls, model[0].eps = 0, eps
        model[1].weight = nn.Parameter(torch.randn(4))
        assert_same(jitted(x), model(x))
        assert executor.calls == count


def test_what_only_a_checker_reads_is_guarded():
    norm, x = Norm(), torch.randn(2, 4)

    def checker(self, x):
        return isinstance(self, Norm) and self.weight.is_contiguous() and not self.training

    jitted = jit(norm, executors=[Counting(Norm.forward, fused_norm, checker=checker)])
    for training in (False, True, False):
        assert_same(jitted.train(training)(x), norm(x))
        assert ("mine" in executors_of(jitted)) != training


def test_a_bound_method_is_replaced_for_its_instance_alone():
    first, second, x = Norm(), Norm(), torch.randn(2, 4)
    executor = Counting(second.forward, lambda x: fused_norm(second, x))
    jitted = jit(lambda module, x: module(x), executors=[executor])
    for module, calls in ((first, 0), (second, 1), (first, 1), (second, 2)):
        assert_same(jitted(module, x), module(x))
        assert executor.calls == calls


def test_a_weight_that_the_call_has_changed(device):
    def fn(norm, x):
        with torch.no_grad():
            norm.weight.mul_(2)
            y = norm(x)
            norm.weight.add_(1)
        return y

    executor = Counting(Norm.forward, fused_norm)
    agree(lambda wrap: twice(wrap(fn), device), executors=[executor, "triton"])
    assert executor.calls == 2


def test_a_tensor_from_a_closure():
    (weight,) = leaves(3)

    def original(x):
        return x.sin() * weight

    executor = Counting(original)
    check_gradients(lambda x: original(x) + 1, leaves(3), [executor], [weight])
    assert executor.calls == 1


def test_llama(device):
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.models.llama import modeling_llama as llama

    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 8, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes)).to(device)

    def norm(self, x):
        return F.rms_norm(x, x.shape[-1:], self.weight, self.variance_epsilon)

    def rotary(q, k, cos, sin, unsqueeze_dim):
        cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
        return [(x * cos + llama.rotate_half(x) * sin).contiguous() for x in (q, k)]

    def rotary_backward(grads, q, k, cos, sin, unsqueeze_dim):
        return rotary(*grads, cos, -sin, unsqueeze_dim)

    norms = Counting(llama.LlamaRMSNorm.forward, norm, name="norms")
    rotaries = Counting(llama.apply_rotary_pos_emb, rotary, rotary_backward)
    ids = torch.randint(8, (2, 5), device=device)
    check_gradients(lambda i: model(i).logits, [ids], [norms, rotaries], [*model.parameters()])
    assert (norms.calls, rotaries.calls, rotaries.backward_calls) == (3, 1, 1)


def test_a_function_that_writes(device):
    def update(cache, values, at):
        cache[at].add_(values)

    def fn(cache, x):
        before = cache * 2
        update(cache.mul_(3), x, 1)
        return before, cache + 1

    executor, cache = Counting(update), torch.randn(3, 2, device=device)
    check(fn, cache, torch.randn(2, device=device), executors=[executor, "triton"])
    assert executor.calls == 2


def test_run_time_sizes_and_numbers():
    executor = Counting(scaled)
    jitted = jit(lambda x, k: scaled(x[x > 0], k).sum(), executors=[executor])
    for count in range(2, 8):
        x = (torch.arange(8.0) - 7.5 + count).requires_grad_()
        results = jitted(x, count / 2), scaled(x[x > 0], count / 2).sum()
        assert_same(*((y, torch.autograd.grad(y, x)) for y in results))
    assert executor.calls == 6 and thunderlite.cache_hits(jitted) >= 2


def test_priority(device):
    def outer(x):
        return scaled(x).cos()

    def winners(*order):
        known = {"outer": Counting(outer, name="outer"), "inner": Counting(scaled, name="inner")}
        known |= {"sin": Counting(torch.ops.aten.sin, name="sin"), "triton": "triton"}
        known["never"] = Counting(outer, name="never", checker=lambda x: False)
        jitted = check(outer, torch.randn(3, device=device), executors=[known[n] for n in order])
        return set(executors_of(jitted)) - {"torch"}

    assert winners("never", "outer", "inner", "sin", "triton") == {"outer"}
    assert winners("inner", "outer") == {"inner"}
    assert winners("sin", "outer") == {"sin"}
    assert winners("triton", "outer", "inner") == {"triton"}


def test_a_fuser_that_comes_first_leaves_a_function_that_it_cannot_take_whole(device):
    def original(x):
        return (x @ x).sin()

    jitted = check(
        original, torch.randn(3, 3, device=device), executors=["triton", Counting(original)]
    )
    assert executors_of(jitted) == ["mine"]


def branching(x, log):
    return x.sin() if x.sum() > 0 else x.cos()


def logging(x, log):
    log.append(len(log))
    return x.sin()


def overlapping(x, log):
    return (y := x.sin()), y[:1]


@pytest.mark.parametrize(
    "original, cause",
    [(branching, "values of a tensor"), (logging, "effects"), (overlapping, "share memory")],
)
def test_a_call_that_is_no_single_statement_stays_and_says_why(original, cause):
    executor = Counting(original)
    with pytest.warns(thunderlite.FallbackWarning, match=f"(?s)'my_op'.*{cause}.*{__file__}"):
        check(lambda x, log: original(x, log), torch.randn(3), [], executors=[executor])
        check(lambda x: (original(x, log := []), log), torch.randn(3), executors=[executor])
    assert executor.calls == 0


def test_an_attribute_that_the_call_has_set_is_not_read_stale():
    def fn(norm, x):
        norm.eps += 1
        return norm(x)

    with pytest.warns(thunderlite.FallbackWarning, match="may read 'eps'"):
        agree(lambda wrap: twice(wrap(fn)), executors=[Counting(Norm.forward, fused_norm)])


def test_weights_that_the_call_has_swapped():
    norm, x, weight = Norm(), torch.randn(2, 4), torch.randn(4)

    def apply(x):
        return norm(x)

    def fn(x, weight):
        old, norm._parameters["weight"] = norm.weight, weight
        y = apply(x)
        norm._parameters["weight"] = old
        return y

    executor = OperatorExecutor("mine")
    executor.register_operator("my_norm", fn=fused_norm, replaces=Norm.forward)
    executor.register_operator("my_apply", fn=apply, replaces=apply)
    with pytest.warns(thunderlite.FallbackWarning, match="that is no argument"):
        jitted = check(fn, x, weight, executors=[executor])
    assert names(thunderlite.last_traces(jitted)[-1]) == ["my_norm"]


@pytest.mark.parametrize("meta", [torch.empty_like, lambda x: x, lambda x: x.new_zeros(x.shape)])
@pytest.mark.parametrize("original", [in_numpy, functools.partial(in_numpy)])
def test_meta_stands_in_for_what_cannot_be_captured(original, meta):
    def fn(x):
        return original(x).add_(1), original(torch.ones(2)).sum().item()

    executor = Counting(original, meta=meta)
    check(fn, torch.randn(3), executors=[executor])
    assert executor.calls == 4


def test_meta_declares_a_write(device):
    def double(x):
        x.data.copy_(torch.from_numpy(x.cpu().numpy() * 2))

    def fn(x):
        y = x + 1
        double(y)
        double(x)
        return y * x

    executor = Counting(double, meta=lambda x: (x.zero_(), None)[1])
    check(fn, torch.randn(3, device=device), executors=[executor, "triton"])


def test_the_program_can_catch_what_a_function_with_meta_raises():
    def refusing(x):
        if x.numpy().min() < 0:
            raise ValueError
        return x * 2

    def fn(x):
        try:
            return refusing(x)
        except ValueError:
            return x + 1

    jitted = jit(fn, executors=[Counting(refusing, meta=torch.empty_like)])
    assert [jitted(torch.tensor(value)) for value in (3.0, -3.0, 4.0)] == [6, -2, 8]


def test_a_faulty_meta_is_named():
    executor = Counting(in_numpy, meta=lambda x: x.shape[5])
    with pytest.raises(thunderlite.CaptureError, match=r"meta function of 'my_op'.*IndexError"):
        jit(lambda x: in_numpy(x), executors=[executor])(torch.randn(3))


def test_copies_and_counts():
    executor, x = OperatorExecutor("mine"), torch.randn(2, 4)
    executor.register_operator("my_norm", fn=fused_norm, replaces=Norm.forward)
    jitted = jit(Norm().requires_grad_(False), executors=[executor])
    for other in (copy.deepcopy(jitted), pickle.loads(pickle.dumps(jitted))):
        assert_same(other(x), jitted(x))
        assert executors_of(other) == ["mine"]
    (line,) = thunderlite.count_bytes(jitted, x).kernels
    assert (line.name, line.bytes) == ("my_norm", 80)
