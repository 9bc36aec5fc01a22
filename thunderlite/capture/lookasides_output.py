"""Lookasides for printing, warnings and logging, which the epilogue does in their order."""

from __future__ import annotations

import _io
import logging
import sys
import types
import warnings
from typing import TYPE_CHECKING, Any

import torch

from thunderlite.capture import checks
from thunderlite.capture.lookasides import lookaside, lookaside_with_callee
from thunderlite.capture.lookasides_python import query
from thunderlite.capture.runtime_values import POSES, hint_of
from thunderlite.capture.traced_tensor import TracedTensor
from thunderlite.capture.unsupported import Unsupported, invoke, raise_for_program
from thunderlite.interpreter import Frame
from thunderlite.ir import Opaque

if TYPE_CHECKING:
    from thunderlite.capture.host import CaptureHost


def _as_if_from(frame: Frame) -> Any:
    """A function that makes a call from this frame's line, for those who report their caller."""
    code = (lambda fn, args, kwargs: fn(*args, **kwargs)).__code__.replace(
        co_filename=frame.code.co_filename, co_firstlineno=frame.line, co_name=frame.code.co_name
    )
    return types.FunctionType(code, frame.globals)


def _record_from_caller(
    host: CaptureHost, fn: Any, args: Any, kwargs: Any, stacklevel: int
) -> None:
    frames = host.vm.frames
    if not frames:
        raise Unsupported(f"{fn.__name__} is the function that is compiled")
    caller = _as_if_from(frames[-min(max(stacklevel, 1), len(frames))])
    host.journal.record_call(caller, (Opaque(fn), args, kwargs), {})


@lookaside(print)
def _print(host: CaptureHost, /, *args: Any, **kwargs: Any) -> None:
    texts = tuple(host.vm.call(str, (arg,)) for arg in args)
    file = kwargs.get("file")
    is_standard = file is None or file is sys.stdout or file is sys.stderr
    if not is_standard and type(host.lookup(type(file), "write")) is types.FunctionType:
        return host.vm.call(_print_to, texts, kwargs)
    return host.journal.record_call(print, texts, kwargs)


def _print_to(*texts: str, file: Any, sep: Any = None, end: Any = None, flush: Any = False) -> None:
    """Interpreted in place of `print`, for a file whose state the program may go on to read."""
    for i, text in enumerate(texts):
        if i:
            file.write(" " if sep is None else sep)
        file.write(text)
    file.write("\n" if end is None else end)
    if flush:
        file.flush()


@lookaside_with_callee(
    *(
        getattr(cls, name)
        for cls in (_io.TextIOWrapper, _io.StringIO)
        for name in ("write", "flush")
    )
)
def _write(host: CaptureHost, fn: Any, file: Any, /, *text: Any) -> Any:
    if host.vm.getattr(file, "closed"):
        raise_for_program(ValueError("I/O operation on closed file."))
    host.journal.record_call(fn, (file, *text), {})
    return host.vm.call(len, text) if text else None


@lookaside(warnings.warn)
def _warn(
    host: CaptureHost, /, message: Any, category: Any = None, stacklevel: int = 1, **_: Any
) -> None:
    handlers = (vars(warnings)[name] for name in ("showwarning", "_showwarnmsg_impl"))
    if _changed_filters(host) and not all(map(host.reads.is_tracked, handlers)):
        raise Unsupported("the program records its own warnings")
    kind = type(message) if isinstance(message, Warning) else category or UserWarning
    text = host.vm.call(str, (message,))
    if _changed_filters(host):
        is_error = _is_error(kind, hint_of(text) if type(text) in POSES else text)
    elif type(text) in POSES:
        is_error = host.values.derive(_is_error, (kind, text), {})
    else:
        is_error = host.reads.call(_is_error, kind, text)
    if is_error:
        invoke(warnings.warn, (host.values.specialize(message), category), {})
    _record_from_caller(host, warnings.warn, (message, category), {}, stacklevel)


def _changed_filters(host: CaptureHost) -> bool:
    return not host.reads.originals.keys().isdisjoint((id(vars(warnings)), id(warnings.filters)))


def _is_error(category: type, text: str) -> bool:
    """Whether a warning raises wherever it comes from."""
    for action, pattern, base, module, line in warnings.filters:
        if issubclass(category, base) and (pattern is None or pattern.match(text)):
            return action == "error" and module is None and not line
    return False


_FILTER_CALLS = ("_filters_mutated", "_acquire_lock", "_release_lock")


@lookaside_with_callee(*(v for k, v in vars(warnings).items() if k.startswith(_FILTER_CALLS)))
def _filters_changed(host: CaptureHost, fn: Any, /) -> None:
    host.journal.record_call(fn, (), {})


@lookaside(logging.Logger.isEnabledFor)
def _is_enabled_for(host: CaptureHost, /, *args: Any) -> Any:
    return query(host, logging.Logger.isEnabledFor, *args)


def _as_of_now(host: CaptureHost, value: Any) -> Any:
    return host.vm.call(torch.clone, (value,)) if isinstance(value, torch.Tensor) else value


@lookaside(logging.Logger._log)
def _log(
    host: CaptureHost,
    logger: Any,
    level: int,
    message: Any,
    args: Any,
    /,
    stacklevel: int = 1,
    **kwargs: Any,
) -> None:
    if kwargs.get("exc_info") or kwargs.get("stack_info"):
        raise Unsupported("a stack trace is logged")
    # Anything that could change before the epilogue runs is copied, or turned into text now.
    host.reads.shallow(args)
    args = tuple(_as_of_now(host, x) for x in args)
    if (extra := kwargs.get("extra")) is not None:
        items = host.vm.call(dict, (extra,)).items()
        kwargs["extra"] = {key: _as_of_now(host, value) for key, value in items}
    if (
        not all(type(x) in (*POSES, TracedTensor) or checks.is_constant(x) for x in args)
        or host.type_of(message) is not str
    ):
        message = host.vm.call(str, (message,))
        if args:
            lone_mapping = len(args) == 1 and isinstance(args[0], dict)
            message = host.vm.call(str.__mod__, (message, args[0] if lone_mapping else args))
        args = ()
    inside = next(
        i
        for i, f in enumerate([*host.vm.frames[::-1], None])
        if not f or f.globals is not vars(logging)
    )
    _record_from_caller(
        host, logging.Logger._log, (logger, level, message, args), kwargs, inside + stacklevel
    )
