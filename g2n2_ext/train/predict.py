"""A checkpoint's answers for a data set."""

import csv
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from g2n2_ext.data import Encoding, Graphs, ResidentGraphs
from g2n2_ext.data.pyg import from_pyg
from g2n2_ext.text import spreadsheet_text
from g2n2_ext.train.checkpoint import MODEL, Checkpoint
from g2n2_ext.train.evaluation import model_outputs, score
from g2n2_ext.train.folder import earlier_checkpoints
from g2n2_ext.train.footprint import pairs_to_predict
from g2n2_ext.train.ranks import Ranks

NOTE = "note"
_ORIGINS = {"files": "TU or .npz files", "smiles": "a table of molecules", "pyg": "PyG graphs"}


@dataclass(frozen=True)
class Predictions:
    encoding: Encoding
    values: Tensor  # [G, classes] or [G, binary targets] probabilities, or [G, targets] in the targets' units
    scores: dict[str, Any] | None  # if the data set has the answers
    notes: dict[int, str]  # for each graph, counting from 0, that has labels which the model does not know

    def cells(self) -> Iterator[list[str]]:
        """Each graph's entries for `answer_columns`."""
        labels = list(map(spreadsheet_text, self.encoding.class_names)) or self.encoding.class_labels
        for row in self.values.tolist():
            yield [*([labels[row.index(max(row))]] if labels else []), *(f"{value:.9g}" for value in row)]

    def to_csv(self) -> str:
        """A row per graph, counting from 1 as TU files do. Classes are the data set's own labels."""
        rows = [["graph", *map(spreadsheet_text, answer_columns(self.encoding)), NOTE]]
        rows += [[str(graph + 1), *cells, self.notes.get(graph, "")] for graph, cells in enumerate(self.cells())]
        return csv_text(rows if self.notes else [row[:-1] for row in rows])


def answer_columns(encoding: Encoding) -> list[str]:
    if encoding.classes:
        return [encoding.class_column, *(f"probability_{label}" for label in encoding.class_labels)]
    return encoding.target_names


def csv_text(rows: list[list[str]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def check_origin(encoding: Encoding, origin: str) -> None:
    """The labels of molecules from SMILES mean nothing to other models, nor other labels to theirs."""
    if (encoding.origin == "smiles") != (origin == "smiles"):
        raise ValueError(f"the model was trained on {_ORIGINS[encoding.origin]}, so it cannot read {_ORIGINS[origin]}")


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
    checkpoint: Checkpoint | Sequence[Checkpoint] | Path | str,
    graphs: Graphs | Iterable[Any],
    device: torch.device | str = "cpu",
) -> Predictions:
    """The answers of a checkpoint, or the mean of several, or of those in a run's folder.

    `graphs`, which may be a sequence of PyG `Data`, is encoded as the training data was, or refused.
    """
    if isinstance(checkpoint, Path | str):
        checkpoint = load_models(checkpoint)
    checkpoints = [checkpoint] if isinstance(checkpoint, Checkpoint) else checkpoint
    data = graphs if isinstance(graphs, Graphs) else from_pyg(graphs, with_answers=False)
    encoding = checkpoints[0].encoding
    check_origin(encoding, data.origin)
    if len({(*each.encoding.classes, *each.encoding.target_names) for each in checkpoints}) > 1:
        raise ValueError("the models have different classes or targets, so their answers cannot be averaged")
    answers = encoding.answers(data)
    each = torch.stack([_predict_one(one, data, torch.device(device)) for one in checkpoints])
    if encoding.classes:
        outputs = each.logsumexp(0) - math.log(len(each))
        values = outputs.softmax(1)
    elif encoding.binary:
        values = each.sigmoid().mean(0)
        outputs = values.logit(1e-15).float()
    else:
        values = each.mean(0)
        outputs = encoding.targets.encode("graph", len(data), None, values)
    unseen: dict[int, list[str]] = {}
    for one in checkpoints:
        for graph, labels in one.encoding.unseen_labels(data).items():
            unseen[graph] = list(dict.fromkeys(unseen.get(graph, []) + labels))
    notes = {graph: f"not seen in training: {', '.join(unseen[graph])}" for graph in sorted(unseen)}
    return Predictions(encoding, values, None if answers is None else score(outputs, answers, encoding), notes)


def _predict_one(checkpoint: Checkpoint, graphs: Graphs, device: torch.device) -> Tensor:
    """Log-probabilities, log-odds, or targets in their own units: each fold has its own scales."""
    encoding, model = checkpoint.encoding, checkpoint.model().to(device)
    data = ResidentGraphs(graphs, encoding, device)
    settings = replace(checkpoint.settings, max_pairs=pairs_to_predict(graphs, checkpoint.settings, encoding, device))
    outputs = model_outputs(model, data, np.arange(len(graphs)), settings, Ranks(device))
    if len(broken := (~outputs.isfinite().all(1)).nonzero()):
        raise ValueError(f"the model's output for graph {int(broken[0]) + 1} is not finite")
    return outputs.log_softmax(1) if encoding.classes else encoding.targets.restore(outputs)
