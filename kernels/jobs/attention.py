"""Pair attention. A head is too narrow for tensor cores, so this is vector arithmetic on blocks of pairs in registers.

A unit is one head of one block. Every tensor here is `[units, depth]` or `[units]`, and a thread has four channels
of one unit. Past a graph's edge the last row or column repeats, so loads need no mask.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from g2n2_ext.backends.dropout import threshold_and_gain
from g2n2_ext.kernels.jobs.arithmetic import INTERPRETED, fast_exp2
from g2n2_ext.kernels.jobs.matrices import Rows, real_count
from g2n2_ext.kernels.jobs.products import add_by_graph
from g2n2_ext.kernels.launching.plan import Launch
from g2n2_ext.kernels.launching.symbols import Pointer, Symbol, ceil_div, power_of_two

SECTOR_BYTES = 32


class Heads(NamedTuple):
    count: int
    depth: int
    padded_depth: int
    units: int  # in a program
    together: int  # neighbouring units take this many heads of one block, which fill a sector of memory
    band: int  # rows of blocks
    scale: float
    scale_for_exp2: float


class Dropout(NamedTuple):
    """See `backends/dropout.py`. Draws are odd, so they are compared without their last bit, as signed numbers."""

    seed: Pointer
    threshold: int
    gain: float


class Side(NamedTuple):
    """The query and left, or the key and right, or their gradients."""

    scored: Pointer
    mixed: Pointer


class Attend(NamedTuple):
    first: Side
    second: Side
    out: Pointer
    statistics: Pointer  # [P, heads, 2] in float32: the largest score, and 1 / the sum of the exponentials
    dropout: Dropout | None
    heads: Heads
    height: int
    width: int


class Incoming(NamedTuple):
    """What the backward pass reads of each result, in float32. Both are divided by the sum of the exponentials."""

    grad: Pointer  # [P, C]
    scalars: Pointer  # [P, heads, 2]: the largest score as it is, and the mean of the weights' gradients over l


class Gather(NamedTuple):
    grad: Pointer
    out: Pointer
    statistics: Pointer
    incoming: Incoming
    rows: Rows
    heads: Heads


class AttendBackward(NamedTuple):
    """The gradients of one side. Those of the second are those of the first, with every matrix transposed."""

    own: Side
    other: Side
    grads: Side
    is_second: bool
    incoming: Incoming
    dropout: Dropout | None
    heads: Heads
    height: int
    width: int


@triton.jit
def _load(data, place, heads):
    """A place is a pair's row times the number of heads, plus the head."""
    channel = tl.arange(0, heads.padded_depth)[None, :]
    at = data + place[:, None] * heads.depth + channel
    values = tl.load(at) if heads.depth == heads.padded_depth else tl.load(at, channel < heads.depth, 0.0)
    return values.to(tl.float32)


@triton.jit
def _store(data, place, values, inside, heads):
    channel = tl.arange(0, heads.padded_depth)[None, :]
    inside = inside[:, None] if heads.depth == heads.padded_depth else inside[:, None] & (channel < heads.depth)
    tl.store(data + place[:, None] * heads.depth + channel, values.to(data.dtype.element_ty), mask=inside)


@triton.jit
def _seed(job):
    seed = tl.zeros((), tl.uint32)
    if job.dropout is not None:
        for k in tl.static_range(4):
            seed |= (tl.load(job.dropout.seed + k).to(tl.int32) & 255).to(tl.uint32) << 8 * k
    return seed


@triton.jit
def _operands(job, side, place, seed, IS_SECOND: tl.constexpr):
    """A pair's two vectors, and its key for dropout."""
    key = seed
    if job.dropout is not None:
        key = (place.to(tl.uint32) * 2 + (1 if IS_SECOND else 0)) * 0x9E3779B1 + seed
        key = (key ^ key >> 16) * 0x85EBCA6B
        key = (key ^ key >> 13) * 0xC2B2AE35
        key = (key ^ key >> 16) | 1
    return _load(side.scored, place, job.heads), _load(side.mixed, place, job.heads), key


@triton.jit
def _dropped(job, values, one_key, other_key):
    if job.dropout is not None:
        is_removed = (one_key * other_key >> 1).to(tl.int32) < job.dropout.threshold
        values *= tl.where(is_removed, 0.0, job.dropout.gain)
    return values


@triton.jit
def _count_items(n, job):
    return tl.cdiv(tl.cdiv(n, job.height) * tl.cdiv(n, job.width) * job.heads.count, job.heads.units)


@triton.jit
def _corner(item, n, first_pair, job):
    """Each unit's first row and column, and its head's place in the graph's first pair. Spare units get row n.

    Units go through bands of rows column by column, so that a warp covers a square and its threads share their loads.
    """
    TOGETHER: tl.constexpr = job.heads.together
    unit = item * job.heads.units + tl.arange(0, job.heads.units)
    down, across = tl.cdiv(n, job.height), tl.cdiv(n, job.width)
    blocks = tl.maximum(down * across, 1)
    head, block = unit // TOGETHER // blocks * TOGETHER + unit % TOGETHER, unit // TOGETHER % blocks
    top = block // tl.maximum(job.heads.band * across, 1) * job.heads.band
    in_band, band = block - top * across, tl.maximum(tl.minimum(down - top, job.heads.band), 1)
    row = tl.where(head < job.heads.count, (top + in_band % band) * job.height, n)
    return row, in_band // band * job.width, first_pair * job.heads.count + tl.minimum(head, job.heads.count - 1)


@triton.jit
def _lines(first, n, step, COUNT: tl.constexpr):
    lines = ()
    for k in tl.static_range(COUNT):
        lines += (tl.minimum(first + k, n - 1).to(tl.int64) * step,)
    return lines


@triton.jit
def _attend_block(item, n, first_node, first_pair, job):
    i, j, origin = _corner(item, n, first_pair, job)
    down, seed = n * job.heads.count, _seed(job)
    rows, columns = _lines(i, n, down, job.height), _lines(j, n, job.heads.count, job.width)
    zeros = tl.zeros((job.heads.units,), tl.float32)
    start = zeros - 3.4e38, zeros, tl.zeros((job.heads.units, job.heads.padded_depth), tl.float32)
    states = (start,) * (job.height * job.width)
    along_row, along_column = origin, origin
    for _ in tl.range(0, n, num_stages=1, disable_licm=True):
        firsts = [_operands(job, job.first, along_row + row, seed, False) for row in rows]
        seconds = [_operands(job, job.second, along_column + column, seed, True) for column in columns]
        along_row, along_column = along_row + job.heads.count, along_column + down
        updated = ()
        for k in tl.static_range(len(states)):
            query, left, first_key = firsts[k // job.width]
            key, right, second_key = seconds[k % job.width]
            top, total, mixed = states[k]
            score = tl.sum(query * key, 1)
            # Either the new weight or the factor of the old ones is 1, so one exponential gives both.
            smaller = fast_exp2(tl.abs(score - top) * -job.heads.scale_for_exp2)
            weight, shrink = tl.where(score > top, 1.0, smaller), tl.where(score > top, smaller, 1.0)
            mixed = mixed * shrink[:, None] + _dropped(job, weight, first_key, second_key)[:, None] * left * right
            updated += ((tl.maximum(score, top), total * shrink + weight, mixed),)
        states = updated
    for k in tl.static_range(len(states)):
        top, total, mixed = states[k]
        place = origin + rows[k // job.width] + columns[k % job.width]
        inside, inverse = (i + k // job.width < n) & (j + k % job.width < n), 1.0 / total
        _store(job.out, place, mixed * inverse[:, None], inside, job.heads)
        tl.store(job.statistics + 2 * place, top, mask=inside)
        tl.store(job.statistics + 2 * place + 1, inverse, mask=inside)


@triton.jit
def gather_incoming(program, programs, job):
    end, first = real_count(job.rows).to(tl.int64) * job.heads.count, program.to(tl.int64) * job.heads.units
    if first < end:
        wanted = first + tl.arange(0, job.heads.units)
        place, inside = tl.minimum(wanted, end - 1), wanted < end
        grad = _load(job.grad, place, job.heads) * tl.load(job.statistics + 2 * place + 1)[:, None]
        _store(job.incoming.grad, place, grad, inside, job.heads)
        tl.store(job.incoming.scalars + 2 * place, tl.load(job.statistics + 2 * place), mask=inside)
        tl.store(job.incoming.scalars + 2 * place + 1, tl.sum(grad * _load(job.out, place, job.heads), 1), mask=inside)


@triton.jit
def _incoming(job, place):
    """Triton would give a load of the scalars to other threads, and pass them on through shared memory."""
    at = job.incoming.scalars + 2 * place
    if INTERPRETED:
        top, expected = tl.load(at), tl.load(at + 1)
    else:
        both: tl.constexpr = "ld.global.nc.v2.b32 {$0, $1}, [$2];"
        top, expected = tl.inline_asm_elementwise(both, "=r,=r,l", [at], (tl.float32, tl.float32), True, 1)
    return _load(job.incoming.grad, place, job.heads), top, expected


@triton.jit
def _attend_block_backward(item, n, first_node, first_pair, job):
    """For the first side: a block of pairs (i, l), which sums over j."""
    i, middle, origin = _corner(item, n, first_pair, job)
    down, across = (job.heads.count, n * job.heads.count) if job.is_second else (n * job.heads.count, job.heads.count)
    rows, columns = _lines(i, n, down, job.height), _lines(middle, n, across, job.width)
    other_rows, seed, owns = _lines(middle, n, down, job.width), _seed(job), ()
    for k in tl.static_range(job.height * job.width):
        owns += (_operands(job, job.own, origin + rows[k // job.width] + columns[k % job.width], seed, job.is_second),)
    zeros = tl.zeros((job.heads.units, job.heads.padded_depth), tl.float32)
    sums = ((zeros, zeros),) * (job.height * job.width)
    along = origin
    for _ in tl.range(0, n, num_stages=1, disable_licm=True):
        others = [_operands(job, job.other, along + row, seed, not job.is_second) for row in other_rows]
        incoming = [_incoming(job, along + row) for row in rows]
        along += across
        updated = ()
        for k in tl.static_range(len(sums)):
            query, left, own_key = owns[k]
            key, right, other_key = others[k % job.width]
            grad, top, expected = incoming[k // job.width]
            below_top = tl.minimum(tl.sum(query * key, 1) - top, 0.0, tl.PropagateNan.ALL)
            share = fast_exp2(below_top * job.heads.scale_for_exp2)
            weight, through = _dropped(job, share, own_key, other_key), grad * right
            grad_score = weight * tl.sum(through * left, 1) - share * expected
            updated += ((sums[k][0] + grad_score[:, None] * key, sums[k][1] + weight[:, None] * through),)
        sums = updated
    for k in tl.static_range(len(sums)):
        place = origin + rows[k // job.width] + columns[k % job.width]
        inside = (i + k // job.width < n) & (middle + k % job.width < n)
        _store(job.grads.scored, place, sums[k][0] * job.heads.scale, inside, job.heads)
        _store(job.grads.mixed, place, sums[k][1], inside, job.heads)


def heads_of(launch: Launch, channels: int, count: int) -> Heads:
    depth, threads = channels // count, 32 * launch.tiles.warps
    padded = power_of_two(depth)
    units = max(1, 4 * threads // max(4, padded))
    together = math.gcd(count, max(1, SECTOR_BYTES // (padded * launch.plan.dtype.itemsize)))
    band = 4 if units >= 16 * together * launch.tiles.warps else 2
    return Heads(count, depth, padded, units, together, band, depth**-0.5, depth**-0.5 * math.log2(math.e))


def dropout_of(seed: Symbol | None, rate: float) -> Dropout | None:
    threshold, gain = threshold_and_gain(rate)
    return None if seed is None else Dropout(seed.data, threshold // 2, gain)


def add_attention(launch: Launch, job: Attend | AttendBackward) -> None:
    n = launch.plan.layout.typical_size
    items = ceil_div(ceil_div(n, job.height) * ceil_div(n, job.width) * job.heads.count, job.heads.units)
    add_by_graph(launch, _count_items, _attend_block if isinstance(job, Attend) else _attend_block_backward, job, items)


def add_gather(launch: Launch, job: Gather) -> None:
    launch.add(gather_incoming, ceil_div(job.rows.capacity * job.heads.count, job.heads.units), job)
