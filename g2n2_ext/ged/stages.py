"""The order in which the methods work on a pair, each only if the ones before have left it open."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from g2n2_ext.ged.block import Block, Goal
from g2n2_ext.ged.exact import Searches, program_bytes, program_variables
from g2n2_ext.ged.isomorphism import match_isomorphic
from g2n2_ext.ged.multistart import default_starts, search_from_starts, swap_nodes
from g2n2_ext.ged.pairs import Pairs
from g2n2_ext.memory import SMALL, free_memory, shortage
from g2n2_ext.precision import without_autocast

WORK_A_START = 128  # times n², which takes about as long as a start of the local search
FEWEST_STEPS = 200  # a budget that allows the relaxation fewer is left unspent
MOST_VARIABLES = 2**20  # in a search that the caller did not ask for


@dataclass(frozen=True)
class EditDistances:
    """For B pairs, `lower` ≤ the edit distance ≤ `upper`. Both are `[B]`, float64 and on the CPU.

    `mappings[b]` sends each node of `gs[b]` to a node of `hs[b]`, or to None. Its edit path costs `upper[b]`,
    which is infinite if no path was found that avoids the forbidden edits.
    """

    lower: Tensor
    upper: Tensor
    mappings: list[dict[Hashable, Hashable | None]]


class Interrupted(KeyboardInterrupt):
    """Ctrl-C. `result` has the bounds so far; a pair that was not begun has 0, infinity and an empty mapping."""

    def __init__(self, result: EditDistances) -> None:
        super().__init__("the bounds so far are in this exception's `result`")
        self.result = result


@dataclass(frozen=True)
class Effort:
    """`seconds` is each pair's time for the full search, which 0 leaves out."""

    starts: int | None = None
    seed: int = 0
    seconds: float = 0
    goal: Goal = Goal()


@torch.no_grad()
def bound_pairs(pairs: Pairs, effort: Effort, device: torch.device, advance: Callable[[int], None]) -> EditDistances:
    """`advance` gets the number of pairs that have just been finished."""
    lower = torch.zeros(len(pairs), dtype=torch.float64)
    result = EditDistances(lower, torch.full_like(lower, torch.inf), [{} for _ in range(len(pairs))])
    unsaved: list[tuple[Tensor, Block]] = []

    def save(is_busy: Callable[[Block], bool]) -> None:
        for batch, block in unsaved:
            if not is_busy(block):
                result.lower[batch], result.upper[batch] = block.lower.cpu(), block.upper.cpu()
                for pair, mapping in zip(batch.tolist(), pairs.mappings(batch, block.best), strict=True):
                    result.mappings[pair] = mapping
        unsaved[:] = [(batch, block) for batch, block in unsaved if is_busy(block)]

    variables, everyone = _variables(pairs), torch.arange(len(pairs))
    too_large = _too_large(variables) & (effort.seconds > 0)
    try:
        with Searches() as searches, without_autocast(device):  # the local search compares sums of matrix products
            # Pairs that may be refused go first, since cheaper methods can still settle them.
            for group in everyone[too_large], everyone[~too_large]:
                for batch, problems in pairs.batches(group, device):
                    block = Block(problems, effort.goal, pairs.match_names(batch).to(device))
                    unsaved.append((batch, block))
                    _bound_quickly(block, variables[batch], effort, searches)
                    searched = block.open_pairs().tolist() if effort.seconds else []
                    advance(len(batch) - len(searched))
                    for row in searched:
                        count = int(variables[batch[row]])
                        if too_large[batch[row]]:
                            raise ValueError(_refusal(pairs.name(int(batch[row])), count))
                        searches.start(block, torch.tensor([row], device=device), count, effort.seconds, advance)
                    save(searches.is_busy_with)
            searches.wait_while(lambda: True)
    except KeyboardInterrupt:
        save(lambda block: False)
        raise Interrupted(result) from None
    save(lambda block: False)
    return result


def _bound_quickly(block: Block, variables: Tensor, effort: Effort, searches: Searches) -> None:
    size = block.problems.size
    starts = default_starts(size) if effort.starts is None else effort.starts
    match_isomorphic(block)
    swap_nodes(block)
    work, active = starts * WORK_A_START * size**2, block.open_pairs()
    variables = variables.to(active.device)
    if len(active := active[variables[active] <= min(work // FEWEST_STEPS, MOST_VARIABLES)]):
        searches.spend(block, active, int(variables[active].max()), work)
    search_from_starts(block, starts, effort.seed)


def _variables(pairs: Pairs) -> Tensor:
    """`[B]`, the size of each pair's relaxation, at most."""
    arcs = pairs.graphs.packed.edge_ptr.diff() * (2 if pairs.graphs.directed else 1)
    return program_variables(pairs.sizes, arcs[pairs.g], arcs[pairs.h])


def _too_large(variables: Tensor) -> Tensor:
    """`[B]` bool, whether a pair's search would need more memory than is free."""
    if not len(variables) or program_bytes(int(variables.max())) <= SMALL:
        return torch.zeros_like(variables, dtype=torch.bool)
    free = free_memory(torch.device("cpu"))
    return torch.tensor([program_bytes(count) > free or count >= 2**31 for count in variables.tolist()])


def _refusal(name: str, variables: int) -> str:
    reason = shortage(program_bytes(variables), free_memory(torch.device("cpu")))
    return f"{name} is too large for an exact distance: its program of {variables:,} variables {reason}"
