"""Sums that need no pass of their own."""

from __future__ import annotations

import torch

from thunderlite.fusion import loops
from thunderlite.fusion.index import Index, Var
from thunderlite.fusion.loops import Node, node


def _counts(n: Node, var: Var) -> bool:
    """Whether its value is that of `var`."""
    if n.op == "convert" and n.dtype == torch.int32 and type(var.size) is int and var.size < 2**31:
        n = n.args[0]
    return n.op == "position" and n.index == Index.of(var)


def one_hot_sum(value: Node, var: Var) -> Node | None:
    """The sum over `var` of a value that only asks whether `var` equals some target.

    The gradient of a classifier's loss is such a value. It has just two different terms.
    """
    tests = [n for n in loops.walk([value], lambda n: var not in n.vars) if n.op == "eq"]
    if not tests:
        return None
    test = tests[0]
    counter, target = test.args if var in test.args[0].vars else test.args[::-1]
    if not _counts(counter, var) or var in target.vars:
        return None

    def given(answer: bool) -> Node:
        known = loops.constant(answer, torch.bool)
        return loops.rewrite(value, {}, lambda n: known if n is test else n)

    hit, miss = given(True), given(False)
    if var in hit.vars | miss.vars:
        return None
    dtype, zero = value.dtype, loops.constant(0, value.dtype)
    length, origin = loops.number(var.size, target.dtype), loops.constant(0, target.dtype)
    bounds = node("le", torch.bool, origin, target), node("lt", torch.bool, target, length)
    is_hit = node("bitwise_and", torch.bool, *bounds)
    rest = zero
    if miss is not zero:
        count = node("sub", length.dtype, length, node("convert", length.dtype, is_hit))
        product = node("mul", dtype, miss, node("convert", dtype, count))
        rest = node("where", dtype, node("lt", torch.bool, origin, count), product, zero)
    return node("add", dtype, node("where", dtype, is_hit, hit, zero), rest)
