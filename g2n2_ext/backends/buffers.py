"""Large CPU results reuse the memory of earlier ones.

The C library hands large freed blocks back to the system, so each step would fault its pages in again, which took up
to a third of a layer's time.
"""

import itertools
import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from g2n2_ext.native import ORDINARY_TYPES, are_ordinary

SMALLEST, MOST_IDLE = 2**19, 2**29  # bytes
HEADROOM, LOOSEST_FIT = 1.125, 1.5  # the next batch may be a little larger, or smaller
LONGEST_WAIT = 200  # blocks given back since; then an idle one is freed


class _Block(NamedTuple):
    memory: Any  # a NumPy array of bytes
    size: int


# By when they were given back. That can happen on any thread at any time, so each use is one atomic dict operation.
_idle: dict[int, _Block] = {}
_clock = itertools.count()


def new_result(like: Tensor, *shape: int) -> Tensor:
    """`like.new_empty(shape)`."""
    size = math.prod(shape) * like.itemsize if type(like) in ORDINARY_TYPES else 0  # others may have symbolic sizes
    if size < SMALLEST or size > MOST_IDLE / HEADROOM or not like.is_cpu:
        return like.new_empty(*shape)
    if torch.are_deterministic_algorithms_enabled() or not are_ordinary(()):  # torch fills, or counts, new memory
        return like.new_empty(*shape)
    block = _take(size)
    lent = block.memory[:size]  # lives as long as the tensor's storage
    weakref.finalize(lent, _give_back, block).atexit = False
    # Not a view, which autograd would not let a caller change in place.
    return like.new_empty(0).set_(torch.from_numpy(lent).untyped_storage()).resize_(shape)


def _take(size: int) -> _Block:
    for stamp, block in reversed(_idle.copy().items()):  # the latest is the likeliest to be in cache
        if size <= block.size <= LOOSEST_FIT * size and _idle.pop(stamp, None) is not None:
            return block
    memory = torch.empty(int(HEADROOM * size), dtype=torch.uint8, device="cpu").numpy()
    return _Block(memory, len(memory))


def _give_back(block: _Block) -> None:
    now, kept = next(_clock), 0
    _idle[now] = block
    for stamp, idle in reversed(_idle.copy().items()):
        kept += idle.size
        if kept > MOST_IDLE or now - stamp > LONGEST_WAIT:
            _idle.pop(stamp, None)
