"""Graphs that are hard to tell apart."""

import itertools
import random

import networkx as nx

ROOK = nx.convert_node_labels_to_integers(nx.cartesian_product(nx.complete_graph(4), nx.complete_graph(4)))
SHRIKHANDE = nx.Graph(
    (4 * a + b, 4 * ((a + x) % 4) + (b + y) % 4)
    for a in range(4)
    for b in range(4)
    for x, y in ((0, 1), (1, 0), (1, 1))
)
HEXAGON = nx.cycle_graph(6)
TRIANGLES = nx.disjoint_union(nx.cycle_graph(3), nx.cycle_graph(3))


def shuffled(graph, seed=0):
    """The same graph with its nodes in another order."""
    copy = type(graph)()
    copy.add_nodes_from(random.Random(seed).sample(list(graph.nodes(data=True)), len(graph)))
    copy.add_edges_from(graph.edges(data=True))
    return copy


def cfi_pair(base):
    """Cai, Fürer and Immerman's two graphs over a connected base graph."""
    pair = []
    for twisted in (None, next(iter(base.edges))):
        graph = nx.Graph()
        for node in base:
            for bits in itertools.product((0, 1), repeat=base.degree[node]):
                if sum(bits) % 2 == 0:
                    for other, bit in zip(base[node], bits, strict=True):
                        graph.add_edge((node, bits), (frozenset((node, other)), bit ^ ((node, other) == twisted)))
        pair.append(graph)
    return pair
