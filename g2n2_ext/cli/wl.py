"""`g2n2 wl`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from g2n2_ext.cli.graph_input import (
    SOURCES,
    Comments,
    Directed,
    EdgeLabel,
    Header,
    NodeLabel,
    Separator,
    Undirected,
    note_unused_attributes,
    read_arguments,
)
from g2n2_ext.text import printable

_SHOWN = 10


def wl(
    context: typer.Context,
    files: Annotated[list[Path], typer.Argument(help=f"{SOURCES} All the graphs are compared.")],
    k: Annotated[
        list[int] | None, typer.Option("-k", "--k", min=1, help="Repeat it for several. Default: 1 and 3.")
    ] = None,
    node_label: NodeLabel = None,
    edge_label: EdgeLabel = None,
    every: Annotated[bool, typer.Option("--all", help=f"List every class of confused graphs, not {_SHOWN}.")] = False,
    directed: Directed = False,
    undirected: Undirected = False,
    header: Header = None,
    separator: Separator = None,
    comments: Comments = True,
) -> None:
    """Sort graphs into the classes that the k-dimensional Weisfeiler-Leman test cannot split."""
    from g2n2_ext.data.labels import Vocabulary
    from g2n2_ext.wl import classes, confused_pairs

    names, graphs, _ = read_arguments(context, files, Vocabulary(node_label), Vocabulary(edge_label))
    if len(graphs) < 2:
        raise ValueError(f"{files[0]} holds one graph; give at least two to compare")
    note_unused_attributes(graphs, node_label, edge_label)
    for dimension in k or (1, 3):
        found = classes(graphs, dimension, node_label=node_label, edge_label=edge_label, names=names)
        members: dict[int, list[str]] = {}
        for name, number in zip(names, found, strict=True):
            members.setdefault(number, []).append(printable(name))
        confused = f"{confused_pairs(found):,} of {math.comb(len(graphs), 2):,} pairs confused"
        print(f"{dimension}-WL: {confused}; {len(graphs):,} graphs in {len(members):,} class(es)")
        shared = [group for group in members.values() if len(group) > 1]
        for group in shared if every else shared[:_SHOWN]:
            print("  same:", ", ".join(group))
        if len(shared) > _SHOWN and not every:
            print(f"  and {len(shared) - _SHOWN:,} more; --all lists them")
