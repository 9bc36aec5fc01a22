"""Asks an operator's checker. Its answer must hold whatever the run-time values turn out to be."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from thunderlite.ir import BoundSymbol, NumberProxy, TensorProxy, sizes, trees

_USES = """eq ne lt le gt ge bool index int float hash neg abs add radd sub rsub mul rmul mod rmod
floordiv rfloordiv truediv rtruediv pow rpow and rand"""


class _DependsOnRunTime(BaseException):
    """Not an `Exception`, which a careful checker might swallow."""


class _Unknown:
    """A size or a number that a checker may hold, but not look at."""

    def __repr__(self) -> str:
        return "?"


def _refuse(*_: Any) -> NoReturn:
    raise _DependsOnRunTime


for _name in _USES.split():
    setattr(_Unknown, f"__{_name}__", _refuse)


def _masked(value: Any) -> Any:
    if isinstance(value, NumberProxy) or sizes.is_symbolic(value):
        return _Unknown()
    if isinstance(value, TensorProxy) and sizes.symbols_in((*value.shape, *value.strides)):
        shape, strides = (tuple(map(_masked, part)) for part in (value.shape, value.strides))
        meta = value.meta._replace(shape=shape, strides=strides)
        return TensorProxy(value.name, meta, value.requires_grad)
    return value


def accepts(checker: Callable[..., bool], call: BoundSymbol) -> bool:
    """A checker that looks at a value known only at run time has declined."""
    args, kwargs = trees.map_leaves(_masked, (call.args, dict(call.kwargs)))
    try:
        return bool(checker(*args, **kwargs))
    except _DependsOnRunTime:
        return False
