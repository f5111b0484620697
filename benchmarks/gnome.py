"""GNOME's accuracy and training speed.

python benchmarks/gnome.py accuracy $G2N2_DATA/ged/AIDS700nef.npz --setting best
python benchmarks/gnome.py throughput $G2N2_DATA/ged/AIDS700nef.npz
"""

import dataclasses
import math
import random
import time
from pathlib import Path

import torch
import typer
from scipy.optimize import linear_sum_assignment

from g2n2_ext.bench.measure import time_step
from g2n2_ext.ged import LearnedDistance
from g2n2_ext.ged.benchmark_data import load_benchmark
from g2n2_ext.train.gnome import GnomeSettings, GnomeTrainer, score

app = typer.Typer(add_completion=False)

# Chosen with --validate on AIDS700nef.
SETTINGS = {
    "published": ({"p": 2}, GnomeSettings(steps=12_000, optimizer="adamw")),
    "published-swap": ({"p": 2}, GnomeSettings(steps=8000, optimizer="adamw", swap_rare_labels=True)),
    "gin": ({"p": 1}, GnomeSettings(steps=6000, swap_rare_labels=True)),
    "best": ({"p": 1, "encoder": "g2n2", "hidden_channels": 32}, GnomeSettings(steps=6000, swap_rare_labels=True)),
}
VALIDATION_GRAPHS = 100
PUBLISHED_BATCH = 32


@app.command()
def accuracy(
    data: Path,
    setting: str = "best",
    steps: int | None = None,
    seed: int = 0,
    device: str = "cpu",
    validate: bool = False,
) -> None:
    """Train for a fixed number of steps, then score the last model on all test × train pairs.

    With --validate, some training graphs are held out and scored in place of the test graphs.
    """
    benchmark, (options, settings) = load_benchmark(data), SETTINGS[setting]
    settings = dataclasses.replace(settings, steps=steps or settings.steps, seed=seed)
    queries, train = benchmark.test, benchmark.train
    if validate:
        shuffled = random.Random(0).sample(train, len(train))
        queries, train = shuffled[:VALIDATION_GRAPHS], shuffled[VALIDATION_GRAPHS:]
    torch.manual_seed(seed)
    # As with PyG's one-hot features, the model has a channel for each of the data set's labels.
    model = LearnedDistance.for_graphs(benchmark.graphs, benchmark.node_label, **options).to(device)
    start = time.perf_counter()
    GnomeTrainer(model, benchmark.pick(train), benchmark.distances[train][:, train], settings).run()
    seconds = time.perf_counter() - start
    predicted = model.cdist(benchmark.pick(queries), benchmark.pick(train))
    scores = score(predicted, benchmark.distances[queries][:, train])
    print(
        f"{data.stem}, {setting}, seed {seed}, {len(queries)} {'validation' if validate else 'test'} × {len(train)} "
        f"training graphs: {', '.join(f'{name} {value:.3f}' for name, value in scores.items())}; "
        f"{settings.steps:,} steps in {seconds:.0f} s on {device}, {torch.get_num_threads()} threads"
    )


def looped_distances(gnome, first, second):
    """As published: a cost matrix and a SciPy call for each pair."""
    sides = (gnome.embed(batch)[0].split(batch.ptr.diff().tolist()) for batch in (first, second))
    distances = []
    for pair in zip(*sides, strict=True):
        smaller, larger = sorted(pair, key=len)
        cost = torch.cdist(larger, torch.nn.functional.pad(smaller, (0, 0, 0, len(larger) - len(smaller))))
        distances.append(cost[linear_sum_assignment(cost.detach().cpu().numpy())].sum())
    return torch.stack(distances)


@app.command()
def throughput(data: Path, device: str = "cpu", seconds: float = 3) -> None:
    """Distinct pairs a second in whole training steps of one network, in the published scheme and in ours."""
    benchmark, (options, settings) = load_benchmark(data), SETTINGS["published"]
    graphs, distances = benchmark.pick(benchmark.train), benchmark.distances[benchmark.train][:, benchmark.train]
    model = LearnedDistance.for_graphs(graphs, benchmark.node_label, **options).to(device)
    trainer = GnomeTrainer(model, graphs, distances, settings)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def published_step():
        first, second = torch.randint(len(graphs), (2, PUBLISHED_BATCH), device=device)
        predicted = looped_distances(model.gnome, trainer.graphs.select(first), trainer.graphs.select(second))
        optimizer.zero_grad()
        (predicted - trainer.distances[first, second].nan_to_num()).square().mean().backward()
        optimizer.step()

    batches = [trainer.graphs.select(index) for index in torch.arange(64, device=device).view(2, -1)]
    torch.testing.assert_close(model.gnome(*batches), looped_distances(model.gnome, *batches), rtol=1e-4, atol=1e-4)
    rates = []
    for name, step, pairs in (
        ("a solver call per pair", published_step, PUBLISHED_BATCH),
        ("all pairs of a batch", trainer.step, math.comb(settings.batch_size, 2)),
    ):
        timing = time_step(step, torch.device(device), seconds)
        rates.append(pairs / timing.seconds)
        print(f"{name}: {pairs:,} pairs in {1e3 * timing.seconds:.1f} ms, {rates[-1]:,.0f} pairs a second")
    print(f"{rates[1] / rates[0]:.1f}× on {device}, {torch.get_num_threads()} threads")


if __name__ == "__main__":
    app()
