"""Matrices in a pass's arguments, in its workspace and in its saved tensor."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from g2n2_ext.kernels.jobs.matrices import Matrix, Rows
from g2n2_ext.kernels.launching.plan import Plan
from g2n2_ext.kernels.launching.symbols import Buffer, LayoutSymbols, Pointer, Symbol, round_up

PAIRS = Rows(LayoutSymbols.real_pairs, LayoutSymbols.num_pairs)
NODES = Rows(LayoutSymbols.real_nodes, LayoutSymbols.num_nodes)


def as_matrix(tensor: Symbol) -> Matrix:
    width = math.prod(tensor.shape[1:])
    return Matrix(tensor.data, width, width)


def uses_planes(plan: Plan) -> bool:
    """Whether the n×n product runs on tensor cores, so that its factors and its result are planar."""
    return plan.size_class.graphs != "small"


def _matrix(data: Pointer, rows: Rows, width: int, planar: bool, parts: int = 1) -> Matrix:
    return Matrix(data, width, round_up(rows.capacity, 16) if planar else width * parts, planar, parts)


def new_matrix(plan: Plan, rows: Rows, width: int, planar: bool = False) -> Matrix:
    return _matrix(plan.allocate(round_up(rows.capacity, 16) * width, plan.dtype), rows, width, planar)


def new_partial_sums(plan: Plan, rows: Rows, width: int, parts: int) -> Matrix:
    return _matrix(plan.allocate(rows.capacity * (width * parts), torch.float32), rows, width, False, parts)


class Region(NamedTuple):
    """A matrix that a forward pass saves. The list of them depends on the widths and the card alone."""

    name: str
    of_pairs: bool
    width: int
    is_float32: bool = False  # in every precision

    def elements(self, dtype: torch.dtype, num_nodes: Any, num_pairs: Any) -> Any:
        rows = round_up(num_pairs if self.of_pairs else num_nodes, 16)
        return rows * (self.width * (4 // dtype.itemsize if self.is_float32 else 1))


def saved_size(regions: Sequence[Region], dtype: torch.dtype, num_nodes: Any, num_pairs: Any) -> Any:
    return sum(region.elements(dtype, num_nodes, num_pairs) for region in regions)


class Saved:
    """The regions of the one saved tensor. A forward pass that keeps nothing has them in its workspace instead."""

    def __init__(self, plan: Plan, regions: Sequence[Region], tensor: Symbol | None = None, keep: bool = True) -> None:
        self.tensor = tensor or plan.result(
            saved_size(regions, plan.dtype, NODES.capacity, PAIRS.capacity) if keep else 0
        )
        self._regions: dict[str, tuple[Region, Pointer]] = {}
        start = self.tensor.data
        for region in regions:
            elements = region.elements(plan.dtype, plan.layout.num_nodes, plan.layout.num_pairs)
            buffer = (
                Buffer(str(start), elements * plan.dtype.itemsize)
                if keep
                else plan.allocate(elements, plan.dtype).buffer
            )
            self._regions[region.name] = region, Pointer(buffer, torch.float32 if region.is_float32 else plan.dtype)
            start = start.at(elements)

    def __contains__(self, name: str) -> bool:
        return name in self._regions

    def matrix(self, name: str, planar: bool = False) -> Matrix:
        region, data = self._regions[name]
        return _matrix(data, PAIRS if region.of_pairs else NODES, region.width, planar)
