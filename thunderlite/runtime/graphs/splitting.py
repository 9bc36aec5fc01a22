"""Cuts an executed trace into stretches that a graph can hold, and the statements between them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from thunderlite.autograd.recomputing import take
from thunderlite.ir import (
    DEL,
    Aliases,
    BoundSymbol,
    Level,
    NumberProxy,
    Proxy,
    Symbol,
    Tag,
    TensorProxy,
    Trace,
    function_symbol,
    python_symbol,
    sizes,
    trees,
)
from thunderlite.runtime.graphs import costs, cuda, statements
from thunderlite.transforms.free_early import free_early

_TAKE = function_symbol(take)
_PACK = python_symbol("pack", "{0}")


class Stretch(NamedTuple):
    # It takes a list of `tensors`, which it empties so as to free them early, and then numbers.
    trace: Trace
    device: torch.device
    tensors: tuple[TensorProxy, ...]
    # The positions of the tensors whose memory it writes to.
    written: frozenset[int]
    # Those of the tensors that no copy can stand for.
    pinned: frozenset[int]
    # Those of the tensors whose layout no guard has checked.
    unguarded: tuple[int, ...]
    # For each output: whether the program never gets it, so that it can stay in a graph's memory.
    lent: tuple[bool, ...]
    # Whether it makes something that a backward needs.
    saves: bool
    draws: bool
    # Whether its trace views memory as another dtype, so that a NaN may be other data.
    reads_bits: bool


class Interface(NamedTuple):
    """What the caller of a trace knows of it."""

    guarded: Collection[Proxy] = ()
    # Whether it returns results, and then the tensors that only its backward gets.
    is_forward: bool = False


class _Splitter:
    def __init__(self, trace: Trace, interface: Interface, fusers: Collection[str]) -> None:
        self.trace, self.guarded, self.fusers = trace, set(interface.guarded), fusers
        self.aliases, self.namer = Aliases(trace), trace.namer()
        self.body = [bsym for bsym in trace.bound_symbols if bsym.sym is not DEL]
        results, saved = trace.output if interface.is_forward else (trace.output, ())
        self.saved = self.aliases.storages(saved)
        unknown = (b for b in self.body if not statements.is_known(b, fusers))
        self.escaping = self.aliases.storages(
            (*trees.proxies_in(results), *(p for bsym in unknown for p in bsym.inputs))
        )
        self.reads_bits = any(op.sym.fn is torch.ops.aten.view.dtype for op in trace.operators())
        self.last_use = {p: i for i, bsym in enumerate(self.body) for p in bsym.inputs}
        self.last_use.update(dict.fromkeys(trace.outputs, len(self.body)))
        defined = (*trace.inputs, *(p for bsym in self.body for p in bsym.outputs))
        self.sizes = {p.symbol: p for p in defined if isinstance(p, NumberProxy)}
        shapes = (n for p in defined if isinstance(p, TensorProxy) for n in (*p.shape, *p.strides))
        self.layout_symbols = set(sizes.symbols_in(shapes)) if self.sizes else set()

    def _takes_a_changing_number(self, bsym: BoundSymbol) -> bool:
        """Sizes come again, but a graph would need a capture for each value of a counter."""
        named = (p.symbol for p in bsym.inputs if isinstance(p, NumberProxy))
        return not self.layout_symbols.issuperset((*named, *sizes.symbols_in(bsym.flat_args)))

    def device_of(self, position: int) -> torch.device | None:
        bsym = self.body[position]
        if self.sizes and self._takes_a_changing_number(bsym):
            return None
        made = () if Tag.VIEW in bsym.tags else bsym.outputs
        for proxy in (p for p in made if isinstance(p, TensorProxy)):
            is_large = proxy.nbytes() > costs.MOST_RESULT_BYTES
            if is_large and self.aliases.storage(proxy) in self.escaping:
                return None
        device = statements.device_of(bsym, self.fusers)
        return device if device is not None and cuda.supports(device) else None

    def _outputs(self, body: Sequence[BoundSymbol], end: int) -> tuple[list[Any], list[Any]]:
        """What the graph must give, and the views to take of that and of its inputs afterwards."""
        wanted = {p for bsym in body for p in bsym.outputs if self.last_use.get(p, 0) > end}
        views = []
        for bsym in reversed(body):
            if Tag.VIEW in bsym.tags and not wanted.isdisjoint(bsym.outputs):
                views.append(bsym)
                wanted.update(bsym.inputs)
        made = (p for bsym in body if Tag.VIEW not in bsym.tags for p in bsym.outputs)
        return [p for p in made if p in wanted], views[::-1]

    def _numbers(self, inner: Trace) -> tuple[NumberProxy, ...] | None:
        symbols = sizes.symbols_in(inner.mentioned() if self.sizes else ())
        named = (p for b in inner.bound_symbols for p in b.inputs if isinstance(p, NumberProxy))
        if not all(symbol in self.sizes for symbol in symbols):
            return None
        return tuple(dict.fromkeys([*(self.sizes[symbol] for symbol in symbols), *named]))

    def stretch(
        self, positions: Sequence[int], device: torch.device, make: Callable[[Stretch], Any]
    ) -> list[BoundSymbol]:
        body = [self.body[i] for i in positions]
        defined = {p for bsym in body for p in bsym.outputs}
        used = (p for bsym in body for p in bsym.inputs if p not in defined)
        tensors = tuple({p: None for p in used if isinstance(p, TensorProxy)})
        outputs, views = self._outputs(body, positions[-1])
        box = Proxy(self.namer.numbered("tensors"))
        inner = Trace("stretch", (), (_TAKE.bind(box, output=tensors), *body), tuple(outputs))
        if (numbers := self._numbers(inner)) is None:
            return body
        storage = self.aliases.storage
        written = self.aliases.storages(t for bsym in body for t in bsym.writes)
        by_address = any(op.sym.name.startswith("as_strided") for op in inner.operators())
        stretch = Stretch(
            free_early(inner.replace(inputs=(box, *numbers))),
            device,
            tensors,
            frozenset(i for i, p in enumerate(tensors) if storage(p) in written),
            frozenset(
                i
                for i, p in enumerate(tensors)
                if by_address or storage(p) in written or p.meta.is_conj or p.meta.is_neg
            ),
            tuple(i for i, p in enumerate(tensors) if p not in self.guarded),
            tuple(storage(p) not in self.escaping for p in outputs),
            any(storage(p) in self.saved for p in outputs),
            any(Tag.RANDOM in bsym.tags for bsym in body),
            self.reads_bits,
        )
        symbol = Symbol("graph", make(stretch), Level.PYTHON)
        call = symbol.bind(box, *numbers, output=tuple(outputs))
        return [_PACK.bind(list(tensors), output=box), call, *views]


def _runs(splitter: _Splitter) -> Iterator[tuple[torch.device | None, list[int]]]:
    """The positions of neighbours that one graph could hold, or that none can."""
    device, positions = None, list[int]()
    for position, bsym in enumerate(splitter.body):
        own = splitter.device_of(position)
        if own != device:
            if device and device.type != "cpu" and statements.is_host_draw(bsym):
                # As for layer drop. It goes ahead of the stretch, which it would cut.
                yield None, [position]
                continue
            yield device, positions
            device, positions = own, []
        positions.append(position)
    yield device, positions


def with_stretches(
    trace: Trace,
    interface: Interface,
    fusers: Collection[str],
    least_launches: int,
    make: Callable[[Stretch], Any],
) -> Trace | None:
    """`make` gives the function for a stretch. None if the trace has no stretch."""
    splitter = _Splitter(trace, interface, fusers)
    steps: list[BoundSymbol] = []
    has_stretch = False
    for device, positions in _runs(splitter):
        body = [splitter.body[i] for i in positions]
        if device is not None and costs.launches(body) >= least_launches:
            call = splitter.stretch(positions, device, make)
            body, has_stretch = call, has_stretch or call != body
        steps += body
    return free_early(trace.replace(bound_symbols=steps)) if has_stretch else None
