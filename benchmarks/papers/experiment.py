"""What the scripts of the papers' tables share."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.table import Table

from g2n2_ext.cli import run_app
from g2n2_ext.cli.progress import plain_console
from g2n2_ext.train.loop import Fit, Observer

Quick = Annotated[bool, typer.Option("--quick", help="A short trial of every step, in place of the full protocol.")]
Out = Annotated[
    Path | None, typer.Option(help="Runs are kept here, and go on where they stopped.", show_default="in runs/")
]
Epochs = Annotated[int | None, typer.Option(min=1, help="In place of the protocol's.")]

SECONDS_BETWEEN_LINES = 20


class Heartbeat(Observer):
    """Says on standard error, now and then, how far a run is."""

    def __init__(self, name: str) -> None:
        self.name, self._fits, self._due = name, 0, 0.0

    def started(self, fit: Fit) -> None:
        self._fits += 1

    def finished_epoch(self, fit: Fit) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + SECONDS_BETWEEN_LINES
            fold = f", fold {self._fits}" if fit.settings.folds else ""
            plain_console(stderr=True).print(
                f"{self.name}{fold}: epoch {len(fit.history)} of {fit.settings.epochs}, "
                f"validation loss {fit.history[-1]['valid_loss']:.4g}"
            )


def run_folder(out: Path | None, table: str, quick: bool) -> Path:
    return out or Path("runs", f"{table}-quick" if quick else table)


def choose(what: str, wanted: Sequence[str] | None, known: Sequence[str]) -> list[str]:
    """The `known` names that were asked for, in any letter case, or all of them."""
    by_lower = {name.lower(): name for name in known}
    if unknown := [name for name in wanted or () if name.lower() not in by_lower]:
        raise ValueError(f"there is no {what} {unknown[0]!r}: choose from {', '.join(known)}")
    return list(dict.fromkeys(by_lower[name.lower()] for name in wanted or known))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*header, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    plain_console(width=200).print(table)


def run_script(main: Callable[..., None]) -> None:
    app = typer.Typer(add_completion=False)
    app.command()(main)
    run_app(app)
