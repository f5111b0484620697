"""Ops that only move values. PyTorch's indexing does that at memory speed, on every device."""

import torch
from torch import Tensor

from g2n2_ext.indexing import sum_rows, take_rows
from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.plan import check_layout


def to_pairs(
    edge_index: Tensor,
    layout: PairLayout,
    edge_attr: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    check: bool = True,
) -> Tensor:
    """`[P, 2 + F]`: the identity, the adjacency matrix, and `edge_attr` (`[E, F]` or `[E]`).

    The edge u → v sits at [u, v], and repeated edges add up. `dtype` defaults to that of `edge_attr`.
    `check=False` skips the test of `edge_index`, which waits for the device.
    """
    check_layout(layout)
    rows = layout.edge_rows(edge_index, check)
    if edge_attr is None:
        values = torch.ones(rows.shape[0], 1, dtype=dtype, device=layout.device)
    else:
        if not edge_attr.is_floating_point():
            raise TypeError(f"edge_attr must be floating point, not {edge_attr.dtype}; embed or one-hot encode labels")
        if edge_attr.dim() not in (1, 2) or edge_attr.shape[0] != rows.shape[0]:
            raise ValueError(f"edge_attr must have shape [{rows.shape[0]}, channels], not {list(edge_attr.shape)}")
        if edge_attr.device != layout.device:
            raise ValueError(f"edge_attr is on {edge_attr.device}, but the layout is on {layout.device}")
        edge_attr = edge_attr[:, None] if edge_attr.dim() == 1 else edge_attr
        values = torch.nn.functional.pad(edge_attr.to(dtype or edge_attr.dtype), (1, 0), value=1.0)
    identity = pair_diag(values.new_ones(layout.num_nodes, 1), layout)
    return torch.cat([identity, layout.mask_pairs(sum_rows(values, rows, layout.num_pairs))], 1)


def pair_diag(x: Tensor, layout: PairLayout) -> Tensor:
    """Node features `[N, D]` on the diagonal of `[P, D]`."""
    check_layout(layout)
    layout.check_nodes("x", x)
    # Only spare nodes share a row, and they add zero, so the order of the sum does not matter.
    return x.new_zeros(layout.num_pairs, x.shape[1]).index_add(0, layout.diagonal, layout.mask_nodes(x))


def pair_transpose(pairs: Tensor, layout: PairLayout) -> Tensor:
    """out[i,j,c] = pairs[j,i,c] in each graph, `[P, C]`."""
    check_layout(layout)
    layout.check_pairs("pairs", pairs)
    source, target = layout.pair_nodes()
    return layout.mask_pairs(pairs.index_select(0, layout.diagonal[target] + (source - target)))


def pair_distances(pos: Tensor, layout: PairLayout) -> Tensor:
    """`[P, 1]`, the Euclidean distances between positions `[N, D]`. Every derivative is 0 where a distance is."""
    check_layout(layout)
    layout.check_nodes("pos", pos)
    if not pos.is_floating_point():
        raise TypeError(f"pos must be floating point, not {pos.dtype}")
    source, target = layout.pair_nodes()
    squared = layout.mask_pairs(take_rows(pos, source) - take_rows(pos, target)).square().sum(1, keepdim=True)
    coincide = squared == 0
    return torch.where(coincide, 0, torch.where(coincide, 1, squared).sqrt())
