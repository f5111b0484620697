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
MOST_COST_STEP = 2.0**20  # from one cost to the next greater one, as the search sees them


def default_starts(size: int) -> int:
    return min(128, max(8, 4096 // size))


def _objective(problems: EditProblems, costs: EditCosts) -> Objective:
    """In units of the cheapest edit, with wide gaps between costs narrowed.

    A huge or infinite cost still outweighs the lesser ones, but no longer rounds them away.
    """
    levels = problems.node.new_tensor(costs.levels())
    steps = (levels[1:] / levels[:-1]).clamp(max=MOST_COST_STEP)
    narrowed_levels = torch.cat([levels.new_ones(1), steps.cumprod(0)])

    def narrowed(price: Tensor) -> Tensor:
        below = (torch.bucketize(price.contiguous(), levels, right=True) - 1).clamp_(min=0)
        return narrowed_levels[below] * (price / levels[below]).clamp_(max=MOST_COST_STEP)

    given, unit = (*costs.of("node"), *costs.of("edge")), costs.levels()[0]
    if all(not callable(cost) and cost <= FLOAT32_COST_RATIO * unit for cost in given):
        saving = (problems.edge_prices.replace - problems.relabel) * problems.keepable
        return Objective((problems.node / unit).float(), problems.left.float(), (saving / unit).float())
    replace = narrowed(levels.new_tensor([costs.edge_insert, costs.edge_delete])).sum()
    saving = (replace - narrowed(problems.relabel)).clamp_(min=0) * problems.keepable
    return Objective(narrowed(problems.node), problems.left.double(), saving)


def refine(
    problems: EditProblems, lower: Tensor, guesses: Tensor, costs: EditCosts, starts: int, seed: int
) -> tuple[Tensor, Tensor]:
    """The least cost `[B]` found from `guesses` `[B, G, n]` and from `starts` further starts, and its permutation."""
    size, device = problems.size, lower.device
    objective = _objective(problems, costs)
    everyone = torch.arange(len(lower), device=device)
    best, upper = guesses[:, 0].clone(), torch.full_like(lower, torch.inf)

    def keep_better(pair: Tensor, permutation: Tensor) -> None:
        cost = problems.cost(pair, permutation)
        better = problems.is_less(pair, cost, upper[pair])
        best[pair[better]], upper[pair[better]] = permutation[better], cost[better]

    def unproven() -> Tensor:
        return problems.is_less(everyone, lower, upper).nonzero()[:, 0]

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

    structure = Structure(problems, objective.node.dtype)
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
