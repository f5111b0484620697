"""From networkx graphs to flat arrays, for k-WL, edit distances and grammars alike."""

from collections.abc import Iterable, Sequence
from itertools import chain, count, repeat
from operator import methodcaller
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from g2n2_ext.data.labels import Kind, Vocabulary, declared_defaults, edge_labels, node_labels, read_label

if TYPE_CHECKING:
    import networkx as nx


class GraphArrays(NamedTuple):
    """B graphs with N nodes in all, numbered graph after graph in networkx's order.

    The E arcs are sorted by source. An undirected edge is an arc each way, a self-loop is one arc, and parallel edges
    have an arc each.
    """

    sizes: np.ndarray  # [B]
    degrees: np.ndarray  # [N], the arcs that leave each node
    source: np.ndarray  # [E] int32
    target: np.ndarray  # [E] int32
    node_label: np.ndarray  # [N], numbers in the vocabulary
    edge_label: np.ndarray  # [E]

    @property
    def first_node(self) -> np.ndarray:
        """`[N]`, the first node of each node's graph."""
        return np.repeat(self.sizes.cumsum() - self.sizes, self.sizes)


def to_arrays(
    graphs: Sequence["nx.Graph"],
    nodes: Vocabulary | None = None,
    edges: Vocabulary | None = None,
    names: Sequence[str] | None = None,
) -> GraphArrays:
    """The vocabularies say which attributes are labels, and number them. Errors use the `names`."""
    # Reading the graphs takes longer than colour refinement does, so only labels get a loop in Python. `_adj` is the
    # dict of dicts that networkx's own algorithms read; its public views take twice as long.
    adjacencies = [graph._adj for graph in graphs]
    node_names = list(chain.from_iterable(adjacencies))
    neighbours: list = list(chain.from_iterable(map(methodcaller("values"), adjacencies)))
    sizes = _array(map(len, adjacencies))
    ends = sizes.cumsum()
    first = np.repeat(ends - sizes, sizes)
    spans = map(slice, (ends - sizes).tolist(), ends.tolist())
    if any(graph.is_multigraph() for graph in {type(graph): graph for graph in graphs}.values()):
        neighbours = [
            [other for other, keyed in around.items() for _ in keyed] if graph.is_multigraph() else around
            for graph in graphs
            for around in graph._adj.values()
        ]
    degrees = _array(map(len, neighbours))
    source = np.repeat(np.arange(len(node_names), dtype=np.int32), degrees)
    if node_names == (np.arange(len(node_names)) - first).tolist():
        places = chain.from_iterable(neighbours)
    else:
        places = chain.from_iterable(_places(node_names[span], neighbours[span]) for span in spans)
    target = np.fromiter(places, np.int32, len(source))
    target += np.repeat(first.astype(np.int32), degrees)
    node_label = _label_numbers(graphs, names, "node", nodes or Vocabulary(None), len(node_names))
    edge_label = _label_numbers(graphs, names, "edge", edges or Vocabulary(None), len(source))
    return GraphArrays(sizes, degrees, source, target, node_label, edge_label)


def _array(values: Iterable[int]) -> np.ndarray:
    return np.fromiter(values, np.int64)


def _places(names: list, neighbours: list) -> Iterable[int]:
    return map(dict(zip(names, count())).__getitem__, chain.from_iterable(neighbours))


def _label_numbers(
    graphs: Sequence["nx.Graph"], names: Sequence[str] | None, kind: Kind, vocabulary: Vocabulary, total: int
) -> np.ndarray:
    key = vocabulary.key
    if key is None:
        vocabulary.encode([None] * bool(total), "")
        return np.zeros(total, np.int64)
    numbers: list[int] = []
    for position, graph in enumerate(graphs):
        name = names[position] if names else f"graphs[{position}]"
        if kind == "node":
            numbers += vocabulary.encode(node_labels(graph, key, name).values(), name)
            continue
        edge_labels(graph, key, name)  # names the edge whose label is missing or unusable
        arcs = chain.from_iterable(map(methodcaller("values"), graph._adj.values()))
        if graph.is_multigraph():
            arcs = chain.from_iterable(map(methodcaller("values"), arcs))
        defaults = declared_defaults(graph, kind)
        numbers += vocabulary.encode(map(read_label, arcs, repeat(key), repeat(defaults)), name)
    return _array(numbers)
