"""The assignment solver and the matching distance beside their peers. Every answer is checked against SciPy's."""

import functools
import importlib
import importlib.util
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from g2n2_ext import PairLayout, dropin, linear_assignment, matching_cdist, matching_distance
from g2n2_ext.backends.assignment import solver_name
from g2n2_ext.bench.harness import Case, Contender
from g2n2_ext.bench.measure import Step
from g2n2_ext.bench.tolerance import FACTOR, Yardstick, yardstick


def _repeated_points(count: int, rows: int, cols: int, generator: torch.Generator) -> Tensor:
    """Both sides draw their points from one small set, as the embeddings of symmetric graphs do."""
    points = torch.randn(count, max(rows, cols) // 4 + 1, 8, dtype=torch.float64, generator=generator)
    picks = (torch.randint(points.shape[1], (count, size, 1), generator=generator) for size in (rows, cols))
    left, right = (points.take_along_dim(pick, 1) for pick in picks)
    return torch.cdist(left, right, compute_mode="donot_use_mm_for_euclid_dist")


COSTS: dict[str, Callable[[int, int, int, torch.Generator], Tensor]] = {
    "uniform": lambda count, rows, cols, seed: torch.rand(count, rows, cols, dtype=torch.float64, generator=seed),
    "points": _repeated_points,
    "digits": lambda count, rows, cols, seed: torch.randint(10, (count, rows, cols), generator=seed),
    "products": lambda count, rows, cols, _: torch.outer(torch.arange(rows), torch.arange(cols)).repeat(count, 1, 1),
}


def _total(cost: Tensor, pairs: Iterable[Sequence[Any]]) -> list[Tensor]:
    """Each problem's total from its rows and columns, or NaN if they are no full assignment."""
    totals = []
    for matrix, (rows, cols) in zip(cost.double().numpy(), pairs, strict=True):
        is_full = len(rows) == len(set(rows.tolist())) == len(set(cols.tolist())) == min(matrix.shape)
        totals.append(matrix[rows, cols].sum() if is_full else math.nan)
    return [torch.tensor(totals, dtype=torch.float64)]


@functools.cache
def _scipy_solver() -> Callable[[Any], Any]:
    return importlib.import_module("scipy.optimize").linear_sum_assignment  # slow to import, and layers do without


def _missing(package: str) -> str | None:
    return None if importlib.util.find_spec(package) else f"pip install {package.replace('_', '-')}"


@dataclass(frozen=True)
class SolverWorkload:
    """`count` problems of one kind in `COSTS`: float64 on a CPU, and float32 on a GPU."""

    costs: str
    count: int
    rows: int
    cols: int
    dropin: bool = False  # one call of the drop-in per problem, beside SciPy alone

    @property
    def name(self) -> str:
        return f"{'dropin' if self.dropin else self.costs}-{self.count}x{self.rows}x{self.cols}"

    def __str__(self) -> str:
        return f"{self.count:,} assignment problem(s) of {self.rows}×{self.cols}, {self.costs} costs"

    def contenders(self, device_type: str) -> list[str]:
        if self.dropin:
            return ["ours, drop-in", "scipy"]
        if device_type == "cpu":
            return ["ours", "scipy", "lapcpp", "laprust"]
        return ["ours", "ours, check=False", "ours, copied to the CPU", "torch-linear-assignment"]

    def case(self, device: torch.device) -> Case:
        device = torch.device("cpu") if self.dropin else device
        host = COSTS[self.costs](self.count, self.rows, self.cols, torch.Generator().manual_seed(0))
        host = host.to(torch.float64 if device.type == "cpu" else torch.float32)
        cost, matrices, from_pairs = host.to(device), list(host.numpy()), functools.partial(_total, host)

        def from_columns(columns: Tensor) -> list[Tensor]:
            return from_pairs(((row >= 0).nonzero()[0], row[row >= 0]) for row in columns.cpu().numpy())

        def looped(name: str, solve: Callable[[Any], Any], ours: bool) -> Contender:
            return Contender(name, lambda: lambda: [solve(matrix) for matrix in matrices], from_pairs, ours)

        def ours(name: str, step: Step, capturable: bool = False) -> Contender:
            return Contender(name, lambda: step, from_columns, True, capturable)

        def cpu_peer(package: str) -> Contender:
            def prepare() -> Step:
                options = {"extend_cost": True, "return_cost": False, "output": "pairs"}  # its fastest form
                solve = importlib.import_module(package).lapjv_batch
                return functools.partial(solve, host.numpy(), n_threads=torch.get_num_threads(), **options)

            return Contender(package, prepare, lambda found: from_pairs(p.T for p in found), skip=_missing(package))

        def gpu_peer() -> Step:
            return functools.partial(importlib.import_module("torch_linear_assignment").batch_linear_assignment, cost)

        known = [
            ours("ours", lambda: linear_assignment(cost).columns),
            ours("ours, check=False", lambda: linear_assignment(cost, check=False).columns, capturable=True),
            ours("ours, copied to the CPU", lambda: linear_assignment(cost.cpu()).columns.to(device)),
            looped("ours, drop-in", dropin.linear_sum_assignment, True),
            looped("scipy", _scipy_solver(), False),
            *map(cpu_peer, ["lapcpp", "laprust"]),
            Contender("torch-linear-assignment", gpu_peer, from_columns, skip=_missing("torch_linear_assignment")),
        ]
        contenders = [contender for contender in known if contender.name in self.contenders(device.type)]
        # An exact solver errs only in which of two nearly equal totals it finds. The GPU peer compares in float32.
        right = Yardstick(from_pairs(map(_scipy_solver(), matrices)), [FACTOR * torch.finfo(host.dtype).eps])
        return Case(self.name, f"{self}, {solver_name(device)} solver", device, contenders, right)


@dataclass(frozen=True)
class MatchingWorkload:
    """Forward and backward on `graphs` graphs a side, of 5 to 30 nodes at width 64."""

    name: str
    graphs: int
    all_pairs: bool

    def __str__(self) -> str:
        op, pairs = ("matching_cdist", self.graphs**2) if self.all_pairs else ("matching_distance", self.graphs)
        return f"{op} on {pairs:,} pairs of 5 to 30 nodes, width 64"

    def contenders(self, device_type: str) -> list[str]:
        return ["ours", "torch.cdist and scipy"]

    def case(self, device: torch.device) -> Case:
        generator = torch.Generator().manual_seed(0)
        sizes1, sizes2 = torch.randint(5, 31, (2, self.graphs), generator=generator).tolist()
        inputs = [torch.randn(sum(sizes), 64, generator=generator).to(device) for sizes in (sizes1, sizes2)]
        layout1, layout2 = PairLayout.from_sizes(sizes1, device), PairLayout.from_sizes(sizes2, device)

        def fused(h1: Tensor, h2: Tensor) -> Tensor:
            return (matching_cdist if self.all_pairs else matching_distance)(h1, layout1, h2, layout2).flatten()

        def looped(h1: Tensor, h2: Tensor) -> Tensor:
            lefts, rights = h1.split(sizes1), h2.split(sizes2)
            pairs = [(a, b) for a in lefts for b in rights] if self.all_pairs else zip(lefts, rights, strict=True)
            return torch.stack([scipy_distance(a, b) for a, b in pairs])

        def prepare(distances: Callable[[Tensor, Tensor], Tensor], given: Sequence[Tensor]) -> Step:
            leaves = [h.detach().requires_grad_() for h in given]

            def step() -> list[Tensor]:
                result = distances(*leaves)
                return [result.detach(), *torch.autograd.grad(result.sum(), leaves)]

            return step

        def run_plain(given: Sequence[Tensor]) -> list[Tensor]:
            return prepare(looped, [h.cpu() for h in given])()

        contenders = [
            Contender("ours", lambda: prepare(fused, inputs), ours=True, capturable=True),
            Contender("torch.cdist and scipy", lambda: prepare(looped, inputs)),
        ]
        right = yardstick(run_plain, run_plain, inputs)
        return Case(self.name, f"{self}, {solver_name(device)} solver", device, contenders, right)


def scipy_distance(a: Tensor, b: Tensor) -> Tensor:
    larger, smaller = (a, b) if len(a) >= len(b) else (b, a)
    deletions = larger.norm(dim=1, keepdim=True).expand(-1, len(larger) - len(smaller))
    cost = torch.cat([torch.cdist(larger, smaller), deletions], 1)
    return cost[_scipy_solver()(cost.detach().cpu().numpy())].sum()


Workload = SolverWorkload | MatchingWorkload

_TABLE = [(4096, 10, 10), (1024, 30, 30), (128, 100, 100), (16, 300, 300), (4, 1000, 1000), (256, 300, 20)]
_BATCHES = [(4096, 10, 10), (4096, 30, 30), (208, 300, 100), (208, 300, 300), (208, 300, 600)]
_HARD = [(100, 100), (300, 300), (1000, 1000), (999, 1000), (900, 1000), (500, 1000)]
GROUPS: dict[str, list[Workload]] = {
    "solver": [SolverWorkload(costs, *shape) for costs in ("uniform", "points", "digits") for shape in _TABLE],
    "solver-batches": [SolverWorkload("uniform", *shape) for shape in _BATCHES],
    "solver-large": [SolverWorkload("uniform", *shape) for shape in [(1, 500, 500), (1, 2000, 2000), (8, 1500, 1500)]],
    "solver-hard": [SolverWorkload("products", 1, *shape) for shape in _HARD],
    "solver-dropin": [SolverWorkload("uniform", 100, 10, 10, dropin=True)],
    "matching": [MatchingWorkload("matching-pairs", 2000, False), MatchingWorkload("matching-cdist", 48, True)],
}
WORKLOADS = {workload.name: workload for group in GROUPS.values() for workload in group}
NAMES = GROUPS | {name: [workload] for name, workload in WORKLOADS.items()}
