"""Compiles the text of a kernel with Triton, in a pool of threads."""

from __future__ import annotations

import functools
import hashlib
import linecache
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple


class Source(NamedTuple):
    """All that is needed to compile a kernel."""

    name: str
    text: str
    # The name and Triton's type of each parameter. Pointers come first.
    signature: tuple[tuple[str, str], ...]
    num_warps: int
    has_asserts: bool


class CompileError(RuntimeError):
    """Triton refused a generated kernel."""


def define(source: Source) -> dict[str, Any]:
    """Run the text as a module. Triton reads it back through linecache, so no file is needed."""
    digest = hashlib.sha256(source.text.encode()).hexdigest()[:12]
    filename = f"<thunderlite {source.name} {digest}>"
    linecache.cache[filename] = (len(source.text), None, source.text.splitlines(True), filename)
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(source.text, filename, "exec", dont_inherit=True), namespace)
    return namespace


def compile_source(source: Source, capability: int, unaligned: Sequence[int] = ()) -> Any:
    """Triton's compiled kernel for a compute capability such as 90. It needs no GPU.

    Pointers must be multiples of 16, but for the parameters at the positions in `unaligned`.
    """
    import triton
    from triton.backends.compiler import GPUTarget

    aligned = {
        (i,): [["tt.divisibility", 16]]
        for i, (_, kind) in enumerate(source.signature)
        if kind.startswith("*") and i not in unaligned
    }
    options = {
        "num_warps": source.num_warps,
        "num_stages": 1,
        # As in eager, a product is rounded before it is added, and tiny numbers are not flushed.
        "enable_fp_fusion": False,
        "enable_reflect_ftz": False,
        # Asserts exist only in debug mode, which by default also forbids integers to wrap around.
        "debug": source.has_asserts,
        "sanitize_overflow": False,
    }
    try:
        fn = define(source)[source.name]
        tree = triton.compiler.ASTSource(fn, dict(source.signature), {}, aligned)
        return triton.compile(tree, target=GPUTarget("cuda", capability, 32), options=options)
    except Exception as error:
        raise CompileError(
            f"Triton {triton.__version__} failed on this kernel:\n\n{source.text}\n{error}\n"
            'Pass executors=["torch"] to run without generated kernels.'
        ) from error


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16), "thunderlite-triton")


def _import_triton() -> None:
    import triton.language.extra.libdevice
    import triton.runtime.cache

    # This hashes all of Triton's files, once. Without it here, every thread would do so.
    getattr(triton.runtime.cache, "triton_key", lambda: None)()


@functools.cache
def warm_up() -> Future[None]:
    """Start on what Triton does once in a process, while the caller goes on."""
    return _pool().submit(_import_triton)


def start(source: Source, capability: int) -> Future[Any]:
    ready = warm_up()

    def job() -> Any:
        ready.result()
        return compile_source(source, capability)

    return _pool().submit(job)


# A forked process has none of the threads.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: (_pool.cache_clear(), warm_up.cache_clear()))
