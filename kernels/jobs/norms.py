"""LayerNorm and GELU for hidden layers that pass through memory.

The linear map that writes the hidden layer also writes its moments by block of columns. `combine_moments` makes each
row's statistics of them, and the jobs that read the hidden layer apply `activate` as they load it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from g2n2_ext.kernels.jobs.arithmetic import gelu_and_slope, inverse_deviation
from g2n2_ext.kernels.jobs.matrices import (
    Rows,
    column_order,
    load_vector,
    real_count,
)
from g2n2_ext.kernels.launching.plan import Launch
from g2n2_ext.kernels.launching.symbols import Pointer, Size, ceil_div


class Norm(NamedTuple):
    scale: Pointer  # [H]
    shift: Pointer  # [H]
    width: int
    statistics: Pointer | None = None  # [R, 2] in float32: each row's mean and inverse deviation


class Moments(NamedTuple):
    """`[R, blocks, 2]` in float32: the mean and the sum of squared deviations of each block of a row."""

    data: Pointer
    blocks: int
    block: int


class CombineMoments(NamedTuple):
    moments: Moments
    norm: Norm
    rows: Rows
    tile_rows: int


class NormSums(NamedTuple):
    """Partial sums for the gradients of the scale and the shift, `[runs, H]` in float32."""

    scale: Pointer
    shift: Pointer
    runs: Size


def new_norm_sums(launch: Launch, norm: Norm, runs: Size) -> NormSums:
    scale, shift = (launch.plan.allocate(runs * norm.width, torch.float32) for _ in range(2))
    return NormSums(scale, shift, runs)


@triton.jit
def zero_column_sums(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """For each 64 columns, the running sums for the scale and the shift over each warp's 16 rows, `[warps, 8, 8]`."""
    zeros = tl.zeros((ROWS // 16, 8, 8), tl.float32)
    return ((zeros, zeros),) * ((WIDTH + 63) // 64)


@triton.jit
def _column_sums(tile, FIRST: tl.constexpr):
    """A plain sum would leave every column in the registers of eight lanes. Here each lane keeps an eighth of 64."""
    by_lane = tl.sum(tile.reshape(tile.shape[0] // 16, 2, 8, tile.shape[1] // 8, 8), 1)
    is_kept = tl.arange(0, 8)[None, :, None, None] == tl.arange(0, tile.shape[1] // 8)[None, None, :, None] + FIRST // 8
    return tl.sum(tl.where(is_kept, tl.sum(by_lane, 1, keep_dims=True), 0.0), 2)


@triton.jit
def add_column_sums(sums, FIRST: tl.constexpr, for_scale, for_shift):
    """Adds two tiles of at most 64 columns that start at column `FIRST`."""
    new_sums = ()
    for k in tl.static_range(len(sums)):
        if k == FIRST // 64:
            new_sums += (
                (sums[k][0] + _column_sums(for_scale, FIRST % 64), sums[k][1] + _column_sums(for_shift, FIRST % 64)),
            )
        else:
            new_sums += (sums[k],)
    return new_sums


@triton.jit
def store_column_sums(target, program, sums, WIDTH: tl.constexpr):
    for k in tl.static_range(len(sums)):
        column = 64 * k + column_order(64)
        tl.store(target.scale + program * WIDTH + column, tl.sum(sums[k][0], 0).reshape(64), mask=column < WIDTH)
        tl.store(target.shift + program * WIDTH + column, tl.sum(sums[k][1], 0).reshape(64), mask=column < WIDTH)


@triton.jit
def scale_and_shift(norm, first, COLUMNS: tl.constexpr):
    return load_vector(norm.scale, first, norm.width, COLUMNS), load_vector(norm.shift, first, norm.width, COLUMNS)


@triton.jit
def load_statistics(norm, first, count, row):
    at = norm.statistics + 2 * tl.cast(first, tl.int64) + 2 * row
    return tl.load(at, mask=row < count - first, other=0.0), tl.load(at + 1, mask=row < count - first, other=0.0)


@triton.jit
def activate(hidden, mean, inverse, scale, shift):
    return gelu_and_slope((hidden.to(tl.float32) - mean) * inverse * scale + shift)[0]


@triton.jit
def combine_moments(program, programs, job):
    """Chan's update, which a large mean does not spoil."""
    row = program.to(tl.int64) * job.tile_rows + tl.arange(0, job.tile_rows)
    real = row < real_count(job.rows)
    mean, squares = tl.zeros((job.tile_rows,), tl.float32), tl.zeros((job.tile_rows,), tl.float32)
    for block in range(job.moments.blocks):
        at, before = job.moments.data + 2 * (row * job.moments.blocks + block), block * job.moments.block
        width = tl.minimum(job.norm.width - before, job.moments.block)
        shift, share = tl.load(at, mask=real, other=0.0) - mean, width / (before + width)
        squares += tl.load(at + 1, mask=real, other=0.0) + shift * (shift * (before * share))
        mean += shift * share
    tl.store(job.norm.statistics + 2 * row, mean, mask=real)
    tl.store(job.norm.statistics + 2 * row + 1, inverse_deviation(squares / job.norm.width), mask=real)


def add_combine_moments(launch: Launch, moments: Moments, norm: Norm, rows: Rows) -> None:
    tile_rows = 32 * launch.tiles.warps
    launch.add(combine_moments, ceil_div(rows.capacity, tile_rows), CombineMoments(moments, norm, rows, tile_rows))
