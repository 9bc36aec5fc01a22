"""Models of the builtins and container methods that compare, combine or produce elements."""

from __future__ import annotations

import collections
import functools
import gc
import itertools
import math
import operator
import sys
from collections import OrderedDict, defaultdict, deque
from typing import TYPE_CHECKING, Any

from ..attributes import begin_method, call_method
from ..host import MISSING
from ..iteration import (
    Iteration,
    SequenceIterator,
    advance,
    dict_items,
    get_iterator,
    is_iterable,
    items,
)
from ..operators import (
    COMPARISONS,
    Operator,
    begin_compare,
    binary,
    contains,
    holds,
    matches,
    search,
)
from ..protocols import get_item, index, length, set_item, truth
from ..values import (
    PRIMITIVES,
    Reentrant,
    concrete,
    field,
    has_type,
    is_python_method,
    native,
    report_overrides,
    special,
)
from .adapters import Callback, entries, iterable
from .registry import models

if TYPE_CHECKING:
    from ..machine import Interpreter

models(len)(length)


@models(iter)
def _iter(vm: Interpreter, source: Any, sentinel: Any = MISSING, /) -> Any:
    if sentinel is MISSING:
        return get_iterator(vm, source)
    return MISSING if special(vm, source, "__call__") is MISSING else _Calls(vm, source, sentinel)


class _Calls(Reentrant):
    def __init__(self, vm: Interpreter, fn: Any, sentinel: Any) -> None:
        self._vm, self._fn, self._sentinel = vm, fn, sentinel

    def __iter__(self) -> _Calls:
        return self

    def __next__(self) -> Any:
        fn, self._fn = self._fn, MISSING
        if fn is not MISSING:
            value = self._vm.invoke(fn)
            if not matches(self._vm, self._sentinel, value):
                self._fn = fn
                return value
        raise StopIteration


@models(next)
def _next(vm: Interpreter, iterator: Any, default: Any = MISSING, /) -> Any:
    try:
        return advance(vm, iterator)
    except StopIteration:
        if default is MISSING:
            raise
        return default


@models(reversed)
def _reversed(vm: Interpreter, sequence: Any, /) -> Any:
    method = special(vm, sequence, "__reversed__")
    if method is not MISSING:
        return MISSING if method is None else begin_method(vm, method, sequence)
    if not is_python_method(special(vm, sequence, "__getitem__")):
        return MISSING
    size = concrete(vm, length(vm, sequence), int)
    return SequenceIterator(vm, sequence, reversed(range(size)))


@models(any)
def _any(vm: Interpreter, values: Any, /) -> bool:
    return any(map(vm.truth, Iteration(vm, values)))


@models(all)
def _all(vm: Interpreter, values: Any, /) -> bool:
    return all(map(vm.truth, Iteration(vm, values)))


@models(sum)
def _sum(vm: Interpreter, values: Any, /, start: Any = 0) -> Any:
    if has_type(vm, start, (str, bytes, bytearray)):
        return MISSING
    # Python sums a leading run of floats more exactly than `+` would.
    leading: list[Any] = []
    total = MISSING if type(start) in PRIMITIVES else start
    for value in Iteration(vm, values):
        if total is MISSING and type(value) in PRIMITIVES:
            leading.append(value)
        else:
            total = binary(vm, "+", sum(leading, start) if total is MISSING else total, value)
    return sum(leading, start) if total is MISSING else total


@models(math.prod)
def _product(vm: Interpreter, values: Any, /, *, start: Any = 1) -> Any:
    for value in Iteration(vm, values):
        start = binary(vm, "*", start, value)
    return start


@models(itertools.accumulate)
def _accumulate(vm: Interpreter, values: Any, /, func: Any = None, *, initial: Any = None) -> Any:
    args = (iterable(vm, values), Callback(vm, operator.add if func is None else func))
    return vm.host.call_native(itertools.accumulate, args, {"initial": initial})


def _model_extreme(fn: Any, symbol: str) -> None:
    @models(fn)
    def extreme(
        vm: Interpreter, first: Any, /, *rest: Any, key: Any = None, default: Any = MISSING
    ) -> Any:
        if rest and default is not MISSING:
            return MISSING
        best = best_score = MISSING
        for value in (first, *rest) if rest else Iteration(vm, first):
            score = value if key is None else vm.invoke(key, value)
            if best is MISSING or holds(vm, symbol, score, best_score):
                best, best_score = value, score
        if best is not MISSING:
            return best
        return fn(()) if default is MISSING else default


_model_extreme(min, "<")
_model_extreme(max, ">")


@models(sorted)
def _sorted(vm: Interpreter, values: Any, /, *, key: Any = None, reverse: Any = False) -> list[Any]:
    values = items(vm, values)
    scores = values if key is None else [vm.invoke(key, value) for value in values]
    if not _all_primitive(scores):
        ordered = functools.cmp_to_key(lambda a, b: -holds(vm, "<", a, b))  # sorting only asks `<`
        scores = [ordered(score) for score in scores]
    order = sorted(range(len(values)), key=scores.__getitem__, reverse=truth(vm, reverse))
    return [values[i] for i in order]


@models(list.sort)
def _sort(vm: Interpreter, values: Any, /, *, key: Any = None, reverse: Any = False) -> None:
    result = _sorted(vm, native(vm, list.__iter__, values), key=key, reverse=reverse)
    native(vm, list.__setitem__, values, slice(None), result)


_KEY_WRAPPER: Any = type(functools.cmp_to_key(max))


def _model_key_comparison(op: Operator) -> None:
    @models(getattr(_KEY_WRAPPER, op.method))
    def compare(vm: Interpreter, a: Any, b: Any, /) -> Any:
        if type(b) is not _KEY_WRAPPER:
            return MISSING
        # The comparison function has no attribute, but it is the first thing that a key refers to.
        fn = next(x for x in gc.get_referents(a) if x is not _KEY_WRAPPER)
        order = vm.invoke(fn, field(vm, a, _KEY_WRAPPER, "obj"), field(vm, b, _KEY_WRAPPER, "obj"))
        return begin_compare(vm, op, order, 0)


# Sequences. C code may compare primitives, and the host sees the containers that it is given. So
# looking at the elements, only to choose between that and comparing them here, skips no read.


def _all_primitive(values: Any) -> bool:
    return PRIMITIVES.issuperset(map(type, values))


def _model_sequence_comparison(cls: Any, op: Operator) -> None:
    @models(getattr(cls, op.method))
    def compare(vm: Interpreter, a: Any, b: Any, /) -> Any:
        if not has_type(vm, b, cls):
            return NotImplemented
        if _is_plain(cls, a) and _is_plain(cls, b):
            return MISSING
        left, right = _elements(vm, cls, a), _elements(vm, cls, b)
        is_equality = op.symbol in ("==", "!=")
        if is_equality and cls is not tuple and len(left) != len(right):
            return op.symbol == "!="
        for x, y in zip(left, right):
            if not matches(vm, x, y):
                return op.symbol == "!=" if is_equality else begin_compare(vm, op, x, y)
        return op.function(len(left), len(right))


def _is_plain(cls: Any, sequence: Any) -> bool:
    return issubclass(type(sequence), cls) and _all_primitive(cls.__iter__(sequence))


def _elements(vm: Interpreter, cls: Any, sequence: Any) -> list[Any]:
    return items(vm, native(vm, cls.__iter__, sequence))


def _model_searches(cls: Any) -> None:
    def is_plain(sequence: Any, item: Any) -> bool:
        return type(item) in PRIMITIVES and _is_plain(cls, sequence)

    def position(vm: Interpreter, sequence: Any, item: Any, bounds: slice) -> int | None:
        for i, element in list(enumerate(_elements(vm, cls, sequence)))[bounds]:
            if matches(vm, element, item):
                return i
        return None

    @models(cls.__contains__)
    def has(vm: Interpreter, sequence: Any, item: Any, /) -> Any:
        if is_plain(sequence, item):
            return MISSING
        return search(vm, native(vm, cls.__iter__, sequence), item)

    @models(cls.count)
    def count(vm: Interpreter, sequence: Any, item: Any, /) -> Any:
        if is_plain(sequence, item):
            return MISSING
        return sum([matches(vm, element, item) for element in _elements(vm, cls, sequence)])

    @models(cls.index)
    def find(
        vm: Interpreter, sequence: Any, item: Any, start: Any = 0, stop: Any = sys.maxsize, /
    ) -> Any:
        if is_plain(sequence, item):
            return MISSING
        bounds = slice(*[concrete(vm, index(vm, bound), int) for bound in (start, stop)])
        found = position(vm, sequence, item, bounds)
        if found is None:
            raise ValueError(f"{cls.__name__}.index(x): x not in {cls.__name__}")
        return found

    def remove(vm: Interpreter, sequence: Any, item: Any, /) -> Any:
        if is_plain(sequence, item):
            return MISSING
        found = position(vm, sequence, item, slice(None))
        if found is None:
            raise ValueError(f"{cls.__name__}.remove(x): x not in {cls.__name__}")
        return native(vm, cls.__delitem__, sequence, found)

    if cls is not tuple:
        models(cls.remove)(remove)


for _op in COMPARISONS.values():
    _model_key_comparison(_op)
for _cls in (list, tuple, deque):
    _model_searches(_cls)
    for _op in COMPARISONS.values():
        _model_sequence_comparison(_cls, _op)


@models(list.__setitem__)
def _assign_slice(vm: Interpreter, target: Any, key: Any, values: Any, /) -> Any:
    if type(key) is not slice or type(values) in (list, tuple) or not is_iterable(vm, values):
        return MISSING
    return vm.invoke(list.__setitem__, target, key, items(vm, values))


# Mappings


def _model_dict_equality(cls: Any, method: Any, equal: bool) -> None:
    @models(method)
    def compare(vm: Interpreter, a: Any, b: Any, /) -> Any:
        if not has_type(vm, b, dict):
            return NotImplemented
        if _all_primitive(dict.values(a)) and _all_primitive(dict.values(b)):
            return MISSING
        if native(vm, dict.__len__, a) != native(vm, dict.__len__, b):
            return not equal
        for key, value in dict_items(vm, a):
            if not native(vm, dict.__contains__, b, key):
                return not equal
            if not matches(vm, value, native(vm, dict.__getitem__, b, key)):
                return not equal
        if cls is OrderedDict and has_type(vm, b, OrderedDict):
            return holds(vm, "==", _elements(vm, cls, a), _elements(vm, cls, b)) == equal
        return equal


for _mapping in (dict, OrderedDict):
    _model_dict_equality(_mapping, _mapping.__eq__, True)
    _model_dict_equality(_mapping, _mapping.__ne__, False)


@models(dict.__getitem__)
def _dict_item(vm: Interpreter, mapping: Any, key: Any, /) -> Any:
    fallback = MISSING if type(mapping) is dict else special(vm, mapping, "__missing__")
    if fallback is MISSING or truth(vm, native(vm, dict.__contains__, mapping, key)):
        return MISSING
    return begin_method(vm, fallback, mapping, key)


@models(defaultdict.__missing__)
def _default_item(vm: Interpreter, mapping: Any, key: Any, /) -> Any:
    factory = field(vm, mapping, defaultdict, "default_factory")
    if factory is None:
        raise KeyError(key)
    value = vm.invoke(factory)
    set_item(vm, mapping, key, value)
    return value


@models(vars(collections)["_count_elements"])
def _count_elements(vm: Interpreter, counter: Any, values: Any, /) -> None:
    for value in Iteration(vm, values):
        count = call_method(vm, special(vm, counter, "get"), counter, value, 0)
        set_item(vm, counter, value, binary(vm, "+", count, 1))


# Unlike those of `dict`, the C methods of `OrderedDict` go through what a subclass overrides.

_ITEM_METHODS = ("__getitem__", "__setitem__", "__delitem__", "__contains__")


def _overrides_items(vm: Interpreter, mapping: Any) -> bool:
    return any(is_python_method(special(vm, mapping, name)) for name in _ITEM_METHODS)


@models(OrderedDict.__init__, OrderedDict.update)
def _update_ordered(vm: Interpreter, mapping: Any, source: Any = (), /, **kwargs: Any) -> Any:
    if not _overrides_items(vm, mapping):
        return MISSING
    pairs = dict_items(vm, source) if type(source) is dict else entries(vm, source)
    for key, value in itertools.chain(pairs, kwargs.items()):
        set_item(vm, mapping, key, value)
    return None


@models(OrderedDict.setdefault)
def _set_default_ordered(vm: Interpreter, mapping: Any, /, key: Any, default: Any = None) -> Any:
    if not _overrides_items(vm, mapping):
        return MISSING
    if contains(vm, mapping, key):
        return get_item(vm, mapping, key)
    set_item(vm, mapping, key, default)
    return default


@models(OrderedDict.copy)
def _copy_ordered(vm: Interpreter, mapping: Any, /) -> Any:
    if type(mapping) is OrderedDict:
        return MISSING
    result = vm.invoke(vm.host.type_of(mapping))
    for key in _elements(vm, OrderedDict, mapping):
        set_item(vm, result, key, get_item(vm, mapping, key))
    return result


@models(
    *(OrderedDict.__or__, OrderedDict.__ror__, OrderedDict.__ior__, OrderedDict.__reduce__),
    *(OrderedDict.__repr__, defaultdict.copy, defaultdict.__copy__, deque.copy, deque.__copy__),
)
def _report_subclass(vm: Interpreter, container: Any, /, *args: Any) -> Any:
    names = (*_ITEM_METHODS, "__new__", "__init__", "__getstate__", "items", "keys")
    report_overrides(vm, vm.host.type_of(container), *names)
    return MISSING
