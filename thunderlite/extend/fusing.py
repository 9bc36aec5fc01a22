"""Has fusion executors compile their regions."""

from __future__ import annotations

from collections.abc import Hashable

from thunderlite.extend.claiming import Claimer
from thunderlite.extend.executors import CompiledRegion, FusionExecutor
from thunderlite.fusion.regions import Region, partition
from thunderlite.ir import BoundSymbol, Level, Symbol, Tag, Trace, trace_pass
from thunderlite.transforms import canonicalize_proxies


def _compile(fuser: FusionExecutor, region: Trace) -> Symbol:
    compiled = fuser.compile(region)
    fn, kernels = compiled if isinstance(compiled, CompiledRegion) else (compiled, ())
    names = dict.fromkeys(
        b.sym.name.strip("_") for b in region.bound_symbols if Tag.VIEW not in b.tags
    )
    name = kernels[0].name if len(kernels) == 1 else "_".join([fuser.name, *names][:5])
    return Symbol(name, fn, Level.FUSION, kernels=tuple(kernels))


@trace_pass("Fusion")
def fuse(trace: Trace, claimer: Claimer) -> Trace:
    if not any(bsym.executor in claimer.fusers for bsym in trace.bound_symbols):
        return trace
    # The layers of a model give equal regions, which are compiled once.
    compiled: dict[Hashable, Symbol] = {}
    statements = []
    for step in partition(trace, claimer.fusers, claimer.absorbs):
        if not isinstance(step, Region):
            statements.append(step)
            continue
        executor, region = step
        members = region.bound_symbols
        if not region.output and not any(m.writes or Tag.RANDOM in m.tags for m in members):
            continue
        canonical = canonicalize_proxies(region)
        layouts = tuple(getattr(p, "meta", None) for op in region.operators() for p in op.outputs)
        shared = tuple(tuple(p.name for p in group) for group in canonical.shared_inputs)
        key = executor, canonical, layouts, shared
        if key not in compiled:
            compiled[key] = _compile(claimer.fusers[executor], region)
        statements.append(
            BoundSymbol(
                compiled[key],
                region.inputs,
                {},
                region.output,
                members,
                members[-1].source,
                executor=executor,
            )
        )
    return trace.replace(bound_symbols=statements)
