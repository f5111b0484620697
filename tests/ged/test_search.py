import math
import random

import networkx as nx
import numpy as np
import pytest
import torch

from g2n2_ext.ged import EditCosts, EditIndex, GraphIndex, LearnedDistance, edit_distance
from g2n2_ext.ged.generate import plant_edits, training_graphs
from tests.ged.cases import random_graph

GRAPHS = training_graphs(150, random.Random(0), "label")
GRAPHS += [nx.Graph(), *GRAPHS[:5], *(plant_edits(GRAPHS[0], 0, random.Random(seed))[0] for seed in range(40))]


def small_model(**options):
    return LearnedDistance.for_graphs(GRAPHS, "label", hidden_channels=16, num_layers=2, **options)


@pytest.mark.parametrize("p", [1, 2])
def test_searches_equal_a_full_scan(p, device):
    index = GraphIndex(small_model(p=p).to(device), GRAPHS)
    for query in [GRAPHS[0], GRAPHS[7], nx.Graph(), *training_graphs(4, random.Random(1), "label")]:
        distances, order = index.scan(query).sort(stable=True)
        for k in 1, 10, 45, 1000:
            found = index.nearest(query, k)
            assert torch.equal(found.indices, order[:k]) and torch.equal(found.distances, distances[:k])
        for radius in 0, distances[3].item(), distances[60].item(), float("inf"):
            assert torch.equal(index.within(query, radius).indices, order[distances <= radius])
        assert index.nearest(query).matched < len(GRAPHS) / 2


def test_an_empty_collection_has_no_neighbours():
    assert GraphIndex(small_model(), []).nearest(GRAPHS[0]).indices.tolist() == []


def test_a_graph_is_at_exactly_zero_from_itself():
    model = small_model()
    index = GraphIndex(model, GRAPHS)
    assert not model(GRAPHS, GRAPHS).any()
    assert not model.cdist(GRAPHS[5:9], GRAPHS).diagonal(5).any()
    assert all(position in index.within(GRAPHS[position], 0).indices for position in range(20))


def test_features_are_labels_and_return_probabilities():
    graph = nx.Graph([("a", "b"), ("b", "c"), ("c", "c")])
    graph.add_node("alone")
    nx.set_node_attributes(graph, {"a": "N", "b": "C", "c": "N", "alone": "C"}, "atom")
    x = LearnedDistance("atom", ["C", "N"], walk_steps=3).features([nx.Graph(), graph]).x
    walk = np.array([[0, 1, 0, 0], [0.5, 0, 0.5, 0], [0, 0.5, 0.5, 0], [0, 0, 0, 0]])
    assert x[:, :2].argmax(1).tolist() == [1, 0, 1, 0]
    assert x[:, 2:].T.tolist() == [np.linalg.matrix_power(walk, k).diagonal().tolist() for k in (2, 3, 4)]


def test_unseen_labels_share_an_unknown_class_and_are_flagged():
    xenon, calcium = nx.Graph(), nx.Graph()
    xenon.add_node(0, label="Xe")
    calcium.add_node(0, label="Ca")
    with pytest.warns(UserWarning, match=r"graphs\[3\] .* 'Xe', which was not seen in training"):
        index = GraphIndex(small_model(), [*GRAPHS[:3], xenon])
    with pytest.warns(UserWarning, match="query.* 'Ca'"):
        found = index.nearest(calcium, 2)
    assert found.indices[0] == 3 and found.distances[0] == 0 < found.distances[1]


def test_bad_input_is_named():
    model = small_model()
    index = GraphIndex(model, GRAPHS[:3])
    for call, message in [
        (lambda: index.nearest(nx.path_graph(1)), "no label 'label'"),
        (lambda: index.nearest(nx.DiGraph()), "directed"),
        (lambda: index.nearest(GRAPHS[0], 0), "k must"),
        (lambda: index.within(GRAPHS[0], float("nan")), "radius must"),
        (lambda: model(GRAPHS[:2], GRAPHS[:3]), "same length"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize(
    "costs",
    [
        EditCosts(),
        EditCosts(0.5, 2, 3, 0.25, 1.5, 0.75),
        EditCosts(node_substitute=lambda old, new: abs(old - new) / 2, edge_insert=0),
        EditCosts(node_substitute=math.inf, edge_delete=math.inf),
    ],
)
def test_true_neighbours_equal_a_full_scan(costs, directed):
    rng = random.Random(0)
    graphs = [random_graph(rng.randrange(9), 0.25, rng, directed) for _ in range(90)]
    graphs[7].add_edges_from([(0, 0, {"bond": 1})] if graphs[7] else [])
    index, unseen = EditIndex(graphs, "atom", "bond", costs), random_graph(5, 0.3, rng, directed)
    unseen.nodes[0]["atom"] = 7
    for query in graphs[7], unseen, type(unseen)():
        scan = edit_distance([query] * len(graphs), graphs, "atom", "bond", costs, exact=True)
        distances, order = scan.upper.sort(stable=True)
        for k in 1, 6, 100:
            found = index.nearest(query, k)
            assert found.indices.equal(order[:k]) and found.distances.equal(distances[:k]) and not len(found.undecided)
        for radius in 0, distances[12].item():
            assert index.within(query, radius).indices.equal(order[distances <= radius])


def test_counts_rule_out_most_graphs():
    assert EditIndex(GRAPHS, "label").nearest(GRAPHS[7]).matched < len(GRAPHS) / 2
    assert EditIndex([]).nearest(nx.DiGraph()).indices.tolist() == []


def test_a_radius_is_met_despite_rounding():
    index = EditIndex([nx.path_graph(2)], costs=EditCosts(node_insert=0.1, edge_insert=0.2))
    assert index.within(nx.path_graph(1), 0.3).indices.tolist() == [0]


def test_graphs_that_met_the_time_limit_are_named():
    query, far = (nx.random_regular_graph(3, 40, seed) for seed in range(2))
    found = EditIndex([far, nx.Graph(), query]).nearest(query, 2, time_limit=0.01)
    assert found.indices.tolist() == [2, 0] and found.undecided.tolist() == [0]


def test_bad_input_to_a_true_search_is_named():
    index = EditIndex([nx.empty_graph(2049)], names=["large.g6"])
    for call, message in [
        (lambda: index.nearest(nx.DiGraph()), "query is a directed graph, but large.g6 is undirected"),
        (lambda: index.nearest(nx.Graph()), "large.g6 needs a matching of 2,049 nodes"),
        (lambda: index.nearest(nx.Graph(), 0), "k must"),
        (lambda: index.within(nx.Graph(), math.nan), "radius must"),
        (lambda: EditIndex([], names=["a"]), "1 names for 0 graphs"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
