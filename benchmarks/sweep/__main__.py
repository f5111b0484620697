"""python -m benchmarks.sweep cells|growth|commands"""

import random
import statistics
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.sweep.commands import GRAPHS, time_commands
from benchmarks.sweep.growth import resident_over_steps, tenfold
from benchmarks.sweep.timing import CORE_FLOOR, CORE_MEAN, chosen, worst_first
from g2n2_ext.bench.report import print_rows
from g2n2_ext.cli import run_app
from g2n2_ext.cli.progress import plain_console
from g2n2_ext.nn import G2N2, PPGN

app = typer.Typer(add_completion=False, no_args_is_help=True)

MOST_GROWTH, MOST_START_UP = 11, 0.5

Seed = Annotated[int | None, typer.Option(help="Decides every size and width.", show_default="a new one")]
Only = Annotated[list[str] | None, typer.Option(help="A feature's name, or its kind: op, layer or graphs.")]
Seconds = Annotated[float, typer.Option(min=0, help="How long to time each contender.")]


@app.command()
def cells(
    seed: Seed = None,
    only: Only = None,
    where: Annotated[str, typer.Option(help="Only cells whose shape or variant contains this.")] = "",
    compiled: Annotated[bool, typer.Option(help="Give G²N² compiled peers too. That takes a minute at first.")] = True,
    seconds: Seconds = 0.06,
) -> None:
    """Time each feature beside its peers, and print the cells from worst to best."""
    seed = announce(seed)
    results, notes = worst_first(seed, only, where, compiled, seconds), []
    for name, is_core in (("layers and models in float32 up to width 128", True), ("others", False)):
        if group := [result for result in results if result.is_core == is_core and result.speed_up]:
            mean, short = statistics.geometric_mean(r.speed_up for r in group), sum(r.speed_up < r.floor for r in group)
            target = f"target {CORE_MEAN:g}×; {short} under {CORE_FLOOR}×" if is_core else f"{short} over 10% slower"
            notes.append(f"{name}: {len(group)} cells, geometric mean {mean:.2f}× ({target})")
    print_rows(f"Seed {seed}", [result.cells for result in results], notes)
    if broken := sum(not result.speed_up for result in results):
        raise ValueError(f"{broken} cell(s) were wrong or failed")


@app.command()
def growth(seed: Seed = None, only: Only = None, seconds: Seconds = 0.06) -> None:
    """Compare ten times the graphs with the usual batch, and watch memory over a thousand steps."""
    seed = announce(seed)
    # First, while the process has no freed memory that could hide a leak.
    peaks = {kind.__name__: resident_over_steps(kind, seed) for kind in (G2N2, PPGN)}
    found = sorted((tenfold(feature, seed, seconds) for feature in chosen(only)), key=lambda row: -max(row[1:]))
    rows = [
        {"": cell.feature.name, "input": str(cell), "time": f"{time:.1f}×", "memory": f"{memory:.1f}×"}
        | {"target": "missed" * (max(time, memory) > MOST_GROWTH)}
        for cell, time, memory in found
    ]
    notes = [
        f"{name}, peak MiB by quarter of 1,000 steps: {', '.join(f'{p:.0f}' for p in each)}"
        for name, each in peaks.items()
    ]
    print_rows(f"Ten times the graphs, seed {seed}", rows, notes)


@app.command()
def commands(seed: Seed = None) -> None:
    """Time each command on three sizes of input. Its start-up is its time on the tiny one, less its imports."""
    seed = announce(seed)
    with tempfile.TemporaryDirectory() as folder:
        found = sorted(time_commands(Path(folder), seed), key=lambda row: row[1] - row[2][0])
    rows = [
        {"": name, "imports": f"{imports:.2f}", "start-up": f"{times[0] - imports:+.2f}"}
        | {"target": "missed" * (times[0] - imports > MOST_START_UP)}
        | {size: f"{time:.2f}" for size, time in zip(GRAPHS, times, strict=False)}
        for name, imports, times in found
    ]
    print_rows(f"Commands in seconds, seed {seed}", rows, [])


def announce(seed: int | None) -> int:
    seed = random.randrange(10**6) if seed is None else seed
    plain_console(stderr=True).print(f"seed {seed}")
    return seed


if __name__ == "__main__":
    run_app(app)
