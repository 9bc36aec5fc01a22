"""Has fusion executors compile their regions."""

from __future__ import annotations

from thunderlite.extend.claiming import Claimer
from thunderlite.extend.executors import CompiledRegion, FusionExecutor
from thunderlite.fusion.regions import Region, partition
from thunderlite.ir import BoundSymbol, Level, Symbol, Tag, Trace, trace_pass
from thunderlite.transforms.canonical import structure_of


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
    compiled, statements = claimer.compiled, []
    in_pieces = [name for name, f in claimer.fusers.items() if f.wants_pieces]
    for step in partition(trace, claimer.fusers, claimer.absorbs, in_pieces):
        if not isinstance(step, Region):
            statements.append(step)
            continue
        executor, region = step
        members = region.bound_symbols
        if not region.output and not any(m.writes or Tag.RANDOM in m.tags for m in members):
            continue
        key = executor, structure_of(region)
        if (symbol := compiled.get(key)) is None:
            symbol = compiled[key] = _compile(claimer.fusers[executor], region)
        statements.append(
            BoundSymbol(
                symbol,
                region.inputs,
                {},
                region.output,
                members,
                members[-1].source,
                executor=executor,
            )
        )
    return trace.replace(bound_symbols=statements)
