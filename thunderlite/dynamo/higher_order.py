"""Modules that do what Dynamo's higher-order operators stand for, in the words that `jit` knows."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import checkpoint

from thunderlite.dynamo import torch_internals as internals


class Checkpoint(torch.nn.Module):
    def __init__(self, body: torch.nn.Module, context_fn: Any) -> None:
        super().__init__()
        self.body = body
        self.options = {} if context_fn is None else {"context_fn": context_fn}

    def forward(self, *args: Any) -> Any:
        return checkpoint(self.body, *args, use_reentrant=False, **self.options)


class TracedFunction(torch.autograd.Function):
    """Its first argument is the `Function` module that has the graphs."""

    @staticmethod
    def forward(ctx: Any, function: Function, *args: Any) -> Any:
        outputs, values = function.forward_body(*args)
        each = outputs if isinstance(outputs, tuple | list) else (outputs,)
        if function.dirty:
            ctx.mark_dirty(*[each[i] for i in function.dirty])
        ctx.mark_non_differentiable(*[each[i] for i in function.constant if each[i] is not None])
        ctx.function, ctx.values, saved = function, [], []
        for i, value in enumerate(values):
            is_saved = i in function.saved and torch.is_tensor(value)
            saved.append(value if is_saved else None)
            # An output that its own node held as it is would never be freed.
            is_output = torch.is_tensor(value) and any([value is x for x in each])  # noqa: C419
            ctx.values.append(None if is_saved else value.detach() if is_output else value)
        ctx.save_for_backward(*saved)
        return tuple(outputs) if each is outputs else outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        values = (value if t is None else t for t, value in zip(ctx.saved_tensors, ctx.values))
        results = ctx.function.backward_body(*grads, *values)
        return None, *(results if isinstance(results, tuple | list) else (results,))


class Function(torch.nn.Module):
    """A custom `autograd.Function`. Its forward graph returns the outputs and what is saved."""

    OPTIONS = frozenset({"saved_for_backward_idx", "non_differentiable_idx", "dirty_idx"})

    def __init__(self, forward: torch.nn.Module, backward: torch.nn.Module, options: Any) -> None:
        super().__init__()
        self.forward_body, self.backward_body = forward, backward
        self.saved = tuple(options["saved_for_backward_idx"])
        self.constant = tuple(options.get("non_differentiable_idx", ()))
        self.dirty = tuple(options.get("dirty_idx", ()))

    @classmethod
    def fits(cls, node: Node) -> bool:
        """Other versions of PyTorch give the graphs other signatures, and these other names."""
        return "saved_for_backward_idx" in node.kwargs and node.kwargs.keys() <= cls.OPTIONS

    def forward(self, *args: Any) -> Any:
        return TracedFunction.apply(self, *args)  # type: ignore[no-untyped-call]


def drop_idle_outputs(call: Node, forward: Graph, backward: Graph) -> None:
    """Dynamo makes outputs of a Function's intermediates. Each would cost a gradient of zeros."""
    end: Any = forward.output_node()
    outputs, saved = end.args[0]
    is_unpacked = all(user.target is operator.getitem for user in call.users)
    if not (is_unpacked and isinstance(outputs, tuple | list)):
        return
    dirty: Any = call.kwargs.get("dirty_idx", ())
    used = {*(user.args[1] for user in call.users), *dirty}
    grads = backward.find_nodes(op="placeholder")
    kept = tuple(x if i in used or grads[i].users else None for i, x in enumerate(outputs))
    end.args = ((kept, saved),)


def _grid_of(meta: Any, configs: Sequence[dict[str, Any]], grids: Sequence[Any]) -> Any:
    """Of the configurations that agree with the launch, the one that says the most decides."""
    pairs = zip(configs, grids)
    fitting = (p for p in pairs if all(meta.get(name, x) == x for name, x in p[0].items()))
    return max(fitting, key=lambda pair: len(pair[0]))[1]


class Launch(torch.nn.Module):
    """A launch of a Triton kernel. Dynamo has worked out a grid for each of its configurations."""

    OPTIONS = frozenset(
        "kernel_idx constant_args_idx grid tma_descriptor_metadata kwargs launch_kwargs".split()
    )

    def __init__(self, node: Node) -> None:
        super().__init__()
        self.kernel, self.constants = internals.triton_launch(node)
        self.configs = tuple(config.kwargs for config in getattr(self.kernel, "configs", ()))
        keywords: Any = node.kwargs.get("launch_kwargs") or ()
        given: Any = node.kwargs["kwargs"]
        self.positional = _leading(self.kernel.arg_names, {*given, *self.constants} - {*keywords})

    @classmethod
    def fits(cls, node: Node) -> bool:
        return node.kwargs.keys() <= cls.OPTIONS and not node.kwargs.get("tma_descriptor_metadata")

    def forward(self, grids: Sequence[Any], given: dict[str, Any]) -> None:
        named, configs = {**given, **self.constants}, self.configs
        args = [named.pop(name) for name in self.positional]
        grid: Callable[[Any], Any] = lambda meta: _grid_of(meta, configs, grids)  # noqa: E731
        self.kernel[grids[0] if len(grids) == 1 else grid](*args, **named)


def _leading(names: Sequence[str], given: Collection[str]) -> tuple[str, ...]:
    """An autotuner's hooks look for these among the positional arguments."""
    count = next((i for i, name in enumerate(names) if name not in given), len(names))
    return tuple(names[:count])
