"""Which statements a graph can hold: those known to do nothing but launch kernels."""

from __future__ import annotations

import re
from collections.abc import Collection

import torch

from thunderlite import ops
from thunderlite.extend.executors import FusionExecutor
from thunderlite.extend.registry import TORCH, default_executors
from thunderlite.ir import BoundSymbol, Level, NumberProxy, Opaque, Proxy, Tag, TensorProxy
from thunderlite.ops.operators import named_arguments
from thunderlite.pipeline import Options
from thunderlite.transforms.base import POST_OPTIMIZATION, overrides

# Neither tags nor schemas say whether an operator waits for the card, reads the host's memory or
# keeps a plan that may be freed, as FFTs and solvers do. These families do none of that.
_LIBRARIES = re.compile(
    r"(add|badd)?b?mm_?|(add)?mv|v?dot|_(addmm_activation|int_mm|scaled_mm)|convolution(_backward)?"
    r"|_scaled_dot_product_(flash|efficient|cudnn)_attention(_backward)?|_(safe|log)_softmax"
    r"|(_?native|cudnn|_fused)_\w+_norm(_legit\w*|_backward)?|native_dropout(_backward)?"
    r"|\w*(pool|pad|upsample|grid_sampler)\w*|embedding_dense_backward|_index_put_impl_"
    r"|index_(put|add|copy|select|fill)_?|scatter(_add|_reduce)?_?|sort|topk|cum(sum|prod)|tri[lu]_?"
    r"|(new_)?empty(_like|_strided)?|rand(n|int)?(_like)?|(uniform|normal|bernoulli|exponential)_"
    r"|(zero|fill|copy)_|_foreach_\w+|searchsorted|bucketize|cum(max|min)|logcumsumexp|roll|flip"
    r"|repeat|im2col|col2im|_weight_norm_interface(_backward)?|glu(_backward)?"
    r"|histc|eye|pixel_(un)?shuffle"
)
_PLAIN_TAGS = frozenset({Tag.VIEW, Tag.RANDOM, Tag.LATE, Tag.MAY_RAISE})
_BLAS = re.compile(r"mm|mv|dot|conv")


def launching_fusers(options: Options) -> list[str]:
    """The names of the executors whose fusions do nothing but launch kernels."""
    executors = default_executors() if options.executors is None else options.executors
    return [e.name for e in executors if isinstance(e, FusionExecutor) and e.only_launches]


def may_be_edited(options: Options) -> bool:
    """Whether a transform may have wrapped any statement in Python that must run on each call."""
    return any(overrides(t, POST_OPTIMIZATION) for t in options.transforms)


def is_known(bsym: BoundSymbol, fusers: Collection[str]) -> bool:
    """Whether it runs none of the user's code, and so keeps no tensor that it is given."""
    if not bsym.tags <= _PLAIN_TAGS:
        return False
    if bsym.sym.level is Level.FUSION:
        return bsym.executor in fusers
    return bsym.executor == TORCH.name and all(
        op.sym.level in (Level.OPERATOR, Level.PRIM)
        and str(op.sym.path).startswith(("torch.ops.aten.", "thunderlite."))
        for op in bsym.operators()
    )


def _has_grouped_kernel(op: BoundSymbol) -> bool:
    """Elsewhere PyTorch reads the offsets on the host, and multiplies group by group."""
    tensors = (*op.args[:2], op.output)
    if not all(t.dtype is torch.bfloat16 and t.device.type == "cuda" for t in tensors):
        return False
    return torch.cuda.get_device_capability(op.output.device)[0] in (9, 10)


def _only_launches(op: BoundSymbol) -> bool:
    name = op.sym.name
    if Tag.MAY_RAISE in op.tags:
        return False
    if Tag.VIEW in op.tags or str(op.sym.path).startswith("thunderlite."):
        return True
    if "index" in name and op.args[1:] and isinstance(op.args[1], list | tuple):
        masks = (torch.bool, torch.uint8)
        if any(getattr(index, "dtype", None) in masks for index in op.args[1]):
            return False
    if "efficient_attention" in name:
        # Its seed is on the card within a capture, and on the host otherwise.
        return not named_arguments(op.sym.fn, op.args, op.kwargs)["dropout_p"]
    if name == "linspace":
        # The host reads ends that are tensors.
        return not any(isinstance(x, TensorProxy) for x in op.flat_args)
    if name == "searchsorted":
        # The host checks the range of a sorter.
        return op.kwargs.get("sorter") is None
    if name == "_grouped_mm":
        return _has_grouped_kernel(op)
    is_pointwise = torch.Tag.pointwise in getattr(op.sym.fn, "tags", ())
    return is_pointwise or ops.has_lowering(op.sym) or bool(_LIBRARIES.fullmatch(name))


def _takes_python_data(call: BoundSymbol) -> bool:
    """As `torch.tensor` and a list of indices do. Their operators don't show the copy."""
    return call.sym.level is Level.CALL and any(
        any(map(torch.is_tensor, op.flat_args)) or (op.sym.name == "full" != call.sym.name)
        for op in call.subsymbols
    )


def device_of(bsym: BoundSymbol, fusers: Collection[str]) -> torch.device | None:
    """The device of all its tensors, or None if no graph can hold it."""
    if not is_known(bsym, fusers):
        return None
    parts = () if bsym.sym.level is Level.FUSION else tuple(bsym.operators())
    if not all(map(_only_launches, parts)) or _takes_python_data(bsym):
        return None
    devices = set()
    for value in (x for part in (bsym, *parts) for x in part.flat_args):
        value = value.value if isinstance(value, Opaque) else value
        if isinstance(value, TensorProxy | torch.Tensor):
            devices.add(value.device)
        elif isinstance(value, Proxy | torch.Generator) and not isinstance(value, NumberProxy):
            return None
    for output in bsym.outputs:
        if not isinstance(output, TensorProxy):
            return None
        # Attention also returns seeds, which stay unused on the host where nothing is dropped.
        if output.ndim or not devices or not any("attention" in p.sym.name for p in parts):
            devices.add(output.device)
    return devices.pop() if len(devices) == 1 else None


def is_host_draw(bsym: BoundSymbol) -> bool:
    """Whether it only makes random numbers on the CPU, for which no work of the card matters."""
    is_factory = bsym.executor == TORCH.name and bsym.tags == {Tag.RANDOM} and not bsym.inputs
    return is_factory and all(
        isinstance(p, TensorProxy) and p.device.type == "cpu" for p in bsym.outputs
    )


def may_use_blas(bsym: BoundSymbol) -> bool:
    is_library = bsym.sym.level is not Level.FUSION
    return is_library and any(_BLAS.search(op.sym.name) for op in bsym.operators())
