"""Where the local search begins: doubly stochastic matrices that blend chance with the graphs' structure."""

import torch
from torch import Tensor

from g2n2_ext.ged.problem import EditProblems

HOPS = 4
SINKHORN_ROUNDS = 2
ANCHORS = 12
SMALL_SIZE = 12
# Starts take turns through these (weight of the structure, strength of the noise, weight of the anchors). Small
# graphs need variety most; on large ones a start without structure seldom ends well.
SMALL_BLENDS = ((0, 4, 0), (1, 4, 0))
LARGE_BLENDS = ((1, 1, 0), (1, 1, 2), (1, 2, 0), (1, 4, 0), (1, 1, 0), (1, 1, 2), (1, 2, 0.5), (0, 4, 0))


class Structure:
    """What the starts know about B pairs of graphs. Only graphs above `SMALL_SIZE` get anchors, which need `hops`."""

    def __init__(self, problems: EditProblems, dtype: torch.dtype) -> None:
        self.distance = structural_distance(problems).to(dtype)
        self.hops = [_hops(problems.g_edges), _hops(problems.h_edges)] if problems.size > SMALL_SIZE else []


def _neighbours(edges: Tensor) -> Tensor:
    """`[B, n, n]` bool, whether an edge joins two nodes in either direction."""
    return (edges > 0) | (edges.mT > 0)


def _hops(edges: Tensor) -> Tensor:
    """`[B, n, n]`, the lengths of shortest paths (Floyd–Warshall), and n where there is none."""
    size = edges.shape[1]
    hops = torch.where(_neighbours(edges), 1, size).short()
    hops.diagonal(dim1=1, dim2=2).zero_()
    for via in range(size):
        torch.minimum(hops, hops[:, via, :, None] + hops[:, via, None], out=hops)
    return hops


def structural_distance(problems: EditProblems) -> Tensor:
    """`[B, n, n]`: the distances between two nodes' one-hot labels and degrees, averaged over 0 to `HOPS` hops.

    Inner products stand for the one-hot vectors, so the work does not grow with the number of labels.
    """
    g_adjacency, h_adjacency = _neighbours(problems.g_edges).double(), _neighbours(problems.h_edges).double()
    g, h = (problems.g_nodes, (problems.g_edges > 0).sum(2)), (problems.h_nodes, (problems.h_edges > 0).sum(2))
    g_walk, h_walk = (edges / edges.sum(2, keepdim=True).clamp(min=1) for edges in (g_adjacency, h_adjacency))
    gg, hh, gh = _agreements(g, g), _agreements(h, h), _agreements(g, h)
    distance = torch.zeros_like(gh)
    for hop in range(HOPS + 1):
        if hop:
            gg, hh, gh = g_walk @ gg @ g_walk.mT, h_walk @ hh @ h_walk.mT, g_walk @ gh @ h_walk.mT
        squared = gg.diagonal(dim1=1, dim2=2)[:, :, None] + hh.diagonal(dim1=1, dim2=2)[:, None] - 2 * gh
        distance += squared.clamp(min=0).sqrt()
    return distance


def _agreements(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> Tensor:
    labels, degrees = (a[:, :, None] == b[:, None] for a, b in zip(first, second, strict=True))
    return labels.double() + degrees


class Starts:
    """A round of starts for graphs of one size.

    Every pair gets the same random numbers, drawn on the CPU, so a result depends on neither batch mates nor device.
    """

    def __init__(self, numbers: range, like: Tensor, generator: torch.Generator) -> None:
        size = like.shape[-1]
        blends = SMALL_BLENDS if size <= SMALL_SIZE else LARGE_BLENDS
        blend = like.new_tensor([blends[number % len(blends)] for number in numbers])
        self._weight, strength, self._anchor_weight = blend.T[..., None, None]
        tilt, uniform = torch.rand(2, len(numbers), size, size, generator=generator).to(like)
        self._noise = strength * uniform.clamp(min=1e-3).log()
        self._anchors = torch.rand(len(numbers), size, generator=generator).argsort()[:, :ANCHORS].to(like.device)
        # Added to the node costs in IPFP: it varies the search, and leaves no ties for a solver to break its own way.
        self.tilt = tilt * (0.3 if size <= SMALL_SIZE else 0.02)

    def matrices(self, start: Tensor, pair: Tensor, structure: Structure) -> Tensor:
        """`[M, n, n]`, for these starts `[M]` of these pairs `[M]`."""
        distance, noise = structure.distance.index_select(0, pair), self._noise.index_select(0, start)
        if structure.hops:
            anchored = self._anchor_weight[start].flatten().nonzero()[:, 0]
            distance[anchored] = self._anchor(start[anchored], pair[anchored], structure)
        matrices = noise.addcmul_(distance, self._weight[start], value=-1).clamp_(min=-40).exp_()
        for _ in range(SINKHORN_ROUNDS):
            matrices /= matrices.sum(1, keepdim=True)
            matrices /= matrices.sum(2, keepdim=True)
        return matrices

    def _anchor(self, start: Tensor, pair: Tensor, structure: Structure) -> Tensor:
        """Breaks symmetries, as of a ring: pin nodes in turn, and expect the others at equal hops from each pin."""
        (g_hops, h_hops), distance = structure.hops, structure.distance[pair]
        rows, weight = torch.arange(len(pair), device=pair.device), self._anchor_weight[start]
        for node in self._anchors[start].unbind(1):
            image = (distance[rows, node] + self.tilt[start, node]).argmin(1)
            distance += weight * (g_hops[pair, node][:, :, None] != h_hops[pair, image][:, None])
        return distance
