"""Runs a region with symbolic sizes by the kernels that suit each call's sizes.

Kernels take sizes as arguments. Their blocks, the width of their accesses and the dtype of their
indices are fixed, so each class of sizes gets its own, when it first comes up.
"""

from __future__ import annotations

import logging
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from thunderlite import progress, records
from thunderlite.errors import FallbackWarning
from thunderlite.fusion.launchers import in_torch, of_sizes, size_symbols, spelled
from thunderlite.fusion.size_classes import SizeClasses, class_of
from thunderlite.ir import Trace, sizes
from thunderlite_triton.compiler import CompileError
from thunderlite_triton.kernel import Kernel

_log = logging.getLogger("thunderlite.compiles")
_COMPILED = "Compiled %s in %.3f s: no kernel suited the sizes %s"


class Built(NamedTuple):
    launch: Callable[..., Any]
    kernels: Sequence[Kernel]
    # On sizes. Its kernels are wrong where one doesn't hold.
    conditions: Sequence[Any]


class _Variant(NamedTuple):
    # From the region's sizes to those that `launch` takes, or to None if it doesn't serve them.
    adapt: Callable[..., Any]
    launch: Callable[..., Any]
    kernels: Sequence[Kernel]


def _unless(conditions: Sequence[Any]) -> list[str]:
    return [f"if not {sizes.to_python(condition)}: return None" for condition in conditions]


class Variants:
    def __init__(self, region: Trace, build: Callable[[Trace], Built]) -> None:
        symbols = size_symbols(region)
        self._first_size = len(region.inputs) - len(symbols)
        self._region, self._build, self._symbols = region, build, symbols
        self._classes = classes = SizeClasses(region)
        work, reduced, rows = map(spelled, (classes.work, classes.reduced, classes.rows))
        self._classify = of_sizes(
            symbols,
            [f"return _class_of_(max(0, {work}), ({reduced}), ({rows}))"],
            _class_of_=class_of,
        )
        self._variants: dict[Any, list[_Variant]] = {}
        self._lock = threading.Lock()
        hints = [symbol.hint for symbol in symbols]
        self._variants[self._classify(*hints)] = [first := self._variant(hints)]
        self._last = first
        # Those of the last call.
        self.kernels = list(first.kernels)
        self.last_sizes: Sequence[int] = hints

    def _variant(self, values: Sequence[int]) -> _Variant:
        region, arguments, conditions = self._classes.specialized(dict(zip(self._symbols, values)))
        built = self._build(region)
        # The new symbols have the names of the old.
        lines = [*_unless(conditions), f"{spelled(self._symbols)}= {spelled(arguments)}"]
        lines += (*_unless(built.conditions), f"return {spelled(self._symbols)}")
        return _Variant(of_sizes(self._symbols, lines), built.launch, built.kernels)

    def __call__(self, *inputs: Any) -> Any:
        self.last_sizes = values = inputs[self._first_size :]
        for variant in self._variants.get(self._classify(*values), ()):
            if (adapted := variant.adapt(*values)) is not None:
                break
        else:
            variant = self._add(values)
            adapted = variant.adapt(*values)
        if variant is not self._last:
            self._last, self.kernels[:] = variant, variant.kernels
        return variant.launch(*inputs[: self._first_size], *adapted)

    def _add(self, values: Sequence[int]) -> _Variant:
        with self._lock:
            known = self._variants.setdefault(self._classify(*values), [])
            # Another thread may have been first.
            if not known or known[-1].adapt(*values) is None:
                try:
                    started = time.perf_counter()
                    with progress.compiling("a region"), progress.stage("Kernels for new sizes"):
                        variant = self._variant(values)
                        for kernel in variant.kernels:
                            kernel.wait()
                    _log.info(_COMPILED, variant.kernels, time.perf_counter() - started, values)
                except CompileError as error:
                    # The call is under way, so no other executor can take over.
                    message = f"A region runs in PyTorch at some sizes. {error}"
                    records.executor_failed(str(error), "runs a region in PyTorch at some sizes")
                    warnings.warn(message, FallbackWarning, stacklevel=3)
                    variant = _Variant(lambda *same: same, in_torch(self._region), ())
                known.append(variant)
            return known[-1]
