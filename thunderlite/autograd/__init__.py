"""The autograd transform, and the nodes that join its backward traces to PyTorch's autograd.

docs/training.md explains the steps.
"""

from thunderlite.autograd.nodes import Backward
from thunderlite.autograd.planning import Plan, differentiate, joined, needs_autograd
from thunderlite.autograd.recorder import Untraceable
from thunderlite.autograd.saving import save_or_recompute

__all__ = [
    "Backward",
    "Plan",
    "Untraceable",
    "differentiate",
    "joined",
    "needs_autograd",
    "save_or_recompute",
]
