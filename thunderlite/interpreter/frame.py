"""Frames, which live on the heap, and the binding of arguments to them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from inspect import CO_NEWLOCALS, CO_OPTIMIZED, CO_VARARGS, CO_VARKEYWORDS
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any, NoReturn

from .host import MISSING, UnsupportedCode
from .program import Block, Handler, Program
from .values import field, native

if TYPE_CHECKING:
    from .machine import Interpreter


class Frame:
    """One run of a code object.

    A function named `begin_...` returns either its result or a frame that has not started. The
    dispatch loop pushes that frame, so the call takes no room on the native stack.
    """

    __slots__ = (
        "builtins",
        "code",
        "globals",
        "namespace",
        "pc",
        "program",
        "stack",
        "then",
        "variables",
    )

    def __init__(
        self,
        code: CodeType,
        program: Program,
        globals: dict[str, Any],
        builtins: dict[str, Any],
        variables: list[Any],
    ) -> None:
        self.code = code
        self.program = program
        self.globals = globals
        self.builtins = builtins
        self.variables = variables
        self.namespace: Any = None  # the locals of a class body or a module
        self.stack: list[Any] = []
        self.pc = 0  # the next instruction
        self.then: Callable[[Any], Any] | None = None  # turns the returned value into the result

    @property
    def line(self) -> int:
        return self.program.lines[self.pc - 1] if self.pc else self.code.co_firstlineno

    def handlers(self) -> Iterator[Handler]:
        """The handlers around the current instruction, innermost first."""
        handler = self.program.handlers[self.pc - 1] if self.pc else None
        return iter(()) if handler is None else handler.chain()

    @property
    def in_except_try(self) -> bool:
        """Whether the current instruction is inside a `try` that has an `except` clause."""
        return any(handler.block is Block.EXCEPT for handler in self.handlers())

    @property
    def with_exits(self) -> list[Any]:
        """The bound `__exit__` of each `with` around the current instruction, outermost first."""
        return [self.stack[h.depth - 1] for h in self.handlers() if h.block is Block.WITH][::-1]

    @property
    def catches_exceptions(self) -> bool:
        return any(h.block is Block.EXCEPT or h.block is Block.WITH for h in self.handlers())

    def __repr__(self) -> str:
        return f"<Frame {self.code.co_qualname} at {self.code.co_filename}:{self.line}>"


def after(result: Any, then: Callable[[Any], Any]) -> Any:
    """Apply `then` to the result of a `begin_...` function, once there is one."""
    if type(result) is not Frame:
        return then(result)
    first = result.then
    result.then = then if first is None else lambda value: after(first(value), then)
    return result


def bind_arguments(
    vm: Interpreter,
    fn: FunctionType,
    program: Program,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> list[Any]:
    """The variables of a new frame of `fn`, up to its free variables."""
    if len(args) == program.plain_arity and not kwargs:
        return [*args] + [MISSING] * (program.local_count - len(args))

    code = fn.__code__
    positional = code.co_argcount
    named = rest = positional + code.co_kwonlyargcount
    variables = [*args[:positional]]
    variables += [MISSING] * (program.local_count - len(variables))
    if code.co_flags & CO_VARARGS:
        variables[rest] = args[positional:]
        rest += 1
    elif len(args) > positional:
        _reject(vm, fn, args, kwargs)
    extra: dict[str, Any] | None = None
    if code.co_flags & CO_VARKEYWORDS:
        extra = variables[rest] = {}

    for name, value in kwargs.items():
        index = program.keywords.get(name)
        if index is None and extra is not None:
            extra[name] = value
        elif index is None or variables[index] is not MISSING:
            _reject(vm, fn, args, kwargs)
        else:
            variables[index] = value

    unbound = [i for i in range(min(len(args), positional), named) if variables[i] is MISSING]
    if unbound and unbound[0] < positional:
        defaults = field(vm, fn, FunctionType, "__defaults__")
        first = positional - (0 if defaults is None else native(vm, tuple.__len__, defaults))
        if unbound[0] < first:
            _reject(vm, fn, args, kwargs)
        for i in unbound:
            if i < positional:
                variables[i] = native(vm, tuple.__getitem__, defaults, i - first)
    if unbound and unbound[-1] >= positional:
        defaults = field(vm, fn, FunctionType, "__kwdefaults__")
        for i in unbound:
            if i >= positional:
                if defaults is not None:
                    variables[i] = vm.host.read_name(defaults, program.names[i])
                if variables[i] is MISSING:
                    _reject(vm, fn, args, kwargs)
    return variables


def _reject(
    vm: Interpreter, fn: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> NoReturn:
    """Have Python word the TypeError, by calling an empty function with the same signature."""
    code = fn.__code__
    empty = (lambda: None).__code__.replace(
        co_argcount=code.co_argcount,
        co_posonlyargcount=code.co_posonlyargcount,
        co_kwonlyargcount=code.co_kwonlyargcount,
        co_varnames=code.co_varnames,
        co_nlocals=code.co_nlocals,
        co_flags=code.co_flags & (CO_VARARGS | CO_VARKEYWORDS) | CO_OPTIMIZED | CO_NEWLOCALS,
    )
    stub = FunctionType(empty, {}, None, field(vm, fn, FunctionType, "__defaults__"))
    stub.__kwdefaults__ = field(vm, fn, FunctionType, "__kwdefaults__")
    stub.__qualname__ = fn.__qualname__
    stub(*args, **kwargs)
    raise UnsupportedCode(f"can't bind the arguments of {fn.__qualname__}")
