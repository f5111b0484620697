"""A table of molecules as a data set to train on."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from g2n2_ext.data.graphs import Graphs
from g2n2_ext.data.molecules import MoleculeCollector, parse_smiles, scaffold_of, scaffold_parts
from g2n2_ext.data.table import Row, Table, open_table, table_name
from g2n2_ext.data.targets import PARTS, Column, as_answers, guess_targets, read_targets

NO_LABEL = "no label"


class MoleculeTable(NamedTuple):
    graphs: Graphs
    left_out: dict[int, str]  # the reason, by line
    split: str  # how the parts were chosen, in words
    unused: list[str]  # names of columns


def read_molecule_table(
    path: Path | str,
    targets: Sequence[str] = (),
    *,
    smiles: str | None = None,
    task: str | None = None,
    split: str | None = None,
    split_column: str | None = None,
    track: Callable[[list[Row]], Iterable[Row]] = iter,
) -> MoleculeTable:
    """The arguments are the options of `g2n2 train`. `track` wraps the slow pass over the rows, to show progress."""
    table = open_table(Path(path), smiles)
    if not (rows := list(table.rows())):
        raise ValueError(f"{path} has no rows of molecules")
    chosen, divider = [table.find(name) for name in targets], table.find(split_column) if split_column else None
    try:
        return _read(table, rows, list(dict.fromkeys(chosen)), task, split, divider, track)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _read(
    table: Table,
    rows: list[Row],
    chosen: list[int],
    task: str | None,
    split: str | None,
    divider: int | None,
    track: Callable[[list[Row]], Iterable[Row]],
) -> MoleculeTable:
    if table.separator and (faulty := next((row for row in rows if row.fault), None)):
        raise ValueError(
            f"line {faulty.line} has {faulty.fault}: quote cells that hold the separator, and delete any title"
        )
    # A row of units or totals has no molecule, and its cells must not decide what the columns hold.
    left_out = {row.line: row.fault or "no SMILES" for row in rows if not row.cells[table.smiles]}
    if not (rows := [row for row in rows if row.line not in left_out]):
        raise ValueError("no row holds a molecule")
    lines = [row.line for row in rows]
    columns = [Column(name, [row.cells[place] for row in rows], lines) for place, name in enumerate(table.columns)]
    others = {place: column for place, column in enumerate(columns) if place != table.smiles}
    if divider is None and split is None:
        divider = _guess_split_column(others)
    if clash := [place for place in chosen if place in (table.smiles, divider)]:
        raise ValueError(f"{table.columns[clash[0]]} holds the molecules or the split, so it cannot be a target")
    others.pop(-1 if divider is None else divider, None)
    wanted = [columns[place] for place in chosen] or guess_targets(list(others.values()))
    values, class_names = read_targets(wanted, task, table.separator)
    labelled = ~np.isnan(np.stack(list(values.values()))).all(0)

    molecules, scaffolds = MoleculeCollector(), []
    for row, has_label in zip(track(rows), labelled, strict=True):
        try:
            molecule = molecule_of(table, row)
        except ValueError as reason:
            left_out[row.line] = str(reason)
            continue
        if not has_label:
            left_out[row.line] = NO_LABEL
            continue
        molecules.add(molecule)
        scaffolds += [scaffold_of(molecule)] if split == "scaffold" else []
    if not len(molecules):
        raise ValueError(f"no row can be used; line {lines[0]}: {left_out[lines[0]]}")

    kept = np.array([line not in left_out for line in lines])
    answers = as_answers({name: column[kept] for name, column in values.items()}, task, class_names)
    parts, method = None, "at random"
    if divider is not None:
        parts, method = _parts(columns[divider], kept), f"by the column {table.columns[divider]}"
    elif split == "scaffold":
        parts, method = scaffold_parts(scaffolds), "by scaffold"
    unused = [column.name for column in others.values() if column.name and column.name not in values]
    graphs = molecules.graphs(table_name(table.path), parts=parts, **answers)
    return MoleculeTable(graphs, dict(sorted(left_out.items())), method, unused)


def molecule_of(table: Table, row: Row) -> Any:
    """The row's RDKit molecule, or a `ValueError` with the reason."""
    if row.fault:
        raise ValueError(row.fault)
    return parse_smiles(row.cells[table.smiles])


def _guess_split_column(columns: dict[int, Column]) -> int | None:
    """One that says train and test. Other words in it are reported later, so that a typo does not change the split."""
    found = []
    for place, column in columns.items():
        parts = {PARTS.get(cell.lower()) for cell in column.cells} - {None}
        found += [place] if {0, 2} <= parts or (parts and column.name.lower() == "split") else []
    if len(found) > 1:
        names = " and ".join(columns[place].name for place in found)
        raise ValueError(f"{names} each hold a split: choose with --split-column")
    return found[0] if found else None


def _parts(column: Column, kept: np.ndarray) -> Tensor:
    parts = []
    for line, cell in itertools.compress(zip(column.lines, column.cells, strict=True), kept):
        if cell.lower() not in PARTS:
            raise ValueError(f"line {line}: {column.name} is {cell!r}, not train, valid, val or test")
        parts.append(PARTS[cell.lower()])
    return torch.tensor(parts)
