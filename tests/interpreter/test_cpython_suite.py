"""CPython's own tests of the language, run through the interpreter."""

import builtins
import doctest
import fnmatch
import functools
import importlib.machinery
import importlib.util
import sys
import types
import unittest

import pytest

from thunderlite.interpreter import MISSING, Host, Interpreter

MODULES = [
    *("grammar", "generators", "exceptions", "with", "patma", "super", "scope", "fstring"),
    *("listcomps", "setcomps", "dictcomps", "genexps", "except_star", "raise", "yield_from"),
    *("unpack", "keywordonlyarg", "augassign", "binop", "property", "metaclass", "decorators"),
]

NATIVE_FRAMES = "inspects native frames, which interpreted code doesn't have"
TRACEBACKS = "expects a traceback without the interpreter's own entries, or with columns"
GENERATOR_TYPE = "checks details of the C generator type"
UNRAISABLE = "expects sys.unraisablehook to get an error from closing a generator"

EXCLUDED_TESTS = {
    "*.test_exception_locations": TRACEBACKS,
    "with.NestedWith.testExceptionLocation": TRACEBACKS,
    "exceptions.PEP626Tests.*": TRACEBACKS,
    "exceptions.ExceptionTests.testSettingException": TRACEBACKS,
    "exceptions.*ErrorTests.test_*_suggestions*": "3.11 suggests names from the native traceback",
    "exceptions.ExceptionTests.test_MemoryError": "3.11 runs the interpreter itself out of memory",
    "exceptions.ExceptionTests.test_*_error_cleanup": "expects a traceback to keep locals alive",
    "exceptions.ExceptionTests.test_recursion_in_except_handler": (
        "lowers the recursion limit to a few frames above the native depth"
    ),
    "exceptions.ExceptionTests.test_trashcan_recursion": "passes, but takes 20 seconds",
    "generators.FinalizationTest.test_frame_resurrect": NATIVE_FRAMES,
    "generators.GeneratorStackTraceTest.*": NATIVE_FRAMES,
    "generators.GeneratorTest.test_name": GENERATOR_TYPE,
    "generators.ExceptionTest.test_gen_3_arg_deprecation_warning": GENERATOR_TYPE,
    "generators.SignalAndYieldFromTest.*": GENERATOR_TYPE,
    "listcomps.ListComprehensionTest.test_frame_locals": NATIVE_FRAMES,
    "patma.TestTracing.*": "sys.settrace doesn't see interpreted lines",
    "raise.TestTracebackType.test_attrs": NATIVE_FRAMES,
    "yield_from.*.test_delegator_is_visible_to_debugger": NATIVE_FRAMES,
    "yield_from.*.test_broken_getattr_handling": UNRAISABLE,
}

# Doctest examples, by a piece of their source.
EXCLUDED_EXAMPLES = {
    ".__next__.__doc__": GENERATOR_TYPE,
    "i.gi_running = 42": GENERATOR_TYPE,
    "type(i.gi_frame)": NATIVE_FRAMES,
    "levels\n": TRACEBACKS,
    "catch_unraisable_exception() as cm:\n    g = f()": UNRAISABLE,
}


class Evaluating(Host):
    """Interprets what the tests `exec` and `eval` too."""

    def __init__(self):
        self.interpreter = Interpreter(self)

    def intercept(self, fn, args, kwargs):
        if type(fn) is types.FunctionType and fn is unittest.TestCase.assertEqual:
            return fn(*args, **kwargs)  # saves most of the time
        if (fn is not exec and fn is not eval) or kwargs or len(args) < 2:
            return MISSING
        code, namespace = args[:2]
        if type(code) not in (str, types.CodeType) or type(namespace) is not dict:
            return MISSING
        if type(code) is str:
            source = code.lstrip(" \t") if fn is eval else code
            code = compile(source, "<string>", fn.__name__, dont_inherit=True)
        namespace.setdefault("__builtins__", vars(builtins))
        return self.interpreter.execute(code, *args[1:])


def load(name, monkeypatch):
    """Import a module without pytest's rewriting of its `assert` statements."""
    spec = importlib.machinery.PathFinder.find_spec(name, importlib.import_module("test").__path__)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, name, module)
    spec.loader.exec_module(module)
    return module


def flatten(suite):
    for test in suite:
        yield from flatten(test) if isinstance(test, unittest.TestSuite) else [test]


def interpret(test, monkeypatch):
    interpreter = Evaluating().interpreter
    if isinstance(test, doctest.DocTestCase):
        monkeypatch.setattr(doctest, "exec", interpreter.execute, raising=False)
        examples = test._dt_test.examples
        examples[:] = [e for e in examples if not any(s in e.source for s in EXCLUDED_EXAMPLES)]
    else:
        method = getattr(test, test._testMethodName)
        wrapper = functools.wraps(method)(lambda: interpreter.call(method))
        setattr(test, test._testMethodName, wrapper)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODULES)
def test_module(name, monkeypatch):
    if not importlib.util.find_spec("test") or not importlib.util.find_spec("test.test_grammar"):
        pytest.skip("this Python was installed without its test modules")
    module = load(f"test.test_{name}", monkeypatch)
    result = unittest.TestResult()
    for test in flatten(unittest.TestLoader().loadTestsFromModule(module)):
        short = test.id().removeprefix("test.test_")
        if not any(fnmatch.fnmatchcase(short, pattern) for pattern in EXCLUDED_TESTS):
            interpret(test, monkeypatch)
            unittest.TestSuite([test]).run(result)
    failures = {test.id(): report[-600:] for test, report in result.errors + result.failures}
    assert failures == {}
    assert result.testsRun > len(result.skipped)
