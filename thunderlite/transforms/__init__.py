"""Passes: functions from a trace to a trace."""

from thunderlite.transforms.base import Transform
from thunderlite.transforms.canonical import canonicalize_proxies, order_proxies
from thunderlite.transforms.common_subexpressions import cse
from thunderlite.transforms.context_managers import remove_context_manager_prims
from thunderlite.transforms.dead_code import dce
from thunderlite.transforms.inplace_check import InplaceCopyError, check_inplace_copies

__all__ = [
    "InplaceCopyError",
    "Transform",
    "canonicalize_proxies",
    "check_inplace_copies",
    "cse",
    "dce",
    "order_proxies",
    "remove_context_manager_prims",
]
