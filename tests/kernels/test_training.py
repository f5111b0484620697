"""`g2n2 train` through the Triton kernels."""

import pytest
import torch
from typer.testing import CliRunner

from g2n2_ext import use_backend
from g2n2_ext.cli import app

pytest.importorskip("triton")
STEPS = 4


class Enough(Exception):
    pass


@pytest.mark.parametrize("model", ["g2n2", "ppgn"])
def test_the_first_steps_on_mutag_have_the_losses_of_the_cpu_kernels(model, data_folder, tmp_path, monkeypatch):
    backward, losses = torch.Tensor.backward, []

    def record(loss):
        losses.append(loss.item())
        if len(losses) % STEPS == 0:
            raise Enough
        backward(loss)

    def train(device):
        options = f"--model {model} --layers 2 --width 4 --head 8 --batch-size 2 --learning-rate 0.05 --device {device}"
        command = [
            "train",
            str(data_folder / "tu/MUTAG.zip"),
            "--out",
            str(tmp_path / str(len(losses))),
            *options.split(),
        ]
        with pytest.raises(Enough):
            CliRunner().invoke(app, command, catch_exceptions=False)

    monkeypatch.setattr(torch.Tensor, "backward", record)
    train("cpu")
    with use_backend("triton"):
        train("cuda" if torch.cuda.is_available() else "cpu")
    assert losses[STEPS:] == pytest.approx(losses[:STEPS], rel=1e-4)
    assert len(set(losses[:STEPS])) == STEPS
