import zipfile
from fractions import Fraction

import pytest
import torch

from g2n2_ext.files import save_figure
from g2n2_ext.train.checkpoint_file import load_checkpoint, save_checkpoint
from g2n2_ext.train.plots import learning_curve


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "model.pt"
    save_checkpoint(path, "toy", 1, {"weight": torch.arange(1000.0)})
    return path


def test_round_trip(saved):
    assert torch.equal(load_checkpoint(saved, "toy", 2)["weight"], torch.arange(1000.0))
    assert torch.load(saved, weights_only=True)["version"] == 1


@pytest.mark.parametrize("length", [0, 3, 100, -1])
def test_truncated(saved, length):
    saved.write_bytes(saved.read_bytes()[:length])
    with pytest.raises(ValueError, match="truncated"):
        load_checkpoint(saved, "toy", 1)


def test_a_changed_weight_is_noticed(saved):
    saved.write_bytes(saved.read_bytes().replace(torch.tensor([500.0, 501.0]).numpy().tobytes(), bytes(8)))
    with pytest.raises(ValueError, match="damaged"):
        load_checkpoint(saved, "toy", 1)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_text("some text"),
        lambda path: torch.save({"weight": torch.ones(1)}, path),
        lambda path: torch.save(torch.ones(2), path),
        lambda path: torch.save({"format": "toy", "version": 1, "object": Fraction(1, 2)}, path),
        lambda path: save_checkpoint(path, "other", 1, {}),
        lambda path: zipfile.ZipFile(path, "w").close(),
    ],
)
def test_foreign(saved, write):
    write(saved)
    with pytest.raises(ValueError, match="not a toy checkpoint"):
        load_checkpoint(saved, "toy", 1)


def test_newer(saved):
    save_checkpoint(saved, "toy", 2, {})
    with pytest.raises(ValueError, match="newer format version 2"):
        load_checkpoint(saved, "toy", 1)


def test_a_title_is_not_read_as_mathematics(tmp_path):
    save_figure(learning_curve(r"$\nonsense{$", {"loss": {"train": [1.0, 0.01]}}, 2), tmp_path / "curve.png")
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
