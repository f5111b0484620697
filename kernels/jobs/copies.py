"""Jobs that only move or clear rows."""

from typing import NamedTuple

import triton
import triton.language as tl

from g2n2_ext.kernels.jobs.matrices import Matrix, Rows, load, places, real_count, store
from g2n2_ext.kernels.launching.plan import Launch
from g2n2_ext.kernels.launching.symbols import ceil_div, power_of_two, smaller

CLEARING_PROGRAMS = 32  # most batches have no padding, and these programs then end at once


class Copy(NamedTuple):
    source: Matrix
    target: Matrix
    gate: Matrix | None
    rows: Rows
    tile_rows: int
    block: int
    blocks: int


class ClearPadding(NamedTuple):
    target: Matrix
    rows: Rows
    block: int


@triton.jit
def copy(program, programs, job):
    first, column, count = program // job.blocks * job.tile_rows, program % job.blocks * job.block, real_count(job.rows)
    tile = load(job.source, first, count, column, job.tile_rows, job.block).to(tl.float32)
    if job.gate is not None:
        tile = tl.where(load(job.gate, first, count, column, job.tile_rows, job.block).to(tl.float32) <= 0, 0.0, tile)
    store(job.target, first, job.rows.capacity, column, tile)


def add_copy(launch: Launch, source: Matrix, target: Matrix, rows: Rows, gate: Matrix | None = None) -> None:
    """Copies between planes and rows, adds up a matrix's parts, or takes a gradient back through the ReLU `gate`."""
    tile_rows, block = 16 * launch.tiles.warps, min(32, launch.tiles.block, power_of_two(target.width, 16))
    blocks = ceil_div(target.width, block)
    launch.add(
        copy, ceil_div(rows.capacity, tile_rows) * blocks, Copy(source, target, gate, rows, tile_rows, block, blocks)
    )


@triton.jit
def clear_padding(program, programs, job):
    count, row, column = real_count(job.rows), tl.arange(0, 16)[:, None], tl.arange(0, job.block)[None, :]
    end = count if job.target.planar else job.rows.capacity  # planes are read up to a multiple of 16 rows only
    for first in range(count // 16 * 16 + program * 16, end, programs * 16):
        for start in range(0, job.target.width, job.block):
            at, inside = places(job.target, first, end, start, row, column, job.block)
            tl.store(at, 0.0, mask=inside & (row >= count - first))


def add_clear_padding(launch: Launch, target: Matrix, rows: Rows) -> None:
    """Zeros after the real rows, for the results of jobs that go graph by graph."""
    programs = 1 if target.planar else smaller(CLEARING_PROGRAMS, ceil_div(rows.capacity, 1024))
    launch.add(clear_padding, programs, ClearPadding(target, rows, min(64, power_of_two(target.width))))
