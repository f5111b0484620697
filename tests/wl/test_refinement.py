import itertools
import random
from collections import Counter

import networkx as nx
import pytest
import torch

from g2n2_ext import wl
from g2n2_ext.data.graph_files import read_graphs
from g2n2_ext.wl import refinement
from tests.graph_pairs import ROOK, SHRIKHANDE, cfi_pair, shuffled


def by_definition(graphs, k):
    """The papers' k-WL, word for word, with exact tuples as colours. Labels are under "x"."""

    def link(graph, u, v):
        edges = graph.get_edge_data(u, v, default={})
        edges = edges.values() if graph.is_multigraph() else [edges] * graph.has_edge(u, v)
        return u == v, graph.nodes[u].get("x"), tuple(sorted(edge.get("x", 0) for edge in edges))

    def around(index, nodes):
        graph = graphs[index]
        if k == 1:
            (u,) = nodes
            near = {v for v in nx.all_neighbors(graph, u)}
            return [Counter((link(graph, u, v), link(graph, v, u), colours[index, (v,)]) for v in near)]
        return [Counter(colours[index, (*nodes[:i], w, *nodes[i + 1 :])] for w in graph) for i in range(k)]

    colours = {
        (index, nodes): tuple(link(graph, u, v) for u in nodes for v in nodes)
        for index, graph in enumerate(graphs)
        for nodes in itertools.product(graph, repeat=k)
    }
    while True:
        table, count = {}, len(set(colours.values()))
        colours = {
            key: table.setdefault((colour, *(frozenset(seen.items()) for seen in around(*key))), len(table))
            for key, colour in colours.items()
        }
        if len(table) == count:
            break
    histograms = [tuple(sorted(c for (index, _), c in colours.items() if index == i)) for i in range(len(graphs))]
    return [list(dict.fromkeys(histograms)).index(histogram) for histogram in histograms]


def nearly_regular(kind, size, rng, labels):
    """A union of two permutations: hard for 1-WL, and with loops and parallel edges by chance."""
    graph = nx.empty_graph(size, kind)
    for label in range(2):
        graph.add_edges_from(zip(range(size), rng.sample(range(size), size), strict=True), x=label * labels)
    nx.set_node_attributes(graph, {node: labels and node == 0 and rng.random() < 0.3 for node in graph}, "x")
    return graph


@pytest.mark.parametrize("k", [1, 2, 3, 4])
@pytest.mark.parametrize("labels", [False, True])
def test_classes_follow_the_definition(device, k, labels):
    rng = random.Random(k)
    kinds = [nx.Graph, nx.DiGraph, nx.MultiGraph, nx.MultiDiGraph]
    graphs = [
        nearly_regular(kind, size, rng, labels) for kind in kinds for size in [0, 1, 2, 3, 3, 4, 4] + [4 + (k < 4)] * 2
    ]
    cycles = [nx.cycle_graph(6), nx.disjoint_union(*[nx.cycle_graph(3)] * 2)] * (k < 4)
    for graph in cycles:
        nx.set_node_attributes(graph, False, "x")
        nx.set_edge_attributes(graph, 0, "x")
    graphs += [*cycles, *map(shuffled, graphs[::3])]
    name = "x" if labels else None
    assert wl.classes(graphs, k, node_label=name, edge_label=name, device=device) == by_definition(graphs, k)


def test_plain_graphs_with_loops_and_any_names_follow_the_definition():
    graphs = [nearly_regular(nx.Graph, 5, random.Random(seed), False) for seed in range(60)]
    graphs += [nx.relabel_nodes(shuffled(graph), lambda node: (str(node), None)) for graph in graphs[:5]]
    assert wl.classes(graphs) == by_definition(graphs, 1)


def test_views_of_graphs_work():
    wheel = nx.wheel_graph(7)
    assert wl.classes([wheel.subgraph(range(1, 7)), nx.cycle_graph(6), wheel.subgraph(range(6))], 3) == [0, 0, 1]


def test_tuples_see_direction_and_edge_labels(device):
    def circulant(*steps):
        return nx.DiGraph((u, (u + step) % 7, {"x": place}) for place, step in enumerate(steps) for u in range(7))

    graphs = [circulant(1, 2), circulant(1, 5), circulant(2, 1), circulant(2, 4)]
    assert wl.classes(graphs, 2, edge_label="x", device=device) == [0, 0, 0, 0]
    assert wl.classes(graphs, 3, edge_label="x", device=device) == by_definition(graphs, 3) == [0, 1, 2, 0]
    assert wl.classes(graphs, 3, device=device) == [0, 1, 0, 0]


def test_4_wl_separates_shrikhande_from_rook_and_3_wl_does_not(device):
    assert [wl.distinguishes(SHRIKHANDE, ROOK, k, device=device) for k in (1, 2, 3, 4, 5)] == [False] * 3 + [True] * 2
    assert not wl.distinguishes(SHRIKHANDE, shuffled(SHRIKHANDE), 5, device=device)


@pytest.mark.parametrize(("clique", "first"), [(3, 3), (4, 4)])
def test_cfi_graphs_need_one_more_than_the_treewidth(clique, first):
    g, h = cfi_pair(nx.complete_graph(clique))
    assert not wl.distinguishes(g, h, first - 1)
    assert wl.distinguishes(g, h, first)


def test_graph8c(data_folder, device):
    graphs = read_graphs(data_folder / "graph6/graph8c.g6")
    assert [wl.confused_pairs(wl.classes(graphs, k, device=device)) for k in (1, 2, 3)] == [312, 312, 0]


def test_sr25(data_folder, device):
    graphs = read_graphs(data_folder / "graph6/sr251256.g6")
    assert [wl.confused_pairs(wl.classes(graphs, k, device=device)) for k in (3, 4)] == [105, 0]


def test_a_difference_that_takes_many_rounds_to_spread():
    g, h = (nx.disjoint_union(nx.path_graph(size), nx.path_graph(200 - size)) for size in (100, 99))
    assert wl.distinguishes(g, h)


def test_frequent_collisions_only_cost_rounds(monkeypatch):
    graphs = nx.graph_atlas_g()[:209]
    expected = by_definition(graphs, 1)
    monkeypatch.setattr(refinement, "_PRIME", 7)
    monkeypatch.setattr(refinement._Nodes, "miss_chance", 2 / 7)
    assert wl.classes(graphs) == expected


def test_global_random_state_is_left_alone():
    before = torch.get_rng_state()
    wl.distinguishes(ROOK, SHRIKHANDE, 3)
    assert torch.equal(torch.get_rng_state(), before)


def test_trivial_collections_and_huge_k():
    assert wl.classes([], 3) == []
    assert wl.classes([nx.Graph(), nx.Graph()], 3) == [0, 0]
    assert wl.classes(iter([nx.empty_graph(3), nx.empty_graph(3), nx.empty_graph(4)]), 10**9) == [0, 0, 1]


def test_tuples_that_would_not_fit_in_memory_are_refused(monkeypatch):
    monkeypatch.setattr("g2n2_ext.wl.refinement.free_memory", lambda device: 2**30)
    graphs = [nx.path_graph(107), *[nx.cycle_graph(107)] * 100]
    with pytest.raises(ValueError, match=r"100 graphs of 107 nodes .* graphs\[1\], needs about .* at most 1\d of them"):
        wl.classes(graphs, 4)
    stars = [nx.disjoint_union(nx.star_graph(leaves), nx.empty_graph(106 - leaves)) for leaves in range(1, 101)]
    assert wl.classes(stars, 4) == list(range(100))  # 1-WL leaves no graph that needs tuples


def test_bad_input_is_named():
    path = nx.path_graph(3)
    for k in (0, 1.5):
        with pytest.raises(ValueError, match="k must be"):
            wl.distinguishes(path, path, k)
    with pytest.raises(ValueError, match=r"200\^4 tuples; the limit is 2\^27"):
        wl.distinguishes(path, nx.empty_graph(200), 4)
    with pytest.raises(ValueError, match="node 0 has no label 'atom'"):
        wl.classes([path], node_label="atom")
    with pytest.raises(ValueError, match=r"edge \(0, 1\) has no label 'bond'"):
        wl.classes([path], edge_label="bond")
    for label, cause in (([1], "must be hashable"), (float("nan"), "not NaN")):
        with pytest.raises(ValueError, match=cause):
            wl.classes([nx.Graph([(0, 1, {"x": label})])], edge_label="x")
    with pytest.raises(TypeError, match="not one graph"):
        wl.classes(path)
