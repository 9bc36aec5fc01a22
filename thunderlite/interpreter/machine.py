"""The interpreter's state and its dispatch loop."""

from __future__ import annotations

import builtins
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from types import CellType, CodeType, ModuleType
from typing import Any

from . import attributes, calls, errors, iteration, protocols
from .decode import decode
from .frame import Frame
from .generators import Resumable
from .host import MISSING, Abort, Host
from .instructions.control import RETURN, YIELD
from .program import Block

# A run that starts inside another uses the native stack. It first makes sure that there is room to
# deliver exceptions, so that a RecursionError comes as an ordinary error of the call.
_SHALLOW, _HEADROOM = 32, 25


def _descend(depth: int) -> None:
    if depth:
        _descend(depth - 1)


class Interpreter:
    """Runs Python code on behalf of a `Host`. One instance serves one thread."""

    def __init__(self, host: Host | None = None) -> None:
        self.host = Host() if host is None else host
        self.frames: list[Frame] = []
        # The exception being handled: one entry, and one more for each running generator.
        self.handled: list[BaseException | None] = [None]
        # Generators that lost their last reference, to be closed before the next instruction.
        self.dropped: list[Resumable] = []
        # The generators that may still run. An Abort empties it.
        self.generators: weakref.WeakSet[Resumable] = weakref.WeakSet()
        self.aborts = 0

    def call(
        self, fn: Any, args: Iterable[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        """Run any callable. Hooks of the host may call this too."""
        try:
            return self.finish(self.begin_call(fn, tuple(args), dict(kwargs) if kwargs else {}))
        except Abort as abort:
            self._abandon(abort)
            raise

    def execute(
        self,
        code: CodeType,
        globals: dict[str, Any],
        namespace: Any = None,
        closure: tuple[CellType, ...] = (),
    ) -> Any:
        """Run the code of a module, a class body or an expression, with `namespace` as locals."""
        if len(closure) != len(code.co_freevars):
            raise TypeError(f"code object requires a closure of length {len(code.co_freevars)}")
        program = decode(code)
        names = self.host.read_name(globals, "__builtins__")
        if names is MISSING:
            names = builtins
        if type(names) is ModuleType:
            names = vars(names)
        frame = Frame(code, program, globals, names, [MISSING] * program.local_count + [*closure])
        frame.namespace = globals if namespace is None else namespace
        return self.run(frame)

    def getattr(self, obj: Any, name: str) -> Any:
        return attributes.get_attribute(self, obj, name)

    def setattr(self, obj: Any, name: str, value: Any) -> None:
        attributes.set_attribute(self, obj, name, value)

    def truth(self, value: Any) -> bool:
        return protocols.truth(self, value)

    def iterate(self, value: Any) -> Iterator[Any]:
        """A native iterator over `value` whose steps are interpreted."""
        return iter(iteration.Iteration(self, value))

    def raised_at(self, error: BaseException) -> errors.Stack:
        """The interpreted frames where `error` was first raised, outermost first."""
        return errors.origin(error) or []

    def unfinished_generators(self) -> list[Any]:
        """The live generators that are suspended in a `try` or a `with`.

        Once the outermost call has returned, nothing closes them.
        """
        return [generator for generator in self.generators if generator.needs_closing()]

    begin_call = calls.begin_call

    def invoke(self, fn: Any, *args: Any) -> Any:
        result = self.begin_call(fn, args, {})
        return self.run(result) if type(result) is Frame else result

    def finish(self, result: Any) -> Any:
        """The value of what a `begin_...` function returned."""
        return self.run(result) if type(result) is Frame else result

    def run(self, frame: Frame, thrown: BaseException | None = None) -> Any:
        """Run `frame` until it returns or yields. `thrown` is raised in it first."""
        frames, dropped = self.frames, self.dropped
        base = len(frames)
        limit = sys.getrecursionlimit()
        if base > _SHALLOW:
            _descend(_HEADROOM)
        handled = self.handled[-1]
        signal: Any = thrown
        try:
            frames.append(frame)
            if thrown is not None:
                errors.add_traceback(thrown, frame, errors.current_stack(self))
                thrown = None
            while signal is None or self._unwind(base, signal):
                try:
                    frame = frames[-1]
                    instructions = frame.program.instructions
                    while True:
                        if dropped:
                            self._close_dropped()
                        step, argument = instructions[frame.pc]
                        frame.pc += 1
                        signal = step(self, frame, argument)
                        if signal is None:
                            continue
                        if signal is RETURN:
                            signal = frame.stack.pop()
                            frame.variables.clear()
                            if dropped:
                                self._close_dropped()
                            frames.pop()
                            if frame.then is not None:
                                signal, frame.then = frame.then(signal), None
                            if type(signal) is not Frame:
                                if len(frames) == base:
                                    return signal
                                frame = frames[-1]
                                frame.stack.append(signal)
                                instructions = frame.program.instructions
                                signal = None
                                continue
                        elif signal is YIELD:
                            return frame.stack.pop()
                        elif type(signal) is not Frame:
                            break  # an exception that the instruction raises
                        if len(frames) >= limit:
                            raise RecursionError("maximum recursion depth exceeded")
                        frame = signal
                        frames.append(frame)
                        instructions = frame.program.instructions
                    if issubclass(type(signal), Abort):
                        raise signal
                    continue
                except BaseException as error:
                    if errors.is_fatal(error):
                        raise
                    signal = error
                if len(frames) > base:
                    errors.adopt(self, signal)
        except BaseException as error:
            self.handled[-1] = handled
            self._abandon(error)
            raise
        finally:
            del frames[base:]
        try:
            errors.propagate(signal)
        finally:
            del signal  # the traceback holds this frame

    def _unwind(self, base: int, error: BaseException) -> bool:
        """Pop frames down to one that handles `error`, and go to its handler."""
        frames = self.frames
        while len(frames) > base:
            frame = frames[-1]
            handler = frame.program.handlers[frame.pc - 1] if frame.pc else None
            if handler is not None:
                if handler.block is not Block.CLEANUP:
                    self.host.enter_handler(error)
                del frame.stack[handler.depth :]
                if handler.pushes_position:
                    frame.stack.append(frame.pc)
                frame.stack.append(error)
                frame.pc = handler.target
                return True
            frame.stack.clear()
            frame.variables.clear()
            self._close_dropped()
            frames.pop()
            if len(frames) > base:
                errors.add_traceback(error, frames[-1])
        return False

    def _close_dropped(self) -> None:
        while self.dropped:
            waiting = self.dropped[:]
            self.dropped.clear()
            for generator in waiting:
                generator.finalize()

    def _abandon(self, error: BaseException) -> None:
        """Make sure that nothing of the stopped program runs again."""
        self.aborts += 1
        self.generators.clear()
        self.dropped.clear()
        if isinstance(error, Abort) and not hasattr(error, "stack"):
            error.stack = errors.current_stack(self)
