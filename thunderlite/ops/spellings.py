"""The functions that a statement is a call of, as users see it.

`torch.relu(x)`, `x.relu()`, `F.relu(x)` and `aten.relu(x)` are one function to them.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Iterator
from typing import Any

import torch

from thunderlite import torch_internals as internals
from thunderlite.ir import BoundSymbol, Level
from thunderlite.ops import torch_calls
from thunderlite.ops.signatures import IDLE_KEYWORD, parameters_of

_NAMESPACES = (torch, torch.Tensor, torch.nn.functional)


def schemas_named(name: str) -> list[Any]:
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    return [internals.schema_of(getattr(packet, overload)) for overload in overloads]


def _starts_with_tensor(schema: Any) -> bool:
    return bool(schema.arguments) and str(schema.arguments[0].type) == "Tensor"


@functools.cache
def namesakes(fn: Any) -> tuple[Any, ...]:
    """The functions and the method of its name, itself included.

    It has none where their arguments differ in order, as those of `where` and `embedding` do.
    """
    symbol = torch_calls.symbol_for(fn)
    found = [getattr(namespace, symbol.name, None) for namespace in _NAMESPACES]
    firsts = {s.arguments[0].name for s in schemas_named(symbol.name) if _starts_with_tensor(s)}
    if firsts != {"self"} or not any(symbol.fn is other for other in found):
        return (symbol.fn,)
    return tuple(filter(None, found))


def _is_composite_operator(bsym: BoundSymbol) -> bool:
    """An operator such as `aten.linear` is made of others, and never dispatched itself."""
    name = bsym.sym.name
    is_builtin = type(bsym.sym.fn) is types.BuiltinFunctionType
    is_hidden = all(op.sym.name != name for op in bsym.subsymbols)
    return is_builtin and is_hidden and hasattr(getattr(torch.ops.aten, name, None), "overloads")


def operators_called(bsym: BoundSymbol) -> list[Any]:
    """The ATen operators that it is a call of, with its own arguments."""
    found = [getattr(bsym.sym.fn, "overloadpacket", None)]
    if bsym.sym.level is Level.CALL and _is_composite_operator(bsym):
        found.append(packet := getattr(torch.ops.aten, bsym.sym.name))
        if set(packet.overloads()) - {"out"} == {"default"} and "out" not in bsym.kwargs:
            found.append(packet.default)
    return list(filter(None, found))


def _takes_the_same(other: Any, bsym: BoundSymbol) -> bool:
    """Whether the call's arguments would mean the same to `other`."""
    count, keywords = len(bsym.args), [key for key in bsym.kwargs if key != IDLE_KEYWORD]
    ours, theirs = (parameters_of(fn, count, keywords) for fn in (bsym.sym.fn, other))
    if not (ours and theirs) or any(a.name != b.name for a, b in zip(ours[1:count], theirs[1:])):
        return False
    # A method takes a list spread out, as in `x.reshape(6)`. `F` has words for some numbers.
    kinds = {str(s.arguments[1].type) for s in schemas_named(bsym.sym.name) if s.arguments[1:]}
    is_spread = count > 1 and "List[int]" in kinds and not isinstance(bsym.args[1], tuple | list)
    return "reduction" not in keywords and not (is_spread and bsym.sym.template)


def spellings(bsym: BoundSymbol) -> Iterator[tuple[Any, BoundSymbol]]:
    """Each function, with the statement that holds the arguments which it would be given."""
    fn, name = bsym.sym.fn, bsym.sym.name
    yield fn, bsym
    is_call = bsym.sym.level is Level.CALL and torch_calls.is_torch_call(fn)
    if is_call or bsym.sym.level is Level.OPERATOR:
        yield from ((op, bsym) for op in operators_called(bsym))
    if not is_call:
        return
    if bsym.sym.template is not None and getattr(torch.Tensor, name, fn) is not fn:
        # `x += y` is `x.add_(y)`.
        yield getattr(torch.Tensor, name), bsym
    alike = [other for other in namesakes(fn) if other is not fn and _takes_the_same(other, bsym)]
    yield from ((other, bsym) for other in alike)
    # `F.relu` and its like only pass their arguments on to the `torch` function of that name.
    if len(bsym.subsymbols) == 1:
        (op,) = bsym.subsymbols
        inner = getattr(torch, op.sym.name, fn)
        if bsym.sym.path == f"torch.nn.functional.{op.sym.name}" and inner not in (fn, *alike):
            yield inner, op
