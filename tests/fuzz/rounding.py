"""Runs eager PyTorch with other rounding errors, to learn how far a right result may lie from it.

An operator with one right answer is left alone. Any other gets operands and results that are a few
units in the last place off. Cancellation, a comparison of nearly equal values or a pole then shows
as a wide spread in just the elements that it reaches, and all others stay tight or exact.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from thunderlite.ir import trees

# These move or select values.
MOVING = """
    _local_scalar_dense _to_copy _unsafe_view cat clone constant_pad_nd copy diag_embed embedding
    empty empty_like empty_strided fill flip full full_like gather index index_copy index_fill
    index_select lift_fresh_copy masked_fill new_empty new_empty_strided new_full new_ones new_zeros
    nonzero ones ones_like reflection_pad1d repeat replication_pad1d roll scalar_tensor scatter
    select_backward select_scatter slice_backward slice_scatter sort stack take tril triu where zero
    zeros zeros_like
""".split()
# These round correctly or not at all. Only the sign of a zero or of a NaN is open.
EXACT = """
    abs add all amax amin aminmax any argmax argmin ceil clamp clamp_max clamp_min copysign
    count_nonzero cummax eq floor fmax fmin frac ge gt hardtanh heaviside isinf isnan le logical_and
    logical_not logical_or logical_xor lt max max_pool2d_with_indices maximum min minimum mul
    nan_to_num ne neg relu round rsub sign signbit sub threshold trunc
""".split()
# At a NaN, the CPU's vector loop gives one result, and its scalar loop gives CUDA's.
TWO_LOOPS = [f"{name}_backward" for name in "elu hardshrink hardswish hardtanh softshrink".split()]


def is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def widened(x):
    return x.double() if is_float(x) else x


def with_gaps(x):
    return torch.stack((x, x), -1)[..., 0] if is_float(x) else x


def may_overlap_itself(x):
    reach = 1
    for step, size in sorted(zip(x.stride(), x.shape)):
        if size > 1 and step < reach:
            return True
        reach += step * max(size - 1, 0)
    return False


def place(x):
    return x.storage_offset(), x.shape, x.stride()


def races(func, args, kwargs):
    """Whether it writes to memory that another of its elements may use."""
    if not func._schema.is_mutable:
        return False
    written = trees.leaves(kwargs.get("out", args[0]))
    tensors = [x for x in trees.leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    is_written_twice = len({x.data_ptr() for x in written}) < len(written)
    return (
        is_written_twice
        or any(map(may_overlap_itself, written))
        or any(
            x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()
            and place(x) != place(y)
            for x in written
            for y in tensors
        )
    )


def reads_values(name, args):
    """Whether a branch or a shape may depend on its operands' values."""
    if name == "index":
        return any(x is not None and x.dtype == torch.bool for x in args[1])
    return name in ("_local_scalar_dense", "nonzero")


class OtherRounding(TorchDispatchMode):
    def __init__(self, seed):
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)
        # Coarse noise seldom gives a zero, a whole number or a tie that eager has narrowly missed.
        self.way = ("coarse", "fine", "coarse", "fine", "snapped")[seed % 5]
        # The CPU's kernels may round what a fused kernel keeps in float32, such as a softmax's sum.
        self.is_wide = seed % 10 >= 8
        # The error of a mean moves a whole row one way, which a later `max` does not average out.
        self.side = {2: -1, 7: 1}.get(seed % 20)
        self.has_raced = self.has_read_values = False

    def noise(self, x):
        noise = torch.rand(x.shape, dtype=torch.float64, generator=self.generator)
        return (2 * noise - 1).to(x.device)

    def either_sign(self, x, where):
        # By its bits, since arithmetic in bfloat16 drops the sign of a NaN.
        bits = x.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize])
        flipped = bits ^ torch.iinfo(bits.dtype).min
        return torch.where(where & (self.noise(x) < 0), flipped, bits).view(x.dtype)

    def nudged(self, x, terms=0):
        """`terms` is how many operands went into each element, if it is a result."""
        if not is_float(x):
            return x.clone() if isinstance(x, torch.Tensor) else x
        info, wide = torch.finfo(x.dtype), torch.finfo(torch.promote_types(x.dtype, torch.float32))
        size = x.double().abs().nan_to_num(0, 0)
        if self.way == "fine":
            return (x.double() + bool(terms) * size * info.eps * self.noise(x)).to(x.dtype)
        error = size * max(info.eps, max(4, terms**0.5) * wide.eps)
        if terms:
            # A formula such as 1 + erf(x) errs by the units of its terms.
            error += max(wide.eps, info.smallest_normal * info.eps)
        if self.way == "coarse":
            return (x.double() + error * self.noise(x)).to(x.dtype)
        if not terms:
            return x.clone()
        unit = (4 * error).log2().ceil().exp2()
        return ((x.double() / unit).round() * unit).to(x.dtype)

    def is_exact(self, name, args, kwargs):
        # Gradients add up in any order, and a product that feeds a sum may be contracted with it.
        is_backward = not torch.is_grad_enabled()
        if name in ("add", "sub", "rsub") and (is_backward or kwargs.get("alpha", 1) != 1):
            return False
        return name in EXACT

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.rstrip("_")
        self.has_raced |= races(func, args, kwargs)
        self.has_read_values |= reads_values(name, args)
        stores = name == "index_put" and not (len(args) > 3 and args[3])
        # Inputs and cotangents are drawn under this mode, and must be those of the plain run.
        draws = torch.Tag.nondeterministic_seeded in func.tags
        if func.is_view or stores or draws or name in MOVING:
            return func(*args, **kwargs)
        if name in ("signbit", "copysign") and is_float(x := args[-1]):
            args = *args[:-1], x.clone().copy_(self.either_sign(x, x.isnan()))
        if self.is_exact(name, args, kwargs):
            result = func(*args, **kwargs)
            for x in filter(is_float, trees.leaves(result)):
                if not may_overlap_itself(x):
                    x.copy_(self.either_sign(x, x == 0))
            return result
        is_inexact = getattr(kwargs.get("dtype"), "is_floating_point", False)
        if name in ("sum", "cumsum", "mean") and is_inexact and not is_float(args[0]):
            # Integers that are added as floats are rounded too.
            args = args[0].to(kwargs["dtype"]), *args[1:]
        other_args, other_kwargs = trees.map_leaves(self.nudged, (args, kwargs))
        if self.is_wide and "dtype" not in kwargs and not func._schema.is_mutable:
            other_args, other_kwargs = trees.map_leaves(widened, (args, kwargs))
        if name in TWO_LOOPS:
            other_args = trees.map_leaves(with_gaps, other_args)
        other, result = func(*other_args, **other_kwargs), func(*args, **kwargs)
        largest = max((x.numel() for x in filter(is_float, args)), default=1)
        # Written into the true result, so that layouts and aliases stay as they are.
        for x, y in zip(trees.leaves(result), trees.leaves(other)):
            if is_float(x) and not may_overlap_itself(x):
                terms = max(largest / max(x.numel(), 1), 1)
                if name in ("std", "var") and x.dtype != torch.float64:
                    # CUDA sums the squares in float32, and the CPU in float64.
                    squares = y.double().pow(2 if name == "std" else 1) * terms
                    y = y.masked_fill(squares.float().isinf(), torch.inf)
                y = y.masked_fill(y.abs() < 1e-10, 0) if self.is_wide else self.nudged(y, terms)
                if self.side:
                    y = torch.where((y - x).isfinite(), x + self.side * (y - x).abs(), y)
                x.copy_(y)
        return result
