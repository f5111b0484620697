import copy
import random

import networkx as nx
import numpy as np
import pytest
import scipy.stats
import torch

from g2n2_ext.ged import LearnedDistance
from g2n2_ext.ged.generate import training_graphs
from g2n2_ext.train.checkpoint_file import save_checkpoint
from g2n2_ext.train.gnome import GnomeSettings, GnomeTrainer, all_distances, load_model, save_model, score
from g2n2_ext.train.muon import BatchedMuon

GRAPHS = training_graphs(70, random.Random(0), "atom")
SMALL = {"hidden_channels": 16, "num_layers": 2, "out_channels": 16, "head_channels": 32}


@pytest.fixture(scope="module")
def distances():
    return all_distances(GRAPHS, node_label="atom", starts=8)


def small_model(**options):
    return LearnedDistance.for_graphs(GRAPHS, "atom", **SMALL, **options)


@pytest.mark.parametrize("encoder, p, optimizer", [("gin", 2, "adamw"), ("gin", 1, "muon"), ("g2n2", 1, "muon")])
def test_training_gives_a_pseudo_metric_that_generalises(encoder, p, optimizer, distances, device):
    model = small_model(encoder=encoder, p=p).to(device)
    settings = GnomeSettings(steps=150, batch_size=24, learning_rate=1e-2, optimizer=optimizer, swap_rare_labels=True)
    GnomeTrainer(model, GRAPHS[10:], distances[10:, 10:], settings).run()
    predicted = model.cdist(GRAPHS, GRAPHS)
    assert score(predicted[:10], distances[:10])["rmse"] < 0.25 * distances[:10].std()
    assert not predicted.diagonal().any()
    torch.testing.assert_close(predicted, predicted.T)
    assert (predicted[:, None] <= (predicted[:, :, None] + predicted[None]) * (1 + 1e-5)).all()


def test_a_step_follows_the_gradient_of_the_known_pairs(distances, monkeypatch):
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *_, **__: None)
    model, truth = small_model().double(), distances[:6, :6].double()
    truth[0, 1] = truth[1, 0] = torch.nan
    twin = copy.deepcopy(model)
    loss = GnomeTrainer(model, GRAPHS[:6], truth, GnomeSettings()).step()
    first, second = torch.triu_indices(6, 6, 1)[:, 1:]
    expected = (twin.gnome.cdist(twin.features(GRAPHS[:6])) - truth)[first, second].square().mean()
    expected.backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close([2 * w.grad for w in model.parameters()], [w.grad for w in twin.parameters()])


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_muon_moves_along_the_gradients_singular_vectors(shape):
    weights = [torch.zeros(shape), torch.zeros(4, 4), torch.zeros(shape)]
    for weight, scale in zip(weights, [1e-3, 1, 1e3], strict=True):
        weight.grad = scale * torch.randn_like(weight)
    BatchedMuon(weights, 1 / (0.2 * 24**0.5), 0).step()
    for weight in weights[::2]:
        left, _, right = torch.linalg.svd(weight.grad, full_matrices=False)
        values = -left.T @ weight @ right.T
        torch.testing.assert_close(values, values.diagonal().diag(), atol=1e-4, rtol=0)
        assert ((values.diagonal() - 1).abs() < 0.35).all()


def test_scores():
    true = torch.tensor([[0.0, 1, 1, 5], [4, 3, 2, 1]])
    predicted = torch.tensor([[0.0, 3, 1, 5], [0, 3, 2, 1]])
    spearman = np.mean([scipy.stats.spearmanr(*rows).statistic for rows in zip(predicted, true, strict=True)])
    expected = {"rmse": (20 / 8) ** 0.5, "mae": 6 / 8, "spearman": spearman, "precision_at_2": 3 / 4}
    assert score(predicted, true, k=2) == pytest.approx(expected)


@pytest.mark.parametrize(
    "matrix, message",
    [
        (torch.ones(2, 2), r"shape \[3, 3\]"),
        (-torch.ones(3, 3), "at least 0"),
        (torch.ones(3, 3).triu(), "symmetric"),
        (torch.full((3, 3), torch.nan), "at least one pair"),
    ],
)
def test_bad_distances_are_named(matrix, message):
    with pytest.raises(ValueError, match=message):
        GnomeTrainer(small_model(), GRAPHS[:3], matrix, GnomeSettings())


@pytest.mark.parametrize("encoder", ["gin", "g2n2"])
def test_a_saved_model_gives_the_same_distances(encoder, tmp_path):
    graphs = [nx.path_graph(3), nx.cycle_graph(4)]
    for graph in graphs:
        nx.set_node_attributes(graph, {node: np.int64(node % 2) for node in graph}, "atom")
        nx.set_edge_attributes(graph, {edge: (edge[0], "x") for edge in graph.edges}, "bond")
    model = LearnedDistance.for_graphs(graphs, "atom", "bond", encoder=encoder, p=1, **SMALL)
    save_model(model, tmp_path / "model.pt")
    assert torch.equal(load_model(tmp_path / "model.pt").cdist(graphs, graphs), model.cdist(graphs, graphs))


def test_a_model_that_could_not_be_loaded_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match="cannot save a frozenset"):
        save_model(LearnedDistance("atom", [frozenset()], **SMALL), tmp_path / "model.pt")
    assert not list(tmp_path.iterdir())


def test_a_damaged_model_is_named(tmp_path):
    save_checkpoint(tmp_path / "model.pt", "GNOME", 1, {"arguments": SMALL, "weights": {}})
    with pytest.raises(ValueError, match="damaged"):
        load_model(tmp_path / "model.pt")
