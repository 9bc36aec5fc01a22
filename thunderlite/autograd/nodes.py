"""The autograd node of one piece of a backward.

Its trace is made when first needed, for the cotangents that have come. So an output that goes
unused costs nothing, and the inputs that feed only such outputs get None.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from thunderlite import progress
from thunderlite import torch_internals as internals
from thunderlite.autograd import tables
from thunderlite.autograd.cotangents import in_order_of, strides_of, usual_meta
from thunderlite.autograd.numbers import with_conditions
from thunderlite.autograd.recomputing import Recomputation
from thunderlite.autograd.replay import Derivative, Piece, Replay, SavedTensorChanged
from thunderlite.autograd.unfused import Unfused
from thunderlite.collector import collector_paused
from thunderlite.ir import NumberProxy, TensorProxy, Trace
from thunderlite.ir.resizing import with_symbols
from thunderlite.ops import histories
from thunderlite.transforms.tied_embeddings import embedding_gradients, is_large_table

# Beyond this many traces, a cotangent with other strides is copied, and gets no trace of its own.
_MAX_LAYOUTS = 8

Tensors = Sequence[torch.Tensor | None]
Positions = tuple[int, ...]
# Appends a trace's stages, given the results that may be sparse. Returns conditions on sizes.
Compile = Callable[[list[Trace], Positions], list[Any]]


class _Key(NamedTuple):
    # For each cotangent: None if it is absent, True if it has the usual strides, or its own.
    strides: tuple[Any, ...]
    sparse: Positions


@dataclass(frozen=True)
class _Variant:
    stages: list[Trace]
    run: Callable[..., Any]
    # From the forward's numbers to those of this trace, or to None if it doesn't hold for them.
    numbers: Callable[..., Any]


class Backward:
    def __init__(self, piece: Piece, numbers: Sequence[NumberProxy], region: int | None) -> None:
        """`region` is the checkpoint that the piece lies in."""
        self._numbers = numbers
        self._replay = Replay(piece, {p: p.hint for p in numbers})
        self.inputs, self.outputs = self._replay.inputs, tuple(self._replay.outputs)
        self.extras = self._replay.extras
        self.region = region
        self._usual = list(map(usual_meta, self.outputs))
        self._is_static = all(meta.is_static() for meta in self._usual)
        # The backward for all outputs at once. None if autograd refuses that.
        self.whole: Derivative | None = None
        try:
            if self.outputs:
                self.whole = self._replay.derivative(dict(zip(self.outputs, self._usual)))
        except (SavedTensorChanged, NotImplementedError):
            pass  # The error comes again in the backward, if that gets there, as in eager.
        # The forward guards on these, so other sizes need no other trace and no other values.
        self.size_conditions = self._replay.numbers.take_size_conditions()
        if self.whole is not None:
            self.whole = self.whole._replace(numbers=self._replay.numbers.trace())
        # The values of the forward that any of its traces may need.
        self.needed = self.whole.needed if self.whole else ()
        if self.whole is None or self._replay.numbers.has_conditions:
            self.needed = tuple(dict.fromkeys((*self.needed, *self._replay.saved)))
        # The positions of the inputs that may be embedding tables, and of those that are so here.
        self._large = [i for i, p in enumerate(self.inputs) if is_large_table(p)]
        self.embedded = list(embedding_gradients(self.whole.trace)) if self.whole else []
        self._variants: dict[Any, list[_Variant]] = {}
        self._lock = threading.RLock()
        self.last: _Variant | None = None
        # What makes a function of a trace's last stage.
        self.runnable: Callable[[Trace], Callable[..., Any]] = Trace.python_callable

    @property
    def saved_in_eager(self) -> dict[TensorProxy, int]:
        """Eager checks the versions of these, even of one whose values no gradient depends on."""
        return self._replay.saved

    def prepare(self, recomputation: Recomputation, compile: Compile) -> None:
        """Learn what the forward saves, and how a trace gets from here to its last stage."""
        self._recomputation, self._compile = recomputation, compile
        self.saves = recomputation.positions
        self.unfused = Unfused(self._derive, recomputation, self._numbers, self._replay.has_history)
        self._is_linear = not any(map(self._replay.has_history, self.needed))

    def join(
        self, inputs: Tensors, outputs: Tensors, saved: Tensors, numbers: tuple[Any, ...]
    ) -> Any:
        """`outputs`, with this node as their history."""
        # A second backward has to reach the inputs again.
        handles = () if self._is_linear else tuple(map(histories.handle, inputs))  # type: ignore[arg-type]
        inputs, known = tables.link(inputs, self._large, self.embedded)
        call = self, outputs, [saved[i] for i in self.saves], numbers, handles, known
        return Compiled.apply(call, *inputs)  # type: ignore[no-untyped-call]

    def stages(self) -> list[Trace]:
        """Those of the trace that ran last, or else of the one for all outputs."""
        if self.last is not None or self.whole is None:
            return self.last.stages if self.last else []
        strides = (True,) * len(self.outputs)
        return self._variant(_Key(strides, ()), tuple(p.hint for p in self._numbers))[0].stages

    def run(
        self, saved: list[Any], cotangents: Tensors, numbers: tuple[Any, ...], sparse: Positions
    ) -> Any:
        """It empties `saved`. The inputs at the positions `sparse` may get sparse gradients."""
        given = [t.resolve_conj().resolve_neg() for t in cotangents if t is not None]
        pairs = zip(cotangents, self._usual)
        if self._is_static:
            key = tuple(
                [t if t is None else t.stride() == m.strides or t.stride() for t, m in pairs]
            )
        else:
            key = tuple([t if t is None else strides_of(m, t.shape, t.stride()) for t, m in pairs])
        is_new = (key, sparse) not in self._variants
        if is_new and (len(self._variants) >= _MAX_LAYOUTS or False in key):
            used = (meta for meta, t in zip(self._usual, cotangents) if t is not None)
            given = list(map(in_order_of, given, used))
            key = tuple(None if strides is None else True for strides in key)
        self.last, numbers = self._variant(_Key(key, sparse), numbers)
        return self.last.run(saved, *given, *numbers)

    def _variant(self, key: _Key, numbers: tuple[Any, ...]) -> tuple[_Variant, tuple[Any, ...]]:
        with self._lock:
            for variant in self._variants.get(key, ()):
                if (derived := variant.numbers(*numbers)) is not None:
                    return variant, derived
            with collector_paused(), progress.compiling("a backward"):
                variant = self._make_variant(key, numbers)
                if variant.numbers(*numbers) is None:
                    variant = self._make_variant(key, numbers)
            return variant, variant.numbers(*numbers)

    def _make_variant(self, key: _Key, numbers: tuple[Any, ...]) -> _Variant:
        derivative = self.whole if all(strides is True for strides in key.strides) else None
        if derivative is None or derivative.numbers.python_callable()(*numbers) is None:
            metas = {
                p: meta if strides is True else meta._replace(strides=strides)
                for p, meta, strides in zip(self.outputs, self._usual, key.strides)
                if strides is not None
            }
            derivative = self._derive(metas, numbers, differentiable=False)
        stages = [derivative.trace, self._recomputation.backward(derivative)]
        if key in self._variants:
            # The checker of an operator may answer otherwise for these sizes.
            values = zip(derivative.numbers.output, derivative.numbers.python_callable()(*numbers))
            stages[1] = with_symbols(
                stages[1], {p.symbol: v for p, v in values}, lambda _, new: new
            )
        conditions = self._compile(stages, key.sparse)
        checked = with_conditions(derivative.numbers, conditions).python_callable()
        variant = _Variant(stages, self.runnable(stages[-1]), checked)
        self._variants.setdefault(key, []).append(variant)
        return variant

    def _derive(self, metas: Any, numbers: tuple[Any, ...], differentiable: bool) -> Derivative:
        with self._lock:
            derivative = self._replay.derivative(metas, differentiable)
            if derivative.numbers.python_callable()(*numbers) is not None:
                return derivative
        replay = Replay(self._replay.piece, dict(zip(self._numbers, numbers)), self._replay)
        return replay.derivative(metas, differentiable)


def needed_by(backwards: Sequence[Backward]) -> list[TensorProxy]:
    return list({p: None for backward in backwards for p in backward.needed})


class Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *inputs: torch.Tensor) -> Any:
        ctx.piece, outputs, saved, ctx.numbers, ctx.handles, ctx.tables = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        # The tensors that other nodes save must get no history, or the graph would hold itself.
        return tuple([tensor.detach() for tensor in outputs])

    # Under compiled autograd, Dynamo would trace it.
    @staticmethod
    @internals.hidden_from_dynamo
    def backward(ctx: Any, *cotangents: Any) -> Any:
        piece: Backward = ctx.piece
        if all(t is None for t in cotangents):
            return (None,) * (1 + len(piece.inputs))
        # Like eager's, a node that saves nothing can run any number of times.
        saved = list(ctx.saved_tensors) if piece.saves else []
        is_plain = all(t is None or internals.has_plain_memory(t) for t in cotangents)
        if torch.is_grad_enabled() or not is_plain:
            grads = piece.unfused.run(piece.outputs, cotangents, saved, ctx.numbers, ctx.handles)
            return None, *grads
        # Unless the graph is retained, the list now holds the last references.
        ctx.maybe_clear_saved_tensors()
        if not ctx.tables:
            return None, *piece.run(saved, cotangents, ctx.numbers, ())
        sparse = tables.already_dense(ctx.tables, piece.embedded)
        grads = piece.run(saved, cotangents, ctx.numbers, sparse)
        tables.give_dense(ctx.tables, grads)
        return None, *grads
