"""Graphs, costs and slow answers that the edit-distance tests share."""

import itertools
import math
import random

import networkx as nx
from hypothesis import strategies as st

from g2n2_ext.ged import EditCosts, apply_edits, edit_path
from g2n2_ext.ged.generate import molecule_like

NAMES = [0, "a", (1, 2), frozenset("xy"), -1.5]


@st.composite
def small_graphs(draw, directed):
    """Empty ones, isolated nodes, self-loops and odd names included."""
    graph = nx.DiGraph() if directed else nx.Graph()
    for node in draw(st.lists(st.sampled_from(NAMES), unique=True, max_size=4)):
        graph.add_node(node, atom=draw(st.integers(0, 2)))
    for u, v in itertools.product(graph, graph) if directed else itertools.combinations_with_replacement(graph, 2):
        if draw(st.booleans()):
            graph.add_edge(u, v, bond=draw(st.integers(0, 2)))
    return graph


small_pairs = st.booleans().flatmap(lambda directed: st.tuples(small_graphs(directed), small_graphs(directed)))
numbers = st.sampled_from([0, 0.3, 1, 2, 7, 1e6, 1e14, 1e18, 1e300, math.inf])
substitutions = numbers | st.just(lambda old, new: 1.5 * old + 0.25 * new)
any_costs = st.builds(EditCosts, numbers, numbers, substitutions, numbers, numbers, substitutions)


def brute_force(g, h, *settings):
    images = set(itertools.permutations([*h, *[None] * len(g)], len(g)))
    return min(path_cost(g, h, dict(zip(g, image, strict=True)), *settings) for image in images)


def path_cost(g, h, mapping, *settings):
    return sum(edit.cost for edit in edit_path(g, h, mapping, *settings))


def assert_path_leads_to(g, h, mapping, node_label, edge_label=None, costs=None):
    edited = apply_edits(g, edit_path(g, h, mapping, node_label, edge_label, costs), mapping, node_label, edge_label)
    assert dict(edited.nodes(data=node_label)) == dict(h.nodes(data=node_label))
    ends = tuple if g.is_directed() else frozenset
    edges = [{ends((u, v)): label for u, v, label in graph.edges(data=edge_label)} for graph in (edited, h)]
    assert edges[0] == edges[1]


def molecules(count, sizes, seed):
    rng = random.Random(seed)
    return [molecule_like(rng.choice(sizes), rng) for _ in range(count)]


def random_graph(size, density, rng, directed=False):
    graph = nx.gnp_random_graph(size, density, rng, directed)
    nx.set_node_attributes(graph, {node: rng.randrange(3) for node in graph}, "atom")
    nx.set_edge_attributes(graph, {edge: rng.randrange(3) for edge in graph.edges}, "bond")
    return graph


def shuffled(graph, seed=0):
    """A copy whose names and order say nothing."""
    order, copy = random.Random(seed).sample(list(graph), len(graph)), type(graph)()
    names = {node: f"n{place}" for place, node in enumerate(order)}
    copy.add_nodes_from((names[node], graph.nodes[node]) for node in order)
    copy.add_edges_from((names[u], names[v], data) for u, v, data in graph.edges(order, data=True))
    return copy
