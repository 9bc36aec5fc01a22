"""The host sees every read, write and call, and can stand in for any value."""

import collections
import contextlib
import functools
import gc
import sys
import types
import weakref

import pytest

from thunderlite.interpreter import (
    MISSING,
    Abort,
    Host,
    Interpreter,
    Redirect,
    UnsupportedCode,
    is_interpreted_generator,
    is_reentrant,
)

HOOKS = [name for name in vars(Host) if not name.startswith("_")]
counter = 0


class Recorder(Host):
    """Logs the arguments of every hook."""

    def __init__(self):
        self.log = collections.defaultdict(list)
        for name in HOOKS:
            setattr(self, name, functools.partial(self.record, name))

    def record(self, name, *args):
        self.log[name].append(args)
        return getattr(Host, name)(self, *args)

    def saw(self, hook, *prefix):
        return any(
            all(a is b or (type(a) is str and a == b) for a, b in zip(prefix, args))
            for args in self.log[hook]
        )

    def given_to_c(self, value):
        return [fn for fn, args, _ in self.log["call_native"] if any(a is value for a in args)]


def record(fn, *args):
    host = Recorder()
    Interpreter(host).call(fn, args)
    return host


def test_globals_builtins_and_cells():
    free = 1

    def fn():
        global counter
        nonlocal free
        counter = free = abs(free + counter)

    host = record(fn)
    assert host.saw("enter_function", fn)
    assert host.saw("read_name", globals(), "abs")  # its absence
    assert host.saw("read_name", fn.__builtins__, "abs")
    assert host.saw("write_name", globals(), "counter")
    assert host.saw("read_cell", fn.__closure__[0])
    assert host.saw("write_cell", fn.__closure__[0])


def test_defaults_are_read_only_when_needed():
    def fn(a=1, *, b=2):
        return a, b

    host = record(fn)
    assert host.saw("read_field", fn, vars(types.FunctionType)["__defaults__"])
    assert tuple.__getitem__ in host.given_to_c(fn.__defaults__)
    assert host.saw("read_name", fn.__kwdefaults__, "b")
    assert not record(lambda: fn(1, b=2)).saw("read_field", fn)


def test_attributes():
    class Base:
        __slots__ = ("__dict__", "slot")
        size = property(lambda self: 1)

        def method(self):
            pass

    class Child(Base):
        def method(self):
            super().method()

    def fn(obj):
        obj.slot = obj.plain = Child.shared = obj.size
        obj.method()
        del obj.plain
        return obj.slot

    obj = Child()
    host = record(fn, obj)
    assert host.saw("read_field", Base.size, vars(property)["fget"])
    assert host.saw("write_field", obj, Base.slot)
    assert host.saw("read_field", obj, Base.slot)
    assert host.saw("write_name", vars(obj), "plain", MISSING)
    assert host.saw("write_class_attribute", Child, "shared")
    assert host.saw("read_name", vars(obj), "method")  # the instance could hide it
    assert host.saw("lookup", Child, "method", Child)


@pytest.mark.parametrize("base", [object, dict, tuple, collections.OrderedDict, Exception])
def test_explicit_attribute_slots(base):
    obj = type("Child", (base,), {})()
    host = record(lambda: (base.__setattr__(obj, "x", 1), base.__getattribute__(obj, "x")))
    assert host.saw("write_name", vars(obj), "x")
    assert host.saw("read_name", vars(obj), "x")
    assert host.given_to_c(obj) == []


def test_bound_methods_arrive_unbound():
    class Child(list):
        def method(self):
            pass

    obj = Child()
    bound = [obj.method, obj.append, obj.__len__]
    host = record(lambda: (bound[0](), bound[1](1), bound[2]()))
    assert host.saw("read_field", bound[0], vars(types.MethodType)["__func__"])
    assert (Child.method, (obj,), {}) in host.log["intercept"]
    assert host.given_to_c(obj) == [list.append, list.__len__]


def matches(x):
    match x:
        case [_, _] | {"a": _}:
            return True


def catches(x):
    try:
        raise KeyError
    except x:
        return True


def unpacks(x):
    _, _ = x


@pytest.mark.parametrize(
    ("fn", "container", "method"),
    [
        (unpacks, (1, 2), tuple.__iter__),
        (lambda x: max(*x), [1, 2], list.__iter__),
        (lambda x: dict(**x), {"a": 1}, dict.items),
        (lambda x: [0, *x], [1], list.__iter__),
        (lambda x: {**x}, {"a": 1}, dict.items),
        (lambda x: not x, [1], list.__len__),
        (lambda x: x[0], (1,), tuple.__getitem__),
        (lambda x: 1 in x, [1], list.__contains__),
        (lambda x: x == [1], [1], list.__eq__),
        (lambda x: sum(x), [1], list.__iter__),
        (lambda x: x.sort(), [2, 1], list.__setitem__),
        (lambda x: dict([x]), [1, 2], None),
        (lambda x: isinstance(1, x), (str, int), tuple.__iter__),
        (lambda x: "%s" % x, (1,), tuple.__iter__),  # noqa: UP031
        (matches, [1, 2], list.__len__),
        (matches, {"a": 1}, dict.get),
        (catches, (KeyError,), tuple.__iter__),
    ],
)
def test_looks_into_containers(fn, container, method):
    assert (method or list.__iter__) in record(fn, container).given_to_c(container)


def test_imports():
    def fn():
        from os import sep

        return sep

    host = record(fn)
    assert host.saw("import_module", "os")
    assert host.saw("read_name", vars(sys.modules["os"]), "sep")


def test_c_code_gets_reentrant_iterators():
    host = record(lambda: list(zip([1], collections.deque([2]), (x for x in "a"))))
    (args,) = [args for fn, args, _ in host.log["call_native"] if fn is zip]
    assert [is_reentrant(arg) for arg in args] == [False, True, True]
    assert is_interpreted_generator(args[2])


def test_calls_that_cannot_be_followed_are_reported():
    class Base:
        def __init_subclass__(cls):
            pass

        def __set_name__(self, owner, name):
            pass

        def __del__(self):
            pass

    def fn():
        class Child(Base):
            member = Base()

    reported = {getattr(f, "__func__", f).__name__ for (f,) in record(fn).log["unfollowed_call"]}
    assert reported == {"__del__"}


def test_intercept_answers_and_redirects():
    class Intercepting(Host):
        def intercept(self, fn, args, kwargs):
            if fn is len:
                return "answered"
            if fn is min:
                return Redirect(max, args, kwargs)
            return interpreter.call(lambda: args[0] * 2) if fn is abs else MISSING

    interpreter = Interpreter(Intercepting())
    assert interpreter.call(lambda: (len(()), min(1, 2), abs(-1))) == ("answered", 2, -2)


class StandIn:
    """Has no behaviour: any use that skips the host fails or gives another result."""

    __hash__ = None

    def __init__(self, value):
        self.value = value


def real(value):
    if type(value) in (list, tuple):
        return type(value)(map(real, value))
    return value.value if type(value) is StandIn else value


class Posing(Host):
    def type_of(self, value):
        return type(value.value) if type(value) is StandIn else type(value)

    def is_same(self, a, b):
        return real(a) is real(b) if StandIn in (type(a), type(b)) else a is b

    def call_native(self, fn, args, kwargs):
        if fn is not str.join and not any(type(arg) is StandIn for arg in args):
            return fn(*args, **kwargs)
        result = fn(*map(real, args), **kwargs)
        is_symbolic = type(result) in (int, float, bool, str) and fn is not int.__bool__
        return StandIn(result) if is_symbolic else result


def is_int(n):
    match n:
        case int(x) if x > 2:
            return True


@pytest.mark.parametrize(
    "fn",
    [
        lambda n: (n + 1, 1 - n, -n, n * 0.5, n**2, divmod(n, 2), [0] * n, n.bit_length()),
        lambda n: ("big" if n > 2 else "small", bool(n), not n, (n == 3) is True),
        lambda n: (
            type(n),
            n.__class__,
            isinstance(n, int),
            isinstance(n, collections.abc.Hashable),
        ),
        lambda n: (f"a{n}b{n:03}{n!r}", str(n), "{}!".format(n), int(n), float(n), round(n)),  # noqa: UP032
        lambda n: (max(n, 2), sum([n, 1]), sorted([4, n, 1]), (n, 1) == (3, 1), n in (1, 3)),
        lambda n: (len(type("Sized", (), {"__len__": lambda self: n})()), "abcd"[n]),
        is_int,
    ],
)
def test_stand_ins(fn):
    assert real(Interpreter(Posing()).call(fn, (StandIn(3),))) == fn(3)


def stop():
    raise AssertionError("only a host gives this a meaning")


class Stopping(Host):
    def __init__(self, error):
        self.error = error

    def intercept(self, fn, args, kwargs):
        if fn is stop:
            raise self.error
        return MISSING


@pytest.mark.parametrize("kind", [Abort, KeyboardInterrupt])
def test_nothing_runs_after_an_abort(kind):
    log, kept = [], []

    @contextlib.contextmanager
    def managed():
        try:
            yield
        finally:
            log.append("exit")

    def fn():
        kept.append(managed())
        kept[0].__enter__()
        try:
            raise KeyError
        except KeyError:
            try:
                with managed():
                    list(map(lambda _: stop(), "a"))  # noqa: C417
            except BaseException:
                log.append("except")
        finally:
            log.append("finally")

    interpreter = Interpreter(Stopping(kind))
    with pytest.raises(kind):
        interpreter.call(fn)
    with pytest.raises(UnsupportedCode):
        next(kept[0].gen)
    assert interpreter.call(lambda: (kept.clear(), gc.collect(), sys.exception()))[2] is None
    assert (log, interpreter.frames) == ([], [])


def test_the_program_can_catch_its_own_keyboard_interrupt():
    def fn():
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:
            return "caught"

    assert Interpreter().call(fn) == "caught"


def test_an_abort_while_closing_a_dropped_generator_gets_out():
    def generator():
        try:
            yield
        finally:
            stop()

    with pytest.raises(Abort):
        Interpreter(Stopping(Abort)).call(lambda: next(generator()))


def test_unfinished_generators():
    def generator():
        yield
        with contextlib.nullcontext():
            yield

    interpreter = Interpreter()
    suspended = interpreter.call(generator)
    next(suspended)
    assert interpreter.unfinished_generators() == []
    next(suspended)
    assert interpreter.unfinished_generators() == [suspended]


@pytest.mark.parametrize("kind", [Abort, KeyError])
def test_errors_know_where_they_were_raised(kind):
    def inner():
        stop()

    def outer():
        try:
            inner()
        except KeyError as error:
            raise error

    interpreter = Interpreter(Stopping(kind))
    with pytest.raises(kind) as caught:
        interpreter.call(outer)
    stack = caught.value.stack if kind is Abort else interpreter.raised_at(caught.value)
    assert [(code, line - code.co_firstlineno) for code, line in stack] == [
        (outer.__code__, 2),
        (inner.__code__, 1),
    ]


def test_frames_know_their_handlers():
    seen = {}
    manager = contextlib.nullcontext()

    class Probing(Host):
        def intercept(self, fn, args, kwargs):
            if fn is not print:
                return MISSING
            frame = interpreter.frames[-1]
            seen[args[0]] = frame.in_except_try, frame.with_exits
            assert frame.catches_exceptions == bool(frame.in_except_try or frame.with_exits)
            return None

    def fn():
        [print("comprehension") for _ in "a"]
        try:
            print("try-finally")
        finally:
            with contextlib.suppress(KeyError):
                pass
        try:
            try:
                print("nested")
            finally:
                pass
            raise KeyError
        except (TypeError, KeyError) as error:
            print("handler", error)
        try:
            print("bare")
        except:
            raise
        for _ in "a":
            with manager:
                print("with")
        yield print("generator")

    interpreter = Interpreter(Probing())
    list(interpreter.call(fn))
    assert seen == {
        "comprehension": (False, []),
        "try-finally": (False, []),
        "nested": (True, []),
        "handler": (False, []),
        "bare": (True, []),
        "with": (False, [manager.__exit__]),
        "generator": (False, []),
    }


def test_the_host_hears_of_handled_exceptions():
    ((error,),) = record(catches, KeyError).log["enter_handler"]
    assert type(error) is KeyError


def test_protocol_helpers():
    interpreter = Interpreter(host := Recorder())
    obj = types.SimpleNamespace()
    interpreter.setattr(obj, "values", [1, 2])
    values = interpreter.getattr(obj, "values")
    assert interpreter.truth(values)
    assert list(interpreter.iterate(values)) == [1, 2]
    assert host.saw("write_name", vars(obj), "values")
    assert host.given_to_c(values) == [list.__len__, list.__iter__]


def test_decoding_keeps_no_code_alive():
    fn = eval("lambda: 1")
    assert Interpreter().call(fn) == 1
    code = weakref.ref(fn.__code__)
    del fn
    assert code() is None
