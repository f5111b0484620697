"""A cell's random tensors, and a case from functions of them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.sweep.cells import Cell
from g2n2_ext import PairLayout
from g2n2_ext.bench import Case, Contender
from g2n2_ext.bench.baselines import Index
from g2n2_ext.bench.machine import PRECISIONS, autocast, computed_in
from g2n2_ext.bench.measure import Step, relative_errors
from g2n2_ext.bench.tolerance import FACTOR, Compute, Yardstick, backward_gain, serial_sum_tolerance, yardstick

CPU = torch.device("cpu")
MOST_PADDING = 30  # padded pairs per real pair. Beyond it a padded peer is far behind, and may not fit in memory
MOST_LOOPED = 1000  # graphs. Beyond it a looped peer is far behind
TIE_ULPS = 8

# Given a dtype: a function of the inputs, and the parameters that it holds in that dtype.
Form = Callable[[torch.dtype], tuple[Callable[..., Any], Sequence[Tensor]]]


class Inputs:
    def __init__(self, cell: Cell) -> None:
        torch.manual_seed(cell.seed)
        self.cell, self.C, self.D = cell, cell.pair_width, cell.node_width
        self.layout, self.index = PairLayout.from_sizes(cell.sizes), Index(cell.sizes, CPU)

    def pairs(self) -> Tensor:
        return torch.randn(self.layout.num_pairs, self.C)

    def nodes(self, width: int | None = None) -> Tensor:
        return torch.randn(self.layout.num_nodes, width or self.D)

    def weight(self, *shape: int) -> Tensor:
        return torch.randn(shape) / (shape[-1] if shape[1:] else 1) ** 0.5

    def edge_index(self) -> Tensor:
        """Undirected, with about three edges at a node."""
        source, target = self.layout.pair_nodes()
        drawn = (source < target) & (torch.rand(len(source)) * self.layout.sizes[self.layout.batch[source]] < 3)
        edges = torch.stack([source[drawn], target[drawn]])
        return torch.cat([edges, edges.flip(0)], 1)

    def case(self, inputs: Sequence[Tensor], forms: Mapping[str, Form], non_smooth: bool = False) -> Case:
        """The first form is ours. The first peer that suits the cell gives the float64 answer and the tolerance."""
        dtype, names = PRECISIONS[self.cell.precision], [name for name in forms if suits(name, self.cell)]
        upstream: list[Tensor] = []

        def prepare(name: str, dtype: torch.dtype = dtype, inputs: Sequence[Tensor] = inputs, gain: float = 1) -> Step:
            function, parameters = forms[name](dtype)
            leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs]
            seeds: list[Tensor] = []

            def step() -> list[Tensor]:
                with torch.set_grad_enabled(self.cell.training), autocast(CPU, self.cell.precision):
                    found = function(*leaves)
                outputs = [found] if isinstance(found, Tensor) else list(found)
                if not self.cell.training:
                    return outputs
                if not seeds:
                    upstream[:] = upstream or [torch.randn(output.shape) for output in outputs]
                    seeds[:] = [gain * seed.to(output.dtype) for seed, output in zip(upstream, outputs, strict=True)]
                gradients = torch.autograd.grad(outputs, [*leaves, *parameters], seeds)
                return [*outputs, *(gradients if gain == 1 else (gradient / gain for gradient in gradients))]

            return step

        def plain(dtype: torch.dtype, gain: float = 1) -> Compute:
            return lambda moved: prepare(names[1], dtype, moved, gain)()

        given = [tensor.to(dtype) for tensor in inputs]
        right = yardstick(
            plain(dtype, backward_gain(dtype)), plain(torch.float64), given, computed_in(self.cell.precision)
        )
        if non_smooth and self.cell.training:
            right = allowing_jumps(right, plain(torch.float64), given)
        # The linear maps that have a bias are those before a ReLU.
        least = serial_sum_tolerance(dtype, self.cell.pairs) if non_smooth and dtype == torch.float64 else 0.0
        contenders = [
            Contender(name, functools.partial(prepare, name), ours=name == "ours", least_tolerance=least)
            for name in names
        ]
        return Case(self.cell.feature.name, str(self.cell), CPU, contenders, right)


def allowing_jumps(right: Yardstick, exact: Compute, inputs: Sequence[Tensor]) -> Yardstick:
    """Where a ReLU, a maximum or a matching is within rounding of a tie, either side's gradient is right.

    The mean of the results a few ulps to both sides of the inputs differs from their own result by half of such jumps.
    """
    steps = [TIE_ULPS * torch.finfo(tensor.dtype).eps * torch.randn_like(tensor) for tensor in inputs]
    above, below = (
        exact([tensor.double() + sign * step for tensor, step in zip(inputs, steps, strict=True)]) for sign in (1, -1)
    )
    half_jumps = relative_errors([(a + b) / 2 for a, b in zip(above, below, strict=True)], right.expected)
    limits = zip(right.tolerances, half_jumps, strict=True)
    return right._replace(tolerances=[max(limit, FACTOR * half_jump) for limit, half_jump in limits])


def suits(name: str, cell: Cell) -> bool:
    """Whether the peer of that name could be the fastest, or is worth its compilation."""
    kind, _, compilation = name.partition("-")
    if compilation and (cell.variant or min(cell.pair_width, cell.node_width) == 1):  # each would compile anew
        return False
    if kind == "looped":
        return len(cell.sizes) <= MOST_LOOPED
    return (
        kind not in ("dense", "packed", "padded") or len(cell.sizes) * max(cell.sizes) ** 2 <= MOST_PADDING * cell.pairs
    )


def function_form(function: Callable[..., Any]) -> Form:
    return lambda dtype: (function, ())


def module_form(make: Callable[[], nn.Module], call: Callable[..., Any]) -> Form:
    """`call(module, *inputs)` on a new module from `make`."""

    def form(dtype: torch.dtype) -> tuple[Callable[..., Any], Sequence[Tensor]]:
        module = make().to(dtype)
        return functools.partial(call, module), list(module.parameters())

    return form
