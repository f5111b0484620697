"""Graphs from files, each with a name, and with labels that compare alike across formats."""

import re
from collections.abc import Hashable, Iterable
from decimal import Decimal
from pathlib import Path

import networkx as nx

from g2n2_ext.data.graph_files import read_graphs
from g2n2_ext.ged.packed import Vocabulary, check_graph, edge_labels, node_labels

_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")


class GraphReader:
    """Reads files and checks their labels. An edge list's "1" and GraphML's 1 or 1.0 become one label."""

    def __init__(self, nodes: Vocabulary, edges: Vocabulary) -> None:
        self.nodes, self.edges = nodes, edges

    def read(self, paths: Iterable[Path]) -> list[tuple[str, nx.Graph]]:
        """A folder stands for the files in it. The third graph of a file with several is named `file:3`."""
        named = []
        for path in paths:
            files = sorted(file for file in path.glob("[!.]*") if file.is_file()) if path.is_dir() else [path]
            if not files:
                raise ValueError(f"{path} holds no files")
            for file in files:
                graphs = read_graphs(file)
                named += [(f"{file}:{k}" if len(graphs) > 1 else str(file), g) for k, g in enumerate(graphs, start=1)]
        for name, graph in named:
            check_graph(graph, name)
        for vocabulary, read_labels, view in (self.nodes, node_labels, "nodes"), (self.edges, edge_labels, "edges"):
            if vocabulary.key is None:
                continue
            known = {_meaning(label): label for label in vocabulary.numbers}
            for name, graph in named:
                for item, label in read_labels(graph, vocabulary.key, name).items():
                    label = label if label in vocabulary.numbers else known.setdefault(_meaning(label), label)
                    vocabulary.encode([label], name)
                    getattr(graph, view)[item][vocabulary.key] = label
        return named

    def read_one(self, path: Path) -> nx.Graph:
        named = self.read([path])
        if len(named) > 1:
            raise ValueError(f"{path} holds {len(named):,} graphs, but one is needed")
        return named[0][1]


def _meaning(label: Hashable) -> Hashable:
    return Decimal(text) if _NUMBER.fullmatch(text := str(label)) else text
