"""Statements and expressions do what they do in CPython."""

import asyncio
import contextlib
import inspect
import sys
import types

import pytest

from thunderlite.interpreter import SUPPORTED_VERSIONS, Interpreter

PROGRAMS = []


def program(fn):
    PROGRAMS.append(fn)
    return fn


@program
def control_flow():
    log = []
    for i in range(6):
        if i == 1:
            continue
        while i > 3:
            i -= 1
        else:
            log.append(i)
        if len(log) == 4:
            break
    else:
        log.append("else")
    return log, log[0] or "x", log and None, 1 < len(log) <= 4 != 5, (n := 3) + n, not log


@program
def arguments():
    def f(a, b=2, /, c=3, *rest, d, e=5, **more):
        return a, b, c, rest, d, e, more

    return f(1, d=4), f(1, 2, 3, 4, d=0, a=9), f(*[1], *(2,), **{"d": 1}, **{"z": 2})


@program
def unpacking():
    a, (b, *c), *d, e = 1, "xyz", 3, 4, 5
    x = [0] * 6
    x[1:3] = "ab"
    x[::2] = range(3)
    del x[-1:]
    return a, b, c, d, e, x, [*d, *"q"], (*d, 1), {*d, 9}, {**{1: 2}, 3: 4}, x[::-1]


@program
def closures_and_comprehensions():
    total = 0

    def add(n):
        nonlocal total
        total += n
        return total

    late = [lambda: i for i in range(3)]  # noqa: B023
    table = {i: {j for j in range(i) if j % 2} for i in range(4)}
    return [add(i) for i in range(4)], [f() for f in late], table, sorted(locals())


@program
def classes():
    log = []

    class Meta(type):
        @classmethod
        def __prepare__(mcs, name, bases, **kwargs):
            return {"injected": kwargs}

        def __new__(mcs, name, bases, namespace, **kwargs):
            log.append(name)
            return super().__new__(mcs, name, bases, namespace)

        def __call__(cls, *args):
            log.append("call")
            return super().__call__(*args)

    class A(metaclass=Meta, flavour=1):
        size: int = 2
        squares = tuple(i * i for i in range(size))

        def __init__(self, x):
            self.x = x

        def who(self):
            return ["A"]

    class B(A):
        def who(self):
            return ["B", *super().who()]

    class C(A):
        def who(self):
            return ["C", *(lambda: super(C, self).who())()]

    class D(B, C):
        pass

    return D(1).who(), A.injected, A.squares, log, D.__module__, type("E", (), {}).__module__


@program
def exceptions():
    log = []

    def fail():
        try:
            return {}["key"]
        except KeyError:
            log.append(sys.exc_info()[0])
            try:
                int("x")
            except (TypeError, ValueError) as error:
                log.append(error.__context__)
                raise RuntimeError("outer") from error
        finally:
            log.append(sys.exception())

    try:
        try:
            fail()
        except RuntimeError:
            raise
    except Exception as error:
        log.append((error.__cause__, error.__context__, error.__suppress_context__))
    return log, sys.exception()


@program
def exception_groups():
    log = []
    try:
        try:
            raise ExceptionGroup("all", [ValueError(1), TypeError(2), KeyError(3)])
        except* ValueError as group:
            log.append(group)
        except* TypeError:
            raise
    except ExceptionGroup as group:
        log.append(group)
    return log


@program
def context_managers():
    log = []

    @contextlib.contextmanager
    def managed(name):
        log.append(name)
        try:
            yield name
        except KeyError as error:
            log.append(error)
        finally:
            log.append("/" + name)

    for i in range(3):
        with managed("a") as a, managed("b"), contextlib.suppress(IndexError):
            if i == 0:
                continue
            raise KeyError(a) if i == 1 else IndexError
    return log


@program
def generators():
    log = []

    def inner():
        try:
            log.append((yield 1))
            yield 2
        except KeyError:
            yield "caught"
        finally:
            log.append("closed")
        return "result"

    def outer():
        log.append((yield from inner()))
        yield from inner()

    g = outer()
    log += [next(g), g.send("sent"), g.throw(KeyError), next(g), inspect.getgeneratorstate(g)]
    g.close()
    return log, inspect.isgenerator(g), type(g) is types.GeneratorType, next(g, "done")


@program
def a_dropped_generator_is_closed_at_once():
    log = []

    def numbers():
        try:
            yield from range(5)
        finally:
            log.append("closed")

    for _ in numbers():
        break
    log.append("after")
    return log


@program
def a_generator_keeps_its_own_exception():
    def handler():
        try:
            raise KeyError
        except KeyError:
            yield sys.exception()
            yield sys.exception()

    g = handler()
    return next(g), sys.exception(), next(g)


@program
def coroutines():
    log = []

    @contextlib.asynccontextmanager
    async def managed():
        try:
            yield "resource"
        finally:
            await asyncio.sleep(0)
            log.append("released")

    async def count(n):
        for i in range(n):
            await asyncio.sleep(0)
            yield i

    async def main():
        async with managed() as resource:
            return resource, [i async for i in count(3)]

    coroutine = main()
    while True:
        try:
            log.append(coroutine.send(None))
        except StopIteration as stop:
            return stop.value, log


@program
def patterns():
    class Point:
        __match_args__ = ("x", "y")

        def __init__(self, x, y):
            self.x, self.y = x, y

    def describe(subject):
        match subject:
            case Point(0, y=y) | [0, y]:
                return "axis", y
            case [first, *rest] if rest:
                return first, rest
            case {"key": int(n), **rest}:
                return n, rest
            case str() | None:
                return "plain"
        return "other"

    subjects = [Point(0, 1), Point(1, 1), (0, 2), [1, 2, 3], {"key": 1, "z": 2}, "ab", None, [1]]
    return [describe(subject) for subject in subjects]


@program
def strings_and_imports():
    import os.path
    from collections import abc as renamed

    width, name = 6, "é"
    return f"{name!a:>{width}}|{3.14159:.2f}|{[name]}|{width=}", os.path.sep, renamed.__name__


@pytest.mark.parametrize("fn", PROGRAMS, ids=lambda fn: fn.__name__)
def test_program(fn, agrees):
    assert agrees(fn)[0] == "returned"


def define(body):
    namespace = {"__name__": "snippet"}
    source = "def snippet():\n" + "".join(f"    {line}\n" for line in body.splitlines())
    exec(compile(source, "<snippet>", "exec"), namespace)
    return namespace["snippet"]


@pytest.mark.parametrize(
    "body",
    [
        "undefined",
        "x = 1; del x; x",
        "f = lambda: x\nf()\nx = 1",
        "(lambda a, b: 0)(1)",
        "(lambda a: 0)(1, 2)",
        "(lambda a: 0)(1, a=2)",
        "(lambda *, a: 0)(b=2)",
        "(lambda a, /: 0)(a=2)",
        "dict(a=1, **{'a': 2})",
        "len(*5)",
        "len(**5)",
        "len([], [])",
        "a, b = [1]",
        "a, b = [1, 2, 3]",
        "a, *b = []",
        "a, b = None",
        "[] + ()",
        "[] * []",
        "[] < 1",
        "-[]",
        "x = 5; x()",
        "x = 5; x[0]",
        "x = (); x[0] = 1",
        "[].missing",
        "int.missing",
        "import math; math.missing",
        "from math import missing",
        "raise 5",
        "raise",
        "assert 1 == 2, 'message'",
        "try: 1 / 0\nexcept 5: pass",
        "next(next(iter(())) for _ in 'a')",
        "class A:\n  def __init__(self): return 1\nA()",
        "class A:\n  def __bool__(self): return 1\nbool(A())",
        "class A:\n  def __len__(self): return -1\nlen(A())",
        "class A:\n  x = property(lambda self: 1)\nA().x = 2",
        "class A: pass\nA(1)",
        "'{}{0}'.format(1)",
        "max([])",
    ],
)
def test_error(body, agrees):
    assert agrees(define(body))[0] == "raised"


@pytest.mark.skipif(sys.version_info < (3, 12), reason="type parameters came with Python 3.12")
def test_type_parameters(agrees):
    body = (
        "def f[T: int, *Ts, **P](x: T): return T\n"
        "class Box[T]:\n  def get(self): return T\n"
        "type Pair[T] = tuple[T, T]\n"
        "return f.__type_params__, f(1), Box[int]().get(), Pair[int]"
    )
    assert agrees(define(body))[0] == "returned"


@pytest.mark.skipif(sys.version_info < (3, 14), reason="t-strings came with Python 3.14")
def test_template_strings(agrees):
    assert agrees(define("x = 3\nreturn t'a{x}{x!r:>{x}}b', t''"))[0] == "returned"


def test_this_python_is_supported():
    assert sys.version_info[:2] in SUPPORTED_VERSIONS


class Node:
    def __init__(self, depth):
        self.child = Node(depth - 1) if depth else None

    @property
    def height(self):
        return 0 if self.child is None else 1 + self.child.height

    def __add__(self, n):
        return n if self.child is None else self.child + (n + 1)

    def __call__(self):
        return 0 if self.child is None else 1 + self.child()

    def walk(self):
        yield self
        if self.child is not None:
            yield from self.child.walk()


def test_recursion_goes_as_deep_as_the_limit():
    depth = sys.getrecursionlimit() - 5

    def run():
        node = Node(depth)
        return node.height, node + 0, node()

    assert Interpreter().call(run) == (depth, depth, depth)


def test_generators_nest():
    assert Interpreter().call(lambda: len(list(Node(120).walk()))) == 121


@pytest.mark.parametrize("through_native_code", [False, True])
def test_endless_recursion_is_an_ordinary_error(through_native_code):
    entered, left = [], []

    def recurse():
        entered.append(1)
        try:
            return list(map(lambda _: recurse(), "a")) if through_native_code else recurse()  # noqa: C417
        finally:
            left.append(1)

    interpreter = Interpreter()
    with pytest.raises(RecursionError):
        interpreter.call(recurse)
    assert len(entered) == len(left)
    assert interpreter.frames == []
