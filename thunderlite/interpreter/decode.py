"""Turns a code object into a `Program`, once."""

from __future__ import annotations

import dis
import itertools
import sys
import weakref
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import CodeType
from typing import Any

from .host import UnsupportedCode
from .opcodes import Label, translate
from .program import Block, Handler, Instruction, Program

SUPPORTED_VERSIONS = ((3, 11), (3, 12), (3, 13), (3, 14))

# Keyed by identity: code objects from different files can compare equal.
_programs: dict[int, tuple[Program, weakref.ref[CodeType]]] = {}


def decode(code: CodeType) -> Program:
    key = id(code)
    entry = _programs.get(key)
    if entry is None:
        forget = _programs.pop
        entry = _programs[key] = _decode(code), weakref.ref(code, lambda _: forget(key, None))
    return entry[0]


def _decode(code: CodeType) -> Program:
    if sys.version_info[:2] not in SUPPORTED_VERSIONS:
        raise UnsupportedCode("Python {}.{} is not supported".format(*sys.version_info))
    ops = list(dis.get_instructions(code))
    instructions: list[Instruction] = []
    lines: list[int] = []
    offsets: list[int] = []  # of the opcode that each instruction came from
    starts: dict[int, int] = {}  # from an offset to its first instruction
    line = code.co_firstlineno
    keywords: Any = ()
    constant = None
    for op in ops:
        if op.opname == "LOAD_CONST":
            constant = op.argval
        elif op.opname == "KW_NAMES":
            keywords = code.co_consts[op.arg or 0]
        elif op.opname == "CALL_KW":
            keywords = constant
        line = (op.positions and op.positions.lineno) or line
        starts[op.offset] = len(instructions)
        for instruction in translate(op, keywords):
            instructions.append(instruction)
            lines.append(line)
            offsets.append(op.offset)
        if op.opname in ("CALL", "CALL_KW"):
            keywords = ()

    handlers = _decode_handlers(code, ops, starts)
    local_names = code.co_varnames + tuple(n for n in code.co_cellvars if n not in code.co_varnames)
    names = local_names + code.co_freevars
    named = code.co_argcount + code.co_kwonlyargcount
    is_plain = not (code.co_kwonlyargcount or code.co_flags & (CO_VARARGS | CO_VARKEYWORDS))
    return Program(
        instructions=[
            (step, starts[argument.offset] if type(argument) is Label else argument)
            for step, argument in instructions
        ],
        lines=lines,
        handlers=[handlers.get(offset) for offset in offsets],
        names=names,
        cells=frozenset(
            i for i, name in enumerate(names) if name in code.co_cellvars or i >= len(local_names)
        ),
        local_count=len(local_names),
        keywords={names[i]: i for i in range(code.co_posonlyargcount, named)},
        plain_arity=code.co_argcount if is_plain else -1,
    )


def _decode_handlers(
    code: CodeType, ops: list[dis.Instruction], starts: dict[int, int]
) -> dict[int, Handler]:
    """The innermost handler of each offset."""
    if not code.co_exceptiontable:
        return {}
    by_target: dict[int, Handler] = {}
    covering: dict[int, Handler] = {}
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        handler = Handler(starts[entry.target], entry.depth, entry.lasti, Block.CLEANUP)
        handler = by_target.setdefault(entry.target, handler)
        covering.update(dict.fromkeys(range(entry.start, entry.end, 2), handler))

    # The bytecode doesn't say which statement a handler came from, but its shape does. Each one
    # is covered by a cleanup handler of its own, which also covers the tests of `except` clauses.
    tests = ("CHECK_EXC_MATCH", "CHECK_EG_MATCH")
    has_clauses = {id(covering.get(op.offset)) for op in ops if op.opname in tests}
    ops = [op for op in ops if op.opname != "NOP"]
    following = {op.offset: (op.opname, second.opname) for op, second in itertools.pairwise(ops)}
    for target, handler in by_target.items():
        handler.outer = covering.get(target)
        first, second = following.get(target, ("", ""))
        if first != "PUSH_EXC_INFO":
            continue
        if second == "WITH_EXCEPT_START":
            handler.block = Block.WITH
        elif second == "POP_TOP" or id(handler.outer) in has_clauses:
            handler.block = Block.EXCEPT
        else:
            handler.block = Block.FINALLY
    return covering
