"""The slow way through a piece: PyTorch's operators, which autograd can record and vmap can batch.

A backward that is differentiated needs the forward's values with their histories. So it computes
them from what was saved, and links them to the inputs by a node that goes this same way.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from thunderlite.autograd.cotangents import in_order_of, usual_meta
from thunderlite.autograd.recomputing import Recomputation, without_autocast
from thunderlite.autograd.replay import Derivative
from thunderlite.ir import NumberProxy, Proxy, TensorMeta, TensorProxy
from thunderlite.ops.fallback import for_torch

Tensors = Sequence[Any]
Derive = Callable[[Mapping[TensorProxy, TensorMeta], tuple[Any, ...], bool], Derivative]


class _Program(NamedTuple):
    needed: Sequence[TensorProxy]
    numbers: Callable[..., Any]
    recompute: Callable[..., Any]
    run: Callable[..., Any]


class Unfused:
    def __init__(
        self,
        derive: Derive,
        recomputation: Recomputation,
        numbers: Sequence[NumberProxy],
        has_history: Callable[[Proxy], bool],
    ) -> None:
        self._derive, self._recomputation = derive, recomputation
        self._numbers, self._has_history = numbers, has_history
        self._programs: dict[Any, _Program] = {}

    def _program(self, roots: tuple[TensorProxy, ...], numbers: tuple[Any, ...]) -> _Program:
        key = roots, torch.is_grad_enabled()
        program = self._programs.get(key)
        if program is None or program.numbers(*numbers) is None:
            derivative = self._derive({p: usual_meta(p) for p in roots}, numbers, key[1])
            recompute = for_torch(self._recomputation.values(derivative.needed, self._numbers))
            traces = derivative.numbers, recompute, without_autocast(derivative.trace)
            program = _Program(derivative.needed, *(t.python_callable() for t in traces))
            self._programs[key] = program
        return program

    def run(
        self,
        roots: Sequence[TensorProxy],
        cotangents: Tensors,
        saved: Tensors,
        numbers: tuple[Any, ...],
        handles: Tensors,
    ) -> Any:
        """From any tensors of the piece to its inputs, for which `handles` stand."""
        given = {p: t for p, t in zip(roots, cotangents) if t is not None}
        program = self._program(tuple(given), numbers)
        with torch.no_grad():
            found = program.recompute(*saved, *numbers)
        values = {p: tensor.detach() for p, tensor in zip(program.needed, found)}
        if torch.is_grad_enabled() and (linked := list(filter(self._has_history, values))):
            call = self, linked, [values[p] for p in linked], saved, numbers
            values.update(zip(linked, Recomputed.apply(call, *handles)))  # type: ignore[no-untyped-call]
        dense = [in_order_of(tensor, usual_meta(p)) for p, tensor in given.items()]
        return program.run(*values.values(), *dense, *program.numbers(*numbers))


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *handles: torch.Tensor) -> Any:
        ctx.piece, ctx.roots, values, saved, ctx.numbers = call
        ctx.handles = handles
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(tensor.detach() for tensor in saved))
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        if all(t is None for t in cotangents):
            return (None,) * (1 + len(ctx.handles))
        args = ctx.roots, cotangents, ctx.saved_tensors, ctx.numbers, ctx.handles
        return None, *ctx.piece.run(*args)
