import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from g2n2_ext.data import read_tu
from g2n2_ext.train.checkpoint import FORMAT, VERSION, Checkpoint
from g2n2_ext.train.checkpoint_file import save_checkpoint
from g2n2_ext.train.folder import earlier_checkpoints
from g2n2_ext.train.loop import Observer
from g2n2_ext.train.predict import predict
from g2n2_ext.train.ranks import Ranks
from g2n2_ext.train.run import train_run
from g2n2_ext.train.settings import Settings
from tests.graph_sets import random_graphs

# Each folder has a one-epoch run in that format version, and what it predicted then. The first also holds their data.
# These files must never be made anew.
STORED = Path(__file__).parent
VERSION_1 = STORED / "version_1"
every_version = pytest.mark.parametrize("version", range(1, VERSION + 1))


@every_version
def test_a_stored_checkpoint_predicts_as_it_did(version, device):
    folder = STORED / f"version_{version}"
    assert torch.load(folder / "model.pt", weights_only=True)["version"] == version
    lines = (folder / "predictions.csv").read_text().splitlines()[1:]
    expected = torch.tensor([[float(value) for value in line.split(",")[1:]] for line in lines], dtype=torch.float64)
    found = predict(Checkpoint.load(folder / "model.pt"), read_tu(VERSION_1), device).values
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-5)


@every_version
def test_a_stored_checkpoint_resumes(version, tmp_path, device):
    earlier = Checkpoint.load(shutil.copy(STORED / f"version_{version}" / "model.pt", tmp_path))
    assert earlier.settings.rotate_validation == (version > 1)
    settings = replace(earlier.settings, epochs=2)
    first, second = train_run(read_tu(VERSION_1), settings, tmp_path, Ranks(device), resume=True)["history"]
    assert first == earlier.history[0] and second["train_loss"] < first["train_loss"]


def test_a_version_1_cross_validation_resumes_on_its_own_splits(tmp_path):
    graphs, ranks, splits = random_graphs([3, 4] * 20), Ranks(torch.device("cpu")), []
    settings = Settings(layers=1, width=2, head=(), epochs=1, folds=10, rotate_validation=False)
    train_run(graphs, settings, tmp_path, ranks, max_folds=2)
    for path in earlier_checkpoints(tmp_path):
        saved = torch.load(path, weights_only=True)
        del saved["settings"]["rotate_validation"]
        torch.save(saved | {"version": 1}, path)

    class Recorder(Observer):
        def started(self, fit):
            splits.append(fit.task.split)

    settings = replace(Checkpoint.load(path).settings, epochs=2)
    train_run(graphs, settings, tmp_path, ranks, resume=True, max_folds=3, observer=Recorder())
    assert len(splits) == 3 and all(split.valid.tolist() == splits[0].valid.tolist() for split in splits)


@pytest.mark.parametrize("damage", [{"settings": None}, {"encoding": {}}, {"weights": {}}])
def test_content_that_does_not_fit_is_refused(tmp_path, damage):
    save_checkpoint(tmp_path / "model.pt", FORMAT, 1, torch.load(VERSION_1 / "model.pt", weights_only=True) | damage)
    with pytest.raises(ValueError, match="damaged"):
        Checkpoint.load(tmp_path / "model.pt").model()
