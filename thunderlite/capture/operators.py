"""Records the operators that PyTorch dispatches on traced tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunderlite import distributed_internals as distributed
from thunderlite import torch_internals as internals
from thunderlite.capture import custom_operators, hazards
from thunderlite.capture.folding import Folder
from thunderlite.capture.modes import ModeTracker, State
from thunderlite.capture.reads import Reads
from thunderlite.capture.runtime_values import RuntimeValues
from thunderlite.capture.segments import SegmentBuilder
from thunderlite.capture.subscripts import check_masks, has_masks, without_masks
from thunderlite.capture.sure_draws import sure_truth
from thunderlite.capture.tensors import Tensors
from thunderlite.capture.traced_tensor import Memory, TracedTensor, in_trace, is_recorded
from thunderlite.capture.unsupported import NeedsMemory, Unsupported, invoke, raise_for_program
from thunderlite.ir import (
    BoundSymbol,
    NumberProxy,
    Opaque,
    Proxy,
    SourceLine,
    Tag,
    TensorProxy,
    sizes,
    trees,
)
from thunderlite.ops import layouts
from thunderlite.ops.collectives import is_collective
from thunderlite.ops.dtypes import is_inexact
from thunderlite.ops.fake_tensors import TensorResult, meta_of, to_ir, with_stand_ins
from thunderlite.ops.operators import (
    as_view,
    bind_operator,
    named_arguments,
    operator_symbol,
    versioned_writes,
    writes_unseen,
)
from thunderlite.ops.results import results_of

aten = torch.ops.aten

_PUTS = (aten.index_put.default, aten.index_put_.default)
_ARGUMENT_TYPES = (
    *(bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format),
    *(torch.Tensor, torch.Generator, torch.SymInt, torch.SymFloat),
)


def _has_memory(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().nbytes() > 0


def _is_parameter_or_its_view(tensor: torch.Tensor) -> bool:
    base = internals.base_of(tensor)
    return any(t is not None and t.requires_grad and t.is_leaf for t in (tensor, base))


def _dynamic_dim(op: Any, args: Any, kwargs: Any, position: int, result: Any) -> int | None:
    """The dimension of a result whose size depends on data."""
    if torch.Tag.dynamic_output_shape not in getattr(op, "tags", ()) or result.ndim == 0:
        return None
    name = operator_symbol(op).name
    if "unique" not in name:
        return 0 if name in ("nonzero", "masked_select", "bincount", "repeat_interleave") else None
    # The results are the values, each element's place among them, and the counts.
    dim = named_arguments(op, args, kwargs).get("dim") or 0
    return (dim % result.ndim, None, 0)[position]


class OperatorRecorder(internals.DispatchMode):
    """While it is active, operators land in `pending`, for the call that dispatched them."""

    def __init__(
        self,
        reads: Reads,
        tensors: Tensors,
        values: RuntimeValues,
        segments: SegmentBuilder,
        modes: ModeTracker,
        in_try: Callable[[], bool],
    ) -> None:
        super().__init__()
        self._reads, self._tensors, self._values = reads, tensors, values
        self._segments, self._modes, self._in_try = segments, modes, in_try
        self._folder = Folder(values, modes)
        self._backwards = custom_operators.Backwards()
        self.begin(None)

    def begin(self, source: SourceLine | None, differentiated: Sequence[Any] = ()) -> None:
        """`differentiated` are the tensors of a call that autograd records."""
        # Once a base has changed, autograd takes its views anew, only to learn their histories.
        bases = (internals.base_of(t) for t in differentiated)
        self._for_autograd: set[Proxy] = {b.slot.proxy for b in bases if type(b) is TracedTensor}
        self._for_autograd.difference_update(t.slot.proxy for t in differentiated)
        self.pending: list[BoundSymbol] = []
        # False once running the call itself would not do what `pending` says.
        self.is_whole = True
        self._source = source
        self._state: State = self._modes.snapshot()

    def flush(self) -> None:
        """Put the pending operators into the trace, each as a statement of its own."""
        self._segments.statements += (op.replace(source=self._source) for op in self.pending)
        self.pending = []
        self.is_whole = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.lift_fresh.default:
            return self._constant(args[0])
        if torch.Tag.inplace_view in op.tags:
            return self._change_metadata(op, args, kwargs)
        if op is aten.index.Tensor or op in _PUTS:
            check_masks(*args[:2])
        if op is aten.index.Tensor and has_masks(args[1]):
            return self.record(op, args[0], self._without_masks(args[0], args[1]))
        if op in _PUTS and is_recorded(args[2:3]) and has_masks(args[1]):
            # Its backward selects by the mask, and must know how many elements that gives.
            args = args[0], self._without_masks(args[0], args[1]), *args[2:]
        if op is aten.select.int:
            hazards.check_position(self._values, *args)
        if distributed.is_wait(op):
            # The last stages put in the waits.
            self.is_whole = False
            return args[0]
        if op.namespace == "profiler":
            raise Unsupported(f"{op} talks to the profiler")
        if self._values.of_symbol and any(map(internals.holds_raw_symbols, args)):
            raise Unsupported(f"PyTorch's C code has passed {op} a symbolic size as an int")
        return self.record(op, *args, **kwargs)

    def record(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        flat, spec = trees.flatten((args, kwargs))
        flat = [self._argument(op, x) for x in flat]
        ir = list(map(in_trace, flat))
        ir_args, ir_kwargs = spec.unflatten(ir)
        statement = bind_operator(op, *ir_args, **ir_kwargs)
        self._guard_settings(statement)
        is_custom = custom_operators.is_custom(op)
        if is_custom and (real := self._if_untraceable(statement, flat)) is not None:
            return self.run_for_real(real, flat)
        try:
            if torch.Tag.data_dependent_output in op.tags:
                raise NotImplementedError
            results = results_of(op, ir, spec, self._values)
        except Exception as error:
            cannot_run = statement.writes or Tag.VIEW in statement.tags
            if is_custom:
                # It may have no fake implementation, and must not be tried out on examples.
                cannot_run = custom_operators.returns_arguments(op)
            elif not isinstance(error, internals.NO_METADATA_ERRORS):
                if self._in_try() and Tag.RANDOM not in statement.tags:
                    # A handler must get the kernel's own error, whose type may be another.
                    with self._modes.as_caller():
                        invoke(op, *spec.unflatten(map(self._example, ir)))
                elif cannot_run:
                    raise
            if cannot_run:
                raise Unsupported(f"the results of {op} can't be told from metadata") from None
            # The real kernel decides: it has the answer, or else the error that eager would raise.
            return self.run_for_real(statement, flat)
        is_constant = self._is_constant(statement, flat)
        made = [self._result(leaf, statement, flat, is_constant) for leaf in results.leaves]
        # `out=` may have been given new memory.
        ir_args, ir_kwargs = spec.unflatten(map(in_trace, flat))
        output = results.spec.unflatten(map(in_trace, made))
        statement = statement.replace(args=ir_args, kwargs=ir_kwargs, output=output)
        if self._values.hints and hazards.overflows(self._values, statement, args, kwargs):
            # Eager raises for some such numbers and wraps others, so it must run as it stands.
            statement = statement.tagged(Tag.MAY_RAISE, Tag.DONT_DCE)
        self._emit(statement, flat, is_constant)
        try:
            return results.spec.unflatten(made)
        finally:
            # Fake tensors may leave this frame in a cycle. A factory detaches a result that has
            # another owner, and a later capture would then number its tensors differently.
            made.clear()

    def _if_untraceable(self, statement: BoundSymbol, flat: list[Any]) -> BoundSymbol | None:
        """What to run for real in place of a custom operator, if no trace can tell its work."""
        op = statement.sym.fn
        if custom_operators.returns_arguments(op):
            return None
        if (real := custom_operators.under_autocast(statement, self._state[1])) is not None:
            return real
        is_differentiated = self._state[0] and any(getattr(x, "requires_grad", 0) for x in flat)
        return statement if is_differentiated and self._backwards.needs_real_tensors() else None

    def record_launch(
        self, statement: BoundSymbol, tensors: Sequence[TracedTensor], source: SourceLine | None
    ) -> None:
        """Only for a handler is it worth the copies that let the call start over if it fails."""
        self.begin(source)
        self._emit(statement.tagged(Tag.MAY_RAISE) if self._in_try() else statement, tensors, False)
        self.flush()

    def record_collective(
        self, statement: BoundSymbol, tensors: Sequence[TracedTensor], source: SourceLine | None
    ) -> None:
        self.begin(source)
        self._emit(statement, tensors, False)
        self.flush()

    def _example(self, value: Any) -> Any:
        if not isinstance(value, TensorProxy):
            return self._values.specialize(self._values.from_ir(value))
        return layouts.zeros_like(value.meta)

    def _argument(self, op: Any, value: Any) -> Any:
        if not isinstance(value, _ARGUMENT_TYPES):
            raise Unsupported(f"{op} is given a {type(value).__name__}")
        if not isinstance(value, torch.Tensor) or type(value) is TracedTensor:
            return value
        tracked = self._reads.is_tracked(value)
        return self._tensors.traced(value) if tracked else self._constant(value)

    def _guard_settings(self, statement: BoundSymbol) -> None:
        if statement.sym.name.startswith("as_strided"):
            self._tensors.guard_offsets()
        device = statement.kwargs.get("device")
        if isinstance(device, torch.device) and device.type == "cuda":
            torch.cuda.init()
            self._reads.call(internals.current_cuda_device)

    def _is_constant(self, statement: BoundSymbol, flat: Sequence[Any]) -> bool:
        if statement.tags & {Tag.RANDOM, Tag.EFFECT}:
            return False
        if any(type(x) is NumberProxy for x in statement.flat_args):
            return False
        # The sizes of inputs take few values, and other numbers may never repeat.
        if not all(symbol.is_positive for symbol in sizes.symbols_in(statement.flat_args)):
            return False
        return all(x.slot.memory.is_constant for x in flat if type(x) is TracedTensor)

    def _result(self, leaf: Any, statement: BoundSymbol, flat: list[Any], is_constant: bool) -> Any:
        if not isinstance(leaf, TensorResult):
            return self._values.from_ir(leaf)
        if leaf.same_as is not None and statement.writes:
            tensor = flat[leaf.same_as]
            if leaf.meta.shape != tuple(map(to_ir, tensor.shape)):
                self._resize(tensor, leaf.meta)
            return tensor
        is_view = Tag.VIEW in statement.tags
        if leaf.view_of is not None and not is_view and statement.sym.fn.namespace != "aten":  # type: ignore[union-attr]
            raise Unsupported(
                f"{statement.sym.fn} returns a view, which its schema doesn't declare"
            )
        memory = flat[0].slot.memory if is_view else Memory(is_constant)
        return self._tensors.new(self._tensors.new_proxy(leaf.meta), memory)

    def _emit(self, statement: BoundSymbol, flat: Sequence[Any], is_constant: bool) -> None:
        if self._for_autograd and not self._for_autograd.isdisjoint(statement.inputs):
            assert Tag.VIEW in statement.tags
            self._for_autograd.update(statement.outputs)
            return
        if (
            statement.writes
            and not writes_unseen(statement)
            and hazards.may_overlap(self._values, statement, flat)
        ):
            statement = statement.tagged(Tag.MAY_RAISE)
        if self._segments.checkpoint is not None and is_collective(statement):
            # Eager makes it again in the backward, and a rank that falls back would then be ahead.
            advice = "Put the checkpoint around the jitted function"
            raise Unsupported("a collective is made inside a checkpoint", advice)
        if Tag.MAY_RAISE in statement.tags and self._in_try():
            statement = statement.tagged(Tag.DONT_DCE)
            self._segments.in_try = True
        is_aten = getattr(statement.sym.fn, "namespace", None) == "aten"
        if self._state[0] and is_aten and not torch.is_grad_enabled():
            # The call has turned it off by itself. Other libraries' operators always run so.
            statement = statement.replace(grad_enabled=False)
        for x in flat:
            if type(x) is TracedTensor and x.slot.proxy in statement.writes:
                if is_recorded(flat) and x.slot.proxy in versioned_writes(statement):
                    self.will_rewrite_history(x)
                if x.slot.memory.is_borrowed:
                    raise Unsupported("a tensor that shares a NumPy array's memory is written to")
                if x.slot.memory.has_hidden_alias:
                    statement = statement.tagged(Tag.DONT_DCE)
                x.slot.memory.is_constant &= is_constant
                self._segments.written.add(x.slot.memory)
        if is_constant:
            self._folder.add(statement)
        self._segments.note(statement)
        self.pending.append(statement)

    def will_rewrite_history(self, tensor: TracedTensor) -> None:
        """It takes a gradient in place. That matters if it is the caller's, or a view of such."""
        root: Any = internals.base_of(tensor)
        real = (tensor if root is None else root).slot.real
        if real is None or not is_inexact(real.dtype):
            return
        if self._reads.call(_is_parameter_or_its_view, real):
            raise_for_program(RuntimeError("a leaf that requires grad is changed in place"))
        self._segments.rewrites_history = True

    def _constant(self, tensor: torch.Tensor) -> TracedTensor:
        """Trace a tensor that PyTorch made from Python's data. Each call gets a copy of it."""
        if type(tensor) is TracedTensor:
            return tensor
        with self._modes.as_caller():
            if tensor.ndim == 0 and tensor.dtype != torch.uint64:
                options = {"dtype": tensor.dtype, "device": tensor.device}
                statement = bind_operator(aten.full.default, [], tensor.item(), **options)
            else:
                tensor = tensor.detach().clone()
                statement = bind_operator(aten.clone.default, tensor)
        meta = meta_of(tensor)._replace(offset=0)
        traced = self._tensors.new(self._tensors.new_proxy(meta), Memory(is_constant=True))
        self._emit(statement.replace(output=traced.slot.proxy), (), True)
        return traced

    def _resize(self, tensor: TracedTensor, meta: Any) -> None:
        if tensor.slot.proxy.numel() != 0:
            raise Unsupported("a tensor that has elements grows in place")
        meta = with_stand_ins(meta, self._values.from_ir)
        options = {"dtype": meta.dtype, "device": meta.device}
        new = self.record(
            aten.empty_strided.default, list(meta.shape), list(meta.strides), **options
        )
        self._tensors.rebind(tensor, new)
        self.is_whole = False

    def _change_metadata(self, op: Any, args: Any, kwargs: Any) -> Any:
        """A proxy never changes, so `squeeze_` and its like point the tensor at a view."""
        tensor, name = self._argument(op, args[0]), operator_symbol(op).name
        if name in ("resize_", "resize_as_") and not kwargs.get("memory_format"):
            shape = tuple(map(to_ir, args[1] if name == "resize_" else args[1].shape))
            meta = tensor.slot.proxy.meta
            wanted = meta.contiguous(shape, meta.dtype, meta.device)
            if shape == meta.shape:
                self.is_whole = False
            elif (
                wanted.is_static()
                and meta.is_dense()
                and 0 < sizes.numel(shape) <= sizes.hint(tensor.slot.proxy.numel())
                and meta.is_static()
            ):
                self._tensors.rebind(
                    tensor, self.record(aten.as_strided.default, tensor, shape, wanted.strides)
                )
            else:
                if tensor.slot.real is not None and self._reads.call(_has_memory, tensor.slot.real):
                    raise Unsupported("an input grows in place, over memory that it already has")
                self._resize(tensor, wanted)
            return args[0]
        if (view := as_view(op)) is None:
            raise NeedsMemory(f"{op} changes which memory a tensor uses")
        # Inside a call, the change is to a tensor of the call's own unless the call is in place.
        self._tensors.rebind(tensor, self.record(view, *args, **kwargs))
        return args[0]

    def _without_masks(self, tensor: Any, indices: Sequence[Any]) -> list[Any]:
        expanded = without_masks(self.record, tensor, indices)
        self.is_whole = False
        return expanded

    def value_of(self, statement: BoundSymbol, flat: Sequence[Any]) -> Any:
        """The Python value that `statement` gives on the tensors among `flat`."""
        if self._is_constant(statement, flat):
            return self._folder.value_of(statement)
        if statement.sym.fn is torch.Tensor.__bool__:
            truth = sure_truth(statement.args[0], self._segments.statements)
            if truth is not None:
                return truth
        value, source = self._find(statement, flat)
        return self._values.make(value, "{0}", source)

    def _find(self, statement: BoundSymbol, flat: Sequence[Any]) -> tuple[Any, Proxy]:
        # Without metadata to go by, any operator may fail.
        self._emit(statement.tagged(Tag.MAY_RAISE), flat, False)
        statement = self.pending.pop().replace(source=self._source)
        self.flush()
        return self._segments.find(statement, self._state)

    def run_for_real(self, statement: BoundSymbol, flat: list[Any]) -> Any:
        """The results of a statement that returns only new tensors, as its kernel gives them."""
        op: Any = statement.sym.fn
        if self._is_constant(statement, flat) and self._folder.is_fixed(statement):
            leaves, spec = trees.flatten(self._folder.value_of(statement))
            self.is_whole = False
            return spec.unflatten(self._constant(x) if torch.is_tensor(x) else x for x in leaves)
        value, source = self._find(statement, flat)
        leaves, spec = trees.flatten(value)
        unpack = self._reads.prologue.unpack
        items = unpack("results", "{0}({1})", trees.leaves, source)
        self._reads.prologue.guard("{0}({1})[1] == {2}", trees.flatten, source, Opaque(spec))
        results = []
        for i, leaf in enumerate(leaves):
            if torch.is_tensor(leaf):
                dim = _dynamic_dim(op, statement.args, statement.kwargs, i, leaf)
                results.append(
                    self._tensors.found(leaf, unpack("result", "{0}[{1}]", items, i), dim)
                )
            else:
                results.append(self._values.make(leaf, "{0}[{1}]", items, i))
        return spec.unflatten(results)
