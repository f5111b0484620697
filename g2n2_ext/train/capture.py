"""One CUDA graph for the whole training step: collation, forward, backward and the optimiser."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from g2n2_ext.data.resident import Batch, Extent, ResidentGraphs
from g2n2_ext.layout import PairLayout

# An uncaptured step can cost as much as several replays, but every replay pays a little for the spare room.
# So the capacity is that of the largest batch, leaving out rare ones that are far larger than the rest.
USUAL_QUANTILE, MAX_OVER_USUAL = 0.99, 1.25


def choose_capacity(extents: Sequence[Extent]) -> Extent:
    """Room for nearly all of these batches."""
    needs = np.array(extents)
    usual = np.quantile(needs, USUAL_QUANTILE, axis=0, method="higher")
    return Extent(*needs.max(0, initial=1, where=needs <= MAX_OVER_USUAL * usual).tolist())


class CapturedStep:
    """Runs `step` on batches that fit `capacity`. The first call captures it, and later calls replay."""

    def __init__(self, step: Callable[[Batch], None], data: ResidentGraphs, capacity: Extent) -> None:
        self.capacity = capacity
        self._step, self._data = step, data
        self._graphs = torch.full((capacity.graphs,), data.filler, device=data.device)
        self._layout = PairLayout.with_capacity(*capacity[:4], data.device)
        self._recording: torch.cuda.CUDAGraph | None = None

    def __call__(self, graphs: Tensor) -> None:
        self._graphs.copy_(graphs[: self.capacity.graphs])
        if self._recording is not None:
            self._recording.replay()
            return
        with torch.cuda.device(self._data.device):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._run()  # the real step, which also compiles the kernels and makes the optimiser's state
            torch.cuda.current_stream().wait_stream(stream)
            recording = torch.cuda.CUDAGraph()
            with torch.cuda.graph(recording, stream=stream):
                self._run()  # recorded, not run
        self._recording = recording

    def _run(self) -> None:
        self._step(self._data.collate(self._graphs, self.capacity, self._layout))
