"""From networkx graphs to arrays of node and edge types, which all the graphs share."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, count, repeat
from operator import methodcaller
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    import networkx as nx


class TypedGraphs(NamedTuple):
    """Graph after graph. A node's type covers its label, loops and degree. Two adjacent nodes have an edge each way,
    whose type covers the labels and numbers of the edges between them, in each direction."""

    sizes: Tensor  # [B]
    node_type: Tensor  # [N]
    source: Tensor  # [E] int32
    target: Tensor  # [E] int32
    edge_type: Tensor  # [E]


def typed_graphs(
    graphs: Sequence["nx.Graph"], node_label: Hashable | None, edge_label: Hashable | None, device: Any
) -> TypedGraphs:
    # Reading the graphs takes longer than refining them, so nothing here loops over nodes or edges in Python.
    kinds = {type(graph): graph for graph in graphs}.values()
    plain = edge_label is None and not any(graph.is_directed() or graph.is_multigraph() for graph in kinds)
    # `_adj` is the dict of dicts that networkx's own algorithms read. Its public views take twice as long.
    adjacencies = [graph._adj if plain else _links(graph, edge_label) for graph in graphs]
    names = list(chain.from_iterable(adjacencies))
    neighbours = list(chain.from_iterable(map(methodcaller("values"), adjacencies)))
    sizes, degrees = _array(map(len, adjacencies)), _array(map(len, neighbours))
    ends = sizes.cumsum()
    first = np.repeat(ends - sizes, sizes)
    source = np.repeat(np.arange(len(names), dtype=np.int32), degrees)
    if names == (np.arange(len(names)) - first).tolist():
        places = chain.from_iterable(neighbours)
    else:
        spans = map(slice, (ends - sizes).tolist(), ends.tolist())
        places = chain.from_iterable(_places(names[span], neighbours[span]) for span in spans)
    target = np.fromiter(places, np.int32, len(source))
    target += np.repeat(first.astype(np.int32), degrees)
    edge_type = (
        np.zeros(len(source), np.int64) if plain else _numbered(chain.from_iterable(map(dict.values, neighbours)))
    )

    node_type = np.zeros_like(degrees)
    if node_label is not None:
        owners = chain.from_iterable(repeat(graph.nodes, len(graph)) for graph in graphs)
        labels = (_label(data[node], node_label, "node", node) for data, node in zip(owners, names, strict=True))
        node_type = _numbered(labels)
    if (loop := source == target).any():
        node_type[source[loop]] += (edge_type[loop] + 1) * len(node_type)
        node_type = np.unique(node_type, return_inverse=True)[1]
        source, target, edge_type = source[~loop], target[~loop], edge_type[~loop]
    # The first round would find the degrees, at the price of a sort.
    node_type = (
        np.unique(node_type * (len(names) + 1) + degrees, return_inverse=True)[1] if node_type.any() else degrees
    )
    return TypedGraphs(
        *(torch.as_tensor(array, device=device) for array in (sizes, node_type, source, target, edge_type))
    )


def _array(values: Iterable[int]) -> np.ndarray:
    return np.fromiter(values, np.int64)


def _numbered(values: Iterable[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = defaultdict(count().__next__)
    return _array(map(numbers.__getitem__, values))


def _places(names: list, neighbours: list) -> Iterable[int]:
    return map(dict(zip(names, count())).__getitem__, chain.from_iterable(neighbours))


def _label(data: dict, name: Hashable, kind: str, owner: Any) -> Hashable:
    if name not in data:
        raise ValueError(f"{kind} {owner!r} has no label {name!r}")
    label = data[name]
    try:
        hash(label)
    except TypeError:
        raise ValueError(
            f"the label {name!r} of {kind} {owner!r} is a {type(label).__name__}, which is not hashable"
        ) from None
    if isinstance(label, Tensor) or label != label:  # equal tensors hash differently, and NaN equals nothing
        raise ValueError(f"the label {name!r} of {kind} {owner!r} is {label!r}, which cannot be compared")
    return label


def _links(graph: "nx.Graph", edge_label: Hashable | None) -> dict[Any, dict[Any, Hashable]]:
    """For each two adjacent nodes, the multisets of labels going out and coming in."""
    labels: defaultdict[tuple, Counter] = defaultdict(Counter)
    for u, v, data in graph.edges(data=True):
        label = None if edge_label is None else _label(data, edge_label, "edge", (u, v))
        labels[u, v][label] += 1
        if not graph.is_directed() and u != v:
            labels[v, u][label] += 1
    links: dict[Any, dict[Any, Hashable]] = {node: {} for node in graph}
    for (u, v), out in labels.items():
        both = frozenset(out.items()), frozenset(labels.get((v, u), Counter()).items())
        links[u][v], links[v][u] = both, both[::-1]
    return links
