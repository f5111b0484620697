"""The one matrix product on rows: several inputs, several outputs, a prologue and an epilogue.

If its weights fit in shared memory they are resident, and a program loops over tiles of rows. Otherwise a program
takes one tile and streams prepared weights. Either way it loads its next input while it multiplies the present one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from g2n2_ext.kernels.jobs.arithmetic import PIECES, dot, end_of_stretch, sigmoid_and_complement, split, tile_clocks
from g2n2_ext.kernels.jobs.matrices import (
    Diagonal,
    Matrix,
    Rows,
    column_order,
    diagonal_nodes,
    load,
    load_diagonal,
    load_sources,
    load_vector,
    real_count,
    row_order,
    store,
)
from g2n2_ext.kernels.jobs.norms import Moments, Norm, activate, load_statistics
from g2n2_ext.kernels.jobs.weights import Weight, add_prepare, load_prepared, load_weight
from g2n2_ext.kernels.launching.plan import Launch
from g2n2_ext.kernels.launching.symbols import Pointer, ceil_div, power_of_two

MOST_RESIDENT_BYTES = 200 * 1024
MOST_ACCUMULATED = 256  # columns of results in registers at once
MOST_ABREAST = tl.constexpr(4)  # blocks of columns; more would not divide a GPU evenly


class Logits(NamedTuple):
    """In the backward pass of values ⊙ sigmoid(logits), the logits' gradient as a second result."""

    grad: Matrix
    forward: Matrix  # the values, or if `is_gated` their products with the sigmoid
    is_gated: bool = False


class Output(NamedTuple):
    """A result, and the steps that make it, in the order in which they apply."""

    target: Matrix
    weights: tuple[Any, ...]  # one for each input
    second_weights: tuple[Any, ...] = ()  # the result of these multiplies the first, element by element
    factor: Matrix | None = None  # so does this
    sigmoid: bool = False  # before those products, the result of the last weights goes through a sigmoid
    logits: Logits | None = None  # `factor` is then the incoming gradient, and the result that of the values
    added: Matrix | None = None  # may be the target itself
    diagonal: Diagonal | None = None  # added to the pairs (i, i)
    bias: Pointer | None = None
    relu: bool = False
    gate: Matrix | None = None  # the output of a ReLU, whose gradient this is: 0 wherever the gate is
    moments: Moments | None = None


class Term(NamedTuple):
    """Some columns of an input. A resident job multiplies them in one step, and a streamed one in steps of `step`."""

    input: int
    first: int
    step: int


class Linear(NamedTuple):
    inputs: tuple[Matrix, ...]
    terms: tuple[Term, ...]
    norm: Norm | None  # the only input first goes through this LayerNorm and a GELU
    outputs: tuple[Output, ...]
    rows: Rows
    tile_rows: int
    block: int
    blocks: int
    precision: str
    keeps_infinity: bool


@triton.jit
def _pieces(job, tile, statistics, first_column):
    if job.norm is not None:
        scale = load_vector(job.norm.scale, first_column, job.norm.width, tile.shape[1])
        shift = load_vector(job.norm.shift, first_column, job.norm.width, tile.shape[1])
        tile = activate(tile, statistics[0], statistics[1], scale, shift)
    return split(tile, job.precision, job.keeps_infinity)


@triton.jit
def _statistics(job, first, count):
    return () if job.norm is None else load_statistics(job.norm, first, count, row_order(job.tile_rows)[:, None])


@triton.jit
def _load_operands(job, output, first, count, column):
    """The epilogue's factor, addend, gate and sources, or 0 for each that it lacks. They load during a product."""
    ROWS: tl.constexpr = job.tile_rows
    factor = 0 if output.factor is None else load(output.factor, first, count, column, ROWS, job.block)
    added = 0 if output.added is None else load(output.added, first, count, column, ROWS, job.block)
    gate = 0 if output.gate is None else load(output.gate, first, count, column, ROWS, job.block)
    if output.logits is not None:  # a sigmoid's gradient takes the place of a ReLU's
        gate = load(output.logits.forward, first, count, column, ROWS, job.block)
    return factor, added, gate, 0 if output.diagonal is None else load_sources(output.diagonal, first, count, ROWS)


@triton.jit
def _finish(job, output, results, operands, first, count, column, part):
    """The epilogue. `results` are the products with the output's weights and with its second weights."""
    ROWS: tl.constexpr = job.tile_rows
    factor, added, gate, sources = operands
    if output.sigmoid:
        opened, closed = sigmoid_and_complement(results[len(results) - 1])
        results = (results[0], opened) if len(results) > 1 else (opened,)
        if output.logits is not None:
            slope = (
                factor.to(tl.float32) * gate.to(tl.float32) * (closed if output.logits.is_gated else opened * closed)
            )
            store(output.logits.grad, first, count, column, slope)
    tile = results[0] * results[1] if len(results) > 1 else results[0]
    if output.factor is not None:
        tile *= factor.to(tl.float32)
    if output.added is not None:
        tile += added.to(tl.float32)
    if output.diagonal is not None:
        nodes = diagonal_nodes(output.diagonal, first, sources)
        tile += load_diagonal(output.diagonal, nodes, column, job.block).to(tl.float32)
    if output.bias is not None:
        tile += load_vector(output.bias, column, output.target.width, job.block)
    if output.relu:
        tile = tl.maximum(tile, 0.0, propagate_nan=tl.PropagateNan.ALL)
    if output.gate is not None:
        tile = tl.where(gate.to(tl.float32) <= 0, 0.0, tile)
    if output.bias is not None or job.norm is not None:
        tile = tl.where(row_order(ROWS)[:, None] < count - first, tile, 0.0)
    store(output.target, first, job.rows.capacity, column, tile, part)
    if output.moments is not None:
        # Of the values as stored. LayerNorm's gradient cancels only if those have a mean of 0 once normalised.
        stored = tile.to(output.target.data.dtype.element_ty).to(tl.float32)
        _store_moments(output.moments, stored, first, count, column, output.target.width)


@triton.jit
def _store_moments(moments, tile, first, count, column, WIDTH: tl.constexpr):
    mean = tl.sum(tile, 1) / tl.minimum(WIDTH - column, moments.block)
    centred = tile - mean[:, None]
    if WIDTH % moments.block != 0:
        centred = tl.where(column_order(moments.block)[None, :] < WIDTH - column, centred, 0.0)
    row = row_order(tile.shape[0])
    at = moments.data + 2 * ((tl.cast(first, tl.int64) + row) * moments.blocks + column // moments.block)
    tl.store(at, mean, mask=row < count - first)
    tl.store(at + 1, tl.sum(centred * centred, 1), mask=row < count - first)


@triton.jit
def _zeros(job, output):
    zeros = tl.zeros((job.tile_rows, job.block), tl.float32)
    return (zeros, zeros) if len(output.second_weights) > 0 else (zeros,)


@triton.jit
def _add_products(results, pieces, weights, IS_FIRST: tl.constexpr):
    sums = ()
    for k in tl.static_range(len(weights)):
        product = dot((pieces,), (weights[k],))
        sums += (product if IS_FIRST else results[k] + product,)
    return sums


@triton.jit
def _resident_weight(job, weights, term, column):
    return load_weight(weights[term.input], term.first, column, term.step, job.block, job.precision, job.keeps_infinity)


@triton.jit
def _resident_weights(job, output, term, column):
    weights = (_resident_weight(job, output.weights, term, column),)
    if len(output.second_weights) > 0:
        weights += (_resident_weight(job, output.second_weights, term, column),)
    return weights


@triton.jit
def _load_term(job, term, first, count):
    return load(job.inputs[term.input], first, count, term.first, job.tile_rows, term.step)


@triton.jit
def _load_start(job, first, count):
    """What a tile needs at once."""
    return _load_term(job, job.terms[0], first, count), _statistics(job, first, count)


@triton.jit
def _resident_tile(job, weights, loaded, first, following, count, column):
    """`weights` is indexed by output, then by term. Returns `loaded` for the tile that starts at `following`."""
    upcoming, statistics = loaded
    results = [_zeros(job, output) for output in job.outputs]
    for t in tl.static_range(len(job.terms)):
        pieces = _pieces(job, upcoming, statistics, job.terms[t].first)
        if t + 1 < len(job.terms):
            upcoming = _load_term(job, job.terms[t + 1], first, count)
        else:
            loaded = _load_start(job, following, count)
        updated = ()
        for o in tl.static_range(len(results)):
            if t + 1 == len(job.terms):
                operands = _load_operands(job, job.outputs[o], first, count, column)
            sums = _add_products(results[o], pieces, weights[o][t], t == 0)
            if job.block > 32:
                end_of_stretch(count)
            if t + 1 == len(job.terms):
                _finish(job, job.outputs[o], sums, operands, first, count, column, 0)
            updated += (sums,)
        results = updated
    return loaded


@triton.jit
def resident_linear(program, programs, job):
    """With few blocks of columns, each block's programs take turns, and so stay abreast of all that read these rows.

    With many, each takes a run of tiles, which go down the rows for one block after another.
    """
    count, row_tiles = real_count(job.rows), (job.rows.capacity - 1) // job.tile_rows + 1
    if job.blocks <= MOST_ABREAST:
        column = program % job.blocks * job.block
        _resident_tiles(job, column, program // job.blocks, row_tiles, programs // job.blocks, count)
    else:
        each, extra = row_tiles * job.blocks // programs, row_tiles * job.blocks % programs
        start = program * each + tl.minimum(program, extra)
        end = start + each + (program < extra)
        for block in tl.range(start // row_tiles, (end - 1) // row_tiles + 1, num_stages=1, disable_licm=True):
            low, high = tl.maximum(start - block * row_tiles, 0), tl.minimum(end - block * row_tiles, row_tiles)
            _resident_tiles(job, block * job.block, low, high, 1, count)


@triton.jit
def _resident_tiles(job, column, start, end, stride, count):
    loaded = _load_start(job, start * job.tile_rows, count)
    weights = [[_resident_weights(job, output, term, column) for term in job.terms] for output in job.outputs]
    for tile in tl.range(start, end, stride, num_stages=1, disable_licm=True):
        first, following = tile * job.tile_rows, (tile + stride) * job.tile_rows
        loaded = _resident_tile(job, weights, loaded, first, following, count, column)


@triton.jit
def _stream_term(job, output, term, results, statistics, first, count, block, part):
    STEPS: tl.constexpr = output.weights[term.input].steps
    EACH: tl.constexpr = (STEPS + output.target.parts - 1) // output.target.parts
    start, end = part * EACH, tl.minimum((part + 1) * EACH, STEPS)
    upcoming = load(
        job.inputs[term.input], first, tl.where(start < end, count, 0), start * term.step, job.tile_rows, term.step
    )
    for step in range(start, end):
        pieces = _pieces(job, upcoming, statistics, step * term.step)
        remaining = tl.where(step + 1 < end, count, 0)
        upcoming = load(job.inputs[term.input], first, remaining, (step + 1) * term.step, job.tile_rows, term.step)
        weights = (load_prepared(output.weights[term.input], step, block, term.step, job.block),)
        if len(output.second_weights) > 0:
            weights += (load_prepared(output.second_weights[term.input], step, block, term.step, job.block),)
        results = _add_products(results, pieces, weights, False)
    return results


@triton.jit
def streamed_linear(program, programs, job):
    """Has one output. Programs that read the same rows are neighbours, so that they find them in the L2 cache."""
    PARTS: tl.constexpr = job.outputs[0].target.parts
    block, part = program % job.blocks, program // job.blocks % PARTS
    first, count = program // (job.blocks * PARTS) * job.tile_rows, real_count(job.rows)
    statistics, results = _statistics(job, first, count), _zeros(job, job.outputs[0])
    for t in tl.static_range(len(job.terms)):
        results = _stream_term(job, job.outputs[0], job.terms[t], results, statistics, first, count, block, part)
    operands = _load_operands(job, job.outputs[0], first, count, block * job.block)
    _finish(job, job.outputs[0], results, operands, first, count, block * job.block, part)


def chunks(width: int, largest: int) -> list[tuple[int, int]]:
    """The first column and the size of blocks that cover a width. The last one may be smaller than `largest`."""
    return [(first, min(largest, power_of_two(width - first, 16))) for first in range(0, width, largest)]


def column_block(launch: Launch, width: int) -> int:
    """The columns of a result that one program takes: as many as the tiles allow, unless half of that pads far less."""
    block = min(launch.tiles_for("linear").block, power_of_two(width, 16))
    return block // 2 if block > 64 and ceil_div(width, block // 2) * 1.3 < 2 * ceil_div(width, block) else block


def new_moments(launch: Launch, width: int, rows: Rows) -> Moments:
    block = column_block(launch, width)
    blocks = ceil_div(width, block)
    return Moments(launch.plan.allocate(rows.capacity * (2 * blocks), torch.float32), blocks, block)


def add_linear(
    launch: Launch, inputs: Sequence[Matrix], outputs: Sequence[Output], rows: Rows, norm: Norm | None = None
) -> None:
    """Each output is the sum over the inputs of input × weight, through its epilogue. They have one width."""
    tiles, precision, width = launch.tiles_for("linear"), launch.plan.precision, outputs[0].target.width
    block = column_block(launch, width)
    blocks, tile_rows = ceil_div(width, block), 16 * tiles.warps
    terms = [Term(k, *chunk) for k, matrix in enumerate(inputs) for chunk in chunks(matrix.width, tiles.step)]
    job = Linear(
        tuple(inputs),
        tuple(terms),
        norm,
        tuple(outputs),
        rows,
        tile_rows,
        block,
        blocks,
        precision,
        launch.plan.keeps_infinity,
    )
    row_tiles, parts = ceil_div(rows.capacity, tile_rows), outputs[0].target.parts
    accumulated = block * sum(1 + bool(output.second_weights) for output in outputs)
    weight_bytes = 2 * PIECES[precision] * accumulated * sum(term.step for term in terms)
    fits = weight_bytes <= MOST_RESIDENT_BYTES and len(terms) <= 8 and parts == 1
    if tiles.resident and launch.plan.card.keeps_weights and fits and (len(terms) == 1 or accumulated <= 128):
        depth = sum(term.step for term in terms)
        products = [(term.step, block) for term in terms] * (accumulated // block)
        clocks = tile_clocks(precision, products, (depth + accumulated) // 2)
        groups = blocks if blocks <= MOST_ABREAST.value else 1
        launch.add(resident_linear, launch.persistent(row_tiles * (blocks // groups), clocks, groups) * groups, job)
    elif len(outputs) > 1:
        for output in outputs:
            add_linear(launch, inputs, [output], rows, norm)
    else:
        terms = [Term(k, 0, min(tiles.step, power_of_two(matrix.width, 16))) for k, matrix in enumerate(inputs)]

        def prepared(weights: tuple[Weight, ...]) -> tuple[Any, ...]:
            return tuple(
                add_prepare(launch, weight, term.step, block) for weight, term in zip(weights, terms, strict=False)
            )

        output = outputs[0]._replace(
            weights=prepared(outputs[0].weights), second_weights=prepared(outputs[0].second_weights)
        )
        launch.add(streamed_linear, row_tiles * (blocks * parts), job._replace(terms=tuple(terms), outputs=(output,)))
