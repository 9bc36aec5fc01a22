"""Tells the user's frames from those of libraries, for source lines and messages."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from types import CodeType

import torch

from thunderlite.ir import SourceLine

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TRITON = os.path.join(os.sep, "triton", "runtime", "")
_STANDARD = os.path.dirname(os.__file__) + os.sep
_originals: dict[str, Mapping[int, SourceLine]] = {}


@functools.lru_cache(maxsize=4096)
def _is_library(filename: str) -> bool:
    is_standard = filename.startswith(_STANDARD) and "-packages" not in filename
    return is_standard or _TRITON in filename or filename.startswith((_TORCH, _OURS, "<frozen"))


def is_library_frame(code: CodeType) -> bool:
    return _is_library(code.co_filename)


def stands_for(code: CodeType, lines: Mapping[int, SourceLine]) -> None:
    """Note which lines of the user's some generated code was made from."""
    _originals[code.co_filename] = lines


def source_at(code: CodeType, line: int) -> SourceLine:
    original = _originals.get(code.co_filename, {}).get(line)
    return original or SourceLine(code.co_filename, line, code.co_name)


def users_line(stack: Sequence[tuple[CodeType, int]]) -> SourceLine | None:
    """The innermost line that is not a library's, or else the innermost."""
    if not stack:
        return None
    code, line = next(
        (entry for entry in reversed(stack) if not is_library_frame(entry[0])), stack[-1]
    )
    return source_at(code, line)


def quoted(source: SourceLine | None) -> str:
    return "" if source is None else source.quoted()
