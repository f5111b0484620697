"""Edit distance as a quadratic assignment between two graphs that are padded to one size."""

import torch
from torch import Tensor

from g2n2_ext.ged.costs import Prices
from g2n2_ext.ged.packed import PackedGraphs
from g2n2_ext.ops.assignment import AssignmentStatus, linear_assignment

EXACT_HALVES = 2**52  # float64 holds every multiple of ½ below this
ROUNDING = 2**-48  # of a sum of costs, all of one sign
MOST_SPREAD = 16  # of an assignment's greatest entry over its total


class EditProblems:
    """B pairs of graphs, padded to n nodes. A permutation π that sends a node to padding deletes it, and costs

        Σ_i node[i, πi]  +  deleting all of g's edges and inserting all of h's  −  ½ Σ_{i,l} saving(il → πi πl).

    Keeping an edge saves deleting and inserting it, less `Σ_k left[i, l, k] · relabel[πi, k, πl]`, where k runs over
    the K edge labels of g. Only the local search subtracts so: beside a huge cost, rounding would hide a small one.
    In directed graphs each edge appears once in the sum, and there is no ½.

    Attributes:
        g_nodes, g_loops, g_edges: `[B, n]`, `[B, n]` and `[B, n, n]` label numbers, 0 for none. Likewise for h.
        node: `[B, n, n]` float64, self-loops included.
        left: `[B, n, n, K]` bool, whether the edge has label k.
        relabel: `[B, n, K, n]` float64, the cost when an edge with label k becomes this one.
        keepable: `[B, n, K, n]` bool, whether g has a label k and h has this edge.
        whole: `[B]` bool, whether all costs are whole numbers.
    """

    def __init__(
        self, gs: PackedGraphs, hs: PackedGraphs, size: int, node_prices: Prices, edge_prices: Prices, directed: bool
    ) -> None:
        self.size, self.edge_prices, self.directed = size, edge_prices, directed
        self.g_nodes, self.g_edges = gs.dense_labels(size)
        self.h_nodes, self.h_edges = hs.dense_labels(size)
        g_loops, h_loops = self.g_edges.diagonal(dim1=1, dim2=2), self.h_edges.diagonal(dim1=1, dim2=2)
        self.node = node_prices(self.g_nodes[:, :, None], self.h_nodes[:, None])
        self.g_loops, self.h_loops = g_loops.clone(), h_loops.clone()
        if g_loops.any() or h_loops.any():
            self.node += edge_prices(g_loops[:, :, None], h_loops[:, None])
            g_loops.zero_(), h_loops.zero_()

        kinds = _distinct_labels(self.g_edges.flatten(1))  # [B, K]
        old, new = kinds[:, None, :, None], self.h_edges[:, :, None, :]
        self.keepable = (old > 0) & (new > 0)
        self.left = (self.g_edges[..., None] == kinds[:, None, None]) & (self.g_edges[..., None] > 0)
        self.relabel, self._same_label = edge_prices(old, new), self.keepable & (old == new)
        prices = self.node, self.relabel, self.node.new_tensor([[edge_prices.insert, edge_prices.delete]])
        nodes, relabelled, others = ((price == price.floor()).flatten(1).all(1) for price in prices)
        self.whole = nodes & relabelled & others

    def is_less(self, pair: Tensor, first: Tensor, second: Tensor) -> Tensor:
        """Whether one cost lies below another by more than rounding. Sums of whole costs and their halves have none."""
        exact = self.whole[pair] & (second < EXACT_HALVES)
        return first < torch.where(exact, second, second * (1 - ROUNDING))

    def cost(self, pair: Tensor, permutation: Tensor) -> Tensor:
        """`[M]` float64, the cost of the edit path of each permutation `[M, n]` in its `pair`."""
        images = self.h_edges[pair[:, None, None], permutation[:, :, None], permutation[:, None]]
        nodes = self.node[pair].gather(2, permutation[..., None])
        edges = self.edge_prices(self.g_edges[pair], images)
        return nodes.sum((1, 2)) + (edges if self.directed else edges.triu_()).sum((1, 2))

    def branch(self) -> tuple[Tensor, Tensor]:
        """The BRANCH lower bound `[B]` and its permutation: each node also pays half of the best fate of its edges."""
        prices = self.edge_prices
        other_label = self.keepable & ~self._same_label
        cheapest = self.relabel.masked_fill(~other_label, prices.replace).amin((1, 2, 3))[:, None, None]
        same_label, cost = self._same_label.transpose(2, 3), self.node.clone()
        for axis in (2, 1) if self.directed else (2,):  # the edges that leave a node, then those that enter it
            g_degree = (self.g_edges > 0).sum(axis, dtype=torch.float64)[:, :, None]
            h_degree = (self.h_edges > 0).sum(axis, dtype=torch.float64)[:, None]
            kept = torch.minimum(g_degree, h_degree)
            same = torch.minimum(self.left.sum(axis)[:, :, None], same_label.sum(axis)[:, None]).sum(3)
            fates = (prices.delete, g_degree - kept), (prices.insert, h_degree - kept), (cheapest, kept - same)
            cost += sum(torch.where(count > 0, price * count / 2, 0) for price, count in fates)  # 0 × inf is no cost
        total, columns = _least_assignment(cost)
        return torch.where(self.whole, total.ceil(), total), columns  # whole costs have a whole sum


def _least_assignment(cost: Tensor) -> tuple[Tensor, Tensor]:
    """The least totals `[B]`, infinite where `inf` cannot be avoided, and their permutations `[B, n]`.

    The solver's rounding is relative to the greatest entry. No entry above a total that was reached is part of the
    optimum, so such entries are lowered and the problem is solved again, until they are near the total.
    """
    total, columns = cost.new_empty(len(cost)), torch.arange(cost.shape[1], device=cost.device).repeat(len(cost), 1)
    active = torch.arange(len(cost), device=cost.device)
    while len(active):
        solved = linear_assignment(cost, check=False)
        feasible = solved.status == AssignmentStatus.SOLVED
        columns[active[feasible]] = solved.columns[feasible]
        found = cost.gather(2, columns[active, :, None]).sum((1, 2)).where(feasible, torch.inf)
        total[active] = found
        again = (found > 0) & (cost.nan_to_num(posinf=0).amax((1, 2)) > MOST_SPREAD * found)
        active, cost = active[again], torch.minimum(cost[again], 2 * found[again, None, None])
    return total, columns


def _distinct_labels(labels: Tensor) -> Tensor:
    """`[B, K]`, each row's distinct positive values, filled up with 0. K is at least 1."""
    ordered = labels.sort(dim=1).values
    rank = (ordered.diff(dim=1, prepend=torch.zeros_like(ordered[:, :1])) > 0).cumsum(1)
    distinct = labels.new_zeros(len(labels), max(int(rank.max()), 1) + 1)
    return distinct.scatter_reduce_(1, rank, ordered, "amax")[:, 1:]
