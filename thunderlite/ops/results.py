"""The metadata of an operator's results, where sizes and numbers may be symbolic.

Shapes come from fake tensors, with a guard for each question that they ask. Strides follow the
order in memory that the result has at this call's sizes, which `layouts` checks against the kernel.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from thunderlite import torch_internals as internals
from thunderlite.ir import Size, TensorMeta, TensorProxy, sizes
from thunderlite.ops import metadata
from thunderlite.ops.fake_tensors import Results, TensorResult
from thunderlite.ops.operators import is_pointwise, named_arguments
from thunderlite.ops.size_node import SizeNode, Values, decided

_CACHE_SIZE = 1 << 12
# With more symbols, trying each of them at 1 takes longer than the compile that it may save.
_MAX_TRIED_AT_ONE = 3
# Fake tensors don't compare the sizes of their arguments, and lowerings need to know them equal.
_UNCOMPARED = ("gather", "scatter", "index_add", "index_copy", "index_put", "nll_loss2d")


class _Answer(NamedTuple):
    results: Results
    # For each expression that was asked about, its value.
    guards: dict[Any, Any]


_cache: dict[Any, _Answer] = {}


class _Questions(Values):
    """Holds guards back, so that a cache can give them again."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self.guards: dict[Any, Any] = {}
        self.is_repeatable = True

    def from_ir(self, value: Any) -> Any:
        if sizes.is_symbolic(value):
            return SizeNode(self, sizes.plain(value), self._values.hint(value)).wrapped()
        stand_in = self._values.from_ir(value)
        self.is_repeatable &= stand_in is value
        return stand_in

    def guard(self, expr: Any, value: Any) -> None:
        self.guards[expr] = value

    def derive(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.is_repeatable = False
        return self._values.derive(fn, args, kwargs)


def _mapped(leaf: Any, fn: Any) -> Any:
    """An argument or a result, with `fn` applied to the numbers in it."""
    if isinstance(leaf, TensorResult):
        return leaf._replace(meta=leaf.meta.mapped(fn))
    if not metadata.is_dynamic(leaf):
        return leaf
    if isinstance(leaf, TensorProxy):
        return TensorProxy(leaf.name, leaf.meta.mapped(fn))
    return fn(leaf)


def _numbers_in(flat: list[Any]) -> list[Any]:
    found: list[Any] = []
    for leaf in flat:
        _mapped(leaf, found.append)
    return found


def _fix_numbers(flat: list[Any], asker: Values) -> None:
    for number in filter(metadata.is_dynamic, _numbers_in(flat)):
        asker.guard(number, asker.hint(number))


def _broadcast(shapes: list[tuple[Size, ...]], asker: Values) -> tuple[Size, ...]:
    """Of shapes that do broadcast in this call, and whose symbolic sizes are not 1 in it."""
    shape = []
    for column in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = list(dict.fromkeys(n for n in column if n != 1)) or [1]
        for other in others:
            bool(asker.from_ir(first) == asker.from_ir(other))  # Asking adds a guard.
        shape.append(first)
    return tuple(reversed(shape))


def _laid_out_like(meta: TensorMeta, example: TensorMeta, values: Values) -> TensorMeta:
    """`meta` with strides that are those of `example` in this call, if these are dense."""
    if not example.is_dense() or tuple(map(values.hint, meta.shape)) != example.shape:
        return meta
    strides = sizes.dense_strides(meta.shape, example.memory_order())
    # Where a size is 1, any of these may be the stride.
    spelled = {values.hint(n): n for n in (sizes.numel(meta.shape), *meta.strides, *strides)}
    steps = zip(meta.shape, strides, example.strides)
    return meta._replace(strides=tuple(spelled.get(b, b) if n == 1 else a for n, a, b in steps))


def _is_in_order(meta: TensorMeta) -> bool:
    order = [d for d in meta.memory_order() if meta.shape[d] != 1 and meta.strides[d] != 0]
    return order == sorted(order)


def _ask_about_ones(tensors: list[TensorProxy], shape: tuple[Size, ...], asker: Values) -> None:
    """Operands vote on the order of the result, and a size of 1 may change who is heard."""
    voters = [t.meta for t in tensors if t.ndim > 1]
    are_alike = len({(m.shape, m.memory_order()) for m in voters}) < 2
    if not are_alike and not all(map(_is_in_order, voters)):
        for size in shape:
            bool(asker.from_ir(size) != 1)  # Asking adds a guard.


def _pointwise(op: Any, flat: list[Any], example: Results, asker: Values) -> Results | None:
    """Fake tensors take long over these, and ask much that makes no difference."""
    if not is_pointwise(op) or len(example.leaves) != 1:
        return None
    (leaf,) = example.leaves
    tensors = [x for x in flat if isinstance(x, TensorProxy)]
    shape = _broadcast([x.shape for x in tensors], asker)
    if tuple(map(asker.hint, shape)) != leaf.meta.shape:
        return None
    if leaf.same_as is not None:
        meta = flat[leaf.same_as].meta
    elif leaf.view_of is None and leaf.meta.is_dense():
        _ask_about_ones(tensors, shape, asker)
        meta = _laid_out_like(leaf.meta._replace(shape=shape), leaf.meta, asker)
    else:
        return None
    is_right = tuple(map(asker.hint, meta.shape)) == leaf.meta.shape
    return example._replace(leaves=(leaf._replace(meta=meta),)) if is_right else None


def _gradient(
    op: Any, flat: list[Any], spec: Any, example: Results, asker: Values
) -> Results | None:
    """A backward operator with one result gives that of an input, whose shape it may be told."""
    named = named_arguments(op, *spec.unflatten(flat))
    shape = named.get("input_size", named.get("input_sizes"))
    if "backward" not in op.__name__ or shape is None or len(example.leaves) != 1:
        return None
    (leaf,) = example.leaves
    if tuple(map(asker.hint, shape)) != leaf.meta.shape or not leaf.meta.is_dense():
        return None
    meta = _laid_out_like(leaf.meta._replace(shape=tuple(shape)), leaf.meta, asker)
    return example._replace(leaves=(leaf._replace(meta=meta),))


def _tie_equal_sizes(tensors: list[TensorProxy], asker: Values) -> None:
    for a, b in itertools.combinations(tensors, 2):
        for m, n in (
            zip(a.shape, b.shape) if a.ndim == b.ndim else itertools.product(a.shape, b.shape)
        ):
            if asker.hint(m) == asker.hint(n) > 1:
                bool(asker.from_ir(m) == asker.from_ir(n))  # Asking adds a guard.


def _is_new_matrix(leaf: Any) -> bool:
    return isinstance(leaf, TensorResult) and leaf.view_of is None and len(leaf.meta.shape) > 1


def _symbolic(op: Any, flat: list[Any], spec: Any, asker: _Questions) -> Results:
    def example() -> Results:
        return metadata.static_results(op, [_mapped(x, asker.hint) for x in flat], spec)

    tensors = [x for x in flat if isinstance(x, TensorProxy)]
    lengths = [n for t in tensors for n in t.shape if type(n) is not int]
    # A size of 0 or 1 hides the order of dimensions.
    is_telling = op.namespace == "aten" and all(asker.hint(n) > 1 for n in lengths)
    has_numbers = any(metadata.is_dynamic(x) for x in flat if not isinstance(x, TensorProxy))
    may_be_quick = is_telling and not has_numbers and is_pointwise(op)
    if may_be_quick and (results := _pointwise(op, flat, example(), asker)):
        return results
    try:
        with internals.python_dispatcher():
            results = metadata.fake_results(op, flat, spec, asker.from_ir)
    except Exception:
        if not any(map(metadata.is_dynamic, tensors)):
            raise
        # It may be C++ that takes plain sizes only.
        results = example()
        if is_telling and (gradient := _gradient(op, flat, spec, results, asker)):
            return gradient
        _fix_numbers(flat, asker)
        return results
    if op.namespace == "aten" and op.__name__.startswith(_UNCOMPARED):
        _tie_equal_sizes(tensors, asker)
    if op.__name__.startswith(("max_pool", "avg_pool")):
        # They look at a remainder, to mend a rounding that is right already.
        asker.guards = {e: v for e, v in asker.guards.items() if not e.has(sizes.Mod)}
    made = [leaf.meta for leaf in results.leaves if _is_new_matrix(leaf)]
    is_telling &= all(asker.hint(n) > 1 for m in made for n in m.shape if type(n) is not int)
    if not (is_telling and made):
        return results
    leaves = (
        x._replace(meta=_laid_out_like(x.meta, like.meta, asker)) if _is_new_matrix(x) else x
        for x, like in zip(results.leaves, example().leaves)
    )
    return results._replace(leaves=tuple(leaves))


def _essence(leaf: Any) -> Any:
    """Without the strides that are never stepped along."""
    if not isinstance(leaf, TensorResult):
        return leaf
    strides = tuple(step * (size != 1) for size, step in zip(leaf.meta.shape, leaf.meta.strides))
    return leaf._replace(meta=leaf.meta._replace(strides=strides))


def _excludes_only_one(expr: Any, value: Any) -> bool:
    """Whether the guard holds wherever no size is 1."""
    if not sizes.is_of_inputs(expr):
        return False
    return decided(sizes.substituted(expr, {s: s + 1 for s in expr.free_symbols})) is value


def _holds_at_one(op: Any, flat: list[Any], spec: Any, results: Results, at_one: Any) -> bool:
    try:
        found = metadata.static_results(op, [_mapped(x, at_one) for x in flat], spec)
    except Exception:
        return False
    predicted = (_mapped(x, at_one) for x in results.leaves)
    return list(map(_essence, found.leaves)) == list(map(_essence, predicted))


def _needed_guards(op: Any, flat: list[Any], spec: Any, answer: _Answer, values: Values) -> Any:
    """Fake tensors ask of most sizes whether they are 1. That seldom changes the results."""
    guards = answer.guards
    kept = {e: v for e, v in guards.items() if not _excludes_only_one(e, v)}
    symbols = sizes.symbols_in(guards.keys() - kept.keys())
    if len(symbols) > _MAX_TRIED_AT_ONE:
        return guards
    subsets = (itertools.combinations(symbols, n + 1) for n in range(len(symbols)))
    for ones in itertools.chain.from_iterable(subsets):

        def at_one(number: Any, ones: Any = ones) -> Any:
            return values.hint(sizes.substituted(number, dict.fromkeys(ones, 1)))

        if not _holds_at_one(op, flat, spec, answer.results, at_one):
            return guards
    return kept


def results_of(op: Any, flat: list[Any], spec: Any, values: Values) -> Results:
    """`flat` and `spec` are the flattened `(args, kwargs)` of a statement that calls `op`."""
    if any(map(metadata.is_dynamic, flat)):
        flat = [_mapped(x, values.resolved) for x in flat]
    if not any(map(metadata.is_dynamic, flat)):
        return metadata.static_results(op, flat, spec)
    answer = _cache.get(key := metadata.key_of(op, flat, spec))
    if answer is None or any(values.hint(e) != v for e, v in answer.guards.items()):
        asker = _Questions(values)
        try:
            answer = _Answer(_symbolic(op, flat, spec, asker), asker.guards)
        except Exception as error:
            if op.namespace == "aten" and not isinstance(error, internals.NO_METADATA_ERRORS):
                # The operator may take other sizes, which must not end a segment here.
                _fix_numbers(flat, asker)
            _guard_all(values, asker.guards)
            raise
        # If sizes have just become one, what else is asked may no longer need asking.
        _guard_all(values, {e: v for e, v in asker.guards.items() if _is_equality(e, v)})
        if any(values.resolved(n) != n for n in _numbers_in(flat)):
            return results_of(op, flat, spec, values)
        if asker.is_repeatable and key is not None:
            answer = answer._replace(guards=_needed_guards(op, flat, spec, answer, values))
            if len(_cache) >= _CACHE_SIZE:
                _cache.clear()
            _cache[key] = answer
    _guard_all(values, answer.guards)
    leaves = tuple(_mapped(x, values.resolved) for x in answer.results.leaves)
    return answer.results._replace(leaves=leaves)


def _is_equality(expr: Any, value: Any) -> bool:
    return type(value) is not bool or getattr(expr, "rel_op", None) == ("==" if value else "!=")


def _guard_all(values: Values, guards: dict[Any, Any]) -> None:
    for expr, value in guards.items():
        # An earlier one may have settled it.
        if metadata.is_dynamic(expr := values.resolved(expr)):
            values.guard(expr, value)
