"""The arguments and options of every command that reads graph files."""

import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from g2n2_ext.text import printable

if TYPE_CHECKING:
    from g2n2_ext.data.collection import Collection
    from g2n2_ext.data.labels import Vocabulary

SOURCES = "Files (GraphML, GXL, GML, graph6, sparse6, edge lists), folders, or FILE:3 for a file's third graph."
_READING = ("directed", "undirected", "header", "separator", "comments")
_SHOWN = 3


def _option(*names: str, help: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Reading graphs", show_default=False)


NodeLabel = Annotated[str | None, typer.Option(help="The node attribute to compare.", show_default="none")]
EdgeLabel = Annotated[str | None, typer.Option(help="The edge attribute to compare.", show_default="none")]
Directed = Annotated[bool, _option("--directed", help="Read edge lists as directed.")]
Undirected = Annotated[bool, _option("--undirected", help="Drop directions; an edge and its reverse become one.")]
Header = Annotated[bool | None, _option("--header/--no-header", help="Whether edge lists start with column names.")]
Separator = Annotated[str | None, _option("--separator", help="Between an edge list's fields: space, tab, or a text.")]
Comments = Annotated[bool, _option(" /--no-comments", help="In edge lists, # and % are ordinary characters.")]


def read_arguments(
    context: typer.Context,
    sources: Sequence[Path],
    nodes: "Vocabulary | None" = None,
    edges: "Vocabulary | None" = None,
) -> "Collection":
    """`read_collection` under the command's options. A command without --directed takes only undirected graphs."""
    from g2n2_ext.data.collection import read_collection

    options = {name: context.params[name] for name in _READING if name in context.params}
    try:
        found = read_collection(sources, nodes, edges, **options)
    except ValueError as error:
        if "directed" in options:
            raise
        raise ValueError(str(error).split(", or --directed")[0]) from error  # that remedy is not on offer here
    if found.skipped:
        more = f" and {len(found.skipped) - _SHOWN:,} more" if len(found.skipped) > _SHOWN else ""
        listed = ", ".join(map(printable, found.skipped[:_SHOWN]))
        typer.echo(f"note: not graph files, and left out: {listed}{more}", err=True)
    for name, graph in zip(found.names, found.graphs, strict=True):
        if "directed" not in options and graph.is_directed():
            raise ValueError(f"{name} is a directed graph; add --undirected to drop its directions")
    if twins := next(filter(None, map(_twin_names, found.names, found.graphs)), None):
        typer.echo(f"note: {twins} count as two nodes", err=True)
    return found


def _twin_names(name: str, graph: Iterable[Hashable]) -> str | None:
    """Two nodes such as Rome and ROME, which may be a slip of the pen."""
    seen: dict[str, str] = {}
    for node in graph:
        if isinstance(node, str) and len(node) > 2:
            other = seen.setdefault(unicodedata.normalize("NFKC", node).casefold().strip(". "), node)
            if other != node:
                return f"in {printable(name)}, {other!r} and {node!r}"
    return None


def note_unused_attributes(graphs: Sequence, node_label: object, edge_label: object, command: str = "") -> None:
    for kind, label in ("node", node_label), ("edge", edge_label):
        if label is not None:
            continue
        if names := {name for graph in graphs for *_, data in getattr(graph, f"{kind}s")(data=True) for name in data}:
            listed = ", ".join(sorted(map(printable, names)))
            typer.echo(f"note: {kind} attributes ({listed}) are ignored; {command}--{kind}-label names one", err=True)
