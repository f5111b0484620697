"""The edit-distance benchmarks of Bai et al. (SimGNN, 2019), read from the `.npz` files described in docs/ged.md."""

from dataclasses import dataclass
from pathlib import Path

import networkx as nx
import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Benchmark:
    graphs: list[nx.Graph]
    distances: Tensor  # [N, N], exact, NaN where unknown
    train: list[int]
    test: list[int]
    node_label: str | None

    def pick(self, positions: list[int]) -> list[nx.Graph]:
        return [self.graphs[position] for position in positions]


def load_benchmark(path: Path) -> Benchmark:
    """Graphs without any known distance, such as IMDB's larger ones, are in neither `train` nor `test`."""
    with np.load(path) as file:
        arrays = dict(file)
    known = arrays.get("ged", arrays.get("ged_exact_small"))
    if known is None or not {"num_nodes", "num_edges", "edges", "is_train"} <= arrays.keys():
        raise ValueError(f"{path} is no edit-distance benchmark: it needs num_nodes, num_edges, edges, is_train, ged")
    labels = iter(arrays["label_names"][arrays["node_label"]].tolist()) if "node_label" in arrays else None
    graphs = []
    edge_lists = np.split(arrays["edges"], arrays["num_edges"].astype(np.int64).cumsum()[:-1])
    for size, edges in zip(arrays["num_nodes"].tolist(), edge_lists, strict=True):
        graph = nx.Graph()
        graph.add_nodes_from((node, {"label": next(labels)} if labels else {}) for node in range(size))
        graph.add_edges_from(edges.tolist())
        graphs.append(graph)
    usable, is_train = (known >= 0).any(axis=1), arrays["is_train"].astype(bool)
    train, test = (np.flatnonzero(usable & side).tolist() for side in (is_train, ~is_train))
    distances = torch.from_numpy(np.where(known >= 0, known, np.nan)).float()
    return Benchmark(graphs, distances, train, test, "label" if labels else None)
