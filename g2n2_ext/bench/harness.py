"""Run contenders on one problem: check each answer, then measure time and memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from g2n2_ext.bench.measure import Step, Timing, capture, peak_memory, relative_error, time_step
from g2n2_ext.bench.tolerance import Yardstick
from g2n2_ext.memory import free_memory

MODES = ("eager", "replay")  # ordinary calls, and replays of a CUDA graph
SLOW_CALL, FAR_BEHIND = 0.3, 2.0  # seconds; times as slow


@dataclass(frozen=True)
class Contender:
    """One way to solve a case.

    Attributes:
        prepare: does the untimed set-up and returns the call to time. What it built is dropped after measuring.
        answer: turns that call's result into tensors like those of the case's yardstick.
        ours: speed-ups are those of the first such contender.
        capturable: whether to time it as a CUDA graph too, on a GPU.
        memory: about how many bytes it needs. It is skipped if they are not free.
        skip: why it cannot run, if so.
        least_tolerance: for long sums whose order rounds worse than that of the form that sets the tolerances.
    """

    name: str
    prepare: Callable[[], Step]
    answer: Callable[[Any], Sequence[Tensor]] = tuple
    ours: bool = False
    capturable: bool = False
    memory: int = 0
    skip: str | None = None
    least_tolerance: float = 0.0


@dataclass(frozen=True)
class Case:
    """One problem and its contenders.

    Attributes:
        yardstick: the right answer, and each of its tensors' tolerance.
        best_seconds: the time at the machine's peak, where that is known.
        pairs: the number of node pairs, to report memory per pair.
    """

    name: str
    description: str
    device: torch.device
    contenders: Sequence[Contender]
    yardstick: Yardstick
    best_seconds: float | None = None
    pairs: int | None = None


@dataclass
class Measurement:
    name: str
    ours: bool
    status: str = "ok"  # or "skipped", "wrong" or "failed", with the reason in `note`
    note: str = ""
    error: float | None = None
    memory: int | None = None
    timings: dict[str, Timing] = field(default_factory=dict)  # by mode


@dataclass(frozen=True)
class Comparison:
    name: str
    description: str
    measurements: list[Measurement]
    best_seconds: float | None = None
    pairs: int | None = None

    @property
    def ours(self) -> Measurement | None:
        return next((entry for entry in self.measurements if entry.ours), None)

    @property
    def modes(self) -> list[str]:
        return [mode for mode in MODES if any(mode in entry.timings for entry in self.measurements)]

    @property
    def faults(self) -> list[str]:
        """A line for each contender that was wrong or raised an exception."""
        faulty = (entry for entry in self.measurements if entry.status in ("wrong", "failed"))
        return [f"{self.name}: {entry.name}: {entry.note}" for entry in faulty]

    def fastest_baseline(self, mode: str) -> Measurement | None:
        timed = (entry for entry in self.measurements if not entry.ours and mode in entry.timings)
        return min(timed, key=lambda entry: entry.timings[mode].seconds, default=None)

    def speed_up(self, mode: str = "eager", over: Measurement | None = None) -> float | None:
        """How many times faster ours is than `over`, which defaults to the fastest baseline."""
        ours, over = self.ours, over or self.fastest_baseline(mode)
        if ours is None or over is None or mode not in ours.timings or mode not in over.timings:
            return None
        return over.timings[mode].seconds / ours.timings[mode].seconds


def compare(case: Case, seconds: float = 1.0, brief: bool = False) -> Comparison:
    """Time each contender whose answer is right, for about `seconds` in each mode.

    With `brief`, memory is not measured, and a slow call, or a baseline far behind an earlier one, is timed only once.
    """
    measurements: list[Measurement] = []
    for contender in case.contenders:
        rivals = [entry.timings["eager"].seconds for entry in measurements if entry.timings and not entry.ours]
        enough = min([SLOW_CALL, *(FAR_BEHIND * time for time in rivals)]) if brief else None
        entry = Measurement(contender.name, contender.ours)
        try:
            if reason := skip_reason(contender, case.device):
                entry.status, entry.note = "skipped", reason
            else:
                _measure(case, contender, seconds, enough, entry)
        except torch.OutOfMemoryError:
            entry.status, entry.note = "skipped", "ran out of memory"
        except Exception as error:  # reported with the results, so that the other contenders' are not lost
            entry.status, entry.note = "failed", f"{type(error).__name__}: {error}".splitlines()[0]
        measurements.append(entry)
    return Comparison(case.name, case.description, measurements, case.best_seconds, case.pairs)


def skip_reason(contender: Contender, device: torch.device) -> str | None:
    if contender.skip is None and contender.memory > (free := free_memory(device)):
        return f"needs about {contender.memory / 2**30:,.1f} GiB, and {free / 2**30:,.1f} GiB are free"
    return contender.skip


def _measure(case: Case, contender: Contender, seconds: float, enough: float | None, entry: Measurement) -> None:
    def is_right(result: Any, mode: str) -> bool:
        answer = contender.answer(result)
        entry.error = max(relative_error(answer, case.yardstick.expected), entry.error or 0.0)
        if faults := case.yardstick.faults(answer, contender.least_tolerance):
            entry.status, entry.note = "wrong", f"{mode}: {faults[0]}"
        return entry.status == "ok"

    step = contender.prepare()
    if not is_right(step(), "eager"):
        return
    if enough is None:
        entry.memory = peak_memory(step, case.device)
    entry.timings["eager"] = time_step(step, case.device, seconds, enough or math.inf)
    if contender.capturable and case.device.type == "cuda":
        replay, result = capture(step)
        replay()
        if is_right(result, "replay"):
            entry.timings["replay"] = time_step(replay, case.device, seconds)
