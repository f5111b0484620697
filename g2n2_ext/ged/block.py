"""What is known so far about a batch of pairs of one size."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from g2n2_ext.ged.problem import EditProblems


class Goal(NamedTuple):
    """When a pair needs no more work although its bounds have not met."""

    enough: float = -math.inf  # an upper bound that is no greater will do
    ceiling: float = math.inf  # and so will a lower bound that is greater


class Block:
    """B pairs with their bounds. Every method that finds permutations offers them here, where they are priced.

    Attributes:
        lower, upper: `[B]` float64. They are equal where the distance is proven.
        best: `[B, n]`, a permutation that costs `upper`.
    """

    def __init__(self, problems: EditProblems, goal: Goal, guess: Tensor) -> None:
        self.problems, self.goal = problems, goal
        self._everyone = torch.arange(len(guess), device=guess.device)
        self._lower, branch = problems.branch()
        self._found = problems.cost(self._everyone, guess), guess
        self.offer(self._everyone, branch)

    @property
    def upper(self) -> Tensor:
        return self._found[0]

    @property
    def best(self) -> Tensor:
        return self._found[1]

    @property
    def lower(self) -> Tensor:
        return torch.where(self.problems.is_less(self._everyone, self._lower, self.upper), self._lower, self.upper)

    def open_pairs(self) -> Tensor:
        """The pairs that have not reached the goal."""
        lower, upper = self.lower, self.upper
        return ((lower < upper) & (upper > self.goal.enough) & (lower <= self.goal.ceiling)).nonzero()[:, 0]

    def offer(self, pair: Tensor, permutation: Tensor) -> None:
        """Keep each permutation `[M, n]` that is cheaper than the best of its `pair`."""
        cost = self.problems.cost(pair, permutation)
        better = self.problems.is_less(pair, cost, self.upper[pair])
        if len(improved := pair[better]):  # One assignment replaces both, so that Ctrl-C cannot come between them.
            upper = self.upper.index_copy(0, improved, cost[better])
            self._found = upper, self.best.index_copy(0, improved, permutation[better])

    def raise_lower(self, pair: Tensor, bound: Tensor) -> None:
        self._lower[pair] = torch.maximum(self._lower[pair], bound)
