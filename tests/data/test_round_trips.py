"""Random graphs with awkward names, as networkx and pandas write them, come back equal or are refused."""

import random
from collections import Counter

import networkx as nx
import pytest

from g2n2_ext.data.graph_files import read_graph

PLAIN = [[str(k) for k in range(12)], list("abcdefgh"), [f"n{k}" for k in range(12)]]
AWKWARD = [
    *(
        "New York",
        "Route 66",
        "Doe, J",
        "a,b",
        "x;y",
        "a|b",
        "tab\there",
        "#ai",
        "%s",
        "C#",
        "a#b",
        "Flat # 4",
        "O'Neil",
    ),
    *(
        '5"',
        '"q"',
        "(0, 1)",
        "f(x)",
        "f(",
        "{k}",
        "->",
        "-",
        "a->b",
        "1",
        "01",
        "1.10",
        "1.1",
        "1e3",
        "-1",
        "nan",
        "True",
    ),
    *("source", "target", "node1", "V1", "u", "v", "Zoë", "東京", "<&>", "&amp;", "=1+1", "http://x.org/a#b", "end;"),
]


def table(**options):
    def write(graph, path):
        pytest.importorskip("pandas")
        nx.to_pandas_edgelist(graph).to_csv(path, **options)

    return write


WRITERS = {
    "networkx.graphml": nx.write_graphml,
    "networkx.gml": nx.write_gml,
    "networkx.edgelist": nx.write_edgelist,
    "commas.csv": lambda graph, path: nx.write_edgelist(graph, path, delimiter=","),
    "weighted.txt": nx.write_weighted_edgelist,
    "tabs.tsv": lambda graph, path: nx.write_weighted_edgelist(graph, path, delimiter="\t"),
    "pandas.csv": table(),
    "unindexed.csv": table(index=False),
    "semicolons.csv": table(index=False, sep=";", decimal=","),
    "pandas.tsv": table(sep="\t"),
    "spaces.txt": table(index=False, sep=" "),
    "headless.csv": table(index=False, header=False),
    "quoted.csv": table(index=False, quoting=1, encoding="utf-8-sig", lineterminator="\r\n"),
}


def random_graph(rng, names):
    graph = rng.choice([nx.Graph, nx.Graph, nx.DiGraph, nx.MultiGraph])()
    nodes = rng.sample(names, rng.randint(3, 7))
    for _ in range(rng.randint(4, 10)):
        graph.add_edge(*rng.choices(nodes, k=2), weight=rng.choice([0.5, 1.0, 2.25, 1e-5]))
    return graph


def content(graph):
    ends = tuple if graph.is_directed() else frozenset
    weights = ((ends((u, v)), data.get("weight", data.get("label"))) for u, v, data in graph.edges(data=True))
    return graph.is_directed(), set(graph), Counter(weights)


@pytest.mark.parametrize("name", WRITERS)
def test_graphs_come_back_equal_or_are_refused(tmp_path, name):
    rng, refused = random.Random(0), Counter()
    # These writers do not escape quotes, so they write the node "q" as any other program writes q.
    names = [node for node in AWKWARD if node != '"q"' or name not in ("commas.csv", "weighted.txt", "tabs.tsv")]
    for trial in range(240):
        awkward = trial % 3 > 0
        graph = random_graph(rng, [*names, *PLAIN[1]] if awkward else rng.choice(PLAIN))
        WRITERS[name](graph, tmp_path / name)
        try:
            found = read_graph(tmp_path / name, directed=graph.is_directed())
        except ValueError as error:
            assert "line " in str(error)
            refused[awkward] += 1
        else:
            assert content(found) == content(graph), (tmp_path / name).read_text()
    assert not refused[False]
    assert refused[True] <= (0 if name.endswith("ml") else 140)


@pytest.mark.parametrize("suffix, write", [(".g6", nx.write_graph6), (".s6", nx.write_sparse6)])
def test_nauty_formats(tmp_path, suffix, write):
    for size in (0, 1, 2, 4, 8, 16, 62, 63, 70):
        graph = nx.gnp_random_graph(size, 0.2, seed=size)
        write(graph, tmp_path / f"g{suffix}")
        assert nx.utils.graphs_equal(read_graph(tmp_path / f"g{suffix}"), graph)
