"""`g2n2 wl`."""

import math
from pathlib import Path
from typing import Annotated

import typer

_SHOWN = 10


def wl(
    files: Annotated[list[Path], typer.Argument(help="graph6, GraphML or edge lists. All their graphs are compared.")],
    k: Annotated[
        list[int] | None, typer.Option("-k", "--k", min=1, help="Repeat it for several. Default: 1 and 3.")
    ] = None,
    node_label: Annotated[str | None, typer.Option(help="The attribute that colours the nodes.")] = None,
    edge_label: Annotated[str | None, typer.Option(help="The attribute that colours the edges.")] = None,
    directed: Annotated[bool, typer.Option("--directed", help="Read edge lists as directed.")] = False,
    every: Annotated[bool, typer.Option("--all", help=f"List every class of confused graphs, not {_SHOWN}.")] = False,
) -> None:
    """Sort graphs into the classes that the k-dimensional Weisfeiler-Leman test cannot split."""
    from g2n2_ext.data.graph_files import read_collection
    from g2n2_ext.wl import classes, confused_pairs

    names, graphs = read_collection(files, directed)
    if len(graphs) < 2:
        raise ValueError(f"{files[0]} holds one graph; give at least two to compare")
    for dimension in k or (1, 3):
        found = classes(graphs, dimension, node_label=node_label, edge_label=edge_label)
        members: dict[int, list[str]] = {}
        for name, number in zip(names, found, strict=True):
            members.setdefault(number, []).append(name)
        confused = f"{confused_pairs(found):,} of {math.comb(len(graphs), 2):,} pairs confused"
        print(f"{dimension}-WL: {confused}; {len(graphs):,} graphs in {len(members):,} class(es)")
        shared = [group for group in members.values() if len(group) > 1]
        for group in shared if every else shared[:_SHOWN]:
            print("  same:", ", ".join(group))
        if len(shared) > _SHOWN and not every:
            print(f"  and {len(shared) - _SHOWN:,} more; --all lists them")
