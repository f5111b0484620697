"""Times the shortlists of a plan's launches on the card at hand."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import triton.testing
from torch import Tensor

from g2n2_ext.kernels.launching import building, planned, winners
from g2n2_ext.kernels.launching.building import Built, Unusable
from g2n2_ext.kernels.launching.compiling import Bound
from g2n2_ext.kernels.launching.source import write_function
from g2n2_ext.kernels.launching.tiles import SizeClass, Tiles, shortlist
from g2n2_ext.layout import PairLayout
from g2n2_ext.torch_internals import current_stream

LEAST_GAIN = 1.03  # over tiles that stand higher on the shortlist; less is noise


class Outcome(NamedTuple):
    function: str
    before_us: float  # the sum over the launches, with the first tiles of each shortlist
    after_us: float
    rejected: list[str]  # why candidates were not timed
    is_complete: bool


def microseconds(launch: Callable[[int], None], device: torch.device) -> float:
    """Of a launch that takes a stream. A replay leaves out the host's time."""
    if device.type == "cuda":
        return 1e3 * triton.testing.do_bench_cudagraph(
            lambda: launch(current_stream(device.index)), 2, return_mode="median"
        )
    start = time.perf_counter()
    launch(0)
    return 1e6 * (time.perf_counter() - start)


def _launch_times(built: Built, layout: PairLayout, tensors: Sequence[Tensor]) -> list[float]:
    """Runs the plan, and times each launch in its place, where its inputs are ready."""
    times = []

    def timed(bound: Bound) -> Bound:
        def launcher(programs: int, across: int, deep: int, stream: int, *rest: Any) -> None:
            times.append(microseconds(lambda on: bound.launcher(programs, across, deep, on, *rest), layout.device))

        return bound._replace(launcher=launcher)

    run = write_function(built.plan, built.arguments, built.results, list(map(timed, built.bound)))
    run(0, layout, layout.num_nodes, layout.num_pairs, *tensors)
    return times


def _tune(function: planned.Planned, named: dict[str, Any], size_class: SizeClass, deadline: float) -> Outcome:
    """Round k gives every launch the k-th tiles of its shortlist, so that a round compiles in parallel.

    `build` inspects each kernel before it binds it, and a round is timed only after it has passed its trial.
    """
    plan = building.build(function.describe, named, function.units, size_class, preferred={}).plan
    lists = {str(launch.situation): shortlist(launch.situation, plan.card) for launch in plan.launches}
    _, tensors = function.signature(list(named.values()), size_class)
    best: dict[str, tuple[float, Tiles]] = {}
    first_us: dict[str, float] = {}
    rejected, rounds, done = [], max(map(len, lists.values())), 0
    while done < rounds and (not done or time.monotonic() < deadline):
        candidates = {situation: tiles[min(done, len(tiles) - 1)] for situation, tiles in lists.items()}
        done += 1
        try:
            built = building.build(function.describe, named, function.units, size_class, candidates)
            function.try_out(built, named, size_class)
        except Unusable as reason:
            rejected.append(f"choice {done}: {reason}")
            continue
        for launch, us in zip(built.plan.launches, _launch_times(built, named["layout"], tensors), strict=True):
            if (situation := str(launch.situation)) in lists:  # other tiles may bring a launch that prepares weights
                first_us.setdefault(situation, us)
                if situation not in best or us * LEAST_GAIN < best[situation][0]:
                    best[situation] = us, launch.tiles
    winners.of(plan.card).update({situation: tiles for situation, (_, tiles) in best.items()})
    winners.save(plan.card)
    return Outcome(function.name, sum(first_us.values()), sum(us for us, _ in best.values()), rejected, done == rounds)


@contextmanager
def tuning(deadline: float) -> Iterator[list[Outcome]]:
    """Inside, each pass is tuned before its plan is built, until `time.monotonic()` reaches the deadline."""
    outcomes: list[Outcome] = []

    def tune_once(function: planned.Planned, named: dict[str, Any], size_class: SizeClass) -> None:
        planned.before_building = None  # a backward pass's trial builds the forward plan, on a small batch
        try:
            outcomes.append(_tune(function, named, size_class, deadline))
        finally:
            planned.before_building = tune_once

    planned.forget_plans()
    planned.before_building = tune_once
    try:
        yield outcomes
    finally:
        planned.before_building = None
