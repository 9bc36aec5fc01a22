"""Passes from a trace to a trace, `Transform`, helpers for its authors, and two transforms."""

from thunderlite.transforms.base import Transform
from thunderlite.transforms.canonical import canonicalize_proxies, order_proxies
from thunderlite.transforms.common_subexpressions import cse
from thunderlite.transforms.context_managers import remove_context_manager_prims
from thunderlite.transforms.dead_code import dce
from thunderlite.transforms.inplace_check import InplaceCopyError, check_inplace_copies
from thunderlite.transforms.nan_finder import NaNFinder
from thunderlite.transforms.pattern_replacing import replace_pattern
from thunderlite.transforms.quantization import Int8WeightOnly
from thunderlite.transforms.symbol_replacing import replace_symbol

__all__ = [
    "InplaceCopyError",
    "Int8WeightOnly",
    "NaNFinder",
    "Transform",
    "canonicalize_proxies",
    "check_inplace_copies",
    "cse",
    "dce",
    "order_proxies",
    "remove_context_manager_prims",
    "replace_pattern",
    "replace_symbol",
]
