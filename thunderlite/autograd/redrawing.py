"""Lets a checkpoint repeat PyTorch's random operators, from the state of their generator."""

from __future__ import annotations

from typing import Any

import torch

from thunderlite.autograd.flow import tensors_among
from thunderlite.ir import (
    BoundSymbol,
    Opaque,
    Proxy,
    Tag,
    TensorMeta,
    TensorProxy,
    Trace,
    function_symbol,
    marks,
)
from thunderlite.ops.operators import default_generator


def generator_state(device: torch.device) -> torch.Tensor:
    return default_generator(device).get_state()


def redraw(state: torch.Tensor, device: torch.device, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    generator = default_generator(device)
    current = generator.get_state()
    # A hook may have moved the saved state to another device.
    generator.set_state(state.cpu())
    try:
        return fn(*args, **kwargs)
    finally:
        generator.set_state(current)


def filled(fill: Any, shape: Any, strides: Any, dtype: Any, device: Any, /, *args: Any) -> Any:
    return fill(torch.empty_strided(shape, strides, dtype=dtype, device=device), *args)


_STATE, _FILLED = function_symbol(generator_state, Tag.EFFECT), function_symbol(filled, Tag.RANDOM)
REDRAW = function_symbol(redraw)


def with_generator_states(trace: Trace) -> tuple[Trace, dict[BoundSymbol, BoundSymbol]]:
    """The trace, with the state taken before each such operator, and for each how to repeat it."""
    statements: list[BoundSymbol | None] = []
    repeats: dict[BoundSymbol, BoundSymbol] = {}
    # Where tensors are made that nothing has looked at, such as dropout's mask on the CPU.
    blank: dict[Proxy, int] = {}
    region, namer = None, trace.namer()
    for op in trace.bound_symbols:
        region = op.args[0] if op.sym is marks.CHECKPOINT else region
        is_own = not any(isinstance(x, torch.Generator) for x in op.flat_args)
        is_drawn = region is not None and Tag.RANDOM in op.tags and Tag.EFFECT not in op.tags
        tensors = tensors_among((*op.writes, *op.outputs))
        if is_drawn and is_own and tensors and op.sym.fn is not None:
            first, size = tensors[0], generator_state(tensors[0].device).numel()
            if (
                first.nbytes() > size
                and op.sym.written == (0,)
                and first in blank
                and not op.kwargs
            ):
                statements[blank[first]] = None
                fill = _FILLED.bind(Opaque(op.sym.fn), *first.meta[:4], *op.args[1:], output=first)
                op = fill.replace(source=op.source)
            if first.nbytes() > size and not op.writes:
                meta = TensorMeta.contiguous([size], torch.uint8, torch.device("cpu"))
                state = TensorProxy(namer.numbered("state"), meta)
                statements.append(_STATE.bind(first.device, output=state))
                args = state, first.device, Opaque(op.sym.fn), *op.args
                repeats[op] = BoundSymbol(REDRAW, args, op.kwargs, op.output, source=op.source)
        for proxy in op.inputs:
            blank.pop(proxy, None)
        if op.sym.name in ("empty", "empty_like", "new_empty"):
            blank[op.output] = len(statements)
        statements.append(op)
    return trace.replace(bound_symbols=filter(None, statements)), repeats
