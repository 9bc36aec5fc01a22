"""The prim `random_bits`, in integer arithmetic.

nvFuser's own random numbers depend on how a kernel is scheduled, so a backward could not draw its
forward's mask again. These are the same in every kernel, and the same as Triton's.
"""

from __future__ import annotations

import math

import torch

from thunderlite_nvfuser import views
from thunderlite_nvfuser.graph import Graph, Shape
from thunderlite_nvfuser.views import View

_WORD = (1 << 32) - 1


def random_bits(graph: Graph, seed: View, stream: int, shape: Shape) -> View:
    def apply(op: str, *operands: View | int) -> View:
        args = [
            x if isinstance(x, View) else View.of(graph.constant(x, torch.int64), shape, [])
            for x in operands
        ]
        return views.elementwise(graph, op, args, torch.bool if op == "eq" else torch.int64)

    def low(x: View) -> View:
        return apply("bitwise_and", x, _WORD)

    def high(x: View) -> View:
        return apply("bitwise_right_shift", x, 32)

    def product(x: View, factor: int) -> tuple[View, View]:
        """Its high and low word. With 2**32 taken off the factor, nothing overflows."""
        less = apply("mul", x, factor - (1 << 32))
        return apply("add", high(less), x), low(less)

    zero = element = View.of(graph.constant(0, torch.int64), shape, [])
    for dim, size in enumerate(shape):
        if size > 1:
            along = View.of(graph.node("iota", (), [size], torch.int64), shape, [dim])
            along = apply("mul", along, math.prod(shape[dim + 1 :]))
            element = along if element is zero else apply("add", element, along)
    group = apply("bitwise_right_shift", element, 2)
    a, b = (group, zero) if math.prod(shape) <= 1 << 34 else (low(group), high(group))
    c, d = apply("add", zero, stream), zero
    # Broadcast once, the seed is one operand of the kernel and not twenty.
    order = element.order
    seed = View.of(views.stored(graph, seed.expanded(shape), order), shape, order)
    keys = low(seed), low(high(seed))
    for step in range(10):
        first, second = (
            low(apply("add", key, step * bump & _WORD))
            for key, bump in zip(keys, (0x9E3779B9, 0xBB67AE85))
        )
        (p_high, p_low), (q_high, q_low) = product(a, 0xD2511F53), product(c, 0xCD9E8D57)
        a = apply("bitwise_xor", apply("bitwise_xor", q_high, b), first)
        c = apply("bitwise_xor", apply("bitwise_xor", p_high, d), second)
        b, d = q_low, p_low
    lane, word = apply("bitwise_and", element, 3), d
    for i, candidate in enumerate((a, b, c)):
        word = apply("where", apply("eq", lane, i), candidate, word)
    return word
