"""Edge lists. They have no standard, so whatever could mean two graphs is refused with the option that settles it."""

import re
import unicodedata
from collections import Counter

from g2n2_ext.data.formats.columns import Row, refuse_doubtful_start, take_header
from g2n2_ext.data.formats.listing import Listing, ReadOptions
from g2n2_ext.data.formats.rows import DECIMAL_COMMA, SPACE, Table, split_table
from g2n2_ext.data.labels import NUMERAL, typed_value

_ARROW = re.compile(r"<?[-=]+>|<-+|[→↔]|^[-–—=:]+$|(?<=\w)--(?=\w)")
_SEVERAL_FIELDS = re.compile(r"\t|^[0-9]+( +[0-9]+)+$| [0-9]*\.[0-9]+$")
_POINT_NUMBER = re.compile(r"[-+]?([1-9][0-9]{0,2}([,\s][0-9]{3})+|[0-9]+)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_COMMA_NUMBER = re.compile(r"[-+]?([1-9][0-9]{0,2}([.\s][0-9]{3})+|[0-9]+)(,[0-9]+)?([eE][-+]?[0-9]+)?")
_DIRECTIONS = {"directed": True, "undirected": False, "mutual": False}


def parse_edge_list(text: str, suffix: str, options: ReadOptions) -> list[Listing]:
    """One graph, whose node names are strings, or none if the file has no rows."""
    table = split_table(unicodedata.normalize("NFC", text), suffix, options)
    columns, rows = None, table.rows
    if rows:
        columns, rows = take_header(rows, options.header, delimited=table.separator != SPACE)
    if columns is None:
        _tidy_plain_rows(rows, table, options)
    names = dict.fromkeys(name for row in rows for name in row.fields[:2])
    names.pop("", None)
    _refuse_lost_rows(table, names, columns)
    if not table.rows:
        return []
    if options.comments and any("#" in name for name in names):
        _refuse_joined_comments(rows, names, table.quoted, has_header=columns is not None)
    if columns is None and not table.settled:
        _refuse_leftover_syntax(rows, names, table)
        _refuse_other_layouts(rows, names, table)
    if columns is None and options.header is None:
        refuse_doubtful_start(rows, delimited=table.separator != SPACE)
    if _unify_whole_floats(rows, names, table.quoted):
        names = dict.fromkeys(name for row in rows for name in row.fields[:2] if name)
    return [_listing(rows, names, ["label"] if columns is None else columns, table.separator, options)]


def _tidy_plain_rows(rows: list[Row], table: Table, options: ReadOptions) -> None:
    """Without a header, tabs may indent and align, and `#note` after an edge is a comment unless all labels are so."""
    if table.separator == "\t":
        for row in rows:
            if "" in row.fields:
                row.fields[:] = filter(None, row.fields)
    longer = [row.fields for row in rows if len(row.fields) > 2]
    if options.comments and not (len(longer) == len(rows) and all(len(f) == 3 and f[2][:1] == "#" for f in longer)):
        for fields in longer if table.separator in (SPACE, "\t") else ():
            for place in range(2, len(fields)):
                if fields[place][0] == "#" and fields[place] not in table.quoted and fields[place:] != ["#"]:
                    del fields[place:]
                    break
    for number, fields, attributes in rows if longer else ():
        if len(fields) > 3 or (len(fields) > 2 and attributes is not None):
            remedy = "put names with spaces in quotes, or " if table.separator == SPACE else ""
            raise ValueError(
                f"line {number} has {len(fields)} fields, not two nodes and at most one value or dictionary: {remedy}"
                "name the columns in a first row (source target ...), and start a title with #"
            )


def _first_with(rows: list[Row], name: str) -> int:
    return next(row.number for row in rows if name in row.fields[:2])


def _refuse_lost_rows(table: Table, names: dict[str, None], columns: list[str] | None) -> None:
    """A line such as `#ai,ml` is a comment, unless the file gives reason to think that a node is called #ai."""
    start = table.rows[0].number if table.rows else 0
    widths = {len(row.fields) for row in table.rows} - {1} if table.skipped else set()
    numbered = bool(names) and all(map(str.isdigit, names))
    for number, fields, attributes in table.skipped:
        first, *rest = fields
        # A row that was commented out starts with a number, or with a node that other rows have.
        plain = first.lstrip("#%")
        is_new = plain not in names and not NUMERAL.fullmatch(plain)
        like_rows = rest and len(fields) in widths and (rest[0] in names or rest[0][:1] in ("#", "%"))
        weighted = len(fields) == 3 and widths == {3} and NUMERAL.fullmatch(rest[1])
        under_header = columns is not None and number > start and table.separator != SPACE and rest
        # Among numbered nodes, `#edges 3` at the top or `#old, unused` is only a remark.
        remark = numbered and attributes is None and (number < start or not (rest and rest[0].isdigit()))
        doubtful = under_header or (is_new and (like_rows or weighted or attributes is not None))
        if first in names or (doubtful and not remark):
            raise ValueError(
                f"line {number} may be a comment or start with the node {fields[0]!r}: "
                f"add --no-comments if it is a node, or put a space after the {fields[0][0]}"
            )


def _refuse_joined_comments(rows: list[Row], names: dict[str, None], quoted: set[str], has_header: bool) -> None:
    """`1 2#first` may end in a comment. C# and URLs are names, and so is what recurs or comes first on a line."""
    sources = {row.fields[0] for row in rows}
    targets = Counter(row.fields[1] for row in rows if len(row.fields) > 1 and row.attributes is None)
    usual = has_header or any("#" in name.strip("#") for name in sources)
    for name in targets:
        before, _, after = name.partition("#")
        doubtful = before and after and targets[name] == 1 and name not in sources and name not in quoted
        if doubtful and "/" not in before and (before.strip() in names or not usual):
            raise ValueError(
                f"line {_first_with(rows, name)}: {name!r} may be a name or end in a comment: "
                "add --no-comments if it is a name, or put spaces around the #"
            )


def _refuse_leftover_syntax(rows: list[Row], names: dict[str, None], table: Table) -> None:
    """Arrows, brackets and stray separators in names show that the lines were written in some other way."""
    edgeless = all(len(row.fields) < 2 for row in rows)
    for name in names:
        if name.isalnum() or name in table.quoted:
            continue
        remedy = "delete it, or take names as they are with --separator"
        if arrow := _ARROW.search(name):
            cause, remedy = "holds an arrow", f"add --separator={arrow[0]!r}, and --directed if it has a direction"
        elif any(name.count(left) != name.count(right) for left, right in ("()", "[]", "{}")):
            cause = "has a bracket without its partner"
        elif name != name.strip(",;|:"):
            cause = "starts or ends with a separator"
        elif _SEVERAL_FIELDS.search(name):
            cause, remedy = "may be several fields", "use one separator, or name it with --separator"
        elif edgeless and not re.fullmatch(r"\w+", name):
            cause, remedy = "is alone on its line, and the file has no edge", "name what separates with --separator"
        else:
            continue
        raise ValueError(f"line {_first_with(rows, name)}: the node {name!r} {cause}: {remedy}")
    if edgeless and (group := next((name for name in names if name[0] == "(" and name[-1] == ")"), None)):
        raise ValueError(
            f"line {_first_with(rows, group)}: {group!r} may be a node or an edge: "
            "delete the brackets of edges, or add --separator space if it is a node"
        )


def _refuse_other_layouts(rows: list[Row], names: dict[str, None], table: Table) -> None:
    """A third field may belong to a name with a space in it, to an adjacency list or to a matrix."""
    labelled = [row for row in rows if len(row.fields) > 2]
    if not labelled:
        return
    remedy = "if the third field is a label, name the columns in a first row or add --separator"
    values = {row.fields[2] for row in labelled}
    if len(rows) == len(labelled) == 3 and values | names.keys() <= {"0", "1", "0.0", "1.0"}:
        raise ValueError(f"line {rows[0].number} may start an adjacency matrix, which is no edge list; {remedy}")
    if len(labelled) < len(rows) == len({row.fields[0] for row in rows}) == len(names) and values <= names.keys():
        raise ValueError(f"line {labelled[0].number} may list a node's neighbours, which is no edge list; {remedy}")
    words = {
        value for value in values - table.quoted if not (NUMERAL.fullmatch(value) or DECIMAL_COMMA.fullmatch(value))
    }
    if table.separator == SPACE and words:
        uneven = any(len(row.fields) == 2 for row in rows)
        pair_recurs = len({tuple(row.fields[:2]) for row in labelled}) < len(labelled)
        if uneven or pair_recurs or not words.isdisjoint(names):
            number = next(row.number for row in labelled if row.fields[2] in words)
            raise ValueError(
                f"line {number} may have a label or a name with a space in it: "
                "put such names in quotes, or add --separator space if it is a label"
            )


def _unify_whole_floats(rows: list[Row], names: dict[str, None], quoted: set[str]) -> bool:
    """pandas writes 2.0 for node 2 in a column that has a gap. Returns whether any name was changed."""
    values = {name: typed_value(name) for name in names if not name.isdigit() and name not in quoted}
    floats = {name: str(int(value)) for name, value in values.items() if isinstance(value, float) and value % 1 == 0}
    clash = next((name for name in names if floats.get(name) in names), None)
    if clash is None:
        return False
    for column in zip(*((*row.fields, "")[:2] for row in rows), strict=True):
        filled = set(column) - {""}
        if not (filled <= floats.keys() or all(name.lstrip("-").isdigit() for name in filled)):
            raise ValueError(
                f"line {_first_with(rows, clash)}: {clash} and {floats[clash]} may be one node or two: "
                "spell one node in one way, or put the names of two in quotes"
            )
    for row in rows:
        row.fields[:2] = [floats.get(name, name) for name in row.fields[:2]]
    return True


def _values(cells: set[str], separator: str) -> dict[str, object]:
    """The value of each of a column's cells. `1,200.5` and `0,5` are numbers if the column fits only that style."""
    plain = {cell: cell for cell in cells}
    if any("," in cell for cell in cells):
        numeric = [cell for cell in cells if _POINT_NUMBER.fullmatch(cell) or _COMMA_NUMBER.fullmatch(cell)]
        points, commas = (all(map(style.fullmatch, numeric)) for style in (_POINT_NUMBER, _COMMA_NUMBER))
        if points and not commas:
            plain |= {cell: re.sub(r"[,\s]", "", cell) for cell in numeric}
        elif commas and not points and separator != ",":  # between commas, "1,2" is more likely a list
            plain |= {cell: re.sub(r"[.\s]", "", cell).replace(",", ".") for cell in numeric}
    return {cell: typed_value(text) for cell, text in plain.items()}


def _listing(
    rows: list[Row], names: dict[str, None], columns: list[str], separator: str, options: ReadOptions
) -> Listing:
    readers, direction = [], None
    for place, title in enumerate(columns, start=2):
        cells = {row.fields[place] for row in rows if len(row.fields) > place} - {""}
        if title.lower() == "type" and cells and {cell.lower() for cell in cells} <= _DIRECTIONS.keys():
            direction = place  # as Gephi writes it
        elif cells:
            readers.append((place, title, _values(cells, separator)))

    listing = Listing(options.directed, {name: {} for name in names})
    edge_numbers = []
    for number, fields, dictionary in rows:
        attributes = dictionary or {}
        if readers:
            cells_read = {title: values[fields[at]] for at, title, values in readers if at < len(fields) and fields[at]}
            attributes = cells_read | attributes
        if fields[0] and len(fields) > 1 and fields[1]:
            directed = options.directed
            if direction and fields[direction]:
                directed = _DIRECTIONS[fields[direction].lower()]
            listing.add_edge(fields[0], fields[1], attributes, directed)
            edge_numbers.append(number)
        elif fields[0] and not any(fields[2:]):
            listing.nodes[fields[0]].update(attributes)
        elif any(fields):
            raise ValueError(f"line {number} has an empty node name")
    if not (listing.arcs or options.undirected):
        _keep_one_direction(listing, edge_numbers)
    return listing


def _keep_one_direction(listing: Listing, numbers: list[int]) -> None:
    """A list gives its undirected edges either all in one direction or all in both."""
    edges = listing.edges
    listed = {(u, v) for u, v, _ in edges}
    mirrored = next((at for at, (u, v, _) in zip(numbers, edges, strict=True) if u != v and (v, u) in listed), None)
    if mirrored is None:
        return
    counts = Counter((u, v, repr(attributes)) for u, v, attributes in edges)
    for number, (u, v, attributes) in zip(numbers, edges, strict=True):
        if counts[u, v, repr(attributes)] != counts[v, u, repr(attributes)]:
            raise ValueError(
                f"the edge on line {mirrored} is listed in both directions, but that on line {number} has no "
                "equal reverse: add --undirected to merge each edge with its reverse, or --directed"
            )
    listing.edges = [edge for edge in edges if edge[0] <= edge[1]]
