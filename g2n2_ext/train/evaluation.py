"""Losses, outputs and scores."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from g2n2_ext.data import Encoding, PairBudgetSampler, ResidentGraphs
from g2n2_ext.data.resident import Batch
from g2n2_ext.train.ranks import Ranks
from g2n2_ext.train.settings import Settings

INFERENCE_BATCH_FACTOR = 8  # nothing is kept for backward, so larger batches fit


def graph_losses(outputs: Tensor, answers: Tensor) -> Tensor:
    """`[B]`: cross-entropy for class numbers, or the mean absolute error of standardised targets."""
    if answers.is_floating_point():
        return (outputs - answers).abs().mean(1)
    return cross_entropy(outputs, answers, reduction="none")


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


def score(outputs: Tensor, answers: Tensor, encoding: Encoding) -> dict[str, float]:
    """The loss, and `accuracy` or `mae`. Errors are in the targets' units; `mae` is their mean over the targets."""
    loss = float(graph_losses(outputs, answers).mean())
    if encoding.classes:
        return {"loss": loss, "accuracy": float((outputs.argmax(1) == answers).double().mean())}
    errors = (encoding.targets.restore(outputs) - encoding.targets.restore(answers)).abs().mean(0)
    each = {f"mae_{name}": error for name, error in zip(encoding.target_names, errors.tolist(), strict=True)}
    return {"loss": loss, "mae": float(errors.mean())} | (each if len(each) > 1 else {})


def constant_output(answers: Tensor, encoding: Encoding) -> Tensor:
    """`[1, out_channels]`: the best a model can do on these answers without looking at the graphs."""
    if encoding.classes:
        return (answers.bincount(minlength=encoding.out_channels) + 1).log()[None]
    return answers.median(0).values[None]
