"""Time, peak memory and error of one call, on a CPU or a GPU."""

import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Step = Callable[[], Any]

MIN_SAMPLES = 5
SAMPLE_SECONDS = 5e-3  # long enough to hide the clock and the wait for the device


class Timing(NamedTuple):
    seconds: float  # the median
    spread: float  # the interquartile range, as a share of the median
    samples: int


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def time_step(step: Step, device: torch.device, seconds: float, enough: float = math.inf) -> Timing:
    """Call `step` for about `seconds`. The wall clock counts, so the host's share of a GPU step is included.

    A step that takes longer than `enough` is timed only once.
    """

    def sample(calls: int) -> float:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            step()
        synchronize(device)
        return (time.perf_counter() - start) / calls

    if (first := sample(1)) > enough:
        return Timing(first, 0.0, 1)
    calls = math.ceil(SAMPLE_SECONDS / first)
    times: list[float] = []
    while len(times) < MIN_SAMPLES or sum(times) * calls < seconds:
        times.append(sample(calls))
    low, median, high = statistics.quantiles(times, n=4, method="inclusive")
    return Timing(median, (high - low) / median, len(times))


def capture(step: Step) -> tuple[Step, Any]:
    """`step` as a CUDA graph: its replay, and the result that each replay refills."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()  # libraries make their per-stream workspaces on first use, which a capture forbids
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        result = step()
    return graph.replay, result


def peak_memory(step: Step, device: torch.device) -> int:
    """The most bytes of tensors that `step` holds at once, beyond those alive before it."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    held = peak = 0
    for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name() == "[memory]":
            held += event.nbytes()
            peak = max(peak, held)
    return peak


def relative_errors(answer: Sequence[Tensor], expected: Sequence[Tensor]) -> list[float]:
    """Each tensor's largest error, as a share of its largest value. A NaN or a wrong shape gives infinity."""
    errors = []
    for got, exact in zip(answer, expected, strict=True):
        exact = exact.detach().double()
        error = _largest(got.detach().to(exact) - exact) if got.shape == exact.shape else math.nan
        error /= _largest(exact) or 1.0
        errors.append(math.inf if math.isnan(error) else error)
    return errors


def _largest(tensor: Tensor) -> float:
    return float(tensor.abs().max()) if tensor.numel() else 0.0


def relative_error(answer: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    return max(relative_errors(answer, expected), default=0.0)
