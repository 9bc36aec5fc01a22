"""Runs one piece of a forward under PyTorch's autograd, and records the backward that it gives."""

from __future__ import annotations

import bisect
import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

from thunderlite import torch_internals as internals
from thunderlite.autograd import replaced
from thunderlite.autograd.flow import Flow, free_tensors, tensors_among
from thunderlite.autograd.numbers import Numbers
from thunderlite.autograd.recorder import Recorder, StandIn, Untraceable, in_trace
from thunderlite.ir import (
    BoundSymbol,
    Level,
    Namer,
    NumberProxy,
    Proxy,
    SourceLine,
    Tag,
    TensorMeta,
    TensorProxy,
    Trace,
    trace_pass,
    trees,
)
from thunderlite.ops import histories
from thunderlite.ops.dtypes import is_inexact
from thunderlite.ops.replacements import tensor_results
from thunderlite.transforms import dce
from thunderlite.transforms.settings import in_plain_state

P = ParamSpec("P")
T = TypeVar("T")

aten = torch.ops.aten

_REARRANGING = (aten.t.default, aten.transpose.int, aten.permute.default, aten.view.default)
_MODIFIED = (
    "one of the variables needed for gradient computation has been modified by an inplace "
    "operation: {what}, which is saved at {where}"
)


class SavedTensorChanged(RuntimeError):
    """The forward writes to a tensor after autograd has saved it."""


def _in_fresh_thread(fn: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(fn)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        return in_plain_state(functools.partial(fn, *args, **kwargs))

    return run


@dataclass(frozen=True)
class Piece:
    """The statements that one autograd node differentiates."""

    flow: Flow
    positions: Sequence[int]
    # The tensors that have a history when it starts.
    joined: Collection[Proxy]
    # Those whose histories it has to hand on.
    exports: Sequence[TensorProxy]


class _Saved(NamedTuple):
    proxy: TensorProxy
    position: int
    is_overwritten: bool
    source: SourceLine | None


class Derivative(NamedTuple):
    # From saved values, cotangents and numbers, to a gradient or None for each input of the piece.
    trace: Trace
    needed: tuple[TensorProxy, ...]
    numbers: Trace


class Replay:
    """The autograd graph of a piece, for one set of values of the run-time numbers."""

    @_in_fresh_thread
    def __init__(
        self, piece: Piece, values: Mapping[NumberProxy, Any], earlier: Replay | None = None
    ) -> None:
        self.piece = piece
        self.numbers = Numbers(values)
        self._position = 0
        self._source: SourceLine | None = None
        self._recorder = Recorder(self.numbers, Namer(), lambda: self._source)
        self._tensors: dict[Proxy, Any] = {}
        self._leaves: dict[TensorProxy, StandIn] = {}
        self._rewritten = {root for at in piece.positions for root in piece.flow.changed_at[at]}
        # The number of the first autograd node of each statement, with its line.
        self._sources: list[tuple[int, SourceLine | None]] = [(-1, None)]
        # By position: what must run before that statement, such as autograd's copy of a tensor
        # that is about to be overwritten.
        self.extras: dict[int, list[BoundSymbol]] = {}
        self._saved: list[_Saved] = []
        # Results of such statements for which the forward has other names.
        self._replaced: dict[Proxy, Proxy] = {}
        with self._recording(self._recorder):
            for self._position in piece.positions:
                self._replay(piece.flow.statements[self._position])
            self._position += 1
            self.outputs = [p for p in piece.exports if self._tensor(p).requires_grad]
        self._tensors = {**self._recorder.made, **self._tensors}
        self.inputs = list(self._leaves)
        if earlier is not None:
            same = dict(zip(self._extra_values(), earlier._extra_values()))
            self._tensors.update({b: self._tensors[a] for a, b in same.items()})
            self._replaced.update(same)

    def _extra_values(self) -> list[Proxy]:
        made = (p for ops in self.extras.values() for op in ops for p in op.outputs)
        return [p for p in made if p not in self._replaced]

    @property
    def saved(self) -> dict[TensorProxy, int]:
        """All that autograd has saved and could use, with the position where it first does."""
        found: dict[TensorProxy, int] = {}
        for proxy, position, is_overwritten, _ in self._saved:
            kept = self._replaced.get(proxy, proxy)
            if isinstance(kept, TensorProxy) and not is_overwritten:
                found.setdefault(kept, position)
        return found

    def has_history(self, proxy: Proxy) -> bool:
        return proxy in self._tensors and self._tensors[proxy].requires_grad

    @contextlib.contextmanager
    def _recording(self, recorder: Recorder) -> Iterator[None]:
        self._recorder = recorder
        try:
            with (
                torch.autograd.set_multithreading_enabled(False),
                torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack),
                recorder,
            ):
                yield
        except (Untraceable, SavedTensorChanged):
            raise
        except Exception as error:
            if isinstance(error, NotImplementedError) and "derivative for" in str(error):
                raise
            cause = f"a backward can't be traced: {str(error).partition(chr(10))[0].rstrip('.')}"
            raise Untraceable(cause, self._source) from None

    def _pack(self, tensor: Any) -> Any:
        if type(tensor) is not StandIn:
            return tensor
        # An operator's results are saved after it has run, and its arguments before.
        since = self._position + (self._recorder.expected is None)
        is_overwritten = self.piece.flow.is_overwritten(tensor.proxy, since)
        self._saved.append(_Saved(tensor.proxy, self._position, is_overwritten, self._source))
        return self._saved[-1]

    def _unpack(self, saved: Any) -> Any:
        if not isinstance(saved, _Saved):
            return saved
        if saved.is_overwritten:
            where = saved.source and f"{saved.source.filename}:{saved.source.line}"
            raise SavedTensorChanged(_MODIFIED.format(what=saved.proxy.describe(), where=where))
        proxy: Any = self._replaced.get(saved.proxy, saved.proxy)
        tensor = self._recorder.stand_in(proxy)
        tensor.is_unpacked = True
        return tensor

    def _tensor(self, proxy: Any) -> Any:
        if not isinstance(proxy, TensorProxy):
            return self.numbers.from_ir(proxy)
        if proxy not in self._tensors:
            flow, stand_in = self.piece.flow, self._recorder.stand_in
            is_stale = proxy in flow.views and flow.root(proxy) in self._rewritten
            if proxy in self.piece.joined and not is_stale:
                leaf = self._leaves[proxy] = stand_in(proxy, requires_grad=True)
                is_written = proxy in self._rewritten
                self._tensors[proxy] = (
                    histories.rebase(stand_in(proxy), leaf) if is_written else leaf
                )
            elif proxy in flow.views and flow.carries_gradient(proxy):
                self._run(flow.views[proxy], wanted=proxy)
            else:
                self._tensors[proxy] = stand_in(proxy)
        return self._tensors[proxy]

    def _replay(self, op: BoundSymbol) -> None:
        self._source = op.source
        self._sources.append((internals.next_node_number(), op.source))
        if not any(self._tensor(p).requires_grad for p in tensors_among(op.inputs)):
            return
        if op.sym.level is Level.OPERATOR and isinstance(op.sym.fn, internals.OPERATOR_TYPES):
            self._run(op)
        elif replaced.is_one_step(op):
            self._run_as_one_step(op)
        else:
            self._run_opaque(op)
        if self._recorder.statements:
            self.extras[self._position], self._recorder.statements = self._recorder.statements, []

    def _run(self, op: BoundSymbol, wanted: Proxy | None = None) -> None:
        args, kwargs = trees.map_leaves(self._tensor, (op.args, dict(op.kwargs)))
        assert op.sym.fn is not None
        self._recorder.expected = op
        result = op.sym.fn(*args, **kwargs)
        if self._recorder.expected is not None:
            self._recorder.expected = None
            raise Untraceable(f"{op.sym.name} can't be run under autograd again", op.source)
        for proxy, tensor in zip(trees.leaves(op.output), trees.leaves(result)):
            # Of several views, some may have a history of their own already.
            if type(tensor) is StandIn and (proxy is wanted or proxy not in self.piece.joined):
                self._tensors.setdefault(proxy, tensor)

    def _run_opaque(self, op: BoundSymbol) -> None:
        """An executor's or a transform's own function has the derivative of what it stands for.

        Those operators join the forward, and stay there only if the backward needs their results.
        """
        if op.writes or Tag.RANDOM in op.tags:
            raise Untraceable(f"{op.sym.name} can't be differentiated, or run twice", op.source)
        local = self._run_operators(op, {})
        for proxy in tensors_among(op.outputs):
            self._tensors[proxy] = tensor = local[proxy]
            if not self.piece.flow.is_overwritten(proxy, self._position):
                self._replaced[tensor.proxy] = proxy
            tensor.proxy = proxy

    def _run_operators(self, op: BoundSymbol, local: dict[Proxy, Any]) -> dict[Proxy, Any]:
        """`local` stands in for inputs, and gains the tensors that they make."""

        def value(leaf: Any) -> Any:
            return local[leaf] if isinstance(leaf, Proxy) and leaf in local else self._tensor(leaf)

        for step in op.operators():
            args, kwargs = trees.map_leaves(value, (step.args, dict(step.kwargs)))
            try:
                with torch.set_grad_enabled(step.grad_enabled is not False):
                    result = step.sym.fn(*args, **kwargs)  # type: ignore[misc]
            except Exception as error:
                cause = f"{step.sym.name} can't be differentiated: {error}"
                raise Untraceable(cause, op.source) from None
            pairs = zip(trees.leaves(step.output), trees.leaves(result))
            local.update({p: tensor for p, tensor in pairs if isinstance(p, TensorProxy)})
        return local

    def _reaches(self, op: BoundSymbol) -> dict[TensorProxy, Collection[Proxy]]:
        """For each result of a replaced call, the inputs that its gradient goes to."""
        varying = [p for p in tensors_among(op.inputs) if self._tensor(p).requires_grad]
        results = tensor_results(op)
        if replaced.is_described(op):
            inexact = (p for p in results if is_inexact(p.dtype))
            return {**dict.fromkeys(results, ()), **dict.fromkeys(inexact, varying)}
        # A trial on tensors of its own, which leaves no mark.
        recorder = self._recorder
        statements, saved, made = len(recorder.statements), len(self._saved), dict(recorder.made)
        local: dict[Proxy, Any] = {p: recorder.stand_in(p) for p in tensors_among(op.inputs)}
        for proxy in varying:
            histories.rebase(local[proxy], recorder.stand_in(proxy, requires_grad=True))
        self._run_operators(op, local)
        reaches = {p: replaced.leaves_behind(local[p]) for p in results}
        del recorder.statements[statements:], self._saved[saved:]
        recorder.made = made
        return dict(reaches)

    def _run_as_one_step(self, op: BoundSymbol) -> None:
        flow, inputs, reaches = self.piece.flow, tensors_among(op.inputs), self._reaches(op)
        tensors = list(map(self._tensor, inputs))
        # Eager may not save these, so the program is free to change them.
        saved = [
            t.clone() if flow.is_overwritten(p, self._position) else t
            for p, t in zip(inputs, tensors)
        ]
        # Results that the program changes are made again, if they would come out the same.
        is_changed = any(flow.is_overwritten(p, self._position + 1) for p in reaches)
        is_made_again = is_changed and op.tags.isdisjoint((Tag.RANDOM, Tag.EFFECT))
        saves_results = op.sym.derivative.needs_result and not is_made_again  # type: ignore[attr-defined]
        numbers = self.numbers.given
        step = replaced.Step(
            op, lambda: self._recorder, inputs, saved, reaches, saves_results, numbers
        )
        self._tensors.update(zip(reaches, replaced.OneStep.apply(step, *tensors)))  # type: ignore[no-untyped-call]

    def _running_source(self) -> SourceLine | None:
        at = bisect.bisect(self._sources, internals.running_node_number(), key=lambda s: s[0])
        self._source = self._sources[at - 1][1]
        return self._source

    @_in_fresh_thread
    def derivative(
        self, cotangents: Mapping[TensorProxy, TensorMeta], differentiable: bool = False
    ) -> Derivative:
        """The backward for these tensors of the piece, given cotangents with this metadata."""
        given = tuple(TensorProxy(f"grad_{p.name}", meta) for p, meta in cotangents.items())
        trace = _backward(Trace("backward", given, (), ()), self, list(cotangents), differentiable)
        numbers = self.numbers.trace()
        needed = trace.inputs[: len(trace.inputs) - len(given)]
        trace = trace.replace(inputs=(*trace.inputs, *numbers.output))
        return Derivative(trace, tuple(tensors_among(needed)), numbers)

    def gradients(
        self, roots: Sequence[Proxy], cotangents: Sequence[Any], differentiable: bool
    ) -> tuple[list[BoundSymbol], tuple[Any, ...]]:
        recorder = Recorder(self.numbers, Namer(), self._running_source)
        count = len(self._saved)
        with (
            internals.without_compiled_autograd(),
            self._recording(recorder),
            torch.autograd.set_detect_anomaly(False),
        ):
            grads = torch.autograd.grad(
                [self._tensors[p] for p in roots],
                list(self._leaves.values()),
                [recorder.stand_in(p, differentiable) for p in cotangents],
                retain_graph=True,
                create_graph=differentiable,
                allow_unused=True,
            )
        del self._saved[count:]
        return recorder.statements, tuple(map(in_trace, grads))


def _without_idle_views(statements: Sequence[BoundSymbol], gradients: Sequence[Any]) -> Any:
    """As in `t(t(x))` for a linear layer's weight. Autograd adds in place only to `x` itself."""
    bases = {op.output: op.args[0] for op in statements if op.sym.fn in _REARRANGING}

    def earliest(gradient: Any) -> Any:
        tensor = gradient
        while tensor in bases:
            tensor = bases[tensor]
            gradient = tensor if tensor.meta == gradient.meta else gradient
        return gradient

    return tuple(map(earliest, gradients))


@trace_pass("Autograd")
def _backward(empty: Trace, replay: Replay, roots: list[Any], differentiable: bool) -> Trace:
    statements, output = replay.gradients(roots, empty.inputs, differentiable)
    output = _without_idle_views(statements, output)
    trace = dce(empty.replace(bound_symbols=statements, output=output))
    given = set(trace.inputs)
    needed = [p for p in free_tensors(trace.bound_symbols, trace.outputs) if p not in given]
    return trace.replace(inputs=(*needed, *trace.inputs))
