"""Executors that replace single operations."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from thunderlite.extend.executors import Executor
from thunderlite.extend.sites import Operator
from thunderlite.ir import BoundSymbol, Level, Symbol
from thunderlite.ops import torch_calls


def _spellings(bsym: BoundSymbol) -> Iterator[tuple[Any, BoundSymbol]]:
    """The functions that a statement is a call of, each with whatever holds its arguments."""
    fn, name = bsym.sym.fn, bsym.sym.name
    yield fn, bsym
    yield getattr(fn, "overloadpacket", None), bsym
    if bsym.sym.level is not Level.CALL or not torch_calls.is_torch_call(fn):
        return
    if bsym.sym.template is not None and getattr(torch.Tensor, name, fn) is not fn:
        # `x += y` is `x.add_(y)`.
        yield getattr(torch.Tensor, name), bsym
    if type(fn) is types.BuiltinFunctionType and all(op.sym.name != name for op in bsym.subsymbols):
        # An operator such as `aten.linear` is made of others, and never dispatched itself.
        packet: Any = getattr(torch.ops.aten, name, None)
        if hasattr(packet, "overloads"):
            yield packet, bsym
            if set(packet.overloads()) - {"out"} == {"default"} and "out" not in bsym.kwargs:
                yield packet.default, bsym
    # `F.relu` and its like only pass their arguments on to the `torch` function of that name.
    if len(bsym.subsymbols) == 1:
        (op,) = bsym.subsymbols
        if bsym.sym.path == f"torch.nn.functional.{op.sym.name}":
            inner = getattr(torch, op.sym.name, None)
            yield None if inner is fn else inner, op


class OperatorExecutor(Executor):
    """Runs its own functions in place of functions of torch, ATen operators or Python functions."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._of_torch: dict[Any, list[Operator]] = {}
        # Those for other functions, whose calls capture replaces.
        self.python_operators: list[Operator] = []

    def register_operator(
        self,
        name: str,
        *,
        fn: Callable[..., Any],
        replaces: Callable[..., Any],
        checker: Callable[..., bool] | None = None,
        meta: Callable[..., Any] | None = None,
        backward: Callable[..., Any] | None = None,
    ) -> Symbol:
        """Have `fn` run for the calls of `replaces` that `checker` accepts.

        Args:
            name: What traces call it.
            fn: Takes the arguments of `replaces`, and returns what that does. Strides may differ.
            replaces: A function of torch, an ATen operator, or any other function or method.
            checker: Takes the same arguments, with proxies for tensors.
            meta: Is captured in place of a Python function that can't be. It takes the same
                arguments, and returns tensors like the results, as from `torch.empty_like`.
            backward: Takes the gradient of the result, then the same arguments, and the result
                too if it has the keyword-only parameter `result`. It returns a gradient for each
                parameter, and for a module a dict of them by name. Where it gives none, or is
                left out, the gradient is that of `replaces`.

        Under autocast, all get the arguments as the program passed them. `fn` and `backward` run
        under that autocast, and their results are converted to the dtypes that eager gives.
        """
        if not isinstance(name, str):
            raise TypeError(f"An operator's name is a string, not {name!r}")
        optional = {"checker": checker, "meta": meta, "backward": backward}
        for what, value in {"fn": fn, "replaces": replaces, **optional}.items():
            if not callable(value) and not (value is None and what in optional):
                raise TypeError(f"{what} of the operator {name!r} must be callable, not {value!r}")
        if isinstance(replaces, type | torch.nn.Module):
            raise TypeError(
                f"The operator {name!r} can't replace a class or a module. Name a method, as in "
                "replaces=MyNorm.forward or replaces=MyFunction.apply."
            )
        operator = Operator(self.name, name, fn, replaces, checker, meta, backward)
        if torch_calls.is_torch_call(replaces):
            self._of_torch.setdefault(torch_calls.symbol_for(replaces).fn, []).append(operator)
        else:
            self.python_operators.append(operator)
        return Symbol(name, fn, Level.CALL)

    def candidates(self, bsym: BoundSymbol) -> Iterator[tuple[Operator, BoundSymbol]]:
        """The operators for a statement, each with whatever holds the arguments that it takes."""
        for key, call in _spellings(bsym) if self._of_torch else ():
            for operator in self._of_torch.get(key, ()):
                yield operator, call
