"""A LayerNorm on its own, between any two matrices. A program takes a tile of rows through all their columns."""

from typing import NamedTuple

import triton
import triton.language as tl

from g2n2_ext.kernels.jobs.arithmetic import inverse_deviation
from g2n2_ext.kernels.jobs.matrices import Matrix, Rows, column_order, load, load_vector, real_count, store
from g2n2_ext.kernels.jobs.norms import Norm, NormSums, new_norm_sums, scale_and_shift
from g2n2_ext.kernels.launching.plan import Launch
from g2n2_ext.kernels.launching.symbols import ceil_div, power_of_two


class RowNorm(NamedTuple):
    source: Matrix
    target: Matrix  # the result, or in the backward pass the gradient of `source`
    norm: Norm
    rows: Rows
    tile_rows: int
    block: int
    grad: Matrix | None = None
    sums: NormSums | None = None


@triton.jit
def _columns(job, matrix, first, count, column, kept):
    """A block of a tile. If it is the only one, then it is `kept`. Others come from the cache after their first use."""
    if job.norm.width <= job.block:
        return kept
    else:
        return load(matrix, first, count, column, job.tile_rows, job.block).to(tl.float32)


@triton.jit
def _centred(job, first, count, column, kept, mean):
    tile = _columns(job, job.source, first, count, column, kept) - mean
    if job.norm.width % job.block != 0:
        tile = tl.where(column_order(job.block)[None, :] < job.norm.width - column, tile, 0.0)
    return tile


@triton.jit
def _row_statistics(job, first, count, kept):
    total, squares = tl.zeros((job.tile_rows, 1), tl.float32), tl.zeros((job.tile_rows, 1), tl.float32)
    for column in range(0, job.norm.width, job.block):
        total += tl.sum(_columns(job, job.source, first, count, column, kept), 1, keep_dims=True)
    mean = total / job.norm.width
    for column in range(0, job.norm.width, job.block):
        centred = _centred(job, first, count, column, kept, mean)
        squares += tl.sum(centred * centred, 1, keep_dims=True)
    return mean, inverse_deviation(squares / job.norm.width)


@triton.jit
def row_norm(program, programs, job):
    first, count = program * job.tile_rows, real_count(job.rows)
    kept = load(job.source, first, count, 0, job.tile_rows, job.block).to(tl.float32)
    mean, inverse = _row_statistics(job, first, count, kept)
    for column in range(0, job.norm.width, job.block):
        scale, shift = scale_and_shift(job.norm, column, job.block)
        store(
            job.target, first, count, column, _centred(job, first, count, column, kept, mean) * inverse * scale + shift
        )


@triton.jit
def row_norm_backward(program, programs, job):
    WIDTH: tl.constexpr = job.norm.width
    first, count = program * job.tile_rows, real_count(job.rows)
    kept = load(job.source, first, count, 0, job.tile_rows, job.block).to(tl.float32)
    kept_grad = load(job.grad, first, count, 0, job.tile_rows, job.block).to(tl.float32)
    mean, inverse = _row_statistics(job, first, count, kept)
    total, along = tl.zeros((job.tile_rows, 1), tl.float32), tl.zeros((job.tile_rows, 1), tl.float32)
    for column in range(0, WIDTH, job.block):
        normal = _centred(job, first, count, column, kept, mean) * inverse
        grad, columns = _columns(job, job.grad, first, count, column, kept_grad), column + column_order(job.block)
        at = program.to(tl.int64) * WIDTH + columns
        tl.store(job.sums.scale + at, tl.sum(grad * normal, 0), mask=columns < WIDTH)
        tl.store(job.sums.shift + at, tl.sum(grad, 0), mask=columns < WIDTH)
        grad *= load_vector(job.norm.scale, column, WIDTH, job.block)
        total += tl.sum(grad, 1, keep_dims=True)
        along += tl.sum(grad * normal, 1, keep_dims=True)
    for column in range(0, WIDTH, job.block):
        normal = _centred(job, first, count, column, kept, mean) * inverse
        scale = load_vector(job.norm.scale, column, WIDTH, job.block)
        grad = _columns(job, job.grad, first, count, column, kept_grad) * scale
        store(job.target, first, job.rows.capacity, column, (grad - total / WIDTH - along / WIDTH * normal) * inverse)


def _job(launch: Launch, source: Matrix, target: Matrix, norm: Norm, rows: Rows) -> RowNorm:
    block = min(launch.tiles_for("row_norm").block, power_of_two(norm.width, 16))
    return RowNorm(source, target, norm, rows, 16 * launch.tiles.warps, block)


def add_row_norm(launch: Launch, source: Matrix, target: Matrix, norm: Norm, rows: Rows) -> None:
    """`target` is row-major, and its padding rows are left as they are."""
    job = _job(launch, source, target, norm, rows)
    launch.add(row_norm, ceil_div(rows.capacity, job.tile_rows), job)


def add_row_norm_backward(
    launch: Launch, grad: Matrix, source: Matrix, target: Matrix, norm: Norm, rows: Rows
) -> NormSums:
    job = _job(launch, source, target, norm, rows)
    sums = new_norm_sums(launch, norm, ceil_div(rows.capacity, job.tile_rows))
    launch.add(row_norm_backward, sums.runs, job._replace(grad=grad, sums=sums))
    return sums
