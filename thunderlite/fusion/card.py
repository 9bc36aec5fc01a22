"""What the scheduler and the code generators know of a GPU."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch


class Card(NamedTuple):
    multiprocessors: int
    # The most shared memory that a block may have.
    shared_bytes: int
    # The first number of its compute capability.
    generation: int = 9


# Plans for tensors that are on no GPU are made for this card.
H100 = Card(132, 227 << 10)


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda" or not torch.cuda.is_available():
        return H100
    found = torch.cuda.get_device_properties(device)
    # Older versions of PyTorch don't tell, and every card has 48 KiB.
    shared_bytes = getattr(found, "shared_memory_per_block_optin", 48 << 10)
    return Card(found.multi_processor_count, shared_bytes, found.major)
