"""The tensors that a program handles while it is captured."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from thunderlite import torch_internals as internals
from thunderlite.capture.unsupported import NeedsMemory, Unsupported
from thunderlite.ir import Proxy, TensorProxy
from thunderlite.ops.fake_tensors import to_ir


@dataclass(eq=False)
class Memory:
    """What a tensor and its views share."""

    # Whether its values follow from the program and its inputs' sizes, with no look at any data.
    is_constant: bool = False
    # Whether it stands for the memory of a NumPy array.
    is_borrowed: bool = False
    # Whether it is the caller's and is reached through `.data`, whose writes autograd must not see.
    has_hidden_alias: bool = False


@dataclass(eq=False)
class Slot:
    """The state of one traced tensor. It lives exactly as long, which tells what is in use."""

    number: int
    proxy: TensorProxy
    memory: Memory
    # The caller's tensor that this one stands for, if any.
    real: torch.Tensor | None = None
    # Of a tensor that the call made.
    grad: torch.Tensor | None = None
    # Whether the program has made it require gradients, and whether ever the opposite.
    is_new_leaf: bool = False
    has_been_frozen: bool = False
    # Whether autograd may have recorded a use of it.
    has_met_autograd: bool = False
    # Whether its `data` was set while it required gradients. Its proxy then has no history.
    has_new_data: bool = False


class Late:
    """An object that the computation makes, other than a tensor, such as the handle of a hook."""

    def __init__(self, proxy: Proxy | None) -> None:
        self.proxy = proxy


class LaunchResult:
    """Stands for what the launch of a Triton kernel returns."""

    __slots__ = ("thunderlite_launcher",)

    def __init__(self, launcher: Any) -> None:
        self.thunderlite_launcher = launcher

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)


class TracedTensor(torch.Tensor):
    """Has metadata and no values. The recorder's dispatch mode handles every operator on it."""

    __slots__ = ("slot",)
    slot: Slot
    __torch_function__ = internals.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise Unsupported(f"C code that thunderlite can't follow runs {op}")

    def data_ptr(self) -> int:
        """Only code that is not interpreted gets here. It would launch a kernel on address 0."""
        raise NeedsMemory("code that thunderlite can't follow takes the address of a tensor")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TracedTensor({self.slot.proxy!r})"


def in_trace(value: Any) -> Any:
    """A traced tensor or a symbolic number as a trace holds it. Any other value stays."""
    return value.slot.proxy if type(value) is TracedTensor else to_ir(value)


def is_recorded(arguments: Sequence[Any]) -> bool:
    """Whether autograd records an operator that gets these."""
    return torch.is_grad_enabled() and any(
        type(x) is TracedTensor and x.requires_grad for x in arguments
    )
