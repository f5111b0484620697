"""Predictions for a table of molecules, a few thousand rows at a time."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from g2n2_ext.data.molecule_table import molecule_of
from g2n2_ext.data.molecules import MoleculeCollector
from g2n2_ext.data.table import Row, Table
from g2n2_ext.text import spreadsheet_text
from g2n2_ext.train.checkpoint import Checkpoint
from g2n2_ext.train.predict import NOTE, answer_columns, check_origin, csv_text, predict

ROWS_AT_ONCE = 2048
_SIGNED_NUMBER = re.compile(r"[-+]?[0-9.,]+([eE][-+]?[0-9]+)?")


def predict_table(
    checkpoints: Sequence[Checkpoint], table: Table, device: torch.device, counts: Counter[str]
) -> Iterator[str]:
    """Pieces of a CSV file: the table's columns, the answers, and a note on rows that failed or have unseen labels.

    `counts` gains the numbers of "rows", and of those that "failed" or are "flagged".
    """
    check_origin(checkpoints[0].encoding, "smiles")
    added = [*answer_columns(checkpoints[0].encoding), NOTE]
    taken = {name.casefold() for name in added}
    header = [f"{name}_input" if name.casefold() in taken else name for name in table.columns]
    yield csv_text([list(map(_as_text, [*header, *added]))])
    rows = table.rows()
    while chunk := list(itertools.islice(rows, ROWS_AT_ONCE)):
        yield csv_text(_answer(checkpoints, table, chunk, device, counts))


def _answer(
    checkpoints: Sequence[Checkpoint], table: Table, rows: list[Row], device: torch.device, counts: Counter[str]
) -> list[list[str]]:
    molecules, failed = MoleculeCollector(), {}
    for row in rows:
        try:
            molecules.add(molecule_of(table, row))
        except ValueError as reason:
            failed[row.line] = str(reason)
    answers: Iterator[list[str]] = iter(())
    if len(molecules):
        found = predict(
            checkpoints, molecules.graphs(f"the {len(molecules):,} molecules from line {rows[0].line}"), device
        )
        answers = ([*cells, found.notes.get(graph, "")] for graph, cells in enumerate(found.cells()))
        counts["flagged"] += len(found.notes)
    counts.update(rows=len(rows), failed=len(failed))
    nothing = [""] * len(answer_columns(checkpoints[0].encoding))
    return [
        [*map(_as_text, row.cells), *([*nothing, failed[row.line]] if row.line in failed else next(answers))]
        for row in rows
    ]


def _as_text(cell: str) -> str:
    return cell if not cell or _SIGNED_NUMBER.fullmatch(cell) else spreadsheet_text(cell)
