"""Which arguments a Triton kernel may write to, going by its source. It errs towards yes.

Each value has *origins*: the arguments that it may point into. Order and branches are ignored, so a
variable has all the origins that it is ever given. A pointer counts as written once it reaches
anything but arithmetic, a load, or one of the few functions that only hand it on.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import textwrap
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from thunderlite.capture import triton_internals as triton

Origins = frozenset[Any]

_NONE: Origins = frozenset()
# Origins other than arguments: of a type that may be a pointer's, such as `x_ptr.dtype`, of what is
# loaded from memory, and of a number that is cast to such a type.
_POINTER_TYPE, _LOADED, _FORGED = _MARKS = object(), object(), object()
_UNKNOWN: Any = object()

# Functions of `triton.language`, and methods of its values.
_LOADS = frozenset({"load", "load_tensor_descriptor"})
_CASTS = frozenset({"to", "cast"})
_HAND_ON = _CASTS | frozenset(
    """where make_block_ptr advance make_tensor_descriptor multiple_of max_contiguous max_constancy
    broadcast broadcast_to expand_dims reshape view ravel trans permute join split tuple constexpr
    static_assert static_print device_assert device_print assume""".split()
)
_TYPE_ATTRIBUTES = frozenset({"dtype", "type"})
_PLAIN_ATTRIBUTES = frozenset({"element_ty", "shape", "block_shape", "strides", "numel"})


class UnknownMemory(Exception):
    """The kernel makes a pointer of a number, and so may touch any tensor."""


def _pointers(origins: Origins) -> Origins:
    return origins.difference(_MARKS)


def _union(origins: Iterable[Origins]) -> Origins:
    return _NONE.union(*origins)


class _Analysis:
    def __init__(self, on_helper: Callable[[dict[str, Any], str], None]) -> None:
        self.written: set[Any] = set()
        self.on_helper = on_helper
        self._results: dict[Any, Origins] = {}
        self._definitions: dict[int, ast.FunctionDef | None] = {}

    def call(self, fn: Any, given: Mapping[str, Origins], functions: Mapping[str, Any]) -> Origins:
        """The origins of what it returns. `functions` are the arguments that are jitted helpers."""
        key = id(fn), frozenset(given.items()), frozenset((n, id(f)) for n, f in functions.items())
        everything = _union(given.values())
        if key not in self._results:
            # This stands for the result within a recursion.
            self._results[key] = everything
            if (definition := self._definition(fn)) is None:
                self.written |= everything
            else:
                self._results[key] = _Body(self, fn, definition, given, functions).result
        return self._results[key]

    def _definition(self, fn: Any) -> ast.FunctionDef | None:
        if id(fn) not in self._definitions:
            self._definitions[id(fn)] = None
            with contextlib.suppress(OSError, SyntaxError):
                found = ast.parse(textwrap.dedent(triton.source_of(fn))).body[0]
                self._definitions[id(fn)] = found if isinstance(found, ast.FunctionDef) else None
        return self._definitions[id(fn)]


class _Body:
    """One function, for one set of origins of its arguments."""

    def __init__(
        self,
        analysis: _Analysis,
        fn: Any,
        definition: ast.FunctionDef,
        given: Mapping[str, Origins],
        functions: Mapping[str, Any],
    ) -> None:
        self._analysis, self._python = analysis, fn.fn
        self._variables: dict[str, Origins] = defaultdict(frozenset, given)
        inner = [node for statement in definition.body for node in ast.walk(statement)]
        assigned = {n.id for n in inner if type(n) is ast.Name and type(n.ctx) is ast.Store}
        self._locals = assigned | {n.arg for n in ast.walk(definition) if type(n) is ast.arg}
        self._functions = {name: f for name, f in functions.items() if name not in assigned}
        self.result = _NONE
        before = None
        while before != self._variables:
            before = dict(self._variables)
            for statement in definition.body:
                self._origins(statement)

    def _escape(self, origins: Origins) -> Origins:
        self._analysis.written |= origins
        return origins

    def _assign(self, target: ast.expr, origins: Origins) -> None:
        if isinstance(target, ast.Name):
            self._variables[target.id] |= origins
        elif isinstance(target, ast.Tuple | ast.List):
            for item in target.elts:
                self._assign(item, origins)
        else:
            self._escape(origins | self._origins(target))

    def _origins(self, node: ast.AST) -> Origins:
        match node:
            case ast.Name(id=name):
                return self._variables.get(name, _NONE) | self._type_named(node)
            case ast.Attribute(value=value, attr=name):
                origins = self._origins(value)
                if name in _TYPE_ATTRIBUTES:
                    return frozenset({_POINTER_TYPE}) if _pointers(origins) else _NONE
                return _NONE if name in _PLAIN_ATTRIBUTES else origins | self._type_named(node)
            case ast.Call():
                return self._call(node)
            case ast.Compare():
                self._of_children(node)
            case ast.Assign(targets=targets, value=value):
                origins = self._origins(value)
                for target in targets:
                    self._assign(target, origins)
            case ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr() if node.value is not None:
                self._assign(node.target, origins := self._origins(node.value))
                return origins
            case ast.For() | ast.comprehension():
                self._assign(node.target, self._origins(node.iter))
                self._of_children(node)
            case ast.withitem(context_expr=value, optional_vars=target) if target is not None:
                self._assign(target, self._origins(value))
            case ast.Return():
                self.result |= self._of_children(node)
            case ast.Lambda() | ast.FunctionDef() | ast.ClassDef() | ast.Match():
                names = (n.id for n in ast.walk(node) if isinstance(n, ast.Name))
                return self._escape(_union(self._variables.get(name, _NONE) for name in names))
            case _:
                return self._of_children(node)
        return _NONE

    def _of_children(self, node: ast.AST) -> Origins:
        return _union([self._origins(child) for child in ast.iter_child_nodes(node)])

    def _type_named(self, node: ast.expr) -> Origins:
        return frozenset({_POINTER_TYPE}) if triton.is_pointer_type(self._value(node)) else _NONE

    def _value(self, node: ast.expr) -> Any:
        """What a name from outside the function, or an attribute of a module, stands for."""
        if isinstance(node, ast.Attribute):
            owner = self._value(node.value)
            if not isinstance(owner, types.ModuleType):
                return _UNKNOWN
            namespace, name = vars(owner), node.attr
        elif not isinstance(node, ast.Name):
            return _UNKNOWN
        elif node.id in self._locals:
            return self._functions.get(node.id, _UNKNOWN)
        elif node.id in (free := self._python.__code__.co_freevars):
            cell = self._python.__closure__[free.index(node.id)]
            return _UNKNOWN if cell == types.CellType() else triton.unwrapped(cell.cell_contents)
        else:
            namespace, name = self._python.__globals__, node.id
        value = triton.unwrapped(namespace.get(name, _UNKNOWN))
        if triton.is_jitted(value) and not triton.is_builtin(value):
            self._analysis.on_helper(namespace, name)
        return value

    def _call(self, node: ast.Call) -> Origins:
        callee = self._value(node.func)
        args = [self._origins(arg) for arg in node.args]
        named = {keyword.arg: self._origins(keyword.value) for keyword in node.keywords}
        name = None
        if isinstance(node.func, ast.Attribute):
            owner = self._value(node.func.value)
            if owner is _UNKNOWN:
                args.insert(0, self._origins(node.func.value))
            if owner is _UNKNOWN or triton.is_language(owner):
                name = node.func.attr
        elif triton.is_builtin(callee):
            name = callee.__name__
        everything = _union([*args, *named.values(), self._type_named(node.func)])
        is_store = name == "store" or (name or "").startswith("atomic_")
        if is_store or name in _LOADS:
            if _FORGED in (args[0] if args else everything):
                raise UnknownMemory
            self._escape(everything if is_store else _NONE)
            return frozenset({_LOADED})
        if name in _CASTS and args:
            is_number = _LOADED in args[0] or not _pointers(args[0])
            is_forged = is_number and _POINTER_TYPE in _union([*args[1:], *named.values()])
            return args[0] | {_FORGED} if is_forged else args[0]
        if name in _HAND_ON or triton.is_pointer_type(callee):
            return everything
        if triton.is_jitted(callee) and (result := self._helper(callee, node)) is not None:
            return result
        return self._escape(everything | (self._origins(node.func) if name is None else _NONE))

    def _helper(self, fn: Any, node: ast.Call) -> Origins | None:
        keywords: Any = {keyword.arg: keyword.value for keyword in node.keywords}
        if None in keywords or any(isinstance(arg, ast.Starred) for arg in node.args):
            return None
        try:
            bound = inspect.signature(fn.fn).bind(*node.args, **keywords).arguments
        except TypeError:
            return None
        if not all(isinstance(arg, ast.expr) for arg in bound.values()):
            return None
        given = {name: self._origins(arg) for name, arg in bound.items()}
        values = {name: self._value(arg) for name, arg in bound.items()}
        return self._analysis.call(
            fn, given, {n: f for n, f in values.items() if triton.is_jitted(f)}
        )


def written_parameters(
    kernel: Any,
    arguments: Mapping[str, Any],
    pointers: Iterable[str],
    on_helper: Callable[[dict[str, Any], str], None],
) -> set[str]:
    """Those of the parameters `pointers` that may be written to. Raises `UnknownMemory`.

    `on_helper` is told the namespace and the name of each helper that the answer depends on.
    """
    analysis = _Analysis(on_helper)
    values = {name: triton.unwrapped(value) for name, value in arguments.items()}
    functions = {name: value for name, value in values.items() if triton.is_jitted(value)}
    analysis.call(kernel, {name: frozenset({name}) for name in pointers}, functions)
    return analysis.written.difference(_MARKS)
