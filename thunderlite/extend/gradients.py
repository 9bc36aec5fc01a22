"""The function that a backward trace calls for a replacement.

It asks the operator's own backward. What that leaves out comes from running the replaced call again
under autograd. So do batched gradients, and the derivatives of gradients.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from inspect import Parameter
from typing import Any

import torch

from thunderlite import torch_internals as internals
from thunderlite.extend.modules import STATE, with_state
from thunderlite.extend.results import Conformer, Mismatch, check_tensor
from thunderlite.extend.sites import Site, guarded_call
from thunderlite.ir import (
    BoundSymbol,
    Level,
    NumberProxy,
    Opaque,
    Proxy,
    Symbol,
    Tag,
    TensorProxy,
    Trace,
    contexts,
    trees,
)
from thunderlite.ops.layouts import in_order, laid_out
from thunderlite.ops.operators import default_generator
from thunderlite.ops.replacements import Replacement, tensor_results, written_inputs
from thunderlite.ops.signatures import parameters_of, signature_of

_RESULT = "result"
Path = tuple[Any, ...]


class Gradients:
    """The `Derivative` of a site."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self.has_backward = site.operator.backward is not None
        signature = signature_of(site.operator.backward) if self.has_backward else None
        parameter = signature.parameters.get(_RESULT) if signature else None
        self.needs_result = parameter is not None and parameter.kind is Parameter.KEYWORD_ONLY

    def backward_of(
        self,
        call: BoundSymbol,
        grads: Sequence[TensorProxy | None],
        saved: Mapping[Proxy, Proxy],
        results: Sequence[TensorProxy],
        wanted: Sequence[TensorProxy],
        numbers: Sequence[Proxy],
    ) -> BoundSymbol:
        run = SiteBackward(self._site, call, wanted, numbers, self.needs_result)
        symbol = Symbol(f"{self._site.operator.name}_backward", run, Level.OPERATOR)
        args, kwargs = trees.substitute((call.args, dict(call.kwargs)), saved)
        arguments = tuple(grads), args, kwargs, tuple(results), tuple(numbers)
        return BoundSymbol(symbol, arguments, executor=call.executor)


def _paths(value: Any, path: Path) -> Iterator[tuple[Any, Path]]:
    if isinstance(value, tuple | list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _paths(item, (*path, key))
    else:
        yield value, path


def _find(returned: Any, path: Path) -> Any:
    for depth, key in enumerate(path):
        if returned is None:
            break
        if isinstance(returned, dict):
            returned = returned.get(key)
        elif isinstance(returned, tuple | list) and type(key) is int:
            returned = returned[key] if key < len(returned) else None
        else:
            due = "a list" if type(key) is int else "a dict of gradients by name"
            found = f"{type(returned).__name__} for {_describe(path[:depth])}"
            raise Mismatch(f"returned {found}, where {due} is due")
    return returned


def _describe(path: Path) -> str:
    return f"argument {path[0]}" + "".join(f"[{key!r}]" for key in path[1:])


class SiteBackward:
    """The function that a backward trace calls for a site."""

    def __init__(
        self,
        site: Site,
        call: BoundSymbol,
        wanted: Sequence[TensorProxy],
        numbers: Sequence[Proxy],
        needs_result: bool,
    ) -> None:
        assert isinstance(call.sym, Replacement)
        self._site, self._call, self._symbol, self._operator = site, call, call.sym, site.operator
        self._wanted, self._numbers, self._needs_result = wanted, numbers, needs_result
        self._made, self._written = tensor_results(call), written_inputs(call)
        self._layouts = {p: p.meta.dense() for p in (*self._made, *wanted)}
        self._backward = self._operator.backward and self._operator.taking(
            self._operator.backward, len(call.args), call.kwargs, extra=1
        )
        # Where each input's gradients are in what the backward returns, and the keys of modules.
        self._places: dict[Proxy, list[Path]] = {}
        self._names: dict[Path, set[str]] = {}
        self._find_places()

    def in_torch(self) -> SiteBackward | None:
        """One that takes the backward of the replaced call. None if this one does."""
        if self._backward is None:
            return None
        plain = copy.copy(self)
        plain._backward = None
        return plain

    def _find_places(self) -> None:
        call, slots = self._call, self._site.slots
        args = call.args[self._operator.bound :]
        keywords = [key for key in call.kwargs if key != STATE]
        names = [p.name for p in parameters_of(self._operator.replaces, len(args), keywords)]
        order = [*names, *(key for key in keywords if key not in names)]
        given = [*enumerate(args)]
        given += ((order.index(k) + (0 if names else len(args)), call.kwargs[k]) for k in keywords)
        for leaf, path in (found for at, value in given for found in _paths(value, (at,))):
            if isinstance(leaf, TensorProxy):
                self._places.setdefault(leaf, []).append(path)
            elif type(leaf) is Opaque:
                for slot, tensor in zip(slots, call.kwargs.get(STATE, ())):
                    if slot.root is leaf.value:
                        self._places.setdefault(tensor, []).append((*path, slot.name))
                        self._names.setdefault(path, set()).add(slot.name)

    def __call__(self, grads: Any, args: Any, kwargs: Any, results: Any, numbers: Any) -> Any:
        flat, spec = trees.flatten((args, kwargs))
        values = {p: x for p, x in zip(self._call.flat_args, flat) if isinstance(p, Proxy)}
        values.update(zip(self._numbers, numbers))
        is_plain = all(g is None or internals.has_plain_memory(g) for g in grads)
        found: dict[Proxy, Any] = {}
        try:
            if self._backward and is_plain:
                with torch.no_grad():
                    found = self._own(grads, args, kwargs, results, values, flat)
            # A kernel's result has no history, so the replaced call lends it one.
            is_recorded = torch.is_grad_enabled()
            if missing := [p for p in self._wanted if is_recorded or p not in found]:
                for p, grad in zip(missing, self._replaced(missing, grads, values, flat, spec)):
                    found[p] = _WithValues.apply(grad, found[p]) if p in found else grad
        except Mismatch as mismatch:
            raise self._site.error(f"The backward of {self._operator} {mismatch}") from None
        except Exception as error:
            error.add_note(self._site.with_lines(f"Raised by the backward of {self._operator}"))
            raise
        return tuple([found[p] for p in self._wanted])

    @contextlib.contextmanager
    def _forwards_autocast(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for device, dtype in self._symbol.autocast:
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            yield

    def _like_result(self, tensors: Sequence[Any]) -> Any:
        """In the structure that the program gets, given one for each tensor that the call makes."""
        known = dict(zip(self._made, tensors))
        output = trees.map_leaves(known.get, self._call.output)
        return output if self._site.keys is None else dict(zip(self._site.keys, output))

    def _made_in(self, result: Any) -> list[Any]:
        """The reverse, for a result in the structure of the statement's output."""
        paths = {p: path for p, path in _paths(self._call.output, ()) if isinstance(p, Proxy)}
        return [_find(result, paths[p]) for p in self._made]

    def _own(
        self, grads: Any, args: Any, kwargs: Any, results: Any, values: Any, flat: list[Any]
    ) -> dict[Proxy, Any]:
        grads = [
            g if g is None else laid_out(g, self._layouts[p]) for g, p in zip(grads, self._made)
        ]
        with self._forwards_autocast():
            if self._needs_result and not results:
                # The program has overwritten them.
                fresh = trees.map_leaves(self._cloner(values), (args, kwargs))
                results = self._made_in(self._site(*fresh[0], **fresh[1]))
            args, kwargs = with_state(self._site.slots, args, kwargs)
            if self._needs_result:
                kwargs = {**kwargs, _RESULT: self._like_result(results)}
            given = [*flat, *grads, *results]
            args = self._like_result(grads), *args[self._operator.bound :]
            returned = guarded_call(self._backward, args, kwargs, given)
        returned = returned if isinstance(returned, tuple | list) else (returned,)
        self._check_positions(returned)
        for path, names in self._names.items():
            if isinstance(named := _find(returned, path), dict) and named.keys() - names:
                unknown = sorted(named.keys() - names)
                raise Mismatch(f"returned gradients for {unknown}, which the module doesn't have")
        conformer = Conformer(given, (), ())
        found: dict[Proxy, Any] = {}
        for proxy in self._wanted:
            parts = [(_find(returned, path), path) for path in self._places.get(proxy, ())]
            if parts and all(part is not None for part, _ in parts):
                fitted = (_fitted(part, values[proxy], path) for part, path in parts)
                total = functools.reduce(torch.add, fitted)
                found[proxy] = conformer.new(total, self._layouts[proxy])
        return found

    def _check_positions(self, returned: Sequence[Any]) -> None:
        """Gradients for the tensors alone would land on the wrong ones."""
        holders = {path[0] for paths in self._places.values() for path in paths}
        strays = [at for at, grad in enumerate(returned) if grad is not None and at not in holders]
        if strays and len(returned) <= max(holders, default=-1):
            raise Mismatch(
                f"returned a gradient for argument {strays[0]}, which is no tensor, and none for "
                f"argument {max(holders)}. Each parameter has a place: put None for the others"
            )

    def _cloner(self, values: Mapping[Proxy, Any]) -> Any:
        written = {id(values[p]) for p in self._written}
        return lambda x: x.clone() if id(x) in written else x

    @functools.cached_property
    def _operators(self) -> Any:
        steps: list[BoundSymbol] = []
        off, on = map(contexts.SET_GRAD_ENABLED.bind, (False, True))
        for op in self._call.operators():
            steps += (off, op, on) if op.grad_enabled is False else (op,)
        tensors = (p for p in self._call.inputs if not isinstance(p, NumberProxy))
        trace = Trace("replaced", (*tensors, *self._numbers), tuple(steps), tuple(self._made))
        return trace.inputs, trace.python_callable()

    def _run_replaced(self, values: Mapping[Proxy, Any], flat: list[Any], spec: Any) -> Any:
        if not self._symbol.is_described:
            inputs, run = self._operators
            if Tag.RANDOM not in self._call.tags:
                return run(*(values[p] for p in inputs))
        else:
            pairs = zip(self._call.flat_args, flat)
            given = spec.unflatten(values[p] if isinstance(p, Proxy) else x for p, x in pairs)
            args, kwargs = with_state(self._site.slots, *given)
            replaced: Any = self._operator.replaces
            generators = [default_generator(d) for d in {p.device for p in self._made}]
            states = [generator.get_state() for generator in generators]
            with self._forwards_autocast():
                result = (replaced.__func__ if self._operator.bound else replaced)(*args, **kwargs)
            if all(torch.equal(g.get_state(), state) for g, state in zip(generators, states)):
                keys = self._site.keys
                return self._made_in(result if keys is None else [result[key] for key in keys])
        raise Mismatch(
            "needs the replaced call for a gradient, but that would draw other random numbers"
        )

    def _replaced(
        self, wanted: Sequence[Any], grads: Any, values: Any, flat: list[Any], spec: Any
    ) -> list[torch.Tensor]:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            own = {p: _own_node(x, p in wanted, create_graph) for p, x in values.items()}
            fresh = {p: own[p].clone() for p in self._written}
            made = self._run_replaced(own | fresh, flat, spec)
            pairs = [(t, g) for t, g in zip(made, grads) if g is not None and t.requires_grad]
        if not pairs:
            raise Mismatch("needs the replaced call for a gradient, but that has no derivative")
        outputs, cotangents = zip(*pairs)
        found = torch.autograd.grad(
            outputs, [own[p] for p in wanted], cotangents, None, create_graph, allow_unused=True
        )
        found = tuple(torch.zeros_like(own[p]) if g is None else g for p, g in zip(wanted, found))
        if create_graph or not all(map(internals.has_plain_memory, found)):
            return [in_order(g, self._layouts[p].memory_order()) for g, p in zip(found, wanted)]
        conformer = Conformer([*flat, *grads], (), ())
        return [conformer.new(g, self._layouts[p]) for g, p in zip(found, wanted)]


class _WithValues(torch.autograd.Function):
    """The values of its second argument, with the history of its first."""

    @staticmethod
    def forward(ctx: Any, history: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return grad, None


def _own_node(value: Any, is_wanted: bool, keeps_history: bool) -> Any:
    """One input may be made from another, and that path is no part of this gradient."""
    if not isinstance(value, torch.Tensor):
        return value
    if keeps_history and value.requires_grad:
        return value.view_as(value)
    return value.detach().requires_grad_(is_wanted)


def _fitted(grad: Any, tensor: torch.Tensor, path: Path) -> torch.Tensor:
    """As autograd does, sum over the dimensions of a broadcast, and convert."""
    if isinstance(grad, torch.Tensor) and grad.ndim >= tensor.ndim and grad.shape != tensor.shape:
        steps = zip(reversed(tensor.shape), reversed(grad.shape))
        grad = grad.sum_to_size(tensor.shape) if all(a in (1, b) for a, b in steps) else grad
    check_tensor(grad, tuple(tensor.shape), tensor.device, _describe(path))
    return grad.to(tensor.dtype)
