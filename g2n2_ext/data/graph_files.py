"""The one reader of graph files: GraphML, graph6 and edge lists, as networkx graphs."""

import ast
import csv
import re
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
_HEADERS = re.compile(
    r"source target|src (dst|dest|tgt|trg)|from to|source destination|node_?1 node_?2|id_?1 id_?2|fromnodeid tonodeid"
)
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?")


def read_graphs(path: str | PathLike[str], directed: bool = False) -> list[nx.Graph]:
    """Every graph in a file, whose suffix gives the format. A file that is not understood raises ValueError.

    - GraphML (.graphml, .xml): declared defaults become attributes. The file says whether it is directed.
    - graph6 (.g6, .graph6): a graph on each line, with nodes 0 to n − 1.
    - Edge list (`EDGE_LIST_SUFFIXES`): `u v`, `u v label` or `u v {'name': value}` on each line, and `u` alone for a
      node. Spaces, tabs, commas or semicolons separate, `#` and `%` start comment lines, and a first row such as
      `source,target,bond` names the columns. Node names are strings. Repeated edges give a multigraph, except that
      a list with every edge in both directions is one undirected graph. `directed` applies to this format alone.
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
            fields = [field.strip() for field in next(csv.reader([text], delimiter=separator, skipinitialspace=True))]
        except csv.Error as error:
            raise ValueError(f"line {number}: {error}") from error
        while fields and not fields[-1]:
            fields.pop()
        if "" in fields[:2]:
            raise ValueError(f"line {number} has an empty node name")
        if fields:
            rows.append(_Row(number, fields, attributes))
    return rows


def _is_header(row: _Row) -> bool:
    return _HEADERS.fullmatch(" ".join(row.fields[:2]).lower()) is not None


def _edge_list(lines: list[tuple[int, str]], directed: bool) -> nx.Graph:
    rows, names = _rows(lines), ["label"]
    if rows and _is_header(rows[0]):
        names = rows.pop(0).fields[2:]
    elif header := next(filter(_is_header, rows), None):
        raise ValueError(f"line {header.number} names the columns, but is not the first; start a title with #")
    numeric = [all(_NUMBER.fullmatch(name) for name in row.fields[:2]) for row in rows]
    if True in numeric[1:] and all(numeric[(start := numeric.index(True)) :]) and start:
        above = [name for row in rows[:start] for name in row.fields[:2]]
        if len(set(above)) == len(above) and not _NUMBER.fullmatch(above[0]):
            raise ValueError(
                f"line {rows[0].number} may be a title or hold nodes: start a title with #, "
                "name the columns source and target, or move the line down"
            )

    graph = nx.MultiDiGraph() if directed else nx.MultiGraph()
    edges = []
    for number, fields, attributes in rows:
        if len(fields) > 2 + len(names):
            raise ValueError(
                f"line {number} has {len(fields)} fields, not at most {2 + len(names)}; "
                "name further columns in a first row (source target ...), and start a title with #"
            )
        graph.add_nodes_from(fields[:2])
        if len(fields) == 1:
            graph.nodes[fields[0]].update(attributes)
        else:
            labels = {name: value for name, value in zip(names, fields[2:], strict=False) if value}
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
