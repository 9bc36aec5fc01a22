"""Decides, by a minimum cut, which values the forward saves and which a backward computes again.

Costs are in bytes. Only what a fusion executor takes is computed again, and no reduction that
shrinks its input much. Inside a checkpoint, everything is that can be.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunderlite import ops
from thunderlite.autograd.checkpoints import has_no_effect, steps_to_repeat, without_statistics
from thunderlite.autograd.flow import free_tensors, tensors_among
from thunderlite.autograd.nodes import Backward, Compile, needed_by
from thunderlite.autograd.recomputing import Recomputation
from thunderlite.autograd.redrawing import with_generator_states
from thunderlite.fusion.max_flow import UNLIMITED, Network
from thunderlite.ir import (
    Aliases,
    BoundSymbol,
    Proxy,
    Tag,
    TensorProxy,
    Trace,
    function_symbol,
    marks,
    sizes,
    trace_pass,
)
from thunderlite.ops import prims
from thunderlite.ops.matmuls import is_matmul
from thunderlite.ops.operators import bind_operator

aten = torch.ops.aten

PASS_NAME = "Save or recompute"
_REDUCTIONS = (prims.sum, prims.prod, prims.amax, prims.amin)
_MOST_SHRINKAGE = 4
# The program may change an input or a result that eager doesn't save. Up to this size, the backward
# gets a copy of it. A larger one is saved as it is, and such a change is then an error.
MAX_PROTECTED_BYTES = 16 << 20
# Parameters seldom change before the backward, so of those only the likes of a bias are copied:
# up to this size, and smaller than the values that they go into.
MAX_BIAS_BYTES = 64 << 10
_LAST_RESORT = 1 << 60
# In halves of a tensor's size. Saving costs a read and the memory, and maybe a write. Computing a
# value again for a library call costs a write, and a launch.
_SAVE, _WRITE, _REWRITE = 4, 2, 3
# A convolutional network waits for memory and not for products, so there a pass counts in full.
_REWRITE_IMAGE = 5
# Any other step costs this part of that, so that of two equal cuts the later one wins.
_STEP = 64


def protected(tensor: torch.Tensor) -> torch.Tensor:
    """What to save of a tensor whose size is known only at run time."""
    return tensor.clone() if tensor.nbytes <= MAX_PROTECTED_BYTES else tensor


_PROTECTED = function_symbol(protected)


def _is_view(op: BoundSymbol) -> bool:
    return Tag.VIEW in op.tags and len(tensors_among(op.inputs)) == 1


def _is_costly(prim: BoundSymbol) -> bool:
    if prim.sym in _REDUCTIONS:
        return bool(sizes.hint(prim.args[0].numel() - _MOST_SHRINKAGE * prim.output.numel()) > 0)
    return prim.sym in (prims.scatter, prims.dot)


def _up_to_a_byte(op: BoundSymbol, steps: Sequence[BoundSymbol]) -> set[BoundSymbol]:
    """If an operator's indices follow from one byte each, as in pooling: the steps that don't."""
    makes = [i for i, s in enumerate(steps) if getattr(s.output, "dtype", None) == torch.uint8]
    if not makes or not any(p.dtype == torch.int64 for p in tensors_among(op.outputs)):
        return set()
    results = (s for s in steps if s.output in op.outputs and s.output.dtype != torch.int64)
    return {*steps[: makes[-1] + 1], *results}


class _Forward:
    def __init__(self, trace: Trace, is_fused: Callable[[BoundSymbol], bool]) -> None:
        trace, self.repeats = with_generator_states(trace)
        self.trace, self.is_fused = trace, is_fused
        self.aliases, self.namer = Aliases(trace), trace.namer()
        self.made_by: dict[Proxy, BoundSymbol] = {}
        self.positions: dict[BoundSymbol, int] = {}
        # By checkpoint and position.
        self.regions: dict[int | None, dict[int, BoundSymbol]] = defaultdict(dict)
        self.last_write: dict[Proxy, int] = {}
        region = None
        for position, op in enumerate(trace.bound_symbols):
            region = op.args[0] if op.sym is marks.CHECKPOINT else region
            self.positions[op], self.regions[region][position] = position, op
            self.made_by.update(dict.fromkeys(op.outputs, op))
            self.last_write.update(dict.fromkeys(self.aliases.written_by(op), position))
        # The operators that are taken apart, since something within them is worth saving.
        self.expanded: dict[BoundSymbol, tuple[BoundSymbol, ...]] = {}
        self._cheap: dict[Proxy, BoundSymbol | None] = {}
        # The storages that the forward puts in memory, whatever is saved.
        self.written = self.aliases.storages((*trace.inputs, *trace.output[0]))
        # Those that go from one kernel to a later one, as a residual stream does. Making them again
        # would lead back through every layer.
        self.handed_on: set[Proxy] = set()
        self._find_writes()

    def is_repeatable(self, op: BoundSymbol) -> bool:
        """Whether the same inputs would give the same values again, and it does nothing else."""
        return not op.writes and has_no_effect(op) and self._stay(op.outputs, op)

    def _stay(self, values: Sequence[Proxy], op: BoundSymbol) -> bool:
        """Whether nothing writes to them from `op` on."""
        storages = self.aliases.storages(values)
        return all(self.last_write.get(s, -1) < self.positions[op] for s in storages)

    def cheap_recipe(self, proxy: Proxy) -> BoundSymbol | None:
        """The operator or prim that makes it, if that may run again outside a checkpoint."""
        if proxy not in self._cheap and (op := self.made_by.get(proxy)) is not None:
            self._cheap.update(dict.fromkeys(op.outputs))
            if _is_view(op):
                self._cheap.update(dict.fromkeys(op.outputs, op))
            elif proxy not in self.handed_on and self.is_repeatable(op) and self.is_fused(op):
                steps = self._steps(op)
                final = _up_to_a_byte(op, steps)
                # A batch norm's running statistics change, but its result doesn't need them.
                stale = {p for p in op.inputs if not self._stay([p], op)}
                if any(_is_view(s) and not stale.isdisjoint(s.inputs) for s in steps):
                    return None
                for step in steps:
                    is_stale = not stale.isdisjoint(step.inputs)
                    recipe = None if step in final or is_stale or _is_costly(step) else step
                    self._cheap.update(dict.fromkeys(step.outputs, recipe))
        return self._cheap.get(proxy)

    def _steps(self, op: BoundSymbol) -> Sequence[BoundSymbol]:
        if torch.Tag.pointwise in getattr(op.sym.fn, "tags", ()):
            return (op,)
        steps = op.replace(subsymbols=ops.lower(op, self.namer) or ()).flattened()
        if not any(map(_is_costly, steps)) and not _up_to_a_byte(op, steps):
            return (op,)
        self.expanded[op] = steps
        return steps

    def _find_writes(self) -> None:
        # How many library calls come before each value. No kernel spans two such levels. At 0 is
        # what any kernel can make for itself, from inputs and seeds.
        levels: dict[Proxy, int] = {}
        for op in self.trace.bound_symbols:
            if _is_view(op):
                continue
            read, is_alone = self.aliases.storages(op.inputs), not self.is_fused(op)
            level = max((levels.get(s, 0) for s in read), default=0) + is_alone
            levels.update({p: level for p in tensors_among(op.outputs) if p.ndim})
            if is_alone:
                self.written.update((*read, *op.outputs))
            else:
                self.handed_on.update(s for s in read if 0 < levels.get(s, 0) < level)
        self.written |= self.handed_on

    def checkpointed(self, values: list[Any], region: int) -> tuple[list[BoundSymbol], list[Any]]:
        """See `steps_to_repeat`."""
        statements = {
            at: self.repeats.get(op) or without_statistics(op)
            for at, op in self.regions[region].items()
        }
        return steps_to_repeat(statements, values, self.aliases, self.last_write)


def _read_by_libraries(backward: Backward) -> dict[Proxy, int]:
    """The values of the forward that its backward needs in memory, and the cost of making them."""
    if backward.whole is None:
        return {}
    trace = backward.whole.trace
    aliases = Aliases(trace)
    work = {op for op in trace.bound_symbols if not _is_view(op)}
    calls = {op for op in work if is_matmul(op) or not ops.has_lowering(op.sym)}
    prices = {s: _REWRITE for op in calls for s in aliases.storages(op.inputs)}
    images = aliases.storages(op.args[1] for op in calls if op.sym.name == "convolution_backward")
    # A kernel that makes an image again is spared its read, as for the mask of a ReLU.
    images -= aliases.storages(p for op in work - calls for p in op.inputs)
    return prices | dict.fromkeys(images, _REWRITE_IMAGE)


def _minimum_cut(
    forward: _Forward,
    needed: Sequence[Any],
    in_memory: dict[Proxy, int],
    cost: Callable[[Any], int],
) -> tuple[list[TensorProxy], dict[Proxy, BoundSymbol]]:
    """What to save, and how to get the rest. The sink's side of the cut is the backward's."""
    network, recipes = Network(), {}
    values = list(dict.fromkeys(needed))
    seen: set[Any] = set(values)
    for value in values:
        recipe = forward.cheap_recipe(value)
        is_view = recipe is not None and _is_view(recipe)
        network.add((value, "made"), value, UNLIMITED if is_view else cost(value))
        network.add(recipe or "source", (value, "made"))
        if recipe is None:
            continue
        recipes[value] = recipe
        if not is_view:
            rewrite = in_memory.get(value, 0) * value.nbytes()
            network.add("source", (value, "made"), rewrite + 2 * value.nbytes() // _STEP + 1)
        for source in tensors_among(recipe.inputs):
            network.add(source, recipe)
            if source not in seen:
                seen.add(source)
                values.append(source)
    for value in needed:
        network.add(value, "sink")
    ahead = network.source_side("source", "sink")
    saved = [p for p in values if (p, "made") in ahead and p not in ahead]
    return saved, {p: recipe for p, recipe in recipes.items() if (p, "made") not in ahead}


@trace_pass(PASS_NAME)
def save_or_recompute(
    trace: Trace,
    backwards: Sequence[Backward],
    is_fused: Callable[[BoundSymbol], bool],
    compile: Compile,
) -> Trace:
    """The forward, with what it saves in place of what is needed. It prepares the backwards."""
    # A matmul counts as a library call even where a fuser takes it, so it is never repeated.
    forward = _Forward(trace, lambda op: not is_matmul(op) and is_fused(op))
    aliases, (results, values) = forward.aliases, trace.output
    now = dict(zip(needed_by(backwards), values))
    # For each backward: what it runs first, and its values of the forward from there on.
    starts: dict[Backward, tuple[list[BoundSymbol], list[Any]]] = {}
    wanted: list[Any] = []
    in_memory: dict[Proxy, int] = {}
    for backward in backwards:
        first: list[BoundSymbol] = []
        own = [now[p] for p in backward.needed]
        if backward.region is not None:
            first, own = forward.checkpointed(own, backward.region)
        else:
            read = _read_by_libraries(backward).items()
            in_memory |= {aliases.storage(now[p]): price for p, price in read if p in now}
        starts[backward] = first, own
        wanted += free_tensors(first, own)
    exposed = aliases.storages((*trace.inputs, *results)) - aliases.storages(wanted)

    by_address = any(op.sym.name.startswith("as_strided") for op in trace.bound_symbols)

    largest = max((sizes.hint(p.numel()) for p in wanted if not p.is_parameter), default=0)

    def is_protected(p: TensorProxy) -> bool:
        if p.is_parameter and (p.nbytes() > MAX_BIAS_BYTES or sizes.hint(p.numel()) >= largest):
            return False
        may_be_small = p.nbytes() <= MAX_PROTECTED_BYTES or sizes.is_symbolic(p.numel())
        return may_be_small and aliases.storage(p) in exposed

    def is_copied(p: TensorProxy) -> bool:
        return is_protected(p) and p.meta.is_dense() and not (by_address and p.meta.offset != 0)

    def cost(p: TensorProxy) -> int:
        if is_protected(p) and not is_copied(p):
            return _LAST_RESORT
        if is_protected(p) and not sizes.is_symbolic(p.numel()):
            return p.nbytes() * (_SAVE + _WRITE) + 1
        return (
            0 if p.is_parameter else p.nbytes() * (_SAVE + _WRITE * (p not in forward.written)) + 1
        )

    saved, recipes = _minimum_cut(forward, wanted, in_memory, cost)
    # A cut may hold more than is used, where saving is free.
    reached, pending = set(wanted), list(wanted)
    for proxy in pending:
        fresh = set(recipes[proxy].inputs if proxy in recipes else ()) - reached
        reached |= fresh
        pending += fresh
    saved = [p for p in saved if p in reached]
    positions: dict[Proxy, int] = {p: i for i, p in enumerate(saved)}
    for backward, (first, own) in starts.items():
        names = dict(zip(backward.needed, own))
        backward.prepare(Recomputation(names, first, recipes, positions), compile)

    statements: list[BoundSymbol] = []
    for op in forward.trace.bound_symbols:
        steps = forward.expanded.get(op, ())
        if any(p in positions and p not in op.outputs for step in steps for p in step.outputs):
            statements += steps
        elif op.sym is not marks.CHECKPOINT:
            statements.append(op)
    for i, proxy in enumerate(saved):
        if is_copied(proxy):
            saved[i] = TensorProxy(
                forward.namer.like(f"{proxy.name}_saved"), proxy.meta._replace(offset=0)
            )
            if sizes.is_symbolic(proxy.numel()):
                statements.append(_PROTECTED.bind(proxy, output=saved[i]))
            else:
                statements.append(bind_operator(aten.clone.default, proxy, output=saved[i]))
    return trace.replace(bound_symbols=statements, output=(results, saved))
