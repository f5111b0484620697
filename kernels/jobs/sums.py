"""Sums over all rows, which is what the gradient of a weight is.

Each program adds up its share of the rows into a partial sum of its own, and a later job adds the partial sums in a
fixed order, so there are no atomics.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from g2n2_ext.kernels.jobs.arithmetic import dot, end_of_stretch, split, tile_clocks
from g2n2_ext.kernels.jobs.matrices import (
    Matrix,
    Rows,
    column_order,
    in_column_order,
    load_folded,
    load_transposed,
    real_count,
    row_order,
)
from g2n2_ext.kernels.jobs.norms import Norm, activate, load_statistics
from g2n2_ext.kernels.jobs.weights import Weight, offsets
from g2n2_ext.kernels.launching.plan import Launch
from g2n2_ext.kernels.launching.symbols import Pointer, Size, ceil_div, power_of_two


class Partials(NamedTuple):
    """`runs` partial sums in float32, `size` apart, of a row-major matrix."""

    data: Pointer
    runs: Size
    size: int

    def after(self, elements: int) -> "Partials":
        return self._replace(data=self.data.at(elements))


class Sums(NamedTuple):
    left: Matrix
    norm: Norm | None  # `left` first goes through this LayerNorm and a GELU
    rights: tuple[Matrix, ...]
    products: tuple[Pointer, ...]  # for each right, the partial sums of leftᵀ right
    column_sums: Pointer | None  # those of left's columns
    rows: Rows
    step: int
    left_block: int
    right_block: int
    left_blocks: int
    right_blocks: int
    fold: int  # see `load_folded`. The blocks on the product's diagonal are then partial sums, and the rest is dropped
    precision: str
    left_keeps_infinity: bool
    right_keeps_infinity: bool


class Gradient(NamedTuple):
    partials: Partials
    target: Weight  # row l and column r of the sum go to `outs` l and `ins` r
    first_program: int
    end_program: int


class Finish(NamedTuple):
    gradients: tuple[Gradient, ...]  # of one dtype
    depth: int
    block: int
    in_vectors: bool  # whether all partial sums start and end at multiples of 16 bytes


@triton.jit
def _load_left(job, first, count, first_left):
    statistics = () if job.norm is None else load_statistics(job.norm, first, count, column_order(job.step)[None, :])
    return load_transposed(job.left, first, count, first_left, job.step, job.left_block, job.fold), statistics


@triton.jit
def _load_right(job, right, first, count, first_right):
    row, column = tl.arange(0, job.step)[:, None], tl.arange(0, job.right_block)[None, :]
    return load_folded(right, first, count, first_right, row, column, job.step, job.right_block, job.fold)


@triton.jit
def _add_products(job, totals, left_pieces, right, first, following, count, first_left, first_right):
    """Returns the new totals, and the next step's left and first right. Each loads during the product before it."""
    IS_FULL: tl.constexpr = len(totals) * job.right_block > 128  # no registers are left for that left
    sums = ()
    for k in tl.static_range(len(totals)):
        pieces = split(in_column_order(right, True, False), job.precision, job.right_keeps_infinity)
        if k + 1 < len(totals):
            right = _load_right(job, job.rights[k + 1], first, count, first_right)
        else:
            right = _load_right(job, job.rights[0], following, count, first_right)
            if not IS_FULL:
                upcoming = _load_left(job, following, count, first_left)
        sums += (totals[k] + dot((left_pieces,), (pieces,)),)
        if k + 1 < len(totals) or IS_FULL:
            end_of_stretch(count)
    if IS_FULL:
        upcoming = _load_left(job, following, count, first_left)
    return sums, upcoming, right


@triton.jit
def _store_sums(job, totals, column_sums, run, first_left, first_right):
    LEFTS: tl.constexpr = job.left_block // job.fold
    RIGHTS: tl.constexpr = job.right_block // job.fold
    down, across = row_order(job.left_block)[:, None], tl.arange(0, job.right_block)[None, :]
    lefts, rights = first_left + down % LEFTS, first_right + across % RIGHTS
    row = (run.to(tl.int64) * job.fold + down // LEFTS) * job.left.width + lefts
    for k in tl.static_range(len(totals)):
        inside = (lefts < job.left.width) & (rights < job.rights[k].width) & (down // LEFTS == across // RIGHTS)
        tl.store(job.products[k] + row * job.rights[k].width + rights, totals[k], mask=inside)
    if job.column_sums is not None:
        tl.store(job.column_sums + row, column_sums, mask=(lefts < job.left.width) & (first_right == 0))


@triton.jit
def sums(program, programs, job):
    """Programs that read the same rows are neighbours, so that they find them in the L2 cache."""
    TILES: tl.constexpr = job.left_blocks * job.right_blocks
    ROWS: tl.constexpr = job.step * job.fold
    run, stride, count = program // TILES, programs // TILES * ROWS, real_count(job.rows)
    first_left = program % job.left_blocks * job.left_block
    first_right = program // job.left_blocks % job.right_blocks * job.right_block
    if job.norm is not None:
        lefts = first_left + row_order(job.left_block)[:, None]
        scale = tl.load(job.norm.scale + lefts, mask=lefts < job.left.width, other=0.0).to(tl.float32)
        shift = tl.load(job.norm.shift + lefts, mask=lefts < job.left.width, other=0.0).to(tl.float32)
    totals = [tl.zeros((job.left_block, job.right_block), tl.float32) for _ in job.rights]
    column_sums = tl.zeros((job.left_block, 1), tl.float32)
    upcoming = _load_left(job, run * ROWS, count, first_left)
    right = _load_right(job, job.rights[0], run * ROWS, count, first_right)
    for first in tl.range(run * ROWS, count, stride, num_stages=1, disable_licm=True):
        left, statistics = upcoming
        values = left if job.norm is None else activate(left, statistics[0], statistics[1], scale, shift)
        if job.column_sums is not None:
            column_sums += tl.sum(values.to(tl.float32), 1, keep_dims=True)
        pieces = split(values, job.precision, job.left_keeps_infinity)
        totals, upcoming, right = _add_products(
            job, totals, pieces, right, first, first + stride, count, first_left, first_right
        )
    _store_sums(job, totals, column_sums, run, first_left, first_right)


def add_sums(
    launch: Launch,
    left: Matrix,
    rights: Sequence[Matrix],
    rows: Rows,
    norm: Norm | None = None,
    of_columns: bool = False,
    right_keeps_infinity: bool = False,
) -> list[Partials]:
    """The partial sums of leftᵀ right for each right, and then, if `of_columns`, those of left's columns."""
    plan, tiles, width = launch.plan, launch.tiles, rights[0].width
    left_block, right_block = 16 * tiles.warps, min(tiles.block, power_of_two(width, 16))
    accumulated = right_block * len(rights)
    if len(rights) > 1 and (accumulated > min(192, 3 * tiles.block) or any(right.width != width for right in rights)):
        head = add_sums(launch, left, rights[:1], rows, norm)
        return head + add_sums(launch, left, rights[1:], rows, norm, of_columns)
    left_blocks, right_blocks = ceil_div(left.width, left_block), ceil_div(width, right_block)
    fold = 1 if norm else max(1, min(left_block // power_of_two(left.width, 2), right_block // power_of_two(width, 2)))
    step = tiles.step
    elements = step // 2 + len(rights) * (30 + 2 * step * right_block // (32 * tiles.warps))  # with their barriers
    clocks = tile_clocks(plan.precision, [(step, right_block)] * len(rights), elements, step // 2 if norm else 0)
    steps = ceil_div(rows.capacity, step * fold)
    runs = launch.persistent(steps, clocks, left_blocks * right_blocks)
    sizes = [left.width * width] * len(rights) + [left.width] * of_columns
    partials = [Partials(plan.allocate(runs * (fold * size), torch.float32), runs * fold, size) for size in sizes]
    job = Sums(
        left=left,
        norm=norm,
        rights=tuple(rights),
        products=tuple(partial.data for partial in partials[: len(rights)]),
        column_sums=partials[-1].data if of_columns else None,
        rows=rows,
        step=step,
        left_block=left_block,
        right_block=right_block,
        left_blocks=left_blocks,
        right_blocks=right_blocks,
        fold=fold,
        precision=plan.precision,
        left_keeps_infinity=plan.keeps_infinity,
        right_keeps_infinity=plan.keeps_infinity or right_keeps_infinity,
    )
    launch.add(sums, runs * (left_blocks * right_blocks), job)
    return partials


@triton.jit
def finish(program, programs, job):
    """Each program adds up the partial sums of a block of one gradient's elements."""
    element, run = tl.arange(0, job.block), tl.arange(0, job.depth)[:, None]
    partials, runs, size, remaining = _locate(job.gradients[0], program, job.block)
    for k in tl.static_range(1, len(job.gradients)):
        if program >= job.gradients[k].first_program:
            partials, runs, size, remaining = _locate(job.gradients[k], program, job.block)
    if job.in_vectors:
        partials, size, remaining = tl.multiple_of(partials, 16), size // 4 * 4, remaining // 4 * 4
    totals = tl.zeros((job.depth, job.block), tl.float32)
    for first in range(0, runs, job.depth):
        at = partials + (first + run).to(tl.int64) * size + element[None, :]
        totals += tl.load(at, mask=(first + run < runs) & (element < remaining)[None, :], other=0.0)
    total = tl.sum(totals, 0)
    for k in tl.static_range(len(job.gradients)):
        if (program >= job.gradients[k].first_program) & (program < job.gradients[k].end_program):
            _store_gradient(job.gradients[k].target, (program - job.gradients[k].first_program) * job.block, total)


@triton.jit
def _locate(gradient, program, BLOCK: tl.constexpr):
    first = (program - gradient.first_program) * BLOCK
    remaining = -first + gradient.target.outs.length * gradient.target.ins.length
    return (
        gradient.partials.data + first,
        gradient.partials.runs,
        tl.full((), gradient.partials.size, tl.int32),
        remaining,
    )


@triton.jit
def _store_gradient(target, first, total):
    element = first + tl.arange(0, total.shape[0])
    left, right = element // target.ins.length, element % target.ins.length
    at = target.data + offsets(target.outs, left) + offsets(target.ins, right)
    tl.store(at, total.to(target.data.dtype.element_ty), mask=left < target.outs.length)


def add_finish(launch: Launch, partials: Partials, target: Weight) -> None:
    """All gradients of one dtype share a job, which keeps the kernel short and quick to compile."""
    tiles, elements = launch.tiles, target.outs.length * target.ins.length
    earlier, in_vectors = (), partials.data.is_aligned and partials.size % 4 == 0 and elements % 4 == 0
    for job in launch.jobs:
        if job.run is finish and job.arguments.gradients[0].target.data.dtype == target.data.dtype:
            earlier, in_vectors = job.arguments.gradients, in_vectors and job.arguments.in_vectors
            launch.jobs.remove(job)
            break
    first_program = earlier[-1].end_program if earlier else 0
    added = Gradient(partials, target, first_program, first_program + ceil_div(elements, tiles.block))
    launch.add(finish, added.end_program, Finish((*earlier, added), tiles.step, tiles.block, in_vectors))
