"""Losses, outputs and scores."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot

from g2n2_ext.data import Encoding, PairBudgetSampler, ResidentGraphs
from g2n2_ext.data.resident import Batch
from g2n2_ext.train.ranks import Ranks
from g2n2_ext.train.scores import binary_scores, over_targets, regression_scores
from g2n2_ext.train.settings import Settings

INFERENCE_BATCH_FACTOR = 8  # nothing is kept for backward, so larger batches fit


def graph_losses(outputs: Tensor, answers: Tensor, binary: bool = False) -> Tensor:
    """`[B]`: cross-entropy for class numbers or binary targets, or else the absolute error of standardised targets.

    It is the mean over the targets, of which a missing one adds 0.
    """
    if not answers.is_floating_point():
        return cross_entropy(outputs, answers, reduction="none")
    known = answers.nan_to_num()
    losses = binary_cross_entropy_with_logits(outputs, known, reduction="none") if binary else (outputs - known).abs()
    return (losses * ~answers.isnan()).mean(1)


def batch_outputs(model: Any, batch: Batch) -> Tensor:
    """What a `PairModel` answers."""
    return model.from_pairs(batch.x, batch.pairs, batch.layout, pos=batch.pos)


@torch.no_grad()
def model_outputs(
    model: nn.Module, data: ResidentGraphs, graphs: np.ndarray, settings: Settings, ranks: Ranks
) -> Tensor:
    """`[len(graphs), out_channels]` on the CPU. The ranks share the work, and each gets the whole result."""
    limit = INFERENCE_BATCH_FACTOR * settings.batch_size
    sampler = PairBudgetSampler(torch.from_numpy(data.host_sizes[graphs]), settings.max_pairs, limit, shuffle=False)
    plan = data.plan(ranks.share([graphs[batch] for batch in sampler.batches(0)], data.host_sizes))
    parts, owners = [], []
    for row, extent in zip(*plan, strict=True):
        batch = data.collate(row, extent)
        parts.append(batch_outputs(model, batch))
        owners.append(batch.graphs)
    outputs = parts[0].new_zeros(data.filler + 1, parts[0].shape[1]).index_copy_(0, torch.cat(owners), torch.cat(parts))
    return ranks.sum_(outputs).cpu()[graphs]


def comparison(outputs: Tensor, answers: Tensor, encoding: Encoding) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Predicted and true values `[G, T]`, and the T names. Classes and binary targets get a rank, and 0 or 1."""
    if not encoding.classes:
        predicted, true = (encoding.targets.restore(values).numpy() for values in (outputs, answers))
        return predicted, true, encoding.target_names
    first = 1 if len(encoding.classes) == 2 else 0  # of two classes, the second is the positive one
    true = one_hot(answers, len(encoding.classes)).double().numpy()
    return outputs.double().log_softmax(1).numpy()[:, first:], true[:, first:], encoding.class_labels[first:]


def score(outputs: Tensor, answers: Tensor, encoding: Encoding) -> dict[str, Any]:
    """The loss, and the scores of `train.scores` in the targets' units. Classes also have `accuracy`."""
    scores: dict[str, Any] = {"loss": float(graph_losses(outputs, answers, encoding.binary).mean())}
    if encoding.classes:
        scores["accuracy"] = float((outputs.argmax(1) == answers).double().mean())
    measure = binary_scores if encoding.classes or encoding.binary else regression_scores
    return scores | over_targets(measure, *comparison(outputs, answers, encoding))


def constant_output(answers: Tensor, encoding: Encoding) -> Tensor:
    """`[1, out_channels]`: the best a model can do on these answers without looking at the graphs."""
    if encoding.classes:
        return (answers.bincount(minlength=encoding.out_channels) + 1).log()[None]
    return answers.nanmean(0).logit(1e-6)[None] if encoding.binary else answers.nanmedian(0).values[None]
