"""The default task, which needs no download."""

import dataclasses
import random

import networkx as nx
import torch

from g2n2_ext.data import Graphs

LENGTHS = (3, 4, 5, 6)


def cycle_counting(count: int = 1000, size: int = 16, degree: int = 4, seed: int = 0) -> Graphs:
    """Random regular graphs, with their numbers of cycles of each length as targets.

    All have one size and one degree, so message passing gives them all the same output: a constant guess.
    """
    generator = random.Random(seed)
    edges = torch.tensor([list(nx.random_regular_graph(degree, size, generator).edges) for _ in range(count)])
    edges = (edges + size * torch.arange(count)[:, None, None]).flatten(0, 1).T
    graphs = Graphs("cycles", torch.full((count,), size), torch.cat([edges, edges.flip(0)], 1))
    members = (nx.Graph(part.T.tolist()) for part in edges.chunk(count, 1))
    lengths = [[len(cycle) for cycle in nx.simple_cycles(graph, max(LENGTHS))] for graph in members]
    counts = torch.tensor([[found.count(k) for found in lengths] for k in LENGTHS], dtype=torch.float64)
    return dataclasses.replace(graphs, targets={f"{k}-cycles": c for k, c in zip(LENGTHS, counts, strict=True)})
