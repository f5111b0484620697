"""Weights on their way to the tensor cores.

At full float32 accuracy each operand is split in two. A kernel that splits a weight itself does so again for every
tile of rows, so large launches first `prepare` their weights: split once, and stored in both orientations.
"""

from collections.abc import Sequence
from itertools import accumulate

import triton
import triton.language as tl
from torch import Tensor

from g2n2_ext.kernels import tiles
from g2n2_ext.kernels.blocks import dot, dot_split, load, split

BLOCK = tl.constexpr(1024)


@triton.jit
def apply_weight(
    acc, tile, weight_ptr, ins, outs, INS: tl.constexpr, OUTS: tl.constexpr,
    ROW_LENGTH: tl.constexpr, COLUMN: tl.constexpr, BACKWARD: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """acc + tile W[outs, COLUMN + ins]ᵀ, or acc + tile W[ins, COLUMN + outs] going backward."""
    mask = (ins < INS)[:, None] & (outs < OUTS)[None, :]
    places = COLUMN + ins[:, None] + outs[None, :] * ROW_LENGTH
    if PRECISION == "prepared":
        size: tl.constexpr = (INS if BACKWARD else OUTS) * ROW_LENGTH
        if BACKWARD:
            places = 2 * size + ins[:, None] + (COLUMN + outs[None, :]) * INS
        high = tl.load(weight_ptr + places, mask=mask, other=0.0)
        acc = dot_split(tile, high, tl.load(weight_ptr + size + places, mask=mask, other=0.0), acc)
    elif BACKWARD:
        weight = tl.load(weight_ptr + COLUMN + outs[:, None] + ins[None, :] * ROW_LENGTH, tl.trans(mask), other=0.0)
        acc = dot(tile, tl.trans(weight).to(tile.dtype), acc, PRECISION)
    else:
        acc = dot(tile, tl.load(weight_ptr + places, mask=mask, other=0.0).to(tile.dtype), acc, PRECISION)
    return acc


@triton.jit
def project(
    acc, ptr, stride, first, count, weight_ptr, outs, INS: tl.constexpr, OUTS: tl.constexpr, ROW_LENGTH: tl.constexpr,
    COLUMN: tl.constexpr, BACKWARD: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """`apply_weight` over all the columns of a stored matrix."""
    for start in range(0, INS, STEP):
        ins = start + tl.arange(0, STEP)
        tile = load(ptr, stride, first, count, ins, INS, acc.shape[0])
        acc = apply_weight(acc, tile, weight_ptr, ins, outs, INS, OUTS, ROW_LENGTH, COLUMN, BACKWARD, PRECISION)
    return acc


@triton.jit
def _prepare_kernel(weights, outs, HEIGHTS: tl.constexpr, WIDTHS: tl.constexpr, FIRST_PROGRAMS: tl.constexpr):
    for k in tl.static_range(len(weights)):
        if (tl.program_id(0) >= FIRST_PROGRAMS[k]) & (tl.program_id(0) < FIRST_PROGRAMS[k + 1]):
            size = HEIGHTS[k] * WIDTHS[k]
            places = (tl.program_id(0) - FIRST_PROGRAMS[k]) * BLOCK + tl.arange(0, BLOCK)
            for transposed in tl.static_range(2):
                source = places % HEIGHTS[k] * WIDTHS[k] + places // HEIGHTS[k] if transposed else places
                high, low = split(tl.load(weights[k] + source, mask=places < size, other=0.0))
                tl.store(outs[k] + 2 * transposed * size + places, high, mask=places < size)
                tl.store(outs[k] + (2 * transposed + 1) * size + places, low, mask=places < size)


def prepare(weights: Sequence[Tensor | None], rows: Tensor) -> tuple[list[Tensor | None], str]:
    """The weights as kernels on these rows should get them, and the `PRECISION` to go with them.

    A prepared matrix is `[4, ·]`: its high and its low part, then those of its transpose. Vectors stay as they are.
    """
    precision = tiles.precision(rows.dtype)
    if precision != "split" or not tiles.repays_preparing(rows):
        return list(weights), precision
    matrices = {k: weight for k, weight in enumerate(weights) if weight is not None and weight.dim() == 2}
    outs = {k: weight.new_empty(4, weight.numel()) for k, weight in matrices.items()}
    heights, widths = zip(*(weight.shape for weight in matrices.values()), strict=True)
    programs = tuple(accumulate((tiles.ceil_div(out.shape[1], BLOCK.value) for out in outs.values()), initial=0))
    _prepare_kernel[(programs[-1],)]((*matrices.values(),), (*outs.values(),), heights, widths, programs)
    return [outs.get(k, weight) for k, weight in enumerate(weights)], "prepared"
