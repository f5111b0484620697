"""The launches that make up the fused update, forward and backward."""

import torch
from torch import Tensor

from g2n2_ext.backends.contract import NORM_EPS, UpdateWeights
from g2n2_ext.backends.from_parts import Saved
from g2n2_ext.kernels import tiles
from g2n2_ext.kernels.mlp import mlp_backward_kernel, mlp_kernel
from g2n2_ext.kernels.products import planar_matmul, planar_matmul_backward
from g2n2_ext.kernels.projections import projection_backward_kernel, projection_kernel
from g2n2_ext.kernels.weight_gradients import WeightGradients
from g2n2_ext.kernels.weights import prepare
from g2n2_ext.layout import PairLayout

# The hidden layer's gradient would set the peak of memory, so a large one is made and used in chunks of rows.
CHUNK_ELEMENTS, MAX_CHUNKS = 2**24, 4


class _Pass:
    """What the launches of one pass share."""

    def __init__(self, rows: Tensor, x: Tensor | None, w: UpdateWeights, layout: PairLayout, of_pairs: bool) -> None:
        self.rows, self.x, self.layout, self.graphs = rows, x, layout, layout.num_graphs
        self.ends = layout.pair_ptr if of_pairs else layout.ptr
        (self.count, self.channels), (self.hidden, joined) = rows.shape, w.hidden.shape
        self.outputs, self.stride = w.output.shape[0], tiles.plane_stride(rows)
        self.has_hadamard, self.has_product = w.hadamard_left is not None, w.product_left is not None
        self.lifted, self.node_channels = (0, 0) if w.lift is None else w.lift.shape
        self.lifted_at, self.product_at = self.channels * (1 + self.has_hadamard), joined - self.channels
        self.weights, self.precision = prepare(w, rows)
        self.mlp_constants = self.channels, self.hidden, self.outputs, joined, self.precision
        self.projection_constants = (
            self.channels, self.node_channels, self.lifted, self.hidden, joined, self.lifted_at, self.precision,
        )  # fmt: skip

    def planes(self, terms: int) -> Tensor | None:
        return self.rows.new_empty(terms * self.channels, self.stride) if terms else None

    def on_nodes(self, width: int) -> Tensor | None:
        return None if self.x is None else self.x.new_empty(self.x.shape[0], width)

    def programs(self, rows_each: int) -> tuple[int, int]:
        """How many programs of a projection kernel take nodes, and how many there are in all."""
        on_nodes = 0 if self.x is None else tiles.ceil_div(self.x.shape[0], rows_each)
        return on_nodes, on_nodes + tiles.ceil_div(self.count, rows_each) * (self.has_hadamard or self.has_product)

    def project(self, hadamard: Tensor | None, factors: Tensor | None, on_diagonal: Tensor | None) -> Tensor | None:
        """Fills these, and returns L5(x)."""
        chosen, w, layout = tiles.projection("projection", self.channels, self.precision), self.weights, self.layout
        (on_nodes, programs), lifted = self.programs(chosen["ROWS"]), self.on_nodes(self.lifted)
        if programs:
            projection_kernel[(programs,)](
                self.rows, *w[4:8], hadamard, factors, self.x, w[8], w[0], lifted, on_diagonal, layout.ptr,
                layout.pair_ptr, self.graphs, on_nodes, self.stride, *self.projection_constants, **chosen,
            )  # fmt: skip
        return lifted


def update(
    rows: Tensor, x: Tensor | None, weights: UpdateWeights, saved: Saved, layout: PairLayout, of_pairs: bool
) -> Tensor:
    out = rows.new_empty(rows.shape[0], weights.output.shape[0])
    if not rows.shape[0]:
        return out
    own, kept, product = _Pass(rows, x, weights, layout, of_pairs), saved.hidden.shape[0], None
    hadamard, on_diagonal = own.planes(own.has_hadamard), own.on_nodes(own.hidden)
    factors = own.planes(2 * own.has_product)
    own.project(hadamard, factors, on_diagonal)
    if factors is not None:
        product = saved.product if kept else rows.new_empty(own.channels, own.stride)
        planar_matmul(factors, product, layout, (False, False))
        del factors
    chosen = tiles.mlp(own.count, own.channels, own.hidden, own.outputs, own.precision)
    hidden = saved.hidden if kept or own.hidden <= chosen["BLOCK_H"] else rows.new_empty(own.count, own.hidden)
    mlp_kernel[(tiles.ceil_div(own.count, chosen["ROWS"]),)](
        rows, hadamard, product, on_diagonal, layout.source, layout.diagonal, *own.weights[:4], hidden,
        saved.statistics, out, own.ends, own.graphs, own.count, kept, own.stride, NORM_EPS, *own.mlp_constants,
        **chosen,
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
    grad_rows, grad_x = torch.empty_like(rows), None if x is None else torch.empty_like(x)
    if not rows.shape[0]:
        return grad_rows, grad_x, UpdateWeights(**{name: torch.zeros_like(w) for name, w in present.items()})
    own = _Pass(rows, x, weights, layout, of_pairs)
    channels, sums = own.channels, WeightGradients(present, rows, own.graphs, (own.hidden, own.channels))
    chunk = (
        tiles.ceil_div(own.count, min(tiles.ceil_div(own.count * own.hidden, CHUNK_ELEMENTS), MAX_CHUNKS) * 256) * 256
    )

    # These planes first hold L3(rows) and L4(rows), and end as the gradients of L1(rows) to L4(rows). Chunks are done
    # with the Hadamard term before the third is written, so then it can lie there.
    planes = own.planes(4 * (own.has_hadamard or own.has_product))
    shares = planes is not None and own.has_hadamard and chunk < own.count
    hadamard = planes[2 * channels : 3 * channels] if planes is not None and shares else own.planes(own.has_hadamard)
    lifted = own.project(hadamard, planes, None)
    grad_terms = own.planes(own.has_hadamard), own.planes(own.has_product)
    grad_diagonal, grad_lifted = own.on_nodes(own.hidden), own.on_nodes(own.lifted)
    terms = hadamard, saved.product if own.has_product else None
    _mlp_backward(own, sums, chunk, [grad, *saved[:2], rows, grad_rows], [*terms, *grad_terms], grad_diagonal)
    if planes is not None and grad_terms[1] is not None:
        planar_matmul_backward(grad_terms[1], planes, layout)

    chosen, w = tiles.projection("projection_backward", channels, own.precision), own.weights
    on_nodes, programs = own.programs(chosen["ROWS"])
    if programs:
        projection_backward_kernel[(programs,)](
            rows, *w[4:8], grad_terms[0], planes, grad_rows, grad_diagonal, w[8], w[0], grad_lifted, grad_x, layout.ptr,
            layout.pair_ptr, own.graphs, on_nodes, layout.num_nodes, own.stride, *own.projection_constants, **chosen,
        )  # fmt: skip
    if planes is not None:  # one product serves these weights, because their gradients lie side by side
        written = planes[0 if own.has_hadamard else 2 * channels : (4 if own.has_product else 2) * channels]
        first = "hadamard_left" if own.has_hadamard else "product_left"
        sums.add(own.ends, written, [(rows, sums.into(first, channels))], planar=True)
    if x is not None and lifted is not None and grad_lifted is not None and grad_diagonal is not None:
        sums.add(layout.ptr, grad_diagonal, [(lifted, sums.into("hidden", own.lifted, own.lifted_at))])
        sums.add(layout.ptr, grad_lifted, [(x, sums.into("lift", own.node_channels))])
    return grad_rows, grad_x, UpdateWeights(**sums.finish())


def _mlp_backward(
    own: _Pass,
    sums: WeightGradients,
    chunk: int,
    by_row: list[Tensor],
    by_plane: list[Tensor | None],
    grad_diagonal: Tensor | None,
) -> None:
    """Fills the gradients of the MLP's four terms, and gives those of its weights to `sums`.

    `by_row` is the output's gradient, the saved hidden layer and statistics, the rows and their gradient. `by_plane` is
    the Hadamard term and the product, then their gradients.
    """
    chosen = tiles.mlp_backward(own.count, own.channels, own.hidden, own.outputs, own.precision)
    layout, ends = own.layout, own.ends
    grad_hidden = own.rows.new_empty(chunk, own.hidden)
    norm_sums = own.rows.new_empty(chunk // chosen["ROWS"], 2 * own.hidden, dtype=torch.float32)
    for skipped in range(0, own.count, chunk):
        if skipped:
            by_row = [tensor[chunk:] for tensor in by_row]
            by_plane = [None if planes is None else planes[:, chunk:] for planes in by_plane]
        grad, hidden, statistics, rows, grad_rows = by_row
        count = min(chunk, own.count - skipped)
        mlp_backward_kernel[(tiles.ceil_div(count, chosen["ROWS"]),)](
            grad, hidden, statistics, *own.weights[:4], layout.source, layout.diagonal, grad_hidden, norm_sums,
            grad_rows, *by_plane[2:], grad_diagonal, ends, own.graphs, skipped, count, own.stride, *own.mlp_constants,
            **chosen,
        )  # fmt: skip
        terms = [(rows, sums.into("hidden", own.channels))]
        for planes, column in zip(by_plane, (own.channels, own.product_at), strict=False):
            terms += [] if planes is None else [(planes, sums.into("hidden", own.channels, column, planar=True))]
        sums.add(ends, grad_hidden, terms)
        activation = statistics, *own.weights[1:3]
        sums.add(ends, hidden, [(grad, sums.into("output", own.outputs, transposed=True))], activation=activation)
        sums.add(ends, norm_sums, [], column_sums="norm_scale", group=chosen["ROWS"])
        if chunk < own.count:  # else these share a launch with the projections' sums
            sums.launch(skipped, count)
