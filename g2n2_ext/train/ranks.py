"""This process's place among those that `torchrun` started. Without it, there is one rank."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from g2n2_ext.devices import choose_device

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        """Whether this process prints and writes."""
        return self.rank == 0

    def share(self, batches: list[np.ndarray], sizes: np.ndarray) -> list[np.ndarray]:
        """This rank's part of every batch, dealt from the largest graph down.

        A part may be empty, but is never dropped: all ranks take equally many steps.
        """
        if self.count == 1:
            return batches
        return [batch[np.argsort(-sizes[batch], kind="stable")][self.rank :: self.count] for batch in batches]

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    def agree(self, value: T) -> T:
        """The leader's value, once every rank has got here."""
        if self.count == 1:
            return value
        values = [value] * self.count
        dist.all_gather_object(values, value)
        return values[0]

    def decide(self, action: Callable[[], T]) -> T:
        """Only the leader calls `action`. Every rank gets its result, or raises its refusal."""
        outcome: Any = None
        try:
            outcome = action() if self.leads else None
        except (ValueError, OSError) as error:
            outcome = error
        if isinstance(outcome := self.agree(outcome), Exception):
            raise outcome
        return outcome

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        """The others enter when the leader has left, so that a download or conversion happens once."""
        if not self.leads:
            self.agree(None)
        try:
            yield
        finally:
            if self.leads:
                self.agree(None)


@contextmanager
def join_ranks(device_name: str | None) -> Iterator[Ranks]:
    device = choose_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks(device)
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Ranks(device, dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
