import errno
import json
import os
from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
import torch

from g2n2_ext.data import split_graphs
from g2n2_ext.train import checkpoint
from g2n2_ext.train.checkpoint import Checkpoint
from g2n2_ext.train.cycles import cycle_counting
from g2n2_ext.train.loop import Observer, chosen_epoch, next_learning_rate
from g2n2_ext.train.predict import predict
from g2n2_ext.train.ranks import Ranks
from g2n2_ext.train.run import train_run
from g2n2_ext.train.settings import Settings
from tests.graph_sets import random_graphs

CPU = Ranks(torch.device("cpu"))
SMALL = Settings(layers=2, width=16, head=(8,), epochs=4, batch_size=16, learning_rate=0.01, patience=0)
SIZES = [3, 5, 1, 6, 4] * 10


class AfterEpoch(Observer):
    """Calls `action` when the run, over all its folds, has finished that many epochs."""

    def __init__(self, epochs, action):
        self.left, self.action = epochs, action

    def finished_epoch(self, fit):
        self.left -= 1
        if not self.left:
            self.action(fit)


def interrupt(fit):
    raise KeyboardInterrupt


def without_times(value):
    if isinstance(value, dict):
        return {key: without_times(item) for key, item in value.items() if key != "seconds"}
    return [without_times(item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("regression", [False, True])
@pytest.mark.parametrize("model", ["g2n2", "ppgn"])
def test_it_learns_and_the_checkpoint_gives_the_reported_scores(tmp_path, device, regression, model):
    graphs = random_graphs(SIZES * 4, regression=regression)
    metrics = train_run(graphs, replace(SMALL, model=model, epochs=8), tmp_path, Ranks(device))
    assert json.loads((tmp_path / "metrics.json").read_text())["test"] == metrics["test"]
    assert metrics["test"]["loss"] < 0.7 * metrics["constant_guess"]["loss"]
    assert metrics["valid"]["loss"] == metrics["history"][metrics["chosen_epoch"] - 1]["valid_loss"]
    values = predict(Checkpoint.load(tmp_path / "model.pt"), graphs).values
    for part, chosen in split_graphs(graphs, 0)._asdict().items():
        if regression:
            errors = values - torch.stack(list(graphs.targets.values()), 1)
            assert metrics[part]["mae"] == pytest.approx(errors[chosen].abs().mean().item(), rel=1e-4)
        else:
            right = values.argmax(1) * 2 - 1 == graphs.classes
            assert metrics[part]["accuracy"] == pytest.approx(right[chosen].double().mean().item())


@pytest.mark.parametrize("folds, stop", [(None, 2), (3, 6)])
def test_a_resumed_run_ends_where_an_unbroken_one_ends(tmp_path, device, folds, stop):
    graphs, settings, ranks = random_graphs(SIZES), replace(SMALL, folds=folds), Ranks(device)
    unbroken = train_run(graphs, settings, tmp_path / "a", ranks)
    with pytest.raises(KeyboardInterrupt):
        train_run(graphs, settings, tmp_path / "b", ranks, observer=AfterEpoch(stop, interrupt))
    last = "fold-2/model.pt" if folds else "model.pt"
    assert len(Checkpoint.load(tmp_path / "b" / last).history) == 2
    assert without_times(train_run(graphs, settings, tmp_path / "b", ranks, resume=True)) == without_times(unbroken)
    a, b = (Checkpoint.load(tmp_path / name / last) for name in "ab")
    torch.testing.assert_close((a.weights, a.trainer), (b.weights, b.trainer), rtol=0, atol=0)


def test_a_finished_run_can_be_extended(tmp_path):
    graphs = random_graphs(SIZES)
    train_run(graphs, replace(SMALL, epochs=1), tmp_path / "a", CPU)
    extended = train_run(graphs, SMALL, tmp_path / "a", CPU, resume=True)
    assert without_times(extended) == without_times(train_run(graphs, SMALL, tmp_path / "b", CPU))


def test_test_answers_do_not_affect_training(tmp_path):
    graphs = random_graphs(SIZES, regression=True)
    tested = torch.from_numpy(split_graphs(graphs, 0).test)
    other = replace(graphs, targets={name: y.index_fill(0, tested, -7) for name, y in graphs.targets.items()})
    a, b = (without_times(train_run(g, SMALL, tmp_path / name, CPU)) for g, name in ((graphs, "a"), (other, "b")))
    assert a["test"] != b["test"] and a | {"test": 0, "constant_guess": 0} == b | {"test": 0, "constant_guess": 0}


def test_fold_summary(tmp_path):
    metrics = train_run(random_graphs(SIZES), replace(SMALL, folds=4), tmp_path, CPU, max_folds=3)
    curves = np.array([[epoch["test_accuracy"] for epoch in fold["history"]] for fold in metrics["folds"]])
    honest = [curve[fold["chosen_epoch"] - 1] for curve, fold in zip(curves, metrics["folds"], strict=True)]
    looser = metrics["chosen_on_test_data"]
    assert curves.shape == (3, 4)
    assert metrics["test"]["accuracy"] == pytest.approx(np.mean(honest))
    assert metrics["test"]["accuracy_std"] == pytest.approx(np.std(honest))
    assert looser["best_epoch_of_each_fold"]["accuracy"] == pytest.approx(curves.max(1).mean())
    assert looser["best_epoch_of_mean_curve"]["accuracy"] == pytest.approx(curves.mean(0).max())


def test_nan_stops_the_run_and_keeps_the_last_good_epoch(tmp_path):
    spoil = AfterEpoch(2, lambda fit: next(fit.trainer.model.parameters()).data.fill_(torch.nan))
    with pytest.raises(ValueError, match="NaN or infinite in epoch 3"):
        train_run(random_graphs(SIZES), SMALL, tmp_path, CPU, observer=spoil)
    kept = Checkpoint.load(tmp_path / "model.pt")
    assert len(kept.history) == 2
    assert all(weight.isfinite().all() for weight in [*kept.weights.values(), *kept.trainer["weights"].values()])


def test_a_full_disk_keeps_the_earlier_checkpoint(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(checkpoint, "WRITING_SHARE", float("inf"))
    fill = AfterEpoch(2, lambda fit: monkeypatch.setattr(os, "fsync", full))
    with pytest.raises(OSError, match="No space left"):
        train_run(random_graphs(SIZES), SMALL, tmp_path, CPU, observer=fill)
    with pytest.raises(OSError, match="No space left"):
        train_run(random_graphs(SIZES), SMALL, tmp_path, CPU, overwrite=True)
    assert len(Checkpoint.load(tmp_path / "model.pt").history) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt"]


def test_an_earlier_run_is_safe(tmp_path):
    graphs, settings = random_graphs(SIZES), replace(SMALL, epochs=2)
    train_run(graphs, settings, tmp_path, CPU)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for data, changes, resume, message in [
        (graphs, {}, False, "holds an earlier run"),
        (graphs, {"seed": 1}, True, "seed 0, not 1"),
        (graphs, {"folds": 2}, True, "folds None, not 2"),
        (graphs, {"epochs": 1}, True, "already trained 2 epochs"),
        (random_graphs(SIZES, seed=1), {}, True, "other data"),
    ]:
        with pytest.raises(ValueError, match=message):
            train_run(data, replace(settings, **changes), tmp_path, CPU, resume=resume)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    train_run(graphs, replace(settings, folds=2), tmp_path, CPU, overwrite=True)
    assert sorted(path.parent.name for path in tmp_path.rglob("model.pt")) == ["fold-1", "fold-2"]


def test_choice_of_epoch_and_rate():
    history = [{"valid_loss": loss} for loss in (3, 2, 2, 5, 1, 4, 4, 4, 4)]
    assert chosen_epoch(history) == 5
    assert chosen_epoch([epoch | {"valid_accuracy": k in (0, 1, 3)} for k, epoch in enumerate(history)]) == 2
    settings = Settings(learning_rate=8, decay=0.5, patience=1)
    assert [next_learning_rate(settings, history[:k]) for k in range(10)] == [8, 8, 8, 8, 4, 4, 4, 2, 2, 1]


def test_default_task_has_the_true_counts_and_defeats_message_passing():
    graphs = cycle_counting(count=5)
    whole = nx.Graph(graphs.edge_index.T.tolist())
    assert {degree for _, degree in whole.degree} == {4} and len(whole) == 5 * 16
    for k in range(5):
        lengths = [len(cycle) for cycle in nx.simple_cycles(whole.subgraph(range(16 * k, 16 * k + 16)), 6)]
        assert [counts[k] for counts in graphs.targets.values()] == [lengths.count(n) for n in (3, 4, 5, 6)]
