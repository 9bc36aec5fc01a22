"""Lists the operators that run outside all traces.

Such are those whose sizes depend on values, a custom Function's backward, and autograd's own sums.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from thunderlite import torch_internals as internals
from thunderlite.counting.planned import IsCounted
from thunderlite.counting.report import Line, Memory
from thunderlite.counting.traces import launches_nothing, memory_of, values_read
from thunderlite.extend.registry import TORCH
from thunderlite.ir import TensorMeta, trees
from thunderlite.ops.operators import operator_symbol


class Watcher(internals.DispatchMode):
    def __init__(
        self, lines: list[Line], is_counted: IsCounted, before: Callable[[Any], None]
    ) -> None:
        """`before` is told of each operator that is about to compute."""
        super().__init__()
        self._lines, self._is_counted, self._before = lines, is_counted, before

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.__exit__(None, None, None)
        try:
            yield
        finally:
            self.__enter__()

    def _tensors(self, tree: Any) -> list[torch.Tensor]:
        found = (t for t in trees.leaves(tree) if isinstance(t, torch.Tensor))
        return [t for t in found if internals.has_plain_memory(t) and self._is_counted(t.device)]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, symbol = kwargs or {}, operator_symbol(op)
        if launches_nothing(symbol):
            return op(*args, **kwargs)
        self._before(op)
        result = op(*args, **kwargs)
        known: dict[Any, Memory] = {}

        def memory(t: torch.Tensor) -> Memory:
            key = next((other for other in known if internals.share_storage(t, other)), t)
            meta = TensorMeta(tuple(t.shape), t.stride(), t.dtype, t.device)
            return known.setdefault(key, memory_of(f"t{len(known)}", meta))

        reads = list(map(memory, values_read(symbol, self._tensors((args, kwargs)))))
        line = Line.of(symbol.name, TORCH.name, reads, map(memory, self._tensors(result)))
        if line.bytes:
            self._lines.append(line)
        return result
