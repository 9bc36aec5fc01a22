"""The private names of torch that are in general use. Check them when torch changes.

Those that only one part needs are in the other `*_internals.py` modules.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch._library import custom_ops
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad
from torch.jit import _state as _jit_state
from torch.optim.optimizer import _get_value
from torch.utils import _device, _python_dispatch, checkpoint

_C: Any = torch._C
F = TypeVar("F", bound=Callable[..., Any])

TensorBase = _C.TensorBase
OPERATOR_TYPES = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
# The first use of `torch.ops.library.name.overload` makes each part and keeps it in its owner.
OPERATOR_OWNERS = (torch._ops._Ops, torch._ops._OpNamespace, torch._ops.OpOverloadPacket)
no_torch_function = _C._disabled_torch_function_impl
# The modules whose C functions are operators.
FUNCTION_NAMESPACES = (_C._VariableFunctions, _C._nn, _C._linalg, _C._fft, _C._special)
OVERRIDE_CHECKS = (
    _C._has_torch_function,
    _C._has_torch_function_unary,
    _C._has_torch_function_variadic,
)
# Calls that only feed telemetry or a profiler.
NO_OPS = (_C._log_api_usage_once,)
set_grad_enabled = _C._set_grad_enabled
current_cuda_device: Any = getattr(_C, "_cuda_getDevice", None)
# What a fake tensor raises when an operator's results can't be told from metadata.
NO_METADATA_ERRORS = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
    fake_tensor.UnsupportedFakeTensorException,
    NotImplementedError,
)
# In the errors of C code that reads the memory of a tensor that has none, or takes sizes as fixed.
NEEDS_REAL_TENSORS = (
    "its data is not allocated yet",
    "on tensor with symbolic sizes",
    "on an invalid python storage",
)
# The attributes in which a module keeps its tensors, its children and its hooks.
MODULE_BUFFERS, MODULE_CHILDREN = "_buffers", "_modules"
MODULE_TENSORS = ("_parameters", MODULE_BUFFERS)
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The default wraps the handler in a decorator that imports Dynamo, which takes seconds.
        return False


def schema_of(op: Any) -> Any:
    return op._schema


def has_python_kernel(op: Any) -> bool:
    prefix = op.name().replace("::", "/")
    return op.name() in custom_ops.OPDEFS or any(
        f"{prefix}/{key}" in torch.library._impls
        for key in ("CPU", "CUDA", "CompositeExplicitAutograd")
    )


def has_autocast_rule(op: Any, device: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(op.name(), f"Autocast{device.upper()}"))


def function_of_context(ctx: Any) -> Any:
    """The `autograd.Function` that `ctx` belongs to, or None if it is no such context."""
    return type(ctx)._forward_cls if issubclass(type(ctx), _C._FunctionBase) else None


def registered_backward(value: Any) -> Any:
    """What `register_autograd` was given, if `value` is where PyTorch keeps that."""
    holders = custom_ops.CustomOpDef, torch._library.autograd.Info
    return value._backward_fn if issubclass(type(value), holders) else None  # type: ignore[attr-defined]


def lacks_fake(value: Any) -> bool:
    """Whether `value` is an operator from `custom_op` whose results only a run can tell."""
    if issubclass(type(value), OPERATOR_TYPES):
        name = getattr(value, "_qualified_op_name", None) or value.name()
        value = custom_ops.OPDEFS.get(name)
    if type(value) is not custom_ops.CustomOpDef:
        return False
    return value._abstract_fn is None and bool(value._opoverload._schema.returns)


def is_compiler_disabled(attributes: dict[str, Any]) -> bool:
    """Whether these are the attributes of a function under `torch.compiler.disable`."""
    return bool(attributes.get("_torchdynamo_disable"))


def set_lazy_bits(tensor: torch.Tensor, is_conj: bool, is_neg: bool) -> None:
    if is_conj:
        _C._set_conj(tensor, True)
    if is_neg:
        _C._set_neg(tensor, True)


def make_wrapper(cls: type, meta: Any, requires_grad: bool) -> Any:
    """A tensor of class `cls` with this metadata and no memory."""
    is_symbolic = torch.SymInt in map(type, (*meta.shape, *meta.strides, meta.offset))
    tensor: Any = torch.Tensor._make_wrapper_subclass(
        cls,  # type: ignore[arg-type]
        meta.shape,
        strides=meta.strides,
        storage_offset=meta.offset,
        dtype=meta.dtype,
        device=meta.device,
        requires_grad=requires_grad,
        # It would take long to work out.
        storage_size=1 << 56 if is_symbolic else None,
    )
    if is_symbolic:
        # C++ that wants its memory would take it for empty, and read from address 0.
        storage = tensor.untyped_storage()._cdata
        _C._set_storage_data_ptr_access_error_msg(storage, NEEDS_REAL_TENSORS[0])
    set_lazy_bits(tensor, meta.is_conj, meta.is_neg)
    return tensor


class FakeTensors:
    """Runs operators on tensors that have metadata alone."""

    def __init__(self) -> None:
        self._mode = fake_tensor.FakeTensorMode(allow_fallback_kernels=False)
        self._mode.cache_enabled = False
        # A fake implementation that launches a kernel must fail, and not give it address 0.
        self._mode._allow_unsafe_data_ptr_access = False

    def make(self, meta: Any, elements: Any) -> torch.Tensor:
        memory = torch.empty((elements,), dtype=meta.dtype, device="meta")
        tensor = memory.as_strided(meta.shape, meta.strides, meta.offset)
        set_lazy_bits(tensor, meta.is_conj, meta.is_neg)
        return fake_tensor.FakeTensor(self._mode, tensor, meta.device)

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        # A failure is logged as an error, though the caller has another way.
        log = logging.getLogger(fake_tensor.__name__)
        disabled, log.disabled = log.disabled, True
        try:
            with self._mode:
                return op(*args, **kwargs)
        finally:
            log.disabled = disabled


def marked_dims(tensor: torch.Tensor) -> tuple[set[int], set[int]]:
    """The dimensions that were given to `mark_dynamic` and its like, and to `mark_static`."""
    marks = vars(tensor)
    kinds = ("dynamic", "weak_dynamic", "unbacked", "static")
    *changing, fixed = (
        {dim % tensor.ndim for dim in marks.get(f"_dynamo_{kind}_indices", ())} for kind in kinds
    )
    return set().union(*changing), fixed


def holds_raw_symbols(argument: Any) -> bool:
    """Whether it is a list of sizes with the bits of a `SymInt` in the place of an int."""
    return type(argument) is list and any(type(n) is int and n >> 61 == -3 for n in argument)


def metadata_matcher(
    tensors: Sequence[torch.Tensor], has_fixed_sizes: Sequence[bool]
) -> Callable[..., bool]:
    """Tells whether as many distinct tensors are like these, which it does not keep.

    It compares class, dispatch keys (device type, layout, lazy negation), device index, dtype,
    `requires_grad` and rank, and sizes and strides where they are fixed. It must never be given
    a nested tensor, whose error about sizes it does not catch: that aborts the process.
    """
    shapes, strides = (
        [
            list(of(t)) if fixed else [None] * len(of(t))
            for t, fixed in zip(tensors, has_fixed_sizes)
        ]
        for of in (TensorBase.size, TensorBase.stride)
    )
    guards = _C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides).check


# They take sizes, strides and a dtype, and pass the dispatcher by. CUDA's uses the current device.
empty_strided_on_cpu = _C._dynamo.guards._empty_strided_cpu
empty_strided_on_cuda = _C._dynamo.guards._empty_strided_cuda
storage_of = TensorBase.untyped_storage
storage_address, storage_bytes = _C.StorageBase.data_ptr, _C.StorageBase.nbytes


def share_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(a.untyped_storage()._cdata == b.untyped_storage()._cdata)


def python_dispatcher() -> contextlib.AbstractContextManager[Any]:
    """Some composite operators, such as matmul, handle symbolic sizes only under this."""
    return _C._EnablePythonDispatcher()


def dispatch_keys() -> tuple[Any, Any]:
    """Those that this thread includes, and those that it excludes."""
    return _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()


def dispatch_keys_restorer() -> Any:
    """A factory of contexts that bring back this thread's dispatch state of now."""
    included, excluded = dispatch_keys()

    @contextlib.contextmanager
    def restored() -> Iterator[None]:
        with _C._DisablePythonDispatcher(), _C._ForceDispatchKeyGuard(included, excluded):
            yield

    return restored


def _function_modes() -> tuple[Any, ...]:
    """The default device of each mode that sets one, and None for any other mode."""
    modes = map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))
    return tuple(m.device if isinstance(m, _device.DeviceContext) else None for m in modes)


_count_function_modes = _C._len_torch_function_stack
_count_dispatch_modes = _C._len_torch_dispatch_stack
_is_under_functorch, _is_tracing = _C._are_functorch_transforms_active, _C._is_tracing


def interception() -> tuple[Any, ...]:
    """What stands between a torch call and its kernel in this thread. Quick, as guards call it."""
    return (
        _count_function_modes() and _function_modes(),
        _count_dispatch_modes() > 0
        or forward_ad._current_level >= 0
        or _is_under_functorch()
        or _is_tracing(),
    )


is_any_autocast_enabled = _C._is_any_autocast_enabled
is_deterministic = _C._get_deterministic_algorithms


def attention_settings() -> tuple[Any, ...]:
    return (
        _C._get_flash_sdp_enabled(),
        _C._get_mem_efficient_sdp_enabled(),
        _C._get_cudnn_sdp_enabled(),
        _C._get_math_sdp_enabled(),
    )


@functools.cache
def state_queries() -> frozenset[Any]:
    """C functions that report a setting or a fact of the machine, and change nothing."""
    prefixes = ("_get_", "_is_", "_has_", "_are_", "_cuda_get", "_cuda_is", "_accelerator_get")
    names = [n for n in dir(_C) if n.startswith(prefixes)]
    names += [
        "_autocast_supported_devices",
        "_len_torch_dispatch_stack",
        "_len_torch_function_stack",
    ]
    found = (getattr(_C, name, None) for name in names)
    return frozenset(f for f in found if type(f) is type(len))


def copy_metadata(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Give one wrapper the sizes and strides of another."""
    with _C._DisableTorchDispatch(), torch.no_grad():
        tensor.data = other


def version_of(tensor: torch.Tensor) -> int:
    """It goes up with each write by one of PyTorch's operators. Inference tensors have none."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that autograd knows this one as a view of."""
    return tensor._base


# Operators record nothing under it, though they see the grad mode, as kernels do in eager.
below_autograd = _C._AutoDispatchBelowAutograd
keeping_version = torch.autograd.grad_mode._unsafe_preserve_version_counter
push_saved_tensor_hooks = _C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks = _C._autograd._pop_saved_tensors_default_hooks
next_node_number = _C._autograd._get_sequence_nr
# How `torch.utils.checkpoint` leaves a function once it has recomputed enough.
StopRecomputation = checkpoint._StopRecomputationError
GRAD_HOOKS, POST_ACCUMULATE_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"


def has_saved_tensor_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def has_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether a kernel can read it. Not so if it is sparse, batched by vmap, or a lazy zero."""
    is_usual = type(tensor) in (torch.Tensor, torch.nn.Parameter) and _C._has_storage(tensor)
    return bool(is_usual and not tensor._is_zerotensor())


def sparse_rows(rows: torch.Tensor, values: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A sparse matrix whose rows may repeat. The public function warns that it checks nothing."""
    options = {"dtype": values.dtype, "device": values.device, "layout": torch.sparse_coo}
    matrix: torch.Tensor = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors.default(
        1, 1, shape, rows[None], values, is_coalesced=False, **options
    )
    return matrix


def running_node_number() -> int:
    node = _C._current_autograd_node()
    return -1 if node is None else int(node._sequence_nr())


def run_last(node: Any) -> None:
    """Of the nodes that are ready, autograd takes the one with the highest number."""
    node._set_sequence_nr(0)


def running_backward_number() -> int:
    """Each run of autograd's engine has its own. It is -1 outside one."""
    return int(_C._current_graph_task_id())


module_call = torch.nn.Module._call_impl
# `Module.__call__`. It calls the attribute `COMPILED_CALL` in place of `module_call`, if it is set.
wrapped_module_call = torch.nn.Module._wrapped_call_impl
COMPILED_CALL = "_compiled_call_impl"
# Where the wrappers of `torch.compiler.disable` and `torch.compile` are defined.
DYNAMO_WRAPPERS = "torch._dynamo.eval_frame"
GLOBAL_MODULE_HOOKS = [(vars(torch.nn.modules.module), f"_global{name}") for name in MODULE_HOOKS]
# Functions that only sort out their arguments.
PARSERS = (_C._nn._parse_to, _C._infer_size)
LEGACY_CONSTRUCTOR = type(torch.FloatTensor)
group_by_device_and_dtype = _C._group_tensors_by_device_and_dtype
FUSED_OPTIMIZERS = (torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_)
# How optimizers ask for the value of a step counter.
optimizer_number = _get_value


def is_dynamo_bookkeeping(fn: Any) -> bool:
    """Once `torch.compile` has run, it notes each new module, for its own use during a compile."""
    module = fn.__globals__.get("__name__")
    return module == "torch._dynamo.mutation_guard" and fn.__qualname__ == "GenerationTracker.tag"


def hidden_from_dynamo(fn: F) -> F:
    """Dynamo breaks its graph at a call of `fn`, and compiles no frame that runs within it."""
    frames = _C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(fn.__code__, strategy)
    vars(fn)["_torchdynamo_disable"] = True
    return fn


def without_compiled_autograd() -> contextlib.AbstractContextManager[Any]:
    """It would take over a backward on any thread, and wait for the compile that asked for it."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    is_on = getattr(module, "compiled_autograd_enabled", False)
    return module._disable() if module and is_on else contextlib.nullcontext()


def transforms_of_backend(wrapper: Any) -> Any:
    """Those that a wrapper of `torch.compile` has been given for our backend."""
    cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or ()))
    backend = getattr(cells["self"].cell_contents, "callback", None) if "self" in cells else None
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend  # type: ignore[union-attr]
    options = getattr(backend, "kwargs", {}).get("options") or {}
    own = getattr(getattr(backend, "compiler_fn", None), "jit_options", {})
    return options.get("transforms", own.get("transforms"))


def is_operators_node(node: Any) -> bool:
    """Whether it is the autograd node that `torch.library` gives an operator."""
    return type(node).__name__.startswith("GeneratedBackwardFor_")


def compiled_function_behind(fn: Any) -> Any:
    """The function inside a wrapper of `torch.compile`, `compiler.disable` or `jit.script`."""
    if type(fn) is torch.jit.ScriptFunction:
        # One that `jit.trace` made no longer does what its Python does.
        inner = getattr(fn, "_torchdynamo_inline", None)
        scripted = inner and _jit_state._try_get_jit_cached_function(inner)
        return inner if scripted and scripted.qualified_name == fn.qualified_name else None
    module = fn.__globals__.get("__name__", "")
    if module == "torch._compile":
        return fn.__dict__.get("__wrapped__")
    return fn.__dict__.get("_torchdynamo_orig_callable") if module[:13] == "torch._dynamo" else None
