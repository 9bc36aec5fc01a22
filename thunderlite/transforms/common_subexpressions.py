"""Common subexpression elimination."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch

from thunderlite.ir import (
    DEL,
    Aliases,
    BoundSymbol,
    Level,
    Proxy,
    Tag,
    Trace,
    marks,
    sizes,
    trace_pass,
    trees,
)
from thunderlite.transforms.dead_code import keep_deletions_of

_NEVER_MERGED = frozenset({Tag.RANDOM, Tag.EFFECT, Tag.CONTEXT_MANAGER, Tag.DONT_DCE})


def _leaf_key(leaf: Any) -> Any:
    if isinstance(leaf, float | complex):
        return type(leaf), repr(leaf)  # 0.0 equals -0.0, and NaN doesn't equal itself
    if isinstance(leaf, int | str | Proxy) or sizes.is_symbolic(leaf):
        return type(leaf), leaf  # 1 equals True
    return (type(leaf), leaf) if isinstance(leaf, torch.device) else id(leaf)


def _key(bsym: BoundSymbol) -> Hashable:
    sym = bsym.sym
    flat, spec = trees.flatten((bsym.args, bsym.kwargs))
    operation = id(sym.fn), sym.path, sym.template, bsym.executor, bsym.grad_enabled
    # Autocast can give one call different results.
    results = tuple(getattr(p, "meta", None) for p in bsym.outputs)
    return operation, spec, results, *map(_leaf_key, flat)


def _with_own_gradients(trace: Trace, aliases: Aliases) -> set[Proxy]:
    """Before autograd has run: the storages of tensors whose gradients the program can get at."""
    marked = [p for b in trace.bound_symbols if b.sym in marks.ALL for p in b.inputs]
    is_differentiable = any(getattr(p, "requires_grad", False) for p in trace.inputs)
    if is_differentiable and trace.modes.grad_enabled:
        marked += trace.outputs
    return aliases.storages(marked)


@trace_pass("Common subexpression elimination")
def cse(trace: Trace) -> Trace:
    """Compute each value once, where the program can't tell the difference."""
    aliases = Aliases(trace)
    last_write = {s: i for i, b in enumerate(trace.bound_symbols) for s in aliases.written_by(b)}
    returned = set(trace.outputs)
    returned_storages = aliases.storages(returned)
    watched = _with_own_gradients(trace, aliases)
    versions: Counter[Proxy] = Counter()
    seen: dict[Hashable, BoundSymbol] = {}
    swaps: dict[Proxy, Proxy] = {}
    kept = []
    for i, original in enumerate(trace.bound_symbols):
        bsym = original if original.sym is DEL else original.substituted(swaps)
        written = aliases.written_by(original)
        versions.update(written)
        if Tag.CONTEXT_MANAGER in bsym.tags:
            seen.clear()
        is_view = Tag.VIEW in bsym.tags
        made = set() if is_view else aliases.storages(bsym.outputs)
        if (
            not bsym.outputs
            or bsym.sym.level is Level.PYTHON
            # A constant of a lowering is free within a kernel, and a tensor in memory if shared.
            or (bsym.sym.level is Level.PRIM and not bsym.inputs)
            or (watched and not watched.isdisjoint(aliases.storages(original.outputs)))
            or not _NEVER_MERGED.isdisjoint(bsym.tags)
            or not written.isdisjoint(aliases.storages(original.inputs))
            or any(last_write.get(storage, -1) > i for storage in made)
        ):
            kept.append(bsym)
            continue
        state = () if is_view else tuple(versions[aliases.storage(p)] for p in original.inputs)
        earlier = seen.setdefault((_key(bsym), state), bsym)
        # Results that the caller gets must not become one tensor, or come to share memory.
        escaping = returned if is_view else returned_storages
        pairs = [
            (a, b) if is_view else (aliases.storage(a), aliases.storage(b))
            for a, b in zip(bsym.outputs, earlier.outputs)
        ]
        if earlier is bsym or any(a in escaping and b in escaping for a, b in pairs):
            kept.append(bsym)
            continue
        escaping.update(b for a, b in pairs if a in escaping)
        returned.update(b for a, b in zip(bsym.outputs, earlier.outputs) if a in returned)
        swaps.update(zip(bsym.outputs, earlier.outputs))
    unmerged = {p for bsym in kept for p in bsym.inputs} - {*swaps, *swaps.values()}
    kept = keep_deletions_of(unmerged, kept)
    return trace.replace(bound_symbols=kept, output=trees.substitute(trace.output, swaps))
