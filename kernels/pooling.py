"""Reductions over segments of rows: a matrix row of pairs without its diagonal entry, or a graph's nodes."""

import triton
import triton.language as tl
from torch import Tensor

from g2n2_ext.kernels import tiles
from g2n2_ext.kernels.blocks import load, locate, real_count, store, zero_spare_rows
from g2n2_ext.kernels.products import graph_arguments
from g2n2_ext.layout import PairLayout


@triton.jit
def _segment(batch_ptr, ptr_ptr, pair_ptr_ptr, num_graphs, WIDTH: tl.constexpr, OF_PAIRS: tl.constexpr):
    """This program's first row, number of rows, diagonal entry (or -1), rows reduced, and place in the result."""
    segment = tl.program_id(0).to(tl.int64)
    if OF_PAIRS:
        skipped, n, _, first_pair = locate(segment, batch_ptr, ptr_ptr, pair_ptr_ptr, num_graphs)
        first, reduced, place = first_pair + skipped * n, n - 1, (2 * segment + 1) * WIDTH
    else:
        first = tl.load(ptr_ptr + segment)
        n = (tl.load(ptr_ptr + segment + 1) - first).to(tl.int32)
        skipped, reduced, place = tl.full((), -1, tl.int32), n, segment * WIDTH
    return first, n, skipped, reduced, place


@triton.jit(do_not_specialize=["num_graphs"])
def _pool_kernel(
    rows_ptr, out_ptr, batch_ptr, ptr_ptr, pair_ptr_ptr, num_graphs,
    WIDTH: tl.constexpr, OF_PAIRS: tl.constexpr, REDUCE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    first, n, skipped, reduced, place = _segment(batch_ptr, ptr_ptr, pair_ptr_ptr, num_graphs, WIDTH, OF_PAIRS)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.full((ROWS, BLOCK), float("-inf") if REDUCE == "max" else 0.0, tl.float32)
    for start in range(0, n, ROWS):
        j = (start + tl.arange(0, ROWS))[:, None]
        tile = load(rows_ptr, None, first + start, first + n, columns, WIDTH, ROWS).to(tl.float32)
        joined = tl.maximum(acc, tile, propagate_nan=tl.PropagateNan.ALL) if REDUCE == "max" else acc + tile
        acc = tl.where((j < n) & (j != skipped), joined, acc)
    if REDUCE == "max":  # tl.max drops NaN, so a sum carries it
        out = tl.where(reduced > 0, tl.max(acc, 0) + tl.sum(tl.where(acc != acc, acc, 0.0), 0), 0.0)
    else:
        out = tl.sum(acc, 0) / (tl.maximum(reduced, 1) if REDUCE == "mean" else 1)
    tl.store(out_ptr + place + columns, out.to(out_ptr.dtype.element_ty), mask=columns < WIDTH)
    if OF_PAIRS:
        diagonal = tl.load(rows_ptr + (first + skipped) * WIDTH + columns, mask=(columns < WIDTH) & (n > 0), other=0.0)
        tl.store(out_ptr + place - WIDTH + columns, diagonal, mask=columns < WIDTH)


@triton.jit(do_not_specialize=["num_graphs", "num_rows"])
def _pool_backward_kernel(
    grad_ptr, rows_ptr, pooled_ptr, out_ptr, batch_ptr, ptr_ptr, pair_ptr_ptr, num_graphs, num_rows,
    WIDTH: tl.constexpr, OF_PAIRS: tl.constexpr, REDUCE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    first, n, skipped, reduced, place = _segment(batch_ptr, ptr_ptr, pair_ptr_ptr, num_graphs, WIDTH, OF_PAIRS)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    share = tl.load(grad_ptr + place + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)[None, :]
    if REDUCE == "mean":
        share /= tl.maximum(reduced, 1)
    if REDUCE == "max":
        largest = tl.load(pooled_ptr + place + columns, mask=columns < WIDTH, other=0.0)[None, :]
        ties = tl.zeros((ROWS, BLOCK), tl.int32)
        for start in range(0, n, ROWS):
            j = (start + tl.arange(0, ROWS))[:, None]
            tile = load(rows_ptr, None, first + start, first + n, columns, WIDTH, ROWS)
            ties += ((tile == largest) & (j < n) & (j != skipped)).to(tl.int32)
        share = tl.where(largest != largest, largest, share / tl.maximum(tl.sum(ties, 0), 1)[None, :])
    for start in range(0, n, ROWS):
        out = tl.broadcast_to(share, (ROWS, BLOCK))
        if REDUCE == "max":
            out = tl.where(load(rows_ptr, None, first + start, first + n, columns, WIDTH, ROWS) < largest, 0.0, out)
        if OF_PAIRS:
            diagonal = tl.load(grad_ptr + place - WIDTH + columns, mask=columns < WIDTH, other=0.0)
            out = tl.where((start + tl.arange(0, ROWS) == skipped)[:, None], diagonal[None, :], out)
        store(out_ptr, None, first + start, first + n, columns, out, WIDTH)
    zero_spare_rows(out_ptr, real_count(pair_ptr_ptr if OF_PAIRS else ptr_ptr, num_graphs), num_rows, WIDTH)


def _launch(rows: Tensor, layout: PairLayout, of_pairs: bool, reduce: str) -> tuple[tuple[int, int], tiles.Tiles]:
    width = rows.shape[1]
    block = min(1 << (width - 1).bit_length(), 64)
    grid = layout.num_nodes if of_pairs else layout.num_graphs, tiles.ceil_div(width, block)
    return grid, dict(WIDTH=width, OF_PAIRS=of_pairs, REDUCE=reduce, ROWS=1024 // block, BLOCK=block, num_warps=2)


def pool(rows: Tensor, layout: PairLayout, of_pairs: bool, reduce: str) -> Tensor:
    grid, constants = _launch(rows, layout, of_pairs, reduce)
    out = rows.new_empty(grid[0], rows.shape[1] * (2 if of_pairs else 1))
    if not rows.shape[0]:
        return out.zero_()
    _pool_kernel[grid](rows, out, *graph_arguments(layout), **constants)
    return out


def pool_backward(
    grad: Tensor, rows: Tensor, pooled: Tensor, layout: PairLayout, of_pairs: bool, reduce: str
) -> Tensor:
    grid, constants = _launch(rows, layout, of_pairs, reduce)
    out = rows.new_empty(rows.shape)
    if rows.shape[0]:
        _pool_backward_kernel[grid](grad, rows, pooled, out, *graph_arguments(layout), rows.shape[0], **constants)
    return out
