"""Turns in-place operators into pure ones, which can be merged, moved and fused.

`x.add_(y)` becomes `t = x + y`, and later reads of `x`, or of views of it, read `t`. If `x` is all
of a tensor that the trace made, nothing more is needed. Otherwise a `copy_` writes `t` to `x`, and
so touches only the part of the memory that eager touches. Of successive copies the last one stays.
An in-place operator that no fuser wants is left alone: PyTorch runs it best as it is.
"""

from __future__ import annotations

from typing import Any

import torch

from thunderlite.ir import (
    Aliases,
    BoundSymbol,
    Namer,
    Proxy,
    Tag,
    TensorMeta,
    TensorProxy,
    Trace,
    sizes,
    trace_pass,
    trees,
)
from thunderlite.ops import metadata
from thunderlite.ops.operators import bind_operator, is_pointwise, operator_symbol, out_of_place
from thunderlite.transforms.cpu_constants import without_cpu_constants
from thunderlite.transforms.doubtful_writes import pin_doubtful_writes
from thunderlite.transforms.expansions import expansion, may_expand
from thunderlite.transforms.first_scatters import pure_scatter, with_pure_first_scatters
from thunderlite.transforms.rewriting import Predicate, rewritten, standing_for

aten = torch.ops.aten


# Elementwise, though some versions of PyTorch don't tag them so.
_UNTAGGED = frozenset({"copy", "fill", "hardswish", "leaky_relu"})
# So are these, but what they return is always contiguous.
_TRIANGLES = (aten.tril.default, aten.triu.default)


def _pure_variant(op: Any, result: TensorMeta) -> Any:
    """None unless it is elementwise, so that its result can take its destination's layout."""
    if (pure := out_of_place(op)) is None:
        return None
    if pure in _TRIANGLES:
        return pure if result.strides == sizes.contiguous_strides(result.shape) else None
    is_elementwise = is_pointwise(pure) or operator_symbol(pure).name in _UNTAGGED
    return pure if is_elementwise else None


def pure_steps(op: BoundSymbol, namer: Namer) -> list[BoundSymbol] | None:
    """Pure statements, the last of which gives what `op` would leave in its destination."""
    if len(op.writes) != 1 or op.tags - {Tag.MAY_RAISE}:
        return None
    (target,), fn, args = op.writes, op.sym.fn, op.args
    if fn is aten.zero_.default:
        fn, args = aten.fill_.Scalar, (target, 0)
    meta = target.meta.dense()
    if (pure := _pure_variant(fn, meta)) is None:
        return None
    kwargs = {k: v for k, v in op.kwargs.items() if k not in op.sym.written}
    dtype = metadata.result_dtype(pure, args, kwargs)
    value = TensorProxy(namer.numbered(), meta._replace(dtype=dtype))
    steps = [bind_operator(pure, *args, output=value, **kwargs)]
    if dtype != meta.dtype:
        # Eager must get the chance to refuse. Many operators take no `out=` of another dtype.
        if op.sym.written != (0,) or not torch.can_cast(dtype, meta.dtype):
            return None
        cast = TensorProxy(namer.numbered(), meta)
        steps.append(bind_operator(aten._to_copy.default, value, dtype=meta.dtype, output=cast))
    return standing_for(op, steps)


def _prepared(trace: Trace, is_fused: Predicate, is_replaced: Predicate) -> Trace:
    """With operators in the forms that a fuser can take, where one wants them."""

    def is_wanted(op: BoundSymbol) -> bool:
        return all(map(is_fused, pure_steps(op, Namer()) or [op]))

    def may_be_wanted(op: BoundSymbol) -> bool:
        return is_wanted(pure_scatter(op) or op)

    trace = without_cpu_constants(trace, may_be_wanted, is_replaced)
    trace = with_pure_first_scatters(trace, is_fused, is_replaced)
    if not any(map(may_expand, trace.operators())):
        return trace
    namer = trace.namer()

    def expand(op: BoundSymbol) -> list[BoundSymbol] | None:
        return None if is_replaced(op) else expansion(op, namer, is_wanted)

    statements = [s for bsym in trace.bound_symbols for s in rewritten(bsym, may_expand, expand)]
    return trace.replace(bound_symbols=statements)


class _Functionalizer:
    def __init__(self, trace: Trace, is_fused: Predicate, is_replaced: Predicate) -> None:
        self.is_fused, self.is_replaced = is_fused, is_replaced
        self.aliases = Aliases(trace)
        self.namer = trace.namer()
        self.statements: list[BoundSymbol | None] = []
        self.made_by: dict[Proxy, BoundSymbol] = {}
        # A tensor whose place a pure value has taken for good.
        self.replaced: dict[Proxy, TensorProxy] = {}
        # By storage: the tensor that was last written to, and the value that it now holds.
        self.forwarded: dict[Proxy, tuple[TensorProxy, TensorProxy]] = {}
        # By storage: where the last copy stands, while nothing has read what it wrote.
        self.unread_copy: dict[Proxy, int] = {}
        self.replayed: dict[tuple[BoundSymbol, Proxy], BoundSymbol] = {}
        pinned = pin_doubtful_writes(trace, self.aliases)
        self.program = [s for bsym in pinned for s in self.exposed(bsym)]
        self.replaceable = self.sole_owners(trace)

    def split(self, op: BoundSymbol) -> list[BoundSymbol] | None:
        steps = pure_steps(op, self.namer)
        is_wanted = steps and all(map(self.is_fused, steps)) and not self.is_replaced(op)
        return steps if is_wanted else None

    def exposed(self, bsym: BoundSymbol) -> tuple[BoundSymbol, ...]:
        if bsym.is_composite and bsym.writes and bsym.executor is None:
            operators = bsym.flattened()
            if any(map(self.split, operators)):
                return operators
        return (bsym,)

    def sole_owners(self, trace: Trace) -> set[Proxy]:
        """The tensors that the trace makes and of which all others in their memory are views."""
        owners: dict[Proxy, list[Proxy]] = {}
        fixed = self.aliases.storages(trace.inputs)
        for bsym in self.program:
            if Tag.VIEW not in bsym.tags:
                for p in bsym.outputs:
                    owners.setdefault(self.aliases.storage(p), []).append(p)
            elif not _can_replay(bsym):
                fixed |= self.aliases.storages(bsym.inputs)
        sole = (found[0] for s, found in owners.items() if len(found) == 1 and s not in fixed)
        return {t for t in sole if isinstance(t, TensorProxy) and t.meta.is_dense()}

    def rebased(self, tensor: Proxy, bases: dict[Any, Any]) -> Proxy | None:
        """`tensor`, if it is one of `bases` or a view of one, taken anew of that base's value."""
        chain = []
        while tensor not in bases:
            if (view := self.made_by.get(tensor)) is None:
                return None
            chain.append((view, tensor))
            tensor = view.inputs[0]
        result = bases[tensor]
        for view, wanted in reversed(chain):
            if (view, result) not in self.replayed:
                base: Any = view.inputs[0]
                shift = result.meta.offset - base.meta.offset
                made: Any = {p for s in (view, *view.subsymbols) for p in s.outputs}
                swaps = {
                    p: TensorProxy(
                        self.namer.numbered(), p.meta._replace(offset=p.meta.offset + shift)
                    )
                    for p in sorted(made, key=lambda p: p.name)
                }
                self.replayed[view, result] = view.substituted({**swaps, base: result})
                self.statements.append(self.replayed[view, result])
            result = self.replayed[view, result].outputs[view.outputs.index(wanted)]
        return result

    def in_memory(self, tensor: Proxy) -> Proxy:
        """The tensor that writes go to, and that the caller gets."""
        return (self.replaced and self.rebased(tensor, self.replaced)) or tensor

    def readable(self, tensor: Proxy, any_layout: bool) -> Proxy:
        storage = self.aliases.storage(tensor)
        if storage in self.forwarded:
            target, value = self.forwarded[storage]
            if any_layout and self.same_place(tensor, target):
                return value
            if target.meta.is_dense() and (found := self.rebased(tensor, {target: value})):
                return found
        self.unread_copy.pop(storage, None)
        return self.in_memory(tensor)

    def visit(self, bsym: BoundSymbol) -> None:
        if Tag.VIEW in bsym.tags and _can_replay(bsym):
            self.made_by.update(dict.fromkeys(bsym.outputs, bsym))
            self.statements.append(bsym)
        elif not bsym.is_composite and (steps := self.split(bsym)):
            self.write(bsym, steps)
        else:
            # It may write to, or return a view of, these storages, so it needs the real memory.
            for storage in self.aliases.written_by(bsym):
                self.forwarded.pop(storage, None)
            kept = self.aliases.storages(bsym.outputs)
            swaps = {}
            for p in bsym.inputs:
                if self.aliases.storage(p) in kept:
                    self.unread_copy.pop(self.aliases.storage(p), None)
                    swaps[p] = self.in_memory(p)
                else:
                    swaps[p] = self.readable(p, any_layout=False)
            self.statements.append(bsym.substituted({a: b for a, b in swaps.items() if a is not b}))

    def write(self, op: BoundSymbol, steps: list[BoundSymbol]) -> None:
        (target,), value = op.writes, steps[-1].output
        storage = self.aliases.storage(target)
        swaps = {p: self.readable(p, any_layout=True) for p in steps[0].inputs}
        self.statements += (steps[0].substituted(swaps), *steps[1:])
        previous = self.forwarded.pop(storage, None)
        if target in self.replaceable:
            self.replaced[target] = value
            self.unread_copy.pop(storage, None)
            return
        if storage in self.unread_copy and previous and self.same_place(target, previous[0]):
            self.statements[self.unread_copy[storage]] = None
        destination = self.in_memory(target)
        copy = bind_operator(aten.copy_.default, destination, value, output=destination)
        self.unread_copy[storage] = len(self.statements)
        self.statements += standing_for(op, [copy])
        self.forwarded[storage] = target, value

    def base_of(self, tensor: Proxy) -> Proxy:
        while tensor in self.made_by:
            tensor = self.made_by[tensor].inputs[0]
        return tensor

    def same_place(self, a: Any, b: Any) -> bool:
        """Offsets can be compared only between views of one tensor."""
        return a is b or (a.meta == b.meta and self.base_of(a) is self.base_of(b))


def _can_replay(view: BoundSymbol) -> bool:
    """`as_strided` addresses the memory itself, which a new value doesn't share."""
    tensors = [p for p in view.inputs if isinstance(p, TensorProxy)]
    by_address = any(op.sym.name.startswith("as_strided") for op in view.operators())
    same_dtype = all(getattr(p, "dtype", None) == tensors[0].dtype for p in view.outputs)
    return len(view.inputs) == len(tensors) == 1 and same_dtype and not by_address


@trace_pass("Functionalize")
def functionalize(trace: Trace, is_fused: Predicate, is_replaced: Predicate) -> Trace:
    """`is_fused` says whether some fusion executor would take a pure operator.

    `is_replaced` says whether an operator executor gets an in-place operator as it stands.
    """
    trace = _prepared(trace, is_fused, is_replaced)
    if not any(bsym.writes for bsym in trace.bound_symbols):
        return trace
    state = _Functionalizer(trace, is_fused, is_replaced)
    for bsym in state.program:
        state.visit(bsym)
    output = trees.substitute(trace.output, {p: state.in_memory(p) for p in trace.outputs})
    return trace.replace(bound_symbols=filter(None, state.statements), output=output)
