"""The nvFuser executor of thunderlite. Importing it does not import nvFuser."""

from thunderlite_nvfuser.fuser import NvFuserExecutor

executor = NvFuserExecutor()

__all__ = ["NvFuserExecutor", "executor"]
