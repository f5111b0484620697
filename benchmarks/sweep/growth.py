"""How time and memory grow with the batch, and whether memory grows with the steps."""

import dataclasses
import random

import psutil
import torch

from benchmarks.sweep.cells import Cell, Feature, draw_cells, draw_sizes, widest
from benchmarks.sweep.tensors import CPU, Inputs
from benchmarks.sweep.timing import chosen
from g2n2_ext.bench.measure import peak_memory, time_step
from g2n2_ext.nn import G2N2, PPGN

ROUNDS = 3  # the two sizes take turns, so that a slow spell of the machine hits both


def tenfold(feature: Feature, seed: int, seconds: float) -> tuple[Cell, float, float]:
    """A cell of ten times the usual graphs, and its time and memory over those of the usual ones."""
    large = next(cell for cell in draw_cells(feature, seed) if cell.shape == "10×usual")
    width = int(widest(large.pairs))  # which leaves the caches first
    large = dataclasses.replace(large, pair_width=width, node_width=width)
    usual = dataclasses.replace(large, sizes=large.sizes[: len(large.sizes) // 10])
    steps = [feature.case(cell).contenders[0].prepare() for cell in (usual, large)]
    rounds = [[time_step(step, CPU, seconds).seconds for step in steps] for _ in range(ROUNDS)]
    (short, long), (small, big) = map(min, zip(*rounds, strict=True)), (peak_memory(step, CPU) for step in steps)
    return large, long / short, big / max(small, 1)


def resident_over_steps(kind: type[G2N2 | PPGN], seed: int, steps: int = 1000) -> list[float]:
    """The process's peak MiB in each quarter of that many training steps, each on a batch of new sizes."""
    rng, model = random.Random(seed), kind(4, 16, 2, 1)
    optimizer, process, peaks = torch.optim.Adam(model.parameters(), fused=True), psutil.Process(), [0.0] * 4
    cell = next(draw_cells(chosen([kind.__name__])[0], seed))
    for step in range(steps):
        given = Inputs(dataclasses.replace(cell, sizes=draw_sizes("usual", rng), node_width=4))
        optimizer.zero_grad()
        model(given.nodes(), given.edge_index(), None, given.layout.batch).square().mean().backward()
        optimizer.step()
        peaks[4 * step // steps] = max(peaks[4 * step // steps], process.memory_info().rss / 2**20)
    return peaks
