"""A file of molecules as rows of text, read lazily: CSV, TSV or SDF, plain or compressed."""

import bz2
import csv
import gzip
import itertools
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from g2n2_ext.data.molecules import read_sdf_record

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SUFFIXES = (".csv", ".tsv", ".sdf")
_SEPARATORS = ",;\t|"
_MOST_TITLE_ROWS = 20
_SDF_PROPERTY = re.compile(r">.*?<(.+)>")


class Row(NamedTuple):
    line: int
    cells: list[str]  # one for each column, without the spaces around it
    fault: str = ""  # why the cells cannot be trusted


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[str]
    smiles: int  # the column of the molecules
    separator: str
    rows: Callable[[], Iterator[Row]]

    def find(self, name: str) -> int:
        """The column of this name, in any letter case."""
        if found := _named(self.columns, name):
            return _only(self.path, self.columns, found, "rename one")
        raise ValueError(f"{self.path} has no column {name!r}: its columns are {', '.join(self.columns)}")


def _without_compression(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _OPENERS else path


def is_table(source: str | Path) -> bool:
    return _without_compression(Path(source)).suffix.lower() in _SUFFIXES and not Path(source).is_dir()


def table_name(path: Path) -> str:
    return _without_compression(path).stem


def open_table(path: Path, smiles: str | None = None, usual_smiles: str | None = None) -> Table:
    """The header is the first row that names a SMILES column: `smiles`, or else `usual_smiles` or a common name."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {str(path)!r}")
    if _without_compression(path).suffix.lower() == ".sdf":
        return _open_sdf(path)
    first = ""
    for line, text in enumerate(itertools.islice(_lines(path), _MOST_TITLE_ROWS + 1), 1):
        splits = {mark: _cells(text, mark) for mark in _SEPARATORS}
        separator = max(
            splits, key=lambda mark: (bool(_smiles_columns(splits[mark], smiles, usual_smiles)), len(splits[mark]))
        )
        if found := _smiles_columns(splits[separator], smiles, usual_smiles):
            columns = splits[separator]
            while not columns[-1]:
                columns.pop()
            place = _only(path, columns, found, "choose with --smiles")
            return Table(path, columns, place, separator, _csv_reader(path, line, separator, columns))
        first = first or text.strip()
    wanted = f"no column {smiles!r}" if smiles else "no column of SMILES: name it with --smiles"
    raise ValueError(f"{path} has {wanted}. Its first line is {first[:100]!r}" if first else f"{path} is empty")


def _lines(path: Path) -> Iterator[str]:
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig") as file:
            for text in file:
                if "\0" in text:
                    raise UnicodeError
                yield text
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _cells(text: str, separator: str) -> list[str]:
    cells = next(csv.reader([text[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _named(columns: list[str], name: str) -> list[int]:
    exact = [place for place, column in enumerate(columns) if column == name]
    return exact or [place for place, column in enumerate(columns) if column.casefold() == name.strip().casefold()]


def _smiles_columns(columns: list[str], name: str | None, usual: str | None) -> list[int]:
    if name:
        return _named(columns, name)
    # Two words at most, so that a title which mentions SMILES is no header.
    common = re.compile(r"([a-z]+[ _.-]?)?smiles|smiles[ _.-]?\w+|smi|mol", re.IGNORECASE)
    alike = [place for place, column in enumerate(columns) if common.fullmatch(column)]
    return (_named(columns, usual) if usual else []) or _named(columns, "smiles") or alike


def _only(path: Path, columns: list[str], found: list[int], remedy: str) -> int:
    if len(found) > 1:
        raise ValueError(f"{path} has the columns {' and '.join(repr(columns[place]) for place in found)}: {remedy}")
    return found[0]


def _csv_reader(path: Path, header_line: int, separator: str, columns: list[str]) -> Callable[[], Iterator[Row]]:
    def rows() -> Iterator[Row]:
        # A space after a closing quote is harmless, but a strict reader would refuse it.
        padding = re.compile(rf'(?<=[^"]") +(?={re.escape(separator)}|$)')
        lines = (padding.sub("", text) for text in itertools.islice(_lines(path), header_line, None))
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        line, width = header_line + 1, len(columns)
        try:
            for fields in reader:
                cells = [cell.strip() for cell in fields] + [""] * (width - len(fields))
                if any(cells[width:]):
                    yield Row(line, cells[:width], f"{len(cells)} cells, but line {header_line} names {width} columns")
                elif any(cells) and cells[:width] != columns:  # joined files repeat their header
                    yield Row(line, cells[:width])
                line = header_line + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f"{path}, line {line}: a quoted cell does not end properly ({error})") from error

    return rows


def _open_sdf(path: Path) -> Table:
    """Its columns are each record's title, its molecule as SMILES, and the properties of all records."""
    properties = list(dict.fromkeys(found[1] for text in _lines(path) if (found := _SDF_PROPERTY.match(text))))

    def rows() -> Iterator[Row]:
        record: list[str] = []
        for line, text in enumerate(itertools.chain(_lines(path), ["$$$$"]), 1):
            if not text.startswith("$$$$"):
                record.append(text)
                continue
            if "".join(record).strip():
                smiles, values = read_sdf_record("".join(record) + "\n$$$$\n")
                cells = [record[0].strip(), smiles, *(values.get(name, "").strip() for name in properties)]
                yield Row(line - len(record), cells, "" if smiles else "RDKit cannot read the record")
            record = []

    taken = {name.casefold() for name in properties}
    own = [f"record_{name}" if name in taken else name for name in ("title", "smiles")]
    return Table(path, [*own, *properties], 1, "", rows)
