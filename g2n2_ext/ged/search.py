"""Nearest graphs under a learned distance, without matching the query against every graph."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import networkx as nx
import torch
from torch import Tensor

from g2n2_ext.ged.learned import LearnedDistance
from g2n2_ext.ged.packed import segment_owners, segment_rows
from g2n2_ext.ops.matching import matching_cdist

FIRST_BATCH = 32


class Neighbors(NamedTuple):
    """Positions in the collection and their distances, nearest first; equal distances in the collection's order."""

    indices: Tensor
    distances: Tensor
    matched: int  # how many graphs the lower bound could not rule out


class GraphIndex:
    """A collection, embedded once. Searches equal a full scan, and skip what ‖ΣH − ΣH'‖ ≤ S rules out.

    It keeps a copy of the model, so further training does not change it.
    """

    def __init__(self, model: LearnedDistance, graphs: Iterable[nx.Graph]) -> None:
        self.model, self.p = model.precise_copy(), model.gnome.p
        self.embeddings, self.ptr = self.model.embed(graphs)
        self._sums, self._masses = self._totals(self.embeddings, self.ptr)

    def __len__(self) -> int:
        return len(self.ptr) - 1

    def nearest(self, query: nx.Graph, k: int = 1) -> Neighbors:
        """The k nearest graphs, or all if there are fewer."""
        if k < 1:
            raise ValueError(f"k must be at least 1, not {k}")
        return self._search(query, k, math.inf)

    def within(self, query: nx.Graph, radius: float) -> Neighbors:
        """Every graph at a distance of at most `radius`."""
        if not radius >= 0:
            raise ValueError(f"radius must be at least 0, not {radius}")
        return self._search(query, len(self) + 1, radius)

    def scan(self, query: nx.Graph) -> Tensor:
        """`[len(self)]`, the distance to every graph."""
        return matching_cdist(*self.model.embed([query], "query"), self.embeddings, self.ptr, p=self.p)[0]

    def _totals(self, embeddings: Tensor, ptr: Tensor) -> tuple[Tensor, Tensor]:
        """ΣH `[B, D]` and Σ‖H_i‖ `[B]`, in float64."""
        rows = torch.cat([embeddings.double(), embeddings.double().norm(self.p, dim=1, keepdim=True)], dim=1)
        totals = rows.new_zeros(len(ptr) - 1, rows.shape[1]).index_add_(0, segment_owners(ptr), rows)
        return totals[:, :-1], totals[:, -1]

    def _search(self, query: nx.Graph, k: int, radius: float) -> Neighbors:
        embedded = self.model.embed([query], "query")
        total, mass = self._totals(*embedded)
        # S is at most the two masses, and is summed from D terms in the embeddings' precision.
        margin = (self._masses + mass) * (self.embeddings.shape[1] + 2) * torch.finfo(self.embeddings.dtype).eps
        bounds, order = ((self._sums - total).norm(self.p, dim=1) - margin).sort()
        distances = self.embeddings.new_empty(0)
        while (end := int((bounds <= radius).sum())) > (done := len(distances)):
            rows, ptr = segment_rows(self.ptr, order[done : min(end, max(k, FIRST_BATCH, 2 * done))])
            distances = torch.cat([distances, matching_cdist(*embedded, self.embeddings[rows], ptr, p=self.p)[0]])
            if len(distances) >= k:
                radius = float(distances.kthvalue(k).values)
        indices, by_index = order[: len(distances)].sort()
        ranked, by_distance = distances[by_index].sort(stable=True)
        count = min(k, int((ranked.double() <= radius).sum()))
        return Neighbors(indices[by_distance[:count]], ranked[:count], len(distances))
