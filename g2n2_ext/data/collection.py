"""The graphs that a command's arguments stand for, each with a name, and with labels that compare across formats."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import networkx as nx

from g2n2_ext.data.graph_files import FORMATS, read_graphs
from g2n2_ext.data.labels import Vocabulary, edge_labels, label_attributes, node_labels, read_label, spelling


class Collection(NamedTuple):
    names: list[str]  # each is accepted as an argument again
    graphs: list[nx.Graph]
    skipped: list[Path]  # what a folder holds besides graph files


def read_collection(
    sources: Iterable[str | PathLike[str]],
    nodes: Vocabulary | None = None,
    edges: Vocabulary | None = None,
    **options: Any,
) -> Collection:
    """Read files, folders of files, and single graphs: `file:3` is the third of a file. `options` go to `read_graphs`.

    The attributes that the vocabularies name are checked and entered in them. Labels of equal `spelling` are all
    replaced by one, so several calls with the same vocabularies give graphs that can be compared.
    """
    found = Collection([], [], [])
    read = functools.cache(functools.partial(read_graphs, **options))
    for source in map(Path, sources):
        for file, number in _files(source, found.skipped):
            graphs = read(file)
            if number is not None and not 1 <= number <= len(graphs):
                raise ValueError(f"there is no {source}: {file} holds {len(graphs):,} graph(s), counted from 1")
            for chosen in range(1, len(graphs) + 1) if number is None else [number]:
                found.names.append(f"{file}:{chosen}" if len(graphs) > 1 else str(file))
                found.graphs.append(graphs[chosen - 1])
    for vocabulary, check, view in (nodes, node_labels, "nodes"), (edges, edge_labels, "edges"):
        if vocabulary is None or (key := vocabulary.key) is None:
            continue
        given = [value for label in vocabulary.numbers for value in label_attributes(key, label).values()]
        known, texts = {spelling(value): value for value in given}, {value for value in given if isinstance(value, str)}
        for name, graph in zip(found.names, found.graphs, strict=True):
            check(graph, key, name)
            owners = [data for *_, data in getattr(graph, view)(data=True)]
            for data, part in itertools.product(owners, key if isinstance(key, list) else [key]):
                value = str(data[part]) if isinstance(data[part], bool) else data[part]  # to Python, True is 1
                data[part] = value if value in texts else known.setdefault(spelling(value), value)
            vocabulary.encode((read_label(data, key, {}) for data in owners), name)
    return found


def _files(source: Path, skipped: list[Path]) -> Iterator[tuple[Path, int | None]]:
    if source.is_dir():
        entries = sorted(source.glob("[!.]*"))
        files = {entry: None for entry in entries if entry.is_file() and _is_graph_file(entry)}
        if not files:
            raise ValueError(f"{source} holds no graph files, whose names end in {', '.join(FORMATS)}")
        skipped += [entry for entry in entries if entry not in files]
        yield from files.items()
    elif source.exists():
        yield source, None
    elif (numbered := re.fullmatch(r"(.+):([0-9]+)", str(source))) and Path(numbered[1]).is_file():
        yield Path(numbered[1]), int(numbered[2])
    else:
        raise FileNotFoundError(f"there is no file or folder {str(source)!r}")


def _is_graph_file(path: Path) -> bool:
    return path.suffix.lower() in FORMATS and path.stem.lower() not in ("readme", "license", "licence")
