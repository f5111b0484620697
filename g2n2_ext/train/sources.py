"""What the DATA argument of a command means."""

import io
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import track

from g2n2_ext.data import Graphs, read_tu
from g2n2_ext.data.molecule_table import MoleculeTable, read_molecule_table
from g2n2_ext.data.qm9 import MOLECULES, convert_molecules, qm9_rows, read_molecules
from g2n2_ext.data.tu import fetch_tu
from g2n2_ext.files import write_atomically
from g2n2_ext.train.settings import Settings


def load_graphs(source: str, root: Path | None = None) -> Graphs:
    """A zip or folder in TU format, an `.npz` of molecules, "cycles", "qm9", or the name of a TU data set.

    Downloads and conversions are kept under `root`, by default `~/.cache/g2n2`.
    """
    root = root or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "g2n2")
    if source == "cycles":  # before paths: `--out cycles` must not change what the name means
        from g2n2_ext.train.cycles import cycle_counting  # only this source needs networkx

        return cycle_counting()
    if source.lower() == "qm9":
        return read_molecules(cached_qm9(root))
    path = Path(source)
    if source and path.exists():
        return read_molecules(path) if path.suffix.lower() == ".npz" else read_tu(path)
    if re.fullmatch(r"[A-Za-z0-9][\w-]*", source):
        return read_tu(fetch_tu(source, root))
    raise FileNotFoundError(f"there is no file or folder {source!r}")


def load_table(path: Path, settings: Settings, console: Console) -> MoleculeTable:
    return read_molecule_table(
        path,
        settings.targets,
        smiles=settings.smiles,
        task=settings.task,
        split="random" if settings.folds else settings.split,
        split_column=settings.split_column,
        track=lambda rows: track(rows, "Reading", console=console, transient=True, disable=not console.is_terminal),
    )


def cached_qm9(root: Path) -> Path:
    """All of QM9 as an `.npz` file, converted on first use."""
    path = root / "qm9.npz"
    if not path.exists():
        rows = qm9_rows()
        root.mkdir(parents=True, exist_ok=True)
        arrays: dict[str, Any] = convert_molecules(
            track(rows, "Converting QM9, once", total=MOLECULES, console=Console(stderr=True))
        )
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        write_atomically(path, buffer.getvalue())
    return path
