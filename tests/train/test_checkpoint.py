import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from g2n2_ext.data import read_tu
from g2n2_ext.train.checkpoint import FORMAT, Checkpoint
from g2n2_ext.train.files import save_checkpoint
from g2n2_ext.train.predict import predict
from g2n2_ext.train.ranks import Ranks
from g2n2_ext.train.run import train_run

# A one-epoch run in format version 1, its data, and what it predicted then. These files must never be made anew.
VERSION_1 = Path(__file__).parent / "version_1"


def test_version_1_predicts_as_it_did(device):
    lines = (VERSION_1 / "predictions.csv").read_text().splitlines()[1:]
    expected = torch.tensor([[float(value) for value in line.split(",")[1:]] for line in lines], dtype=torch.float64)
    found = predict(Checkpoint.load(VERSION_1 / "model.pt"), read_tu(VERSION_1), device).values
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-5)


def test_version_1_resumes(tmp_path, device):
    earlier = Checkpoint.load(shutil.copy(VERSION_1 / "model.pt", tmp_path))
    settings = replace(earlier.settings, epochs=2)
    first, second = train_run(read_tu(VERSION_1), settings, tmp_path, Ranks(device), resume=True)["history"]
    assert first == earlier.history[0] and second["train_loss"] < first["train_loss"]


@pytest.mark.parametrize("damage", [{"settings": None}, {"encoding": {}}, {"weights": {}}])
def test_content_that_does_not_fit_is_refused(tmp_path, damage):
    save_checkpoint(tmp_path / "model.pt", FORMAT, 1, torch.load(VERSION_1 / "model.pt", weights_only=True) | damage)
    with pytest.raises(ValueError, match="damaged"):
        Checkpoint.load(tmp_path / "model.pt").model()
