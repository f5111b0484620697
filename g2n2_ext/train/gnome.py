"""Fit, score, save and load a learned edit distance."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
import torch
from torch import Tensor

from g2n2_ext.ged import LearnedDistance, edit_distance
from g2n2_ext.ged.packed import PackedGraphs
from g2n2_ext.ops.matching import matching_cdist
from g2n2_ext.train.checkpoint_file import load_checkpoint, save_checkpoint
from g2n2_ext.train.muon import BatchedMuon

FORMAT, VERSION = "GNOME", 1
WARM_UP_STEPS = 50
RARE_SHARE = 0.01  # of all nodes
PAIRS_A_CALL = 8192


@dataclass(frozen=True)
class GnomeSettings:
    """The rate warms up and then falls linearly to 0.

    Attributes:
        batch_size: graphs in a step. Each is embedded once, and all their pairs are used.
        optimizer: "adamw" as published, or "muon" for the weight matrices, which needs far fewer steps.
        swap_rare_labels: rename rare node labels among each other in every batch. Right if all substitutions cost
            the same.
    """

    steps: int = 2000
    batch_size: int = 64
    learning_rate: float = 2e-3
    weight_decay: float = 0.01
    optimizer: str = "muon"
    swap_rare_labels: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if self.steps < 1 or self.batch_size < 2 or not 0 < self.learning_rate < torch.inf:
            raise ValueError("steps must be at least 1, batch_size at least 2, and learning_rate positive and finite")
        if self.optimizer not in ("adamw", "muon"):
            raise ValueError(f"optimizer must be adamw or muon, not {self.optimizer!r}")


class GnomeTrainer:
    """Squared error on `distances` `[N, N]`, which is symmetric, with NaN where a distance is unknown."""

    def __init__(
        self, model: LearnedDistance, graphs: Sequence[nx.Graph], distances: Tensor, settings: GnomeSettings
    ) -> None:
        self.model, self.settings, self.graphs = model, settings, model.features(graphs)
        names = [f"graphs[{position}]" for position in range(len(graphs))]
        model.check_sizes(names, list(map(len, graphs)), settings.batch_size)
        self.distances = _checked_distances(torch.as_tensor(distances).to(self.graphs.x), len(graphs))
        self.generator, self.steps_done = torch.Generator().manual_seed(settings.seed), 0
        shares = self.graphs.x[:, : len(model.nodes.numbers)].mean(0)
        self.rare_labels = (shares < RARE_SHARE).nonzero()[:, 0].cpu()

        weights = list(model.parameters())
        matrices = [w for w in weights if settings.optimizer == "muon" and w.dim() == 2 and min(w.shape) >= 16]
        others = [w for w in weights if not any(w is matrix for matrix in matrices)]
        rate, decay = settings.learning_rate, settings.weight_decay
        self.optimizers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(others, rate, betas=(0.9, 0.99), weight_decay=decay, fused=True),
            *([BatchedMuon(matrices, rate, decay)] if matrices else []),
        ]
        self._weights = weights

    def step(self) -> Tensor:
        """One update. Returns the batch's mean squared error."""
        batch, truth = self._draw_batch()
        embeddings, layout = self.model.gnome.embed(batch)
        # Both matrices are symmetric, so the gradient through one side is half of the whole.
        predicted = matching_cdist(embeddings, layout, embeddings.detach(), layout, p=self.model.gnome.p)
        known = ~truth.isnan()
        loss = ((predicted - truth.nan_to_num()) * known).square().sum() / known.sum().clamp(min=1)
        for weight in self._weights:
            weight.grad = None
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._weights, 1.0, foreach=True)
        factor = min(1, (self.steps_done + 1) / WARM_UP_STEPS) * max(0, 1 - self.steps_done / self.settings.steps)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = self.settings.learning_rate * factor
            optimizer.step()
        self.steps_done += 1
        return loss.detach()

    def run(self, report: Callable[[int, float], None] | None = None, reports: int = 10) -> LearnedDistance:
        """All steps. `report` gets the step count and the training RMSE since its last call."""
        self.model.train()
        while (left := self.settings.steps - self.steps_done) > 0:
            losses = [self.step() for _ in range(min(left, max(1, self.settings.steps // reports)))]
            error = torch.stack(losses).mean().sqrt()
            if not error.isfinite():
                raise ValueError(f"training diverged before step {self.steps_done}; lower the learning rate")
            if report:
                report(self.steps_done, float(error))
        return self.model.eval()

    def _draw_batch(self) -> tuple[PackedGraphs, Tensor]:
        index = torch.randperm(len(self.graphs), generator=self.generator)[: self.settings.batch_size]
        index = index.to(self.distances.device)
        batch = self.graphs.select(index)
        if self.settings.swap_rare_labels:
            columns, rare = torch.arange(batch.x.shape[1]), self.rare_labels
            columns[rare] = rare[torch.randperm(len(rare), generator=self.generator)]
            batch = replace(batch, x=batch.x[:, columns])
        return batch, self.distances[index[:, None], index]


def _checked_distances(distances: Tensor, count: int) -> Tensor:
    if distances.shape != (count, count):
        raise ValueError(f"distances must have shape [{count}, {count}], not {list(distances.shape)}")
    if (distances < 0).any() or distances.isinf().any():
        raise ValueError("distances must be finite and at least 0, or NaN where unknown")
    if not torch.allclose(distances, distances.T, equal_nan=True):
        raise ValueError("distances must be symmetric, as GNOME is")
    distances = distances.clone().fill_diagonal_(torch.nan)  # S(x, x) is 0 by construction
    if distances.isnan().all():
        raise ValueError("training needs the distance of at least one pair of graphs")
    return distances


def all_distances(
    graphs: Sequence[nx.Graph], report: Callable[[int, int], None] | None = None, **options: Any
) -> Tensor:
    """`[N, N]`, `edit_distance`'s upper bounds with these options. `report` gets the pairs done and their total."""
    return all_bounds(graphs, report, **options)[1]


def all_bounds(graphs: Sequence[nx.Graph], report: Callable[[int, int], None] | None = None, **options: Any) -> Tensor:
    """`[2, N, N]`, the lower bounds and the upper ones; see `all_distances`."""
    pairs = torch.triu_indices(len(graphs), len(graphs), 1)
    bounds = torch.zeros(2, len(graphs), len(graphs))
    for done in range(0, pairs.shape[1], PAIRS_A_CALL):
        first, second = pairs[:, done : done + PAIRS_A_CALL]
        gs, hs = ([graphs[position] for position in side.tolist()] for side in (first, second))
        result = edit_distance(gs, hs, **options)
        bounds[:, first, second] = torch.stack([result.lower, result.upper]).float()
        if report:
            report(done + len(gs), pairs.shape[1])
    return bounds + bounds.mT


def score(predicted: Tensor, true: Tensor, k: int = 10) -> dict[str, float]:
    """RMSE and MAE over all entries `[queries, graphs]`; Spearman's ρ and precision at k, averaged over queries.

    Precision is the share of the k graphs predicted nearest that are no farther than the true k-th nearest.
    """
    from scipy.stats import rankdata  # half a second to import, which a search need not pay

    predicted, true = predicted.detach().cpu().double(), true.cpu().double()
    k, error = min(k, true.shape[1]), predicted - true
    hits = true.gather(1, predicted.argsort(stable=True)[:, :k]) <= true.kthvalue(k, keepdim=True).values
    ranks = (torch.from_numpy(rankdata(side.numpy(), axis=1)) for side in (predicted, true))
    ours, theirs = (rank - rank.mean(1, keepdim=True) for rank in ranks)
    return {
        "rmse": float(error.square().mean().sqrt()),
        "mae": float(error.abs().mean()),
        "spearman": float(((ours * theirs).sum(1) / (ours.norm(dim=1) * theirs.norm(dim=1))).nanmean()),
        f"precision_at_{k}": float(hits.double().mean()),
    }


def save_model(model: LearnedDistance, path: str | PathLike[str]) -> None:
    """Weights, labels and settings in one file, which is replaced whole or not at all."""
    arguments = {name: _plain(value) for name, value in model.arguments.items()}
    save_checkpoint(Path(path), FORMAT, VERSION, {"arguments": arguments, "weights": model.state_dict()})


def load_model(path: str | PathLike[str]) -> LearnedDistance:
    """On the CPU. No code from the file is run."""
    content = load_checkpoint(Path(path), FORMAT, VERSION)
    try:
        model = LearnedDistance(**content["arguments"])
        model.load_state_dict(content["weights"], assign=True)
    except (KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path} is a damaged {FORMAT} checkpoint: its weights do not fit its settings") from error
    return model.eval()


def _plain(value: Hashable | list) -> Any:
    """What can be loaded again without running code."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if type(value) not in (type(None), bool, int, float, str):
        raise ValueError(
            f"cannot save a {type(value).__name__}: labels must be numbers, strings or tuples, and the encoder 'gin' "
            "or 'g2n2'. Save the model's state_dict instead"
        )
    return value
