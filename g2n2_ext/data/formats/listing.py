"""What every parser is told, what it finds, and how that becomes a networkx graph."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import networkx as nx

Attributes = dict[Any, Any]
Edge = tuple[Any, Any, Attributes]


@dataclass(frozen=True)
class ReadOptions:
    """What a file may leave open. Each is also an option of the commands.

    Attributes:
        directed: read an edge list as directed. In a file with edges of both kinds, the undirected ones go each way.
        undirected: drop all directions. An edge and its reverse become one.
        header: whether an edge list's first row names the columns. With None, a doubtful row is refused.
        separator: what stands between an edge list's fields: "space", "tab", or any text.
        comments: whether `#` and `%` start comments in an edge list.
    """

    directed: bool = False
    undirected: bool = False
    header: bool | None = None
    separator: str | None = None
    comments: bool = True

    def __post_init__(self) -> None:
        if self.directed and self.undirected:
            raise ValueError("choose either --directed or --undirected")
        if self.separator is not None and (not self.separator or set(self.separator) & set('"\r\n')):
            raise ValueError(f"--separator must be space, tab or a text without quotes, not {self.separator!r}")


@dataclass
class Listing:
    """A graph as its file lists it."""

    directed: bool  # what holds if there are no edges
    nodes: dict[Hashable, Attributes] = field(default_factory=dict)
    arcs: list[Edge] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)  # undirected
    attributes: Attributes = field(default_factory=dict)

    def add_node(self, node: Hashable, attributes: Attributes) -> None:
        if self.nodes.setdefault(node, attributes) != attributes:
            raise ValueError(f"two different nodes have the id {node!r}")

    def add_edge(self, source: Hashable, target: Hashable, attributes: Attributes, directed: bool) -> None:
        (self.arcs if directed else self.edges).append((source, target, attributes))

    def check_ends(self) -> None:
        for source, target, _ in self.arcs + self.edges:
            for end in source, target:
                if end not in self.nodes:
                    raise ValueError(f"the edge from {source!r} to {target!r} ends at {end!r}, which is no node")

    def to_graph(self, options: ReadOptions) -> nx.Graph:
        """A multigraph only if there are parallel edges."""
        if options.undirected:
            return self._build(_merge_reverses(self.arcs + self.edges), directed=False)
        if not self.arcs:
            return self._build(self.edges, directed=self.directed and not self.edges)
        if self.edges and not options.directed:
            raise ValueError(
                f"the edge {self.arcs[0][:2]} is directed and {self.edges[0][:2]} is not: "
                "add --undirected, or --directed to have undirected edges go both ways"
            )
        reverses = [(v, u, attributes) for u, v, attributes in self.edges if u != v]
        return self._build(self.arcs + self.edges + reverses, directed=True)

    def _build(self, edges: list[Edge], directed: bool) -> nx.Graph:
        graph = self._fill(nx.DiGraph() if directed else nx.Graph(), edges)
        if graph.number_of_edges() < len(edges):
            keyless = ((u, v, None, attributes) for u, v, attributes in edges)
            graph = self._fill(nx.MultiDiGraph() if directed else nx.MultiGraph(), keyless)
        return graph

    def _fill(self, graph: nx.Graph, edges: Iterable[tuple]) -> nx.Graph:
        graph.graph.update(self.attributes)
        graph.add_nodes_from(self.nodes.items())
        graph.add_edges_from(edges)
        return graph


def _merge_reverses(edges: list[Edge]) -> list[Edge]:
    """Pair edges with reverses, equal ones first. A pair keeps the attributes on which its two edges agree."""
    waiting: defaultdict[tuple, list[int]] = defaultdict(list)
    kept = dict(enumerate(edges))
    for exact in True, False:
        unpaired = range(len(edges)) if exact else sorted(place for places in waiting.values() for place in places)
        waiting.clear()
        for place in unpaired:
            u, v, attributes = edges[place]
            label = repr(attributes) if exact else None
            if u != v and (reverses := waiting.get((v, u, label))):
                earlier = reverses.pop()
                other = edges[earlier][2]
                agreed = {key: value for key, value in (other | attributes).items() if other.get(key, value) == value}
                kept[earlier] = v, u, agreed
                del kept[place]
            else:
                waiting[u, v, label].append(place)
    return list(kept.values())
