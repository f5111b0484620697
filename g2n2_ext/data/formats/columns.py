"""Whether an edge list's first row names its columns, and which of them hold the two nodes."""

import re
import string
from typing import NamedTuple

from g2n2_ext.data.formats.listing import Attributes
from g2n2_ext.data.labels import NUMERAL

MOST_TITLE_ROWS = 8
_NAMED = r"(node|vertex)?({})(node|vertex)?(id|name|index|idx)?"
_NUMBERED = r"((node|vertex|gene|protein)(id)?[{1}{0}]|id{0})"
_SOURCE = re.compile(f"{_NAMED.format('source|src|from|origin')}|{_NUMBERED.format(1, 'a')}")
_TARGET = re.compile(f"{_NAMED.format('target|tgt|trg|dst|dest|destination|to')}|{_NUMBERED.format(2, 'b')}")
_NUMERIC = re.compile(f"[0-9]+|{NUMERAL.pattern}")  # ids may have leading zeros
_LETTER_HEADERS = ("uv", "ij", "xy", "st")
_SETTLE = (
    "add --header if it names the columns (the nodes' first), or --no-header if it holds nodes, or start a title with #"
)


class Row(NamedTuple):
    number: int  # of the line
    fields: list[str]
    attributes: Attributes | None  # from a dictionary that ends the line


def end_columns(fields: list[str]) -> list[int]:
    """Where a row names the source and the target, if it names both. `source` goes before `source_name`."""
    words = [{"V1": "vertex1", "V2": "vertex2"}.get(name.strip(' "'), name) for name in fields]  # as R names columns
    words = [re.sub(r'[ _."-]', "", word.lower()) for word in words]
    found = [[place for place, word in enumerate(words) if end.fullmatch(word)] for end in (_SOURCE, _TARGET)]
    return [min(places, key=lambda place: len(words[place])) for places in found] if all(found) else []


def take_header(rows: list[Row], header: bool | None, delimited: bool) -> tuple[list[str] | None, list[Row]]:
    """The names of the attribute columns if there is a header, and the other rows with their two nodes first.

    `delimited` says that spaces do not separate, so that a title is one field.
    """
    place = None if header is False else _known_header(rows, header, delimited)
    if place is None and not (header or (header is None and _has_unnamed_index(rows))):
        return None, rows
    (number, names, _), others = rows[place or 0], rows[(place or 0) + 1 :]
    indexed = not names[0]  # pandas and R write the row numbers under an empty name
    if indexed and _is_matrix(names, others):
        raise ValueError(f"line {number} starts an adjacency matrix, which is no edge list: save a row for each edge")
    ends = end_columns(names) or [int(indexed), int(indexed) + 1]
    width = max(len(names), ends[1] + 1)
    attributes = [column for column in range(indexed, len(names)) if column not in ends]
    titles = [names[column] or f"column {column + 1}" for column in attributes]
    if repeated := next((title for title in titles if titles.count(title) > 1), None):
        raise ValueError(f"line {number} names two columns {repeated!r}: rename one")
    order = ends + attributes
    for row in others:
        fields = row.fields
        if fields == names and end_columns(names) and header is None:
            raise ValueError(f"line {row.number} repeats the header of line {number}: delete it")
        if len(fields) > width:
            raise ValueError(f"line {row.number} has {len(fields)} fields, but line {number} names {width} columns")
        fields += [""] * (width - len(fields))
        fields[:] = [fields[column] for column in order]
    return titles, others


def _known_header(rows: list[Row], header: bool | None, delimited: bool) -> int | None:
    """The place of a row that names the source and the target, below any title."""
    candidates = enumerate(rows[: MOST_TITLE_ROWS + 1])
    place = next((place for place, row in candidates if row.attributes is None and end_columns(row.fields)), None)
    if place is None:
        return None
    number, names, _ = rows[place]
    if header is None and sorted(end_columns(names)) == [0, 1]:
        # Nodes may be called node1 or source as well, but then so are others.
        stems = {name.rstrip(string.digits) for name in names[:2]}
        numbered, others = stems != set(names[:2]), [row.fields for row in rows if row.fields != names]
        shared = any(name.rstrip(string.digits) in stems for fields in others for name in fields[:2])
        if (shared and (numbered or place)) or (numbered and not others):
            return None
        if shared or any(map(NUMERAL.fullmatch, names[2:])):
            raise ValueError(f"line {number} may name the columns or be an edge: add --header or --no-header")
    if any(not delimited or sum(map(bool, row.fields)) > 1 for row in rows[:place]) and not (header and delimited):
        if header:
            return None
        raise ValueError(
            f"line {number} names the columns, but is not the first: start a title with #, "
            "or add --no-header if it is an edge"
        )
    return place


def _has_unnamed_index(rows: list[Row]) -> bool:
    """Whether pandas or R wrote the table with its row numbers, which makes the first row a header."""
    start = rows[0].fields
    counted = all(row.fields[0].isdigit() and len(row.fields) > 1 for row in rows[1:])
    return len(start) >= 3 and not start[0] and all(start[1:]) and counted and len(rows) > 1


def _is_matrix(names: list[str], rows: list[Row]) -> bool:
    """Whether three or more rows are named as the columns are, and the table is symmetric or has a zero diagonal."""
    if len(rows) < 3 or len(rows) != len(names) - 1 or any(len(row.fields) != len(names) for row in rows):
        return False
    cells = [tuple(row.fields[1:]) for row in rows]
    hollow = all(line[place] in ("0", "0.0") for place, line in enumerate(cells))
    return [row.fields[0] for row in rows] == names[1:] and (hollow or cells == list(zip(*cells, strict=True)))


def _form(name: str) -> str:
    """Names of one form are likely of one kind: numbers, single letters, or a stem with a number."""
    if NUMERAL.fullmatch(name):
        return "0"
    return "a" if len(name) == 1 else re.sub(r"[0-9]+", "0", name)


def refuse_doubtful_start(rows: list[Row], delimited: bool) -> None:
    """Refuse a first row that could be a title, a header or a count as well as an edge."""
    if len(rows) < 2 or rows[0].attributes is not None:
        return
    (number, first, _), others = rows[0], rows[1:]
    ends, names = first[:2], {name for row in others for name in row.fields[:2]}
    top = [row.fields[:2] for row in rows[: MOST_TITLE_ROWS + 1]]
    text_rows = next((place for place, fields in enumerate(top) if _NUMERIC.fullmatch(fields[0])), 0)
    words = [name for fields in top[:text_rows] for name in fields]
    below = (name for row in rows[text_rows:] for name in row.fields[:2])
    if words and len(set(words)) == len(words) and all(map(_NUMERIC.fullmatch, below)):
        raise ValueError(f"line {number} may be a title, a header or an edge: {_SETTLE}")
    if names.isdisjoint(ends) and not any(map(_NUMERIC.fullmatch, first)):
        unlike = not set(map(_form, ends)) <= set(map(_form, names))
        weighted = len(first) > 2 and all(NUMERAL.fullmatch(row.fields[2]) for row in others if len(row.fields) > 2)
        if unlike or weighted or "".join(ends).lower() in _LETTER_HEADERS:
            raise ValueError(f"line {number} may be a title, a header or an edge: {_SETTLE}")
    if delimited and first == ["0", "1", "2"][: max(2, len(first))]:  # what pandas calls columns that have no names
        repeated = sum(sorted(row.fields[:2]) == ends for row in others) == 1
        if repeated or not any(map(NUMERAL.fullmatch, names)):
            raise ValueError(f"line {number} may number the columns or be an edge: add --header or --no-header")
    if all(name.isdecimal() for name in first) and len(first) <= 2 and len(others) >= 3:
        nodes, *edges = map(int, first)
        numbered = all(name.isdecimal() and int(name) <= nodes for name in names)
        if numbered and nodes == len(names) and edges in ([], [len(others)]):
            raise ValueError(
                f"line {number} may count the nodes and edges or hold nodes: add --header to skip it, or --no-header"
            )
