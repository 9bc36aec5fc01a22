"""Works out the metadata of an operator's results: from a cache, or else with fake tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from thunderlite.ir import NumberProxy, TensorMeta, TensorProxy, sizes, trees
from thunderlite.ops import layouts
from thunderlite.ops.fake_tensors import Results, TensorResult, meta_of, predicted_results
from thunderlite.ops.operators import operator_symbol, out_of_place
from thunderlite.ops.refusals import KernelRefuses, check_call, example_number

_CACHE_SIZE = 1 << 16
_cache: dict[Any, Results] = {}


def _key_part(leaf: Any) -> Any:
    if isinstance(leaf, TensorProxy):
        return leaf.meta
    # 1, 1.0 and True are equal, but give different dtypes.
    return type(leaf), None if isinstance(leaf, torch.Generator) else leaf


def key_of(op: Any, flat: list[Any], spec: Any) -> Any:
    """All that the results depend on. None for other libraries, which may redefine operators."""
    if op.namespace != "aten":
        return None
    return op, spec, torch.get_default_dtype(), *map(_key_part, flat)


def static_results(op: Any, flat: list[Any], spec: Any) -> Results:
    """`flat` and `spec` are the flattened `(args, kwargs)` of a statement that calls `op`."""
    if (known := _cache.get(key := key_of(op, flat, spec))) is not None:
        return known
    try:
        results = fake_results(op, flat, spec, lambda leaf: leaf)
    except ZeroDivisionError:
        # Fake tensors divide by a count of no elements in Python, where kernels give NaN.
        if (found := results_on_zeros(op, flat, spec)) is None:
            raise
        return found
    if key is not None:
        results = _with_real_strides(op, flat, spec, results)
        if len(_cache) >= _CACHE_SIZE:
            _cache.clear()
        _cache[key] = results
    return results


def fake_results(op: Any, flat: list[Any], spec: Any, from_ir: Callable[[Any], Any]) -> Results:
    results = predicted_results(op, flat, spec, from_ir)
    _check_cast(op, flat, spec, results)
    check_call(op, flat, spec, results)
    return results


def results_on_zeros(op: Any, flat: list[Any], spec: Any) -> Results | None:
    """For an operator that fake tensors don't know: ask its kernel. Values must not matter."""
    symbol = operator_symbol(op)
    is_plain = op.namespace == "aten" and not symbol.tags and not symbol.written
    if not is_plain or torch.Tag.dynamic_output_shape in op.tags or any(map(is_dynamic, flat)):
        return None
    zeros = (layouts.zeros_like(x.meta) if isinstance(x, TensorProxy) else x for x in flat)
    args, kwargs = spec.unflatten(zeros)
    leaves, result_spec = trees.flatten(op(*args, **kwargs))
    if not all(torch.is_tensor(x) and x.layout == torch.strided for x in leaves):
        return None
    return Results(tuple(TensorResult(meta_of(x)) for x in leaves), result_spec)


def result_dtype(op: Any, args: Any, kwargs: Any) -> torch.dtype:
    """The dtype of the result of a pointwise operator, which sizes and values have no part in."""

    def example(leaf: Any) -> Any:
        if isinstance(leaf, TensorProxy):
            return TensorProxy(leaf.name, TensorMeta.contiguous([1] * leaf.ndim, *leaf.meta[2:4]))
        return example_number(leaf)

    flat, spec = trees.flatten((args, kwargs))
    return static_results(op, list(map(example, flat)), spec).leaves[0].meta.dtype


def _check_cast(op: Any, flat: list[Any], spec: Any, results: Results) -> None:
    """Fake tensors let some operators write floats to integers, which the kernels refuse."""
    written = operator_symbol(op).written
    pure = out_of_place(op) if len(written) == len(results.leaves) == 1 else None
    if pure is not None and torch.Tag.pointwise in pure.tags:
        args, kwargs = spec.unflatten(flat)
        dtype = result_dtype(pure, args, {k: v for k, v in kwargs.items() if k not in written})
        if not torch.can_cast(dtype, wanted := results.leaves[0].meta.dtype):
            raise KernelRefuses(f"result type {dtype} can't be cast to the output type {wanted}")


def _with_real_strides(op: Any, flat: list[Any], spec: Any, results: Results) -> Results:
    tensors = [leaf for leaf in results.leaves if isinstance(leaf, TensorResult)]
    in_place = {t.same_as: t.meta for t in tensors if t.same_as is not None}
    resized = [i for i, meta in in_place.items() if flat[i].numel() == 0 and 0 not in meta.shape]
    if in_place and not resized:
        return results
    metas = iter(layouts.measured(op, flat, spec, [t.meta for t in tensors], resized))
    leaves = (
        x._replace(meta=next(metas)) if isinstance(x, TensorResult) else x for x in results.leaves
    )
    return Results(tuple(leaves), results.spec)


def is_dynamic(leaf: Any) -> bool:
    if isinstance(leaf, TensorProxy):
        return not leaf.meta.is_static()
    return isinstance(leaf, NumberProxy) or sizes.is_symbolic(leaf)
