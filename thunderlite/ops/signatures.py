"""Hands the arguments of a replaced call to a function that may name them differently."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any

import torch

from thunderlite import torch_internals as internals

# It only tells `F.softmax` and its like where to point a warning.
IDLE_KEYWORD = "_stacklevel"
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def signature_of(fn: Any) -> Signature | None:
    try:
        return inspect.signature(fn)
    except (TypeError, ValueError):
        return None


def _from_schema(op: Any, first: str) -> Signature:
    parameters = [
        Parameter(
            {"self": first, "from": "from_"}.get(arg.name, arg.name),
            Parameter.KEYWORD_ONLY if arg.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
            default=arg.default_value if arg.has_default_value() else Parameter.empty,
        )
        for arg in internals.schema_of(op).arguments
    ]
    return Signature(parameters, __validate_parameters__=False)


def _candidates(fn: Any) -> Iterator[Signature]:
    """torch's functions in C have no signature, but that of the operator of the same name."""
    first = "self"
    if not isinstance(fn, internals.OPERATOR_TYPES):
        if (signature := signature_of(fn)) is not None:
            yield signature
            return
        owner = getattr(fn, "__objclass__", fn)
        if not str(getattr(owner, "__module__", "")).startswith("torch"):
            return
        fn, first = getattr(torch.ops.aten, fn.__name__, None), "input"
    if isinstance(fn, internals.OPERATOR_TYPES):
        for op in (
            [getattr(fn, name) for name in fn.overloads()] if hasattr(fn, "overloads") else [fn]
        ):
            yield _from_schema(op, first)


def parameters_of(fn: Any, count: int, keywords: Collection[str]) -> list[Parameter]:
    """Those of `fn` in a call with `count` positional arguments. Empty if they are unknown."""
    for signature in _candidates(fn):
        try:
            signature.bind(*range(count), **dict.fromkeys(keywords))
        except TypeError:
            continue
        return list(signature.parameters.values())
    return []


@dataclass(frozen=True)
class Adapted:
    fn: Callable[..., Any]
    renamed: dict[str, str]
    defaults: dict[str, Any]
    # The parameters among those that take no keyword.
    unnamed: list[str]
    # The keywords that `fn` lacks, with the values at which they say nothing.
    spare: dict[str, Any]

    def _is_spare(self, key: str, value: Any) -> bool:
        if key not in self.spare:
            return False
        default = self.spare[key]
        return key == IDLE_KEYWORD or (type(value) is type(default) and value == default)

    def arguments(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        given = ((key, x) for key, x in kwargs.items() if not self._is_spare(key, x))
        named = self.defaults | {self.renamed.get(key, key): x for key, x in given}
        return (*args, *[named.pop(name) for name in self.unnamed]), named

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self.arguments(args, kwargs)
        return self.fn(*args, **kwargs)


def adapted(
    fn: Callable[..., Any], replaced: Any, count: int, keywords: Collection[str], extra: int = 0
) -> Callable[..., Any]:
    """`fn`, for such a call of `replaced`. It takes `extra` arguments of its own first.

    A parameter of `fn` that the call leaves open is filled from the one of `replaced` that has its
    name, or, if `fn` can't do without it, its position: by that one's keyword, or else its default.
    A keyword that `fn` lacks is dropped if it has its default value, such as `inplace=False`.
    """
    signature = signature_of(fn)
    theirs = parameters_of(replaced, count, [key for key in keywords if key != IDLE_KEYWORD])
    spare = {key: None for key in keywords if key == IDLE_KEYWORD}
    if signature is not None and IDLE_KEYWORD in signature.parameters:
        spare = {}
    if signature is None or not theirs:
        return Adapted(fn, {}, {}, [], spare) if spare else fn
    by_name = {p.name: p for p in theirs[count:] if p.kind not in _VARIADIC}
    by_name.update({p.name: p for p in theirs if p.kind is Parameter.KEYWORD_ONLY})
    # Schemas spell some defaults in their own way, such as a number for a dtype.
    has_true_defaults = not isinstance(replaced, internals.OPERATOR_TYPES) and signature_of(
        replaced
    )
    renamed: dict[str, str] = {}
    defaults: dict[str, Any] = {}
    unnamed: list[str] = []
    for at, own in enumerate(signature.parameters.values(), -extra):
        if own.kind in _VARIADIC or (own.kind in _POSITIONAL and at < count):
            continue
        is_required, match = own.default is Parameter.empty, by_name.get(own.name)
        if match is None and is_required and own.kind in _POSITIONAL and at < len(theirs):
            is_taken = theirs[at].name in signature.parameters
            match = None if is_taken else by_name.get(theirs[at].name)
        if match is None:
            continue
        if match.name in keywords:
            renamed.update({} if match.name == own.name else {match.name: own.name})
        elif match.default is not Parameter.empty and (is_required or has_true_defaults):
            defaults[own.name] = match.default
        else:
            continue
        unnamed += [own.name] * (own.kind is Parameter.POSITIONAL_ONLY)
    if all(own.kind is not Parameter.VAR_KEYWORD for own in signature.parameters.values()):
        lacking = set(keywords) - {*signature.parameters, *renamed}
        spare |= {p.name: p.default for p in theirs if p.name in lacking}
    is_needed = renamed or defaults or unnamed or spare
    return Adapted(fn, renamed, defaults, unnamed, spare) if is_needed else fn
