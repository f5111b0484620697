"""Each cell beside its peers, and the floor that it is held to."""

import contextlib
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple
from unittest import mock

import torch
from rich.progress import track

from benchmarks.sweep import attention, graphs, layers, ops
from benchmarks.sweep.cells import Cell, Feature, draw_cells
from g2n2_ext import use_backend
from g2n2_ext.bench import compare
from g2n2_ext.cli.progress import plain_console
from g2n2_ext.native import INSTRUCTION_SETS

FEATURES = [*ops.FEATURES, *layers.FEATURES, *attention.FEATURES, *graphs.FEATURES]
CORE_FLOOR, CORE_MEAN, OTHER_FLOOR = 1.5, 3.0, 1 / 1.1  # speed-ups
MICROSECONDS = 100e-6  # a call below this is held to no floor
AVX2_ONLY = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}


class Result(NamedTuple):
    cells: dict[str, str]  # of its row in the table
    speed_up: float  # 0 if ours was wrong or failed
    is_core: bool
    floor: float


def worst_first(seed: int, only: list[str] | None, where: str, compiled: bool, seconds: float) -> list[Result]:
    results = run_cells(seed, chosen(only), where, compiled, seconds, avx2=False)
    if "avx2" in INSTRUCTION_SETS:  # in a process of its own, where the peers are held to AVX2 as well
        spawn = multiprocessing.get_context("spawn")
        with mock.patch.dict(os.environ, AVX2_ONLY), ProcessPoolExecutor(1, spawn) as pool:
            results += pool.submit(run_avx2_cells, seed, only, where, seconds).result()
    return sorted(results, key=lambda result: result.speed_up / (CORE_FLOOR if result.is_core else OTHER_FLOOR))


def chosen(only: list[str] | None) -> list[Feature]:
    for name in only or ():
        if not any(name in (feature.name, feature.kind) for feature in FEATURES):
            raise ValueError(f"there is no feature {name!r}: choose from {'; '.join(f.name for f in FEATURES)}")
    return [feature for feature in FEATURES if not only or {feature.name, feature.kind} & set(only)]


def run_avx2_cells(seed: int, only: list[str] | None, where: str, seconds: float) -> list[Result]:
    with use_backend("avx2"):
        return run_cells(seed, chosen(only), where, False, seconds, avx2=True)


def run_cells(
    seed: int, features: list[Feature], where: str, compiled: bool, seconds: float, avx2: bool
) -> list[Result]:
    drawn = [cell for feature in features for cell in draw_cells(feature, seed) if (cell.variant == "avx2") == avx2]
    drawn = [cell for cell in drawn if where in f"{cell.shape} {cell.variant}"]
    if compiled and any(cell.feature.kind == "layer" for cell in drawn):
        layers.compile_peers()
    results = []
    for cell in track(drawn, "Timing", console=plain_console(stderr=True), transient=True, auto_refresh=False):
        with threads(1 if cell.variant == "1 thread" else torch.get_num_threads()):
            results.append(run_cell(cell, compiled, seconds))
    return results


def run_cell(cell: Cell, compiled: bool, seconds: float) -> Result:
    try:
        case = cell.feature.case(cell)
    except ValueError as error:  # reported with the results, so that the other cells' are not lost
        return Result({"": cell.feature.name, "input": str(cell), "target": str(error)}, 0.0, cell.is_core, 0.0)
    case.contenders[:] = [contender for contender in case.contenders if compiled or "dynamic" not in contender.name]
    comparison = compare(case, seconds, brief=True)
    ours, peer, speed_up = comparison.ours, comparison.fastest_baseline("eager"), comparison.speed_up() or 0.0
    mode = ", ".join(filter(None, ["training" if cell.training else "inference", cell.variant]))
    row = {"": cell.feature.name, "input": case.description.split(" (")[0], "mode": mode}
    if not speed_up:
        return Result(row | {"target": "; ".join(comparison.faults)}, 0.0, cell.is_core, 0.0)
    time, peer_time = (entry.timings["eager"].seconds for entry in (ours, peer))
    floor = CORE_FLOOR if cell.is_core else OTHER_FLOOR if time > MICROSECONDS else 0.0
    row |= {"ours ms": f"{1e3 * time:.3g}", "peer": peer.name, "peer ms": f"{1e3 * peer_time:.3g}"}
    row |= {"speed-up": f"{speed_up:.2f}×", "target": f"under {floor:.2g}×" * (speed_up < floor)}
    return Result(row, speed_up, cell.is_core, floor)


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
