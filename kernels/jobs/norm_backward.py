"""The backward pass through a linear map, a GELU and a LayerNorm, to a hidden layer that was saved.

LayerNorm's gradient needs two means over each row, so a tile is gone through twice. In between, its gradient stays in
registers if it fits, and otherwise in a float32 tile of the program's own.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from g2n2_ext.kernels.jobs.arithmetic import dot, end_of_stretch, gelu_and_slope, settled_product, split, tile_clocks
from g2n2_ext.kernels.jobs.matrices import (
    Diagonal,
    Matrix,
    Rows,
    column_order,
    diagonal_nodes,
    in_blocks,
    load,
    load_sources,
    real_count,
    row_order,
    store,
    store_diagonal,
)
from g2n2_ext.kernels.jobs.norms import (
    Norm,
    NormSums,
    add_column_sums,
    load_statistics,
    new_norm_sums,
    scale_and_shift,
    store_column_sums,
    zero_column_sums,
)
from g2n2_ext.kernels.jobs.weights import Prepared, Weight, add_prepare, load_prepared, load_weight
from g2n2_ext.kernels.launching.plan import Launch
from g2n2_ext.kernels.launching.symbols import ceil_div, power_of_two

MOST_HELD = 256  # columns of a tile's gradient that fit in registers


class NormBackward(NamedTuple):
    grad: Matrix  # of the linear map's output, after the GELU
    weight: Weight | Prepared  # that map, backward
    hidden: Matrix
    norm: Norm
    grad_normed: (
        Matrix | None
    )  # the programs' own tiles. A half type would round them before a subtraction that cancels
    grad_hidden: Matrix
    grad_diagonal: Diagonal | None
    sums: NormSums
    rows: Rows
    tile_rows: int
    step: int
    block: int
    blocks: int
    precision: str


@triton.jit
def _load_grad(job, first, count, step):
    return split(load(job.grad, first, count, step * job.step, job.tile_rows, job.step), job.precision, False)


@triton.jit
def _grad_active(job, pieces, first, count, block):
    """The gradient after the GELU, for a block of columns. `pieces` are the first step of `job.grad`."""
    grad = dot((pieces,), (load_prepared(job.weight, 0, block, job.step, job.block),))
    for step in range(1, job.weight.steps):
        grad += dot(
            (_load_grad(job, first, count, step),), (load_prepared(job.weight, step, block, job.step, job.block),)
        )
    return grad


@triton.jit
def _load_block(job, matrix, first, count, block):
    return load(matrix, first, tl.where(block < job.blocks, count, 0), block * job.block, job.tile_rows, job.block)


@triton.jit
def _store_block(job, grad_normed, hidden, of_rows, nodes, first, count, block):
    mean, inverse, grad_mean, grad_slope = of_rows
    grad = (grad_normed - grad_mean - (hidden.to(tl.float32) - mean) * (inverse * grad_slope)) * inverse
    store(job.grad_hidden, first, count, block * job.block, grad)
    if job.grad_diagonal is not None:
        store_diagonal(job.grad_diagonal, nodes[0], block * job.block, grad)


@triton.jit
def _streamed_tile(job, program, first, count, is_later):
    pieces, upcoming = _load_grad(job, first, count, 0), _load_block(job, job.hidden, first, count, 0)
    mean, inverse = load_statistics(job.norm, first, count, row_order(job.tile_rows)[:, None])
    own, own_end = program * job.tile_rows, (program + 1) * job.tile_rows
    grad_mean, grad_slope = tl.zeros_like(mean), tl.zeros_like(mean)
    for block in range(job.blocks):
        scale, shift = scale_and_shift(job.norm, block * job.block, job.block)
        grad = _grad_active(job, pieces, first, count, block)
        end_of_stretch(count)
        normed = (upcoming.to(tl.float32) - mean) * inverse
        column = block * job.block + column_order(job.block)
        at, inside = program.to(tl.int64) * job.norm.width + column, column < job.norm.width
        scale_sum = tl.load(job.sums.scale + at, mask=inside & is_later, other=0.0)
        shift_sum = tl.load(job.sums.shift + at, mask=inside & is_later, other=0.0)
        grad *= gelu_and_slope(normed * scale + shift)[1]
        store(job.grad_normed, own, own_end, block * job.block, grad * scale)
        weighted = grad * normed
        end_of_stretch(count)
        upcoming = _load_block(job, job.hidden, first, count, (block + 1) % job.blocks)
        grad_mean += tl.sum(grad * scale, 1, keep_dims=True) * (1.0 / job.norm.width)
        grad_slope += tl.sum(weighted * scale, 1, keep_dims=True) * (1.0 / job.norm.width)
        scale_sum, shift_sum = scale_sum + tl.sum(weighted, 0), shift_sum + tl.sum(grad, 0)
        tl.debug_barrier()  # several threads read each sum, and one writes it
        tl.store(job.sums.scale + at, scale_sum, mask=inside)
        tl.store(job.sums.shift + at, shift_sum, mask=inside)
    upcoming_grad = _load_block(job, job.grad_normed, own, own_end, 0)
    sources = () if job.grad_diagonal is None else (load_sources(job.grad_diagonal, first, count, job.tile_rows),)
    nodes = [diagonal_nodes(job.grad_diagonal, first, each) for each in sources]
    for block in tl.range(job.blocks, num_stages=1):
        grad_normed, hidden = upcoming_grad, upcoming
        upcoming = _load_block(job, job.hidden, first, count, block + 1)
        upcoming_grad = _load_block(job, job.grad_normed, own, own_end, block + 1)
        _store_block(job, grad_normed, hidden, (mean, inverse, grad_mean, grad_slope), nodes, first, count, block)


@triton.jit
def streamed_norm_backward(program, programs, job):
    count, start = real_count(job.rows), program * job.tile_rows
    for first in tl.range(start, job.rows.capacity, programs * job.tile_rows, num_stages=1, disable_licm=True):
        _streamed_tile(job, program, first, count, first > start)
        tl.debug_barrier()  # the next tile reads the sums back


@triton.jit
def _resident_tile(job, weights, sums, grad_out, first, following, count):
    """Returns `sums` with this tile's added, and the next tile of `job.grad`."""
    mean, inverse = load_statistics(job.norm, first, count, row_order(job.tile_rows)[:, None])
    sources = () if job.grad_diagonal is None else (load_sources(job.grad_diagonal, first, count, job.tile_rows),)
    pieces, upcoming = split(grad_out, job.precision, False), _load_block(job, job.hidden, first, count, 0)
    grad_active = ()
    for k in tl.static_range(len(weights)):
        grad_active += in_blocks(dot((pieces,), (weights[k],)), job.block)
    nodes = [diagonal_nodes(job.grad_diagonal, first, each) for each in sources]
    grad_normed, grad_mean, grad_slope = (), tl.zeros_like(mean), tl.zeros_like(mean)
    for block in tl.static_range(job.blocks):
        scale, shift = scale_and_shift(job.norm, block * job.block, job.block)
        end_of_stretch(count)
        normed = (upcoming.to(tl.float32) - mean) * inverse
        upcoming = _load_block(job, job.hidden, first, count, (block + 1) % job.blocks)
        grad = grad_active[block] * gelu_and_slope(normed * scale + shift)[1]
        weighted = grad * normed
        sums = add_column_sums(sums, block * job.block, weighted, grad)
        grad_normed += (settled_product(grad, scale),)
        grad_mean += tl.sum(grad_normed[block], 1, keep_dims=True) * (1.0 / job.norm.width)
        grad_slope += tl.sum(weighted * scale, 1, keep_dims=True) * (1.0 / job.norm.width)
    hidden = (upcoming,)
    for block in tl.static_range(job.blocks):
        end_of_stretch(count)
        for later in tl.static_range(
            2 * block + 1, min(2 * block + 3, job.blocks)
        ):  # into the registers that come free
            hidden += (_load_block(job, job.hidden, first, count, later),)
        if block == job.blocks - 1:
            grad_out = load(job.grad, following, count, 0, job.tile_rows, job.step)
        _store_block(
            job, grad_normed[block], hidden[block], (mean, inverse, grad_mean, grad_slope), nodes, first, count, block
        )
    return sums, grad_out


@triton.jit
def resident_norm_backward(program, programs, job):
    count, start, stride = real_count(job.rows), program * job.tile_rows, programs * job.tile_rows
    grad_out, weights = load(job.grad, start, count, 0, job.tile_rows, job.step), ()
    for first_column in tl.static_range(0, job.norm.width, 64):
        weights += (load_weight(job.weight, 0, first_column, job.step, 64, job.precision, False),)
    sums = zero_column_sums(job.tile_rows, job.norm.width)
    for first in tl.range(start, job.rows.capacity, stride, num_stages=1, disable_licm=True):
        sums, grad_out = _resident_tile(job, weights, sums, grad_out, first, first + stride, count)
    store_column_sums(job.sums, program, sums, job.norm.width)


def add_norm_backward(
    launch: Launch,
    grad: Matrix,
    weight: Weight,
    hidden: Matrix,
    norm: Norm,
    grad_hidden: Matrix,
    grad_diagonal: Diagonal | None,
    rows: Rows,
) -> NormSums:
    """From the gradient of GELU(LayerNorm(hidden)) weight to that of `hidden`."""
    plan, tiles, tile_rows = launch.plan, launch.tiles, 16 * launch.tiles.warps
    step, block = min(tiles.step, power_of_two(grad.width, 16)), min(64, tiles.block, power_of_two(norm.width, 16))
    clocks = tile_clocks(plan.precision, [(grad.width, norm.width)], 2 * norm.width, norm.width // 2)
    programs = launch.persistent(ceil_div(rows.capacity, tile_rows), clocks)
    is_resident = tiles.resident and plan.card.keeps_weights and norm.width <= MOST_HELD and grad.width <= step
    own_tiles = Matrix(plan.allocate(programs * (tile_rows * norm.width), torch.float32), norm.width, norm.width)
    job = NormBackward(
        grad=grad,
        weight=weight.backward if is_resident else add_prepare(launch, weight.backward, step, block),
        hidden=hidden,
        norm=norm,
        grad_normed=None if is_resident else own_tiles,
        grad_hidden=grad_hidden,
        grad_diagonal=grad_diagonal,
        sums=new_norm_sums(launch, norm, programs),
        rows=rows,
        tile_rows=tile_rows,
        step=step,
        block=block,
        blocks=ceil_div(norm.width, block),
        precision=plan.precision,
    )
    launch.add(resident_norm_backward if is_resident else streamed_norm_backward, programs, job)
    return job.sums
