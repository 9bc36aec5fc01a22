"""Hooks and custom nodes. The computation makes them, and then they get their Python objects.

A hook's function, or an attribute of a `ctx`, may be anything that the call has made. Only the
epilogue can build that, so it is the epilogue that hands it over.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from thunderlite import torch_internals as internals
from thunderlite.capture.journal import Journal
from thunderlite.capture.segments import SegmentBuilder
from thunderlite.capture.traced_tensor import Late, TracedTensor
from thunderlite.ir import BoundSymbol, Proxy, SourceLine, marks


class LateHandle(Late):
    """What `register_hook` returns. A lookaside stands in for its method."""

    def remove(self) -> None: ...


class LateNode(Late):
    """A `grad_fn`. Only that of a custom Function is known to exist in the compiled backward."""

    def __init__(self, proxy: Proxy | None, name: str = "") -> None:
        super().__init__(proxy)
        self.class_name = name

    def name(self) -> None: ...

    def register_hook(self, hook: Any) -> None: ...

    def __getattr__(self, name: str) -> None: ...


class Binding(NamedTuple):
    """`bind(target, value)` must have been called before a backward runs."""

    bind: Callable[[Any, Any], Any]
    target: Late
    value: Any


def set_hook(handle: Any, hook: Any) -> None:
    if (hooks := handle.hooks_dict_ref()) is not None:
        hooks[handle.id] = hook


def remove_hook(handle: Any, nothing: None) -> None:
    handle.remove()


def fill_context(ctx: Any, attributes: dict[str, Any]) -> None:
    vars(ctx).update(attributes)


def add_node_hook(node: Any, hook: Any) -> None:
    node.register_hook(hook)


class Gradients:
    def __init__(
        self, journal: Journal, segments: SegmentBuilder, line: Callable[[], SourceLine | None]
    ) -> None:
        self._journal, self._segments, self._line = journal, segments, line
        self.bindings: list[Binding] = []
        self.functions: set[type] = set()
        # By the `grad_fn` of a traced tensor.
        self._nodes: dict[Any, LateNode] = {}
        self._checkpoints = itertools.count()

    def bind(self, bind: Callable[[Any, Any], Any], target: Late, value: Any) -> None:
        self.bindings.append(Binding(bind, target, value))
        self._journal.record_call(bind, (target, value), {})

    def add_hook(self, tensor: TracedTensor, hook: Any) -> LateHandle:
        mark = marks.RESERVE_HOOK.bind(tensor.slot.proxy).replace(source=self._line())
        self.bind(set_hook, handle := LateHandle(self._segments.keep("hook", mark)), hook)
        return handle

    def remove_hook(self, handle: LateHandle) -> None:
        self.bindings = [b for b in self.bindings if b.target is not handle]
        self.bind(remove_hook, handle, None)

    def add_node(self, mark: BoundSymbol, outputs: list[TracedTensor]) -> LateNode:
        proxy = self._segments.keep("ctx", mark.replace(source=self._line()))
        self.functions.add(cls := marks.FunctionCall(*mark.args).cls)
        node = LateNode(proxy, cls.__name__)
        self._nodes.update({tensor.grad_fn: node for tensor in outputs})
        return node

    def node_of(self, tensor: TracedTensor) -> LateNode:
        if internals.base_of(tensor) is not None:
            return LateNode(None)
        return self._nodes.setdefault(tensor.grad_fn, LateNode(None))

    def enter_checkpoint(self) -> bool:
        """Whether a region has begun. One inside another is a part of that."""
        if self._segments.checkpoint is not None or not torch.is_grad_enabled():
            return False
        self._mark_checkpoint(next(self._checkpoints))
        return True

    def leave_checkpoint(self) -> None:
        self._mark_checkpoint(None)

    def _mark_checkpoint(self, region: int | None) -> None:
        self._segments.checkpoint = region
        self._segments.statements.append(marks.CHECKPOINT.bind(region).replace(source=self._line()))
