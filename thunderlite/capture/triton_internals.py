"""What capture knows of Triton's objects. It never imports Triton, which need not be installed."""

from __future__ import annotations

import inspect
import sys
import types
from typing import Any

# Functions, each as its module and its qualified name.
RUNS = frozenset(
    {
        ("triton.runtime.jit", "JITFunction.run"),
        ("triton.runtime.interpreter", "InterpretedFunction.run"),
        ("triton.runtime.autotuner", "Autotuner.run"),
    }
)
CONSTEXPR_CALL = ("triton.runtime.jit", "ConstexprFunction.__call__")
SET_ALLOCATOR = ("triton.runtime._allocation", "set_allocator")
# The attributes that a launch sets on an autotuner.
TUNING_RESULTS = ("best_config", "cache", "configs_timings", "bench_time")


def name_of(fn: types.FunctionType) -> tuple[Any, str]:
    """By its code, since a wrapper may have copied the function's names."""
    return fn.__globals__.get("__name__"), fn.__code__.co_qualname


def _is(value: Any, module: str, name: str) -> bool:
    cls = getattr(sys.modules.get(f"triton.{module}"), name, None)
    return cls is not None and issubclass(type(value), cls)


def is_kernel(value: Any) -> bool:
    return _is(value, "runtime.jit", "KernelInterface")


def is_interpreted(value: Any) -> bool:
    return _is(value, "runtime.interpreter", "InterpretedFunction")


def is_jitted(value: Any) -> bool:
    """Whether `triton.jit` made it. Its Python function is `value.fn`."""
    return _is(value, "runtime.jit", "JITFunction") or is_interpreted(value)


def is_autotuner(value: Any) -> bool:
    return _is(value, "runtime.autotuner", "Autotuner")


def is_heuristics(value: Any) -> bool:
    return _is(value, "runtime.autotuner", "Heuristics")


def is_language(value: Any) -> bool:
    names = ("triton.language", "triton.language.core", "triton.language.standard")
    return isinstance(value, types.ModuleType) and value.__name__ in names


def is_builtin(value: Any) -> bool:
    """Whether it is a function of `triton.language`."""
    fn = value.fn if is_jitted(value) else value
    return type(fn) is types.FunctionType and fn.__module__.startswith("triton.language.")


def is_pointer_type(value: Any) -> bool:
    """Whether it is the type of a pointer, or the class of those."""
    core = sys.modules.get("triton.language.core")
    return core is not None and core.pointer_type in (
        t for t in (value, type(value)) if type(t) is type
    )


def unwrapped(value: Any) -> Any:
    return value.value if _is(value, "language.core", "constexpr") else value


def source_of(fn: Any) -> str:
    return str(inspect.getsource(fn.fn) if is_interpreted(fn) else fn.src)


def layers_of(kernel: Any) -> list[Any]:
    """It, and all that it wraps. The last is what `triton.jit` made, or an unknown wrapper."""
    layers = [kernel]
    while is_autotuner(layers[-1]) or is_heuristics(layers[-1]):
        layers.append(layers[-1].fn)
    return layers


def hooks_of(kernel: Any) -> list[Any]:
    """The user's functions that a launch hands its tensors to, for them to change."""
    hooks = []
    for layer in layers_of(kernel):
        if is_autotuner(layer):
            hooks += [config.pre_hook for config in layer.configs if config.pre_hook]
            hooks += [layer.pre_hook] * layer.user_defined_pre_hook
            hooks += [layer.post_hook] * layer.user_defined_post_hook
        elif is_jitted(layer):
            hooks += layer.pre_run_hooks
    return hooks


def has_run_hooks(kernel: Any) -> bool:
    """Of all hooks, these can be added at any time."""
    return bool(kernel.pre_run_hooks)


def advisers_of(kernel: Any) -> list[Any]:
    """The user's functions that a launch asks for its configuration."""
    advisers: list[Any] = []
    for layer in layers_of(kernel):
        if is_autotuner(layer):
            advisers += filter(None, (layer.early_config_prune, layer.perf_model))
        elif is_heuristics(layer):
            advisers += layer.values.values()
    return advisers


def reset_by_tuning(kernel: Any) -> set[str]:
    """The parameters whose tensors an autotuner writes to between its trials."""
    tuners = filter(is_autotuner, layers_of(kernel))
    return {name for tuner in tuners for name in (*tuner.reset_to_zero, *tuner.restore_value)}
