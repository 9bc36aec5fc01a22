"""PyTorch's own samples of its operators, captured whole, in float32."""

import copy
import random
import warnings

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

import thunderlite
from tests.support import FULL, jit, verify_all
from thunderlite.ir import sizes, trees

# These raise CaptureError. No other operator may, and none may be wrong.
REFUSED = dict.fromkeys(["to_sparse", "sparse.sampled_addmm", "sparse.mm.reduce"], "sparse")
# Their values are whatever the memory held.
UNINITIALIZED = {
    "empty",
    "empty_like",
    "empty_strided",
    "empty_permuted",
    "new_empty",
    "new_empty_strided",
}
# With no dropout, it never writes the seed and the offset that it returns.
UNINITIALIZED_BUT_THE_FIRST = {"torch.ops.aten._efficient_attention_forward"}
NEED_THEIR_LAYOUT = {
    *("view", "view_as", "view_copy", "view_as_complex", "resize_", "resize_as_"),
    # Its kernel takes the last stride to be 1, and otherwise reads past the tensor.
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu",
}

OPERATORS = [
    op
    for op in op_db
    if torch.float32 in op.supported_dtypes("cuda" if torch.cuda.is_available() else "cpu")
    and "jiterator" not in op.name
]


def label(op):
    return f"{op.name}.{op.variant_test_name}".strip(".")


def unseeded(op):
    """Random operators come wrapped in code that seeds the generator, as the test does too."""
    fn = op.get_op()
    if "wrapper_set_seed" not in getattr(getattr(fn, "__code__", None), "co_names", ()):
        return fn
    names = {**fn.__globals__, "wrapper_set_seed": lambda fn, *args, **kwargs: fn(*args, **kwargs)}
    return type(fn)(fn.__code__, names, None, fn.__defaults__, fn.__closure__)


def run(fn, sample):
    args, kwargs = (sample.input, *sample.args), sample.kwargs
    leaves, spec = trees.flatten((args, kwargs))
    args, kwargs = spec.unflatten(
        copy.deepcopy(x) if getattr(x, "layout", None) is torch.strided else x for x in leaves
    )
    torch.manual_seed(0)
    return fn(*args, **kwargs), [x for x in trees.leaves((args, kwargs)) if torch.is_tensor(x)]


def transposed(x):
    """The same values, with the order of the dimensions in memory reversed."""
    if not torch.is_tensor(x) or x.layout != torch.strided:
        return x
    order = list(reversed(range(x.ndim)))
    return x.permute(order).contiguous().permute(order)


def strides_that_count(shape, strides):
    return [step for size, step in zip(shape, strides) if size != 1 and 0 not in shape]


def compare(op, device):
    fn = unseeded(op)
    samples = list(op.sample_inputs(device, torch.float32))
    samples = random.Random(0).sample(samples, min(len(samples), 20 if FULL else 2))
    for sample in samples + [
        s.transform(transposed)
        for s in samples[:4]
        if "as_strided" not in op.name and op.name not in NEED_THEIR_LAYOUT
    ]:
        jitted = jit(fn, executors=[])
        try:
            want = run(fn, sample)
        except RuntimeError:
            # Eager refuses a few samples when they are transposed or on a GPU, and so must we.
            with pytest.raises((RuntimeError, thunderlite.CaptureError)) as refusal:
                run(jitted, sample)
            if refusal.type is thunderlite.CaptureError:
                raise refusal.value from None
            continue
        for _ in range(2):
            got = run(jitted, sample)
            assert type(got[0]) is type(want[0])
            if op.name in UNINITIALIZED:
                assert (got[0].shape, got[0].stride()) == (want[0].shape, want[0].stride())
            elif op.name in UNINITIALIZED_BUT_THE_FIRST:
                torch.testing.assert_close(got[0][0], want[0][0])
            else:
                torch.testing.assert_close(got, want, equal_nan=True)
        verify_all(jitted)
        assert thunderlite.cache_misses(jitted) == 1
        # Kernels rely on the recorded metadata of what PyTorch computes.
        recorded = thunderlite.last_traces(jitted)[-1].outputs
        results = [x for x in trees.leaves(got[0]) if torch.is_tensor(x)]
        for proxy, result in zip(recorded, results) if len(recorded) == len(results) else ():
            assert proxy.dtype == result.dtype
            shape, strides = (tuple(map(sizes.hint, part)) for part in proxy.meta[:2])
            assert shape == result.shape
            assert strides_that_count(shape, strides) == strides_that_count(shape, result.stride())


@pytest.mark.parametrize("op", OPERATORS if FULL else OPERATORS[::3], ids=label)
def test_matches_eager(op, device):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if label(op) in REFUSED:
            with pytest.raises(thunderlite.CaptureError, match=REFUSED[label(op)]):
                compare(op, device)
        else:
            compare(op, device)


def test_few_operators_are_refused():
    assert len(REFUSED) <= 0.015 * len(OPERATORS)
