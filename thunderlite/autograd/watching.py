"""The tensors of a trace whose histories the program can get at, and from when on."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from thunderlite.autograd.flow import Flow, tensors_among
from thunderlite.autograd.recorder import Untraceable
from thunderlite.ir import Proxy, marks


class Watched:
    def __init__(self, flow: Flow, inputs: Collection[Proxy], results: Iterable[Proxy]) -> None:
        # By position: those that must be tensors of the join once that statement has run.
        self.at: dict[int, list[Proxy]] = defaultdict(list)
        results, hooked = list(results), []
        for position, op in enumerate(flow.statements):
            if op.sym is marks.RESERVE_HOOK and flow.carries_gradient(tensor := op.args[0]):
                self.at[flow.settled_at(tensor, position)].append(tensor)
                hooked.append(tensor)
            elif op.sym is marks.CUSTOM_FUNCTION:
                call = marks.FunctionCall(*op.args)
                self.at[position - 1] += filter(flow.carries_gradient, call.inputs)
                results += (saved := tensors_among(call.saved))
                if any(flow.is_overwritten(p, position) for p in saved):
                    cause = f"a tensor that {call.cls.__name__} saves is then changed in place"
                    raise Untraceable(cause, op.source)
        # Those whose values it gets too. For the others, a placeholder does.
        self.real = dict.fromkeys(filter(flow.carries_gradient, results))
        # The views that share memory with another tensor of the program's, as autograd must know.
        sharers = Counter(map(flow.root, self.real))
        shared = {
            root
            for p in self.real
            if (root := flow.root(p)) is not p and (root in inputs or sharers[root] > 1)
        }
        self.aliased = {
            p for p in (*self.real, *hooked) if p in flow.views and flow.root(p) in shared
        }
        self.real.update(dict.fromkeys(root for root in sharers if root in shared))
        for proxy in self.real:
            self.at[flow.settled_at(proxy, len(flow.statements))].append(proxy)
        # By root: the last position at which it, or a view of it, is watched.
        self.until = {flow.root(p): at for at in sorted(self.at) for p in self.at[at]}
