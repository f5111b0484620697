"""Reductions from pairs to nodes, and from nodes to graphs."""

import torch
from torch import Tensor

from g2n2_ext.backends import primitives
from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.plan import Plan
from g2n2_ext.ops.registry import PairOp

REDUCTIONS = ("sum", "mean", "max")


def pair_pool(pairs: Tensor, layout: PairLayout, level: str = "graph", reduce: str = "sum") -> Tensor:
    """The diagonal and the other entries of `[P, C]`, reduced apart and joined.

    Gives `[B, 2C]` at level "graph", and `[N, 2C]`, a row per matrix row, at level "node". Pooling nothing gives 0.
    """
    if level not in ("graph", "node"):
        raise ValueError(f"level must be 'graph' or 'node', not {level!r}")
    per_node = _pool(Plan(layout, {"pairs": pairs}, {}, follows_autocast=False), pairs, layout, True, reduce)
    return per_node if level == "node" else node_pool(per_node, layout, reduce)


def node_pool(x: Tensor, layout: PairLayout, reduce: str = "sum") -> Tensor:
    """From `[N, D]` to `[B, D]`. An empty graph gives 0."""
    return _pool(Plan(layout, {}, {"x": x}, follows_autocast=False), x, layout, False, reduce)


def _pool(plan: Plan, rows: Tensor, layout: PairLayout, of_pairs: bool, reduce: str) -> Tensor:
    if reduce not in REDUCTIONS:
        raise ValueError(f"reduce must be one of {', '.join(REDUCTIONS)}, not {reduce!r}")
    widened = plan.autocast and rows.dtype == torch.float16  # its sums overflow, so autocast runs them in float32
    rows = rows.float() if widened else plan.feature(rows)
    if plan.backend == "reference":
        return primitives.pool(rows, layout, of_pairs, reduce)
    pooled = POOL(plan.backend, layout, rows, of_pairs, reduce)
    return pooled if widened else plan.result(pooled)


def _empty_pooled(layout: PairLayout, rows: Tensor, of_pairs: bool, reduce: str) -> Tensor:
    return rows.new_empty((layout.num_nodes, 2 * rows.shape[1]) if of_pairs else (layout.num_graphs, rows.shape[1]))


POOL = PairOp(
    "pool",
    "Tensor rows, bool of_pairs, str reduce",
    "Tensor",
    run=lambda kernels, layout, rows, *options: kernels.pool(rows, layout, *options),
    fake=_empty_pooled,
)
POOL_BACKWARD = PairOp(
    "pool_backward",
    "Tensor grad, Tensor pooled, Tensor rows, bool of_pairs, str reduce",
    "Tensor",
    run=lambda kernels, layout, grad, pooled, rows, *rest: kernels.pool_backward(grad, rows, pooled, layout, *rest),
    fake=lambda layout, grad, pooled, rows, *_: rows.new_empty(rows.shape),
)
POOL.register_backward(
    lambda backend, layout, grads, arguments, kept, _: [POOL_BACKWARD(backend, layout, *grads, *kept, *arguments)],
    composed=lambda layout, rows, *options: primitives.pool(rows, layout, *options),
    keep=lambda pooled: [pooled],
)
