"""What `torch.compile` calls with each graph."""

from __future__ import annotations

import inspect
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from thunderlite.api import jit
from thunderlite.dynamo import modes
from thunderlite.dynamo.splitting import Splitter
from thunderlite.dynamo.support import SplitReason
from thunderlite.errors import FallbackWarning
from thunderlite.extend import OperatorExecutor
from thunderlite.extend.registry import resolve_executors
from thunderlite.torch_internals import hidden_from_dynamo
from thunderlite.transforms.base import MODULE_HOOK, names_of

_MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {"cudagraphs": True},
    "max-autotune": {"cudagraphs": True},
    "max-autotune-no-cudagraphs": {"cudagraphs": False},
}


@dataclass(frozen=True)
class SubgraphInfo:
    """What became of one of Dynamo's graphs."""

    # As Dynamo gave it.
    original_graph_module: GraphModule
    # What runs. It calls its parts as `thunderlite_0` and so on, and the rest as the original does.
    split_graph_module: GraphModule
    # Its parts in order, then those inside its checkpoints and custom Functions. Each is a jitted
    # `GraphModule`, which `last_traces` and its like take.
    jitted_parts: list[Any]
    split_reasons: list[SplitReason]


def _checked(options: Mapping[str, Any]) -> Callable[[GraphModule], Any]:
    known = list(inspect.signature(jit).parameters)[1:]
    if unknown := [name for name in options if name not in known]:
        raise TypeError(f"thunderlite has no option {unknown[0]!r}. It has {', '.join(known)}")
    decorator: Callable[[GraphModule], Any] = jit(**options)
    if names := names_of(options.get("transforms", ()), MODULE_HOOK):
        raise TypeError(
            f"{names} changes modules, and Dynamo's graphs have none. Use thunderlite.jit for it."
        )
    executors = resolve_executors(options.get("executors") or ())
    for op in (o for e in executors if isinstance(e, OperatorExecutor) for o in e.python_operators):
        message = f"The operator {op} is not used, since Dynamo's graphs show no Python functions."
        warnings.warn(message, FallbackWarning, stacklevel=3)
    return decorator


def _hide_from_dynamo() -> None:
    """Dynamo would go on to compile this code, where a compiled function leaves the graph for it.

    Our nodes run in a `backward()`, and Triton's interpreter in a launch.
    """
    for function in torch.autograd.Function.__subclasses__():
        if function.__module__.startswith("thunderlite.") and "backward" in vars(function):
            hidden_from_dynamo(function.backward)
    if (interpreter := sys.modules.get("triton.runtime.interpreter")) is not None:
        hidden_from_dynamo(interpreter.InterpretedFunction.run)
        hidden_from_dynamo(sys.modules["triton.runtime.autotuner"].Autotuner.run)


class ThunderliteCompiler:
    """A backend for `torch.compile` that keeps a `SubgraphInfo` of each graph that it is given.

    `jit_options` are those of `thunderlite.jit`, and apply to each part.
    """

    def __init__(self, **jit_options: Any) -> None:
        _checked(jit_options)
        self.jit_options = jit_options
        self.subgraph_infos: list[SubgraphInfo] = []
        _hide_from_dynamo()

    def __call__(
        self,
        graph_module: GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        """`mode` and `options` are those of `torch.compile`."""
        if (implied := _MODES.get(mode or "default")) is None:
            raise ValueError(f"thunderlite has no mode {mode!r}. It has {', '.join(_MODES)}")
        _hide_from_dynamo()
        splitter = Splitter(_checked({**implied, **self.jit_options, **(options or {})}))
        split = splitter.split(graph_module, example_inputs)
        info = SubgraphInfo(graph_module, split, splitter.parts, splitter.reasons)
        self.subgraph_infos.append(info)
        if modes.sets_modes(graph_module.graph):
            return modes.leaving_modes_on_error(split.forward)
        return split.forward


def backend(
    graph_module: GraphModule, example_inputs: Sequence[Any], **settings: Any
) -> Callable[..., Any]:
    """`torch.compile(backend="thunderlite")`. It keeps no record, which would never be freed."""
    return ThunderliteCompiler()(graph_module, example_inputs, **settings)


_hide_from_dynamo()
