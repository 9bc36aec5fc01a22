"""The statements of random tensor programs. `tensor_programs.Fields` fills in the braces.

`v` is the new name. A template with no `{v}` and no write is an expression, which gets that name.
None has a result that PyTorch leaves open, such as a division of integers by zero, a float that is
cast to an integer too small for it, or two stores of different values to one element.
"""

from typing import NamedTuple


class Family(NamedTuple):
    weight: float
    # What `a` must be: "any", "number" (no bool), "float" or "integer".
    kind: str
    rank: int
    templates: list[str]


def each(template, names):
    return [template.replace("@@", name) for name in names.split()]


FAMILIES = {
    "arithmetic": Family(9, "number", 0, [
        *each("{a} @@ {b}", "+ - * + - * /"), *each("{a} @@ {number}", "+ - * /"),
        *each("{number} @@ {a}", "- * /"), *each("{a} @@ {size}", "+ *"),
        *each("{a}.@@()", "neg abs sign square relu floor ceil round trunc"),
        *each("torch.@@({a}, {b})", "maximum minimum fmax fmin copysign"),
        *each("torch.@@({a}, {b}, alpha={small})", "add sub rsub"),
        *each("{a}.@@({number})", "clamp_min clamp_max"), "{a}.clamp({number}, {other_number})",
        "{a}.clamp({b}, {c})", "{a} ** {positive}", "{a} * torch.tensor({number})",
        "torch.addcmul({a}, {b}, {c}, value={small})",
        "{a}.detach().heaviside({like}.detach())",
    ]),
    "logic": Family(5, "any", 0, [
        *each("{a} @@ {b}", "< <= == != > >= + *"), *each("{a} @@ {number}", "< == >="),
        *each("torch.logical_@@({a}, {b})", "and or xor"),
        *each("{a}.@@()", "logical_not isnan isinf isfinite signbit"),
        "torch.where({mask}, {a}, {b})", "torch.where({mask}, {a}, {number})",
        "torch.where({mask}, {number}, {other_number})", "{a}.masked_fill({mask}, {number})",
        "{a} * {mask}", "~{mask} ^ ({a} > 0)", "torch.maximum({a}, {b})",
    ]),
    "integers": Family(3, "integer", 0, [
        *each("{a} @@ {integer}", "& | ^"), *each("{a} @@ {divisor}", "// % // %"), "~{a}",
        *each("{a} @@ {positive}", "<< >> &"), *each("{a} @@ ({integer} % 7)", "<< >>"),
        "torch.fmod({a}, {divisor})", "torch.div({a}, {divisor}, rounding_mode='trunc')",
        "{a} * {large}", "{a} + {large}", "{a} < {large}", "{a}.sin()", "{a} ** ({integer} % 4)",
    ]),
    "functions": Family(6, "float", 0, [
        *each("{a}.@@()", "sin cos tan tanh sigmoid exp exp2 expm1 erf erfc atan asinh sinh cosh"),
        *each("{a}.@@()", "log log1p sqrt rsqrt reciprocal frac sinc asin acos atanh deg2rad"),
        *each("{a}.abs().@@()", "log2 log10 sqrt rsqrt acosh lgamma digamma"),
        *each("F.@@({a})", "gelu silu mish softplus leaky_relu hardtanh relu6 elu selu celu"),
        *each("F.@@({a})", "hardswish hardsigmoid logsigmoid softshrink hardshrink softsign"),
        *each("torch.@@({a}, {like})", "atan2 hypot logaddexp xlogy pow"),
        *each("{a} @@ {number}", "** %"), "{a} % {b}", "{positive} ** {a}",
        "{a}.detach() // {number}", "torch.div({a}, {b}, rounding_mode='floor')",
        "F.gelu({a}, approximate='tanh')", "F.threshold({a}, {number}, {other_number})",
        "{a}.nan_to_num({number}, 9, -9)", "torch.lerp({a}, {like}, {number})", "{a}.logit(0.125)",
        "torch.addcdiv({a}, {b}, {like})", "torch.fmod({a}, {number})", "F.glu({a}, {d})",
    ]),
    "casts": Family(4, "any", 0, [
        "{cast}", "{cast}", "{cast}", "{cast}", "{a}.clone()", "{a}.contiguous()", "{a}.detach()",
        "{a}.clone(memory_format=torch.contiguous_format)", "{a}.to({a}.dtype)",
        "{a}[None].contiguous(memory_format=torch.channels_last)",
        *each("torch.@@_like({a})", "zeros ones"), "torch.full_like({a}, {small})",
        "{a}.new_full({a}.shape[1:], {positive})", "{a}.new_zeros({a}.shape)",
        "{a}.new_tensor([1, 0, 2])", "torch.empty_like({a}).copy_({source})",
        "torch.arange({small}, {size} + 3, {positive}, device={a}.device)",
        "torch.arange({a}.numel(), device={a}.device).view({a}.shape)",
    ]),
    "views": Family(11, "any", 1, [
        "{a}.permute({order})", "{a}.transpose({d}, {e})", "{a}.movedim({d}, {e})",
        "{a}[{before}{place}:]", "{a}[{before}:{place}]", "{a}[{before}{place}::{positive}]",
        "{a}[{before}::2]", "{a}[..., 1:-1]", "{a}.select({d}, {place})", "{a}[{before}{place}]",
        "{a}.narrow({d}, {size} // 3, {size} // 2)", "{a}.unsqueeze({d})", "{a}[..., None]",
        "{a}.squeeze({d})", "{a}.squeeze()", "{a}.flatten()", "{a}.flatten({d})",
        "{a}.reshape({shape})", "{a}.reshape({shape})", "{a}.view({shape})",
        "{a}.reshape(-1, {size})", "{a}.reshape({size}, -1)", "{a}.reshape({a}.shape[::-1])",
        "{a}.unflatten({d}, (2, -1))", "{a}.expand({positive}, *{a}.shape)",
        "torch.broadcast_tensors({a}, {b})[1]", "{a}.unfold({d}, {positive}, 2)",
        "{a}.diagonal({small}, {d}, {e})", "{a}.chunk(2, {d})[-1]", "{a}.split(2, {d})[0]",
        "{a}.unbind({d})[-1]", "{v}, {w} = {a}.tensor_split(2, {d})", "{a}.view_as({a})",
        "{a}.as_strided((min({a}.shape[-1] // 2, {a}.numel()),), ({a}.stride(-1) * 2,))",
    ]),
    "shapes": Family(5, "any", 1, [
        "torch.cat([{a}, {like}], {d})", "torch.cat([{a}, {a}[{before}{place}:], {spread}], {d})",
        "torch.cat([{a}[{before}{place}:], {like}[{before}:{place}]], {d})",
        "torch.stack([{a}, {spread}], {d})", "{a}.flip({dims})", "{a}.roll({small}, {d})",
        "{a}.roll({small})", "{a}.repeat({positive}, *[2] * {a}.ndim)", "{a}.tile(2)",
        "{a}.repeat_interleave({positive}, {d})", *each("{a}.@@({small})", "tril triu"),
        "F.pad({a}, ({small}, {positive}), value={positive})", "F.pad({a}, (0, 1, {small}, 1))",
        *each("F.pad({a}, ({positive}, 1), mode='@@')", "reflect replicate circular"),
        "{a}.slice_scatter({like}[{before}1::2], {d}, 1, None, 2)", "{a}[..., :4].diag_embed()",
        "{a}.select_scatter({like}.select({d}, 0), {d}, -1)", "{a}.diff(dim={d})",
    ]),
    "reductions": Family(7, "any", 0, [
        *each("{a}.@@({dims}, keepdim={flag})", "sum sum sum amax amin any all nansum"),
        *each("{a}.@@()", "sum max min argmax any count_nonzero"),
        *each("{a}.@@({d}, keepdim={flag})", "argmax argmin"),
        *each("{v}, {w} = {a}.@@({d}, keepdim={flag})", "max min"),
        *each("{a} * {a}.@@({d}, keepdim=True)", "sum amax"),
        "{v}, {w} = {a}.detach().aminmax(dim={d})",
        "{a}.sum({d}, dtype=torch.float64)", "{a}[{before}:3].prod({d})", "{a}.cumsum({d})",
        "{v}, {w} = {a}.sort(dim={d}, stable=True)", "{a}.cummax({d})[0]",
    ]),
    "norms": Family(5, "float", 1, [
        *each("{a}.@@({dims}, keepdim={flag})", "mean mean var std logsumexp"), "{a}.mean()",
        *each("{a}.@@({d})", "softmax softmax log_softmax"), "{a} - {a}.mean({d}, keepdim=True)",
        # Eager's running mean makes NaN of an infinity, unless that comes last.
        "{v}, {w} = torch.var_mean({finite}, {dims}, correction=0)", "F.normalize({a}, dim={d})",
        *each("torch.linalg.vector_norm({a}, @@, {dims})", "1 2 3 torch.inf"),
        "F.layer_norm({a}, {a}.shape[-1:], {row}, {other_row})", "F.layer_norm({a}, {a}.shape[1:])",
        # What CUDA makes of a row with an infinity depends on its width.
        "F.rms_norm({a}.nan_to_num(torch.nan, 9, -9), {a}.shape[-1:], {row}, 1e-3)",
        "F.group_norm({a}, {positive})",
        "F.batch_norm({a}, None, None, {channel}, training=True)",
        "F.batch_norm({a}, {channel}.detach(), {channel}.detach().abs() + 1)",
        *each("F.@@_loss({a}, {like}, reduction={reduction})", "mse l1 huber smooth_l1"),
        "F.binary_cross_entropy_with_logits({a}, {like}.sigmoid(), reduction={reduction})",
        "F.cross_entropy({a}.movedim({d}, -1).flatten(0, -2), {labels}, reduction={reduction})",
    ]),
    "images": Family(1, "float", 3, [
        *each("F.@@_pool2d({a}, {positive}, 2, ceil_mode={flag})", "max avg"),
        *each("F.@@_pool2d({a}, 3, {positive}, 1)", "max avg"), "F.adaptive_avg_pool2d({a}, 2)",
        *each("F.interpolate({a}, scale_factor=@@)", "2 1.5 0.5"),
        "F.interpolate({a}.nan_to_num(0, 9, -9), size=5, mode='linear', align_corners={flag})",
        "F.interpolate({a}[None], scale_factor=2, mode='bilinear')",
        # On the CPU, eager gives an empty tensor the wrong shape.
        "F.pixel_unshuffle({a}, 2) if {a}.numel() else {a}",
    ]),
    "matmuls": Family(2, "float", 1, [
        "{a} @ {matrix}", "{a} @ {matrix}", "F.linear({a}, {matrix}.t())", "{a} @ {row}",
        "{a} @ {like}.mT[..., :9]", "torch.addmm({a} @ {matrix}, {a}, {matrix})",
        "torch.outer({row}[:9], {row})", "torch.einsum('...i,...i->...', {a}, {like})",
        # Fused attention treats NaN and infinity in its own way: see docs/rewrites.md.
        "({finite} @ {other_finite}.mT[..., :9]).softmax(-1) @ {finite}[..., :9, :]",
    ]),
    "gathers": Family(4, "any", 1, [
        "{a}[{before}{index}]", "{a}[{before}{index} - {size}]", "{a}.index_select({d}, {index})",
        "{a}.gather({d}, {indices})", "{a}.take_along_dim({indices}[{before}:2], {d})",
        "{a}[{before}{index}[:, None], None]", "{a}[{before}[0, -1, 0]]", "{a}.take({index})",
        "{a}[{before}{index}, {index} % {a}.shape[{axis} + 1]]", "{a}[{before}{index}.int()]",
        "F.embedding({index}, {a}.transpose(0, {d}))", "F.one_hot({index}[:5], {size})",
    ]),
    "scatters": Family(3, "any", 1, [
        "{a}.scatter({d}, {indices}, {positive})", "{a}.scatter_add({d}, {indices}, {like})",
        "{a}.scatter({d}, {indices}[{before}:1], {like}[{before}:1])",
        "{a}.index_fill({d}, {index}, {small})", "{a}.index_add({d}, {index}, {slices})",
        "{a}.index_copy({d}, {distinct}, {distinct_slices})",
        "{a}.movedim({d}, 0).index_put(({index},), {slices}.movedim({d}, 0), accumulate=True)",
        "torch.zeros_like({a}).index_add_({d}, {index}, {slices}, alpha={positive})",
        "{a}.new_ones({a}.shape).scatter_add_({d}, {indices}, {like})",
        "{a}.scatter_reduce({d}, {indices}, {like}, 'amax')",
    ]),
    "writes": Family(8, "any", 0, [
        *each("{a}.@@_({source})", "add sub mul copy copy"), *each("{a} @@= {source}", "+ *"),
        *each("{a}.@@_({small})", "add mul fill clamp_min"), *each("{a}.@@_()", "zero neg abs"),
        *each("{a}.@@_()", "relu sigmoid tanh floor"), "{a}.div_({source})",
        "{a}.masked_fill_({mask}, {small})", "{a}.addcmul_({source}, {like})", "{a}.lt_({source})",
        "{v} = {a}.add_({source}, alpha=2)", "torch.mul({like}, {source}, out={a})",
        "{a}[...] = {source}", "with torch.no_grad(): {a}.mul_(2)", "{a}.detach().add_(1)",
        "torch._foreach_add_([{a}, {b}], 1)",
    ]),
    "partial writes": Family(6, "any", 1, [
        "{a}[{before}{place}] = {small}",
        "{a}[{before}{place}:] = {spread_source}[{before}{place}:]",
        "{a}[{before}::2] *= {like}[{before}::2]", "{a}[{before}:{place}].add_({positive})",
        "{a}[{before}1:] = {like}[{before}:-1] * 2", "{a}[{before}0] = {like}[{before}-1]",
        "{a}.transpose({d}, {e})[-1].mul_(3)", "{a}.diagonal(0, {d}, {e}).zero_()",
        "{a}.flatten()[1::3] += 1", "{a}[{before}{index}] = {small}", "{a}[{full_mask}] = {small}",
        "{a}[{before}{distinct}] = {distinct_slices}", "{a}[{before}{distinct}] += 1",
        "{a}.index_add_({d}, {index}, {slices})", "{a}.scatter_({d}, {indices}, {positive})",
        "{a}.index_copy_({d}, {index}[:1], {like}[{before}:1] * 2)", "{a}.triu_({small})",
        "{a}.copy_({a}.flip({d}))", "{a}.sub_({a}.amax({d}, keepdim=True))",
    ]),
    "values": Family(0.6, "any", 0, [
        "{a} + 1 if {mask}.any() else {b} * 2", "if {mask}.all(): {a}.mul_(2)", "{a}[{full_mask}]",
        "{a} * {mask}.sum().item()", "{a}.nonzero()",
    ]),
}  # fmt: skip
