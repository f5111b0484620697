"""Comparisons as tables, JSON and a chart."""

import math
import statistics
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from g2n2_ext.bench.harness import MODES, Comparison, Measurement
from g2n2_ext.bench.machine import describe_machine
from g2n2_ext.files import save_figure, write_json

LOG_WIDTH = 400  # in a file or a pipe, rich would squeeze tables into 80 columns


def print_table(comparison: Comparison) -> None:
    """Every contender of one case."""
    rows = [_cells(comparison, entry) for entry in comparison.measurements if entry.timings]
    notes = [f"{entry.name}: {entry.status}: {entry.note}" for entry in comparison.measurements if entry.note]
    print_rows(f"{comparison.name}: {comparison.description}", rows, notes)


def print_summary(comparisons: Sequence[Comparison]) -> None:
    """Ours beside the fastest baseline of each case, and the geometric mean of the speed-ups."""
    for mode in MODES:
        rows, gains = [], []
        for comparison in comparisons:
            ours, rival, gain = comparison.ours, comparison.fastest_baseline(mode), comparison.speed_up(mode)
            if ours and rival and gain:
                times = {"ours ms": _milliseconds(ours, mode), "baseline ms": _milliseconds(rival, mode)}
                rows.append({"": comparison.name, **times, "fastest baseline": rival.name, "speed-up": f"{gain:.2f}×"})
                gains.append(gain)
        if len(rows) > 1:
            print_rows(f"Summary, {mode}", rows, [f"geometric mean: {statistics.geometric_mean(gains):.2f}×"])


def save_json(comparisons: Sequence[Comparison], path: Path) -> None:
    cases = [
        asdict(comparison)
        | {"measurements": [_record(entry) for entry in comparison.measurements]}
        | {"speed_up": {mode: comparison.speed_up(mode) for mode in comparison.modes}}
        for comparison in comparisons
    ]
    write_json(path, {"machine": describe_machine(), "cases": cases})


def save_chart(comparisons: Sequence[Comparison], path: Path) -> None:
    """A panel of bars for each case. The file's suffix picks the format."""
    from matplotlib.figure import Figure

    panels = [
        [(entry, mode) for mode in comparison.modes for entry in comparison.measurements if mode in entry.timings]
        for comparison in comparisons
    ]
    heights = [len(bars) + 1 for bars in panels]
    figure = Figure(figsize=(8, 0.22 * sum(heights) + 0.7 * len(panels)), layout="constrained")
    column = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, comparison, bars in zip(column, comparisons, panels, strict=True):
        times = [entry.timings[mode].seconds * 1e3 for entry, mode in bars]
        drawn = axes.barh(range(len(bars)), times, color=["C1" if entry.ours else "C0" for entry, _ in bars])
        axes.bar_label(drawn, [_milliseconds(*bar) for bar in bars], padding=3)
        names = [entry.name if mode == "eager" else f"{entry.name}, {mode}" for entry, mode in bars]
        axes.set_yticks(range(len(bars)), names, parse_math=False)
        axes.set_title(
            textwrap.fill(f"{comparison.name}: {comparison.description}", 80), loc="left", size=9, parse_math=False
        )
        axes.margins(x=0.12)
        axes.invert_yaxis()
    column[-1].set_xlabel("ms")
    save_figure(figure, path)


def _milliseconds(entry: Measurement, mode: str) -> str:
    value = entry.timings[mode].seconds * 1e3
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"


def _cells(comparison: Comparison, entry: Measurement) -> dict[str, str]:
    cells = {"": entry.name}
    for mode, timing in entry.timings.items():
        cells[f"{mode} ms"] = f"{_milliseconds(entry, mode)} ±{timing.spread / 2:.0%}"
        gain = comparison.speed_up(mode, entry)
        cells["speed-up" if mode == "eager" else f"{mode} speed-up"] = f"{gain:.2f}×" if gain else ""
    if comparison.best_seconds:
        cells["of peak"] = f"{comparison.best_seconds / min(timing.seconds for timing in entry.timings.values()):.1%}"
    if entry.memory is not None:
        cells["peak MiB"] = f"{entry.memory / 2**20:,.1f}"
        if comparison.pairs:
            cells["B/pair"] = f"{entry.memory / comparison.pairs:,.0f}"
    return cells | {"error": f"{entry.error:.0e}"}


def print_rows(title: str, rows: Sequence[dict[str, str]], notes: Sequence[str]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = LOG_WIDTH
    console.print(f"\n{title}", style="bold")
    if rows:
        columns = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for name in columns:
            table.add_column(name, justify="right" if name else "left", overflow="fold")
        for row in rows:
            table.add_row(*(row.get(name, "") for name in columns))
        console.print(table)
    for note in notes:
        console.print(note)


def _record(entry: Measurement) -> dict[str, Any]:
    timings = {mode: timing._asdict() for mode, timing in entry.timings.items()}
    return asdict(entry) | {"timings": timings, "error": None if entry.error == math.inf else entry.error}
