"""From edges, nodes and positions to pairs. PyTorch's indexing does these, except where it is slow on a CPU."""

import torch
from torch import Tensor

from g2n2_ext.backends.cpu import CpuKernels
from g2n2_ext.indexing import add_rows_, take_rows
from g2n2_ext.layout import PairLayout, check_layout
from g2n2_ext.ops.base import PairOp, cpu_backend
from g2n2_ext.ops.checks import Shape
from g2n2_ext.ops.fused import FusedOp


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
        edge_attr = torch.empty(rows.shape[0], 0, dtype=dtype, device=layout.device)
    if not edge_attr.is_floating_point():
        raise TypeError(f"edge_attr must be floating point, not {edge_attr.dtype}; embed or one-hot encode labels")
    if edge_attr.dim() not in (1, 2) or edge_attr.shape[0] != rows.shape[0]:
        raise ValueError(f"edge_attr must have shape [{rows.shape[0]}, channels], not {list(edge_attr.shape)}")
    if edge_attr.device != layout.device:
        raise ValueError(f"edge_attr is on {edge_attr.device}, but the layout is on {layout.device}")
    edge_attr = (edge_attr[:, None] if edge_attr.dim() == 1 else edge_attr).to(dtype or edge_attr.dtype)
    marks = torch.arange(2, dtype=edge_attr.dtype, device=layout.device).expand(rows.shape[0], 2)  # 0 and 1
    pairs = edge_attr.new_zeros(layout.num_pairs, 2 + edge_attr.shape[1])
    # Spare nodes point at row 0, which is on the diagonal of the first real graph, or else spare.
    pairs.select(1, 0).index_fill_(0, layout.diagonal, 1)
    return layout.mask_pairs(add_rows_(pairs, rows, torch.cat([marks, edge_attr], 1)))


def pair_diag(x: Tensor, layout: PairLayout) -> Tensor:
    """Node features `[N, D]` on the diagonal of `[P, D]`."""
    check_layout(layout)
    layout.check_nodes("x", x)
    pairs = x.new_zeros(layout.num_pairs, x.shape[1])
    if not layout.padded:
        return pairs.index_copy_(0, layout.diagonal, x)
    # Only spare nodes share a row, and they add zero, so the order of the sum does not matter.
    return pairs.index_add_(0, layout.diagonal, layout.mask_nodes(x))


def spread_nodes(x: Tensor, layout: PairLayout, by: str = "row") -> Tensor:
    """Node features `[N, D]` on all pairs, `[P, D]`: out[i,j] is x[i] by "row", and x[j] by "column"."""
    check_layout(layout)
    layout.check_nodes("x", x)
    check_direction(by)
    return layout.mask_pairs(take_rows(x, layout.source.long() if by == "row" else layout.pair_nodes()[1]))


def spread_graphs(values: Tensor, layout: PairLayout) -> Tensor:
    """Each graph's row of `values`, `[B, D]`, on all its pairs, `[P, D]`."""
    check_layout(layout)
    layout.check_graphs("values", values)
    return spread_nodes(layout.mask_nodes(take_rows(values, layout.batch)), layout)


def check_direction(by: str) -> None:
    if by not in ("row", "column"):
        raise ValueError(f"by must be 'row' or 'column', not {by!r}")


def pair_transpose(pairs: Tensor, layout: PairLayout) -> Tensor:
    """out[i,j,c] = pairs[j,i,c] in each graph, `[P, C]`."""
    check_layout(layout)
    layout.check_pairs("pairs", pairs)
    backend = cpu_backend(pairs)
    return TRANSPOSE.apply(backend, layout, pairs) if backend else TRANSPOSE.formula(layout, pairs)


def pair_distances(pos: Tensor, layout: PairLayout) -> Tensor:
    """`[P, 1]`, the Euclidean distances between positions `[N, D]`. Every derivative is 0 where a distance is."""
    check_layout(layout)
    layout.check_nodes("pos", pos)
    if not pos.is_floating_point():
        raise TypeError(f"pos must be floating point, not {pos.dtype}")
    backend = cpu_backend(pos)
    return DISTANCES.apply(backend, layout, pos) if backend else DISTANCES.formula(layout, pos)


class Transpose(PairOp):
    is_cpu_only = True

    def check(self, layout: PairLayout, pairs: Tensor) -> None:
        layout.check_pairs("pairs", pairs)

    def result_shapes(self, layout: PairLayout, pairs: Tensor) -> list[Shape]:
        return [pairs.shape]

    def formula(self, layout: PairLayout, pairs: Tensor) -> Tensor:
        source, target = layout.pair_nodes()
        return layout.mask_pairs(pairs.index_select(0, layout.diagonal[target] + (source - target)))

    def forward(self, kernels: CpuKernels, layout: PairLayout, pairs: Tensor) -> Tensor:
        return kernels.transpose_pairs(pairs, layout)

    def gradients(self, backend: str, layout: PairLayout, pairs: Tensor, grad: Tensor) -> tuple[Tensor]:
        return (self.apply(backend, layout, grad),)


class Distances(FusedOp):
    is_cpu_only = True

    def check(self, layout: PairLayout, pos: Tensor) -> None:
        layout.check_nodes("pos", pos)

    def result_shapes(self, layout: PairLayout, pos: Tensor) -> list[Shape]:
        return [(layout.num_pairs, 1)]

    def formula(self, layout: PairLayout, pos: Tensor) -> Tensor:
        source, target = layout.pair_nodes()
        squared = layout.mask_pairs(take_rows(pos, source) - take_rows(pos, target)).square().sum(1, keepdim=True)
        coincide = squared == 0
        return torch.where(coincide, 0, torch.where(coincide, 1, squared).sqrt())

    def forward(self, kernels: CpuKernels, layout: PairLayout, pos: Tensor) -> Tensor:
        return kernels.distances(pos, layout)

    def backward(self, kernels: CpuKernels, layout: PairLayout, pos: Tensor, grad: Tensor) -> tuple[Tensor]:
        # The distances are found again, so that callers may change the result in place.
        return (kernels.distances_backward(grad, kernels.distances(pos, layout), pos, layout),)


TRANSPOSE, DISTANCES = Transpose("pair_transpose"), Distances("pair_distances")
