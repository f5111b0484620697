"""The default task, which needs no download."""

import dataclasses
import random

import networkx as nx
import torch

from g2n2_ext import PairLayout, to_pairs
from g2n2_ext.data import Graphs
from g2n2_ext.grammar.counts import cycle_counts
from g2n2_ext.grammar.evaluation import evaluate_all

LENGTHS = (3, 4, 5, 6)


def cycle_counting(count: int = 1000, size: int = 16, degree: int = 4, seed: int = 0) -> Graphs:
    """Random regular graphs, with their numbers of cycles of each length as targets.

    All have one size and one degree, so message passing gives them all the same output: a constant guess.
    """
    generator = random.Random(seed)
    edges = torch.tensor([list(nx.random_regular_graph(degree, size, generator).edges) for _ in range(count)])
    edges = (edges + size * torch.arange(count)[:, None, None]).flatten(0, 1).T
    graphs = Graphs("cycles", torch.full((count,), size), torch.cat([edges, edges.flip(0)], 1))
    layout = PairLayout.from_sizes(graphs.sizes)
    adjacency = to_pairs(graphs.edge_index, layout)[:, 1]
    counts = evaluate_all([cycle_counts(length) for length in LENGTHS], layout, adjacency)
    return dataclasses.replace(graphs, targets={f"{k}-cycles": c for k, c in zip(LENGTHS, counts, strict=True)})
