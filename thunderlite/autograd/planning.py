"""Splits a computation into a forward, which records nothing, and a join, which adds the history.

The join runs right after the forward. It applies one autograd node for each piece of the backward,
which hands the forward's results on as its own. Between nodes, a placeholder stands for a tensor
that the program never gets, so a cut costs the forward nothing.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from thunderlite import torch_internals as internals
from thunderlite.autograd import cuts, replaced
from thunderlite.autograd.flow import Flow, tensors_among
from thunderlite.autograd.functions import apply_custom_function
from thunderlite.autograd.nodes import Backward, needed_by
from thunderlite.autograd.recorder import Untraceable
from thunderlite.autograd.replay import Piece
from thunderlite.autograd.watching import Watched
from thunderlite.ir import (
    Aliases,
    BoundSymbol,
    Level,
    NumberProxy,
    Provenance,
    Proxy,
    Symbol,
    Trace,
    contexts,
    marks,
    python_symbol,
    trees,
)
from thunderlite.ops import histories

_JOINED_MARKS = (marks.RESERVE_HOOK, marks.CUSTOM_FUNCTION)
_REBASE = Symbol("rebase", histories.rebase, Level.PYTHON)
_PLACEHOLDER = Symbol("placeholder", histories.placeholder, Level.PYTHON)
_CUSTOM_FUNCTION = Symbol("custom_function", apply_custom_function, Level.PYTHON)
_DETACH = python_symbol("detach", "{0}.detach()")
_UNPACK = python_symbol("unpack", "{0}")
_CLEAR = python_symbol("clear", "{0}.clear()")


class Plan(NamedTuple):
    # It returns two lists: the results that the join takes, and the values that backwards need.
    forward: Trace
    # It takes the forward's inputs and both lists, and returns what the computation does.
    join: Trace
    backwards: list[Backward]


def needs_autograd(trace: Trace) -> bool:
    """For a trace whose statements are stamped with their grad modes."""
    return any(p.requires_grad for p in tensors_among(trace.inputs)) and any(
        bsym.grad_enabled or bsym.sym in _JOINED_MARKS for bsym in trace.bound_symbols
    )


def _operators(bsym: BoundSymbol, opened: Collection[BoundSymbol] = ()) -> Iterator[BoundSymbol]:
    """A call that an executor has claimed stays whole, unless it is among `opened`.

    So does `.data`, whose operator would share a version counter that it doesn't.
    """
    is_kept = bsym.executor is not None and bsym not in opened
    if is_kept or bsym.sym.name == "data" or not (bsym.is_composite and bsym.subsymbols):
        yield bsym
    else:
        for sub in bsym.flattened():
            yield from _operators(sub)


def _statements(trace: Trace) -> list[BoundSymbol]:
    def opening(calls: Collection[BoundSymbol]) -> list[BoundSymbol]:
        return [op for bsym in trace.bound_symbols for op in _operators(bsym, calls)]

    claimed = (b for b in trace.bound_symbols if b.executor is not None and b.grad_enabled)
    doubtful = {call for call in claimed if not replaced.can_differentiate(call)}
    if doubtful:
        flow = Flow(trace.inputs, opening(doubtful))
        doubtful = {call for call in doubtful if any(map(flow.carries_gradient, call.inputs))}
        replaced.warn_of_opened(b for b in trace.bound_symbols if b in doubtful)
    return opening(doubtful)


def _with_extras(op: BoundSymbol, extras: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """Autograd copies what `op` will overwrite, and a `setup_context` may work on its results."""
    uses = (i for i, extra in enumerate(extras) if not set(op.outputs).isdisjoint(extra.inputs))
    at = next(uses, len(extras))
    return [*extras[:at], op, *extras[at:]]


class _Planner:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        statements = _statements(trace)
        # A segment's last statement needs real values, and maybe their real histories.
        asking = [s for s in statements if type(s.output) is Proxy and s.sym not in _JOINED_MARKS]
        self.last = [op for op in asking[-1:] if op.output in trace.outputs]
        self.statements = [op for op in statements if op not in self.last]
        self.flow = Flow(trace.inputs, self.statements)
        self.inputs, self.namer = set(trace.inputs), trace.namer()
        self.numbers = tuple(p for p in trace.inputs if isinstance(p, NumberProxy))
        self.results, self.saved = Proxy("results"), Proxy("saved")
        self.steps: list[BoundSymbol] = []
        self.backwards: list[Backward] = []
        # What the join takes from the forward, and what it defines itself.
        self.taken: dict[Proxy, None] = {}
        self.own = {p for s in self.statements if s.sym in _JOINED_MARKS for p in s.outputs}
        self.own.update(p for s in self.last for p in s.outputs)
        # For each tensor that has a history at this point, the join's tensor with that history.
        self.joined: dict[Proxy, Proxy] = {
            p: p for p in tensors_among(trace.inputs) if p.requires_grad
        }
        # The views that the join has taken for real.
        self.views: dict[Proxy, Proxy] = {}
        results = (*trace.outputs, *(p for op in self.last for p in op.inputs))
        self.watched = Watched(self.flow, self.inputs, results)
        self.rewritten = [p for p in trace.inputs if self.flow.changes.get(p, [-1])[-1] >= 0]
        for group in trace.shared_inputs:
            used = {p for op in self.statements for p in op.inputs}.intersection(group)
            if len(used) > 1 and not used.isdisjoint(self.rewritten):
                cause = "an input that shares memory with another gets a gradient in place"
                raise Untraceable(cause)
        # Its new history would copy the gradient into memory laid out as it is.
        if any(p.meta.may_overlap_itself() for p in tensors_among(self.rewritten)):
            raise Untraceable("an input whose elements share memory gets a gradient in place")

    def emit(self, symbol: Symbol, *args: Any, like: Any) -> Any:
        """`like` is a tensor, or a tuple of such, for the results."""
        output = trees.map_leaves(self.renamed, like)
        self.steps.append(symbol.bind(*args, output=output))
        return output

    def renamed(self, proxy: Proxy) -> Proxy:
        return proxy.renamed(self.namer.like(proxy.name))

    def computed(self, proxy: Any) -> Any:
        """A value as the forward has it."""
        if proxy not in self.inputs and proxy not in self.own:
            self.taken[proxy] = None
        return proxy

    def placeholder(self, proxy: Any) -> Any:
        return self.emit(_PLACEHOLDER, proxy.shape, proxy.dtype, proxy.device, like=proxy)

    def is_final(self, proxy: Proxy, position: int) -> bool:
        return self.flow.changes[self.flow.root(proxy)][-1] <= position

    def body(self, proxy: Proxy, position: int) -> Proxy:
        """The tensor that a node returns for `proxy`."""
        is_real = proxy in self.watched.real and self.is_final(proxy, position)
        return self.computed(proxy) if is_real else self.placeholder(proxy)

    def forget(self, roots: Sequence[Proxy]) -> None:
        """These are getting new histories, and so are their views."""
        if stale := self.joined.keys() & roots:
            self.joined = {p: t for p, t in self.joined.items() if self.flow.root(p) not in stale}

    def publish(self, proxy: Proxy, tensor: Proxy, position: int) -> None:
        if proxy in self.inputs and self.is_final(proxy, position):
            tensor = self.emit(_REBASE, proxy, tensor, like=proxy)
        self.joined[proxy] = tensor

    def real_view(self, proxy: Proxy) -> Proxy:
        """The view taken again by PyTorch, so that autograd knows of the memory that it shares."""
        if proxy not in self.flow.views:
            return self.joined[proxy]
        if proxy not in self.views:
            op = self.flow.views[proxy]
            base = self.real_view(op.inputs[0])
            self.views.update(made := {p: self.renamed(p) for p in op.outputs})
            self.steps.append(op.substituted({op.inputs[0]: base, **made}))
        return self.views[proxy]

    def add_node(self, positions: list[int], exports: list[Any], end: int, region: Any) -> None:
        changed = [root for at in positions for root in self.flow.changed_at[at]]
        backward = None
        if exports:
            piece = Piece(self.flow, positions, set(self.joined), exports)
            backward = Backward(piece, self.numbers, region)
        if backward is None or not backward.outputs:
            self.forget(changed)
            return
        self.backwards.append(backward)
        inputs = tuple(self.joined[p] for p in backward.inputs)
        bodies = tuple(self.body(p, end) for p in backward.outputs)
        symbol = Symbol("autograd_node", backward.join, Level.PYTHON)
        outputs = self.emit(symbol, inputs, bodies, self.saved, self.numbers, like=backward.outputs)
        self.forget(changed)
        for proxy, tensor in zip(backward.outputs, outputs):
            self.publish(proxy, tensor, end)

    def add_nodes(self, start: int, end: int, region: int | None) -> None:
        """For the statements from `start` to `end`, both included."""
        flow = self.flow
        positions = [
            at
            for at in range(start, end + 1)
            if at in flow.changed_at and self.statements[at].sym not in _JOINED_MARKS
        ]
        parts = cuts.connected_parts(flow, positions)
        watched = dict.fromkeys(p for at in range(start, end + 1) for p in self.watched.at[at])
        exports: dict[int, list[Proxy]] = {part[0]: [] for part in parts.values()}
        # A view that is used later is taken again there, from its root.
        for root, part in parts.items():
            wanted_until = max(flow.last_use.get(root, -1), self.watched.until.get(root, -1))
            if root in self.inputs or root in watched or wanted_until > end:
                exports[part[0]].append(root)
        views = sorted((p for p in watched if p in flow.views), key=flow.born.__getitem__)
        real_views = [p for p in views if p in self.watched.aliased and self.is_final(p, end)]
        lone_views = []
        for view in (p for p in views if p not in real_views):
            # The gradient of a view must pass through any watched tensor that it is taken from.
            if flow.root(view) in parts and watched.keys().isdisjoint(flow.bases(view)):
                exports[parts[flow.root(view)][0]].append(view)
            else:
                lone_views.append(view)
        for first, part in {part[0]: part for part in parts.values()}.items():
            self.add_node(part, exports[first], end, region)
        for view in (*real_views, *lone_views):
            if view in self.joined or self.joined.keys().isdisjoint(flow.bases(view)):
                continue
            if view in real_views:
                self.joined[view] = self.real_view(view)
            else:
                self.add_node([], [view], end, region)

    def add_custom_function(self, op: BoundSymbol, position: int) -> None:
        cls, inputs, outputs, differentiable, saved, materialize_grads = op.args
        given = tuple(p and (self.joined.get(p) or self.placeholder(p)) for p in inputs)
        bodies = tuple(
            p and (self.body(p, position) if holds else self.placeholder(p))
            for p, holds in zip(outputs, differentiable)
        )
        marked = {p: i for i, p in enumerate(outputs) if differentiable[i]}
        kept = tuple(marked[p] if p in marked else p and self.visible(p) for p in saved)
        results = tuple(p and self.renamed(p) for p in outputs)
        args = cls, given, bodies, differentiable, kept, materialize_grads
        self.steps.append(_CUSTOM_FUNCTION.bind(*args, output=(op.output, results)))
        self.forget(self.flow.changed_at[position])
        for proxy, i in marked.items():
            self.publish(proxy, results[i], position)

    def visible(self, proxy: Any) -> Any:
        """A value as the program gets it."""
        if not isinstance(proxy, Proxy):
            return proxy
        return self.joined.get(proxy) or self.computed(proxy)

    def join(self) -> Trace:
        ends = cuts.needed_cuts(self.flow, self.watched.at)
        ends |= cuts.cuts_by_outcome(self.flow, (*self.watched.real, *self.rewritten), ends)
        ends |= cuts.cuts_by_size(self.flow, self.trace.inputs, ends)
        start, region = 0, None
        for position, op in enumerate(self.statements):
            if op.sym is marks.CUSTOM_FUNCTION:
                self.add_custom_function(op, position)
            elif op.sym is marks.RESERVE_HOOK:
                self.steps.append(op.replace(args=(self.visible(op.args[0]),)))
            elif op.sym is marks.CHECKPOINT:
                (region,) = op.args
            if position in ends or position == len(self.statements) - 1:
                self.add_nodes(start, position, region)
                start = position + 1
        # Outside no_grad, autograd would link a view of an input to that input.
        aliases = Aliases(self.trace)
        linked = aliases.storages([p for p in self.trace.inputs if p in self.flow.changes])
        for proxy in dict.fromkeys(self.trace.outputs):
            is_made = proxy not in self.joined and proxy not in self.inputs
            if is_made and aliases.storage(proxy) in linked:
                self.joined[proxy] = self.emit(_DETACH, self.computed(proxy), like=proxy)
        for op in self.last:
            # It may run the backward, which frees what is saved as it goes.
            self.steps += (_CLEAR.bind(self.saved), contexts.SET_GRAD_ENABLED.bind(op.grad_enabled))
            self.steps.append(op.substituted({p: self.visible(p) for p in op.inputs}))
        output = trees.map_leaves(self.visible, self.trace.output)
        unpack = [_UNPACK.bind(self.results, output=tuple(self.taken))] if self.taken else []
        decorators = [d for d in self.trace.decorators if d != "torch.no_grad()"]
        if not self.trace.modes.grad_enabled:
            decorators.append("torch.enable_grad()")
        inputs = (*self.trace.inputs, self.results, self.saved)
        return Trace("join", inputs, (*unpack, *self.steps), output, decorators=tuple(decorators))

    def refuse_writes_by_other_inputs(self) -> None:
        """Autograd's stand-ins for two inputs have a version each, and would miss such a write."""
        apart = Aliases(self.trace.replace(bound_symbols=self.statements, shared_inputs=()))
        # By storage: from which position on a use of it may save it.
        since: dict[Proxy, int] = {}
        for backward in self.backwards:
            for proxy, at in (dict.fromkeys(backward.needed, 0) | backward.saved_in_eager).items():
                since[apart.storage(proxy)] = min(at, since.get(apart.storage(proxy), at))
        for group in self.trace.shared_inputs:
            saved, is_checkpointed = set[Proxy](), False
            for position, op in enumerate(self.statements):
                if any(saved - {p} for p in apart.storages(op.writes).intersection(group)):
                    cause = "an input that is saved for the backward is changed through another"
                    raise Untraceable(cause, op.source)
                if op.sym is marks.CHECKPOINT:
                    is_checkpointed = op.args[0] is not None
                elif op.sym is marks.CUSTOM_FUNCTION:
                    kept = tensors_among(marks.FunctionCall(*op.args).saved)
                    saved |= apart.storages(kept).intersection(group)
                elif is_checkpointed:
                    saved |= apart.storages(op.inputs).intersection(group)
                elif op.grad_enabled:
                    used = apart.storages(op.inputs).intersection(group, since)
                    saved.update(p for p in used if since[p] <= position)

    def forward(self) -> Trace:
        needed = needed_by(self.backwards)
        if self.trace.shared_inputs:
            self.refuse_writes_by_other_inputs()
        extras = {at: ops for backward in self.backwards for at, ops in backward.extras.items()}
        statements, wanted = [], set[Proxy](needed)
        for position, op in reversed(list(enumerate(self.statements))):
            for step in reversed(_with_extras(op, extras.get(position, ()))):
                if step is op:
                    if op.sym not in _JOINED_MARKS:
                        statements.append(op)
                elif not wanted.isdisjoint((*step.outputs, *step.writes)):
                    wanted.update(step.inputs)
                    statements.append(step.replace(grad_enabled=op.grad_enabled))
        return self.trace.replace(
            bound_symbols=statements[::-1],
            output=(list(self.taken), needed),
            modes=self.trace.modes._replace(grad_enabled=False),
            decorators=tuple(d for d in self.trace.decorators if d != "torch.no_grad()"),
        )


def joined(forward: Callable[..., Any], join: Callable[..., Any]) -> Callable[..., Any]:
    """The computation, from the callables of its two traces."""

    def computation(*inputs: Any) -> Any:
        with torch.enable_grad(), internals.below_autograd():
            results, saved = forward(*inputs)
        return join(*inputs, results, saved)

    return computation


def differentiate(trace: Trace) -> Plan:
    """Raises `Untraceable` if some backward can't be traced."""
    started = time.perf_counter()
    planner = _Planner(trace)
    join, forward = planner.join(), planner.forward()
    provenance = Provenance("Autograd", time.perf_counter() - started)
    forward, join = (t.replace(provenance=provenance) for t in (forward, join))
    return Plan(forward, join, planner.backwards)
