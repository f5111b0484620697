"""A checkpoint's answers for a data set."""

import csv
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from g2n2_ext.data import Encoding, Graphs, ResidentGraphs
from g2n2_ext.text import spreadsheet_text
from g2n2_ext.train.checkpoint import MODEL, Checkpoint
from g2n2_ext.train.evaluation import model_outputs, score
from g2n2_ext.train.folder import earlier_checkpoints
from g2n2_ext.train.footprint import pairs_to_predict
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
        writer.writerow(["graph", *map(spreadsheet_text, names)])
        for graph, row in enumerate(self.values.tolist(), 1):
            label = [classes[row.index(max(row))]] if classes else []
            writer.writerow([graph, *label, *(f"{value:.9g}" for value in row)])
        return text.getvalue()


def load_models(path: Path | str) -> list[Checkpoint]:
    """A checkpoint file, or all that a run's folder holds: one, or one for each fold."""
    paths = earlier_checkpoints(Path(path)) if Path(path).is_dir() else [Path(path)]
    if not paths:
        raise ValueError(f"{path} holds neither {MODEL} nor fold-*/{MODEL}")
    models = list(map(Checkpoint.load, paths))
    if len({(model.fingerprint, replace(model.settings, epochs=1)) for model in models}) > 1:
        raise ValueError(f"{path} holds checkpoints of different runs: name one {MODEL}")
    return models


def predict(
    checkpoint: Checkpoint | Sequence[Checkpoint], graphs: Graphs, device: torch.device | str = "cpu"
) -> Predictions:
    """`graphs` is encoded as the training data was, or refused. Several models' answers are averaged."""
    checkpoints = [checkpoint] if isinstance(checkpoint, Checkpoint) else checkpoint
    encoding = checkpoints[0].encoding
    if len({(*each.encoding.classes, *each.encoding.target_names) for each in checkpoints}) > 1:
        raise ValueError("the models have different classes or targets, so their answers cannot be averaged")
    answers = encoding.answers(graphs)
    each = torch.stack([_predict_one(one, graphs, torch.device(device)) for one in checkpoints])
    if encoding.classes:
        outputs = each.logsumexp(0) - math.log(len(each))
        values = outputs.softmax(1)
    else:
        values = each.mean(0)
        outputs = encoding.targets.encode("graph", len(graphs), None, values)
    return Predictions(encoding, values, None if answers is None else score(outputs, answers, encoding))


def _predict_one(checkpoint: Checkpoint, graphs: Graphs, device: torch.device) -> Tensor:
    """Log-probabilities, or targets in their own units: each fold has its own scales."""
    encoding, model = checkpoint.encoding, checkpoint.model().to(device)
    data = ResidentGraphs(graphs, encoding, device)
    settings = replace(checkpoint.settings, max_pairs=pairs_to_predict(graphs, checkpoint.settings, encoding, device))
    outputs = model_outputs(model, data, np.arange(len(graphs)), settings, Ranks(device))
    if len(broken := (~outputs.isfinite().all(1)).nonzero()):
        raise ValueError(f"the model's output for graph {int(broken[0]) + 1} is not finite")
    return outputs.log_softmax(1) if encoding.classes else encoding.targets.restore(outputs)
