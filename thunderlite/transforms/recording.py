"""Turns ordinary PyTorch code into statements, by running it on tensors that have no values."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from thunderlite import torch_internals as internals
from thunderlite.ir import BoundSymbol, Namer, Proxy, Tag, TensorProxy, sizes, trees
from thunderlite.ops import histories, torch_calls
from thunderlite.ops.fake_tensors import TensorResult, meta_of, to_ir, with_stand_ins
from thunderlite.ops.operators import as_view, bind_operator
from thunderlite.ops.results import results_of
from thunderlite.transforms.assumptions import Assumptions
from thunderlite.transforms.settings import Setting

aten = torch.ops.aten

_ON_GRADIENTS = frozenset({"backward", "register_hook", "requires_grad_", "retain_grad"})


class Unrecordable(Exception):
    """The code does something that statements can't hold."""


class _Tensor(torch.Tensor):
    __slots__ = ("proxy",)
    proxy: TensorProxy
    __torch_function__ = internals.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise Unrecordable("a tensor that has no values is used after the code was traced")

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.proxy)


def _mapped(fn: Callable[[Any], Any], value: Any) -> Any:
    """As `trees.map_leaves`, but sizes and the named results of torch become plain tuples."""
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(_mapped(fn, x) for x in value)
    if type(value) is dict:
        return {key: _mapped(fn, x) for key, x in value.items()}
    if type(value) is slice:
        return slice(fn(value.start), fn(value.stop), fn(value.step))
    return fn(value)


def in_trace(value: Any) -> Any:
    return _mapped(lambda x: x.proxy if type(x) is _Tensor else to_ir(x), value)


class Recording:
    """Within `running`, the calls of torch land in `statements`, as a capture would have them."""

    def __init__(self, namer: Namer, setting: Setting, requiring_grad: Collection[Proxy]) -> None:
        self.statements: list[BoundSymbol] = []
        self.assumptions = Assumptions(namer)
        self._namer, self._setting, self._requiring_grad = namer, setting, requiring_grad
        self._tensors: dict[Proxy, _Tensor] = {}
        # Copies of real tensors, and views of those.
        self._constants: set[Proxy] = set()

    def stand_ins(self, tree: Any) -> Any:
        """Values of the trace, as the code gets them."""

        def stand_in(x: Any) -> Any:
            if not isinstance(x, TensorProxy):
                return self.assumptions.from_ir(x)
            if x not in self._tensors and x in self._requiring_grad:
                histories.rebase(self._new(x), torch.empty((), requires_grad=True))
            return self._tensors[x] if x in self._tensors else self._new(x)

        return _mapped(stand_in, tree)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._setting.entered(), _Calls(self), _Operators(self):
            yield
        for tensor in self._tensors.values():
            is_custom = isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction)
            is_custom = is_custom and not internals.is_operators_node(tensor.grad_fn)
            if is_custom and tensor.proxy not in self._requiring_grad:
                raise Unrecordable("it applies an autograd.Function, whose backward would be lost")

    def _new(self, proxy: TensorProxy) -> _Tensor:
        meta = with_stand_ins(proxy.meta, self.assumptions.from_ir)
        tensor: _Tensor = internals.make_wrapper(_Tensor, meta, False)
        tensor.proxy, self._tensors[proxy] = proxy, tensor
        return tensor

    def _constant(self, value: Any) -> Any:
        """A real tensor is read anew on each call. Other statements must get proxies."""
        if not isinstance(value, torch.Tensor) or type(value) is _Tensor:
            return value
        if value.requires_grad and torch.is_grad_enabled():
            raise Unrecordable("it uses a tensor from outside that requires grad")
        proxy = TensorProxy(self._namer.numbered(), meta_of(value).dense())
        self.statements.append(bind_operator(aten.clone.default, value, output=proxy))
        return self._new(proxy)

    def _from_outside(self, value: Any) -> Any:
        tensor = self._constant(value)
        if tensor is not value:
            self._constants.add(tensor.proxy)
        return tensor

    def call(self, fn: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(fn, "__name__", "")
        if name in torch_calls.VALUE_QUERIES or name == "numpy":
            raise Unrecordable(f"Tensor.{name} needs the values of a tensor")
        if name in _ON_GRADIENTS or name == "__set__":
            raise Unrecordable("it changes how autograd treats a tensor")
        if name == "__get__" and fn.__self__.__name__ not in torch_calls.VIEW_PROPERTIES:
            return fn(*args, **kwargs)
        args, kwargs = _mapped(self._from_outside, (args, kwargs))
        given, start, setting = in_trace((args, kwargs)), len(self.statements), Setting.current()
        is_symbolic = any(map(_is_dynamic, trees.leaves(given)))
        is_symbolic = is_symbolic and not torch_calls.differs_in_python(name)
        with internals.python_dispatcher() if is_symbolic else contextlib.nullcontext():
            result = fn(*args, **kwargs)
        statements = self.statements[start:]
        is_unchanged = trees.proxies_in(given) == trees.proxies_in(in_trace((args, kwargs)))
        # The casts of an autocast that the code has entered show only among the operators.
        is_whole = is_unchanged and setting.autocast == self._setting.autocast
        is_operator = isinstance(fn, internals.OPERATOR_TYPES) and len(statements) == 1
        if statements and is_whole and torch_calls.is_torch_call(fn) and not is_operator:
            symbol = torch_calls.symbol_for(fn)
            statements = [
                BoundSymbol(symbol, given[0], given[1], in_trace(result), tuple(statements))
            ]
        if setting.grad_enabled != self._setting.grad_enabled:
            statements = [s.replace(grad_enabled=setting.grad_enabled) for s in statements]
        self.statements[start:] = statements
        return result

    def operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is aten.lift_fresh.default:
            return self._constant(args[0])
        if torch.Tag.inplace_view in op.tags:
            return self._change_metadata(op, args, kwargs)
        flat, spec = trees.flatten((tuple(args), kwargs))
        flat = list(map(self._from_outside, flat))
        ir = list(map(in_trace, flat))
        ir_args, ir_kwargs = spec.unflatten(ir)
        statement = bind_operator(op, *ir_args, **ir_kwargs)
        if not self._constants.isdisjoint(statement.writes):
            raise Unrecordable("it writes to a tensor from outside")
        try:
            if torch.Tag.data_dependent_output in op.tags:
                raise NotImplementedError
            results = results_of(op, ir, spec, self.assumptions)
        except internals.NO_METADATA_ERRORS:
            raise Unrecordable(f"the results of {op} can't be told from metadata") from None

        def result(leaf: Any) -> Any:
            if not isinstance(leaf, TensorResult):
                return self.assumptions.from_ir(leaf)
            if leaf.same_as is None or not statement.writes:
                return self._new(TensorProxy(self._namer.numbered(), leaf.meta))
            if leaf.meta.shape != ir[leaf.same_as].shape:
                raise Unrecordable(f"{op} resizes a tensor")
            return flat[leaf.same_as]

        made = results.spec.unflatten(map(result, results.leaves))
        self.statements.append(statement := statement.replace(output=in_trace(made)))
        if Tag.VIEW in statement.tags and statement.inputs[0] in self._constants:
            self._constants.update(statement.outputs)
        return made

    def _change_metadata(self, op: Any, args: Any, kwargs: Any) -> Any:
        """A proxy never changes, so `squeeze_` and its like point the tensor at a view."""
        if (view := as_view(op)) is None:
            raise Unrecordable(f"{op} changes which memory a tensor uses")
        result = self.operator(view, args, kwargs)
        internals.copy_metadata(args[0], result)
        args[0].proxy = result.proxy
        return args[0]


def _is_dynamic(leaf: Any) -> bool:
    if isinstance(leaf, TensorProxy):
        return not leaf.meta.is_static()
    return isinstance(leaf, Proxy) or sizes.is_symbolic(leaf)


class _Calls(torch.overrides.TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recording.call(fn, args, kwargs or {})


class _Operators(internals.DispatchMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recording.operator(op, args, kwargs or {})
