"""Records calls of torch, each with the operators that it dispatches as its subsymbols."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunderlite import torch_internals as internals
from thunderlite.capture import checks, modes, one_hot, upsampling
from thunderlite.capture.operators import OperatorRecorder
from thunderlite.capture.reads import Reads, contents
from thunderlite.capture.runtime_values import (
    POSES,
    RuntimeString,
    RuntimeValues,
    has_runtime_value,
)
from thunderlite.capture.segments import SegmentBuilder
from thunderlite.capture.subscripts import with_open_integers
from thunderlite.capture.tensors import Tensors, give_history
from thunderlite.capture.traced_tensor import TracedTensor, in_trace, is_recorded
from thunderlite.capture.unsupported import NeedsMemory, Unsupported, invoke
from thunderlite.ir import BoundSymbol, Level, NumberProxy, Opaque, SourceLine, Symbol, Tag, trees
from thunderlite.ops import torch_calls

_READS_MEMORY = frozenset(
    "numpy untyped_storage is_set_to is_pinned pin_memory is_inference".split()
)
_FROM_DATA = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
_NOTHING = contextlib.nullcontext()


def require_grad(tensors: Sequence[Any]) -> None:
    for tensor in tensors:
        tensor.requires_grad = True


_REQUIRE_GRAD = Symbol("require_grad", require_grad, Level.PYTHON, frozenset({Tag.EFFECT}))


class ForeignArgument(Exception):
    """An argument is not of a kind that operators take."""


def _ir(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(_ir, value))
    if type(value) is slice:
        return slice(_ir(value.start), _ir(value.stop), _ir(value.step))
    return in_trace(value)


class CallRecorder:
    def __init__(
        self,
        reads: Reads,
        tensors: Tensors,
        values: RuntimeValues,
        segments: SegmentBuilder,
        operators: OperatorRecorder,
        tracker: modes.ModeTracker,
        current_line: Callable[[], SourceLine | None],
    ) -> None:
        self._reads, self._tensors, self._values, self._modes = reads, tensors, values, tracker
        self._segments, self._operators, self._current_line = segments, operators, current_line

    def call(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Raises `ForeignArgument`, having done nothing, if the call is not one to record."""
        symbol = torch_calls.symbol_for(fn)
        name = fn.__name__
        leaves: list[Any] = []
        args = self._argument(args, leaves)
        kwargs = {key: self._argument(value, leaves) for key, value in kwargs.items()}
        if name in _READS_MEMORY:
            raise Unsupported(f"Tensor.{name} needs the memory of a tensor")
        if name in torch_calls.VALUE_QUERIES:
            return self.value_of(symbol, *args, **kwargs)
        if self._modes.cudnn_flags and ("conv" in name or name in torch_calls.RECURRENT):
            raise Unsupported(
                f"{name} runs under cudnn.flags", "Set the flags outside the function"
            )
        if name == "storage_offset":
            self._tensors.guard_offsets()
        if name in torch_calls.METADATA_QUERIES and name != "type":
            return invoke(fn, args, kwargs)
        if name == "scaled_dot_product_attention":
            self._reads.call(internals.attention_settings)
        is_symbolic = any(type(x) is torch.SymInt or _has_symbols(x) for x in leaves)
        if is_symbolic and name == "interpolate":
            raise ForeignArgument(torch.SymInt)  # It is interpreted, down to the next case.
        if is_symbolic and upsampling.is_upsampling(name) and not kwargs:
            plain = (*args[:-1], self._values.specialize(args[-1]))
            if (spelled := upsampling.as_operator(name, plain)) is not None:
                return self.call(*spelled, {})
        if is_symbolic and name == "rms_norm":
            # On a GPU, its C code takes the symbols of the normalized shape for ints.
            args = (*args[:1], *map(self._values.specialize, args[1:2]), *args[2:])
            if "normalized_shape" in kwargs:
                kwargs["normalized_shape"] = self._values.specialize(kwargs["normalized_shape"])
        if is_symbolic and name in torch_calls.RECURRENT:
            # Its C code would fix the length of the sequence.
            return self.run_for_real(modes.with_autocast(symbol), *args, **kwargs)
        if fn in one_hot.SPELLINGS:
            fn = one_hot.checked(fn)
        if name == "tensor_split":
            # Its C code would read the positions from memory, and its results must stay views.
            given = kwargs.pop("tensor_indices_or_sections", None)
            positions = args[1:2] if given is None else (given,)
            args = (*args[:1], *map(self._as_numbers, positions), *args[2:])
        if name in ("__getitem__", "__setitem__") and len(args) > 1:
            leaves = []
            args = self._argument((*with_open_integers(self.call, *args[:2]), *args[2:]), leaves)
        if name in _FROM_DATA:
            data = (
                args[name == "new_tensor"] if args[name == "new_tensor" :] else kwargs.get("data")
            )
            data = tuple(data) if type(data) is torch.Size else data
            if not torch.is_tensor(data) and any(_is_traced(x) for x in trees.leaves(data)):
                return self._from_data(fn, args, kwargs, data)
        return self.record(symbol, fn, args, kwargs, leaves)

    def _argument(self, value: Any, leaves: list[Any]) -> Any:
        """`value` with traced tensors for real ones. All that it holds is guarded."""
        kind = type(value)
        if isinstance(value, torch.Tensor):
            value = self._tensors.traced(value)
        elif kind is RuntimeString:
            value = self._values.specialize(value)
        elif kind in POSES or kind is Opaque:
            pass
        elif checks.is_constant(value) or checks.is_permanent(value):
            return value
        elif isinstance(value, tuple | list):
            self._reads.shallow(value)
            items = [self._argument(item, leaves) for item in contents(value)]
            return (
                items if isinstance(value, list) else (kind if kind is torch.Size else tuple)(items)
            )
        elif kind is slice:
            return slice(*self._argument((value.start, value.stop, value.step), leaves))
        elif kind is torch.Generator and self._reads.is_tracked(value):
            self._reads.pin(value)
        elif kind.__name__ != "ndarray" or self._reads.is_tracked(value):
            raise ForeignArgument(kind)
        leaves.append(value)
        return value

    def value_of(self, symbol: Symbol, *args: Any, **kwargs: Any) -> Any:
        """Run `symbol` on real values, for a result that is not a tensor."""
        leaves: list[Any] = []
        args = self._argument(args, leaves)
        self._operators.begin(self._current_line())
        named = {key: _ir(self._argument(value, leaves)) for key, value in kwargs.items()}
        return self._operators.value_of(BoundSymbol(symbol, _ir(args), named), leaves)

    def run_for_real(self, symbol: Symbol, *args: Any, **kwargs: Any) -> Any:
        """Run `symbol` on real values, with their real histories, for results that are tensors."""
        leaves: list[Any] = []
        args = self._argument(args, leaves)
        named = {key: _ir(self._argument(value, leaves)) for key, value in kwargs.items()}
        return self.find(BoundSymbol(symbol, _ir(args), named), leaves)

    def find(self, statement: BoundSymbol, leaves: list[Any]) -> Any:
        self._operators.begin(self._current_line())
        result = self._operators.run_for_real(statement, leaves)
        for tensor in (t for t in trees.leaves(result) if type(t) is TracedTensor):
            found = self._tensors.externals.get(tensor.slot.proxy)
            if found is not None and found.value.requires_grad:
                give_history(tensor)
        return result

    def meet_autograd(self, tensors: Sequence[TracedTensor]) -> None:
        """Autograd is about to meet these, so new leaves among them must be leaves for real."""
        for tensor in tensors:
            tensor.slot.has_met_autograd = True
            if tensor.slot.has_new_data and tensor.requires_grad:
                raise Unsupported(
                    "a tensor gets new data, and then a gradient", "Use copy_ under no_grad"
                )
        awaiting = self._tensors.awaiting_grad
        if awaiting and not {t.slot.memory for t in awaiting}.isdisjoint(
            t.slot.memory for t in tensors
        ):
            self._tensors.awaiting_grad = []
            leaves = [t for t in awaiting if t.requires_grad]
            self._segments.new_leaves = reals = [
                t.slot.real for t in leaves if t.slot.real is not None
            ]
            self.value_of(_REQUIRE_GRAD, leaves)
            # That segment may have run before this capture, which then began by undoing this.
            require_grad(reals)

    def will_rewrite_history(self, tensor: TracedTensor) -> None:
        self._operators.will_rewrite_history(tensor)

    def _as_numbers(self, value: Any) -> Any:
        return (
            self.call(internals.TensorBase.tolist, (value,), {})
            if torch.is_tensor(value)
            else value
        )

    def read_view(self, tensor: torch.Tensor, name: str) -> Any:
        symbol, traced = torch_calls.property_symbol(name), self._tensors.traced(tensor)
        return self.record(symbol, symbol.fn, (traced,), {}, [traced])

    def record(self, symbol: Symbol, fn: Any, args: Any, kwargs: Any, leaves: list[Any]) -> Any:
        operators, source = self._operators, self._current_line()
        tensors = [x for x in leaves if type(x) is TracedTensor]
        if with_autograd := is_recorded(tensors) and symbol.name not in ("detach", "data"):
            self.meet_autograd(tensors)
        before = [t.slot.proxy for t in tensors]
        ir_args, ir_kwargs = _ir(args), {key: _ir(value) for key, value in kwargs.items()}
        may_decompose = self._values.of_symbol and not torch_calls.differs_in_python(symbol.name)
        symbolic = may_decompose and (
            has_runtime_value(leaves) or not all(p.meta.is_static() for p in before)
        )
        operators.begin(source, tensors if with_autograd else ())
        # What such blocks decide shows in the operators, and not in the arguments of the call.
        is_scoped = self._modes.devices or (self._modes.attention and "attention" in symbol.name)
        try:
            with (
                self._modes.scoped() if is_scoped else _NOTHING,
                internals.python_dispatcher() if symbolic else _NOTHING,
                self._values.guarding_text_of_errors() if symbolic else _NOTHING,
                self._modes.saving_nothing() if with_autograd else _NOTHING,
                operators,
            ):
                result = invoke(fn, args, kwargs)
        except (Exception, NeedsMemory) as error:
            needs_memory = isinstance(error, NeedsMemory) or any(
                text in str(error) for text in internals.NEEDS_REAL_TENSORS
            )
            unchanged = all(t.slot.proxy is proxy for t, proxy in zip(tensors, before))
            writes = symbol.name.endswith("_") or any(op.writes for op in operators.pending)
            if needs_memory and unchanged and not writes and operators.is_whole:
                # A packed RNN reads its lengths from memory, and cuDNN's looks at the weights' own.
                return self.run_for_real(modes.with_autocast(symbol), *args, **kwargs)
            operators.flush()
            raise
        results: list[Any] = [x for x in trees.leaves(result) if isinstance(x, torch.Tensor)]
        if any(type(t) is not TracedTensor for t in results):
            raise Unsupported(f"{symbol.name} makes a tensor out of memory that Python owns")
        if kwargs.get("requires_grad"):
            operators.is_whole = False
            for t in results:
                self._tensors.require_grad(t)
        if symbol.name in ("as_tensor", "asarray", "from_numpy"):
            _lend([x for x in leaves if type(x).__name__ == "ndarray"], results)
        if not operators.pending and operators.is_whole:
            self._check_nothing_happened(fn, args, result)
        unchanged = all(t.slot.proxy is proxy for t, proxy in zip(tensors, before))
        printable = not is_scoped and all(type(x).__name__ != "ndarray" for x in leaves)
        if symbolic and not _are_given(operators.pending, (ir_args, ir_kwargs)):
            operators.is_whole = False
        if operators.pending and operators.is_whole and unchanged and printable:
            subsymbols = tuple(operators.pending)
            statement = BoundSymbol(symbol, ir_args, ir_kwargs, _ir(result), subsymbols, source)
            self._segments.statements.append(statement)
        else:
            operators.flush()
        if any(t.slot.real is not None for t in results):
            return trees.map_leaves(_real_if_any, result)
        return result

    def _check_nothing_happened(self, fn: Any, args: Any, result: Any) -> None:
        """A method that dispatched no operator may have looked at, or changed, something else."""
        name = fn.__name__
        if (
            getattr(fn, "__objclass__", None) is not internals.TensorBase
            or result is NotImplemented
        ):
            return
        changes_it = name.endswith("_") and not name.endswith("__")
        if name not in ("type", "__setitem__") and (changes_it or not _holds_tensors(result)):
            raise Unsupported(f"Tensor.{name} can't be recorded")

    def _from_data(self, fn: Any, args: Any, kwargs: Any, data: Any) -> Any:
        """`torch.tensor` reads its elements without dispatching, so stack them instead."""
        options = {key: kwargs.get(key) for key in ("dtype", "device")}
        if fn.__name__ == "new_tensor":
            options = {key: value or getattr(args[0], key) for key, value in options.items()}
        if options["dtype"] is None:
            examples = (_example(x) for x in trees.leaves(data))
            options["dtype"] = torch.tensor(list(examples), device="cpu").dtype

        def build(item: Any) -> Any:
            if isinstance(item, tuple | list):
                return self.call(torch.stack, ([build(x) for x in item],), {})
            if type(item) in (float, torch.SymFloat) and options["dtype"].is_floating_point:
                # `full` refuses a number that is too large, where `tensor` gives infinity.
                item = self.call(torch.full, ((), item), {**options, "dtype": torch.float64})
                return self.call(internals.TensorBase.to, (item, options["dtype"]), {})
            if not torch.is_tensor(item):
                return self.call(torch.full, ((), item), options)
            item = self.call(torch.reshape, (self.call(torch.detach, (item,), {}), ()), {})
            device = options["device"] or [torch.get_default_device(), *self._modes.devices][-1]
            return self.call(internals.TensorBase.to, (item, device, options["dtype"]), {})

        result = build(data)
        if kwargs.get("requires_grad"):
            invoke(setattr, (result, "requires_grad", True), {})
            self._tensors.require_grad(result)
        return result


def _has_symbols(value: Any) -> bool:
    return type(value) is TracedTensor and not value.slot.proxy.meta.is_static()


def _are_given(operators: Sequence[BoundSymbol], arguments: Any) -> bool:
    """Whether their run-time floats are the call's own, and not worked out from its sizes."""
    used = {p for op in operators for p in op.inputs if type(p) is NumberProxy}
    return not used or used.issubset(trees.proxies_in(arguments))


def _lend(arrays: list[Any], tensors: list[TracedTensor]) -> None:
    """In eager these share memory, and here they don't. So a write to either stops the capture."""
    for array in arrays:
        for shared in (array, array.base):
            if type(shared) is type(array):
                shared.flags.writeable = False
        for tensor in tensors:
            tensor.slot.memory.is_borrowed = True


def _is_traced(value: Any) -> bool:
    return type(value) is TracedTensor or has_runtime_value(value)


def _example(value: Any) -> Any:
    if torch.is_tensor(value):
        return torch.zeros((), dtype=value.dtype, device="cpu")
    return POSES[type(value)]() if type(value) in POSES else value


def _holds_tensors(value: Any) -> bool:
    return value is not None and all(map(torch.is_tensor, trees.leaves(value)))


def _real_if_any(value: Any) -> Any:
    real = value.slot.real if type(value) is TracedTensor else None
    return value if real is None else real
