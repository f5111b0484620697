from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from g2n2_ext import PairLayout, to_pairs
from g2n2_ext.data import Encoding, ResidentGraphs
from g2n2_ext.data.resident import Extent
from tests.graph_sets import random_graphs

SIZES = [3, 0, 5, 1, 7, 2, 4, 0]
EVERY = np.arange(len(SIZES))


def collate_slowly(graphs, encoding, chosen):
    x, features, parts = encoding.node_features(graphs), encoding.edge_features(graphs), []
    for graph in chosen:
        nodes = graphs.batch == graph
        edges = nodes[graphs.edge_index[0]]
        local = graphs.edge_index[:, edges] - graphs.sizes[:graph].sum()
        pairs = to_pairs(local, PairLayout.from_sizes([SIZES[graph]]), features[edges])
        parts.append((x[nodes], pairs, graphs.positions[nodes]))
    return [torch.cat(part) for part in zip(*parts, strict=True)]


@pytest.mark.parametrize("fixed", [False, True])
def test_batches_equal_to_pairs_graph_by_graph(device, fixed):
    graphs = random_graphs(SIZES, directed=True, positions=True)  # with self-loops
    graphs = replace(graphs, edge_index=graphs.edge_index.repeat(1, 2), edge_labels=graphs.edge_labels.repeat(2, 1))
    encoding = Encoding.fit(graphs, EVERY)
    data, capacity = ResidentGraphs(graphs, encoding, device), Extent(5, 40, 250, 7, 250)
    layout = PairLayout.with_capacity(*capacity[:4], device) if fixed else None

    @settings(max_examples=40, deadline=None, derandomize=True)
    @given(st.lists(st.sampled_from(range(len(SIZES))), min_size=1, max_size=5))
    def check(chosen):
        plan = data.plan([np.array(chosen)], capacity.graphs)
        batch = data.collate(plan.graphs[0], capacity if fixed else plan.extents[0], layout)
        for found, expected in zip(batch[:3], collate_slowly(graphs, encoding, chosen), strict=True):
            assert torch.equal(found[: len(expected)].cpu(), expected)
        assert batch.layout.sizes[: len(chosen)].tolist() == [SIZES[graph] for graph in chosen]
        assert not batch.pairs[batch.layout.pair_ptr[-1] :].any()

    check()


def test_scales_come_from_the_training_graphs_alone():
    graphs = random_graphs(SIZES, regression=True)
    encoding = Encoding.fit(graphs, np.array([0, 2, 4]))
    attribute = encoding.node_features(graphs)[torch.isin(graphs.batch, torch.tensor([0, 2, 4])), -1]
    for values in (attribute, *encoding.answers(graphs)[[0, 2, 4]].T):
        assert abs(values.mean()) < 1e-6 and abs(values.std(correction=0) - 1) < 1e-6
    torch.testing.assert_close(encoding.targets.restore(encoding.answers(graphs))[:, 0], graphs.targets["target_1"])
    assert Encoding.from_dict(asdict(encoding)) == encoding


def test_fewer_kinds_of_labels_are_encoded_as_in_training():
    graphs = random_graphs(SIZES)
    encoding = Encoding.fit(graphs, EVERY)
    other = replace(
        graphs, node_labels=torch.full_like(graphs.node_labels, 15), classes=torch.ones(8, dtype=torch.long)
    )
    assert encoding.node_features(other)[:, :3].unique(dim=0).tolist() == [[0, 0, 1]]
    assert encoding.answers(other).tolist() == [1] * 8


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda g: {"classes": g.classes + 2}, r"graph label\(s\) 3"),
        (lambda g: {"node_labels": None}, "node labels, but the data set has none"),
        (lambda g: {"node_attributes": g.node_attributes.repeat(1, 2)}, "node attributes, but the data set has 2"),
        (lambda g: {"positions": None}, "positions"),
        (lambda g: {"edge_index": g.edge_index[:, 1:], "edge_labels": g.edge_labels[1:]}, "directed edges"),
        (lambda g: {"edge_labels": (g.edge_index[0] < g.edge_index[1]).long()[:, None]}, "directed edges"),
    ],
)
def test_other_data_is_refused_by_name(change, message):
    graphs = random_graphs(SIZES, positions=True)
    with pytest.raises(ValueError, match=message):
        ResidentGraphs(replace(graphs, **change(graphs)), Encoding.fit(graphs, EVERY))


def test_unseen_labels_get_zeros_and_are_named():
    graphs = random_graphs(SIZES)
    encoding, labels = Encoding.fit(graphs, EVERY), graphs.node_labels.clone()
    labels[-1] = 99
    other = replace(graphs, node_labels=labels)
    assert encoding.node_features(other)[:, :3].sum(1).tolist() == [1] * (len(labels) - 1) + [0]
    assert encoding.unseen_labels(other) == {int(graphs.batch[-1]): ["node label 99"]}
    found = encoding.unseen_labels(replace(graphs, edge_labels=graphs.edge_labels * 0 + 7))
    assert found == {graph: ["edge label 7"] for graph in graphs.batch[graphs.edge_index[0]].tolist()}


def test_data_that_cannot_be_learned():
    graphs = random_graphs(SIZES)
    with pytest.raises(ValueError, match="no graph labels"):
        Encoding.fit(replace(graphs, classes=None), EVERY)
    with pytest.raises(ValueError, match="nothing to learn"):
        Encoding.fit(replace(graphs, classes=graphs.classes * 0), EVERY)
    with pytest.raises(ValueError, match="choose from target_1, target_2"):
        Encoding.fit(random_graphs(SIZES, regression=True), EVERY, ["mu"])
    with pytest.raises(ValueError, match="the limit is 1,024"):
        Encoding.fit(replace(graphs, node_labels=torch.arange(22 * 50).view(22, 50)), EVERY)
