"""The launches that make up the fused update, forward and backward."""

from typing import NamedTuple

import torch
from torch import Tensor

from g2n2_ext.backends.contract import NORM_EPS, Saved, UpdateWeights
from g2n2_ext.kernels import tiles
from g2n2_ext.kernels.mlp import mlp_backward_kernel, mlp_kernel
from g2n2_ext.kernels.products import new_planes, planar_matmul, planar_matmul_backward
from g2n2_ext.kernels.projections import projection_backward_kernel, projection_kernel
from g2n2_ext.kernels.weight_gradients import WeightGradients
from g2n2_ext.layout import PairLayout

CHUNK_ELEMENTS = 2**23  # of the hidden layer's gradient, which would otherwise set the peak of memory


class Terms(NamedTuple):
    """What the projections give. A term that is left out is None."""

    hadamard: Tensor | None = None  # planes
    left: Tensor | None = None  # planes, the operands of the product
    right: Tensor | None = None
    lifted: Tensor | None = None  # [N, F]
    on_diagonal: Tensor | None = None  # [N, H]


def _widths(w: UpdateWeights, channels: int) -> tuple[int, int, int, int, int, int]:
    """C, D, F, H, the joined width, and where in it the lifted columns start."""
    lifted, node_channels = (0, 0) if w.lift is None else w.lift.shape
    hidden, joined = w.hidden.shape
    return channels, node_channels, lifted, hidden, joined, channels * (1 if w.hadamard_left is None else 2)


def _programs(w: UpdateWeights, layout: PairLayout, rows_each: int) -> tuple[int, int]:
    """How many programs of a projection kernel take nodes, and how many there are in all."""
    on_nodes = 0 if w.lift is None else tiles.ceil_div(layout.num_nodes, rows_each)
    projects = w.hadamard_left is not None or w.product_left is not None
    return on_nodes, on_nodes + (tiles.ceil_div(layout.num_pairs, rows_each) if projects else 0)


def _project(rows: Tensor, x: Tensor | None, w: UpdateWeights, layout: PairLayout, forward: bool) -> Terms:
    channels = rows.shape[1]
    chosen = tiles.projection(channels, tiles.precision(rows.dtype))
    on_nodes, programs = _programs(w, layout, chosen["ROWS"])
    if not programs:
        return Terms()
    hadamard, left, right = (None if weight is None else new_planes(rows, channels) for weight in w[5:8])
    lifted = None if w.lift is None else rows.new_empty(layout.num_nodes, w.lift.shape[0])
    on_diagonal = rows.new_empty(layout.num_nodes, w.hidden.shape[0]) if forward and x is not None else None
    terms = Terms(hadamard, left, right, lifted, on_diagonal)
    projection_kernel[(programs,)](
        rows, *w[4:8], *terms[:3], x, w.lift, w.hidden, *terms[3:], layout.ptr, layout.pair_ptr, layout.num_graphs,
        on_nodes, tiles.plane_stride(rows), *_widths(w, channels), **chosen,
    )  # fmt: skip
    return terms


def update(
    rows: Tensor, x: Tensor | None, weights: UpdateWeights, saved: Saved, layout: PairLayout, of_pairs: bool
) -> Tensor:
    (num_rows, channels), (width, joined), outputs = rows.shape, weights.hidden.shape, weights.output.shape[0]
    out = rows.new_empty(num_rows, outputs)
    if not num_rows:
        return out
    keep, product = saved.hidden.shape[0] > 0, None
    hadamard, left, right, _, on_diagonal = _project(rows, x, weights, layout, forward=True)
    if left is not None and right is not None:
        product = saved.product if keep else new_planes(rows, channels)
        planar_matmul(left, right, product, layout, (False, False))
        del left, right
    chosen = tiles.mlp(channels, width, outputs, tiles.precision(rows.dtype))
    hidden = saved.hidden if keep else rows.new_empty(num_rows, width) if width > chosen["BLOCK_H"] else None
    mlp_kernel[(tiles.ceil_div(num_rows, chosen["ROWS"]),)](
        rows, hadamard, product, on_diagonal, layout.source, layout.diagonal, *weights[:4], hidden,
        saved.statistics if keep else None, out, layout.pair_ptr if of_pairs else layout.ptr, layout.num_graphs,
        num_rows, tiles.plane_stride(rows), channels, width, outputs, joined, NORM_EPS, **chosen,
    )  # fmt: skip
    return out


def update_backward(
    grad: Tensor,
    rows: Tensor,
    x: Tensor | None,
    weights: UpdateWeights,
    saved: Saved,
    layout: PairLayout,
    of_pairs: bool,
) -> tuple[Tensor, Tensor | None, UpdateWeights]:
    present = {name: weight for name, weight in zip(weights._fields, weights, strict=True) if weight is not None}
    grad_x = None if x is None else x.new_empty(x.shape)
    if not rows.shape[0]:
        return rows.new_empty(rows.shape), grad_x, UpdateWeights(**{k: torch.zeros_like(w) for k, w in present.items()})
    widths = channels, node_channels, lifted_width, width, _, lifted_at = _widths(weights, rows.shape[1])
    sums = WeightGradients(present, rows, layout.num_graphs, (width, channels))
    hadamard, left, right, lifted, _ = _project(rows, x, weights, layout, forward=False)
    grad_rows, grad_hadamard, grad_product, grad_diagonal = _mlp_backward(
        grad, rows, hadamard, weights, saved, layout, layout.pair_ptr if of_pairs else layout.ptr, sums
    )
    del hadamard
    grad_factors: tuple[Tensor | None, ...] = (None, None)
    if grad_product is not None and left is not None and right is not None:
        grad_factors = planar_matmul_backward(grad_product, left, right, layout)
        del grad_product, left, right

    chosen = tiles.projection_backward(channels, tiles.precision(rows.dtype))
    on_nodes, programs = _programs(weights, layout, chosen["ROWS"])
    if programs:
        grad_gates = [None if grad_hadamard is None else new_planes(rows, channels) for _ in range(2)]
        grad_lifted = None if lifted is None else lifted.new_empty(lifted.shape)
        projection_backward_kernel[(programs,)](
            rows, *weights[4:8], grad_hadamard, *grad_factors, *grad_gates, grad_rows, grad_diagonal, weights.lift,
            weights.hidden, grad_lifted, grad_x, layout.ptr, layout.pair_ptr, layout.num_graphs, on_nodes,
            layout.num_nodes, sums.stride, *widths, **chosen,
        )  # fmt: skip
        for names, grads in ((weights._fields[4:6], grad_gates), (weights._fields[6:8], grad_factors)):
            rights = [
                (planes, sums.into(name, channels, planar=True, transposed=True))
                for name, planes in zip(names, grads, strict=True)
                if planes is not None
            ]
            if rights:
                sums.add(layout.pair_ptr, rows, rights)
        if x is not None and lifted is not None and grad_lifted is not None and grad_diagonal is not None:
            sums.add(layout.ptr, grad_diagonal, [(lifted, sums.into("hidden", lifted_width, lifted_at))])
            sums.add(layout.ptr, grad_lifted, [(x, sums.into("lift", node_channels))])
    return grad_rows, grad_x, UpdateWeights(**sums.finish())


def _mlp_backward(
    grad: Tensor,
    rows: Tensor,
    hadamard: Tensor | None,
    w: UpdateWeights,
    saved: Saved,
    layout: PairLayout,
    ends: Tensor,
    sums: WeightGradients,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of the MLP's four terms. Those of its weights go to `sums`."""
    (num_rows, channels), (width, joined), outputs = rows.shape, w.hidden.shape, w.output.shape[0]
    chosen = tiles.mlp_backward(channels, width, outputs, tiles.precision(rows.dtype))
    chunks = tiles.ceil_div(num_rows * width, CHUNK_ELEMENTS)
    chunk = tiles.ceil_div(num_rows, min(chunks, 4) * 256) * 256
    grad_hidden = rows.new_empty(chunk, width)
    norm_sums = rows.new_empty(chunk // chosen["ROWS"], 2 * width, dtype=torch.float32)
    product = None if w.product_left is None else saved.product
    grad_rows = rows.new_empty(rows.shape)
    grad_planes = [None if planes is None else planes.new_empty(planes.shape) for planes in (hadamard, product)]
    grad_diagonal = None if w.lift is None else rows.new_empty(layout.num_nodes, width)
    by_row, by_plane = [grad, saved.hidden, saved.statistics, rows, grad_rows], [hadamard, product, *grad_planes]
    for skipped in range(0, num_rows, chunk):
        if skipped:
            by_row = [tensor[chunk:] for tensor in by_row]
            by_plane = [None if planes is None else planes[:, chunk:] for planes in by_plane]
        grad, hidden, statistics, rows, for_rows = by_row
        count = min(chunk, num_rows - skipped)
        mlp_backward_kernel[(tiles.ceil_div(count, chosen["ROWS"]),)](
            grad, hidden, statistics, *w[:4], layout.source, layout.diagonal, grad_hidden, norm_sums, for_rows,
            *by_plane[2:], grad_diagonal, ends, layout.num_graphs, skipped, count, sums.stride, channels, width,
            outputs, joined, **chosen,
        )  # fmt: skip
        terms = [(rows, sums.into("hidden", channels))]
        for planes, column in zip(by_plane[:2], (channels, joined - channels), strict=True):
            terms += [] if planes is None else [(planes, sums.into("hidden", channels, column, planar=True))]
        sums.add(ends, grad_hidden, terms)
        activation = statistics, w.norm_scale, w.norm_shift
        sums.add(ends, hidden, [(grad, sums.into("output", outputs, transposed=True))], activation=activation)
        sums.add(ends, norm_sums, [], column_sums="norm_scale", group=chosen["ROWS"])
        if num_rows > chunk:  # else these share a launch with the projections' sums
            sums.launch(skipped, count)
    return grad_rows, grad_planes[0], grad_planes[1], grad_diagonal
