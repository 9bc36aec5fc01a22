"""A trace: an immutable straight-line program that prints as Python."""

from __future__ import annotations

import functools
import linecache
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Concatenate, NamedTuple, ParamSpec

from thunderlite.ir import printer, trees
from thunderlite.ir.proxies import Namer, Proxy, TensorProxy
from thunderlite.ir.symbols import BoundSymbol

P = ParamSpec("P")


class Provenance(NamedTuple):
    """The pass that made a trace, and how long it took."""

    name: str
    seconds: float = 0.0

    def __str__(self) -> str:
        return f"{self.name} ({self.seconds * 1000:.0f} ms)"


class Modes(NamedTuple):
    """The state of PyTorch in which a trace is called."""

    grad_enabled: bool = False
    autocast_devices: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    name: str
    inputs: tuple[Proxy, ...]
    bound_symbols: tuple[BoundSymbol, ...]
    output: Any
    provenance: Provenance = Provenance("Built by hand")  # noqa: RUF009
    # Groups of inputs that may share memory. All other inputs are apart wherever it matters.
    shared_inputs: tuple[tuple[TensorProxy, ...], ...] = ()
    modes: Modes = Modes()  # noqa: RUF009
    decorators: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "inputs", tuple(self.inputs))
        object.__setattr__(self, "bound_symbols", tuple(self.bound_symbols))

    def replace(self, **changes: Any) -> Trace:
        return replace(self, **changes)

    @property
    def outputs(self) -> list[Proxy]:
        return trees.proxies_in(self.output)

    def operators(self) -> Iterator[BoundSymbol]:
        for bsym in self.bound_symbols:
            yield from bsym.operators()

    def walk(self) -> Iterator[BoundSymbol]:
        """Every bound symbol, at every level, parents first."""
        stack = list(reversed(self.bound_symbols))
        while stack:
            yield (bsym := stack.pop())
            stack.extend(reversed(bsym.subsymbols))

    def namer(self) -> Namer:
        """A source of names for new proxies of this trace."""
        defined = (p for bsym in self.walk() for p in bsym.outputs)
        return Namer(p.name for p in (*self.inputs, *defined))

    def python_callable(self) -> Callable[..., Any]:
        """Compile the text of the trace, with its constants and fusions in scope."""
        program = printer.print_trace(self, subsymbols=False)
        filename = f"<thunderlite {self.name} {id(program.namespace):x}>"
        exec(compile(program.text, filename, "exec"), program.namespace)
        fn = program.namespace[program.name]
        # With its text in linecache, tracebacks and debuggers show the lines of the trace.
        linecache.cache[filename] = (0, None, program.text.splitlines(True), filename)
        weakref.finalize(fn, linecache.cache.pop, filename, None)
        return fn

    def __str__(self) -> str:
        return printer.print_trace(self).text

    __repr__ = __str__

    @functools.cached_property
    def _structure(self) -> tuple[Any, ...]:
        program = printer.print_trace(self, comments=False)
        constants = tuple(id(c) for c in program.constants)
        metas = tuple(getattr(p, "meta", None) for p in self.inputs)
        return program.text, constants, metas

    def __eq__(self, other: object) -> bool:
        """The same statements on the same kinds of input. Provenance and sources may differ."""
        return isinstance(other, Trace) and self._structure == other._structure

    def __hash__(self) -> int:
        return hash(self._structure)


def trace_pass(
    name: str,
) -> Callable[[Callable[Concatenate[Trace, P], Trace]], Callable[Concatenate[Trace, P], Trace]]:
    """Decorate a function from trace to trace, so that its results carry its name and its time."""

    def decorate(fn: Callable[Concatenate[Trace, P], Trace]) -> Any:
        @functools.wraps(fn)
        def timed(trace: Trace, *args: P.args, **kwargs: P.kwargs) -> Trace:
            start = time.perf_counter()
            result = fn(trace, *args, **kwargs)
            return result.replace(provenance=Provenance(name, time.perf_counter() - start))

        return timed

    return decorate
