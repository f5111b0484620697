"""Normalisation within each graph, composed from pooling and spreading."""

from collections.abc import Callable

import torch
from torch import Tensor

from g2n2_ext.indexing import take_rows
from g2n2_ext.layout import PairLayout, check_layout
from g2n2_ext.ops.checks import check_feature
from g2n2_ext.ops.pool import node_pool, pair_pool
from g2n2_ext.ops.structure import spread_graphs


def pair_norm(pairs: Tensor, layout: PairLayout, *, per_channel: bool = True, eps: float = 1e-5) -> Tensor:
    """`[P, C]` with mean 0 and variance 1 over each graph's pairs: in each channel, or else over all channels."""
    check_layout(layout)
    layout.check_pairs("pairs", pairs)
    check_feature("pairs", pairs)

    def mean(rows: Tensor) -> Tensor:
        diagonal, others = pair_pool(rows, layout).chunk(2, 1)
        return (diagonal + others) / layout.sizes.square().clamp(min=1)[:, None]

    return _standardise(layout.mask_pairs(pairs), mean, lambda each: spread_graphs(each, layout), per_channel, eps)


def node_norm(x: Tensor, layout: PairLayout, *, per_channel: bool = True, eps: float = 1e-5) -> Tensor:
    """`pair_norm` for node features `[N, D]`."""
    check_layout(layout)
    layout.check_nodes("x", x)
    check_feature("x", x)

    def spread(each: Tensor) -> Tensor:
        return layout.mask_nodes(take_rows(each, layout.batch))

    return _standardise(layout.mask_nodes(x), lambda rows: node_pool(rows, layout, "mean"), spread, per_channel, eps)


def _standardise(
    rows: Tensor, mean: Callable[[Tensor], Tensor], spread: Callable[[Tensor], Tensor], per_channel: bool, eps: float
) -> Tensor:
    """`mean` goes from rows to graphs, and `spread` goes back."""
    if not eps > 0:
        raise ValueError(f"eps must be positive, not {eps}")

    def average(values: Tensor) -> Tensor:
        return mean(values if per_channel else values.mean(1, keepdim=True))

    wide = rows.to(torch.promote_types(rows.dtype, torch.float32))  # squares overflow in float16
    centred = wide - spread(average(wide))
    return (centred * spread((average(centred.square()) + eps).rsqrt())).to(rows.dtype)
