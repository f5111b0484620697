"""`edit_distance`: a lower bound, an upper bound, and the mapping that proves the upper one."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import networkx as nx
import torch
from torch import Tensor

from g2n2_ext.data.labels import Vocabulary
from g2n2_ext.devices import warn_once
from g2n2_ext.forks import use_one_thread_if_forked
from g2n2_ext.ged.costs import EditCosts, Prices
from g2n2_ext.ged.multistart import default_starts, refine
from g2n2_ext.ged.packed import PackedGraphs, check_same_length, name_graphs, segment_owners
from g2n2_ext.ged.problem import EditProblems
from g2n2_ext.layout import Device
from g2n2_ext.precision import without_autocast

MAX_SIZE = 2048
MAX_ENTRIES = 2**24  # size² × the first graph's edge labels, in one pair
BLOCK_ENTRIES = {"cpu": 2**19, "cuda": 2**23}


@dataclass(frozen=True)
class EditDistances:
    """For B pairs, `lower` ≤ the edit distance ≤ `upper`. Both are `[B]`, float64 and on the CPU.

    `mappings[b]` sends each node of `gs[b]` to a node of `hs[b]`, or to None. Its edit path costs `upper[b]`,
    which is infinite if no path was found that avoids the forbidden edits.
    """

    lower: Tensor
    upper: Tensor
    mappings: list[dict[Hashable, Hashable | None]]


@torch.no_grad()
def edit_distance(
    gs: Iterable[nx.Graph],
    hs: Iterable[nx.Graph],
    node_label: Hashable = None,
    edge_label: Hashable = None,
    costs: EditCosts | None = None,
    *,
    starts: int | None = None,
    seed: int = 0,
    device: Device = None,
) -> EditDistances:
    """Bound the edit distance from each `gs[b]` to `hs[b]`, which are undirected and have no parallel edges.

    Args:
        node_label, edge_label: the attributes that hold labels. By default all nodes, and all edges, are alike.
        costs: by default 1 for each edit.
        starts: random starts of the local search. By default 128, falling to 8 between 32 and 512 nodes.
        seed: the same seed gives a pair the same result, whatever else is in the lists.
        device: where to compute, by default on the CPU.

    Example:
        result = edit_distance([nx.path_graph(4)], [nx.cycle_graph(4)])
        result.lower, result.upper, result.mappings   # [1.], [1.], [{0: 0, 1: 1, 2: 2, 3: 3}]
    """
    use_one_thread_if_forked()
    named_gs, named_hs = name_graphs(gs, "gs"), name_graphs(hs, "hs")
    check_same_length(named_gs, named_hs)
    if starts is not None and starts < 0:
        raise ValueError(f"starts must be at least 0, not {starts}")
    costs, device = costs or EditCosts(), torch.device("cpu" if device is None else device)
    if device.type == "mps":
        warn_once("edit_distance runs on the CPU, because mps has no float64")
        device = torch.device("cpu")

    distinct: dict[int, tuple[str, nx.Graph]] = {}  # a graph that is in many pairs is read once
    for name, graph in named_gs + named_hs:
        distinct.setdefault(id(graph), (name, graph))
    place = {key: position for position, key in enumerate(distinct)}
    first, second = (torch.tensor([place[id(g)] for _, g in side], dtype=torch.long) for side in (named_gs, named_hs))
    nodes, edges = Vocabulary(node_label), Vocabulary(edge_label)
    packed = PackedGraphs.from_networkx(list(distinct.values()), nodes, edges)
    node_prices, edge_prices = Prices(costs, "node", list(nodes.numbers)), Prices(costs, "edge", list(edges.numbers))
    names = [list(graph) for _, graph in distinct.values()]
    positions = [{node: position for position, node in enumerate(graph)} for graph in names]

    lower, upper = torch.zeros(2, len(first), dtype=torch.float64)
    mappings: list[dict[Hashable, Hashable | None]] = [{}] * len(first)
    channels = _edge_label_counts(packed)[first]
    sizes = _padded_sizes(packed, first, second, channels, node_prices)
    for size, block in _blocks(sizes, channels, BLOCK_ENTRIES.get(device.type, BLOCK_ENTRIES["cpu"])):
        g_block, h_block = first[block], second[block]
        problems = EditProblems(
            packed.select(g_block).to(device), packed.select(h_block).to(device), size, node_prices, edge_prices
        )
        pairs = list(zip(g_block.tolist(), h_block.tolist(), strict=True))
        bound, branch = problems.branch()
        by_name = torch.tensor([_match_names(names[g], positions[h], size) for g, h in pairs], device=device)
        tries = default_starts(size) if starts is None else starts
        with without_autocast(device):  # the search compares sums of its matrix products
            cost, best = refine(problems, bound, torch.stack([by_name, branch], dim=1), costs, tries, seed)
        unproven = problems.is_less(torch.arange(len(block), device=device), bound, cost)
        lower[block], upper[block] = torch.where(unproven, bound, cost).cpu(), cost.cpu()
        for pair, (g, h), images in zip(block.tolist(), pairs, best.tolist(), strict=True):
            targets = names[h] + [None] * (size - len(names[h]))
            mappings[pair] = {node: targets[image] for node, image in zip(names[g], images, strict=False)}
    return EditDistances(lower, upper, mappings)


def _match_names(g_nodes: list[Hashable], h_positions: dict[Hashable, int], size: int) -> list[int]:
    """The permutation that keeps shared names and takes the rest in order: right for two versions of one graph."""
    shared = [h_positions.get(node) for node in g_nodes]
    taken = set(shared)
    free = (position for position in range(size) if position not in taken)
    return list(chain([next(free) if position is None else position for position in shared], free))


def _edge_label_counts(packed: PackedGraphs) -> Tensor:
    """`[B]`, at least 1."""
    labels = len(packed.edge_attr) + 1
    owners = (segment_owners(packed.edge_ptr) * labels + packed.edge_attr).unique() // labels
    return owners.bincount(minlength=len(packed)).clamp(min=1)


def _padded_sizes(packed: PackedGraphs, first: Tensor, second: Tensor, channels: Tensor, prices: Prices) -> Tensor:
    """The larger graph's size, unless deleting a node and inserting another can beat a substitution: then the sum."""
    g_sizes, h_sizes = packed.ptr.diff()[first], packed.ptr.diff()[second]
    sizes = torch.maximum(g_sizes, h_sizes).clamp(min=1)
    _check_limits(sizes, channels)
    if callable(prices.substitute) or prices.substitute > prices.replace:
        for size, block in list(_blocks(sizes, torch.ones_like(sizes), BLOCK_ENTRIES["cpu"])):
            old, new = (packed.select(side[block]).dense_labels(size)[0] for side in (first, second))
            dear = block[prices(old[:, :, None], new[:, None]).amax((1, 2)) > prices.replace]
            sizes[dear] = g_sizes[dear] + h_sizes[dear]
        _check_limits(sizes, channels)
    return sizes


def _check_limits(sizes: Tensor, channels: Tensor) -> None:
    for pair in ((sizes > MAX_SIZE) | (sizes.square() * channels > MAX_ENTRIES)).nonzero()[:1, 0].tolist():
        size, labels = int(sizes[pair]), int(channels[pair])
        if size > MAX_SIZE:
            raise ValueError(f"pair {pair} needs a matching of {size:,} nodes; the limit is {MAX_SIZE:,}")
        raise ValueError(
            f"pair {pair} has {size:,} nodes and {labels:,} different edge labels; "
            f"the limit for nodes² × edge labels is {MAX_ENTRIES:,}"
        )


def _blocks(sizes: Tensor, channels: Tensor, entries: int) -> Iterator[tuple[int, Tensor]]:
    """Pairs of one size, about `entries` matrix entries at a time."""
    for size in sizes.unique().tolist():
        pairs = (sizes == size).nonzero()[:, 0]
        for block in pairs.split(max(1, entries // (size**2 * int(channels[pairs].max())))):
            yield size, block
