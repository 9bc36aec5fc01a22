"""Executors: what runs the parts of a trace."""

from thunderlite.extend.executors import CompiledRegion, Executor, FusionExecutor, Kernel, Launch
from thunderlite.extend.operator_executor import OperatorExecutor
from thunderlite.extend.registry import get_executor, register_executor

__all__ = [
    "CompiledRegion",
    "Executor",
    "FusionExecutor",
    "Kernel",
    "Launch",
    "OperatorExecutor",
    "get_executor",
    "register_executor",
]
