"""Lets the text of a trace find its fusions and constants, which no import can name."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Bindings:
    # Random, so that a text from another process finds nothing.
    token: str
    objects: dict[str, Any]


class BoundText(str):
    """The text of a trace, which keeps the objects that it names alive."""

    bindings: Bindings

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


_lock = threading.Lock()
_registry: weakref.WeakValueDictionary[Hashable, Bindings] = weakref.WeakValueDictionary()


def register(key: Hashable, objects: dict[str, Any]) -> Bindings:
    """Traces of one key share their bindings, and so print alike. Keep the result alive."""
    with _lock:
        return _registry.setdefault(key, Bindings(os.urandom(4).hex(), objects))


def objects_of(token: str) -> dict[str, Any]:
    """The fusions and constants of a printed trace, by the names that its text gives them."""
    with _lock:
        found = next((b for b in _registry.values() if b.token == token), None)
    if found is None:
        raise LookupError(
            f"The fusions and constants of trace {token} are gone. The text of a trace runs only "
            "in the process that printed it, and only while the trace is alive."
        )
    return dict(found.objects)
