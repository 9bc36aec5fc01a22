"""Estimates whether a graph pays, and the memory that it takes. Nothing here is measured."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from thunderlite.ir import DEL, Aliases, BoundSymbol, Level, Proxy, Tag, TensorProxy, Trace, sizes

# A replay, with its checks and copies, takes the host about as long as this many launches.
LEAST_LAUNCHES = 6
# A larger result is made by plain launches, since copying it would take longer than those.
MOST_RESULT_BYTES = 64 << 20
# What a graph may copy in and out for each launch that it spares.
COPIED_BYTES_PER_LAUNCH = 4 << 20

_LAUNCH_SECONDS = 20e-6
_BYTES_PER_SECOND = 2.5e12
_PRODUCTS_PER_SECOND = 250e12
# With less than this part of the card's time, even a slow host stays ahead of it.
_LEAST_HOST_SHARE = 0.4


def launches(statements: Iterable[BoundSymbol]) -> int:
    working = (s for s in statements if s.sym.level is not Level.PYTHON and Tag.VIEW not in s.tags)
    return sum(len(s.sym.kernels) or 1 for s in working)


class Costs:
    """Those of a trace that frees its tensors early, at given values of its symbolic sizes."""

    def __init__(self, trace: Trace, values: Mapping[Any, int]) -> None:
        self._trace = trace
        self._value = functools.cache(lambda n: int(sizes.hint(sizes.substituted(n, values))))

    def _count(self, shape: Iterable[Any]) -> int:
        return math.prod(map(self._value, shape))

    def nbytes(self, proxies: Iterable[Proxy]) -> int:
        return sum(
            self._count(n for n, step in zip(p.shape, p.strides) if step != 0) * p.dtype.itemsize
            for p in proxies
            if isinstance(p, TensorProxy)
        )

    def _products(self, op: BoundSymbol) -> int:
        name = op.sym.name
        if name in ("mm", "bmm", "addmm", "addmm_", "baddbmm"):
            *_, right = (x for x in op.args if isinstance(x, TensorProxy))
            return self._count((*op.output.shape, right.shape[-2]))
        if name == "convolution":
            return self._count((*op.output.shape, *op.args[1].shape[1:]))
        if name == "convolution_backward":
            return 2 * self._count((*op.args[0].shape, *op.args[2].shape[1:]))
        return 0

    def waits_for_host(self) -> bool:
        seconds = 0.0
        for bsym in self._trace.bound_symbols:
            if bsym.sym.level is not Level.PYTHON and Tag.VIEW not in bsym.tags:
                moving = self.nbytes((*bsym.inputs, *bsym.outputs)) / _BYTES_PER_SECOND
                products = sum(map(self._products, bsym.operators()))
                seconds += max(moving, products / _PRODUCTS_PER_SECOND)
        return launches(self._trace.bound_symbols) * _LAUNCH_SECONDS >= _LEAST_HOST_SHARE * seconds

    def peak_bytes(self) -> int:
        """The most that the tensors which it makes hold at once."""
        aliases = Aliases(self._trace)
        alive: dict[Proxy, set[Proxy]] = {}
        held: dict[Proxy, int] = {}
        total = peak = 0
        for bsym in self._trace.bound_symbols:
            for proxy in bsym.outputs if bsym.sym.level is not Level.PYTHON else ():
                storage = aliases.storage(proxy)
                if storage not in alive and Tag.VIEW not in bsym.tags:
                    alive[storage], held[storage] = set(), self.nbytes([proxy])
                    total += held[storage]
                alive.get(storage, set()).add(proxy)
            peak = max(peak, total)
            for proxy in bsym.inputs if bsym.sym is DEL else ():
                if names := alive.get(storage := aliases.storage(proxy)):
                    names.discard(proxy)
                    total -= 0 if names else held[storage]
        return peak
