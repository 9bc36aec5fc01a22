"""The table of lowerings, and `lower`, which applies one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from thunderlite.ir import BoundSymbol, Level, Namer, Proxy, Symbol, Tag, TensorProxy, sizes
from thunderlite.ops import dtypes, prims
from thunderlite.ops.builder import Builder, Unsupported, Value, require

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}


def lowers(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule for ATen operators: "add" for all pure overloads, or "add.Tensor" for one.

    A rule takes a `Builder` and the operator's arguments, with a `Value` for each tensor. It
    returns a value for each result, which is then converted to that result's dtype. Where the
    operator gives None, as under an `output_mask`, the rule may return anything.
    """

    def register(rule: Rule) -> Rule:
        RULES.update({f"torch.ops.aten.{name}": rule for name in names})
        return rule

    return register


def _rule_for(sym: Symbol) -> Callable[..., Any] | None:
    if sym.level is not Level.OPERATOR or sym.path is None:
        return None
    return RULES.get(sym.path) or (None if sym.written else RULES.get(sym.path.rpartition(".")[0]))


def has_lowering(sym: Symbol) -> bool:
    """Whether `lower` can succeed for some arguments."""
    return _rule_for(sym) is not None


def _check_tensor(t: TensorProxy, device: torch.device) -> None:
    require(t.dtype in dtypes.ALL and t.device == device and not (t.meta.is_conj or t.meta.is_neg))


def _wrapped(builder: Builder, arg: Any) -> Any:
    if isinstance(arg, TensorProxy):
        _check_tensor(arg, builder.device)
        return Value(builder, arg)
    if isinstance(arg, list | tuple):
        return [_wrapped(builder, x) for x in arg]
    if isinstance(arg, Proxy | complex | torch.Tensor) or sizes.is_symbolic(arg):
        require(dtypes.number_type(arg) in (bool, int, float))
        symbol = getattr(arg, "symbol", None)
        return sizes.plain(arg) if symbol is None else symbol
    require(not isinstance(arg, torch.layout) or arg == torch.strided)
    require(type(arg) is not int or dtypes.fits(arg, torch.int64))
    return arg


def _define(builder: Builder, value: Value, output: TensorProxy, view: bool, only: bool) -> None:
    """Make `output` the result of the last prim."""
    require(value.shape == output.shape)
    value = value.to(output.dtype)
    done = builder.bound_symbols
    # One of several results keeps its name, since the others may be made from it.
    is_last = only and bool(done) and done[-1].output is value.proxy
    if view:
        if not is_last:
            prims.reshape(value, value.shape)
    elif not is_last or Tag.VIEW in done[-1].sym.tags or value.proxy.strides != output.strides:
        prims.clone(value, output.strides)
    done[-1] = done[-1].replace(output=output)


def _needed_by(outputs: Iterable[Proxy], statements: list[BoundSymbol]) -> tuple[BoundSymbol, ...]:
    needed, kept = set(outputs), []
    for prim in reversed(statements):
        if prim.output in needed or prim.sym.written or prim.sym.tags - {Tag.VIEW}:
            needed.update(prim.inputs)
            kept.append(prim)
    return tuple(reversed(kept))


def lower(bsym: BoundSymbol, namer: Namer | None = None) -> tuple[BoundSymbol, ...] | None:
    """Prims that compute an operator and define its outputs, or None if it has no lowering."""
    rule = _rule_for(bsym.sym)
    if rule is None or Tag.RANDOM in bsym.own_tags:
        return None
    output = bsym.args[0] if bsym.sym.written else bsym.output
    slots = list(output) if isinstance(output, list | tuple) else [output]
    outputs = [t for t in slots if t is not None]
    if not outputs or not all(isinstance(t, TensorProxy) for t in outputs):
        return None
    builder = Builder(output, outputs[0].device, namer or Namer())
    try:
        for t in outputs:
            _check_tensor(t, builder.device)
        kwargs = {name: _wrapped(builder, arg) for name, arg in bsym.kwargs.items()}
        result = rule(builder, *_wrapped(builder, bsym.args), **kwargs)
        if bsym.sym.written:
            builder.bound_symbols[-1] = builder.bound_symbols[-1].replace(output=bsym.output)
        else:
            values = [result] if isinstance(result, Value) else result
            require(len(values) == len(slots))
            for value, t in zip(values, slots):
                if t is not None:
                    require(value is not None)
                    _define(builder, value, t, Tag.VIEW in bsym.sym.tags, len(outputs) == 1)
    except Unsupported:
        return None
    return _needed_by(outputs, builder.bound_symbols)
