"""Rounds of local search on the pairs whose bounds have not met."""

import torch
from torch import Tensor

from g2n2_ext.ged.block import Block
from g2n2_ext.ged.local_search import Objective, ipfp, swap_descent
from g2n2_ext.ged.problem import EditProblems
from g2n2_ext.ged.starts import Starts, Structure

STARTS_A_ROUND = 16
ROUND_ENTRIES = 2**22  # large graphs get shorter rounds
BATCH_ENTRIES = {"cpu": 2**18, "cuda": 2**25}  # a few tensors should stay in a CPU's cache; a GPU wants few launches
FLOAT32_COST_RATIO = 100  # beyond it, float32 sums hide the cheapest edit
MOST_COST_STEP = 2.0**20  # from one cost to the next greater one, as the search sees them


def default_starts(size: int) -> int:
    return min(128, max(8, 4096 // size))


def _objective(problems: EditProblems) -> Objective:
    """A directed edge gets a channel at its tail and another at its head, which makes Q symmetric."""
    node, left, right = _narrowed_terms(problems)
    if problems.directed:
        left, right = torch.cat([left, left.transpose(1, 2)], dim=3), torch.cat([right.transpose(1, 3), right], dim=2)
    return Objective(node, left, right)


def _narrowed_terms(problems: EditProblems) -> Objective:
    """In units of the cheapest edit, with wide gaps between costs narrowed.

    A huge or infinite cost still outweighs the lesser ones, but no longer rounds them away.
    """
    costs = problems.edge_prices.costs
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


def swap_nodes(block: Block) -> None:
    """Improve each open pair's best permutation by swaps."""
    if len(active := block.open_pairs()):
        objective = _objective(block.problems).select(active)
        block.offer(active, swap_descent(objective, block.best[active], block.problems.directed)[0])


def search_from_starts(block: Block, starts: int, seed: int) -> None:
    """Improve the open pairs from random starts."""
    if not starts or not len(block.open_pairs()):
        return
    problems = block.problems
    size, device, objective = problems.size, problems.node.device, _objective(problems)
    batch = max(1, BATCH_ENTRIES.get(device.type, BATCH_ENTRIES["cpu"]) // objective.left[0].numel())
    structure = Structure(problems, objective.node.dtype)
    generator = torch.Generator().manual_seed(seed)
    steps = min(30, max(4, 2 * size // 5))
    round_length = min(STARTS_A_ROUND, max(1, ROUND_ENTRIES // size**2))
    for first in range(0, starts, round_length):
        if not len(active := block.open_pairs()):
            break
        numbers = range(first, min(starts, first + round_length))
        drawn, found = Starts(numbers, objective.node, generator), []
        for job in torch.arange(len(active) * len(numbers), device=device).split(batch):
            pair, start = active[job // len(numbers)], job % len(numbers)
            part = objective.select(pair)
            tilted = part._replace(node=drawn.tilt.index_select(0, start).add_(part.node))
            corners = ipfp(tilted, drawn.matrices(start, pair, structure), steps)
            found.append(swap_descent(part, corners, problems.directed))
        permutations, values = (torch.cat(parts).unflatten(0, (len(active), -1)) for parts in zip(*found, strict=True))
        block.offer(active, permutations[torch.arange(len(active), device=device), values.argmin(1)])
