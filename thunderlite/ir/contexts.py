"""The prims that enter and leave `no_grad`, `enable_grad` and `autocast`. Each sets one mode."""

from __future__ import annotations

import torch

from thunderlite.ir.symbols import Level, Symbol, Tag


def _setter(name: str) -> Symbol:
    tags = frozenset({Tag.CONTEXT_MANAGER})
    return Symbol(name, getattr(torch, name), Level.PRIM, tags, path=f"torch.{name}")


SET_GRAD_ENABLED = _setter("set_grad_enabled")
SET_AUTOCAST_ENABLED = _setter("set_autocast_enabled")
SET_AUTOCAST_DTYPE = _setter("set_autocast_dtype")
