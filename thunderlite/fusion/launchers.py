"""Makes a function of the Python that a code generator writes to launch a region's kernels."""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Callable, Iterable
from typing import Any


def define_launcher(
    title: str, parameters: Iterable[str], lines: Iterable[str], namespace: dict[str, Any]
) -> Callable[..., Any]:
    """Tracebacks show its lines, under `title`."""
    text = f"def launch({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in lines)
    filename = f"<thunderlite {title} {hashlib.sha256(text.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(True), filename)
    exec(compile(text, filename, "exec"), namespace)
    return namespace["launch"]
