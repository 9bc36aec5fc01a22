"""Lookasides for the parts of Python's library that read or change the state of the process."""

from __future__ import annotations

import _io
import contextvars
import functools
import importlib
import importlib.util
import inspect
import logging
import os
import random
import re
import sys
import threading
import time
import types
import warnings
from typing import TYPE_CHECKING, Any

import torch

from thunderlite.capture import checks
from thunderlite.capture.lookasides import lookaside, lookaside_with_callee
from thunderlite.capture.runtime_values import POSES
from thunderlite.capture.traced_tensor import TracedTensor
from thunderlite.capture.unsupported import Unsupported, invoke
from thunderlite.interpreter import MISSING, Frame
from thunderlite.ir import Level, Opaque, Symbol, Tag

if TYPE_CHECKING:
    from thunderlite.capture.host import CaptureHost


@lookaside(id)
def _id(host: CaptureHost, value: Any, /) -> int:
    # These modules use the number only as a key, for the length of one call.
    if host.vm.frames and host.vm.frames[-1].globals.get("__name__") in (
        "copy",
        "inspect",
        "reprlib",
    ):
        host.reads.compared(value)
    elif host.reads.is_tracked(value):
        host.reads.pin(value)
    return id(value)


@lookaside_with_callee(
    *(importlib.import_module, importlib.util.find_spec, logging.getLogger, re.compile),
    *(sys.getrecursionlimit, sys.intern, os.getpid, os.getenv, threading.get_ident),
)
def query(host: CaptureHost, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Ask again in the prologue, and guard on the answer."""
    if any(host.reads.source(arg) is MISSING for arg in (*args, *kwargs.values())):
        return MISSING
    with host.modes.as_caller():
        return host.reads.call(fn, *args, **kwargs)


def call_cached(host: CaptureHost, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call of an `lru_cache`. The prologue makes it too, so the cache behaves as in eager."""
    args = host.values.specialize(args)
    if host.reads.is_tracked(fn) and not host.reads.originals.keys() & _reachable_ids(host, args):
        result = query(host, fn, *args, **kwargs)
        if result is not MISSING:
            return result
    return host.vm.call(host.vm.getattr(fn, "__wrapped__"), args, kwargs)


def _reachable_ids(host: CaptureHost, args: tuple[Any, ...]) -> set[int]:
    """The attribute dicts of the arguments. A prologue wouldn't see our writes to them."""
    return {id(host.reads.instance_dict(arg)) for arg in args if host.reads.is_tracked(arg)}


@lookaside_with_callee(
    *(getattr(re, n) for n in "match fullmatch search findall split escape".split())
)
def _regular_expression(host: CaptureHost, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return host.natives.pure(fn, args, kwargs)


@lookaside(re.sub)
def _substitute(
    host: CaptureHost, pattern: Any, /, *args: Any, flags: int = 0, **kwargs: Any
) -> Any:
    compiled = host.vm.call(re.compile, (pattern, flags))
    return host.vm.call(re.Pattern.sub, (compiled, *args), kwargs)


@lookaside(inspect.signature)
def _signature(host: CaptureHost, fn: Any, /, **kwargs: Any) -> Any:
    function = host.vm.getattr(fn, "__func__") if type(fn) is types.MethodType else fn
    if type(function) is not types.FunctionType and not isinstance(function, type):
        return MISSING
    if host.reads.is_tracked(function):
        host.reads.pin(function)
    return invoke(inspect.signature, (fn,), kwargs)


# Output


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
    host.journal.record_call(print, tuple(host.vm.call(str, (arg,)) for arg in args), kwargs)


@lookaside_with_callee(
    *(
        getattr(cls, name)
        for cls in (_io.TextIOWrapper, _io.StringIO)
        for name in ("write", "flush")
    )
)
def _write(host: CaptureHost, fn: Any, file: Any, /, *text: Any) -> Any:
    host.journal.record_call(fn, (file, *text), {})
    return host.vm.call(len, text) if text else None


@lookaside(warnings.warn)
def _warn(
    host: CaptureHost, /, message: Any, category: Any = None, stacklevel: int = 1, **_: Any
) -> None:
    _record_from_caller(host, warnings.warn, (message, category), {}, stacklevel)


@lookaside_with_callee(*(v for k, v in vars(warnings).items() if k.startswith("_filters_mutated")))
def _filters_changed(host: CaptureHost, fn: Any, /) -> None:
    host.journal.record_call(fn, (), {})


@lookaside(logging.Logger.isEnabledFor)
def _is_enabled_for(host: CaptureHost, /, *args: Any) -> Any:
    return query(host, logging.Logger.isEnabledFor, *args)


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
    args = tuple(
        host.vm.call(torch.clone, (x,)) if isinstance(x, torch.Tensor) else x for x in args
    )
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


# Values that are new on every call


@functools.cache
def _draw_symbol(fn: Any) -> Symbol:
    return Symbol(fn.__name__.strip("_"), fn, Level.PYTHON, frozenset({Tag.EFFECT}))


@lookaside_with_callee(
    time.time, time.time_ns, time.perf_counter, time.perf_counter_ns, time.monotonic
)
def _clock(host: CaptureHost, fn: Any, /) -> Any:
    return host.calls.value_of(_draw_symbol(fn))


_DRAWS = """random getrandbits uniform randint randrange triangular gauss normalvariate expovariate
betavariate lognormvariate _randbelow_with_getrandbits seed"""


@lookaside_with_callee(*(getattr(random.Random, name) for name in _DRAWS.split()))
def _draw(host: CaptureHost, fn: Any, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not host.reads.is_tracked(generator):
        raise Unsupported("a random.Random is made during the call")
    if type(generator) is not random.Random:
        raise Unsupported(f"a {type(generator).__name__} draws numbers")
    host.reads.pin(generator)
    host.segments.generators.append(generator)
    return host.calls.value_of(_draw_symbol(fn), Opaque(generator), *args, **kwargs)


# Context variables, locks and thread-local attributes


@lookaside(contextvars.ContextVar.get)
def _get_variable(host: CaptureHost, variable: Any, /, *default: Any) -> Any:
    if any(token.var is variable for token in host.tokens):
        return variable.get()
    value = host.reads.call(contextvars.ContextVar.get, variable, _UNSET)
    if value is not _UNSET:
        return value
    return default[0] if default else host.reads.call(contextvars.ContextVar.get, variable)


class _UNSET:
    pass


@lookaside(contextvars.ContextVar.set)
def _set_variable(host: CaptureHost, variable: Any, value: Any, /) -> Any:
    host.reads.compared(variable)
    host.reads.changed(variable)
    host.tokens.append(variable.set(value))
    return host.tokens[-1]


@lookaside(contextvars.ContextVar.reset)
def _reset_variable(host: CaptureHost, variable: Any, token: Any, /) -> None:
    if not host.tokens or token is not [t for t in host.tokens if t.var is variable][-1:][0]:
        raise Unsupported("a context variable is reset out of order")
    invoke(variable.reset, (token,), {})
    host.tokens.remove(token)


_LOCK_TYPES = (type(threading.Lock()), type(threading.RLock()))


@lookaside_with_callee(
    *(
        getattr(cls, name)
        for cls in _LOCK_TYPES
        for name in ("acquire", "release", "__enter__", "__exit__")
    )
)
def _lock(host: CaptureHost, fn: Any, lock: Any, /, *args: Any, **kwargs: Any) -> Any:
    takes = fn.__name__ in ("acquire", "__enter__")
    if takes and (args or kwargs):
        raise Unsupported("a lock is taken without waiting for it")
    host.journal.record_call(type(lock).acquire if takes else type(lock).release, (lock,), {})
    return True if takes else None


def _thread_attributes(local: Any) -> dict[str, Any]:
    return threading.local.__getattribute__(local, "__dict__")


@lookaside(threading.local.__getattribute__)
def _get_local(host: CaptureHost, local: Any, name: str, /) -> Any:
    attributes = host.reads.call(_thread_attributes, local)
    value = attributes if name == "__dict__" else host.read_name(attributes, name)
    if value is MISSING:
        value = host.lookup(type(local), name)
        getter = MISSING if value is MISSING else host.lookup(type(value), "__get__")
        if getter is not MISSING:
            return host.vm.call(getter, (value, local, type(local)))
    return (
        invoke(threading.local.__getattribute__, (local, name), {}) if value is MISSING else value
    )


@lookaside(threading.local.__setattr__)
def _set_local(host: CaptureHost, local: Any, name: str, value: Any, /) -> None:
    if hasattr(host.lookup(type(local), name), "__set__"):
        raise Unsupported("a property of a thread-local object is set")
    host.write_name(host.reads.call(_thread_attributes, local), name, value)
