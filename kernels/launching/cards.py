"""What a plan needs to know of a GPU."""

import functools
from typing import NamedTuple

import torch


class Card(NamedTuple):
    name: str
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one program may use
    is_tried_out: bool = True  # whether each new plan first has a trial against the reference

    @property
    def keeps_weights(self) -> bool:
        """Whether tensor cores read weights straight from shared memory. Elsewhere they would fill registers."""
        return self.capability == 90

    def programs_at_once(self, warps: int, registers: int, shared_bytes: int) -> int:
        by_registers = 16384 // (-(-registers // 8) * 256) * 4 // warps
        by_shared_memory = (self.shared_bytes + 1024) // (shared_bytes + 1024)
        return self.multiprocessors * max(1, min(by_registers, by_shared_memory, 32 // warps))


# What CPU tensors count as, in Triton's interpreter or when kernels are only compiled.
stand_in = Card("interpreter", 90, 2, 227 * 1024, is_tried_out=False)


def card_of(device: torch.device) -> Card:
    return _gpu(device.index) if device.type == "cuda" else stand_in


@functools.cache
def _gpu(index: int) -> Card:
    found = torch.cuda.get_device_properties(index)
    capability = 10 * found.major + found.minor
    return Card(found.name, capability, found.multi_processor_count, found.shared_memory_per_block_optin)  # type: ignore[attr-defined]
