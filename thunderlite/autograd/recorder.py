"""Tensors without values, on which PyTorch's autograd runs, and the mode that records its work."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from thunderlite import distributed_internals as distributed
from thunderlite import torch_internals as internals
from thunderlite.autograd.numbers import Numbers
from thunderlite.ir import (
    BoundSymbol,
    Namer,
    Proxy,
    SourceLine,
    TensorMeta,
    TensorProxy,
    trees,
)
from thunderlite.ops import metadata
from thunderlite.ops.fake_tensors import Results, TensorResult, meta_of, to_ir, with_stand_ins
from thunderlite.ops.operators import (
    as_view,
    bind_operator,
    named_arguments,
)
from thunderlite.ops.results import results_of

aten = torch.ops.aten


class Untraceable(Exception):
    """A backward can't be traced, though eager may well run it."""

    def __init__(self, cause: str, source: SourceLine | None = None) -> None:
        super().__init__(cause)
        self.source = source


class StandIn(torch.Tensor):
    __slots__ = ("is_unpacked", "proxy")
    proxy: TensorProxy
    # Whether it is a saved tensor on its way back to a derivative formula.
    is_unpacked: bool
    __torch_function__ = internals.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise Untraceable(f"C code that thunderlite can't follow runs {op}")

    def data_ptr(self) -> int:
        # The inherited one gives 0, on which a kernel would be launched.
        raise Untraceable("a backward can't be traced: it takes the address of a tensor")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StandIn({self.proxy!r})"


def in_trace(value: Any) -> Any:
    return value.proxy if type(value) is StandIn else to_ir(value)


def _without_statistics(op: Any, args: Any, kwargs: Any) -> Any:
    """In training, batch norm's backward ignores the running statistics, which keep changing."""
    named = named_arguments(op, args, kwargs)
    if not named.get("train", named.get("update", True)):
        return args
    return [None if name.startswith("running_") else x for name, x in zip(named, args)]


class Recorder(internals.DispatchMode):
    def __init__(
        self, numbers: Numbers, namer: Namer, source: Callable[[], SourceLine | None]
    ) -> None:
        super().__init__()
        self._numbers, self._namer, self._source = numbers, namer, source
        self.statements: list[BoundSymbol] = []
        # A statement of the forward that is being replayed, until its operator arrives.
        self.expected: BoundSymbol | None = None
        self.made: dict[Proxy, StandIn] = {}

    def stand_in(self, proxy: TensorProxy, requires_grad: bool = False) -> StandIn:
        meta = with_stand_ins(proxy.meta, self._numbers.from_ir)
        tensor: StandIn = internals.make_wrapper(StandIn, meta, requires_grad)
        tensor.proxy, tensor.is_unpacked = proxy, False
        return tensor

    def add(self, statement: BoundSymbol, metas: Iterable[TensorMeta]) -> list[StandIn]:
        """Record what is no operator of PyTorch's. It returns new tensors with this metadata."""
        output = tuple(TensorProxy(self._namer.numbered("g"), meta) for meta in metas)
        self.statements.append(statement.replace(output=output, source=self._source()))
        return list(map(self.stand_in, output))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.expected is not None and op is self.expected.sym.fn:
            flat = trees.leaves((args, kwargs))
            # Autograd may first take a view anew, with the same operator.
            if all(x.proxy in self.expected.inputs for x in flat if type(x) is StandIn):
                statement, self.expected = self.expected, None
                return self._known_results(statement, flat)
        if op is aten.detach.default and args[0].is_unpacked:
            return self.stand_in(args[0].proxy)
        if op is aten.lift_fresh.default:
            return (
                args[0] if type(args[0]) is StandIn else self._record(aten.clone.default, args, {})
            )
        if distributed.is_wait(op):
            return args[0]
        if op is aten._efficientzerotensor.default:
            # It has no memory, which a generated kernel would read all the same.
            op = aten.zeros.default
        if torch.Tag.inplace_view in op.tags:
            return self._change_metadata(op, args, kwargs)
        if op.namespace == "aten" and "batch_norm" in op.__name__ and "backward" in op.__name__:
            args = _without_statistics(op, args, kwargs)
        return self._record(op, args, kwargs)

    def _known_results(self, statement: BoundSymbol, flat: list[Any]) -> Any:
        def result(leaf: Any) -> Any:
            if not isinstance(leaf, TensorProxy):
                return self._numbers.from_ir(leaf)
            if leaf in statement.outputs:
                return self.stand_in(leaf)
            return next(x for x in flat if type(x) is StandIn and x.proxy is leaf)

        return trees.map_leaves(result, statement.output)

    def _record(self, op: Any, args: Any, kwargs: Any) -> Any:
        flat, spec = trees.flatten((tuple(args), kwargs))
        ir = list(map(in_trace, flat))
        ir_args, ir_kwargs = spec.unflatten(ir)
        described = [TensorProxy("constant", meta_of(x)) if torch.is_tensor(x) else x for x in ir]
        if (results := self._results_of(op, described, spec)) is None:
            cause = f"a backward needs the values of tensors, or real ones, for {op}"
            raise Untraceable(cause, self._source())
        statement = bind_operator(op, *ir_args, **ir_kwargs)

        def result(leaf: Any) -> Any:
            if not isinstance(leaf, TensorResult):
                return self._numbers.from_ir(leaf)
            if leaf.same_as is None or not statement.writes:
                proxy = TensorProxy(self._namer.numbered("g"), leaf.meta)
                return self.made.setdefault(proxy, self.stand_in(proxy))
            if leaf.meta.shape != ir[leaf.same_as].shape:
                raise Untraceable(f"{op} resizes a tensor in a backward", self._source())
            return flat[leaf.same_as]

        made = list(map(result, results.leaves))
        output = results.spec.unflatten(map(in_trace, made))
        self.statements.append(statement.replace(output=output, source=self._source()))
        return results.spec.unflatten(made)

    def _results_of(self, op: Any, flat: list[Any], spec: Any) -> Results | None:
        if torch.Tag.data_dependent_output in op.tags:
            return None
        try:
            return results_of(op, flat, spec, self._numbers)
        except internals.NO_METADATA_ERRORS:
            # A gradient has the shape of what it belongs to, whatever the values are.
            return metadata.results_on_zeros(op, flat, spec) if "backward" in op.__name__ else None

    def _change_metadata(self, op: Any, args: Any, kwargs: Any) -> StandIn:
        """A proxy never changes, so `squeeze_` and its like point the tensor at a view."""
        if (view := as_view(op)) is None:
            raise Untraceable(f"{op} changes which memory a tensor uses", self._source())
        tensor: StandIn = args[0]
        result = self._record(view, args, kwargs)
        internals.copy_metadata(tensor, result)
        tensor.proxy = result.proxy
        return tensor
