"""A sine and a cosine from 16 bits to 16 bits.

libdevice's take longer than memory needs to deliver such narrow elements, partly for a branch on
each of them. These branch once for a block, and err by a few units of float32.
"""

from __future__ import annotations

from thunderlite.fusion.loops import LoopNest, Node, node
from thunderlite.ops.dtypes import HALVES


def _helper(name: str, shifted: str, turns: str) -> tuple[str, ...]:
    return (
        "x",
        "# Adding 1.5 * 2**23 rounds to a whole number of half turns, whose last bit is the sign.",
        f"shifted = {shifted}",
        f"y = reduced_sin(x, {turns}, shifted.to(tl.int32, bitcast=True))",
        "largest = tl.abs(x)",
        "if len(x.shape) > 0:",
        "    largest = tl.max(largest)",
        "if largest > 65536.0:",
        f"    y = tl.where(tl.abs(x) > 65536.0, libdevice.{name}(x), y)",
        "return y",
    )


# As `expressions.HELPERS`.
HELPERS = {
    "reduced_sin": (
        "x, turns, sign",
        "r = tl.fma(turns, -3.141592502593994, x)",
        "r = tl.fma(turns, -1.5099578831723193e-07, r)",
        "r = tl.fma(turns, -1.0780605906948477e-14, r)",
        "s = r * r",
        "p = tl.fma(s, 2.6025834358733846e-06, -0.0001980822125915438)",
        "p = tl.fma(tl.fma(p, s, 0.008333048783242702), s, -0.16666658222675323)",
        "bits = (r * tl.fma(p, s, 1.0)).to(tl.int32, bitcast=True) ^ (sign << 31)",
        "return bits.to(tl.float32, bitcast=True)",
    ),
    "half_sin": _helper("sin", "tl.fma(x, 0.3183098861837907, 12582912.0)", "shifted - 12582912.0"),
    "half_cos": _helper(
        "cos", "tl.fma(x, 0.3183098861837907, 0.5) + 12582912.0", "shifted - 12582912.0 - 0.5"
    ),
}


def _for_halves(n: Node) -> Node:
    if n.op == "convert" and n.dtype in HALVES and (inner := n.args[0]).op in ("sin", "cos"):
        (x,) = inner.args
        if x.op == "convert" and x.args[0].dtype in HALVES and x.dtype.itemsize == 4:
            return node("convert", n.dtype, node(f"half_{inner.op}", x.dtype, x))
    return n


def with_half_trigonometry(nest: LoopNest) -> LoopNest:
    return nest.rewritten(_for_halves) if any(n.op in ("sin", "cos") for n in nest.nodes) else nest
