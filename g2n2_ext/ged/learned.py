"""GNOME on networkx graphs: a model together with the labels it knows."""

import copy
import heapq
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import networkx as nx
import numpy as np
import scipy.sparse
import torch
from torch import Tensor, nn

from g2n2_ext.data.labels import LabelKey, Vocabulary
from g2n2_ext.ged.packed import PackedGraphs, are_directed, check_same_length, name_graphs
from g2n2_ext.memory import SMALL, free_memory, shortage
from g2n2_ext.nn.gnome import GNOME
from g2n2_ext.offsets import MAX_NODES
from g2n2_ext.ops.matching import matching_cdist, matching_distance

NODE_PAIRS_A_BATCH = 2**16


class LearnedDistance(nn.Module):
    """Turns labels into features and hands them to a `GNOME`. `train.gnome` fits, saves and loads one.

    A node's features are its one-hot label and the chances that random walks of 2 to `walk_steps + 1` steps return
    to it. `options` go to `GNOME`.
    """

    def __init__(
        self,
        node_label: LabelKey = None,
        node_values: Sequence[Hashable] = (None,),
        edge_label: LabelKey = None,
        edge_values: Sequence[Hashable] = (None,),
        walk_steps: int = 11,
        **options: Any,
    ) -> None:
        super().__init__()
        self.arguments: dict[str, Any] = options | {
            "node_label": node_label,
            "node_values": list(node_values),
            "edge_label": edge_label,
            "edge_values": list(edge_values),
            "walk_steps": walk_steps,
        }
        self.nodes, self.edges = Vocabulary(node_label, node_values), Vocabulary(edge_label, edge_values)
        self.walk_steps = walk_steps
        edge_dim = None if edge_label is None else len(edge_values)
        self.gnome = GNOME(len(node_values) + walk_steps, edge_dim=edge_dim, **options)

    @classmethod
    def for_graphs(
        cls, graphs: Iterable[nx.Graph], node_label: LabelKey = None, edge_label: LabelKey = None, **options: Any
    ) -> Self:
        """An untrained model that knows the labels of these graphs."""
        nodes, edges = Vocabulary(node_label), Vocabulary(edge_label)
        PackedGraphs.from_networkx(_undirected(name_graphs(graphs, "graphs")), nodes, edges)
        return cls(node_label, list(nodes.numbers) or [None], edge_label, list(edges.numbers) or [None], **options)

    def features(self, graphs: Iterable[nx.Graph], name: str = "graphs") -> PackedGraphs:
        """The graphs as `GNOME` reads them, on its device."""
        return self._featurise(self._pack(graphs, name))

    def _pack(self, graphs: Iterable[nx.Graph], name: str) -> PackedGraphs:
        named = name_graphs(graphs, name)
        packed = PackedGraphs.from_networkx(_undirected(named), self.nodes, self.edges)
        self.check_sizes([label for label, _ in named], packed.ptr.diff().tolist())
        return packed

    def check_sizes(self, names: Sequence[str], sizes: Sequence[int], training_batch: int = 0) -> None:
        """Refuse graphs that are too large to embed, or to train on in batches of `training_batch`."""
        if not sizes:
            return
        subject = f"{names[sizes.index(max(sizes))]} has {max(sizes):,} nodes"
        if max(sizes) > MAX_NODES:
            raise ValueError(f"{subject}; the limit is {MAX_NODES:,}")
        if self.arguments.get("encoder") != "g2n2":
            return
        channels, layers = self.arguments.get("pair_channels", 16), self.arguments.get("num_layers") or 3
        floats = 32 + channels * (9 * layers if training_batch else 8)  # a pair's share of the peak, as measured
        pairs = sum(size**2 for size in heapq.nlargest(training_batch or 1, sizes))
        needed = pairs * floats * (4 if training_batch else 8)  # `embed` works in float64
        if needed > SMALL and needed > (free := free_memory(next(self.parameters()).device)):
            raise ValueError(
                f"{subject}, so the g2n2 encoder {shortage(needed, free)}: "
                "leave out the largest graphs, or train with the gin encoder"
            )

    def _featurise(self, packed: PackedGraphs) -> PackedGraphs:
        weight = next(self.parameters())
        labels = nn.functional.one_hot(packed.x, len(self.nodes.numbers) + 1)[:, :-1]  # an unknown label gets zeros
        x = torch.cat([labels, return_probabilities(packed, self.walk_steps)], dim=1)
        edge_attr = nn.functional.one_hot(packed.edge_attr, len(self.edges.numbers) + 1)[:, :-1]
        return replace(packed, x=x.to(weight.dtype), edge_attr=edge_attr.to(weight.dtype)).to(weight.device)

    def precise_copy(self) -> Self:
        """A snapshot for `embed` to use as it is."""
        return copy.deepcopy(self).double().eval()

    @torch.no_grad()
    def embed(self, graphs: Iterable[nx.Graph], name: str = "graphs") -> tuple[Tensor, Tensor]:
        """Node embeddings `[N, D]` in float32, and `ptr`, each graph's first node.

        They are computed in float64, so that batch mates and node order leave no trace and copies are at 0.
        """
        is_precise = not self.training and next(self.parameters()).dtype == torch.float64
        model = self if is_precise else self.precise_copy()
        packed = self._pack(graphs, name)
        _, counts = (packed.ptr.diff().square().cumsum(0) // NODE_PAIRS_A_BATCH).unique(return_counts=True)
        batches = map(packed.select, torch.arange(len(packed)).split(counts.tolist() or [0]))
        embeddings = torch.cat([model.gnome.embed(model._featurise(batch))[0].float() for batch in batches])
        return embeddings, packed.ptr.to(embeddings.device)

    def forward(self, gs: Sequence[nx.Graph], hs: Sequence[nx.Graph]) -> Tensor:
        """`[B]`, the predicted distance of each `gs[b]` to `hs[b]`."""
        check_same_length(gs, hs)
        return matching_distance(*self.embed(gs, "gs"), *self.embed(hs, "hs"), p=self.gnome.p)

    def cdist(self, gs: Sequence[nx.Graph], hs: Sequence[nx.Graph]) -> Tensor:
        """`[len(gs), len(hs)]`, the predicted distance of every pair."""
        return matching_cdist(*self.embed(gs, "gs"), *self.embed(hs, "hs"), p=self.gnome.p)


def _undirected(named: list[tuple[str, nx.Graph]]) -> list[tuple[str, nx.Graph]]:
    if are_directed(named):
        raise ValueError(f"{named[0][0]} is a directed graph; a learned distance is between undirected graphs")
    return named


def return_probabilities(graphs: PackedGraphs, steps: int) -> Tensor:
    """`[N, steps]` float64: the diagonals of (D⁻¹A)², (D⁻¹A)³, … A walk of one step returns by self-loops only."""
    source, target = graphs.edge_index.numpy()
    count = len(graphs.x)
    weights = 1 / np.bincount(source, minlength=count)[source]
    power = walk = scipy.sparse.csr_array((weights, (source, target)), shape=(count, count))
    returns = np.zeros((count, steps))
    for step in range(steps):
        power = power @ walk
        returns[:, step] = power.diagonal()
    return torch.from_numpy(returns)
