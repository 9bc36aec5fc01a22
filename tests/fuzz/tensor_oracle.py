"""Compares all that a caller can see of a jitted tensor program with eager."""

import contextlib
import math
import re
import warnings
from typing import NamedTuple

import torch

import thunderlite
from tests.fuzz.rounding import OtherRounding
from tests.triton_executor.checking import significant_strides
from thunderlite.api import dispatcher_of
from thunderlite.errors import FallbackWarning

# A float may be this many times as far from eager's as other rounding takes it, in so many tries.
SPREADS, TRIES = 4, 100
# See "What falls back" in docs/training.md. Eager's `lt_` resizes where `add_` would raise.
REFUSALS = "(takes|gets) a gradient in place|grows in place|changed through another|multiple views"
BACKWARD = "the exception of the backward"
CHANGED = "modified by an inplace operation"


def is_left_open(error):
    """On a GPU, as in generated kernels, these errors are device asserts or give any value."""
    return bool(
        re.search("ZeroDivision|out of (DATA )?bounds|index out of range|Class v", str(error))
    )


class Inputs:
    """Makes the same tensors for the same seed, each inside a larger buffer."""

    def __init__(self, device, seed):
        self.device, self.generator = device, torch.Generator().manual_seed(seed)
        self.buffers, self.leaves = [], []

    def values(self, count, dtype, kind=None):
        if dtype.is_floating_point and kind != "whole":
            values = torch.randn(count, dtype=torch.float64, generator=self.generator)
        else:
            low, high = (0, 2) if dtype == torch.bool else (-3, 4) if kind else (-20, 21)
            values = torch.randint(low, high, (count,), generator=self.generator)
        if kind == "edges" and dtype != torch.bool:
            if dtype.is_floating_point:
                edges = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 30.0]
            else:
                edges = [
                    torch.iinfo(dtype).min,
                    torch.iinfo(dtype).max,
                    0,
                    torch.iinfo(dtype).max // 2,
                ]
            picks = torch.randint(3 * len(edges), (count,), generator=self.generator)
            edge = torch.tensor(edges, dtype=values.dtype)[picks % len(edges)]
            values = torch.where(picks < len(edges), edge, values)
        return values.to(dtype).to(self.device)

    def __call__(self, shape, dtype, values=None, layout=None, offset=0, grad=None):
        inner_first = list(range(len(shape)))[:: 1 if layout == "reversed" else -1]
        if layout == "rotated":
            inner_first = inner_first[1:] + inner_first[:1]
        strides, step = [0] * len(shape), 2 if layout == "stepped" else 1
        for dim in inner_first[layout == "expanded" :]:
            strides[dim] = step
            step *= max(shape[dim], 1) + (layout == "padded")
        buffer = self.values(offset + step + 2, dtype, values)
        if grad == "history":
            self.leaves.append(buffer.requires_grad_())
            buffer = buffer.clone()
        self.buffers.append(buffer)
        x = buffer.as_strided(shape, strides, offset)
        if grad == "leaf":
            self.leaves.append(x := x.detach().requires_grad_())
        return x if grad else x.detach()


class Outcome(NamedTuple):
    facts: dict
    tensors: dict
    error: Exception | None


def layout_facts(tensors):
    """Also which is which, and where each lies in the memory of the first that shares it."""
    facts, objects, storages = {}, {}, {}
    for name, x in tensors.items():
        facts[f"the dtype of {name}"] = x.dtype
        facts[f"the shape of {name}"] = tuple(x.shape)
        facts[f"the strides of {name}"] = significant_strides(x)
        facts[f"whether {name} requires gradients"] = x.requires_grad
        facts[f"the first that is {name}"] = objects.setdefault(id(x), name)
        if x.numel():
            first = storages.setdefault(x.untyped_storage().data_ptr(), name)
            offset = x.storage_offset() - tensors[first].storage_offset()
            facts[f"the memory of {name}"] = first, offset
    return facts


def observe(fn, inputs, sizes, device, seed):
    """One call on new inputs, and a backward from most results that have a history."""
    made, results, error = Inputs(device, seed), [], None
    args = inputs(made, *sizes)
    try:
        results = fn(*args)
    except thunderlite.CaptureError:
        raise
    except Exception as raised:
        error = raised
    tensors = {f"argument {i}": x for i, x in enumerate(args)}
    tensors |= {f"result {i}": x for i, x in enumerate(results)}
    facts = {"the exception": type(error), **layout_facts(tensors)}
    tensors |= {f"buffer {i}": x for i, x in enumerate(made.buffers)}
    roots = [x for x in (*results, *args) if x.requires_grad]
    if roots and error is None:
        roots = [x for i, x in enumerate(roots) if i % 4 != 2]
        cotangents = [made.values(x.numel(), x.dtype).view(x.shape) for x in roots]
        try:
            torch.autograd.backward(roots, cotangents)
        except Exception as raised:
            error = raised
        # That of a changed saved tensor is a subclass.
        facts[BACKWARD] = error and isinstance(error, RuntimeError)
        if error is None:
            grads = {f"gradient {i}": x.grad for i, x in enumerate(made.leaves)}
            facts["the missing gradients"] = [name for name in grads if grads[name] is None]
            tensors |= {name: grad for name, grad in grads.items() if grad is not None}
    return Outcome(facts, {name: x.detach() for name, x in tensors.items()}, error)


def differs(x, y):
    return (x != y) & ~(x.isnan() & y.isnan())


def is_within_spread(got, want, other):
    """Where `other`, which is as right as `want`, makes room for `got`."""
    if not want.is_floating_point():
        return other != want
    got, want, other = got.double(), want.double(), other.double()
    is_unstable = differs(other, want) & ~(other.isfinite() & want.isfinite())
    room = SPREADS * (other - want).abs()
    is_near_pole = (want.abs() > 100) & (room > want.abs())
    return is_unstable | is_near_pole | ((got - want).abs() <= room)


def compare(got, want, eager, may_race):
    """`eager(seed)` observes the call again with other rounding, and also returns the mode."""
    wrong_facts = [key for key, fact in want.facts.items() if got.facts.get(key) != fact]
    wrong = {}
    if not wrong_facts:
        pairs = ((name, got.tensors[name], x) for name, x in want.tensors.items())
        wrong = {name: differs(x, y) for name, x, y in pairs if not torch.equal(x, y)}
    for attempt in range(TRIES + 1):
        wrong = {name: mask for name, mask in wrong.items() if mask.any()}
        if not wrong and not wrong_facts:
            return
        if attempt == TRIES:
            break
        other, mode = eager(attempt)
        # Under a mode, a `_foreach` operator's writes don't count as changes to saved tensors.
        is_same_way = all(other.facts.get(k) == v for k, v in want.facts.items() if k != BACKWARD)
        # Rounding may decide a branch or the size of a selection.
        if (not is_same_way and mode.has_read_values) or (mode.has_raced and may_race):
            return
        if wrong_facts and not mode.has_read_values:
            break
        assert is_same_way, f"Other rounding has changed eager: {other.error!r}"
        for name, mask in wrong.items():
            mask &= ~is_within_spread(*(outcome.tensors[name] for outcome in (got, want, other)))
    for key in wrong_facts:
        errors = "".join(f"\n{o.error!r}"[:400] for o in (got, want) if o.error)
        message = f"{key} is {got.facts.get(key)}, and in eager {want.facts[key]}{errors}"
        raise AssertionError(message) from got.error
    for name, mask in wrong.items():
        place = tuple(mask.nonzero()[0].tolist())
        ours, theirs = got.tensors[name][place].item(), want.tensors[name][place].item()
        raise AssertionError(
            f"{name} differs in {int(mask.sum())} of {mask.numel()} elements. "
            f"At {place} it is {ours}, and in eager {theirs}"
        )


def only_one_sees_a_change(jitted, raising, other):
    """A segment can't know that a later one changes a saved tensor. See docs/training.md."""
    is_changed = other.error is None and CHANGED in str(raising.error)
    return is_changed and len(dispatcher_of(jitted).last) > 1


def saving_copies():
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x)


def check(fn, inputs, calls, device="cpu", **options):
    """Returns "refused", "raised", "kernels" or "compiled". `calls` has the sizes of each call."""
    jitted, pending, launched = thunderlite.jit(fn, fullgraph=True, **options), [], False
    with warnings.catch_warnings(action="ignore"):
        # Even with `fullgraph`, a kernel for new sizes that fails gives way to PyTorch.
        warnings.simplefilter("error", FallbackWarning)
        for seed, sizes in enumerate(calls):
            # On the CPU first, since what raises there may be a device assert on a GPU.
            want = observe(fn, inputs, sizes, "cpu", seed)
            if is_left_open(want.error) or (want.error and device != "cpu"):
                continue
            if device != "cpu":
                want = observe(fn, inputs, sizes, device, seed)
            try:
                got = observe(jitted, inputs, sizes, device, seed)
            except thunderlite.CaptureError as error:
                # A backward that raises in eager can't be traced either.
                is_untraceable = want.facts.get(BACKWARD) and "can't be traced" in str(error)
                if is_untraceable or re.search(REFUSALS, str(error)):
                    return "refused"
                raise
            # Only one error of eager's backward is a promise. Others are gaps in its formulas.
            if want.facts.get(BACKWARD) and CHANGED not in str(want.error):
                continue
            if only_one_sees_a_change(jitted, raising=got, other=want):
                return "refused"
            saving = contextlib.nullcontext
            if only_one_sees_a_change(jitted, raising=want, other=got):
                # Ours computes it again, so the gradients must be those of the old values.
                saving = saving_copies
                with saving():
                    want = observe(fn, inputs, sizes, device, seed)
            launched |= got.error is None and bool(thunderlite.last_kernels(jitted))
            pending.append((got, want, sizes, seed, saving))
        # Only now, so that a call which spoils an earlier one's results shows.
        for got, want, sizes, seed, saving in pending:

            def eager(attempt, sizes=sizes, seed=seed, saving=saving):
                with OtherRounding(attempt) as mode, saving():
                    return observe(fn, inputs, sizes, device, seed), mode

            compare(got, want, eager, may_race=device != "cpu")
    if not pending:
        return "refused"
    if all(want.error for _, want, *_ in pending):
        return "raised"
    return "kernels" if launched else "compiled"
