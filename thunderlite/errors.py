"""The errors and warnings that users see."""


class CaptureError(Exception):
    """A function can't be compiled whole, and `fullgraph=True` forbids running it eagerly."""

    __module__ = "thunderlite"


class FallbackWarning(UserWarning):
    """A function, or a part of it, runs in eager PyTorch."""

    __module__ = "thunderlite"
