"""Rounds of local search on the pairs whose bounds have not met."""

import itertools
import math

import torch
from torch import Tensor

from g2n2_ext.ged.costs import EditCosts
from g2n2_ext.ged.local_search import Objective, ipfp, swap_descent
from g2n2_ext.ged.problem import EditProblems
from g2n2_ext.ged.starts import Starts, Structure

STARTS_A_ROUND = 16
MOST_ENUMERATED = 7  # nodes
ROUND_ENTRIES = 2**22  # large graphs get shorter rounds
BATCH_ENTRIES = {"cpu": 2**18, "cuda": 2**25}  # a few tensors should stay in a CPU's cache; a GPU wants few launches
FLOAT32_COST_RATIO = 100  # beyond it, float32 sums hide the cheapest edit
ROUNDING = 1e-12


def default_starts(size: int) -> int:
    return min(128, max(8, 4096 // size))


def refine(
    problems: EditProblems, lower: Tensor, guesses: Tensor, costs: EditCosts, starts: int, seed: int
) -> tuple[Tensor, Tensor]:
    """The least cost `[B]` found from `guesses` `[B, G, n]` and from `starts` further starts, and its permutation."""
    size, device = problems.size, lower.device
    unit, greatest = costs.positive_range()
    dtype = torch.float32 if greatest <= FLOAT32_COST_RATIO * unit else torch.float64
    node = (problems.node / unit).clamp(max=torch.finfo(dtype).max ** 0.5)  # a cost function may return anything
    objective = Objective(node.to(dtype), problems.left.to(dtype), (problems.right / unit).to(dtype))
    everyone = torch.arange(len(lower), device=device)
    best, upper = guesses[:, 0].clone(), torch.full_like(lower, torch.inf)

    def keep_better(pair: Tensor, permutation: Tensor) -> None:
        cost = problems.cost(pair, permutation)
        better = cost < upper[pair] * (1 - ROUNDING)
        best[pair[better]], upper[pair[better]] = permutation[better], cost[better]

    def unproven() -> Tensor:
        return (upper * (1 - ROUNDING) > lower).nonzero()[:, 0]

    for guess in guesses.unbind(1):
        keep_better(everyone, guess)
    if len(active := unproven()):
        keep_better(active, swap_descent(objective.select(active), best[active])[0])
    if not starts or not len(unproven()):
        return upper, best

    batch = max(1, BATCH_ENTRIES.get(device.type, BATCH_ENTRIES["cpu"]) // objective.left[0].numel())
    if size <= MOST_ENUMERATED and math.factorial(size) <= starts:  # trying every permutation is quicker
        every = torch.tensor(list(itertools.permutations(range(size))), device=device)
        for pair in unproven().split(max(1, batch // len(every))):
            each = problems.cost(pair.repeat_interleave(len(every)), every.repeat(len(pair), 1))
            keep_better(pair, every[each.view(len(pair), -1).argmin(1)])
        return upper, best

    structure = Structure(problems, dtype)
    generator = torch.Generator().manual_seed(seed)
    steps = min(30, max(4, 2 * size // 5))
    round_length = min(STARTS_A_ROUND, max(1, ROUND_ENTRIES // size**2))
    for first in range(0, starts, round_length):
        if not len(active := unproven()):
            break
        numbers = range(first, min(starts, first + round_length))
        drawn, found = Starts(numbers, objective.node, generator), []
        for job in torch.arange(len(active) * len(numbers), device=device).split(batch):
            pair, start = active[job // len(numbers)], job % len(numbers)
            part = objective.select(pair)
            tilted = part._replace(node=drawn.tilt.index_select(0, start).add_(part.node))
            found.append(swap_descent(part, ipfp(tilted, drawn.matrices(start, pair, structure), steps)))
        permutations, values = (torch.cat(parts).unflatten(0, (len(active), -1)) for parts in zip(*found, strict=True))
        keep_better(active, permutations[everyone[: len(active)], values.argmin(1)])
    return upper, best
