"""The `g2n2` command. Each module imports its libraries inside its command, so that start-up stays quick."""

import io
import sys

import typer

from g2n2_ext.cli.bench import bench
from g2n2_ext.cli.ged import app as ged
from g2n2_ext.cli.grammar import grammar
from g2n2_ext.cli.info import info
from g2n2_ext.cli.predict import predict
from g2n2_ext.cli.train import train
from g2n2_ext.cli.tune import tune
from g2n2_ext.cli.wl import wl
from g2n2_ext.text import one_line

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(train)
app.command()(predict)
app.command()(bench)
app.command()(tune)
app.command()(info)
app.command()(wl)
app.add_typer(grammar, name="grammar")
app.add_typer(ged, name="ged")


@app.callback()
def describe() -> None:
    """Fast 3-WL graph networks, assignment, edit distance, matrix grammars and the k-WL test."""


def run_app(command: typer.Typer, name: str | None = None) -> None:
    """Bad input raises ValueError or OSError below this point, and ends here as one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that cannot show → or ᵀ still gets the result
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command(prog_name=name)
    except (ValueError, OSError) as error:
        sys.exit(f"{name or 'error'}: {one_line(error)}")
    except (MemoryError, RuntimeError) as error:
        from g2n2_ext.memory import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        sys.exit(f"{name or 'error'}: out of memory: close other programs, or give smaller or fewer graphs")


def main() -> None:
    run_app(app, "g2n2")
