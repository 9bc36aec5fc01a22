"""Instructions on locals, cells, globals and namespaces, and imports."""

from __future__ import annotations

import sys
from types import CellType
from typing import TYPE_CHECKING, Any

from ..attributes import find_attribute, get_attribute
from ..frame import Frame
from ..host import MISSING
from ..iteration import items
from ..protocols import delete_item, get_item, set_item

if TYPE_CHECKING:
    from ..machine import Interpreter


def _unbound(frame: Frame, index: int) -> NameError:
    name = frame.program.names[index]
    problem = f"variable '{name}' where it is not associated with a value"
    if index < frame.program.local_count:
        return UnboundLocalError(f"cannot access local {problem}")
    return NameError(f"cannot access free {problem} in enclosing scope", name=name)


def _undefined(name: str) -> NameError:
    return NameError(f"name '{name}' is not defined", name=name)


def load_local(vm: Interpreter, frame: Frame, index: int) -> None:
    value = frame.variables[index]
    if value is MISSING:
        raise _unbound(frame, index)
    frame.stack.append(value)


def take_local(vm: Interpreter, frame: Frame, index: int) -> None:
    frame.stack.append(frame.variables[index])
    frame.variables[index] = MISSING


def store_local(vm: Interpreter, frame: Frame, index: int) -> None:
    frame.variables[index] = frame.stack.pop()


def delete_local(vm: Interpreter, frame: Frame, index: int) -> None:
    if frame.variables[index] is MISSING:
        raise _unbound(frame, index)
    frame.variables[index] = MISSING


def make_cell(vm: Interpreter, frame: Frame, index: int) -> None:
    value = frame.variables[index]
    frame.variables[index] = CellType() if value is MISSING else CellType(value)


def load_cell(vm: Interpreter, frame: Frame, index: int) -> None:
    value = vm.host.read_cell(frame.variables[index])
    if value is MISSING:
        raise _unbound(frame, index)
    frame.stack.append(value)


def store_cell(vm: Interpreter, frame: Frame, index: int) -> None:
    vm.host.write_cell(frame.variables[index], frame.stack.pop())


def delete_cell(vm: Interpreter, frame: Frame, index: int) -> None:
    if vm.host.read_cell(frame.variables[index]) is MISSING:
        raise _unbound(frame, index)
    vm.host.write_cell(frame.variables[index], MISSING)


def load_global(vm: Interpreter, frame: Frame, name: str) -> None:
    value = vm.host.read_name(frame.globals, name)
    if value is MISSING:
        value = vm.host.read_name(frame.builtins, name)
        if value is MISSING:
            raise _undefined(name)
    frame.stack.append(value)


def store_global(vm: Interpreter, frame: Frame, name: str) -> None:
    vm.host.write_name(frame.globals, name, frame.stack.pop())


def delete_global(vm: Interpreter, frame: Frame, name: str) -> None:
    if vm.host.read_name(frame.globals, name) is MISSING:
        raise _undefined(name)
    vm.host.write_name(frame.globals, name, MISSING)


def _read(vm: Interpreter, namespace: Any, name: str) -> Any:
    if type(namespace) is dict:
        return vm.host.read_name(namespace, name)
    try:
        return get_item(vm, namespace, name)
    except KeyError:
        return MISSING


def _write(vm: Interpreter, namespace: Any, name: str, value: Any) -> None:
    if type(namespace) is dict:
        vm.host.write_name(namespace, name, value)
    elif value is MISSING:
        delete_item(vm, namespace, name)
    else:
        set_item(vm, namespace, name, value)


def load_namespace(vm: Interpreter, frame: Frame, _: None) -> None:
    frame.stack.append(frame.namespace)


def load_name_or_global(vm: Interpreter, frame: Frame, name: str) -> None:
    value = _read(vm, frame.stack.pop(), name)
    if value is MISSING:
        load_global(vm, frame, name)
    else:
        frame.stack.append(value)


def load_name_or_cell(vm: Interpreter, frame: Frame, index: int) -> None:
    value = _read(vm, frame.stack.pop(), frame.program.names[index])
    if value is MISSING:
        load_cell(vm, frame, index)
    else:
        frame.stack.append(value)


def store_name(vm: Interpreter, frame: Frame, name: str) -> None:
    _write(vm, frame.namespace, name, frame.stack.pop())


def delete_name(vm: Interpreter, frame: Frame, name: str) -> None:
    if _read(vm, frame.namespace, name) is MISSING:
        raise _undefined(name)
    _write(vm, frame.namespace, name, MISSING)


def setup_annotations(vm: Interpreter, frame: Frame, _: None) -> None:
    if _read(vm, frame.namespace, "__annotations__") is MISSING:
        _write(vm, frame.namespace, "__annotations__", {})


def load_build_class(vm: Interpreter, frame: Frame, _: None) -> None:
    builder = vm.host.read_name(frame.builtins, "__build_class__")
    if builder is MISSING:
        raise NameError("__build_class__ not found")
    frame.stack.append(builder)


def import_name(vm: Interpreter, frame: Frame, name: str) -> None:
    fromlist, level = frame.stack.pop(), frame.stack.pop()
    frame.stack.append(vm.host.import_module(name, frame.globals, fromlist, level))


def import_from(vm: Interpreter, frame: Frame, name: str) -> None:
    module = frame.stack[-1]
    value = find_attribute(vm, module, name)
    if value is MISSING:
        package = find_attribute(vm, module, "__name__")
        package = package if type(package) is str else "<unknown module name>"
        # In a circular import, a submodule is registered before its package has the attribute.
        value = vm.host.read_name(sys.modules, f"{package}.{name}")
        if value is MISSING:
            path = find_attribute(vm, module, "__file__")
            path = path if type(path) is str else None
            raise ImportError(
                f"cannot import name {name!r} from {package!r} ({path or 'unknown location'})",
                name=package,
                path=path,
            )
    frame.stack.append(value)


def import_star(vm: Interpreter, frame: Frame, _: None) -> None:
    module = frame.stack.pop()
    public = find_attribute(vm, module, "__all__")
    for name in items(vm, get_attribute(vm, module, "__dict__") if public is MISSING else public):
        if public is not MISSING or not name.startswith("_"):
            _write(vm, frame.namespace, name, get_attribute(vm, module, name))
