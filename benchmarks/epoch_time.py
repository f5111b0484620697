"""Seconds an epoch of `g2n2 train`, beside the time of its model and optimiser alone.

python benchmarks/epoch_time.py NCI1.zip MUTAG.zip
python benchmarks/epoch_time.py qm9_10k.npz --qm9 --batch-size 32 --batch-size 512
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

from g2n2_ext.backends import backend_name
from g2n2_ext.bench.machine import use_precision
from g2n2_ext.bench.measure import synchronize
from g2n2_ext.data import Split, split_graphs
from g2n2_ext.devices import choose_device
from g2n2_ext.train.checkpoint import CheckpointWriter
from g2n2_ext.train.evaluation import graph_losses
from g2n2_ext.train.loop import Fit, Observer
from g2n2_ext.train.ranks import Ranks
from g2n2_ext.train.settings import Settings
from g2n2_ext.train.sources import load_graphs
from g2n2_ext.train.task import Task

QM9_SPLIT = (104_665, 13_083, 13_083)
QM9_MODEL = {"layers": 3, "width": 32, "head": (512, 256)}


def bare_epoch(fit: Fit) -> Callable[[], None]:
    """Forward, backward and fused Adam on batches made beforehand."""
    model = fit.task.new_model().to(fit.task.data.device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    batches = [fit.task.data.collate(graphs, extent) for graphs, extent in zip(*fit.trainer.plan(0), strict=True)]
    answers = [fit.task.data.answers[batch.graphs] for batch in batches]

    def run() -> None:
        for batch, answer in zip(batches, answers, strict=True):
            optimizer.zero_grad()
            graph_losses(model.from_pairs(batch.x, batch.pairs, batch.layout, batch.pos), answer).mean().backward()
            optimizer.step()

    return run


def measure(fit: Fit, epochs: int, bare: bool) -> dict[str, float]:
    """Mean seconds of each kind of epoch. The kinds take turns, and the first round only warms up."""
    with tempfile.TemporaryDirectory() as folder, CheckpointWriter(Path(folder, "model.pt")) as writer:
        kinds: dict[str, Callable[[], object]] = {
            "whole epoch": lambda: fit.run_epoch(writer, Observer()),  # with validation and checkpoint
            "training steps": lambda: fit.trainer.run_epoch(len(fit.history)),
        }
        if bare:
            kinds["model and optimiser"] = bare_epoch(fit)
        seconds: dict[str, list[float]] = {kind: [] for kind in kinds}
        for _ in range(epochs + 1):
            for kind, run in kinds.items():
                start = time.perf_counter()
                run()
                synchronize(fit.task.data.device)
                seconds[kind].append(time.perf_counter() - start)
    return {kind: statistics.mean(values[1:]) for kind, values in seconds.items()}


def main(
    data: list[str],
    qm9: Annotated[bool, typer.Option(help="The paper's QM9 model, on 104,665 graphs drawn from DATA.")] = False,
    batch_size: list[int] | None = None,
    epochs: Annotated[int, typer.Option(min=1)] = 3,
    device: str | None = None,
    precision: str = "float32",
) -> None:
    if precision not in ("float32", "tf32"):
        raise typer.BadParameter("precision must be float32 or tf32")
    ranks = Ranks(choose_device(device))
    print(
        f"{ranks.device}, {backend_name(ranks.device, torch.float32)}, {precision}, {torch.get_num_threads()} threads"
    )
    for graphs in map(load_graphs, data):
        split = split_graphs(graphs, seed=0)
        if qm9:
            draw = np.random.default_rng(0).choice
            split = Split(*(draw(p, n, replace=n > len(p)) for p, n in zip(split, QM9_SPLIT, strict=True)))
        for size in batch_size or [Settings.batch_size]:
            settings = Settings(batch_size=size, **(QM9_MODEL if qm9 else {}))
            fit = Fit(Task(graphs, split, settings.for_task(graphs.classes is not None), ranks))
            with use_precision(precision):
                seconds = measure(fit, epochs, bare=not qm9)
            figures = [f"{kind} {value:.3f} s" for kind, value in seconds.items()]
            if not qm9:
                figures.append(f"ratio {seconds['whole epoch'] / seconds['model and optimiser']:.2f}")
            if captured := fit.trainer.captured:
                extents = fit.trainer.plan(1).extents
                filled = [
                    extent.pairs / captured.capacity.pairs for extent in extents if extent.fits(captured.capacity)
                ]
                figures.append(f"{len(filled)} of {len(extents)} steps replayed, {np.mean(filled):.0%} full")
            figures.append(f"validation loss {fit.history[-1]['valid_loss']:.3f}")
            print(f"{graphs.name}, {len(split.train):,} graphs, batch {size}: {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    typer.run(main)
