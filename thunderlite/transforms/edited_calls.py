"""Checks the calls of torch that a transform has written by hand against what they really give."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from thunderlite.ir import BoundSymbol, InvalidTrace, Level, Proxy, TensorProxy, Trace, trees
from thunderlite.ir.verifier import place_of
from thunderlite.ops import torch_calls
from thunderlite.transforms.recording import Unrecordable
from thunderlite.transforms.settings import Setting, in_plain_state
from thunderlite.transforms.splicing import Splicer


def _signature(bsym: BoundSymbol) -> Hashable:
    def key(x: Any) -> Hashable:
        if isinstance(x, TensorProxy):
            return x.shape, x.dtype, x.device
        return Proxy if isinstance(x, Proxy) else x if isinstance(x, Hashable) else id(x)

    return bsym.sym, tuple(map(key, (*bsym.flat_args, *bsym.outputs)))


def _is_same_call(a: BoundSymbol, b: BoundSymbol) -> bool:
    pairs = zip(a.flat_args, b.flat_args)
    is_alike = a.sym is b.sym and list(a.kwargs) == list(b.kwargs)
    return is_alike and len(a.flat_args) == len(b.flat_args) and all(x is y for x, y in pairs)


def with_edits_traced(trace: Trace, before: Trace, is_final: bool) -> Trace:
    """`bsym.replace(args=...)` keeps the old operators, which later passes would run instead.

    So such a call is traced anew, unless the trace `is_final`, and runs as it is printed.
    """
    known = set(before.bound_symbols)
    owners = {s.subsymbols: s for s in before.bound_symbols if s.subsymbols}

    def is_stale(bsym: BoundSymbol) -> bool:
        old = owners.get(bsym.subsymbols)
        is_open = bsym.sym.level is Level.CALL and bsym.executor is None and not is_final
        return is_open and old is not None and not _is_same_call(old, bsym)

    new = [s for s in trace.bound_symbols if s not in known and s.sym.fn and _gives_tensors(s)]
    stale = set(filter(is_stale, new))
    bare = [s for s in new if not s.subsymbols and torch_calls.is_torch_call(s.sym.fn)]
    seen = set(map(_signature, before.bound_symbols)) if bare else set()
    unchecked = {bsym for key, bsym in {_signature(s): s for s in bare}.items() if key not in seen}
    if not stale and not unchecked:
        return trace
    splicer = Splicer(trace)

    def traced(bsym: BoundSymbol, setting: Setting) -> list[BoundSymbol]:
        if bsym not in stale and bsym not in unchecked:
            return [bsym]
        if bsym.sym.level is not Level.CALL:
            setting = setting._replace(autocast=())
        try:
            made = splicer.in_place_of(bsym, setting, bsym.sym.fn, bsym.args, bsym.kwargs)  # type: ignore[arg-type]
        except InvalidTrace as error:
            if bsym in stale or not isinstance(error.__cause__, Unrecordable):
                raise InvalidTrace(str(error).removeprefix("The code in place of ")) from None
        except Exception as error:
            raise InvalidTrace(f"{place_of(bsym)} can't take its arguments: {error}") from error
        return [s.tagged(*bsym.own_tags) for s in made] if bsym in stale else [bsym]

    pairs = zip(trace.bound_symbols, splicer.settings)
    statements: list[BoundSymbol] = in_plain_state(list, (s for p in pairs for s in traced(*p)))
    return trace.replace(bound_symbols=statements)


def _gives_tensors(bsym: BoundSymbol) -> bool:
    results = trees.proxies_in(bsym.output)
    return bool(results) and all(isinstance(p, TensorProxy) for p in results)
