"""networkx graphs as flat tensors, from which any batch is cut without a Python loop."""

from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, fields
from typing import Self

import networkx as nx
import numpy as np
import torch
from torch import Tensor

from g2n2_ext.data.conversion import to_arrays
from g2n2_ext.data.labels import Vocabulary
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
    if graph.is_multigraph():
        raise ValueError(f"{name} is a multigraph; edit distances here allow one edge between two nodes")


def are_directed(named: Sequence[tuple[str, nx.Graph]]) -> bool:
    """Checks graphs that will be compared, which must be all directed or all undirected."""
    examples: dict[bool, str] = {}
    for name, graph in named:
        check_graph(graph, name)
        examples.setdefault(graph.is_directed(), name)
    if len(examples) > 1:
        raise ValueError(f"{examples[True]} is a directed graph, but {examples[False]} is undirected")
    return True in examples


def name_graphs(graphs: Iterable[nx.Graph], name: str) -> list[tuple[str, nx.Graph]]:
    """Each graph with the name that errors give it."""
    if isinstance(graphs, nx.Graph):
        raise TypeError(f"{name} must be a list of graphs; put a single graph in a list")
    return [(f"{name}[{position}]", graph) for position, graph in enumerate(graphs)]


def check_same_length(gs: Sized, hs: Sized) -> None:
    if len(gs) != len(hs):
        raise ValueError(f"gs and hs must have the same length, not {len(gs)} and {len(hs)}")


@dataclass(frozen=True)
class PackedGraphs:
    """Graphs, one after another. It has the fields of a PyG batch that `GNOME` reads."""

    ptr: Tensor  # [B + 1]
    x: Tensor  # [N] label numbers, or [N, D] features
    edge_ptr: Tensor  # [B + 1]
    ends: Tensor  # [E, 2], numbered within their graph; an undirected edge both ways, a self-loop once
    edge_attr: Tensor  # [E] label numbers, or [E, F] features

    @classmethod
    def from_networkx(cls, named: Sequence[tuple[str, nx.Graph]], nodes: Vocabulary, edges: Vocabulary) -> Self:
        for name, graph in named:
            check_graph(graph, name)
        arrays = to_arrays([graph for _, graph in named], nodes, edges, [name for name, _ in named])
        ptr = np.concatenate([[0], arrays.sizes.cumsum()])
        ends = np.stack([arrays.source, arrays.target], 1) - arrays.first_node[arrays.source, None]
        parts = ptr, arrays.node_label, arrays.source.searchsorted(ptr), ends, arrays.edge_label
        return cls(*map(torch.from_numpy, parts))

    def __len__(self) -> int:
        return len(self.ptr) - 1

    @property
    def edge_index(self) -> Tensor:
        return (self.ends + self.ptr[segment_owners(self.edge_ptr), None]).T.contiguous()

    def select(self, index: Tensor) -> Self:
        nodes, ptr = segment_rows(self.ptr, index)
        edges, edge_ptr = segment_rows(self.edge_ptr, index)
        return type(self)(ptr, self.x[nodes], edge_ptr, self.ends[edges], self.edge_attr[edges])

    def followed_by(self, other: Self) -> Self:
        return type(self)(
            torch.cat([self.ptr, other.ptr[1:] + self.ptr[-1]]),
            torch.cat([self.x, other.x]),
            torch.cat([self.edge_ptr, other.edge_ptr[1:] + self.edge_ptr[-1]]),
            torch.cat([self.ends, other.ends]),
            torch.cat([self.edge_attr, other.edge_attr]),
        )

    def to(self, device: Device) -> Self:
        return type(self)(*(getattr(self, field.name).to(device) for field in fields(self)))

    def dense_labels(self, size: int) -> tuple[Tensor, Tensor]:
        """`[B, size]` and `[B, size, size]`: each node's and edge's label number plus 1, and 0 where there is none."""
        nodes = self.x.new_zeros(len(self), size)
        nodes[torch.arange(size, device=self.x.device) < self.ptr.diff()[:, None]] = self.x + 1
        edges = self.x.new_zeros(len(self), size, size)
        edges[segment_owners(self.edge_ptr), self.ends[:, 0], self.ends[:, 1]] = self.edge_attr + 1
        return nodes, edges
