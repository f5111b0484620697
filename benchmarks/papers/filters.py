"""G²N²'s table of spectral filters: R² of four networks on low-, high- and band-pass node regression.

python benchmarks/papers/filters.py --quick
python benchmarks/papers/filters.py --mat TwoDGrid30.mat --model g2n2 --epochs 25 --seeds 1
"""

import dataclasses
import statistics
from pathlib import Path
from typing import Annotated

import typer
from experiment import Epochs, Heartbeat, Out, Quick, choose, print_table, run_folder, run_script
from spectral.models import RECIPES
from spectral.pictures import draw_filter
from spectral.signals import BORDER, FILTERS, generate_grid, read_grid
from spectral.task import AMPLITUDES, FilterTask

from g2n2_ext.cli.train import DeviceOption
from g2n2_ext.devices import choose_device
from g2n2_ext.files import save_figure, write_json
from g2n2_ext.train.checkpoint import Checkpoint
from g2n2_ext.train.folder import METRICS
from g2n2_ext.train.loop import Fit
from g2n2_ext.train.ranks import Ranks
from g2n2_ext.train.run import check_resumable

SIDE, SEEDS = 30, 10
QUICK_SIDE, QUICK_EPOCHS = 12, 5
MAX_SIDE = 64  # the Laplacian is decomposed as a dense matrix


def learn(task: FilterTask, title: str, folder: Path) -> float:
    """Train, or go on training, in `folder`. Leaves the scores and a picture there, and returns the test R²."""
    folder.mkdir(parents=True, exist_ok=True)
    if (state := folder / "state.pt").exists():
        check_resumable(state, task.graphs, task.settings)
    fit = Fit(task, Checkpoint.load(state) if state.exists() else None)
    metrics = fit.run(state, Heartbeat(title))
    write_json(folder / METRICS, metrics)
    test, r2 = int(task.split.test[0]), metrics["test"]["r2"]
    signals = task.inputs[test], task.predict(fit.trainer.averaged, test), task.targets[test]
    figure = draw_filter(f"{title}: R² {r2:.4f}", task.grid, *(signal.cpu().numpy() for signal in signals))
    save_figure(figure, folder / "filter.png")
    return r2


def main(
    mat: Annotated[Path | None, typer.Option(help="TwoDGrid30.mat.", show_default="a generated grid")] = None,
    model: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(RECIPES)}.", show_default="all")] = None,
    filter: Annotated[list[str] | None, typer.Option(help="low, high or band.", show_default="all")] = None,
    quick: Quick = False,
    epochs: Epochs = None,
    seeds: Annotated[int | None, typer.Option(min=1, help="Runs to take the median of.", show_default="10")] = None,
    side: Annotated[int | None, typer.Option(min=2 * BORDER + 2, max=MAX_SIDE, help="Of a generated grid.")] = None,
    out: Out = None,
    device: DeviceOption = None,
) -> None:
    """Learn filters from one signal on a grid, and score them on another."""
    models, filters = choose("model", model, list(RECIPES)), choose("filter", filter, FILTERS)
    if mat and side:
        raise ValueError("--side is for a generated grid: leave out either it or --mat")
    grid = read_grid(mat) if mat else generate_grid(side or (QUICK_SIDE if quick else SIDE))
    root, ranks = run_folder(out, "filters", quick) / grid.name, Ranks(choose_device(device))
    rows, seeds = [], seeds or (1 if quick else SEEDS)
    for name in models:
        recipe, cells = RECIPES[name], []
        length = epochs or (QUICK_EPOCHS if quick else recipe.settings.epochs)
        for which in filters:
            scores = []
            for seed in range(seeds):
                task = FilterTask(
                    grid, which, recipe, dataclasses.replace(recipe.settings, seed=seed, epochs=length), ranks
                )
                scores.append(learn(task, f"{recipe.title}, {which}-pass", root / f"{name}-{which}-{seed}"))
            cells.append(f"{statistics.median(scores):.4f} ({recipe.published[FILTERS.index(which)]:.4f})")
        rows.append([recipe.title, str(seeds), f"{length * len(AMPLITUDES):,}", *cells])
    print_table(["Median test R² (the paper's)", "Seeds", "Steps", *(f"{which}-pass" for which in filters)], rows)
    print(f"Scores and pictures are in {root}")


if __name__ == "__main__":
    run_script(main)
