"""A Python bytecode interpreter that does every read, write and native call through a `Host`."""

from .decode import SUPPORTED_VERSIONS
from .frame import Frame
from .generators import InterpretedGenerator, is_interpreted_generator
from .host import MISSING, Abort, Host, Redirect, UnsupportedCode
from .machine import Interpreter
from .values import is_reentrant

__all__ = [
    "MISSING",
    "SUPPORTED_VERSIONS",
    "Abort",
    "Frame",
    "Host",
    "InterpretedGenerator",
    "Interpreter",
    "Redirect",
    "UnsupportedCode",
    "is_interpreted_generator",
    "is_reentrant",
]
