"""Prints a loop nest as a Triton kernel."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from thunderlite.fusion import proofs
from thunderlite.fusion.loops import Buffer, LoopNest
from thunderlite.ir import Size, sizes
from thunderlite_triton import expressions
from thunderlite_triton.blocks import BlockPrinter
from thunderlite_triton.compiler import Source
from thunderlite_triton.passes import PassPrinter
from thunderlite_triton.tiling import choose_tiling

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


def print_kernel(nest: LoopNest) -> PrintedKernel:
    tiling = choose_tiling(nest)
    printer = (PassPrinter if tiling.looped else BlockPrinter)(nest, tiling)
    blocks = printer.body()
    name, body = _name(nest.origins), "\n".join(printer.lines)
    numbers = printer.numbers.values()
    parameters = [
        *printer.pointers.values(),
        *(f"{n}: {expressions.type_name(dtype)}" for n, dtype in numbers),
    ]
    imports = "import triton\nimport triton.language as tl"
    if "libdevice." in body:
        imports += "\nfrom triton.language.extra import libdevice"
    helpers = [
        f"@triton.jit\ndef {helper}({names}):\n    " + "\n    ".join(lines)
        for helper, (names, *lines) in expressions.HELPERS.items()
        if re.search(rf"(?<![.\w]){helper}\b", body)
    ]
    kernel = f"@triton.jit\ndef {name}({', '.join(parameters)}):\n{body}\n"
    signature = (
        *((p, "*" + expressions.signature_type(b.meta.dtype)) for b, p in printer.pointers.items()),
        *((n, expressions.signature_type(dtype)) for n, dtype in numbers),
    )
    text = "\n\n\n".join([imports, *helpers, kernel])
    multiples = tuple(
        n
        for value, (n, _) in printer.numbers.items()
        if sizes.is_symbolic(value) and proofs.quotient(value, 16) is not None
    )
    source = Source(name, text, signature, tiling.num_warps, "tl.device_assert" in body, multiples)
    return PrintedKernel(source, tuple(printer.pointers), tuple(printer.numbers), blocks)
