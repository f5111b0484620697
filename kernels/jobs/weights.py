"""Weights on their way to the tensor cores.

A resident weight is loaded and split once by each program, and stays in shared memory. A streamed one is first
prepared by a job of its own: split, shuffled, and stored tile by tile, so that it can be copied there as it is.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from g2n2_ext.kernels.jobs.arithmetic import INTERPRETED, PIECES, split
from g2n2_ext.kernels.jobs.matrices import in_column_order
from g2n2_ext.kernels.launching.plan import Launch
from g2n2_ext.kernels.launching.symbols import Pointer, Symbol, ceil_div


class Axis(NamedTuple):
    """Index k lies at `k * step`, or with groups at `k // group * group_step + k % group * step`."""

    length: int
    step: int
    group: int = 0
    group_step: int = 0


class Weight(NamedTuple):
    """The right factor of a linear map, `[ins, outs]`."""

    data: Pointer
    ins: Axis
    outs: Axis

    @staticmethod
    def of(weight: Symbol, first: int = 0, inputs: int | None = None) -> "Weight":
        """From `nn.Linear`'s `[outs, ins]`, or some of its columns. A vector counts as one column."""
        outputs, joined = (*weight.shape, 1)[:2]
        return Weight(weight.data.at(first), Axis(inputs or joined, 1), Axis(outputs, joined))

    @property
    def backward(self) -> "Weight":
        return Weight(self.data, self.outs, self.ins)


class Prepared(NamedTuple):
    """A weight as tiles of `[step, block]`, ordered by block of columns, then by step, then by piece."""

    data: Pointer
    steps: int
    pieces: int


class Prepare(NamedTuple):
    weight: Weight
    prepared: Prepared
    step: int
    block: int
    precision: str
    keeps_infinity: bool


@triton.jit
def offsets(axis, index):
    if axis.group == 0:
        return index * axis.step
    else:
        return index // axis.group * axis.group_step + index % axis.group * axis.step


@triton.jit
def load_weight(
    weight,
    first_in,
    first_out,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
    KEEP_INFINITY: tl.constexpr,
):
    """The pieces of `[STEP, BLOCK]`, with both axes in `column_order`."""
    ins, outs = first_in + tl.arange(0, STEP)[:, None], first_out + tl.arange(0, BLOCK)[None, :]
    inside = (ins < weight.ins.length) & (outs < weight.outs.length)
    tile = tl.load(weight.data + (offsets(weight.ins, ins) + offsets(weight.outs, outs)), mask=inside, other=0.0)
    return split(in_column_order(tile, True, True), PRECISION, KEEP_INFINITY)


@triton.jit
def _tile_places(prepared, tile, STEP: tl.constexpr, BLOCK: tl.constexpr):
    start = prepared.data + tl.cast(tile, tl.int64) * (prepared.pieces * STEP * BLOCK)
    return start + (tl.arange(0, STEP)[:, None] + tl.arange(0, BLOCK)[None, :] * STEP)


@triton.jit
def load_prepared(prepared, step, block, STEP: tl.constexpr, BLOCK: tl.constexpr):
    at, pieces = _tile_places(prepared, block * prepared.steps + step, STEP, BLOCK), ()
    for piece in tl.static_range(prepared.pieces):
        pieces += (tl.load(at + piece * STEP * BLOCK),)
    return pieces


@triton.jit
def prepare(program, programs, job):
    step, block = program % job.prepared.steps, program // job.prepared.steps
    pieces = load_weight(
        job.weight, step * job.step, block * job.block, job.step, job.block, job.precision, job.keeps_infinity
    )
    at = _tile_places(job.prepared, program, job.step, job.block)
    for piece in tl.static_range(len(pieces)):
        tl.store(at + piece * job.step * job.block, pieces[piece])


def add_prepare(user: Launch, weight: Weight, step: int, block: int) -> Prepared:
    """Prepare a weight for the launch `user`, in an earlier one."""
    precision = user.plan.precision
    steps, pieces = ceil_div(weight.ins.length, step), PIECES[precision]
    dtype = torch.float16 if precision == "float16" else torch.float32 if INTERPRETED else torch.bfloat16
    tiles = steps * ceil_div(weight.outs.length, block)
    prepared = Prepared(user.plan.allocate(tiles * pieces * step * block, dtype), steps, pieces)
    user.plan.first_launch(before=user).add(
        prepare, tiles, Prepare(weight, prepared, step, block, precision, user.plan.keeps_infinity)
    )
    return prepared
