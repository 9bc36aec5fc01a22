"""Prints a loop nest, or a batch of them, as a Triton kernel."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from thunderlite.fusion import proofs
from thunderlite.fusion.loops import Batch, Buffer, LoopNest
from thunderlite.ir import Size, sizes
from thunderlite_triton import expressions
from thunderlite_triton.batches import BatchPrinter
from thunderlite_triton.bodies import printer_for
from thunderlite_triton.compiler import Source
from thunderlite_triton.tiling import Tiling

_MAX_NAME_PARTS = 5
_DULL_NAMES = ("to_copy", "clone", "copy")


class PrintedKernel(NamedTuple):
    source: Source
    # Its arguments: buffers, and then run-time numbers and sizes.
    buffers: tuple[Buffer, ...]
    numbers: tuple[Any, ...]
    blocks: Size


def _name(origins: Iterable[str]) -> str:
    parts = list(
        dict.fromkeys(re.sub("^(native|seeded)_", "", name.strip("_")) for name in origins)
    )
    telling = [part for part in parts if part not in _DULL_NAMES] or parts or ["copy"]
    return "_".join(["triton", *telling[:_MAX_NAME_PARTS]])


def _source(
    name: str,
    pointers: Mapping[Buffer, str],
    numbers: Mapping[Any, tuple[str, torch.dtype]],
    functions: Sequence[str],
    lines: Sequence[str],
    num_warps: int,
) -> Source:
    typed = (f"{n}: {expressions.type_name(dtype)}" for n, dtype in numbers.values())
    kernel = expressions.function(name, [*pointers.values(), *typed], lines)
    code = "\n\n".join([*functions, kernel])
    code = "\n\n".join([*expressions.helpers_for(code), code])
    imports = "import triton\nimport triton.language as tl\n"
    if "libdevice." in code:
        imports += "from triton.language.extra import libdevice\n"
    signature = (
        *((p, "*" + expressions.signature_type(b.meta.dtype)) for b, p in pointers.items()),
        *((n, expressions.signature_type(dtype)) for n, dtype in numbers.values()),
    )
    multiples = tuple(
        n
        for value, (n, _) in numbers.items()
        if sizes.is_symbolic(value) and proofs.quotient(value, 16) is not None
    )
    has_asserts = "tl.device_assert" in code
    return Source(name, f"{imports}\n\n{code}", signature, num_warps, has_asserts, multiples)


def print_kernel(kernel: LoopNest | Batch, tiling: Tiling | None = None) -> PrintedKernel:
    """`tiling` overrides the choice for a loop nest."""
    p = BatchPrinter(kernel) if isinstance(kernel, Batch) else printer_for(kernel, tiling)
    blocks = p.body("tl.program_id(0)")
    functions = p.functions if isinstance(p, BatchPrinter) else ()
    source = _source(_name(kernel.origins), p.pointers, p.numbers, functions, p.lines, p.num_warps)
    return PrintedKernel(source, tuple(p.pointers), tuple(p.numbers), blocks)
