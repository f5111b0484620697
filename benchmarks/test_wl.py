"""k-WL beside networkx's 1-WL hash, both from networkx graphs: `G2N2_DATA=... pytest benchmarks/test_wl.py`."""

import functools
import os
import warnings
from pathlib import Path

import networkx as nx
import pytest
import torch

from g2n2_ext import wl
from g2n2_ext.data.graph_files import read_graphs
from tests.graph_pairs import shuffled

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


@functools.cache
def graph8c():
    if "G2N2_DATA" not in os.environ:
        pytest.skip("G2N2_DATA does not name a folder of public data sets")
    return read_graphs(Path(os.environ["G2N2_DATA"]) / "graph6/graph8c.g6")


@pytest.mark.benchmark(group="graph8c")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("k", "confused"), [(1, 312), (3, 0)])
def test_graph8c(benchmark, k, confused, device):
    assert wl.confused_pairs(benchmark(wl.classes, graph8c(), k, device=device)) == confused


@pytest.mark.benchmark(group="graph8c")
@pytest.mark.parametrize(("rounds", "confused"), [(3, 478), (5, 312)])
def test_graph8c_networkx(benchmark, rounds, confused):
    """networkx's default of 3 rounds is too few for the right answer, which takes 5."""
    graphs = graph8c()
    with warnings.catch_warnings(action="ignore"):
        hashes = benchmark(lambda: [nx.weisfeiler_lehman_graph_hash(graph, iterations=rounds) for graph in graphs])
    assert wl.confused_pairs(hashes) == confused


@pytest.mark.benchmark(group="one pair")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("k", "nodes"), [(3, 200), (4, 35)])
def test_isomorphic_regular_pair(benchmark, k, nodes, device):
    """The slowest kind of pair: refinement runs to the end, and every tuple gets a colour of its own."""
    graph = nx.random_regular_graph(4, nodes, seed=0)
    assert not benchmark(wl.distinguishes, graph, shuffled(graph), k, device=device)
