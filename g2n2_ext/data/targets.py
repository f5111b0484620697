"""Which columns of a table are targets, what their cells mean, and what kind of task they make."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

MOST_GUESSED_CLASSES = 10  # a column with more kinds of values makes classes only on request
PARTS = {"train": 0, "training": 0, "valid": 1, "val": 1, "validation": 1, "test": 2, "testing": 2}
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "–", "—", "?"}
_TRUTHS = {"true": 1.0, "yes": 1.0, "active": 1.0, "false": 0.0, "no": 0.0, "inactive": 0.0}
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[-+]?[0-9]+)?")
_NUMBER_LIKE = re.compile(r"\W*\d[\d., ]*(e[-+]?\d+)?\W*")  # also <5, (1.5), 40% and the like
_MAY_HAVE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_IDENTIFIER = re.compile(
    r"(.* )?(id|idx|cid|sid|identifier|name|title|cas|regno|split|fold)( [0-9]+)?|(mol|compound|cmpd|chembl|row)id"
    r"|((row|line|serial|mol|molecule|compound|cas|entry) )?(no|nr|num|number|index)|row|entry|set|unnamed.*|"
)


class Column(NamedTuple):
    name: str
    cells: list[str]
    lines: list[int]

    @property
    def present(self) -> list[str]:
        return [cell for cell in self.cells if cell.lower() not in _MISSING]

    @property
    def is_numeric(self) -> bool:
        """Whether half the cells look like numbers, so that any other is a mistake to report."""
        spelt = [_spelling(cell) for cell in self.present]
        return 2 * sum(cell in _TRUTHS or bool(_NUMBER_LIKE.fullmatch(cell)) for cell in spelt) >= len(spelt) > 0

    @property
    def is_split(self) -> bool:
        return bool(self.present) and all(cell.lower() in PARTS for cell in self.present)

    @property
    def is_identifier(self) -> bool:
        """By its name, or because it numbers the rows: its cells are whole numbers, and none repeats."""
        words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=I[Dd]\b)", " ", self.name).lower())
        is_whole = all(re.fullmatch(r"[0-9]+(\.0*)?", cell) for cell in self.present)
        return bool(_IDENTIFIER.fullmatch(" ".join(words))) or (
            is_whole and len(set(self.present)) == len(self.present) > 2
        )

    def numbers(self, separator: str) -> np.ndarray:
        """float64, with NaN where a label is missing."""
        spelt, values = [_spelling(cell) for cell in self.cells], np.full(len(self.cells), np.nan)
        commas = [cell for cell in spelt if "," in cell]
        # A comma is decimal unless the column also has points, or every comma could mark thousands.
        is_decimal = not any("." in cell for cell in spelt) and (
            separator == ";" or not all(map(_MAY_HAVE_THOUSANDS.fullmatch, commas))
        )
        for row, cell in enumerate(spelt):
            if cell in _TRUTHS:
                values[row] = _TRUTHS[cell]
            elif _NUMBER.fullmatch(cell) and (is_decimal or "," not in cell):
                values[row] = float(cell.replace(",", "."))
            elif cell not in _MISSING:
                remedy = "write decimals with a point, and no thousands marks" if "," in cell else "correct or empty it"
                raise ValueError(
                    f"line {self.lines[row]}: {self.name} is {self.cells[row]!r}, not a plain number: {remedy}"
                )
        return values


def _spelling(cell: str) -> str:
    return cell.lower().replace("−", "-")


def guess_targets(columns: Sequence[Column]) -> list[Column]:
    """The columns of numbers, or else the one column of a few repeated words."""
    candidates = [c for c in columns if len(set(c.present)) > 1 and not c.is_identifier and not c.is_split]
    if numeric := [column for column in candidates if column.is_numeric]:
        return numeric
    worded = [c for c in candidates if len(set(c.present)) <= min(MOST_GUESSED_CLASSES, len(c.present) // 2)]
    if len(worded) != 1:
        names = ", ".join(column.name for column in columns) or "none"
        raise ValueError(f"no column is clearly the target: choose with --target (other columns: {names})")
    return worded


def read_targets(
    columns: Sequence[Column], task: str | None, separator: str
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Each column's numbers. A lone column of words is numbered, and then its words come second."""
    names = [column.name for column in columns]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two columns are called {twice[0]!r}: rename one")
    if len(columns) == 1 and task in (None, "classes") and not columns[0].is_numeric:
        words = sorted(set(columns[0].present))
        if task is None and 2 * len(words) > len(columns[0].present):
            raise ValueError(f"{names[0]} holds neither numbers nor a few classes")
        number = {word: place for place, word in enumerate(words)}
        return {names[0]: np.array([number.get(cell, math.nan) for cell in columns[0].cells], dtype=float)}, words
    return {column.name: column.numbers(separator) for column in columns}, []


def as_answers(targets: Mapping[str, np.ndarray], task: str | None, class_names: Sequence[str] = ()) -> dict[str, Any]:
    """The fields of `Graphs` that hold these targets. Without a `task`, their values decide it."""
    kinds = {name: np.unique(values[~np.isnan(values)]) for name, values in targets.items()}
    others = [name for name, values in kinds.items() if not np.isin(values, (0, 1)).all()]
    (first, values), is_single = next(iter(kinds.items())), len(kinds) == 1
    is_whole = bool((values == values.round()).all())
    if task is None and 0 < len(others) < len(kinds):
        flag = next(name for name in kinds if name not in others)
        raise ValueError(f"{flag} is 0 or 1, but {others[0]} is not: choose with --target, or add --task regression")
    if task is None:
        is_few = is_single and is_whole and len(values) <= min(MOST_GUESSED_CLASSES, len(targets[first]) // 2)
        task = "classes" if class_names else "binary" if not others else "classes" if is_few else "regression"
    if task == "binary" and others:
        raise ValueError(f"a binary task needs 0 or 1, but {others[0]} has other values")
    if task != "classes":
        return {"targets": {name: torch.from_numpy(v) for name, v in targets.items()}, "binary": task == "binary"}
    if not (is_single and is_whole) or np.isnan(targets[first]).any():
        raise ValueError("classes need one target, which is a word or a whole number for every graph")
    return {
        "classes": torch.from_numpy(targets[first]).long(),
        "class_column": first,
        "class_names": tuple(class_names),
    }
