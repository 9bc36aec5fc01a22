"""What the scheduler and the code generators know of a GPU."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch


class Card(NamedTuple):
    multiprocessors: int
    # The threads that one multiprocessor runs at a time, and the shared memory of a block.
    threads: int
    shared_bytes: int


# Plans for tensors that are on no GPU are made for this card.
H100 = Card(132, 2048, 227 << 10)


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda" or not torch.cuda.is_available():
        return H100
    found = torch.cuda.get_device_properties(device)
    return Card(
        found.multi_processor_count,
        found.max_threads_per_multi_processor,
        found.shared_memory_per_block_optin,
    )
