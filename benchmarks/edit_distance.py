"""Exactness and time of `edit_distance` and `EditIndex`. Times are CPU time, summed over threads.

python benchmarks/edit_distance.py published $G2N2_DATA/ged/AIDS700nef.npz   # beside networkx
python benchmarks/edit_distance.py molecules $G2N2_DATA/tu/NCI1.zip          # beside an integer program in HiGHS
python benchmarks/edit_distance.py search $G2N2_DATA/tu/NCI1.zip
python benchmarks/edit_distance.py symmetric $G2N2_DATA/graph6/sr251256.g6
python benchmarks/edit_distance.py planted
"""

import itertools
import random
import statistics
import time
from pathlib import Path

import networkx as nx
import torch
import typer
from edit_program import program_distance

from g2n2_ext.data.graph_files import read_graphs
from g2n2_ext.data.tu import read_tu
from g2n2_ext.ged import EditIndex, edit_distance, edit_path
from g2n2_ext.ged.benchmark_data import load_benchmark
from g2n2_ext.ged.generate import molecule_like, plant_edits

app = typer.Typer(add_completion=False)


def clocked(function, *arguments, **options):
    """The result and the milliseconds."""
    start = time.process_time()
    return function(*arguments, **options), 1e3 * (time.process_time() - start)


def timed(gs, hs, node_label, **options):
    """The result and the milliseconds a pair, from networkx graphs to mappings."""
    edit_distance(gs[:1], hs[:1], node_label, **options)
    result, milliseconds = clocked(edit_distance, gs, hs, node_label, **options)
    return result, milliseconds / len(gs)


def summary(result, truth, milliseconds):
    if (result.lower > truth).any() or (result.upper < truth).any():
        raise SystemExit("a bound is on the wrong side of the true distance")
    return (
        f"{(result.upper == truth).double().mean():.2%} right, {(result.lower == result.upper).double().mean():.2%} "
        f"proven, {milliseconds:,.3f} ms a pair; mean lower, true, upper "
        f"{result.lower.mean():.2f}, {truth.mean():.2f}, {result.upper.mean():.2f}"
    )


def read_molecules(path):
    """A TU data set as networkx graphs with the node attribute "label"."""
    data = read_tu(path)
    graphs, owners = [nx.Graph() for _ in range(len(data))], data.batch.tolist()
    for node, label in enumerate(data.node_labels[:, 0].tolist()):
        graphs[owners[node]].add_node(node, label=label)
    for u, v in data.edge_index.T.tolist():
        graphs[owners[u]].add_edge(u, v)
    return graphs


@app.command()
def published(data: Path, device: list[str] | None = None, sample: int | None = None, networkx_pairs: int = 10) -> None:
    """Test × train pairs against the true distances. Repeat --device to compare devices."""
    benchmark = load_benchmark(data)
    pairs = list(itertools.product(benchmark.test, benchmark.train))
    first, second = map(list, zip(*random.Random(0).sample(pairs, sample or len(pairs)), strict=True))
    gs, hs, label = benchmark.pick(first), benchmark.pick(second), benchmark.node_label
    truth, reference = benchmark.distances[first, second], None
    print(f"{data.stem}: {len(gs):,} pairs, {torch.get_num_threads()} threads")
    for name in device or ["cpu"]:
        result, milliseconds = timed(gs, hs, label, device=name)
        print(f"edit_distance on {name}: {summary(result, truth, milliseconds)}")
        if reference is not None:
            mappings = sum(a != b for a, b in zip(result.mappings, reference.mappings, strict=True))
            print(
                f"  unlike the first device's: {(result.lower != reference.lower).sum()} lower bounds, "
                f"{(result.upper != reference.upper).sum()} upper bounds, {mappings} mappings"
            )
        reference = reference or result
    result, milliseconds = timed(gs, hs, label, exact=True)
    print(f"exact=True: {summary(result, truth, milliseconds)}")
    if networkx_pairs:
        chosen = list(zip(gs, hs, strict=True))[:networkx_pairs]
        found, spent = clocked(lambda: [nx.graph_edit_distance(g, h, node_match=dict.__eq__) for g, h in chosen])
        share = (torch.tensor(found) == truth[: len(chosen)]).double().mean()
        print(f"networkx, {len(chosen)} of them: {share:.2%} right, {spent / len(chosen):,.0f} ms a pair")


@app.command()
def molecules(data: Path, nodes: tuple[int, int] = (18, 28), pairs: int = 100, program_pairs: int = 100) -> None:
    """Random pairs of a TU data set's graphs of these sizes."""
    graphs, rng = [graph for graph in read_molecules(data) if nodes[0] <= len(graph) <= nodes[1]], random.Random(0)
    gs, hs = zip(*(rng.sample(graphs, 2) for _ in range(pairs)), strict=True)
    edit_distance(gs[:1], hs[:1], "label")
    results, times = zip(
        *(clocked(edit_distance, [g], [h], "label", exact=True) for g, h in zip(gs, hs, strict=True)), strict=True
    )
    truth = torch.cat([result.upper for result in results])
    print(f"{data.stem}: {pairs} pairs of {nodes[0]} to {nodes[1]} nodes")
    print(f"exact=True, a call a pair: mean {statistics.mean(times):,.1f} ms, longest {max(times):,.0f} ms")
    result, milliseconds = timed(gs, hs, "label")
    print(f"default, one call: {summary(result, truth, milliseconds)}")
    if program_pairs:
        chosen = list(zip(gs, hs, strict=True))[:program_pairs]
        found, spent = clocked(lambda: [round(program_distance(g, h, "label")) for g, h in chosen])
        equal, ours = (torch.tensor(found) == truth[: len(chosen)]).sum(), sum(times[: len(chosen)])
        print(f"HiGHS: {equal} of {len(chosen)} equal, mean {spent / len(chosen):,.0f} ms, {spent / ours:.0f}× ours")


@app.command()
def search(data: Path, queries: int = 30, most_nodes: int = 25, k: int = 5, scanned: int = 200) -> None:
    """The k nearest among all other graphs. The first three queries are checked against a scan of a subset."""
    graphs, rng = read_molecules(data), random.Random(0)
    chosen = rng.sample([graph for graph in graphs if len(graph) <= most_nodes], queries)
    others = [graph for graph in graphs if graph not in chosen]
    index, building = clocked(EditIndex, others, "label")
    found, times = zip(*(clocked(index.nearest, query, k) for query in chosen), strict=True)
    print(
        f"{len(others):,} graphs, read in {building:,.0f} ms; {queries} queries: median "
        f"{statistics.median(times):,.0f} ms, longest {max(times):,.0f} ms; a median of "
        f"{statistics.median(answer.matched for answer in found):,.0f} graphs needed a matching"
    )
    subset = rng.sample(others, scanned)
    for query in chosen[:3] if scanned else []:
        distances, order = edit_distance([query] * scanned, subset, "label", exact=True).upper.sort(stable=True)
        answer = EditIndex(subset, "label").nearest(query, k)
        if not (answer.indices.equal(order[:k]) and answer.distances.equal(distances[:k])):
            raise SystemExit("a search differs from the scan")
        print(f"equal to a scan of {scanned} graphs: {distances[:k].tolist()}")


@app.command()
def symmetric(strongly_regular: Path) -> None:
    """Shuffled copies of graphs whose nodes all look alike."""
    rng = random.Random(0)
    families = {
        "Tutte's graph": [nx.tutte_graph()] * 10,
        "cubic, 50 to 100 nodes": [nx.random_regular_graph(3, size, rng) for size in range(50, 101, 2)],
        "4-regular, 50 to 100 nodes": [nx.random_regular_graph(4, size, rng) for size in range(50, 101, 2)],
        strongly_regular.stem: read_graphs(strongly_regular),
        "15 rings of 3 to 10 nodes": [
            nx.disjoint_union_all(nx.cycle_graph(rng.randint(3, 10)) for _ in range(15)) for _ in range(10)
        ],
    }
    for name, graphs in families.items():
        results, times = zip(*(timed([g], [plant_edits(g, 0, rng)[0]], None) for g in graphs), strict=True)
        zeros = sum(result.upper.item() == 0 for result in results)
        print(f"{name}: {zeros} of {len(graphs)} at 0, the slowest in {max(times):,.1f} ms")


@app.command()
def planted(device: str = "cpu", pairs: int = 20) -> None:
    """Shuffled copies of molecule-like graphs with a few random edits."""
    rng = random.Random(0)
    for size, changes in (50, 4), (200, 14):
        gs = [molecule_like(size, rng) for _ in range(pairs)]
        hs, truths = zip(*(plant_edits(g, changes, rng) for g in gs), strict=True)
        cost = sum(edit.cost for pair in zip(gs, hs, truths, strict=True) for edit in edit_path(*pair, "label")) / pairs
        result, milliseconds = timed(gs, hs, "label", device=device)
        print(
            f"{size} nodes, {pairs} pairs on {device}: mean planted cost {cost:.2f}, lower {result.lower.mean():.2f}, "
            f"upper {result.upper.mean():.2f} ({result.upper.mean() / cost:.2f}×), {milliseconds:,.1f} ms a pair"
        )


if __name__ == "__main__":
    app()
