"""Batching by cost."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Sampler


class PairBudgetSampler(Sampler[list[int]]):
    """Batches of graphs whose pairs, Σ n², stay within a budget. Use it as a `DataLoader`'s `batch_sampler`.

    Every graph comes once an epoch. One that exceeds the budget by itself gets a batch of its own.

    Args:
        sizes: each graph's node count.
        max_pairs: the budget.
        max_graphs: a further limit on the number of graphs.
        shuffle: draw the order from `seed` and the epoch. The epoch advances with each pass, or by `set_epoch`.
    """

    def __init__(
        self,
        sizes: Sequence[int] | Tensor,
        max_pairs: int,
        max_graphs: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        counts = torch.as_tensor(sizes).cpu()
        if counts.dim() != 1 or (counts < 0).any() or (counts != counts.long()).any():
            raise ValueError("sizes must hold one node count per graph, none of them negative")
        if max_pairs < 1 or (max_graphs is not None and max_graphs < 1):
            raise ValueError("max_pairs and max_graphs must be at least 1")
        if seed < 0:
            raise ValueError("seed must not be negative")
        self.costs = counts.long().square().numpy()
        self.max_pairs, self.max_graphs = max_pairs, max_graphs or len(counts)
        self.shuffle, self.seed, self.epoch = shuffle, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def batches(self, epoch: int) -> list[np.ndarray]:
        """One epoch's batches of positions in `sizes`."""
        count = len(self.costs)
        order = np.random.default_rng([self.seed, epoch]).permutation(count) if self.shuffle else np.arange(count)
        before = np.concatenate([[0], self.costs[order].cumsum()])
        budget = min(self.max_pairs, int(before[-1]))
        fitting_end = np.searchsorted(before, before[:-1] + budget, side="right") - 1  # for a batch from each start
        batches, start = [], 0
        while start < count:
            end = min(max(int(fitting_end[start]), start + 1), start + self.max_graphs)
            batches.append(order[start:end])
            start = end
        return batches

    def __iter__(self) -> Iterator[list[int]]:
        batches = self.batches(self.epoch)
        self.epoch += 1
        for batch in batches:
            yield batch.tolist()

    def __len__(self) -> int:
        """The number of batches in the next pass."""
        return len(self.batches(self.epoch))
