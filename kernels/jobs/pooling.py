"""Reductions over segments of rows: a matrix row of pairs without its diagonal entry, or a graph's nodes."""

from typing import NamedTuple

import triton
import triton.language as tl

from g2n2_ext.kernels.jobs.matrices import Matrix, places
from g2n2_ext.kernels.jobs.products import Graphs, graphs_of
from g2n2_ext.kernels.launching.plan import Launch
from g2n2_ext.kernels.launching.symbols import Pointer, ceil_div, power_of_two


class Pool(NamedTuple):
    rows: Matrix
    pooled: Pointer  # [N, 2C] of pairs, the diagonal first, or [B, D] of nodes
    grad_pooled: Pointer | None
    grad_rows: Matrix | None
    graphs: Graphs
    of_pairs: bool
    reduce: str
    step: int
    block: int
    blocks: int


@triton.jit
def _segment(job, segment):
    """A segment's first row, number of rows, diagonal entry (or -1), rows reduced, and place in the result."""
    if job.of_pairs:
        graph = tl.load(job.graphs.batch + segment)
        first_node = tl.load(job.graphs.ptr + graph)
        is_real = segment < tl.load(job.graphs.real_nodes)
        n = tl.where(is_real, tl.load(job.graphs.ptr + graph + 1) - first_node, 0).to(tl.int32)
        skipped = (segment - first_node).to(tl.int32)
        first, reduced, place = tl.load(job.graphs.pair_ptr + graph) + skipped * n, n - 1, 2 * segment + 1
    else:
        first = tl.load(job.graphs.ptr + segment)
        n = (tl.load(job.graphs.ptr + segment + 1) - first).to(tl.int32)
        skipped, reduced, place = tl.full((), -1, tl.int32), n, segment
    return first, n, skipped, reduced, place * job.rows.width


@triton.jit
def _tile_places(job, matrix, first, end, first_column):
    row, column = tl.arange(0, job.step)[:, None], tl.arange(0, job.block)[None, :]
    return places(matrix, first, end, first_column, row, column, job.block)


@triton.jit
def _load_tile(job, first, end, first_column):
    at, inside = _tile_places(job, job.rows, first, end, first_column)
    return tl.load(at, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def pool(program, programs, job):
    first, n, skipped, reduced, place = _segment(job, (program // job.blocks).to(tl.int64))
    first_column = program % job.blocks * job.block
    columns = first_column + tl.arange(0, job.block)
    inside = columns < job.rows.width
    total = tl.full((job.step, job.block), float("-inf") if job.reduce == "max" else 0.0, tl.float32)
    for start in range(0, n, job.step):
        j, tile = (start + tl.arange(0, job.step))[:, None], _load_tile(job, first + start, first + n, first_column)
        joined = tl.maximum(total, tile, propagate_nan=tl.PropagateNan.ALL) if job.reduce == "max" else total + tile
        total = tl.where((j < n) & (j != skipped), joined, total)
    if job.reduce == "max":  # tl.max drops NaN, so a sum carries it
        out = tl.where(reduced > 0, tl.max(total, 0) + tl.sum(tl.where(total != total, total, 0.0), 0), 0.0)
    else:
        out = tl.sum(total, 0) / (tl.maximum(reduced, 1) if job.reduce == "mean" else 1)
    tl.store(job.pooled + place + columns, out.to(job.pooled.dtype.element_ty), mask=inside)
    if job.of_pairs:
        at = job.rows.data + (first + skipped) * job.rows.pitch + columns
        tl.store(job.pooled + place - job.rows.width + columns, tl.load(at, inside & (n > 0), 0.0), mask=inside)


@triton.jit
def pool_backward(program, programs, job):
    first, n, skipped, reduced, place = _segment(job, (program // job.blocks).to(tl.int64))
    first_column = program % job.blocks * job.block
    columns = first_column + tl.arange(0, job.block)[None, :]
    inside = columns < job.rows.width
    share = tl.load(job.grad_pooled + place + columns, mask=inside, other=0.0).to(tl.float32)
    if job.reduce == "mean":
        share /= tl.maximum(reduced, 1)
    if job.reduce == "max":
        largest = tl.load(job.pooled + place + columns, mask=inside, other=0.0).to(tl.float32)
        ties = tl.zeros((job.step, job.block), tl.int32)
        for start in range(0, n, job.step):
            j, tile = (start + tl.arange(0, job.step))[:, None], _load_tile(job, first + start, first + n, first_column)
            ties += ((tile == largest) & (j < n) & (j != skipped)).to(tl.int32)
        share = tl.where(largest != largest, largest, share / tl.maximum(tl.sum(ties, 0), 1)[None, :])
    for start in range(0, n, job.step):
        out = tl.broadcast_to(share, (job.step, job.block))
        if job.reduce == "max":
            out = tl.where(_load_tile(job, first + start, first + n, first_column) < largest, 0.0, out)
        if job.of_pairs:
            diagonal = tl.load(job.grad_pooled + place - job.rows.width + columns, mask=inside, other=0.0)
            out = tl.where((start + tl.arange(0, job.step) == skipped)[:, None], diagonal.to(tl.float32), out)
        at, real = _tile_places(job, job.grad_rows, first + start, first + n, first_column)
        tl.store(at, out.to(job.grad_rows.data.dtype.element_ty), mask=real)


def add_pool(
    launch: Launch,
    rows: Matrix,
    pooled: Pointer,
    of_pairs: bool,
    reduce: str,
    grad_pooled: Pointer | None = None,
    grad_rows: Matrix | None = None,
) -> None:
    """The forward pass, or with the two gradients the backward one."""
    block = min(launch.tiles.block, power_of_two(rows.width))
    blocks, step = ceil_div(rows.width, block), 512 * launch.tiles.warps // block
    segments = launch.plan.layout.num_nodes if of_pairs else launch.plan.layout.num_graphs
    job = Pool(rows, pooled, grad_pooled, grad_rows, graphs_of(launch), of_pairs, reduce, step, block, blocks)
    launch.add(pool if grad_rows is None else pool_backward, segments * blocks, job)
