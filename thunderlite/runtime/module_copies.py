"""The copy of a module that a transform changes: other modules, with the same tensors."""

from __future__ import annotations

import contextlib
import copy
import functools
import types
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import torch

from thunderlite import torch_internals as internals
from thunderlite.capture.classes import slot_descriptors
from thunderlite.runtime.module_internals import WrappedHook

Special = Callable[[Any, Callable[[Any], Any]], Any]


def structural_copy(root: torch.nn.Module, special: Special) -> Any:
    """Copies its modules and their lists, dicts and sets. Any other object is shared.

    What was bound to one of the modules, as a patched `forward` or a hook may be, is bound to its
    copy. `special(module, copied)` may give the copy of a module, or None.
    """
    return _Copier(root, special).copied(root)


class _Copier:
    def __init__(self, root: torch.nn.Module, special: Special) -> None:
        self._special = special
        # Holding each original keeps its id from being used again.
        self._done: dict[int, tuple[Any, Any]] = {}
        self._members: dict[int, Any] = {}
        self._admit(root)

    def _admit(self, root: torch.nn.Module) -> None:
        self._members.update({id(module): module for module in root.modules()})

    def _remember(self, value: Any, new: Any) -> Any:
        self._done[id(value)] = value, new
        return new

    def copied(self, value: Any) -> Any:
        if id(value) in self._done:
            return self._done[id(value)][1]
        kind = type(value)
        if id(value) in self._members:
            return self._module(value)
        if kind in (dict, OrderedDict, defaultdict):
            new = self._remember(value, value.copy())
            new.clear()
            new.update([(self.copied(key), self.copied(item)) for key, item in value.items()])
            return new
        if kind is list or kind is set:
            new = self._remember(value, kind())
            (new.extend if kind is list else new.update)(map(self.copied, value))
            return new
        if kind is tuple:
            return tuple(map(self.copied, value))
        return self._rebound(value)

    def _module(self, module: Any) -> Any:
        def copy_of_inner(inner: Any) -> Any:
            self._admit(inner)
            return self.copied(inner)

        if (new := self._special(module, copy_of_inner)) is not None:
            return self._remember(module, new)
        if isinstance(module, torch.jit.ScriptModule):
            # Its tensors are kept by C++, so it shares none.
            return self._remember(module, copy.deepcopy(module))
        twin: Any = self._remember(module, object.__new__(type(module)))
        attributes = {k: v for k, v in vars(module).items() if k != internals.COMPILED_CALL}
        vars(twin).update({name: self.copied(value) for name, value in attributes.items()})
        for slot in slot_descriptors(type(module)):
            with contextlib.suppress(AttributeError):
                slot.__set__(twin, self.copied(slot.__get__(module)))
        return twin

    def _rebound(self, value: Any) -> Any:
        """`value`, unless it leads straight to one of the modules."""
        kind = type(value)
        if id(value) in self._members or (kind is types.FunctionType and id(value) in self._done):
            return self.copied(value)
        if kind is weakref.ref and id(value()) in self._members:
            return weakref.ref(self.copied(value()))
        if kind is WrappedHook and value.with_module:
            return WrappedHook(self._rebound(value.hook), self._rebound(value.module()))
        if kind is types.MethodType:
            parts = value.__func__, value.__self__
            return self._rebuilt(value, parts, types.MethodType)
        if kind is functools.partial:
            count = len(value.args)

            def partial(fn: Any, *new: Any) -> Any:
                keywords = dict(zip(value.keywords, new[count:]))
                made = functools.partial(fn, *new[:count], **keywords)
                vars(made).update(vars(value))
                return made

            parts = (value.func, *value.args, *value.keywords.values())  # type: ignore[assignment]
            return self._rebuilt(value, parts, partial)
        return self._function(value) if kind is types.FunctionType else value

    def _rebuilt(self, value: Any, parts: Any, build: Callable[..., Any]) -> Any:
        new = list(map(self._rebound, parts))
        return value if all(a is b for a, b in zip(new, parts)) else build(*new)

    def _function(self, fn: types.FunctionType) -> Any:
        # It may be in its own closure.
        self._remember(fn, fn)
        cells, defaults = fn.__closure__ or (), fn.__defaults__ or ()
        held = list(map(_contents, cells))

        def function(*new: Any) -> Any:
            closure = tuple(c if a is b else types.CellType(b) for c, a, b in zip(cells, held, new))
            made = types.FunctionType(fn.__code__, fn.__globals__, None, new[len(held) :], closure)
            made.__kwdefaults__ = fn.__kwdefaults__
            vars(made).update(vars(fn))
            return made

        return self._remember(fn, self._rebuilt(fn, (*held, *defaults), function))


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
