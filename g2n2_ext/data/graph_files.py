"""The one reader of graph files, which gives networkx graphs. docs/graph-files.md describes the formats."""

from os import PathLike
from pathlib import Path
from typing import Any

import networkx as nx

from g2n2_ext.data.formats.edge_list import parse_edge_list
from g2n2_ext.data.formats.listing import ReadOptions
from g2n2_ext.data.formats.nauty import parse_nauty
from g2n2_ext.data.formats.xml_graphs import parse_xml

FORMATS = {
    **dict.fromkeys((".graphml", ".xml"), "GraphML"),
    ".gxl": "GXL",
    ".gml": "GML",
    **dict.fromkeys((".g6", ".graph6", ".s6", ".sparse6"), "nauty"),
    **dict.fromkeys((".edgelist", ".edges", ".el", ".txt", ".csv", ".tsv"), "edge list"),
}


def read_graphs(path: str | PathLike[str], directed: bool = False, **options: Any) -> list[nx.Graph]:
    """Every graph in a file, whose suffix gives the format. A file that is not understood raises ValueError.

    `directed`, `undirected`, `header`, `separator` and `comments` settle what a file leaves open; see `ReadOptions`.
    """
    path, chosen = Path(path), ReadOptions(directed, **options)
    try:
        graphs = _parse(path, chosen)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8") from error
    except RecursionError as error:
        raise ValueError(f"{path} is nested too deeply") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    if not graphs:
        raise ValueError(f"{path} holds no graph")
    return graphs


def read_graph(path: str | PathLike[str], directed: bool = False, **options: Any) -> nx.Graph:
    """The only graph in a file; see `read_graphs`."""
    graphs = read_graphs(path, directed, **options)
    if len(graphs) > 1:
        raise ValueError(f"{path} holds {len(graphs):,} graphs, but one is needed")
    return graphs[0]


def _parse(path: Path, options: ReadOptions) -> list[nx.Graph]:
    suffix = path.suffix.lower()
    if (kind := FORMATS.get(suffix)) is None:
        raise ValueError(f"the name must end in one of {', '.join(FORMATS)}")
    if kind in ("GraphML", "GXL"):
        return [listing.to_graph(options) for listing in parse_xml(path, kind)]
    text = path.read_text(encoding="utf-8-sig")
    if "\0" in text:
        raise ValueError("it holds NUL bytes, so it is not UTF-8 text: save it as UTF-8")
    if kind == "nauty":
        return parse_nauty(text)
    if kind == "GML":
        from g2n2_ext.data.formats.gml import parse_gml  # only this format needs lark

        return [listing.to_graph(options) for listing in parse_gml(text)]
    return [listing.to_graph(options) for listing in parse_edge_list(text, suffix, options)]
