"""Runs the native branch and bound on worker threads, so that Ctrl-C reaches the main one."""

import math
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from g2n2_ext.backends import instruction_set
from g2n2_ext.ged.block import Block
from g2n2_ext.memory import free_memory
from g2n2_ext.native import INSTRUCTION_SETS, C, address

COPY_BYTES = 2**28  # the most that one search spends on the relaxations of open branches
WORK_A_JOB = 2**25  # about 30 ms

Count = TypeVar("Count", int, Tensor)


def program_variables(nodes: Count, g_arcs: Count, h_arcs: Count) -> Count:
    """The matches, slots and links of the relaxation in csrc/cpu/edit/relaxation.h. An arc joins two neighbours, in
    one of the two orders."""
    return nodes * (nodes + g_arcs + h_arcs) + g_arcs * h_arcs // 2


def program_bytes(variables: int) -> int:
    """The most memory that a search takes."""
    root = 64 * variables
    return root + min(COPY_BYTES, 256 * root)


class _ProblemFields(NamedTuple):
    """`EditProblem` of csrc/edit.h, with addresses for its pointers."""

    size: int
    labels: int
    node: int
    g_edges: int
    h_edges: int
    relabel: int
    insert: float
    remove: float
    directed: bool


class _Job:
    """Some pairs of a block, copied to the CPU for one thread."""

    def __init__(self, block: Block, pairs: Tensor, memory: int, finished: Callable[[int], None] | None) -> None:
        self.block, self.pairs, self.memory, self.finished = block, pairs, memory, finished
        problems = block.problems
        left = problems.left[pairs]
        g_edges = (left * torch.arange(1, left.shape[3] + 1, device=left.device)).sum(3)
        parts = problems.node[pairs], g_edges, problems.h_edges[pairs], problems.relabel[pairs], block.best[pairs]
        *self._arrays, self.permutations = (part.cpu().contiguous() for part in parts)
        dtypes = torch.float64, torch.int64, torch.int64, torch.float64, torch.int64
        starts = [
            (address(array, dtype), array[0].nbytes)
            for array, dtype in zip([*self._arrays, self.permutations], dtypes, strict=True)
        ]
        prices, self._calls = problems.edge_prices, []
        for row in range(len(pairs)):
            node, g, h, relabel, permutation = (start + row * stride for start, stride in starts)
            fields = problems.size, left.shape[3], node, g, h, relabel, prices.insert, prices.delete, problems.directed
            self._calls.append((_ProblemFields(*fields), permutation))

    def run(self, seconds: float, work: float, isa: int, stop: Tensor) -> list[float]:
        limits = *self.block.goal, seconds, work, COPY_BYTES, address(stop, torch.uint8)  # `EditLimits`
        return [C.search_edits(problem, limits, isa, permutation) for problem, permutation in self._calls]

    def report(self, bounds: list[float]) -> None:
        self.block.offer(self.pairs, self.permutations.to(self.pairs.device))
        self.block.raise_lower(self.pairs, self.block.upper.new_tensor(bounds))


class Searches:
    """As many searches at once as torch has threads and memory allows.

    Leaving the context stops those that still run, and keeps what they have found.
    """

    def __init__(self) -> None:
        self._threads, self._stop = torch.get_num_threads(), torch.zeros(1, dtype=torch.uint8)
        self._pool = ThreadPoolExecutor(self._threads, "edit distance")
        self._jobs: dict[Future[list[float]], _Job] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.fill_(1)
        self._pool.shutdown()
        for future, job in self._jobs.items():
            if not future.exception():
                job.report(future.result())

    def spend(self, block: Block, pairs: Tensor, variables: int, work: float) -> None:
        """Search each pair for a fixed amount of work, and wait for them."""
        length = min(math.ceil(len(pairs) / self._threads), 4 * math.ceil(WORK_A_JOB / work))
        for some in pairs.split(length):
            self._submit(block, some, program_bytes(variables), math.inf, work, None)
        self.wait_while(lambda: self.is_busy_with(block))

    def start(
        self, block: Block, pair: Tensor, variables: int, seconds: float, finished: Callable[[int], None]
    ) -> None:
        """Begin to search one pair to its end. `finished` gets the number of pairs when it has."""
        self._submit(block, pair, program_bytes(variables), seconds, math.inf, finished)

    def is_busy_with(self, block: Block) -> bool:
        return any(job.block is block for job in self._jobs.values())

    def wait_while(self, condition: Callable[[], bool]) -> None:
        while self._jobs and condition():
            for future in wait(self._jobs, return_when=FIRST_COMPLETED).done:
                job = self._jobs[future]
                job.report(future.result())
                del self._jobs[future]
                if job.finished:
                    job.finished(len(job.pairs))

    def _submit(
        self,
        block: Block,
        pairs: Tensor,
        memory: int,
        seconds: float,
        work: float,
        finished: Callable[[int], None] | None,
    ) -> None:
        def is_full() -> bool:
            needed = memory + sum(job.memory for job in self._jobs.values())
            too_large = memory > 2 * COPY_BYTES and needed > free_memory(torch.device("cpu"))
            return too_large or len(self._jobs) >= 2 * self._threads

        self.wait_while(is_full)
        job, isa = _Job(block, pairs, memory, finished), INSTRUCTION_SETS[instruction_set()]
        self._jobs[self._pool.submit(job.run, seconds, work, isa, self._stop)] = job
