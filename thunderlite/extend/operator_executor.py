"""Executors that replace single operations."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from thunderlite.extend.executors import Executor
from thunderlite.extend.sites import Operator
from thunderlite.ir import BoundSymbol, Level, Symbol
from thunderlite.ops import torch_calls
from thunderlite.ops.spellings import spellings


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
        for key, call in spellings(bsym) if self._of_torch else ():
            for operator in self._of_torch.get(key, ()):
                yield operator, call
