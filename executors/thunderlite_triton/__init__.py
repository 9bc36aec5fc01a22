"""The Triton executor of thunderlite. Importing it does not import Triton."""

from thunderlite_triton.fuser import TritonExecutor

executor = TritonExecutor()

__all__ = ["TritonExecutor", "executor"]
