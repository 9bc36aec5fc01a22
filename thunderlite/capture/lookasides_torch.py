"""Lookasides for the parts of torch that are not operators: modes, modules and autograd."""

from __future__ import annotations

import inspect
import operator
import types
from typing import TYPE_CHECKING, Any

import torch
import torch.utils.checkpoint
from torch.autograd.function import FunctionCtx

from thunderlite import torch_internals as internals
from thunderlite.capture import checks, modes
from thunderlite.capture.lookasides import lookaside, lookaside_with_callee
from thunderlite.capture.lookasides_python import query
from thunderlite.capture.runtime_values import POSES
from thunderlite.capture.unsupported import NeedsGradients, Unsupported, invoke
from thunderlite.interpreter import MISSING, Redirect
from thunderlite.ir import BoundSymbol, Level, Opaque, Symbol, Tag, contexts, trees

if TYPE_CHECKING:
    from thunderlite.capture.host import CaptureHost


def _answers(value: Any, *functions: Any) -> None:
    lookaside(*functions)(lambda host, /, *args, **kwargs: value)


# Only plain tensors get this far, and torch's own modes are guarded as a whole.
_answers(False, *internals.OVERRIDE_CHECKS)
_answers(None, *internals.NO_OPS, torch.clear_autocast_cache)
_answers(1, torch.autocast_increment_nesting, torch.autocast_decrement_nesting)
# The fused inference path of `nn.TransformerEncoder` works on nested tensors.
_answers(False, torch.backends.mha.get_fastpath_enabled)
# It only moves weights in memory, as `Module.to` has already done.
_answers(None, torch.nn.RNNBase.flatten_parameters)
_answers(None, torch.profiler.record_function.__exit__)
lookaside(torch.profiler.record_function.__enter__)(lambda host, scope: scope)

lookaside_with_callee(
    *(torch.get_default_device, torch.get_num_threads, torch.get_float32_matmul_precision),
    *(torch.cuda.is_available, torch.cuda.device_count, torch.cuda.current_device),
    *(torch.cuda.is_bf16_supported, torch.cuda.get_device_capability, torch.cuda.get_device_name),
    *(torch.cuda.is_current_stream_capturing, torch.backends.cudnn.version),
    *(torch.distributed.is_available, torch.amp.is_autocast_available),
)(query)


@lookaside_with_callee(
    torch.is_grad_enabled,
    torch.get_default_dtype,
    internals.is_any_autocast_enabled,
    *internals.PARSERS,
)
def _already_guarded(host: CaptureHost, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    args = tuple(host.tensors.traced(a) if isinstance(a, torch.Tensor) else a for a in args)
    return invoke(fn, args, kwargs)


# Grad mode and autocast


def _set_mode(host: CaptureHost, change: BoundSymbol) -> None:
    invoke(modes.apply, (change,), {})
    host.segments.statements.append(change.replace(source=host.current_line()))


@lookaside(internals.set_grad_enabled)
def _set_grad_enabled(host: CaptureHost, mode: bool, /) -> None:
    _set_mode(host, contexts.SET_GRAD_ENABLED.bind(mode))


def _guard_autocast(host: CaptureHost, device: str) -> None:
    if device not in checks.AUTOCAST_DEVICES:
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


_MANUAL_SEED = Symbol(
    "manual_seed",
    torch.manual_seed,
    Level.PYTHON,
    frozenset({Tag.EFFECT}),
    path="torch.manual_seed",
)


@lookaside(inspect.unwrap(torch.manual_seed))
def _manual_seed(host: CaptureHost, /, seed: Any) -> Any:
    statement = _MANUAL_SEED.bind(host.values.specialize(host.vm.call(int, (seed,))))
    host.segments.statements.append(statement.replace(source=host.current_line()))
    host.segments.generators += (torch.default_generator, *torch.cuda.default_generators)
    host.reads.pin(torch.default_generator)
    return torch.default_generator


# Modules and autograd


@lookaside(internals.module_call)
def _call_module(host: CaptureHost, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Without hooks a call is just `forward`, and one guard says so in place of a dozen."""
    reads, attributes = host.reads, host.reads.instance_dict(module)
    hooks = [attributes.get(name) for name in internals.MODULE_HOOKS]
    untouched = reads.originals.keys().isdisjoint(map(id, hooks))
    if any(hooks) or None in hooks or not untouched or not reads.is_tracked(module):
        return MISSING
    if any(host.vm.truth(host.read_name(*place)) for place in internals.GLOBAL_MODULE_HOOKS):
        return MISSING
    if reads.first_time("hooks", id(module)):
        any_hook = " or ".join(f"{{0}}[{name!r}]" for name in internals.MODULE_HOOKS)
        reads.prologue.guard(f"not ({any_hook})", reads.source(attributes))
    return Redirect(host.vm.getattr(module, "forward"), args, kwargs)


@lookaside_with_callee(
    *(torch.Tensor.backward, torch.Tensor.register_hook, torch.Tensor.retain_grad),
    *(torch.autograd.backward, torch.autograd.grad),
)
def _differentiate(host: CaptureHost, fn: Any, /, *args: Any, **kwargs: Any) -> None:
    raise NeedsGradients(fn.__name__)


def _forward_only(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Interpreted in place of `Function.apply`."""
    with torch.no_grad():
        if cls.setup_context is not torch.autograd.Function.setup_context:
            return cls.forward(*args, **kwargs)
        ctx: Any = FunctionCtx()
        ctx.needs_input_grad = tuple([torch.is_tensor(a) and a.requires_grad for a in args])
        return cls.forward(ctx, *args, **kwargs)


# It makes the class of the backward node, which a Function defined during capture can spare.
_answers(None, type(torch.autograd.Function).__init__)


def autograd_function_of(fn: Any) -> Any:
    """The `autograd.Function` whose `apply` this is, on a torch that writes that method in C."""
    owner = fn.__self__ if type(fn) is types.BuiltinFunctionType else None
    is_function = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
    return owner if is_function and fn.__name__ == "apply" else None


_APPLY = vars(torch.autograd.Function)["apply"]


@lookaside(getattr(_APPLY, "__func__", _APPLY))
def apply_function(host: CaptureHost, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    tensors = (a for a in (*args, *kwargs.values()) if isinstance(a, torch.Tensor))
    if torch.is_grad_enabled() and any(host.tensors.traced(t).requires_grad for t in tensors):
        raise NeedsGradients(f"{cls.__name__}.apply")
    return Redirect(_forward_only, (cls, *args), kwargs)


@lookaside(inspect.unwrap(torch.utils.checkpoint.checkpoint))
def _checkpoint(host: CaptureHost, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    own = "use_reentrant determinism_check debug preserve_rng_state early_stop".split()
    if "context_fn" in kwargs:
        raise Unsupported("checkpoint is given a context_fn")
    return Redirect(function, args, {k: v for k, v in kwargs.items() if k not in own})


# Tensors as Python objects

_REPR = Symbol("repr", repr, Level.PYTHON)
_FORMAT = Symbol("format", format, Level.PYTHON)


@lookaside(torch.Tensor.__repr__)
def _repr(host: CaptureHost, tensor: Any, /, **kwargs: Any) -> Any:
    symbol = (
        Symbol("repr", torch.Tensor.__repr__, Level.PYTHON)
        if kwargs or type(tensor) is torch.nn.Parameter
        else _REPR
    )
    return host.calls.value_of(symbol, tensor, **kwargs)


def _is_run_time(value: Any) -> bool:
    return any(isinstance(x, torch.Tensor) or type(x) in POSES for x in trees.leaves(value))


def _container_repr(items: Any) -> str:
    """Interpreted in place of the C code, which can't print what is known only at run time."""
    if isinstance(items, dict):
        return "{" + ", ".join([f"{key!r}: {value!r}" for key, value in items.items()]) + "}"
    text = ", ".join([repr(item) for item in items])
    return f"[{text}]" if isinstance(items, list) else f"({text}{',' * (len(items) == 1)})"


@lookaside(list.__repr__, tuple.__repr__, dict.__repr__)
def _repr_of_container(host: CaptureHost, items: Any, /) -> Any:
    return Redirect(_container_repr, (items,), {}) if _is_run_time(items) else MISSING


_INTERPOLATE = Symbol("mod", operator.mod, Level.PYTHON)


@lookaside(str.__mod__)
def _interpolate(host: CaptureHost, template: Any, values: Any, /) -> Any:
    items = values if type(values) is tuple else (values,)
    is_plain = all(
        isinstance(x, torch.Tensor) or type(x) in POSES or checks.is_constant(x) for x in items
    )
    if is_plain and any(isinstance(x, torch.Tensor) for x in items):
        kept = tuple(Opaque(x) if checks.is_constant(x) else x for x in items)
        return host.calls.value_of(_INTERPOLATE, template, kept)
    return MISSING


@lookaside(torch.Tensor.__format__)
def _format(host: CaptureHost, tensor: Any, spec: str, /) -> Any:
    return host.calls.value_of(_FORMAT, tensor, spec)
