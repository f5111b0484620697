"""Pairs of packed graphs, cut into batches of one padded size."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple, Self

import networkx as nx
import torch
from torch import Tensor

from g2n2_ext.data.labels import LabelKey, Vocabulary
from g2n2_ext.ged.costs import EditCosts, Prices
from g2n2_ext.ged.packed import PackedGraphs, are_directed, segment_owners
from g2n2_ext.ged.problem import EditProblems

MAX_SIZE = 2048
MAX_ENTRIES = 2**24  # size² × the edge labels of the graph that has fewer, in one pair
BLOCK_ENTRIES = {"cpu": 2**19, "cuda": 2**23}


class GraphSet(NamedTuple):
    """Graphs with all that an edit distance needs of them."""

    packed: PackedGraphs
    node_names: list[list[Hashable]]
    node_labels: list[Hashable]  # by their numbers in `packed`
    edge_labels: list[Hashable]
    directed: bool

    @classmethod
    def read(cls, named: Sequence[tuple[str, nx.Graph]], node_label: LabelKey, edge_label: LabelKey) -> Self:
        """Labels are numbered in the order of their text, so that the order of the graphs leaves no trace."""
        directed, nodes, edges = are_directed(named), Vocabulary(node_label), Vocabulary(edge_label)
        packed = PackedGraphs.from_networkx(named, nodes, edges)
        node_labels, edge_labels = sorted(nodes.numbers, key=repr), sorted(edges.numbers, key=repr)
        node_rank, edge_rank = (
            torch.tensor([vocabulary.numbers[label] for label in labels], dtype=torch.long).argsort()
            for vocabulary, labels in ((nodes, node_labels), (edges, edge_labels))
        )
        packed = replace(packed, x=node_rank[packed.x], edge_attr=edge_rank[packed.edge_attr])
        return cls(packed, [list(graph) for _, graph in named], node_labels, edge_labels, directed)

    def followed_by(self, other: Self) -> Self:
        """Our labels keep their numbers."""
        nodes, edges = Vocabulary(None), Vocabulary(None)
        nodes.encode(self.node_labels, ""), edges.encode(self.edge_labels, "")
        node_number = torch.tensor(nodes.encode(other.node_labels, ""), dtype=torch.long)
        edge_number = torch.tensor(edges.encode(other.edge_labels, ""), dtype=torch.long)
        added = replace(other.packed, x=node_number[other.packed.x], edge_attr=edge_number[other.packed.edge_attr])
        names = self.node_names + other.node_names
        return type(self)(self.packed.followed_by(added), names, [*nodes.numbers], [*edges.numbers], other.directed)


class Pairs:
    """Graph `first[b]` against graph `second[b]`.

    Each pair is solved in an order that depends on its graphs alone, so that swapping them changes nothing.

    Attributes:
        g, h: `[B]`, the graphs in that order.
        swapped: `[B]` bool, whether g is the second graph.
        sizes: `[B]`, to which both are padded.
    """

    def __init__(
        self, graphs: GraphSet, first: Tensor, second: Tensor, costs: EditCosts, names: Sequence[str] | None = None
    ) -> None:
        self.graphs, self._names = graphs, names
        self._prices = Prices(costs, "node", graphs.node_labels), Prices(costs, "edge", graphs.edge_labels)
        used, places = torch.stack([first, second]).unique(return_inverse=True)
        packed = graphs.packed.select(used)
        edge_labels = _edge_label_counts(packed)
        rank = _ranks(packed, edge_labels, [graphs.node_names[graph] for graph in used.tolist()])[places]
        self.swapped = rank[0] > rank[1]
        self.g, self.h = first.where(~self.swapped, second), second.where(~self.swapped, first)
        self._channels = edge_labels[places].amin(0)
        self.sizes = self._padded_sizes(first, second)

    def __len__(self) -> int:
        return len(self.g)

    def name(self, pair: int) -> str:
        """What errors call a pair."""
        return self._names[pair] if self._names else f"pair {pair}"

    def batches(self, pairs: Tensor, device: torch.device) -> Iterator[tuple[Tensor, EditProblems]]:
        """These pairs as problems of one size at a time, the smallest first."""
        entries = BLOCK_ENTRIES.get(device.type, BLOCK_ENTRIES["cpu"])
        for batch in _split(pairs, 2 * self.sizes + self.swapped, self.sizes.square() * self._channels, entries):
            gs, hs = (self.graphs.packed.select(side[batch]).to(device) for side in (self.g, self.h))
            nodes, edges = (prices.reversed() if self.swapped[batch[0]] else prices for prices in self._prices)
            yield batch, EditProblems(gs, hs, int(self.sizes[batch[0]]), nodes, edges, self.graphs.directed)

    def match_names(self, batch: Tensor) -> Tensor:
        """`[M, n]`, the permutations that keep shared names: right for two versions of one graph."""
        names, size, permutations = self.graphs.node_names, int(self.sizes[batch[0]]), []
        for g, h in zip(self.g[batch].tolist(), self.h[batch].tolist(), strict=True):
            shared = list(map(dict(zip(names[h], range(size), strict=False)).get, names[g]))
            free = iter(sorted(set(range(size)).difference(shared)))
            permutations.append(list(chain([next(free) if place is None else place for place in shared], free)))
        return torch.tensor(permutations)

    def mappings(self, batch: Tensor, permutations: Tensor) -> Iterator[dict[Hashable, Hashable | None]]:
        """Where the nodes of each pair's first graph go."""
        first, second, names = self.g[batch], self.h[batch], self.graphs.node_names
        if self.swapped[batch[0]]:
            first, second, permutations = second, first, permutations.argsort(1)
        for g, h, images in zip(first.tolist(), second.tolist(), permutations.tolist(), strict=True):
            targets = names[h] + [None] * (len(images) - len(names[h]))
            yield {node: targets[image] for node, image in zip(names[g], images, strict=False)}

    def _padded_sizes(self, first: Tensor, second: Tensor) -> Tensor:
        """The larger graph's size, unless deleting a node and inserting another beats a substitution: then the sum."""
        packed, prices = self.graphs.packed, self._prices[0]
        g_sizes, h_sizes = packed.ptr.diff()[first], packed.ptr.diff()[second]
        sizes = torch.maximum(g_sizes, h_sizes).clamp(min=1)
        self._check_limits(sizes)
        if callable(prices.substitute) or prices.substitute > prices.replace:
            for batch in list(_split(torch.arange(len(sizes)), sizes, sizes.square(), BLOCK_ENTRIES["cpu"])):
                old, new = (
                    packed.select(side[batch]).dense_labels(int(sizes[batch[0]]))[0] for side in (first, second)
                )
                dear = batch[prices(old[:, :, None], new[:, None]).amax((1, 2)) > prices.replace]
                sizes[dear] = g_sizes[dear] + h_sizes[dear]
            self._check_limits(sizes)
        return sizes

    def _check_limits(self, sizes: Tensor) -> None:
        for pair in ((sizes > MAX_SIZE) | (sizes.square() * self._channels > MAX_ENTRIES)).nonzero()[:1, 0].tolist():
            size, labels = int(sizes[pair]), int(self._channels[pair])
            if size > MAX_SIZE:
                raise ValueError(f"{self.name(pair)} needs a matching of {size:,} nodes; the limit is {MAX_SIZE:,}")
            raise ValueError(
                f"{self.name(pair)} has {size:,} nodes and {labels:,} different edge labels; "
                f"the limit for nodes² × edge labels is {MAX_ENTRIES:,}"
            )


def _edge_label_counts(packed: PackedGraphs) -> Tensor:
    """`[B]`, at least 1."""
    labels = int(packed.edge_attr.max()) + 1 if len(packed.edge_attr) else 1
    owners = (segment_owners(packed.edge_ptr) * labels + packed.edge_attr).unique() // labels
    return owners.bincount(minlength=len(packed)).clamp(min=1)


def _ranks(packed: PackedGraphs, edge_labels: Tensor, node_names: list[list[Hashable]]) -> Tensor:
    """`[B]`, an order of graphs by their content. Fewer edge labels come first, since the work grows with g's."""
    nodes, edges, counts = packed.ptr.tolist(), packed.edge_ptr.tolist(), edge_labels.tolist()
    x, ends, edge_attr = packed.x.tolist(), packed.ends.flatten().tolist(), packed.edge_attr.tolist()

    def content(graph: int) -> tuple:
        (first, last), (first_edge, last_edge) = nodes[graph : graph + 2], edges[graph : graph + 2]
        structure = last - first, ends[2 * first_edge : 2 * last_edge]
        return counts[graph], structure, x[first:last], edge_attr[first_edge:last_edge], repr(node_names[graph])

    return torch.tensor(sorted(range(len(packed)), key=content), dtype=torch.long).argsort()


def _split(pairs: Tensor, kinds: Tensor, entries: Tensor, most_entries: int) -> Iterator[Tensor]:
    """Batches of pairs of one kind, with about `most_entries` matrix entries each."""
    for kind in kinds[pairs].unique().tolist():
        alike = pairs[kinds[pairs] == kind]
        yield from alike.split(max(1, most_entries // int(entries[alike].max())))
