"""Lookasides for the state that torch calls depend on: modes, defaults and seeds."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.attention

from thunderlite import torch_internals as internals
from thunderlite.capture import modes
from thunderlite.capture.lookasides import lookaside, lookaside_with_callee
from thunderlite.capture.lookasides_python import query
from thunderlite.capture.reads import contents
from thunderlite.capture.unsupported import Unsupported, invoke
from thunderlite.interpreter import Redirect
from thunderlite.ir import BoundSymbol, Level, Symbol, Tag, contexts
from thunderlite.ir.contexts import AUTOCAST_DEVICES
from thunderlite.ops.fake_tensors import to_ir

if TYPE_CHECKING:
    from thunderlite.capture.host import CaptureHost


def _set_mode(host: CaptureHost, change: BoundSymbol) -> None:
    invoke(modes.apply, (change,), {})
    host.segments.statements.append(change.replace(source=host.current_line()))


@lookaside(internals.set_grad_enabled)
def _set_grad_enabled(host: CaptureHost, mode: bool, /) -> None:
    _set_mode(host, contexts.SET_GRAD_ENABLED.bind(mode))


def _guard_autocast(host: CaptureHost, device: str) -> None:
    if device not in AUTOCAST_DEVICES:
        raise Unsupported(f"autocast is used for {device}")
    if host.reads.first_time("autocast"):
        host.modes.guard_autocast(host.reads.prologue)


@lookaside_with_callee(torch.set_autocast_enabled, torch.set_autocast_dtype)
def _set_autocast(host: CaptureHost, fn: Any, /, *args: Any) -> None:
    device, value = ("cuda", *args)[-2:]
    _guard_autocast(host, device)
    is_switch = fn is torch.set_autocast_enabled
    symbol = contexts.SET_AUTOCAST_ENABLED if is_switch else contexts.SET_AUTOCAST_DTYPE
    _set_mode(host, symbol.bind(device, value))


@lookaside_with_callee(
    *(torch.is_autocast_enabled, torch.get_autocast_dtype, torch.is_autocast_cpu_enabled),
    *(torch.get_autocast_gpu_dtype, torch.get_autocast_cpu_dtype),
)
def _get_autocast(host: CaptureHost, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    _guard_autocast(host, "cpu")
    return invoke(fn, args, kwargs)


@lookaside(torch.is_autocast_cache_enabled)
def _is_autocast_cache_enabled(host: CaptureHost, /) -> bool:
    return host.modes.autocast_cache


@lookaside(torch.set_autocast_cache_enabled)
def _set_autocast_cache_enabled(host: CaptureHost, enabled: bool, /) -> None:
    host.modes.autocast_cache = enabled


@lookaside(torch.is_inference_mode_enabled)
def _is_inference_mode_enabled(host: CaptureHost, /) -> bool:
    return host.modes.inference


@lookaside(torch.inference_mode.__enter__)
def _enter_inference_mode(host: CaptureHost, scope: Any, /) -> None:
    mode = host.vm.getattr(scope, "mode")
    if host.modes.caller_inference and not mode:
        raise Unsupported("the function leaves its caller's inference mode")
    host.modes.scopes.append((host.modes.inference, torch.is_grad_enabled()))
    host.modes.inference = mode
    _set_grad_enabled(host, not mode)


@lookaside(torch.inference_mode.__exit__)
def _exit_inference_mode(host: CaptureHost, /, *args: Any) -> None:
    host.modes.inference, grad_enabled = host.modes.scopes.pop()
    _set_grad_enabled(host, grad_enabled)


# The default device, and the choice of attention kernels


@lookaside(torch.device.__enter__)
def _enter_device(host: CaptureHost, device: torch.device, /) -> torch.device:
    host.modes.devices.append(device)
    return device


@lookaside(torch.device.__exit__)
def _exit_device(host: CaptureHost, /, *args: Any) -> None:
    host.modes.devices.pop()


@lookaside(torch.get_default_device)
def _default_device(host: CaptureHost, /) -> Any:
    if not host.modes.devices:
        return query(host, torch.get_default_device)
    return host.vm.getattr(host.vm.call(torch.empty, (0,)), "device")


def _within(scopes: list[Any], scope: Any) -> Iterator[dict[str, Any]]:
    """Interpreted in place of the generator behind a context manager."""
    scopes.append(scope)
    try:
        yield {}
    finally:
        scopes.pop()


@lookaside(inspect.unwrap(torch.nn.attention.sdpa_kernel))
def _sdpa_kernel(host: CaptureHost, /, backends: Any, set_priority: bool = False) -> Redirect:
    host.reads.shallow(backends)
    backends = contents(backends) if isinstance(backends, list | tuple) else [backends]
    for backend in backends:
        host.reads.pin(backend)
    return Redirect(_within, (host.modes.attention, (backends, set_priority)), {})


@lookaside(inspect.unwrap(torch.backends.cudnn.flags))
def _cudnn_flags(host: CaptureHost, /, *args: Any, **kwargs: Any) -> Redirect:
    """As around a CTC loss. A call whose numerics these flags decide is refused inside."""
    return Redirect(_within, (host.modes.cudnn_flags, None), {})


# Seeds

_EFFECT = frozenset({Tag.EFFECT})
_SEED_ALL = Symbol(
    "manual_seed", torch.manual_seed, Level.PYTHON, _EFFECT, path="torch.manual_seed"
)
_SEED_ONE = Symbol("manual_seed", torch.Generator.manual_seed, Level.PYTHON, _EFFECT)


def _record_seeding(host: CaptureHost, symbol: Symbol, *generator: Any, seed: Any) -> None:
    seed = host.vm.call(int, (seed,))
    statement = symbol.bind(*generator, to_ir(seed))
    host.segments.statements.append(statement.replace(source=host.current_line()))


@lookaside(inspect.unwrap(torch.manual_seed))
def _manual_seed(host: CaptureHost, /, seed: Any) -> Any:
    _record_seeding(host, _SEED_ALL, seed=seed)
    host.segments.generators += (torch.default_generator, *torch.cuda.default_generators)
    host.reads.pin(torch.default_generator)
    return torch.default_generator


@lookaside(torch.Generator.manual_seed)
def _seed_generator(host: CaptureHost, generator: Any, seed: Any, /) -> Any:
    host.reads.pin(generator)
    host.segments.uses_generator(generator)
    _record_seeding(host, _SEED_ONE, generator, seed=seed)
    return generator


@lookaside(torch.Generator)
def _make_generator(host: CaptureHost, /, *args: Any, **kwargs: Any) -> Any:
    """One generator serves every call, and each starts it afresh."""
    generator = invoke(torch.Generator, args, kwargs)
    host.confined[id(generator)] = generator
    host.segments.made_generators.add(host.segments.position)
    host.journal.is_exclusive = True
    return _seed_generator(host, generator, generator.initial_seed())
