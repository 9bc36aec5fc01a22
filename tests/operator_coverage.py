"""Counts the pointwise, reduction, norm, gather and scatter operators that kernels run.

An operator's family comes from PyTorch's tags and from its name, never from our lowerings.
One that writes no elements launches nothing, and is not counted. Nor is a fused one that was
taken apart into prims to save a reduction within it, so the share errs on the low side.
"""

import collections
import re

import thunderlite
from thunderlite.api import _last_stages
from thunderlite.extend import FusionExecutor, get_executor
from thunderlite.ir import Level, Tag, TensorProxy
from thunderlite.ops.operators import out_of_place

# Searched for in an operator's name, in this order. PyTorch's tags cover the rest.
FAMILIES = {
    "reduction": r"^(sum|mean|prod|a?max|a?min|argm..|var|std|any|all|logsumexp|count_nonzero)$"
    r"|^(aminmax|(var|std)_mean|nansum|(nan)?median|mode|kthvalue|histc|bincount|trace|_?cum.*)$"
    r"|^logcumsumexp$|vector_norm|^(foreach_)?norm$|pool|loss|cross_entropy",
    "norm": r"norm(_|$)|softmax",
    "scatter": r"scatter|^index_(put|add|copy|fill|reduce)|^put$|embedding.*backward"
    r"|^(slice|select|diagonal|unfold|as_strided|upsample.*|re.*_pad.d)_backward$",
    "gather": r"^(unsafe_)?index$|^index_select|gather|^take|^embedding|^upsample|^re.*_pad.d$"
    r"|^masked_select$|^grid_sampler|^repeat_interleave",
    "pointwise": r"^(to_copy|copy|fill|zero|where|masked_fill|floor_divide|rsub|tri[lu])$|dropout"
    r"|elu|glu|sigmoid|tanh|silu|swish|mish|softplus|shrink|threshold|^foreach_|fused_.*_cell",
}


def family_of(op):
    """None for matmuls, attention, sorting, views, `cat` and the making of tensors."""
    name = op.sym.name.strip("_")
    for family, pattern in FAMILIES.items():
        if re.search(pattern, name):
            return family
    variants = op.sym.fn, out_of_place(op.sym.fn)
    tags = {tag.name for fn in variants for tag in getattr(fn, "tags", ())}
    return next((family for family in ("pointwise", "reduction") if family in tags), None)


def executed_traces(jitted):
    """The last stage of each segment and of each piece of the backward."""
    traces = (*thunderlite.last_traces(jitted), *thunderlite.last_backward_traces(jitted))
    # A join has the operator that ends a segment, if that segment needs gradients.
    joins = [stages.join for stages in _last_stages(jitted) if stages.join is not None]
    return [trace for trace in traces if trace.provenance.name == "Free early"] + joins


def _does_work(op):
    tensors = [t for t in (*op.outputs, *op.writes) if isinstance(t, TensorProxy)]
    is_operator = op.sym.level is Level.OPERATOR and Tag.VIEW not in op.tags
    return is_operator and (not tensors or any(t.numel() != 0 for t in tensors))


def _is_on(op, device):
    tensors = [t for t in (*op.outputs, *op.inputs) if isinstance(t, TensorProxy)]
    return device is None or any(t.device.type == device for t in tensors)


def count(jitted, device=None):
    """How often each operator ran in the last call, by family, name and whether it was fused.

    With a `device`, the work that a program leaves on another one is not counted.
    """
    return collections.Counter(
        (family_of(op), op.sym.name, bsym.sym.level is Level.FUSION)
        for trace in executed_traces(jitted)
        for bsym in trace.bound_symbols
        for op in bsym.operators()
        if _does_work(op) and _is_on(op, device)
    )


def fused_and_total(counts, families=FAMILIES):
    counted = [(n, is_fused) for (family, _, is_fused), n in counts.items() if family in families]
    return sum(n for n, is_fused in counted if is_fused), sum(n for n, _ in counted)


def left_to_torch(counts):
    return {name: n for (family, name, is_fused), n in counts.items() if family and not is_fused}


class Unlaunched(FusionExecutor):
    """Claims what Triton claims, and has PyTorch run it, since the interpreter is slow."""

    def __init__(self):
        super().__init__("unlaunched")
        self.triton = get_executor("triton")

    def can_fuse(self, bsym):
        return self.triton.can_fuse(bsym)

    def compile(self, region):
        return region.python_callable()
