"""Reductions from pairs to nodes, and from nodes to graphs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from g2n2_ext.backends import primitives
from g2n2_ext.backends.contract import Kernels
from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.checks import Shape, check_feature
from g2n2_ext.ops.fused import FusedOp
from g2n2_ext.ops.structure import check_direction, pair_transpose

REDUCTIONS = ("sum", "mean", "max")


def pair_pool(pairs: Tensor, layout: PairLayout, level: str = "graph", reduce: str = "sum", by: str = "row") -> Tensor:
    """The diagonal and the other entries of `[P, C]`, reduced apart and joined.

    Gives `[B, 2C]` at level "graph", and `[N, 2C]` at level "node", where `by` says whether node i gets the matrix's
    "row" i or its "column" i. Pooling nothing gives 0.
    """
    if level not in ("graph", "node"):
        raise ValueError(f"level must be 'graph' or 'node', not {level!r}")
    check_direction(by)
    per_node = PAIR_POOL(layout, pair_transpose(pairs, layout) if by == "column" and level == "node" else pairs, reduce)
    return per_node if level == "node" else node_pool(per_node, layout, reduce)


def node_pool(x: Tensor, layout: PairLayout, reduce: str = "sum") -> Tensor:
    """From `[N, D]` to `[B, D]`. An empty graph gives 0."""
    return NODE_POOL(layout, x, reduce)


class Pool(FusedOp):
    """From pairs to nodes if `of_pairs`, and else from nodes to graphs."""

    def __init__(self, name: str, of_pairs: bool) -> None:
        super().__init__(name)
        self.of_pairs = of_pairs

    def check(self, layout: PairLayout, rows: Tensor, reduce: str) -> None:
        if reduce not in REDUCTIONS:
            raise ValueError(f"reduce must be one of {', '.join(REDUCTIONS)}, not {reduce!r}")
        name = "pairs" if self.of_pairs else "x"  # as the public functions call it
        (layout.check_pairs if self.of_pairs else layout.check_nodes)(name, rows)
        check_feature(name, rows)

    def result_shapes(self, layout: PairLayout, rows: Tensor, reduce: str) -> list[Shape]:
        return [(layout.num_nodes, 2 * rows.shape[1]) if self.of_pairs else (layout.num_graphs, rows.shape[1])]

    def autocast_dtype(self, given: torch.dtype, lowered: torch.dtype) -> torch.dtype:
        return torch.float32 if given == torch.float16 else given  # sums overflow in float16

    def formula(self, layout: PairLayout, rows: Tensor, reduce: str) -> Tensor:
        return primitives.pool(rows, layout, self.of_pairs, reduce)

    def forward(self, kernels: Kernels, layout: PairLayout, rows: Tensor, reduce: str) -> Tensor:
        return kernels.pool(rows, layout, self.of_pairs, reduce)

    def kept_results(self, results: Sequence[Any], options: Sequence[Any]) -> Sequence[Any]:
        return results

    def backward(
        self, kernels: Kernels, layout: PairLayout, rows: Tensor, reduce: str, grad: Tensor, pooled: Tensor
    ) -> tuple[Tensor]:
        return (kernels.pool_backward(grad, rows, pooled, layout, self.of_pairs, reduce),)


PAIR_POOL, NODE_POOL = Pool("pair_pool", of_pairs=True), Pool("node_pool", of_pairs=False)
