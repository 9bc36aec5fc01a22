"""Every private name of torch that thunderlite uses. Check this file when torch changes."""

from __future__ import annotations

from typing import Any


def schema_of(op: Any) -> Any:
    return op._schema


def has_ordered_effect(op: Any) -> bool:
    return False
