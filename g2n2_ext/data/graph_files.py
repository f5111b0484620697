"""The one reader of graph files: GraphML, graph6 and edge lists, as networkx graphs."""

import ast
import csv
import re
import string
import warnings
from collections import Counter
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import networkx as nx
from networkx.readwrite.graphml import GraphMLReader

EDGE_LIST_SUFFIXES = (".edgelist", ".edges", ".el", ".txt", ".csv", ".tsv")
_SOURCE = re.compile(r"source|src|from|fromnodeid|(node|id|vertex)[ _]?1", re.IGNORECASE)
_TARGET = re.compile(r"target|tgt|trg|dst|dest|destination|to|tonodeid|(node|id|vertex)[ _]?2", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?")


def read_graphs(path: str | PathLike[str], directed: bool = False) -> list[nx.Graph]:
    """Every graph in a file, whose suffix gives the format. A file that is not understood raises ValueError.

    - GraphML (.graphml, .xml): declared defaults become attributes. The file says whether it is directed.
    - graph6 (.g6, .graph6): a graph on each line, with nodes 0 to n − 1.
    - Edge list (`EDGE_LIST_SUFFIXES`): `u v`, `u v label` or `u v {'name': value}` on each line, and `u` alone for a
      node. Spaces, tabs, commas or semicolons separate, `#` and `%` start comment lines, and a first row such as
      `source,target,bond` names the columns. Node names are strings, and labels are numbers if they can be.
      Repeated edges give a multigraph, except that a list with every edge in both directions is one undirected graph.
      `directed` applies to this format alone.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    try:
        if suffix in (".graphml", ".xml"):
            graphs = _graphml(path)
        elif suffix in (".g6", ".graph6"):
            graphs = [_graph6(number, line) for number, line in _lines(path)]
        elif suffix in EDGE_LIST_SUFFIXES:
            graphs = [_edge_list(_lines(path), directed)]
        else:
            raise ValueError(
                f"the name must end in .graphml, .g6 or, for an edge list, {', '.join(EDGE_LIST_SUFFIXES)}"
            )
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    if not graphs:
        raise ValueError(f"{path} holds no graph")
    return graphs


def read_graph(path: str | PathLike[str], directed: bool = False) -> nx.Graph:
    """The only graph in a file; see `read_graphs`."""
    graphs = read_graphs(path, directed)
    if len(graphs) > 1:
        raise ValueError(f"{path} holds {len(graphs):,} graphs, but one is needed")
    return graphs[0]


def read_collection(paths: Sequence[str | PathLike[str]], directed: bool = False) -> tuple[list[str], list[nx.Graph]]:
    """Names and graphs from several files: `a.graphml` for a file's only graph, `b.g6#0` for the first of many."""
    names, graphs = [], []
    for path in paths:
        found = read_graphs(path, directed)
        prefix = str(path) if len(paths) > 1 else ""
        names += [f"{prefix}#{place}" for place in range(len(found))] if len(found) > 1 else [str(path)]
        graphs += found
    return names, graphs


def _lines(path: Path) -> list[tuple[int, str]]:
    lines = enumerate(path.read_text(encoding="utf-8-sig").split("\n"), start=1)
    return [(number, line.strip()) for number, line in lines if line.strip() and line.strip()[0] not in "#%"]


def _graph6(number: int, line: str) -> nx.Graph:
    if not re.fullmatch(r"(>>graph6<<)?[?-~]+", line):  # networkx reads characters below "?" as bits
        raise ValueError(f"line {number} is not graph6, which has only the characters ? to ~")
    try:
        return nx.from_graph6_bytes(line.encode())
    except (nx.NetworkXError, ValueError, IndexError) as error:
        raise ValueError(f"line {number} is not graph6: its length does not fit its node count") from error


def _graphml(path: Path) -> list[nx.Graph]:
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError) as error:
        raise ValueError(f"not GraphML: {error}") from error
    namespace = f"{{{GraphMLReader.NS_GRAPHML}}}"
    for element in root.iter():
        if not element.tag.startswith("{"):  # many writers leave the namespace out
            element.tag = namespace + element.tag
    if any(node.find(namespace + "graph") is not None for node in root.iter(namespace + "node")):
        raise ValueError("nested GraphML graphs are not supported")
    for tag, names in (("node", ("id",)), ("edge", ("source", "target"))):
        if any(element.get(name) is None for element in root.iter(namespace + tag) for name in names):
            raise ValueError(f"every GraphML {tag} needs {' and '.join(names)}")
    for key in root.iter(namespace + "key"):
        key.attrib.setdefault("attr.name", key.get("id", ""))
    for default in root.iter(namespace + "default"):
        default.text = default.text or ""
    for edge in root.iter(namespace + "edge"):
        edge.attrib.pop("id", None)  # networkx merges parallel edges that share one
    reader = GraphMLReader()
    graphs = []
    try:
        with warnings.catch_warnings(action="ignore"):  # about ports and untyped keys, which change no graph
            keys, defaults = reader.find_graphml_keys(root)
            for element in root.findall(namespace + "graph"):
                reader.multigraph = False
                graphs.append(reader.make_graph(element, keys, defaults))
    except (nx.NetworkXError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"bad GraphML: {error}") from error
    for graph in graphs:
        for kind, items in (("node", graph.nodes(data=True)), ("edge", graph.edges(data=True))):
            declared = {
                keys[key]["name"]: value for key, value in defaults.items() if keys[key]["for"] in (kind, "all", None)
            }
            for *_, attributes in items:
                attributes.update(declared | attributes)
    return graphs


class _Row(NamedTuple):
    number: int
    fields: list[str]
    attributes: dict[str, Any]


def _rows(lines: list[tuple[int, str]]) -> list[_Row]:
    parts = []
    for number, line in lines:
        text, *literal = re.split(r"[\s,;](?=\{)", re.split(r"\s#\s", line)[0], maxsplit=1)
        try:
            attributes = ast.literal_eval(literal[0]) if literal else {}
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            attributes = None
        if not isinstance(attributes, dict):
            raise ValueError(f"line {number}: the attributes are not a dictionary such as {{'label': 1}}")
        parts.append((number, text, attributes))
    counts = {mark: sum(mark in text for _, text, _ in parts) for mark in "\t;,"}
    separator = max(counts, key=counts.__getitem__)
    # Tabs and spaces are often mixed; a tab is the only separator when every edge line has one.
    if not counts[separator] or (separator == "\t" and any(" " in text and "\t" not in text for _, text, _ in parts)):
        separator = " "
    rows = []
    for number, text, attributes in parts:
        text = text.replace("\t", " ") if separator == " " else text
        if separator not in text and not text.startswith('"') and re.search(r"[\s,;]", text):
            raise ValueError(f"line {number} lacks the {separator!r} of the other lines; start a title with #")
        try:
            fields = [
                field.strip()
                for field in next(csv.reader([text], delimiter=separator, skipinitialspace=True, strict=True))
            ]
        except csv.Error as error:
            raise ValueError(f"line {number}: a quoted field must end at a separator on its line ({error})") from error
        while fields and not fields[-1]:
            fields.pop()
        if fields:
            rows.append(_Row(number, fields, attributes))
    return rows


def _end_columns(row: _Row) -> list[int]:
    """Where a row names the source and the target, if it names both."""
    found = [[place for place, name in enumerate(row.fields) if end.fullmatch(name)] for end in (_SOURCE, _TARGET)]
    return [places[0] for places in found] if all(found) else []


def _take_header(rows: list[_Row]) -> tuple[list[str], list[_Row]]:
    """The names of the label columns, and the other rows with their two nodes first."""
    header = next(filter(_end_columns, rows), None)
    if header is not None:
        ends, others = _end_columns(header), [row for row in rows if row is not header]
        # Nodes may be called node1 or source as well, but then so are others.
        stems = {header.fields[end].rstrip(string.digits) for end in ends}
        if ends == [0, 1] and any(name.rstrip(string.digits) in stems for row in others for name in row.fields[:2]):
            if header is rows[0] and stems == set(header.fields[:2]):
                raise ValueError(f"line {header.number} may name the columns or be an edge: rename them, or move it")
            header = None
    if header is None:
        numeric = [all(_NUMBER.fullmatch(name) for name in row.fields[:2]) for row in rows]
        if True in numeric and all(numeric[(start := numeric.index(True)) :]) and start:
            above = [name for row in rows[:start] for name in row.fields[:2]]
            if len(set(above)) == len(above) and not _NUMBER.fullmatch(above[0]):
                raise ValueError(
                    f"line {rows[0].number} may be a title or hold nodes: start a title with #, "
                    "name the columns source and target, or move the line down"
                )
        return ["label"], rows
    if header is not rows[0]:
        raise ValueError(f"line {header.number} names the columns, but is not the first; start a title with #")
    width = len(header.fields)
    order = ends + [place for place in range(width) if place not in ends]
    for _, fields, _ in others:
        fields += [""] * (width - len(fields))
        fields[:width] = [fields[place] for place in order]
    return [header.fields[place] or f"column {place + 1}" for place in order[2:]], others


def _value(text: str) -> str | float:
    """Numerals become numbers, so that 1, 1.0 and GraphML's 1 are one label."""
    if not _NUMBER.fullmatch(text):
        return text
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def _edge_list(lines: list[tuple[int, str]], directed: bool) -> nx.Graph:
    names, rows = _take_header(_rows(lines))
    graph = nx.MultiDiGraph() if directed else nx.MultiGraph()
    edges = []
    for number, fields, attributes in rows:
        while not fields[-1]:
            fields.pop()
        if "" in fields[:2]:
            raise ValueError(f"line {number} has an empty node name")
        if len(fields) > 2 + len(names):
            raise ValueError(
                f"line {number} has {len(fields)} fields, not at most {2 + len(names)}; "
                "name further columns in a first row (source target ...), and start a title with #"
            )
        graph.add_nodes_from(fields[:2])
        if len(fields) == 1:
            graph.nodes[fields[0]].update(attributes)
        else:
            labels = {name: _value(value) for name, value in zip(names, fields[2:], strict=False) if value}
            edges.append(_Row(number, fields[:2], labels | attributes))
    graph.add_edges_from((*fields, None, attributes) for _, fields, attributes in (edges if directed else _once(edges)))
    simple = nx.DiGraph(graph) if directed else nx.Graph(graph)
    return simple if simple.number_of_edges() == graph.number_of_edges() else graph


def _once(edges: list[_Row]) -> list[_Row]:
    """Undirected edges, from a list that gives either all of them in one direction or all in both."""
    listed = {tuple(edge.fields) for edge in edges}
    mirrored = next((e for e in edges if e.fields[0] != e.fields[1] and tuple(e.fields[::-1]) in listed), None)
    if mirrored is None:
        return edges
    counts = Counter((*edge.fields, repr(edge.attributes)) for edge in edges)
    for number, (u, v), attributes in edges:
        if counts[u, v, repr(attributes)] != counts[v, u, repr(attributes)]:
            raise ValueError(
                f"the edge on line {mirrored.number} is listed in both directions, but that on line {number} has no "
                "equal reverse: list every edge once or every edge twice, or read the graph as directed"
            )
    return [edge for edge in edges if edge.fields[0] <= edge.fields[1]]
