"""A checkpoint's answers for a data set."""

import csv
import io
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from g2n2_ext.data import Encoding, Graphs, ResidentGraphs
from g2n2_ext.train.checkpoint import Checkpoint
from g2n2_ext.train.evaluation import model_outputs, score
from g2n2_ext.train.ranks import Ranks


@dataclass(frozen=True)
class Predictions:
    encoding: Encoding
    values: Tensor  # [G, classes] probabilities, or [G, targets] in the targets' units
    scores: dict[str, float] | None  # if the data set has the answers

    def to_csv(self) -> str:
        """A row per graph, counting from 1 as TU files do. Classes are the data set's own labels."""
        classes = self.encoding.classes
        names = ["class", *(f"probability_{label}" for label in classes)] if classes else self.encoding.target_names
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(["graph", *names])
        for graph, row in enumerate(self.values.tolist(), 1):
            label = [classes[row.index(max(row))]] if classes else []
            writer.writerow([graph, *label, *(f"{value:.9g}" for value in row)])
        return text.getvalue()


def predict(checkpoint: Checkpoint, graphs: Graphs, device: torch.device | str = "cpu") -> Predictions:
    """`graphs` is encoded as the training data was, or refused."""
    encoding = checkpoint.encoding
    data = ResidentGraphs(graphs, encoding, device)
    model = checkpoint.model().to(device)
    outputs = model_outputs(model, data, np.arange(len(graphs)), checkpoint.settings, Ranks(data.device))
    if len(broken := (~outputs.isfinite().all(1)).nonzero()):
        raise ValueError(f"the model's output for graph {int(broken[0]) + 1} is not finite")
    scores = None if data.answers is None else score(outputs, data.answers[: len(graphs)].cpu(), encoding)
    return Predictions(encoding, outputs.softmax(1) if encoding.classes else encoding.targets.restore(outputs), scores)
