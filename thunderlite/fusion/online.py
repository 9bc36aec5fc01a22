"""Reductions that do in one pass what a program spells as two.

    exp_sum    `sum(exp(v - finite(amax(v))))`, which is rescaled as the maximum grows
    deviation  `sum((v - mean(v)) ** 2)`, by Welford's method, so a large mean does not cancel it
    count      how many values a "deviation" of `v` has seen

They serve rows that don't stay in registers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from thunderlite.fusion import loops
from thunderlite.fusion.index import Var
from thunderlite.fusion.loops import LoopNest, Node, node


def _op(name: str, a: Node, *others: Node) -> Node:
    return node(name, a.dtype, a, *others)


def _reduce(kind: str, value: Node) -> Node:
    return node("reduce", value.dtype, value, data=kind)


def _finite(x: Node) -> Node:
    """`x`, or the nearest finite number."""
    limit = torch.finfo(x.dtype).max
    x = _op("maximum", x, loops.constant(-limit, x.dtype))
    return _op("minimum", x, loops.constant(limit, x.dtype))


def peak_of(n: Node) -> Node:
    """The maximum of what a reduction reduces."""
    return _reduce("amax", n.args[0])


def _rescaled(total: Node, peak: Node, shift: Node) -> Node:
    """An "exp_sum" with the maximum `peak`, as a sum of `exp(v - shift)`."""
    return _op("mul", total, _op("exp", _op("sub", _finite(peak), shift)))


def _recentered(deviation: Node, total: Node, count: Node, center: Node) -> Node:
    """A "deviation" of `count` values that sum to `total`, as a sum of `(v - center) ** 2`."""
    gap, zero = _op("sub", _op("div", total, count), center), loops.constant(0, total.dtype)
    moved = _op("add", deviation, _op("mul", count, _op("mul", gap, gap)))
    return node("where", total.dtype, node("lt", torch.bool, zero, count), moved, zero)


def _is_mean(x: Node, total: Node, count: Node) -> bool:
    """Around any other center, an infinity gives infinity where Welford's method gives NaN."""
    while x.op == "convert" and x.dtype.is_floating_point:
        (x,) = x.args
    return x is _op("div", total, count)


def _in_one_pass(r: Var, n: Node) -> Node:
    if n.op != "reduce" or n.data != "sum" or not n.dtype.is_floating_point:
        return n
    (term,) = n.args
    is_square = term.op == "mul" and term.args[0] is term.args[1]
    if not (is_square or term.op in ("exp", "quick_exp")) or term.args[0].op != "sub":
        return n
    v, shift = term.args[0].args
    first = _reduce("sum" if is_square else "amax", v)
    if r in shift.vars or first not in loops.walk([shift]):
        return n
    if is_square:
        count = loops.number(r.size, n.dtype)
        is_variance = _is_mean(shift, first, count)
        return _recentered(_reduce("deviation", v), first, count, shift) if is_variance else n
    return _rescaled(_reduce("exp_sum", v), first, shift)


def has_online_sums(nest: LoopNest) -> bool:
    return any(n.op == "reduce" and n.data not in loops.COMBINERS for n in nest.nodes)


def with_online_sums(nest: LoopNest) -> LoopNest:
    if nest.r is None or nest.passes < 2:
        return nest
    return nest.rewritten(functools.partial(_in_one_pass, nest.r))


def combined(n: Node, partial: Callable[[Node], Node]) -> Node:
    """The reduction `n` of a whole row, from reductions of its parts, which `partial` loads."""
    if n.data == "exp_sum":
        peak = partial(peak_of(n))
        return _reduce("sum", _rescaled(partial(n), peak, _finite(_reduce("amax", peak))))
    if n.data == "deviation":
        total, count = partial(_reduce("sum", *n.args)), partial(_reduce("count", *n.args))
        center = _op("div", _reduce("sum", total), _reduce("sum", count))
        return _reduce("sum", _recentered(partial(n), total, count, center))
    return _reduce(n.data, partial(n))
