"""networkx graphs as flat tensors, from which any batch is cut without a Python loop."""

from collections.abc import Hashable, Iterable, Sequence, Sized
from dataclasses import dataclass, fields
from typing import Any, Self

import networkx as nx
import torch
from torch import Tensor

from g2n2_ext.layout import Device


def segment_rows(ptr: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of the segments `index`, one segment after another, and the `ptr` of that selection."""
    starts = ptr[index]
    counts = ptr[index + 1] - starts
    chosen = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    shift = (starts - chosen[:-1]).repeat_interleave(counts)
    return shift + torch.arange(len(shift), device=ptr.device), chosen


def segment_owners(ptr: Tensor) -> Tensor:
    """The segment of each row."""
    return torch.repeat_interleave(ptr.diff())


def check_graph(graph: nx.Graph, name: str) -> None:
    if not isinstance(graph, nx.Graph):
        raise TypeError(f"{name} must be a networkx graph, not {type(graph).__name__}")
    if graph.is_directed():
        raise ValueError(f"{name} is a directed graph; edit distances here are between undirected graphs")
    if graph.is_multigraph():
        raise ValueError(f"{name} is a multigraph; edit distances here allow one edge between two nodes")


def name_graphs(graphs: Iterable[nx.Graph], name: str) -> list[tuple[str, nx.Graph]]:
    """Each graph with the name that errors give it."""
    if isinstance(graphs, nx.Graph):
        raise TypeError(f"{name} must be a list of graphs; put a single graph in a list")
    return [(f"{name}[{position}]", graph) for position, graph in enumerate(graphs)]


def check_same_length(gs: Sized, hs: Sized) -> None:
    if len(gs) != len(hs):
        raise ValueError(f"gs and hs must have the same length, not {len(gs)} and {len(hs)}")


def node_labels(graph: nx.Graph, key: Hashable, name: str) -> dict[Hashable, Hashable]:
    return _labels(graph.nodes(data=True), graph, "node", key, name)


def edge_labels(graph: nx.Graph, key: Hashable, name: str) -> dict[Any, Hashable]:
    return _labels((((u, v), data) for u, v, data in graph.edges(data=True)), graph, "edge", key, name)


def _labels(items: Iterable[tuple[Any, dict]], graph: nx.Graph, kind: str, key: Hashable, name: str) -> dict:
    if key is None:
        return {item: None for item, _ in items}
    defaults = graph.graph.get(f"{kind}_default", {})  # where networkx keeps GraphML's declared defaults
    labels = {}
    for item, data in items:
        if key not in data and key not in defaults:
            known = ", ".join(map(repr, data)) or "none"
            raise ValueError(f"{name}: {kind} {item!r} has no label {key!r} (its attributes: {known})")
        label = labels[item] = data[key] if key in data else defaults[key]
        if not _can_be_label(label):
            raise ValueError(f"{name}: {kind} {item!r} has the label {label!r}; labels must be hashable and not NaN")
    return labels


def _can_be_label(value: Any) -> bool:
    try:
        hash(value)
        return not isinstance(value, Tensor) and bool(value == value)  # a tensor hashes by identity
    except TypeError:
        return False


class Vocabulary:
    """Numbers the values of one attribute. It grows, unless it is given its labels. With `key=None` all are alike."""

    def __init__(self, key: Hashable, labels: Iterable[Hashable] | None = None) -> None:
        self.key, self.closed = key, labels is not None
        self.numbers = {label: number for number, label in enumerate(labels or ())}

    def encode(self, labels: Iterable[Hashable], name: str) -> list[int]:
        if not self.closed:
            return [self.numbers.setdefault(label, len(self.numbers)) for label in labels]
        try:
            return [self.numbers[label] for label in labels]
        except KeyError as error:
            seen = ", ".join(map(repr, list(self.numbers)[:30])) + (", …" if len(self.numbers) > 30 else "")
            raise ValueError(
                f"{name} has the {self.key!r} label {error.args[0]!r}, which was not seen in training (seen: {seen})"
            ) from None


@dataclass(frozen=True)
class PackedGraphs:
    """Undirected graphs, one after another. It has the fields of a PyG batch that `GNOME` reads."""

    ptr: Tensor  # [B + 1]
    x: Tensor  # [N] label numbers, or [N, D] features
    edge_ptr: Tensor  # [B + 1]
    ends: Tensor  # [E, 2], numbered within their graph; both directions, a self-loop once
    edge_attr: Tensor  # [E] label numbers, or [E, F] features

    @classmethod
    def from_networkx(cls, named: Sequence[tuple[str, nx.Graph]], nodes: Vocabulary, edges: Vocabulary) -> Self:
        ptr, edge_ptr, x = [0], [0], []
        arcs: list[int] = []
        for name, graph in named:
            check_graph(graph, name)
            x += nodes.encode(node_labels(graph, nodes.key, name).values(), name)
            place = {node: position for position, node in enumerate(graph)}
            labels = edge_labels(graph, edges.key, name)
            for (u, v), label in zip(labels, edges.encode(labels.values(), name), strict=True):
                i, j = place[u], place[v]
                arcs += (i, j, label) if i == j else (i, j, label, j, i, label)
            ptr.append(len(x))
            edge_ptr.append(len(arcs) // 3)
        table = torch.tensor(arcs, dtype=torch.long).view(-1, 3)
        return cls(torch.tensor(ptr), torch.tensor(x).long(), torch.tensor(edge_ptr), table[:, :2], table[:, 2])

    def __len__(self) -> int:
        return len(self.ptr) - 1

    @property
    def edge_index(self) -> Tensor:
        return (self.ends + self.ptr[segment_owners(self.edge_ptr), None]).T.contiguous()

    def select(self, index: Tensor) -> Self:
        nodes, ptr = segment_rows(self.ptr, index)
        edges, edge_ptr = segment_rows(self.edge_ptr, index)
        return type(self)(ptr, self.x[nodes], edge_ptr, self.ends[edges], self.edge_attr[edges])

    def to(self, device: Device) -> Self:
        return type(self)(*(getattr(self, field.name).to(device) for field in fields(self)))

    def dense_labels(self, size: int) -> tuple[Tensor, Tensor]:
        """`[B, size]` and `[B, size, size]`: each node's and edge's label number plus 1, and 0 where there is none."""
        nodes = self.x.new_zeros(len(self), size)
        nodes[torch.arange(size, device=self.x.device) < self.ptr.diff()[:, None]] = self.x + 1
        edges = self.x.new_zeros(len(self), size, size)
        edges[segment_owners(self.edge_ptr), self.ends[:, 0], self.ends[:, 1]] = self.edge_attr + 1
        return nodes, edges
