import importlib.util
import sys
import types
from pathlib import Path

import pytest

# The interpreter needs only the standard library, so it is also tested on Pythons without torch,
# where the package's own `__init__` can't be imported.
if importlib.util.find_spec("torch") is None:
    package = types.ModuleType("thunderlite")
    package.__path__ = [str(Path(__file__).parents[2] / "thunderlite")]
    sys.modules["thunderlite"] = package

from thunderlite.interpreter import Interpreter


def outcome(run):
    try:
        return "returned", repr(run())
    except Exception as error:
        return "raised", type(error).__name__, str(error)


@pytest.fixture
def agrees():
    """Asserts that a function does the same interpreted as natively, and returns the outcome.

    It also asserts that no code from the function's file ran natively while it was interpreted.
    """

    def check(fn):
        expected = outcome(fn)
        escaped = []

        def watch(frame, event, _):
            # The frames that stand in tracebacks are generators that never start.
            in_file = frame.f_code.co_filename == fn.__code__.co_filename
            if event == "call" and in_file and "__name__" in frame.f_globals:
                escaped.append(frame.f_code.co_qualname)

        def run():
            sys.setprofile(watch)
            try:
                return Interpreter().call(fn)
            finally:
                sys.setprofile(None)

        assert outcome(run) == expected
        assert escaped == []
        return expected

    return check
