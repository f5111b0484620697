import csv
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from g2n2_ext import cli
from g2n2_ext.grammar import PRESETS, load_grammar
from g2n2_ext.train.checkpoint import Checkpoint
from g2n2_ext.train.trainer import Trainer
from tests.graph_sets import LOOPBACK, random_graphs, write_tu

SMALL = ["--layers", "1", "--width", "4", "--head", "8", "--device", "cpu"]
ENVIRONMENT = {"PYTHONPATH": str(Path(cli.__file__).parents[2]), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": LOOPBACK}


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def test_train_then_predict(g2n2):
    error, printed = g2n2("train", "toy", "--epochs", 2, "--out", "[red]run", *SMALL)
    assert error is None and "epoch 2/2" in printed and "saved in [red]run" in printed
    assert "node labels (3 kinds, one-hot), node attributes (1, standardised), edge labels (2 kinds" in printed
    assert sorted(os.listdir("[red]run")) == ["learning_curve.png", "metrics.json", "model.pt", "test_predictions.png"]

    error, printed = g2n2("predict", "[red]run/model.pt", "toy")
    rows, truth = list(csv.DictReader(printed.splitlines())), Path("toy/toy_graph_labels.txt").read_text().split()
    parts = [metrics("[red]run")[part] for part in ("train", "valid", "test")]
    right = sum(row["class"] == label for row, label in zip(rows, truth, strict=True))
    assert right == round(sum(part["accuracy"] * part["graphs"] for part in parts))

    Path("toy/toy_graph_labels.txt").unlink()
    assert g2n2("predict", "[red]run", "toy", "--out", "p.csv") == (None, "")
    assert Path("p.csv").read_text() == printed
    assert "p.csv exists" in g2n2("predict", "[red]run", "toy", "--out", "p.csv")[0]


def test_names_default_folders_and_resuming_with_the_saved_settings(g2n2):
    write_tu(random_graphs([4] * 12, regression=True, directed=True), Path("root/toy/raw"))
    Path("toy").rename("elsewhere")
    for _ in range(2):
        error, printed = g2n2("train", "toy", "--data-root", "root", "--epochs", 1, "--target", "target_2", *SMALL)
        assert error is None and "inputs  directed edges" in printed
    assert g2n2("train", "toy", "--data-root", "root", "--epochs", 2, "--resume")[0] is None
    assert [len(metrics(folder)["history"]) for folder in ("runs/toy", "runs/toy-2")] == [1, 2]
    assert metrics("runs/toy-2")["data"]["targets"] == ["target_2"]


def test_without_out_every_run_takes_a_new_folder(g2n2):
    assert g2n2("train", "toy", "--epochs", 1, *SMALL)[0] is None
    before = Path("runs/toy/model.pt").read_bytes()
    assert "only 40 graphs" in g2n2("train", "toy", "--folds", 41)[0]
    assert g2n2("train", "toy", "--epochs", 1, "--overwrite", "--folds", 2, *SMALL)[0] is None
    assert sorted(os.listdir("runs")) == ["toy", "toy-2"] and Path("runs/toy/model.pt").read_bytes() == before
    assert len(g2n2("predict", "runs/toy-2", "toy")[1].splitlines()) == 41


def test_molecules_need_no_targets_and_target_names_stay_text(g2n2):
    molecules = {
        "num_atoms": np.full(8, 2),
        "num_bonds": np.full(8, 1),
        "z": np.tile([1, 8], 8),
        "pos": np.random.default_rng(0).normal(size=(16, 3)),
        "bonds": np.tile([0, 1], (8, 1)),
        "bond_type": np.zeros(8, int),
    }
    np.savez("new.npz", **molecules)
    np.savez("known.npz", **molecules, y=np.arange(24.0).reshape(8, 3), target_names=["=1+1", "\x1b[2J", "mu"])
    error, printed = g2n2("train", "known.npz", "--epochs", 1, *SMALL)
    assert error is None and "\x1b" not in printed + g2n2("train", "known.npz", "--target", "gap")[0]
    header, *rows = csv.reader(g2n2("predict", "runs/known", "new.npz")[1].splitlines())
    assert header == ["graph", "'=1+1", "'\\x1b[2J'", "mu"] and len(rows) == 8
    assert "no graph labels or graph attributes to learn" in g2n2("train", "new.npz")[0]
    Path("link.csv").symlink_to("real.csv")
    assert g2n2("predict", "runs/known", "new.npz", "--out", "link.csv")[0] is None
    assert Path("link.csv").is_symlink() and Path("real.csv").read_text().startswith("graph,")


@pytest.mark.parametrize("preset", PRESETS)
def test_a_grammar_travels_in_the_checkpoint(g2n2, preset):
    Path("mine.grammar").write_text(load_grammar(preset).to_text(), encoding="utf-8")
    assert g2n2("train", "toy", "--grammar", "mine.grammar", "--epochs", 1, *SMALL)[0] is None
    Path("mine.grammar").unlink()
    assert g2n2("train", "toy", "--resume", "--epochs", 2)[0] is None
    assert len(g2n2("predict", "runs/toy", "toy")[1].splitlines()) == 41
    assert Checkpoint.load("runs/toy/model.pt").model().grammar.sides == load_grammar(preset).sides


def test_default_task(g2n2):
    assert g2n2("train", "--epochs", 1, "--batch-size", 200, *SMALL)[0] is None
    assert metrics("runs/cycles")["test"]["mae"] > 0 and "mae_6-cycles" in metrics("runs/cycles")["test"]


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["train", "missing.zip"], "no file or folder 'missing.zip'"),
        (["train", "toy/toy_A.txt"], "neither a folder nor an intact zip"),
        (["train", "toy", "--model", "gcn"], "model must be one of"),
        (["train", "toy", "--model", "edge-transformer", "--width", "12"], "do not divide"),
        (["train", "toy", "--model", "ppgn", "--grammar", "gcn"], "give either"),
        (["train", "toy", "--grammar", "L3"], "reduce the grammar first"),
        (["train", "toy", "--grammar", "missing.grammar"], "missing.grammar"),
        (["train", "toy", "--epochs", "0"], "epochs must be at least 1"),
        (["train", "toy", "--width", "100000"], "width must be from 1 to"),
        (["train", "toy", "--learning-rate", "nan"], "learning rate"),
        (["train", "toy", "--head", "wide"], "--head must list widths"),
        (["train", "toy", "--device", "cuda:99"], "no device 'cuda:99'"),
        (["train", "toy", "--folds", "41"], "only 40 graphs"),
        (["train", "toy", "--target", "mu"], "no target 'mu'"),
        (["train", "toy", "--resume", "--overwrite"], "either"),
        (["train", "toy", "--out", "toy/toy_A.txt"], "toy_A.txt"),
        (["train", "toy", "--learning-rate", "1e30", "--batch-size", "4", *SMALL], "NaN"),
        (["predict", "missing.pt", "toy"], "missing.pt"),
        (["predict", "toy/toy_A.txt", "toy"], "not a g2n2 train checkpoint"),
    ],
)
def test_bad_input_gets_one_line(g2n2, arguments, message):
    error, _ = g2n2(*arguments)
    assert message in error and "\n" not in error
    assert not list(Path().rglob("model.pt"))


def test_ctrl_c_and_lack_of_memory_say_what_to_do(g2n2, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "update", interrupt)
    error, printed = g2n2("train", "toy", "--out", "run", *SMALL)
    assert error and "--resume --out run" in printed
    monkeypatch.setattr(Trainer, "update", lambda *arguments: torch.empty(2**60, dtype=torch.uint8))
    assert "out of memory: lower --max-pairs" in g2n2("train", "toy", *SMALL)[0]


def test_resume_after_a_kill(g2n2):
    arguments = ["train", "toy", "--batch-size", "8", *SMALL]
    command = [sys.executable, "-m", "g2n2_ext", *arguments, "--out", "killed", "--epochs", "100000"]
    with subprocess.Popen(command, env=os.environ | ENVIRONMENT, stdout=subprocess.DEVNULL) as process:
        while not Path("killed/model.pt").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    epochs, threads = len(Checkpoint.load("killed/model.pt").history) + 2, torch.get_num_threads()
    torch.set_num_threads(1)  # as in the killed process: sums are split by thread
    try:
        assert "resuming after epoch" in g2n2(*arguments, "--out", "killed", "--epochs", epochs, "--resume")[1]
        assert g2n2(*arguments, "--out", "unbroken", "--epochs", epochs)[0] is None
    finally:
        torch.set_num_threads(threads)
    resumed, unbroken = (Checkpoint.load(f"{name}/model.pt") for name in ("killed", "unbroken"))
    torch.testing.assert_close((resumed.weights, resumed.trainer), (unbroken.weights, unbroken.trainer), rtol=0, atol=0)


def test_torchrun(g2n2):
    arguments = ["train", "toy", "--epochs", "2", "--max-pairs", "40", *SMALL]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, *launcher, *rendezvous, "-m", "g2n2_ext", *arguments, "--out", "two"]
    done = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("2 processes") == 1
    g2n2(*arguments, "--out", "one")
    assert metrics("two")["test"] == pytest.approx(metrics("one")["test"], rel=1e-4)
