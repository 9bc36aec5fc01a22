"""The operators of forward and backward passes against eager, on PyTorch's OpInfo samples."""

import itertools
import random
import warnings

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

from tests.ops.test_opinfo import Calls, check_operator
from tests.support import FULL
from thunderlite.ir import trees
from thunderlite.ops import dtypes

# An OpInfo, and the operators that must be lowered for some of its samples.
REACHES = {
    **{
        name: [f"{name}_backward"]
        for name in ("tanh", "sigmoid", "silu", "gelu", "threshold", "hardtanh", "leaky_relu")
        + ("elu", "softplus", "hardswish", "hardsigmoid", "mish", "glu", "hardshrink", "select")
    },
    **{
        name: [name, f"{name}_backward"]
        for name in ("mse_loss", "huber_loss", "smooth_l1_loss", "binary_cross_entropy")
        + ("softshrink", "avg_pool2d", "native_layer_norm")
    },
    "selu": ["elu_backward"],
    "prelu": ["_prelu_kernel_backward"],
    "logsigmoid": ["log_sigmoid_forward", "log_sigmoid_backward"],
    "softmax": ["_softmax_backward_data"],
    "log_softmax": ["_log_softmax_backward_data"],
    "group_norm": ["native_group_norm_backward"],
    "native_batch_norm": ["native_batch_norm_backward"],
    "nll_loss": ["nll_loss_forward", "nll_loss_backward"],
    "cross_entropy": ["nll_loss2d_forward", "nll_loss2d_backward"],
    "binary_cross_entropy_with_logits": ["binary_cross_entropy_with_logits"],
    "max_pool2d": ["max_pool2d_with_indices", "max_pool2d_with_indices_backward"],
    "adaptive_avg_pool2d": ["_adaptive_avg_pool2d", "_adaptive_avg_pool2d_backward"],
    "narrow": ["slice_backward"],
    "slice_scatter": ["slice_scatter"],
    "select_scatter": ["select_scatter"],
}
INFOS = {i.name.removeprefix("nn.functional."): i for i in op_db if not i.variant_test_name}


def dispatched(info, sample):
    with Calls() as calls:
        results = trees.leaves(info(sample.input, *sample.args, **sample.kwargs))
        if results := [t for t in results if t.requires_grad]:
            torch.autograd.backward(results, list(map(torch.randn_like, results)))
    return calls.seen


@pytest.mark.parametrize("name", REACHES)
def test_forward_and_backward_match_eager(name, device):
    info, choose = INFOS[name], random.Random(name)
    supported = [d for d in dtypes.FLOATS if d in info.supported_backward_dtypes(device)]
    for dtype in supported if FULL else {torch.float32, choose.choice(supported)}:
        samples = info.sample_inputs(device, dtype, requires_grad=True)
        samples = list(itertools.islice(samples, 2000 if FULL else 200))
        choose.shuffle(samples)
        missing = set(REACHES[name])
        for sample in samples[:100]:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                for op, args, kwargs in dispatched(info, sample):
                    if (found := op.overloadpacket.__name__) not in REACHES[name]:
                        continue
                    if found == "nll_loss2d_forward" and device == "cuda" and args[3] == 0:
                        continue  # With no reduction, CUDA leaves the total weight unwritten.
                    try:
                        with torch.no_grad():
                            missing -= {found} if check_operator(op, args, kwargs) else set()
                    except Exception as error:
                        error.add_note(f"In {op} with {args} and {kwargs}"[:2000])
                        raise
            if not (FULL or missing):
                break
        assert not missing
