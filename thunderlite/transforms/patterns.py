"""Finds what the parameters of a pattern may stand for, by the names of calls and the flow of data.

It errs towards yes. Which operators a pattern comes to depends on the shapes of its arguments, so
only once those are known can it be traced, and be compared exactly.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import fx

from thunderlite.ir import BoundSymbol, Level, Proxy, TensorProxy
from thunderlite.ops import torch_calls
from thunderlite.ops.operators import named_arguments

Bindings = dict[fx.Node, Any]

COMMUTATIVE = frozenset({"add", "mul"})
_NAMES = {
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "invert": "bitwise_not",
}
_CASTS = frozenset("to type type_as float double half bfloat16 long int bool".split())
# Where these have nothing to do they return their argument, and are in no trace.
_MAY_BE_ABSENT = _CASTS | {"contiguous", "flatten", "dropout"}


def _name(node: fx.Node) -> str:
    if node.target is getattr:
        return str(node.args[1])
    if isinstance(node.target, str):
        return node.target
    if torch_calls.is_torch_call(node.target):
        return torch_calls.symbol_for(node.target).name
    return str(node.target.__name__).rstrip("_")


def _family(name: str) -> str:
    name = name.partition(".")[0]
    return "to" if name in _CASTS else _NAMES.get(name, name)


class Pattern:
    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn, graph = fn, fx.Graph()
        tracer = fx.proxy.GraphAppendingTracer(graph)
        names = inspect.signature(fn).parameters
        self.parameters = [graph.placeholder(f"p{i}") for i in range(len(names))]
        try:
            result = fn(*(fx.Proxy(node, tracer) for node in self.parameters))
        except fx.proxy.TraceError as error:
            raise TypeError("A pattern can't branch or loop on its arguments") from error
        if not isinstance(result, fx.Proxy) or result.node in self.parameters:
            raise TypeError("A pattern must compute one tensor from its arguments, and return it")
        self.root = result.node
        # Sizes, dtypes and what is computed from those alone.
        self._facts: set[fx.Node] = set()
        for node in graph.nodes:
            if node.op != "placeholder":
                self._note(node)
        for name, node in zip(names, self.parameters):
            if all(user in self._facts for user in node.users):
                raise TypeError(f"The pattern passes its parameter {name} to no call of torch")

    def _note(self, node: fx.Node) -> None:
        name, is_python = _name(node), not torch_calls.is_torch_call(node.target)
        is_query = name in torch_calls.METADATA_QUERIES and not (name == "type" and node.args[1:])
        if is_query or (is_python and self._facts.issuperset(node.all_input_nodes)):
            self._facts.add(node)
        elif (name.endswith("_") and name[:2] != "__") or node.kwargs.get("inplace") is True:
            raise TypeError(f"A pattern can't work in place, as {name} does")

    def bindings(self, result: Proxy, made_by: Mapping[Proxy, BoundSymbol]) -> Iterator[list[Any]]:
        """Arguments for which the pattern may be what computes `result`."""
        for found in _Search(self._facts, made_by).match(self.root, result, {}):
            if all(node in found for node in self.parameters):
                yield [found[node] for node in self.parameters]


class _Search:
    def __init__(self, facts: set[fx.Node], made_by: Mapping[Proxy, BoundSymbol]) -> None:
        self._facts, self._made_by = facts, made_by

    def match(self, node: Any, value: Any, found: Bindings) -> Iterator[Bindings]:
        if isinstance(node, tuple | list) and isinstance(value, tuple | list):
            yield from self._match_all(list(zip(node, value)), found)
        elif not isinstance(node, fx.Node) or node in self._facts:
            if not isinstance(value, TensorProxy):
                yield found
        elif node in found:
            if found[node] is value or (not isinstance(value, Proxy) and found[node] == value):
                yield found
        elif node.op == "placeholder" or not isinstance(value, TensorProxy):
            # What Python computes from a number is checked with the operators.
            yield {**found, node: value}
        else:
            if (bsym := self._made_by.get(value)) is not None:
                yield from self._match_call(node, bsym, {**found, node: value})
            if _name(node) in _MAY_BE_ABSENT and node.args:
                yield from self.match(node.args[0], value, {**found, node: value})

    def _match_all(self, pairs: Sequence[tuple[Any, Any]], found: Bindings) -> Iterator[Bindings]:
        if not pairs:
            yield found
            return
        for more in self.match(*pairs[0], found):
            yield from self._match_all(pairs[1:], more)

    def _match_call(self, node: fx.Node, bsym: BoundSymbol, found: Bindings) -> Iterator[Bindings]:
        name, theirs, args = _family(_name(node)), _family(bsym.sym.name), node.args
        if isinstance(bsym.output, tuple | list) and node.target in (operator.getitem, getattr):
            if isinstance(args[0], fx.Node) and args[0].op != "placeholder":
                yield from self._match_call(args[0], bsym, found)
        elif name == theirs:
            yield from self._match_all(_paired(args, node.kwargs, bsym), found)
            if name in COMMUTATIVE and len(args) == 2:
                yield from self._match_all(_paired(args[::-1], node.kwargs, bsym), found)
        elif (name, theirs) == ("sub", "rsub"):
            yield from self._match_all(_paired(args[::-1], node.kwargs, bsym), found)
        elif (name, theirs) == ("div", "mul") and len(args) == len(bsym.args) == 2:
            # A number over a tensor is the tensor's reciprocal times the number.
            inner = self._made_by.get(bsym.args[0])
            if inner is not None and inner.sym.name == "reciprocal":
                yield from self._match_all(list(zip(args, (bsym.args[1], inner.args[0]))), found)


def _paired(
    args: Sequence[Any], kwargs: Mapping[str, Any], bsym: BoundSymbol
) -> list[tuple[Any, Any]]:
    """The arguments of a pattern's call, each with that of `bsym`, where one can be told."""
    given = dict(bsym.kwargs)
    order: list[str] = []
    if inspect.isfunction(bsym.sym.fn):
        bound = inspect.signature(bsym.sym.fn).bind(*bsym.args, **bsym.kwargs)
        bound.apply_defaults()
        given, order = dict(bound.arguments), list(bound.arguments)
    else:
        same = [op for op in bsym.operators() if op.sym.name.strip("_") == bsym.sym.name]
        if len(same) == 1 and same[0].sym.level is Level.OPERATOR and same[0].sym.path:
            named = named_arguments(same[0].sym.fn, same[0].args, same[0].kwargs)
            given, order = {**named, **dict(zip(named, bsym.args)), **given}, list(named)
    # Without names to go by, what one passes by keyword is what the other passes last.
    unnamed = [v for k, v in bsym.kwargs.items() if k not in kwargs]
    rest = [given[k] for k in order[len(bsym.args) :]] if order else unnamed
    pairs = list(zip(args, (*bsym.args, *rest)))
    spare = iter(bsym.args[len(args) :])
    pairs += ((x, given[k] if k in given else next(spare, None)) for k, x in kwargs.items())
    # Constants are compared later, among the operators.
    return [(x, value) for x, value in pairs if isinstance(x, fx.Node | tuple | list)]
