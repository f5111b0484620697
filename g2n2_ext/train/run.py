"""A run: one split or several folds, started or resumed, with metrics and a learning curve."""

import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np

from g2n2_ext.data import Encoding, Graphs, split_graphs
from g2n2_ext.files import save_figure, write_json
from g2n2_ext.train.checkpoint import MODEL, Checkpoint
from g2n2_ext.train.folder import CURVE, METRICS, TEST_PLOT, earlier_checkpoints, own_folder
from g2n2_ext.train.footprint import check_training_fits
from g2n2_ext.train.loop import Fit, Observer, chosen_epoch
from g2n2_ext.train.plots import learning_curve, parity_plot, roc_plot
from g2n2_ext.train.ranks import Ranks
from g2n2_ext.train.scores import mean_scores
from g2n2_ext.train.settings import Settings
from g2n2_ext.train.task import Task


def train_run(
    graphs: Graphs,
    settings: Settings,
    folder: Path,
    ranks: Ranks,
    *,
    resume: bool = False,
    overwrite: bool = False,
    max_folds: int | None = None,
    observer: Observer | None = None,
) -> dict[str, Any]:
    """Train, fill `folder`, and return what `metrics.json` holds."""
    settings = settings.for_task(graphs.classes is not None or graphs.binary)
    if max_folds and not settings.folds:
        raise ValueError("--max-folds needs --folds")
    if settings.folds and graphs.parts is not None:
        raise ValueError(f"{graphs.name} has its own split, and folds would draw others")
    if (settings.folds or 0) > len(graphs):
        raise ValueError(f"{graphs.name} has only {len(graphs)} graphs for {settings.folds} folds")
    with contextlib.ExitStack() as owned:
        working = ranks.decide(lambda: owned.enter_context(own_folder(folder, resume, overwrite)))
        return _fill_folder(graphs, settings, working, ranks, max_folds, observer or Observer())


def _fill_folder(
    graphs: Graphs, settings: Settings, folder: Path, ranks: Ranks, max_folds: int | None, observer: Observer
) -> dict[str, Any]:
    """Goes on from any checkpoints that are there."""
    paths = [folder / f"fold-{k + 1}" / MODEL for k in range(settings.folds or 0)][:max_folds] or [folder / MODEL]
    checkpoints = earlier_checkpoints(folder)
    for path in checkpoints:
        check_resumable(path, graphs, settings)
    ranks.agree(None)  # nothing is written until every rank has looked

    results, comparisons = [], []
    for fold, path in enumerate(paths):
        split = split_graphs(graphs, settings.seed, fold, settings.folds or 10, settings.rotate_validation)
        earlier = Checkpoint.load(path) if path in checkpoints else None
        encoding = earlier.encoding if earlier else Encoding.fit(graphs, split.train, settings.targets)
        if not fold:
            ranks.decide(functools.partial(check_training_fits, graphs, settings, encoding, ranks.device))
        fit = Fit(Task(graphs, split, settings, ranks, encoding), earlier)
        if ranks.leads:
            path.parent.mkdir(exist_ok=True)
        results.append(fit.run(path, observer))
        comparisons.append(fit.task.test_comparison(fit.trainer.averaged))

    metric = fit.task.encoding.metric
    metrics: dict[str, Any] = (_over_folds(results, metric) if settings.folds else results[0]) | {
        "data": {
            "name": graphs.name,
            "inputs": fit.task.encoding.describe_inputs(),
            "task": fit.task.encoding.describe_task(),
            "classes": fit.task.encoding.class_names or fit.task.encoding.classes,
            "targets": fit.task.encoding.target_names,
        },
        "settings": dataclasses.asdict(settings),
    }
    if ranks.leads:
        write_json(folder / METRICS, metrics)
        _draw(folder / CURVE, f"{settings.model} on {graphs.name}", metrics["history"], metric)
        predicted, true, names = zip(*comparisons, strict=True)
        draw = parity_plot if metric == "mae" else roc_plot
        figure = draw(f"test graphs of {graphs.name}", np.concatenate(predicted), np.concatenate(true), names[0])
        save_figure(figure, folder / TEST_PLOT)
    return metrics


def check_resumable(path: Path, graphs: Graphs, settings: Settings) -> None:
    earlier = Checkpoint.load(path)
    if earlier.fingerprint != graphs.fingerprint():
        raise ValueError(f"{path} was trained on other data than this {graphs.name}")
    for name, before in vars(earlier.settings).items():
        if name != "epochs" and before != (now := getattr(settings, name)):
            change = "another grammar" if name == "grammar" else f"{name.replace('_', ' ')} {before}, not {now}"
            raise ValueError(f"{path} was trained with {change}; on resuming, only the epochs can change")
    if len(earlier.history) > settings.epochs:
        raise ValueError(f"{path} has already trained {len(earlier.history)} epochs, more than {settings.epochs}")


def _over_folds(results: list[dict[str, Any]], metric: str) -> dict[str, Any]:
    """Means over the folds. `test` is at the epoch that each fold chose on its validation graphs."""

    def spread(values: Any) -> dict[str, float]:
        defined = np.array([value for value in values if value is not None])
        return {metric: float(defined.mean()), f"{metric}_std": float(defined.std())} if len(defined) else {}

    summary: dict[str, Any] = {
        part: mean_scores([result[part] for result in results]) | spread([result[part][metric] for result in results])
        for part in ("train", "valid", "test", "constant_guess")
    }
    scored = [result for result in results if result["test"][metric] is not None]
    curves = np.array([[epoch[f"test_{metric}"] for epoch in result["history"]] for result in scored])
    best = np.argmin if metric == "mae" else np.argmax
    if scored:
        summary["chosen_on_test_data"] = {
            "best_epoch_of_mean_curve": spread(curves[:, best(curves.mean(0))]),
            "best_epoch_of_each_fold": spread(curves[np.arange(len(curves)), best(curves, 1)]),
        }
    epochs = zip(*(result["history"] for result in results), strict=True)
    return summary | {"history": [mean_scores(records) for records in epochs], "folds": results}


def _draw(path: Path, title: str, history: list[dict[str, float]], metric: str) -> None:
    def series(name: str) -> list[float]:
        return [epoch[name] for epoch in history]

    panels = {"loss": {"training": series("train_loss"), "validation": series("valid_loss")}}
    if f"valid_{metric}" in history[0]:
        panels[metric] = {"validation": series(f"valid_{metric}")}
    save_figure(learning_curve(title, panels, chosen_epoch(history)), path)
