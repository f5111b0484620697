"""Batching by cost."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Sampler

SAMPLED_ORDERS = 8  # a further order needs more batches than all of these in at most one case of nine
MOST_DRAWS = 32


class PairBudgetSampler(Sampler[list[int]]):
    """Batches of graphs whose pairs, Σ n², stay within a budget. Use it as a `DataLoader`'s `batch_sampler`.

    Every graph comes once an epoch. One that exceeds the budget by itself gets a batch of its own. Every epoch has
    the same number of batches, since trainers and learning-rate schedules ask for it only once.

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
        order, ends = self._longest_sample
        if self.shuffle:
            generator = np.random.default_rng([self.seed, epoch])
            for _ in range(MOST_DRAWS):
                drawn = generator.permutation(len(self.costs))
                if len(drawn_ends := self._fill(drawn)) <= len(ends):
                    order, ends = drawn, _halve_longest(drawn_ends, len(ends) - len(drawn_ends))
                    break
        return np.split(order, ends)[:-1]

    @functools.cached_property
    def _longest_sample(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the first epochs' orders, the one that needs the most batches, and their ends. It sets the length."""
        count = len(self.costs)
        shuffled = (np.random.default_rng([self.seed, epoch]).permutation(count) for epoch in range(SAMPLED_ORDERS))
        samples = ((order, self._fill(order)) for order in (shuffled if self.shuffle else [np.arange(count)]))
        return max(samples, key=lambda sample: len(sample[1]))

    def _fill(self, order: np.ndarray) -> np.ndarray:
        """Where each batch ends, if it takes graphs in this order until the next one does not fit."""
        before = np.concatenate([[0], self.costs[order].cumsum()])
        budget = min(self.max_pairs, int(before[-1]))
        fitting_end = np.searchsorted(before, before[:-1] + budget, side="right") - 1  # for a batch from each start
        ends, end = [], 0
        while end < len(order):
            end = min(max(int(fitting_end[end]), end + 1), end + self.max_graphs)
            ends.append(end)
        return np.array(ends, dtype=np.int64)

    def __iter__(self) -> Iterator[list[int]]:
        batches = self.batches(self.epoch)
        self.epoch += 1
        for batch in batches:
            yield batch.tolist()

    def __len__(self) -> int:
        _, ends = self._longest_sample
        return len(ends)


def _halve_longest(ends: np.ndarray, count: int) -> np.ndarray:
    """The ends of `count` more batches, made by halving those with the most graphs."""
    while count:
        lengths = np.diff(ends, prepend=0)
        longest = np.argsort(-lengths, kind="stable")[: min(count, int((lengths > 1).sum()))]
        ends = np.sort(np.concatenate([ends, ends[longest] - lengths[longest] // 2]))
        count -= len(longest)
    return ends
