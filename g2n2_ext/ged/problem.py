"""Edit distance as a quadratic assignment between two graphs that are padded to one size."""

import torch
from torch import Tensor

from g2n2_ext.ged.costs import Prices
from g2n2_ext.ged.packed import PackedGraphs
from g2n2_ext.ops.assignment import linear_assignment


class EditProblems:
    """B pairs of graphs, padded to n nodes. A permutation π that sends a node to padding deletes it, and costs

        Σ_i node[i, πi]  +  deleting all of g's edges and inserting all of h's  −  ½ Σ_{i,l} saving(il → πi πl).

    Keeping an edge saves `Σ_k left[i, l, k] · right[πi, k, πl]`, where k runs over the K edge labels of g.

    Attributes:
        node: `[B, n, n]` float64, self-loops included.
        left: `[B, n, n, K]` bool, whether the edge has label k.
        right: `[B, n, K, n]` float64, the saving when an edge with label k becomes this one.
    """

    def __init__(self, gs: PackedGraphs, hs: PackedGraphs, size: int, node_prices: Prices, edge_prices: Prices) -> None:
        self.size, self.edge_prices = size, edge_prices
        self.g_nodes, self.g_edges = gs.dense_labels(size)
        self.h_nodes, self.h_edges = hs.dense_labels(size)
        g_loops, h_loops = self.g_edges.diagonal(dim1=1, dim2=2), self.h_edges.diagonal(dim1=1, dim2=2)
        self.node = node_prices(self.g_nodes[:, :, None], self.h_nodes[:, None])
        if g_loops.any() or h_loops.any():
            self.node += edge_prices(g_loops[:, :, None], h_loops[:, None])
            g_loops.zero_(), h_loops.zero_()

        kinds = _distinct_labels(self.g_edges.flatten(1))  # [B, K]
        old, new = kinds[:, None, :, None], self.h_edges[:, :, None, :]
        both = (old > 0) & (new > 0)
        self.left = (self.g_edges[..., None] == kinds[:, None, None]) & (self.g_edges[..., None] > 0)
        self.right = (edge_prices.replace - edge_prices(old, new)) * both
        self._same_label = both & (old == new)

    def cost(self, pair: Tensor, permutation: Tensor) -> Tensor:
        """`[M]` float64, the cost of the edit path of each permutation `[M, n]` in its `pair`."""
        images = self.h_edges[pair[:, None, None], permutation[:, :, None], permutation[:, None]]
        nodes = self.node[pair].gather(2, permutation[..., None])
        return nodes.sum((1, 2)) + self.edge_prices(self.g_edges[pair], images).sum((1, 2)) / 2

    def branch(self) -> tuple[Tensor, Tensor]:
        """The BRANCH lower bound `[B]` and its permutation: each node also pays half of the best fate of its edges."""
        prices = self.edge_prices
        g_degree = (self.g_edges > 0).sum(2, dtype=torch.float64)[:, :, None]
        h_degree = (self.h_edges > 0).sum(2, dtype=torch.float64)[:, None]
        kept = torch.minimum(g_degree, h_degree)
        same = torch.minimum(self.left.sum(2)[:, :, None], self._same_label.sum(3)[:, None]).sum(3)
        best_saving = (self.right * ~self._same_label).amax((1, 2, 3))[:, None, None]  # of any relabelled edge
        edges = prices.delete * (g_degree - kept) + prices.insert * (h_degree - kept)
        edges += (prices.replace - best_saving) * (kept - same)
        solved = linear_assignment(self.node + edges / 2)
        whole = (self.node.frac() == 0).flatten(1).all(1) & (self.right.frac() == 0).flatten(1).all(1)
        whole &= prices.insert.is_integer() and prices.delete.is_integer()
        return torch.where(whole, solved.total.ceil(), solved.total), solved.columns  # whole costs have a whole sum


def _distinct_labels(labels: Tensor) -> Tensor:
    """`[B, K]`, each row's distinct positive values, filled up with 0. K is at least 1."""
    ordered = labels.sort(dim=1).values
    rank = (ordered.diff(dim=1, prepend=torch.zeros_like(ordered[:, :1])) > 0).cumsum(1)
    distinct = labels.new_zeros(len(labels), max(int(rank.max()), 1) + 1)
    return distinct.scatter_reduce_(1, rank, ordered, "amax")[:, 1:]
