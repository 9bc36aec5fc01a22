"""Lookasides for finding an operator in `torch.ops`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from thunderlite import torch_internals as internals
from thunderlite.capture.lookasides import lookaside
from thunderlite.capture.unsupported import invoke
from thunderlite.interpreter import MISSING

if TYPE_CHECKING:
    from thunderlite.capture.host import CaptureHost


@lookaside(*(cls.__getattr__ for cls in internals.OPERATOR_OWNERS))
def _not_in_its_owner(host: CaptureHost, owner: Any, name: str, /) -> Any:
    """`Reads` has made the operators that exist. A library may yet define this one."""
    name = host.concrete(name)
    if host.reads.source(owner) is MISSING:
        return MISSING
    if host.reads.call(hasattr, owner, name):
        return host.reads.call(getattr, owner, name)
    return invoke(getattr, (owner, name), {})
