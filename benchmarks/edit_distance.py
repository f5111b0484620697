"""Exactness and time of `edit_distance`, beside `networkx.graph_edit_distance`.

python benchmarks/edit_distance.py exact $G2N2_DATA/ged/AIDS700nef.npz   # all test × train pairs
python benchmarks/edit_distance.py planted                               # 50 and 200 nodes
"""

import itertools
import random
import time
from pathlib import Path

import networkx as nx
import torch
import typer

from g2n2_ext.ged import edit_distance, edit_path
from g2n2_ext.ged.benchmark_data import load_benchmark
from g2n2_ext.ged.generate import molecule_like, plant_edits

app = typer.Typer(add_completion=False)


def timed(gs, hs, node_label, device):
    """The result and the milliseconds a pair, from networkx graphs to mappings."""
    edit_distance(gs[:1], hs[:1], node_label, device=device)
    start = time.perf_counter()
    result = edit_distance(gs, hs, node_label, device=device)
    return result, 1e3 * (time.perf_counter() - start) / len(gs)


@app.command()
def exact(data: Path, device: list[str] | None = None, sample: int | None = None, networkx_pairs: int = 10) -> None:
    """Test × train pairs against the true distances. Repeat --device to compare devices."""
    benchmark = load_benchmark(data)
    pairs = list(itertools.product(benchmark.test, benchmark.train))
    first, second = map(list, zip(*random.Random(0).sample(pairs, sample or len(pairs)), strict=True))
    gs, hs, label = benchmark.pick(first), benchmark.pick(second), benchmark.node_label
    truth, reference = benchmark.distances[first, second], None
    print(f"{data.stem}: {len(gs):,} pairs, {torch.get_num_threads()} threads")
    for name in device or ["cpu"]:
        result, milliseconds = timed(gs, hs, label, name)
        if (result.lower > truth).any() or (result.upper < truth).any():
            raise SystemExit(f"{name}: a bound is on the wrong side of the true distance")
        print(
            f"edit_distance on {name}: {(result.upper == truth).double().mean():.2%} exact, {milliseconds:.3f} ms a "
            f"pair; {(result.lower == result.upper).double().mean():.1%} proven; mean lower, true, upper "
            f"{result.lower.mean():.3f}, {truth.mean():.3f}, {result.upper.mean():.3f}"
        )
        if reference is not None:
            mappings = sum(a != b for a, b in zip(result.mappings, reference.mappings, strict=True))
            print(
                f"  unlike the first device's: {(result.lower != reference.lower).sum()} lower bounds, "
                f"{(result.upper != reference.upper).sum()} upper bounds, {mappings} mappings"
            )
        reference = reference or result
    if networkx_pairs:
        start = time.perf_counter()
        chosen = list(zip(gs, hs, strict=True))[:networkx_pairs]
        found = torch.tensor([nx.graph_edit_distance(g, h, node_match=dict.__eq__) for g, h in chosen])
        milliseconds = 1e3 * (time.perf_counter() - start) / len(chosen)
        share = (found == truth[: len(chosen)]).double().mean()
        print(f"networkx, {len(chosen)} of them: {share:.2%} exact, {milliseconds:,.0f} ms a pair")


@app.command()
def planted(device: str = "cpu", pairs: int = 20) -> None:
    """Shuffled copies of molecule-like graphs with a few random edits."""
    rng = random.Random(0)
    for size, changes in (50, 4), (200, 14):
        gs = [molecule_like(size, rng) for _ in range(pairs)]
        hs, truths = zip(*(plant_edits(g, changes, rng) for g in gs), strict=True)
        cost = sum(edit.cost for pair in zip(gs, hs, truths, strict=True) for edit in edit_path(*pair, "label")) / pairs
        result, milliseconds = timed(gs, hs, "label", device)
        print(
            f"{size} nodes, {pairs} pairs on {device}: mean planted cost {cost:.2f}, lower {result.lower.mean():.2f}, "
            f"upper {result.upper.mean():.2f} ({result.upper.mean() / cost:.2f}×), {milliseconds:,.1f} ms a pair"
        )


if __name__ == "__main__":
    app()
