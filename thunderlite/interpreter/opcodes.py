"""What each CPython opcode means in our instruction set. Differences between versions end here."""

from __future__ import annotations

import dis
import functools
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from . import generators
from .host import MISSING, UnsupportedCode
from .instructions import containers, control, exceptions, objects, patterns, stack, variables
from .iteration import get_iterator
from .operators import BINARY, COMPARISONS, UNARY
from .program import Instruction
from .protocols import CONVERSIONS

_VERSION = sys.version_info[:2]


@dataclass(frozen=True, slots=True)
class Label:
    """The argument of a jump: an offset in the bytecode, until the decoder resolves it."""

    offset: int


def _native_instruction(opname: str, arg: int, count: int) -> Instruction:
    """Have CPython run one opcode, for objects that Python code has no other way to make."""

    def function(a: Any, b: Any = None) -> None: ...

    steps = [("RESUME", 0), *[("LOAD_FAST", i) for i in range(count)], (opname, arg)]
    steps.append(("RETURN_VALUE", 0))
    bytecode = bytes(byte for name, value in steps for byte in (dis.opmap[name], value))
    code = function.__code__.replace(
        co_code=bytecode, co_stacksize=2, co_linetable=b"\xf8" * len(steps)
    )
    return stack.construct, (FunctionType(code, globals(), None, (None,)), count)


def _interpolation(value: Any, text: str, spec: Any = "", *, conversion: str | None) -> Any:
    return importlib.import_module("string.templatelib").Interpolation(
        value, text, conversion, spec
    )


def _template(strings: tuple[str, ...], interpolations: tuple[Any, ...]) -> Any:
    parts = [part for pair in zip(strings, interpolations) for part in pair]
    return importlib.import_module("string.templatelib").Template(*parts, strings[-1])


def _unsupported(vm: Any, frame: Any, opname: str) -> None:
    raise UnsupportedCode(f"the opcode {opname} is not supported")


_POP: Instruction = (stack.pop, None)
_PUSH_NONE: Instruction = (stack.push, None)
_PUSH_NULL: Instruction = (stack.push, MISSING)
_NAMESPACE: Instruction = (variables.load_namespace, None)
_RETURN: Instruction = (control.signal, control.RETURN)
_SLICE: Instruction = (stack.construct, (slice, 2))
_FORMAT: Instruction = (objects.format_value, None)
_NO_SPEC: Instruction = (stack.push, "")
_CONVERSION_LETTERS = (None, "s", "r", "a")
_FUNCTION_ATTRIBUTES = {
    16: "__annotate__",
    4: "__annotations__",
    2: "__kwdefaults__",
    1: "__defaults__",
}

_IGNORED = {
    *("CACHE", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "RESUME"),
    "KW_NAMES",  # the decoder hands the names to the call
    "COPY_FREE_VARS",  # a frame starts with them
    "END_SEND",  # `send` drops the delegate itself
    "INTRINSIC_STOPITERATION_ERROR",  # the generator converts it
}

# Opcodes whose argument doesn't matter.
_FIXED: dict[str, list[Instruction]] = {
    "ASYNC_GEN_WRAP": [(stack.construct, (generators.AsyncYield, 1))],
    "BEFORE_ASYNC_WITH": [(exceptions.enter_context, ("__aenter__", "__aexit__"))],
    "BEFORE_WITH": [(exceptions.enter_context, ("__enter__", "__exit__"))],
    "BINARY_SLICE": [_SLICE, (objects.load_item, None)],
    "BINARY_SUBSCR": [(objects.load_item, None)],
    "BUILD_TEMPLATE": [(stack.construct, (_template, 2))],
    "CHECK_EG_MATCH": [(exceptions.match_exception_group, None)],
    "CHECK_EXC_MATCH": [(exceptions.match_exception, None)],
    # The generator deals with a StopIteration of its delegate, so only other errors get here.
    "CLEANUP_THROW": [(exceptions.reraise, None)],
    "DELETE_SUBSCR": [(objects.delete_item, None)],
    "END_ASYNC_FOR": [(exceptions.end_async_for, None)],
    # `next_or_jump` has dropped the iterator. From 3.13 on, the next opcode expects to.
    "END_FOR": [_PUSH_NONE] if _VERSION >= (3, 13) else [],
    "FORMAT_SIMPLE": [_NO_SPEC, _FORMAT],
    "FORMAT_WITH_SPEC": [_FORMAT],
    "GET_AITER": [(stack.apply, control.get_async_iterator)],
    "GET_ANEXT": [(control.get_async_next, None)],
    "GET_AWAITABLE": [(stack.apply, generators.get_awaitable)],
    "GET_ITER": [(stack.apply, get_iterator)],
    "GET_LEN": [(patterns.push_length, None)],
    "GET_YIELD_FROM_ITER": [(control.get_delegate, None)],
    "IMPORT_STAR": [(variables.import_star, None)],
    "LIST_TO_TUPLE": [(stack.construct, (tuple, 1))],
    "LOAD_ASSERTION_ERROR": [(stack.push, AssertionError)],
    "LOAD_BUILD_CLASS": [(variables.load_build_class, None)],
    "LOAD_LOCALS": [_NAMESPACE],
    "MATCH_KEYS": [(patterns.match_keys, None)],
    "MATCH_MAPPING": [(patterns.match_flag, patterns.MAPPING)],
    "MATCH_SEQUENCE": [(patterns.match_flag, patterns.SEQUENCE)],
    "POP_EXCEPT": [(exceptions.end_handling, None)],
    "POP_ITER": [_POP],
    "POP_TOP": [_POP],
    "PRINT_EXPR": [(stack.apply, lambda vm, v: vm.invoke(vm.getattr(sys, "displayhook"), v)), _POP],
    "PUSH_EXC_INFO": [(exceptions.begin_handling, None)],
    "PUSH_NULL": [_PUSH_NULL],
    "RERAISE": [(exceptions.reraise, None)],
    # The call has made the generator. This stands for the value of its first `send`.
    "RETURN_GENERATOR": [_PUSH_NONE],
    "RETURN_VALUE": [_RETURN],
    "SETUP_ANNOTATIONS": [(variables.setup_annotations, None)],
    "STORE_SLICE": [_SLICE, (objects.store_item, None)],
    "STORE_SUBSCR": [(objects.store_item, None)],
    "TO_BOOL": [(objects.to_bool, False)],
    "UNARY_INVERT": [(objects.unary, UNARY["~"])],
    "UNARY_NEGATIVE": [(objects.unary, UNARY["-"])],
    "UNARY_NOT": [(objects.to_bool, True)],
    "UNARY_POSITIVE": [(objects.unary, UNARY["+"])],
    "WITH_EXCEPT_START": [(exceptions.exit_context_on_error, None)],
    "YIELD_VALUE": [(control.signal, control.YIELD)],
}

# Opcodes that pass on their argument as a number.
_BY_NUMBER: dict[str, Callable[..., Any]] = {
    "BUILD_CONST_KEY_MAP": containers.build_dict_from_keys,
    "BUILD_LIST": containers.build_list,
    "BUILD_MAP": containers.build_dict,
    "BUILD_SET": containers.build_set,
    "BUILD_STRING": objects.build_string,
    "BUILD_TUPLE": containers.build_tuple,
    "CONTAINS_OP": objects.contains,
    "COPY": stack.copy,
    "DELETE_DEREF": variables.delete_cell,
    "DELETE_FAST": variables.delete_local,
    "DICT_MERGE": containers.merge_keywords,
    "DICT_UPDATE": containers.dict_update,
    "IS_OP": objects.identity,
    "LIST_APPEND": containers.list_append,
    "LIST_EXTEND": containers.list_extend,
    "LOAD_CLOSURE": variables.load_local,
    "LOAD_DEREF": variables.load_cell,
    "LOAD_FAST": variables.load_local,
    "LOAD_FAST_AND_CLEAR": variables.take_local,
    "LOAD_FAST_BORROW": variables.load_local,
    "LOAD_FAST_CHECK": variables.load_local,
    "LOAD_FROM_DICT_OR_DEREF": variables.load_name_or_cell,
    "LOAD_SMALL_INT": stack.push,
    "MAKE_CELL": variables.make_cell,
    "MAP_ADD": containers.dict_add,
    "MATCH_CLASS": patterns.match_class,
    "SET_ADD": containers.set_add,
    "SET_UPDATE": containers.set_update,
    "STORE_DEREF": variables.store_cell,
    "STORE_FAST": variables.store_local,
    "SWAP": stack.swap,
    "UNPACK_SEQUENCE": containers.unpack,
}

# Opcodes that pass on the name or the constant that their argument selects.
_BY_VALUE: dict[str, Callable[..., Any]] = {
    "DELETE_ATTR": objects.delete_attribute,
    "DELETE_GLOBAL": variables.delete_global,
    "DELETE_NAME": variables.delete_name,
    "IMPORT_FROM": variables.import_from,
    "IMPORT_NAME": variables.import_name,
    "LOAD_CONST": stack.push,
    "LOAD_FROM_DICT_OR_GLOBALS": variables.load_name_or_global,
    "LOAD_METHOD": objects.load_method,
    "STORE_ATTR": objects.store_attribute,
    "STORE_GLOBAL": variables.store_global,
    "STORE_NAME": variables.store_name,
}

# Opcodes that pack two variables into their argument.
_PAIRS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": (variables.load_local, variables.load_local),
    "LOAD_FAST_LOAD_FAST": (variables.load_local, variables.load_local),
    "STORE_FAST_LOAD_FAST": (variables.store_local, variables.load_local),
    "STORE_FAST_STORE_FAST": (variables.store_local, variables.store_local),
}

# Jumps, without the direction that some versions put in their names.
_JUMPS: dict[str, Callable[..., Any]] = {
    "FOR_ITER": control.next_or_jump,
    "JUMP": control.jump,
    "JUMP_NO_INTERRUPT": control.jump,
    "POP_JUMP_IF_FALSE": control.jump_if_false,
    "POP_JUMP_IF_NONE": control.jump_if_none,
    "POP_JUMP_IF_NOT_NONE": control.jump_if_not_none,
    "POP_JUMP_IF_TRUE": control.jump_if_true,
    "SEND": generators.send,
}


def translate(op: dis.Instruction, keywords: tuple[str, ...]) -> list[Instruction]:
    """The instructions for one opcode. `keywords` names the last arguments if it is a call."""
    name, arg, value = op.opname, op.arg or 0, op.argval
    if name in _BY_NUMBER:
        return [(_BY_NUMBER[name], arg)]
    if name in _BY_VALUE:
        return [(_BY_VALUE[name], value)]
    if name in _FIXED:
        return _FIXED[name]
    if name in _IGNORED:
        return []
    if name in _PAIRS:
        return list(zip(_PAIRS[name], divmod(arg, 16)))
    jump = _JUMPS.get(name.replace("_FORWARD", "").replace("_BACKWARD", ""))
    if jump is not None:
        return [(jump, Label(value))]

    match name:
        case "CALL":
            return [(control.call, (arg, keywords))]
        case "CALL_KW":
            return [_POP, (control.call, (arg, keywords))]
        case "CALL_FUNCTION_EX":
            has_keywords = _VERSION >= (3, 14) or arg & 1
            return [*([] if has_keywords else [_PUSH_NULL]), (control.call_unpacked, None)]
        case "LOAD_GLOBAL":
            return [*([_PUSH_NULL] if arg & 1 else []), (variables.load_global, value)]
        case "LOAD_ATTR":
            is_method = _VERSION >= (3, 12) and arg & 1
            return [(objects.load_method if is_method else objects.load_attribute, value)]
        case "LOAD_SUPER_ATTR":
            load = objects.load_method if arg & 1 else objects.load_attribute
            return [(objects.call_super, bool(arg & 2)), (load, value)]
        case "LOAD_NAME":
            return [_NAMESPACE, (variables.load_name_or_global, value)]
        case "LOAD_CLASSDEREF":
            return [_NAMESPACE, (variables.load_name_or_cell, arg)]
        case "LOAD_SPECIAL":
            return [(exceptions.load_context_method, op.argrepr)]
        case "LOAD_COMMON_CONSTANT":
            return [(stack.push, (AssertionError, NotImplementedError, tuple, all, any)[arg])]
        case "RETURN_CONST":
            return [(stack.push, value), _RETURN]
        case "BINARY_OP" if op.argrepr == "[]":
            return _FIXED["BINARY_SUBSCR"]
        case "BINARY_OP":
            return [(objects.binary, BINARY[op.argrepr])]
        case "COMPARE_OP":
            coerces = _VERSION >= (3, 13) and arg & 16
            return [(objects.compare, COMPARISONS[value]), *(_FIXED["TO_BOOL"] if coerces else [])]
        case "JUMP_IF_TRUE_OR_POP":
            return [(stack.copy, 1), (control.jump_if_true, Label(value)), _POP]
        case "JUMP_IF_FALSE_OR_POP":
            return [(stack.copy, 1), (control.jump_if_false, Label(value)), _POP]
        case "BUILD_SLICE":
            return [(stack.construct, (slice, arg))]
        case "UNPACK_EX":
            return [(containers.unpack_starred, (arg & 0xFF, arg >> 8))]
        case "RAISE_VARARGS":
            return [(exceptions.raise_, arg == 2) if arg else (exceptions.raise_handled, None)]
        case "MAKE_FUNCTION":
            return [(control.make_function, None), *_set_function_attributes(arg)]
        case "SET_FUNCTION_ATTRIBUTE":
            return _set_function_attributes(arg)
        case "CONVERT_VALUE":
            return _convert(arg)
        case "FORMAT_VALUE" if arg & 4:
            return [(stack.swap, 2), *_convert(arg & 3), (stack.swap, 2), _FORMAT]
        case "FORMAT_VALUE":
            return [*_convert(arg & 3), _NO_SPEC, _FORMAT]
        case "BUILD_INTERPOLATION":
            build = functools.partial(_interpolation, conversion=_CONVERSION_LETTERS[arg >> 2])
            return [(stack.construct, (build, 2 + (arg & 1)))]
        case "PREP_RERAISE_STAR":
            return [_native_instruction(name, 0, 2)]
        case "CALL_INTRINSIC_1" | "CALL_INTRINSIC_2":
            return _intrinsic(op)
    return [(_unsupported, name)]


def _convert(conversion: int) -> list[Instruction]:
    letter = _CONVERSION_LETTERS[conversion]
    return [] if letter is None else [(stack.apply, CONVERSIONS[letter])]


def _set_function_attributes(flags: int) -> list[Instruction]:
    # The closure (flag 8) lies on top of the others, and `make_function` has taken it.
    return [
        (control.set_function_attribute, name)
        for flag, name in _FUNCTION_ATTRIBUTES.items()
        if flags & flag
    ]


def _intrinsic(op: dis.Instruction) -> list[Instruction]:
    name = op.argrepr.removeprefix("INTRINSIC_")
    if op.argrepr in _IGNORED:
        return []
    if name in ("PRINT", "IMPORT_STAR"):  # as opcodes, these left no result
        return [*_FIXED["PRINT_EXPR" if name == "PRINT" else name], _PUSH_NONE]
    if name in _FIXED:
        return _FIXED[name]
    # The rest make type parameters and aliases, or regroup the exceptions of an `except*`.
    return [_native_instruction(op.opname, op.arg or 0, int(op.opname[-1]))]
