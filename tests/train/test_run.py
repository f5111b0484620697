import errno
import json
import os
import re
from dataclasses import replace
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import torch

from g2n2_ext.data import split_graphs
from g2n2_ext.train import checkpoint, footprint
from g2n2_ext.train import folder as folders
from g2n2_ext.train.checkpoint import Checkpoint
from g2n2_ext.train.cycles import cycle_counting
from g2n2_ext.train.loop import Observer, chosen_epoch, next_learning_rate
from g2n2_ext.train.predict import load_models, predict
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
@pytest.mark.parametrize("model", ["g2n2", "ppgn", "edge-transformer"])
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
    with pytest.raises(ValueError, match="NaN or infinite in epoch 3"):
        train_run(random_graphs(SIZES), SMALL, tmp_path, CPU, observer=AfterEpoch(2, spoil))
    kept = Checkpoint.load(tmp_path / "model.pt")
    assert len(kept.history) == 2
    assert all(weight.isfinite().all() for weight in [*kept.weights.values(), *kept.trainer["weights"].values()])


def test_a_full_disk_keeps_the_earlier_checkpoint(tmp_path, monkeypatch):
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
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "fold-1",
        "fold-2",
        "learning_curve.png",
        "metrics.json",
        "test_predictions.png",
    ]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and folders.REPLACEMENT not in path.parts)
    return {path.relative_to(folder): path.read_bytes() for path in files}


def full(descriptor):
    raise OSError(errno.ENOSPC, "No space left on device")


def spoil(fit):
    next(fit.trainer.model.parameters()).data.fill_(torch.nan)


@pytest.mark.parametrize("failure", ["NaN", "disk", "Ctrl-C"])
def test_an_overwritten_run_is_whole_until_the_new_one_ends(tmp_path, monkeypatch, failure):
    graphs, settings = random_graphs(SIZES), replace(SMALL, epochs=2, folds=3)
    train_run(graphs, settings, tmp_path, CPU)
    (tmp_path / "notes.txt").write_text("mine")
    before, new = contents(tmp_path), replace(settings, seed=1, folds=2)
    action = {"NaN": spoil, "disk": lambda fit: monkeypatch.setattr(os, "fsync", full), "Ctrl-C": interrupt}[failure]
    with pytest.raises((ValueError, OSError, KeyboardInterrupt)):
        train_run(graphs, new, tmp_path, CPU, overwrite=True, observer=AfterEpoch(3, action))
    monkeypatch.undo()
    assert contents(tmp_path) == before
    with pytest.raises(ValueError, match="unfinished replacement: add --overwrite"):
        train_run(graphs, settings, tmp_path, CPU, resume=True)
    train_run(graphs, new, tmp_path, CPU, resume=True, overwrite=True)
    files = ["learning_curve.png", "metrics.json", "notes.txt", "test_predictions.png"]
    assert sorted(os.listdir(tmp_path)) == ["fold-1", "fold-2", *files]
    assert [model.settings.seed for model in load_models(tmp_path)] == [1, 1]


def test_a_replacement_that_was_cut_short_while_moving_up_is_completed(tmp_path, monkeypatch):
    graphs, settings, rename = random_graphs(SIZES), replace(SMALL, epochs=1, folds=2), Path.replace
    train_run(graphs, settings, tmp_path, CPU)
    second = tmp_path / "fold-2/model.pt"
    monkeypatch.setattr(Path, "replace", lambda path, to: interrupt(None) if to == second else rename(path, to))
    with pytest.raises(KeyboardInterrupt):
        train_run(graphs, replace(settings, seed=1), tmp_path, CPU, overwrite=True)
    monkeypatch.undo()
    with pytest.raises(ValueError, match="different runs"):
        load_models(tmp_path)
    train_run(graphs, replace(settings, seed=1), tmp_path, CPU, resume=True)
    assert [model.settings.seed for model in load_models(tmp_path)] == [1, 1]


def test_a_second_writer_is_refused(tmp_path):
    graphs, refusals = random_graphs(SIZES), []

    def start_another(fit):
        for options in {}, {"resume": True}, {"overwrite": True}:
            with pytest.raises(ValueError, match="another command is writing") as refusal:
                train_run(graphs, replace(SMALL, seed=2), tmp_path, CPU, **options)
            refusals.append(refusal)

    train_run(graphs, SMALL, tmp_path, CPU, observer=AfterEpoch(1, start_another))
    assert len(refusals) == 3 and Checkpoint.load(tmp_path / "model.pt").settings.seed == 0


def test_runs_that_start_together_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(folders, "_numbered_folders", lambda name: {})  # each looks before any has created one
    assert [folders.new_folder("toy").name for _ in range(3)] == ["toy", "toy-2", "toy-3"]


@pytest.mark.parametrize("regression", [False, True])
def test_the_folds_are_averaged(tmp_path, regression):
    graphs = random_graphs(SIZES, regression=regression)
    train_run(graphs, replace(SMALL, epochs=1, folds=3), tmp_path, CPU)
    models = load_models(tmp_path)
    mean = predict(models, graphs)
    torch.testing.assert_close(mean.values, sum(predict(model, graphs).values for model in models) / 3)
    if regression:
        errors = mean.values - torch.stack(list(graphs.targets.values()), 1)
        assert mean.scores["mae"] == pytest.approx(errors.abs().mean().item(), rel=1e-4)


def test_what_cannot_fit_is_refused_with_a_remedy_that_helps(tmp_path, monkeypatch):
    graphs, settings = random_graphs([*SIZES, 60, 5]), replace(SMALL, epochs=1)
    monkeypatch.setattr(footprint, "free_memory", lambda device: 3 * 2**20)
    with pytest.raises(ValueError, match=r"graph 51 of toy has 60 nodes, .* needs about .* --pair-width \d") as refusal:
        train_run(graphs, settings, tmp_path, CPU)
    width = int(re.search(r"--pair-width (\d+)", str(refusal.value))[1])
    train_run(graphs, replace(settings, pair_width=width), tmp_path, CPU)

    many = random_graphs([30] * 20)
    with pytest.raises(ValueError, match="the largest batch needs about") as refusal:
        train_run(many, settings, tmp_path / "many", CPU)
    train_run(many, replace(settings, max_pairs=int(str(refusal.value).split()[-1])), tmp_path / "many", CPU)
    with pytest.raises(ValueError, match="weights needs about .* lower --width"):
        train_run(many, replace(settings, width=1024), tmp_path / "wide", CPU)
    with pytest.raises(ValueError, match="graph 2 of toy has 200 nodes, so predicting needs .* leave out the 1 graph"):
        predict(load_models(tmp_path), random_graphs([5, 200]))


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
