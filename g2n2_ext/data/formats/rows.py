"""An edge list's text as rows of fields. A separator is taken only if it is the one that fits every line."""

import ast
import csv
import functools
import re
from dataclasses import dataclass, field

from g2n2_ext.data.formats.columns import MOST_TITLE_ROWS, Row, end_columns
from g2n2_ext.data.formats.listing import Attributes, ReadOptions
from g2n2_ext.data.labels import NUMERAL

SPACE = " "  # any run of spaces and tabs
DECIMAL_COMMA = re.compile(r"[-+]?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?")
_MARKS = "\t;,|"
_SEPARATOR_NAMES = {"space": SPACE, "tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";"}
_STAND_IN = "\x1f"  # for a separator of several characters, which the csv module does not take
_QUOTED = re.compile(r'(?<![^\s,;|])"((?:[^"\n]|"")*)"')
_DICTIONARY = re.compile(r"[\s,;|](?=\{)")
_COMMENT = re.compile(r"[ \t]# ")
_TUPLE = re.compile(r"(?<![^\s,;|])(\([^()\"\n]*, [^()\"\n]*\))(?![^\s,;|])")  # as networkx names a grid's nodes
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)|np\.(True|False)_")


@dataclass
class Table:
    """Attributes:
    settled: whether the user, a header or networkx's own format leaves no doubt about the separator.
    quoted: the fields that stood in quotes, and so are meant as they are.
    skipped: the comment lines that have no space after their # or %, split as if they were rows.
    """

    rows: list[Row]
    separator: str
    settled: bool
    quoted: set[str] = field(default_factory=set)
    skipped: list[Row] = field(default_factory=list)


@dataclass
class _Lines:
    """The lines that hold data, less their comments and dictionaries."""

    numbers: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    dictionaries: dict[int, Attributes] = field(default_factory=dict)  # by line number, as are the next two
    end_comments: dict[int, str] = field(default_factory=dict)
    tight_comments: dict[int, str] = field(default_factory=dict)
    spaced_dictionaries: int = 0


def split_table(text: str, suffix: str, options: ReadOptions) -> Table:
    lines = _lines(text, options.comments)
    if options.separator is None and _is_from_networkx(lines):
        separator, settled, quoted = SPACE, True, set()
        fields = [line.split(SPACE) for line in lines.texts]
    else:
        body = "\n".join(lines.texts)
        if "(" in body and '"' not in body:
            body = _TUPLE.sub(r'"\1"', body)
        if body.count(";") == len(lines.texts) and all(line.rstrip().endswith(";") for line in lines.texts):
            body = body.replace(";", "")  # it ends each line, as in DOT
        if options.separator is not None:
            separator, settled = _SEPARATOR_NAMES.get(options.separator.lower(), options.separator), True
        else:
            separator, settled = _choose_separator(body, lines, suffix)
        quoted = {name.replace('""', '"').strip() for name in _QUOTED.findall(body)} if '"' in body else set()
        fields = _split(body.split("\n"), lines.numbers, separator) if lines.texts else []

    _refuse_cut_fields(lines, fields, separator)
    rows = map(Row, lines.numbers, fields, map(lines.dictionaries.get, lines.numbers))
    skipped = []
    for number, line in lines.tight_comments.items():
        head, *dictionary = _DICTIONARY.split(line, maxsplit=1)
        names = head.split(None if separator == SPACE else separator)
        skipped.append(Row(number, [name.strip() for name in names], {} if dictionary else None))
    return Table([row for row in rows if row.fields], separator, settled, quoted, skipped)


def _refuse_cut_fields(lines: _Lines, rows: list[list[str]], separator: str) -> None:
    """What was taken for a comment may be the rest of a row, after a name such as `Flat # 4`."""
    width = max(map(len, rows), default=0) if lines.end_comments else 0
    for number, fields in zip(lines.numbers, rows, strict=True) if lines.end_comments else ():
        comment = lines.end_comments.get(number, "")
        if separator == SPACE:
            doubtful = comment.endswith("}") or (len(fields) < width and NUMERAL.fullmatch(comment.split(SPACE)[-1]))
        else:
            doubtful = separator in comment or comment.isdigit()
        if doubtful:
            raise ValueError(
                f"line {number}: '# {comment[:40]}' may be a comment or part of the row: "
                "add --no-comments, or put the comment on a line of its own"
            )


def _lines(text: str, comments: bool) -> _Lines:
    lines, evaluate = _Lines(), functools.lru_cache(4096)(_dictionary)
    for number, line in enumerate(text.split("\n"), start=1):
        stripped = line.strip()
        if not stripped or stripped.startswith("```"):  # a fence, copied from Markdown
            continue
        if comments and stripped[0] in "#%":
            if stripped.lower().startswith("%%matrixmarket"):
                raise ValueError("this is a Matrix Market file: delete its first line and the line of sizes")
            if stripped.lstrip("#%")[:1].strip():
                lines.tight_comments[number] = stripped
            continue
        if "#" in line or "{" in line:
            masked = _QUOTED.sub(lambda quoted: "q" * len(quoted[0]), line) if '"' in line else line
            comment, start = comments and _COMMENT.search(masked), _DICTIONARY.search(line)
            if start and masked[start.end()] == "{" and not (comment and comment.start() < start.start()):
                if (attributes := evaluate(line[start.end() :])) is None:
                    raise ValueError(f"line {number}: the attributes are not a dictionary such as {{'label': 1}}")
                lines.dictionaries[number], line = attributes, line[: start.start()]
                lines.spaced_dictionaries += start[0] == SPACE
            elif comment:
                lines.end_comments[number], line = line[comment.end() :].strip(), line[: comment.start()]
        lines.numbers.append(number)
        lines.texts.append(line.strip(SPACE))
    return lines


def _dictionary(text: str) -> Attributes | None:
    try:
        value = ast.literal_eval(_NUMPY_SCALAR.sub(r"\1\2", text) if "np." in text else text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return value if isinstance(value, dict) else None


def _is_from_networkx(lines: _Lines) -> bool:
    """Whether every line is `u v {...}`, where names are as they stand, and no other separator fits."""
    texts = lines.texts
    return (
        lines.spaced_dictionaries == len(texts)
        and all(text.count(SPACE) == 1 and "\t" not in text for text in texts)
        and not any(all(mark in text for text in texts) for mark in _MARKS)
        and not any(text.count('"') == 2 and text[0] == text[-1] == '"' for text in texts)
    )


def _split(texts: list[str], numbers: list[int], separator: str) -> list[list[str]]:
    if separator == SPACE:
        texts = [text.replace("\t", SPACE).strip(SPACE) for text in texts]
    elif len(separator) > 1:
        texts, separator = [text.replace(separator, _STAND_IN) for text in texts], _STAND_IN
    if any('" ' in text for text in texts) and separator != SPACE:  # the csv module allows no space after a quote
        texts = [re.sub(rf"{_QUOTED.pattern} +(?={re.escape(separator)})", r'"\1"', text) for text in texts]
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=True)
    rows: list[list[str]] = []
    try:
        for fields in reader:
            if reader.line_num > len(rows) + 1:
                raise csv.Error("the quote is not closed")
            fields = [name.strip() for name in fields]
            while fields and not fields[-1]:
                fields.pop()
            rows.append(fields)
    except csv.Error as error:
        raise ValueError(
            f"line {numbers[len(rows)]}: a quoted field must end at a separator on its line ({error})"
        ) from error
    return rows


def _choose_separator(body: str, lines: _Lines, suffix: str) -> tuple[str, bool]:
    """The separator, and whether a header settled it."""
    bare = _QUOTED.sub("q", body) if '"' in body else body
    if not any(mark in bare for mark in _MARKS):
        return SPACE, False
    if SPACE in bare or "\t" in bare:  # white space beside a mark only pads it
        bare = re.sub(r"(?<![ \t])[ \t]*([;,|])[ \t]*", r"\1", bare)
    texts, marks = bare.split("\n"), [mark for mark in _MARKS if mark in bare]

    def lacking(separator: str, start: int = 0) -> int | None:
        """The place of the first line that has several fields by another separator, and only one by this."""
        own, other = re.compile(r"\S[ \t]+\S" if separator == SPACE else re.escape(separator)), re.compile(r"[\s;,|]")
        lone = (place for place in range(start, len(texts)) if not own.search(texts[place]))
        return next((place for place in lone if other.search(texts[place].strip())), None)

    for place, line in enumerate(body.split("\n", MOST_TITLE_ROWS + 1)[: MOST_TITLE_ROWS + 1]):
        for separator in (*marks, SPACE):
            if end_columns(line.split(separator)) and (lacks := lacking(separator, place)) is None:
                return separator, True
            if end_columns(line.split(separator)) and separator not in ("\t", SPACE):
                raise _lacks(lines.numbers[lacks or 0], separator)

    fitting = [separator for separator in (*marks, SPACE) if lacking(separator) is None]
    if fitting and SPACE not in fitting and _has_even_words(body, fitting[0], bool(lines.spaced_dictionaries)):
        fitting.append(SPACE)
    if "," in fitting and any(_has_decimal_commas(texts, other) for other in fitting if other != ","):
        fitting.remove(",")
    if "\t" in fitting and not (suffix == ".csv" and "," in fitting):
        return "\t", False
    if {",", ";"} & set(fitting) and not lines.spaced_dictionaries and _spaces_are_in_names(body, suffix):
        fitting = [separator for separator in fitting if separator in "\t,;"]
    if len(fitting) > 1:
        names = " or ".join(map(_option_value, fitting))
        raise ValueError(f"line {lines.numbers[0]} and the others can be split at {names}: choose with --separator")
    if not fitting:
        first = next((mark for mark in marks if mark in texts[0]), SPACE)
        raise _lacks(lines.numbers[lacking(first) or 0], first)
    return fitting[0], False


def _spaces_are_in_names(body: str, suffix: str) -> bool:
    """Where commas fit too: so in a .csv file, or with three words on a line, unless the spaces lead to weights."""
    words = [line.split() for line in body.split("\n")] if SPACE in body else []
    most = 2 if suffix == ".csv" else 3
    if words and all(1 < len(line) <= most and NUMERAL.fullmatch(line[-1]) for line in words):
        return False
    return suffix == ".csv" or any(len(line) > 2 for line in words)


def _has_even_words(body: str, mark: str, has_dictionaries: bool) -> bool:
    """Whether spaces may separate after all, between names that end in the mark, as networkx would write them."""
    texts = body.split("\n") if SPACE in body else []
    inside = re.compile(rf"\S{re.escape(mark)}\S")
    uneven_marks = len({(text.count(mark), len(inside.findall(text))) for text in texts}) > 1
    return (has_dictionaries or uneven_marks) and {len(text.split()) for text in texts} in ({2}, {3})


def _has_decimal_commas(texts: list[str], separator: str) -> bool:
    """Whether, split at this separator, commas are left only in numbers after the two nodes."""
    return all(
        "," not in value or (place >= 2 and DECIMAL_COMMA.fullmatch(value))
        for text in texts
        for place, value in enumerate(text.split(None if separator == SPACE else separator))
    )


def _option_value(separator: str) -> str:
    return {SPACE: "space", "\t": "tab"}.get(separator, repr(separator))


def _lacks(number: int, separator: str) -> ValueError:
    return ValueError(
        f"line {number} lacks the {_option_value(separator)} that separates other lines' fields: "
        "use one separator, start a title with #, or name the separator with --separator"
    )
