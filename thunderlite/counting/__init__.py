"""`count_bytes`: a call goes through the usual stages, and its launches are listed, not made."""

from thunderlite.counting.counter import count_call
from thunderlite.counting.report import ByteCount

__all__ = ["ByteCount", "count_call"]
