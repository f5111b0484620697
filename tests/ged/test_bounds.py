import itertools
import math
import random

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from scipy.optimize import linear_sum_assignment

from g2n2_ext.ged import EditCosts, apply_edits, edit_distance, edit_path
from g2n2_ext.ged.benchmark_data import load_benchmark
from g2n2_ext.ged.generate import plant_edits
from tests.ged.cases import (
    any_costs,
    assert_path_leads_to,
    brute_force,
    molecules,
    path_cost,
    random_graph,
    shuffled,
    small_pairs,
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(small_pairs, any_costs)
def test_bounds_enclose_the_distance_and_the_path_is_real(pair, costs):
    g, h = pair
    result = edit_distance([g], [h], "atom", "bond", costs)
    exact = brute_force(g, h, "atom", "bond", costs)
    assert result.lower.item() <= exact * (1 + 1e-14)
    assert result.upper.item() == pytest.approx(exact, rel=1e-14)
    assert path_cost(g, h, result.mappings[0], "atom", "bond", costs) == pytest.approx(exact, rel=1e-14)
    assert_path_leads_to(g, h, result.mappings[0], "atom", "bond", costs)


@pytest.mark.parametrize("huge", [1e6, 1e13, 1e18, 1e300, math.inf])
def test_a_huge_cost_hides_no_small_one(huge):
    rng, costs = random.Random(0), EditCosts(edge_delete=huge, edge_substitute=100, node_substitute=25)
    graphs = [nx.complete_graph(4) for _ in range(80)]
    for graph in graphs:
        nx.set_node_attributes(graph, {node: rng.randrange(3) for node in graph}, "atom")
        nx.set_edge_attributes(graph, {edge: rng.randrange(3) for edge in graph.edges}, "bond")
    gs, hs = graphs[::2], graphs[1::2]
    exact = [
        min(path_cost(g, h, dict(enumerate(image)), "atom", "bond", costs) for image in itertools.permutations(h))
        for g, h in zip(gs, hs, strict=True)
    ]
    assert 250 in exact
    for options in {"starts": 4}, {"starts": 0, "exact": True}:
        result = edit_distance(gs, hs, "atom", "bond", costs, **options)
        assert (result.lower <= torch.tensor(exact)).all() and result.upper.tolist() == exact


def test_inf_forbids_an_edit():
    path, ring, costs = nx.path_graph(12), nx.cycle_graph(12), EditCosts(edge_delete=math.inf)
    scrambled = plant_edits(ring, 0, random.Random(0))[0]
    result = edit_distance([path, ring], [scrambled, path], costs=costs)
    assert result.lower.tolist() == result.upper.tolist() == [1, math.inf]


@pytest.mark.parametrize("costs", [EditCosts(), EditCosts(2, 0.5, 1.5, 0.75, 3, 1)])
def test_agrees_with_networkx(costs, device):
    """networkx can miss the optimum once a substitution costs as much as deleting and inserting."""
    rng, gs, hs = random.Random(0), molecules(6, [3, 4, 5], 1), molecules(6, [3, 4, 5], 2)
    for graph in gs + hs:
        nx.set_edge_attributes(graph, {edge: rng.choice("-=#") for edge in graph.edges}, "bond")
    prices = {
        "node_subst_cost": lambda a, b: costs.node_substitute * (a != b),
        "node_del_cost": lambda _: costs.node_delete,
        "node_ins_cost": lambda _: costs.node_insert,
        "edge_subst_cost": lambda a, b: costs.edge_substitute * (a != b),
        "edge_del_cost": lambda _: costs.edge_delete,
        "edge_ins_cost": lambda _: costs.edge_insert,
    }
    exact = [nx.graph_edit_distance(g, h, **prices) for g, h in zip(gs, hs, strict=True)]
    assert edit_distance(gs, hs, "label", "bond", costs, device=device).upper.tolist() == exact


def test_lower_bound_is_at_least_branch(device):
    gs, hs = molecules(40, range(1, 15), 3), molecules(40, range(1, 15), 4)
    for g, h, lower in zip(gs, hs, edit_distance(gs, hs, "label", starts=0, device=device).lower, strict=True):
        ours, theirs = ([(graph.nodes[n]["label"], graph.degree[n]) for n in graph] for graph in (g, h))
        ours, theirs = ours + [(None, 0)] * len(h), theirs + [(None, 0)] * len(g)
        cost = np.array([[(a != b) + abs(d - e) / 2 for b, e in theirs] for a, d in ours])
        assert lower == np.ceil(cost[linear_sum_assignment(cost)].sum())


@pytest.mark.parametrize("name", ["AIDS700nef", "LINUX"])
def test_published_distances(name, data_folder, device):
    data, rng = load_benchmark(data_folder / "ged" / f"{name}.npz"), random.Random(0)
    first, second = rng.choices(data.test, k=2000), rng.choices(data.train, k=2000)
    result = edit_distance(data.pick(first), data.pick(second), data.node_label, device=device)
    exact = data.distances[first, second]
    assert (result.lower <= exact).all() and (exact <= result.upper).all()
    assert (result.upper == exact).double().mean() >= 0.995


@pytest.mark.parametrize("size, edits, count, label", [(50, 4, 8, "label"), (50, 4, 4, None), (200, 12, 1, "label")])
def test_planted_edits_are_found(size, edits, count, label, device):
    rng, gs = random.Random(0), molecules(count, [size], 5)
    hs, truths = zip(*(plant_edits(g, edits, rng) for g in gs), strict=True)
    result = edit_distance(gs, hs, label, device=device)
    planted = [path_cost(*pair, label) for pair in zip(gs, hs, truths, strict=True)]
    assert result.upper.sum() <= 1.25 * sum(planted)
    assert (result.lower <= torch.tensor(planted)).all()
    assert result.upper.tolist() == [path_cost(*pair, label) for pair in zip(gs, hs, result.mappings, strict=True)]


def rings(*sizes):
    return nx.disjoint_union_all(map(nx.cycle_graph, sizes))


def rook_and_shrikhande():
    """Both are strongly regular (16, 6, 2, 2), so one pinned node does not tell them apart."""
    steps = [(0, 1), (1, 0), (1, 1)]
    cells = itertools.product(range(4), range(4), steps)
    shrikhande = nx.Graph(((x, y), ((x + dx) % 4, (y + dy) % 4)) for x, y, (dx, dy) in cells)
    return nx.cartesian_product(nx.complete_graph(4), nx.complete_graph(4)), shrikhande


def cai_furer_immerman(base):
    """Each edge becomes a pair of nodes, and each node a gadget that lets an even number of its pairs swap."""
    graph = nx.Graph()
    for node, bits in itertools.product(base, [(0, 0, 0), (0, 1, 1), (1, 0, 1), (1, 1, 0)]):
        graph.add_edges_from(
            ((node, bits), (frozenset((node, other)), bit)) for other, bit in zip(base[node], bits, strict=True)
        )
    return graph


def with_loops(graph):
    graph.add_edges_from((node, node) for node in list(graph)[::7])
    return graph


SYMMETRIC = {
    "Tutte": nx.tutte_graph(),
    "cubic": nx.random_regular_graph(3, 100, seed=0),
    "4-regular": nx.random_regular_graph(4, 75, seed=0),
    "rings": rings(3, 3, 6, 4, 4, 8, 5, 5, 10, 12, 6, 7),
    "long ring": nx.cycle_graph(300),
    "ring with loops": with_loops(nx.cycle_graph(50)),
    "tree": nx.balanced_tree(2, 6),
    "hypercube": nx.hypercube_graph(6),
    "strongly regular parts": nx.disjoint_union_all(rook_and_shrikhande() * 3),
    "their complement": nx.complement(nx.disjoint_union_all(rook_and_shrikhande() * 3)),
    "joined by a hub": nx.complement(
        nx.disjoint_union(nx.complement(nx.disjoint_union_all(rook_and_shrikhande() * 3)), nx.empty_graph(1))
    ),
    "Cai-Fürer-Immerman": cai_furer_immerman(nx.random_regular_graph(3, 16, seed=0)),
    "Paley tournament": nx.paley_graph(43),
    "directed rings": nx.disjoint_union_all(nx.cycle_graph(size, nx.DiGraph) for size in (3, 6, 9, 9, 18)),
}


@pytest.mark.parametrize("name", SYMMETRIC)
def test_shuffled_symmetric_graphs_are_at_zero(name, device):
    g, hs = SYMMETRIC[name], [shuffled(SYMMETRIC[name], seed) for seed in range(3)]
    result = edit_distance([g] * 3, hs, starts=0, device=device)
    assert not result.upper.any() and not edit_path(g, hs[0], result.mappings[0])


def test_strongly_regular_graphs_are_at_zero_from_themselves_alone(data_folder):
    gs = nx.read_graph6(data_folder / "graph6" / "sr251256.g6")
    assert not edit_distance(gs, map(shuffled, gs)).upper.any()
    assert edit_distance(gs[:3], gs[1:4], starts=0).upper.all()


def test_labels_decide_among_symmetries():
    g = nx.cycle_graph(40)
    nx.set_edge_attributes(g, {edge: sum(edge) % 8 == 1 for edge in g.edges}, "bond")
    nx.set_node_attributes(g, {node: node % 10 == 3 for node in g}, "atom")
    assert edit_distance([g], [shuffled(g)], "atom", "bond", starts=0).upper == 0


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("starts", [0, 2])
def test_swapping_the_graphs_changes_nothing(directed, starts):
    rng = random.Random(0)
    gs, hs = ([random_graph(rng.choice([19, 20]), 0.2, rng, directed) for _ in range(8)] for _ in range(2))
    forward = EditCosts(1, 2, lambda old, new: 1 + old / 2, 0.5, 3, lambda old, new: new / 4)
    backward = EditCosts(2, 1, lambda old, new: 1 + new / 2, 3, 0.5, lambda old, new: old / 4)
    for costs, reverse in (None, None), (forward, backward):
        there = edit_distance(gs, hs, "atom", "bond", costs, starts=starts)
        back = edit_distance(hs, gs, "atom", "bond", reverse, starts=starts)
        assert there.lower.equal(back.lower) and there.upper.equal(back.upper) and (there.lower < there.upper).any()
        for ours, theirs in zip(there.mappings, back.mappings, strict=True):
            assert all(image is None or theirs[image] == node for node, image in ours.items())


def test_the_local_search_follows_directions(device, monkeypatch):
    monkeypatch.setattr("g2n2_ext.ged.stages.MOST_VARIABLES", 0)
    rng = random.Random(0)
    gs = [random_graph(30, 0.1, rng, directed=True) for _ in range(4)]
    hs = [shuffled(g) for g in gs]
    for h in hs:
        h.remove_edges_from(rng.sample(list(h.edges), 3))
    assert edit_distance(gs, hs, device=device).upper.tolist() == [3] * 4


def test_an_edge_and_its_reverse_differ():
    into, through = nx.DiGraph([(0, 1), (2, 1)]), nx.DiGraph([(0, 1), (1, 2)])
    result = edit_distance([into], [through])
    assert result.lower == result.upper == 2


def test_a_label_of_several_attributes():
    g, h = nx.Graph([("a", "b", {"kind": "road", "lanes": 1})]), nx.Graph([(0, 1, {"kind": "road", "lanes": 2})])
    nx.set_node_attributes(g, {"a": {"x": 0, "y": 0}, "b": {"x": 9, "y": 9}})
    nx.set_node_attributes(h, {0: {"x": 9, "y": 9.5}, 1: {"x": 0.75, "y": 1}})
    labels, costs = (["x", "y"], ["kind", "lanes"]), EditCosts(node_substitute=math.dist)
    result = edit_distance([g], [h], *labels, costs)
    assert result.lower == result.upper == 1.25 + 0.5 + 1 and result.mappings == [{"a": 1, "b": 0}]
    edits = edit_path(g, h, result.mappings[0], *labels, costs)
    assert nx.utils.graphs_equal(apply_edits(g, edits, result.mappings[0], *labels), h)


def test_two_versions_of_a_graph_are_matched_by_name():
    g = nx.random_regular_graph(3, 100, seed=0)
    h = nx.Graph(sorted(g.edges, reverse=True)[1:])
    assert edit_distance([g, g], [g, h], starts=0).upper.tolist() == [0, 1]


def test_a_result_repeats_whatever_its_batch_mates():
    gs, hs = molecules(12, [9, 10, 26], 6), molecules(12, [8, 24], 7)
    state = torch.get_rng_state()
    together = edit_distance(gs, hs, "label", starts=8)
    assert together.mappings == [
        edit_distance([g], [h], "label", starts=8).mappings[0] for g, h in zip(gs, hs, strict=True)
    ]
    assert together.mappings != edit_distance(gs, hs, "label", starts=8, seed=1).mappings
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.cuda
def test_gpu_agrees_with_cpu():
    gs, hs = molecules(300, range(11), 8), molecules(300, range(11), 9)
    cpu, gpu = (edit_distance(gs, hs, "label", device=device) for device in ("cpu", "cuda"))
    assert torch.equal(cpu.lower, gpu.lower) and torch.equal(cpu.upper, gpu.upper)


def test_no_pairs_and_empty_graphs(device):
    assert edit_distance([], [], device=device).mappings == []
    empty, path = nx.Graph(), nx.path_graph(2)
    result = edit_distance([empty, empty, path], [empty, path, empty], device=device)
    assert result.lower.tolist() == result.upper.tolist() == [0, 3, 3]
    assert result.mappings == [{}, {}, {0: None, 1: None}]


def test_graphml_defaults_are_labels():
    g = nx.parse_graphml(
        """<graphml xmlns="http://graphml.graphdrawing.org/xmlns">
        <key id="k" for="node" attr.name="atom" attr.type="string"><default>C</default></key>
        <graph edgedefault="undirected"><node id="a"/><node id="b"><data key="k">N</data></node></graph></graphml>"""
    )
    h = nx.Graph()
    h.add_nodes_from([(0, {"atom": "N"}), (1, {"atom": "C"})])
    assert edit_distance([g], [h], "atom").mappings == [{"a": 1, "b": 0}]


def labelled(label):
    graph = nx.Graph()
    graph.add_node("v", atom=label)
    return graph


def many_edge_labels():
    return nx.Graph((node, node + 1, {"bond": node}) for node in range(400))


@pytest.mark.parametrize(
    "gs, hs, options, message",
    [
        ([nx.Graph()], [], {}, "same length, not 1 and 0"),
        ([nx.DiGraph()], [nx.Graph()], {}, r"gs\[0\] is a directed graph"),
        ([nx.Graph()], [nx.MultiGraph()], {}, r"hs\[0\] is a multigraph"),
        (nx.Graph(), nx.Graph(), {}, "list of graphs"),
        ([1], [2], {}, "networkx graph, not int"),
        ([labelled(1)], [nx.path_graph(1)], {"node_label": "atom"}, r"hs\[0\]: node 0 has no label 'atom'"),
        ([nx.path_graph(2)], [nx.Graph()], {"edge_label": "bond"}, r"edge \(0, 1\) has no label 'bond'"),
        ([labelled([1])], [labelled(1)], {"node_label": "atom"}, "hashable"),
        ([labelled(([1],))], [labelled(1)], {"node_label": "atom"}, "hashable"),
        ([labelled(float("nan"))], [labelled(1)], {"node_label": "atom"}, "not NaN"),
        ([nx.empty_graph(2049)], [nx.Graph()], {}, "limit is 2,048"),
        ([many_edge_labels()], [many_edge_labels()], {"edge_label": "bond"}, "400 different edge labels"),
        ([], [], {"starts": -1}, "starts"),
        ([], [], {"time_limit": -1}, "time_limit must be at least 0"),
        ([], [], {"threshold": math.nan}, "threshold must be at least 0"),
        ([labelled(1)], [labelled(1)], {"node_label": ["atom", "x"]}, "node 'v' has no label 'x'"),
        ([labelled(math.nan)], [labelled(1)], {"node_label": ["atom"]}, "not NaN"),
        (
            [labelled(1)],
            [labelled(2)],
            {"node_label": "atom", "costs": EditCosts(node_substitute=lambda old, new: old - new)},
            r"node_substitute\(1, 2\) must be at least 0",
        ),
    ],
)
def test_bad_input_is_named(gs, hs, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        edit_distance(gs, hs, **options)


@pytest.mark.parametrize("cost", [-1, -math.inf, float("nan"), "1", min])
def test_bad_costs_are_named(cost):
    with pytest.raises((ValueError, TypeError), match="edge_insert"):
        EditCosts(edge_insert=cost)


@pytest.mark.parametrize("mapping", [{0: 0}, {0: 0, 1: 0}, {0: 0, 1: 5}])
def test_a_bad_mapping_is_refused(mapping):
    with pytest.raises(ValueError, match="mapping must send"):
        edit_path(nx.path_graph(2), nx.path_graph(2), mapping)
