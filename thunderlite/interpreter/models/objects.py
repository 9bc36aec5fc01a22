"""Models of the builtins that work on attributes, classes, callables and frames."""

from __future__ import annotations

import abc
import builtins
import contextlib
import copyreg
import functools
import operator
import sys
import types
from typing import TYPE_CHECKING, Any

from .. import attributes, class_hooks, classes, errors
from ..attributes import call_method, find_attribute, get_attribute
from ..generators import is_interpreted_generator
from ..host import MISSING, UnsupportedCode
from ..iteration import dict_items, get_iterator, items
from ..protocols import get_item
from ..values import (
    class_dict,
    concrete,
    field,
    has_type,
    is_python_method,
    is_subtype,
    native,
    report_overrides,
    special,
    type_name,
)
from .registry import models

if TYPE_CHECKING:
    from ..machine import Interpreter


def _name(vm: Interpreter, name: Any) -> str:
    if type(name) is str:
        return name
    if not has_type(vm, name, str):
        raise TypeError(f"attribute name must be string, not '{type_name(vm, name)}'")
    return str.__str__(concrete(vm, name, str))


@models(getattr)
def _getattr(vm: Interpreter, obj: Any, name: Any, default: Any = MISSING, /) -> Any:
    if default is MISSING:
        return attributes.begin_get_attribute(vm, obj, _name(vm, name))
    value = find_attribute(vm, obj, _name(vm, name))
    return default if value is MISSING else value


@models(hasattr)
def _hasattr(vm: Interpreter, obj: Any, name: Any, /) -> bool:
    return find_attribute(vm, obj, _name(vm, name)) is not MISSING


@models(setattr)
def _setattr(vm: Interpreter, obj: Any, name: Any, value: Any, /) -> None:
    attributes.set_attribute(vm, obj, _name(vm, name), value)


@models(delattr)
def _delattr(vm: Interpreter, obj: Any, name: Any, /) -> None:
    attributes.set_attribute(vm, obj, _name(vm, name), MISSING)


def begin_attribute_slot(vm: Interpreter, slot: Any, args: tuple[Any, ...]) -> Any:
    """An explicit call such as `object.__setattr__(...)`. MISSING if `slot` is something else."""
    reader, writer = attributes.reader_of(slot), attributes.writer_of(slot)
    if not (reader or writer) or len(args) != (3 if slot.__name__ == "__setattr__" else 2):
        return MISSING
    obj, name, value = (*args, MISSING)[:3]
    cls = vm.host.type_of(obj)
    if obj is None or not is_subtype(cls, slot.__objclass__):
        return MISSING
    if writer is not None:
        return writer(vm, obj, cls, _name(vm, name), value)
    value = reader and reader(vm, obj, cls, _name(vm, name))
    if value is MISSING:
        raise attributes.no_attribute(vm, obj, name)
    return value


def _model_getter(slot: Any, getter: Any) -> None:
    @models(slot)
    def get(vm: Interpreter, descriptor: Any, obj: Any, cls: Any = None, /) -> Any:
        if obj is None:
            return MISSING if cls is None else getter(vm, descriptor, MISSING, cls)
        return getter(vm, descriptor, obj, vm.host.type_of(obj) if cls is None else cls)


for _slot, _function in attributes.GETTERS.items():
    _model_getter(_slot, _function)
for _slot, _function in attributes.SETTERS.items():
    models(_slot)(_function)


@models(vars)
def _vars(vm: Interpreter, obj: Any = MISSING, /) -> Any:
    if obj is MISSING:
        return _locals(vm)
    namespace = find_attribute(vm, obj, "__dict__")
    if namespace is MISSING:
        raise TypeError("vars() argument must have __dict__ attribute")
    return namespace


@models(dir)
def _dir(vm: Interpreter, obj: Any = MISSING, /) -> Any:
    names = _locals(vm) if obj is MISSING else call_method(vm, special(vm, obj, "__dir__"), obj)
    return vm.invoke(sorted, names)


@models(callable)
def _callable(vm: Interpreter, obj: Any, /) -> bool:
    return special(vm, obj, "__call__") is not MISSING


@models(object.__reduce_ex__)
def _reduce(vm: Interpreter, obj: Any, protocol: Any, /) -> Any:
    if special(vm, obj, "__reduce__") is not object.__reduce__:
        return vm.begin_call(get_attribute(vm, obj, "__reduce__"), (), {})
    cls = vm.host.type_of(obj)
    hooks = ["__getattribute__", "__getstate__", "__getnewargs__", "__getnewargs_ex__"]
    hooks += ["__iter__", "items"] if issubclass(cls, (list, dict)) else []
    if not any(is_python_method(vm.host.lookup(cls, name)) for name in hooks):
        return MISSING
    if type(protocol) is not int or protocol < 2:
        report_overrides(vm, cls, *hooks)
        return MISSING
    args, kwargs = (), {}
    constructor: tuple[Any, ...]
    if (hook := special(vm, obj, "__getnewargs_ex__")) is not MISSING:
        args, kwargs = items(vm, call_method(vm, hook, obj))
    elif (hook := special(vm, obj, "__getnewargs__")) is not MISSING:
        args = call_method(vm, hook, obj)
    if vm.truth(kwargs):
        constructor = (vars(copyreg)["__newobj_ex__"], (cls, args, kwargs))
    else:
        constructor = (vars(copyreg)["__newobj__"], (cls, *items(vm, args)))
    state = vm.invoke(get_attribute(vm, obj, "__getstate__"))
    elements = get_iterator(vm, obj) if issubclass(cls, list) else None
    is_dict = issubclass(cls, dict)
    entries = get_iterator(vm, vm.invoke(get_attribute(vm, obj, "items"))) if is_dict else None
    return (*constructor, state, elements, entries)


# Classes

models(builtins.__build_class__)(classes.build_class)
models(type.__dict__["__instancecheck__"])(classes.inherits_from)


@models(isinstance)
def _isinstance(vm: Interpreter, value: Any, cls: Any, /) -> bool:
    return classes.is_instance(vm, value, cls)


@models(issubclass)
def _issubclass(vm: Interpreter, cls: Any, base: Any, /) -> bool:
    return classes.is_subclass(vm, cls, base)


@models(abc.ABCMeta.__instancecheck__)
def _is_abc_instance(vm: Interpreter, cls: Any, value: Any, /) -> Any:
    if class_dict(cls).get("_is_protocol"):
        # `typing` looks at the native stack to allow this check only to the `abc` module.
        return native(vm, abc.ABCMeta.__instancecheck__, cls, value)
    actual, claimed = vm.host.type_of(value), classes.claimed_class(vm, value)
    return native(vm, issubclass, actual, cls) or (
        claimed is not actual and native(vm, issubclass, claimed, cls)
    )


@models(abc.ABCMeta.__subclasscheck__)
def _is_abc_subclass(vm: Interpreter, cls: Any, subclass: Any, /) -> Any:
    if special(vm, cls, "__subclasscheck__") is not abc.ABCMeta.__subclasscheck__:
        return MISSING  # reached through `super()`: `issubclass` would run the override again
    return native(vm, issubclass, subclass, cls)


@models(type)
def _type(vm: Interpreter, value: Any, /) -> type:
    return value.__class__ if is_interpreted_generator(value) else vm.host.type_of(value)


@models(type.__dict__["__call__"])
def _instantiate(vm: Interpreter, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    if cls is type and len(args) == 1 and not kwargs:
        return _type(vm, *args)
    return classes.begin_instantiate(vm, cls, args, kwargs)


@models(type.__new__)
def _new_class(
    vm: Interpreter, metaclass: Any, name: Any, bases: Any, namespace: Any, /, **kwargs: Any
) -> Any:
    if not (
        has_type(vm, metaclass, type) and type(bases) is tuple and has_type(vm, namespace, dict)
    ):
        return MISSING
    parents = items(vm, bases)
    if not all(has_type(vm, base, type) for base in parents):
        return MISSING
    winner = classes.most_derived_metaclass(vm, metaclass, parents)
    if winner is not metaclass and vm.host.lookup(winner, "__new__") is not type.__new__:
        new = get_attribute(vm, winner, "__new__")
        return vm.begin_call(new, (winner, name, bases, namespace), kwargs)

    report_overrides(vm, winner, "mro")
    members = dict(dict_items(vm, namespace))
    if "__module__" not in members and vm.frames:
        module = vm.host.read_name(vm.frames[-1].globals, "__name__")
        if module is not MISSING:
            members["__module__"] = module
    return class_hooks.new_class(vm, metaclass, name, bases, members, kwargs)


@models(BaseExceptionGroup.split, BaseExceptionGroup.subgroup)
def _split_group(vm: Interpreter, group: Any, condition: Any, /) -> Any:
    report_overrides(vm, vm.host.type_of(group), "derive")
    if type(condition) is types.FunctionType:
        vm.host.unfollowed_call(condition)
    return MISSING


@models(super)
def _super(vm: Interpreter, cls: Any = MISSING, obj: Any = MISSING, /) -> Any:
    if cls is MISSING:
        cls, obj = _implicit_super_arguments(vm)
    if obj is MISSING or not has_type(vm, cls, type):
        return MISSING
    if is_subtype(type(obj), cls) or (has_type(vm, obj, type) and is_subtype(obj, cls)):
        return super(cls, obj)
    if is_subtype(vm.host.type_of(obj), cls) and obj.__class__ is type(obj):
        raise UnsupportedCode(f"super() of a stand-in for {type_name(vm, obj)}")
    return native(vm, super, cls, obj)


def _implicit_super_arguments(vm: Interpreter) -> tuple[Any, Any]:
    if not vm.frames or not vm.frames[-1].code.co_argcount:
        raise RuntimeError("super(): no arguments")
    frame = vm.frames[-1]
    obj = frame.variables[0]
    if 0 in frame.program.cells and type(obj) is types.CellType:
        obj = vm.host.read_cell(obj)
    if obj is MISSING:
        raise RuntimeError("super(): arg[0] deleted")
    if "__class__" not in frame.code.co_freevars:
        raise RuntimeError("super(): __class__ cell not found")
    position = frame.program.local_count + frame.code.co_freevars.index("__class__")
    cls = vm.host.read_cell(frame.variables[position])
    if cls is MISSING:
        raise RuntimeError("super(): empty __class__ cell")
    if not has_type(vm, cls, type):
        raise RuntimeError(f"super(): __class__ is not a type ({type_name(vm, cls)})")
    return cls, obj


# Callables


@models(types.FunctionType.__call__, types.MethodType.__call__, operator.call)
def _call(vm: Interpreter, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return vm.begin_call(fn, args, kwargs)


@models(vars(staticmethod)["__call__"])
def _call_static(vm: Interpreter, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return vm.begin_call(field(vm, method, staticmethod, "__func__"), args, kwargs)


@models(vars(types.GenericAlias)["__call__"])
def _call_alias(vm: Interpreter, alias: Any, /, *args: Any, **kwargs: Any) -> Any:
    obj = vm.call(field(vm, alias, types.GenericAlias, "__origin__"), args, kwargs)
    with contextlib.suppress(Exception):
        vm.setattr(obj, "__orig_class__", alias)
    return obj


@models(functools.partial.__call__)
def _call_partial(vm: Interpreter, partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = items(vm, field(vm, partial, functools.partial, "args"))
    keywords = dict(dict_items(vm, field(vm, partial, functools.partial, "keywords")))
    placeholder = getattr(functools, "Placeholder", MISSING)
    holes = [i for i, arg in enumerate(given) if arg is placeholder]
    if len(holes) > len(args):
        return MISSING
    for i, arg in zip(holes, args):
        given[i] = arg
    fn = field(vm, partial, functools.partial, "func")
    return vm.begin_call(fn, (*given, *args[len(holes) :]), keywords | kwargs)


def _constructor_call(vm: Interpreter, obj: Any) -> tuple[Any, list[Any]]:
    """How an `operator` object was made, which only its pickled form tells."""
    constructor, args = native(vm, type(obj).__reduce__, obj)
    return constructor, items(vm, args)


@models(operator.attrgetter.__call__)
def _call_attrgetter(vm: Interpreter, getter: Any, obj: Any, /) -> Any:
    paths = _constructor_call(vm, getter)[1]
    values = [functools.reduce(vm.getattr, path.split("."), obj) for path in paths]
    return values[0] if len(values) == 1 else tuple(values)


@models(operator.itemgetter.__call__)
def _call_itemgetter(vm: Interpreter, getter: Any, obj: Any, /) -> Any:
    values = [get_item(vm, obj, key) for key in _constructor_call(vm, getter)[1]]
    return values[0] if len(values) == 1 else tuple(values)


@models(operator.methodcaller.__call__)
def _call_methodcaller(vm: Interpreter, caller: Any, obj: Any, /) -> Any:
    constructor, args = _constructor_call(vm, caller)
    kwargs = {}
    if type(constructor) is functools.partial:
        args, kwargs = [*constructor.args, *args], dict(constructor.keywords)
    return vm.begin_call(get_attribute(vm, obj, args[0]), tuple(args[1:]), kwargs)


# Frames


@models(globals)
def _globals(vm: Interpreter, /) -> Any:
    return vm.frames[-1].globals if vm.frames else MISSING


@models(locals)
def _locals(vm: Interpreter, /) -> Any:
    if not vm.frames:
        raise UnsupportedCode("locals() outside of an interpreted frame")
    frame = vm.frames[-1]
    program = frame.program
    values = {}
    for i, (name, value) in enumerate(zip(program.names, frame.variables)):
        if i in program.cells and type(value) is types.CellType:
            # The cells of a class body belong to its methods, and are not its locals.
            value = vm.host.read_cell(value) if frame.namespace is None else MISSING
        if value is not MISSING:
            values[name] = value
    if frame.namespace is None:
        return values
    # A comprehension that is inlined into a class body or a module has variables too.
    return {**dict(dict_items(vm, frame.namespace)), **values} if values else frame.namespace


def _model_evaluation(fn: Any) -> None:
    @models(fn)
    def evaluate(
        vm: Interpreter, source: Any, globals: Any = None, locals: Any = None, /, **kwargs: Any
    ) -> Any:
        """Still native, but by default in the namespaces of the interpreted frame."""
        globals, locals = kwargs.pop("globals", globals), kwargs.pop("locals", locals)
        if globals is None and vm.frames:
            globals, locals = _globals(vm), _locals(vm) if locals is None else locals
        return vm.host.call_native(fn, (source, globals, locals), kwargs)


_model_evaluation(eval)
_model_evaluation(exec)


# If the program handles no exception, these ask about its caller, which is the host's business.


@models(sys.exception)
def _exception(vm: Interpreter, /) -> Any:
    error = errors.handled_exception(vm)
    return MISSING if error is None else error


@models(sys.exc_info)
def _exc_info(vm: Interpreter, /) -> Any:
    error = errors.handled_exception(vm)
    return MISSING if error is None else (type(error), error, errors.TRACEBACK.__get__(error))
