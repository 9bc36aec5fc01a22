"""The gradients of PyTorch's own samples of its operators, in float32."""

import random
import warnings

import pytest
import torch

import thunderlite
from tests.capture.test_opinfo import OPERATORS, label, unseeded
from tests.support import FULL, jit
from thunderlite.ir import trees, verify

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DIFFERENTIABLE = [
    op
    for op in OPERATORS
    if op.supports_autograd and torch.float32 in op.supported_backward_dtypes(DEVICE)
]
# These raise CaptureError. No other operator may, and none may be wrong.
REFUSED = dict.fromkeys(["to_sparse", "sparse.sampled_addmm", "sparse.mm.reduce"], "sparse")
# The gradient of a value that is a tensor sums over the distinct indices.
REFUSED["index_fill"] = "_unique"
# PyTorch's own metadata function for its backward raises.
REFUSED["torch.ops.aten._efficient_attention_forward"] = "can't be traced"
# The gradient of its weights is a difference of large sums, of which float32 keeps only rounding.
IN_FLOAT64 = {"cov"}


def gradients(fn, sample):
    arguments = (sample.input, *sample.args), sample.kwargs
    leaves = [x for x in trees.leaves(arguments) if torch.is_tensor(x) and x.requires_grad]
    torch.manual_seed(0)
    # It leaves out what has no well-defined gradient, such as the phase of an eigenvector.
    result = sample.output_process_fn_grad(fn(*arguments[0], **arguments[1]))
    results = [x for x in trees.leaves(result) if torch.is_tensor(x)]
    outputs = [t for t in results if t.requires_grad]
    flags = [t.requires_grad for t in results]
    if not outputs:
        return flags, []
    torch.manual_seed(1)
    cotangents = [torch.randn(t.shape, dtype=t.dtype).to(t.device) for t in outputs]
    return flags, torch.autograd.grad(outputs, leaves, cotangents, allow_unused=True)


def compare(op, executor):
    fn = unseeded(op)
    dtype = torch.float64 if op.name in IN_FLOAT64 else torch.float32
    # For a plain "cuda", PyTorch adds samples that its own kernels refuse.
    samples = list(
        op.sample_inputs("cuda:0" if DEVICE == "cuda" else DEVICE, dtype, requires_grad=True)
    )
    compared = 0
    for sample in random.Random(0).sample(samples, min(len(samples), 10 if FULL else 2)):
        jitted = jit(fn, executors=[executor])
        try:
            want = gradients(fn, sample)
        except RuntimeError:
            with pytest.raises(RuntimeError):
                gradients(jitted, sample)
            continue
        got, compared = gradients(jitted, sample), compared + 1
        traces = thunderlite.last_traces(jitted)
        if any(b.sym.name == "draw_seeds" for trace in traces for b in trace.bound_symbols):
            # Fused kernels draw other numbers than eager. `test_saving.py` checks their masks.
            assert got[0] == want[0]
            continue
        torch.testing.assert_close(got, want, equal_nan=True, rtol=1e-4, atol=1e-4)
        for trace in (*traces, *thunderlite.last_backward_traces(jitted)):
            verify(trace)
    assert compared


@pytest.mark.parametrize(
    "op, executor",
    [(op, "torch") for op in DIFFERENTIABLE[:: 1 if FULL else 4]]
    + [(op, "triton") for op in DIFFERENTIABLE[:: 1 if FULL else 9]],
    ids=lambda x: x if isinstance(x, str) else label(x),
)
def test_matches_eager(op, executor):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if label(op) in REFUSED:
            with pytest.raises(thunderlite.CaptureError, match=REFUSED[label(op)]):
                compare(op, executor)
        else:
            compare(op, executor)


def test_few_operators_are_refused():
    assert len(REFUSED) <= 0.015 * len(DIFFERENTIABLE)
