"""Sums over all rows, which is what the gradient of a weight is.

Many sums share one launch. Each program adds up a run of rows into a buffer of its own, and a last kernel adds the
buffers in a fixed order, so there are no atomics.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from g2n2_ext.kernels import tiles
from g2n2_ext.kernels.blocks import dot, gelu_and_slope, load, load_statistics, load_vector, real_count

MIN_RUN = 128  # rows; shorter runs spend their time on the buffers
BUFFER_FLOATS = 2**24


class Right(NamedTuple):
    """A second factor. Element (l, r) of its product goes to `place + l * left_step + r * right_step`."""

    width: int
    planar: bool
    place: int
    left_step: int
    right_step: int


# Triton takes only flat tuples as constants, so a job's shape is a record in one: its first and its end tile, left's
# width, the place of left's column sums or -1, its group, three times a `Right`, and whether left is planar.
RECORD = tl.constexpr(21)


@triton.jit
def _load(ptr, PLANAR: tl.constexpr, stride, first, count, columns, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    if PLANAR:
        return load(ptr, stride, first, count, columns, WIDTH, ROWS)
    else:
        return load(ptr, None, first, count, columns, WIDTH, ROWS)


@triton.jit
def _add_product(
    acc, left, rights, stride, first, count, columns,
    SHAPES: tl.constexpr, AT: tl.constexpr, WHICH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    if len(rights) > WHICH:
        own: tl.constexpr = AT + 5 * WHICH + 5
        right = _load(rights[WHICH], SHAPES[own + 1], stride, first, count, columns, SHAPES[own], left.shape[0])
        acc = dot(tl.trans(left), right, acc, PRECISION)
    return acc


@triton.jit
def _deposit(buffer_ptr, places, mask, value, add):
    tl.store(buffer_ptr + places, value + tl.load(buffer_ptr + places, mask=mask & add, other=0.0), mask=mask)


@triton.jit
def _deposit_product(buffer_ptr, lefts, rights, acc, add, SHAPES: tl.constexpr, AT: tl.constexpr, WHICH: tl.constexpr):
    own: tl.constexpr = AT + 5 * WHICH + 5
    if SHAPES[own] > 0:
        places = SHAPES[own + 2] + lefts[:, None] * SHAPES[own + 3] + rights[None, :] * SHAPES[own + 4]
        _deposit(buffer_ptr, places, (lefts < SHAPES[AT + 2])[:, None] & (rights < SHAPES[own])[None, :], acc, add)


@triton.jit
def _run_job(
    job, buffer_ptr, num_graphs, skipped, limit, stride, SHAPES: tl.constexpr, AT: tl.constexpr,
    ROWS: tl.constexpr, BLOCK_L: tl.constexpr, BLOCK_R: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """`job` is (the layout's ends, left, the rights, LayerNorm's tensors or nothing)."""
    width: tl.constexpr = SHAPES[AT + 2]
    down: tl.constexpr = (width + BLOCK_L - 1) // BLOCK_L
    tile = tl.program_id(0) - SHAPES[AT]
    lefts = tile % down * BLOCK_L + tl.arange(0, BLOCK_L)
    rights = tile // down * BLOCK_R + tl.arange(0, BLOCK_R)
    count = tl.cdiv(tl.maximum(tl.minimum(real_count(job[0], num_graphs) - skipped, limit), 0), SHAPES[AT + 4])
    run = tl.cdiv(tl.cdiv(count, tl.num_programs(1)), ROWS)  # in tiles
    acc0 = tl.zeros((BLOCK_L, BLOCK_R), tl.float32)
    acc1 = tl.zeros((BLOCK_L, BLOCK_R), tl.float32)
    acc2 = tl.zeros((BLOCK_L, BLOCK_R), tl.float32)
    total = tl.zeros((ROWS, BLOCK_L), tl.float32)
    for step in range(tl.program_id(1) * run, tl.minimum((tl.program_id(1) + 1) * run, tl.cdiv(count, ROWS))):
        first = tl.cast(step, tl.int32) * ROWS
        left = _load(job[1], SHAPES[AT + 20], stride, first, count, lefts, width, ROWS)
        if len(job[3]) > 0:
            mean, inverse = load_statistics(job[3][0], first, count, ROWS)
            z = (left - mean) * inverse * load_vector(job[3][1], lefts, width) + load_vector(job[3][2], lefts, width)
            left = gelu_and_slope(z)[0].to(left.dtype)
        if SHAPES[AT + 3] >= 0:
            total += left
        acc0 = _add_product(acc0, left, job[2], stride, first, count, rights, SHAPES, AT, 0, PRECISION)
        acc1 = _add_product(acc1, left, job[2], stride, first, count, rights, SHAPES, AT, 1, PRECISION)
        acc2 = _add_product(acc2, left, job[2], stride, first, count, rights, SHAPES, AT, 2, PRECISION)
    if SHAPES[AT + 3] >= 0:
        _deposit(buffer_ptr, SHAPES[AT + 3] + lefts, (lefts < width) & (tile < down), tl.sum(total, 0), skipped > 0)
    _deposit_product(buffer_ptr, lefts, rights, acc0, skipped > 0, SHAPES, AT, 0)
    _deposit_product(buffer_ptr, lefts, rights, acc1, skipped > 0, SHAPES, AT, 1)
    _deposit_product(buffer_ptr, lefts, rights, acc2, skipped > 0, SHAPES, AT, 2)


@triton.jit(do_not_specialize=["num_graphs", "skipped", "limit"])
def _sums_kernel(
    jobs, buffers_ptr, num_graphs, skipped, limit, stride, SHAPES: tl.constexpr, SIZE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK_L: tl.constexpr, BLOCK_R: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Grid axis 0 has the tiles of all jobs, so that programs which read the same rows run together."""
    buffer_ptr = buffers_ptr + tl.program_id(1).to(tl.int64) * SIZE
    for k in tl.static_range(len(jobs)):
        if (tl.program_id(0) >= SHAPES[k * RECORD]) & (tl.program_id(0) < SHAPES[k * RECORD + 1]):
            _run_job(
                jobs[k], buffer_ptr, num_graphs, skipped, limit, stride, SHAPES, k * RECORD, ROWS, BLOCK_L, BLOCK_R,
                PRECISION,
            )  # fmt: skip


@triton.jit(do_not_specialize=["runs"])
def _finish_kernel(
    buffers_ptr, outs, runs, PLACES: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, runs, ROWS):
        acc += load(buffers_ptr, None, tl.cast(first, tl.int32), runs, columns, SIZE, ROWS)
    total = tl.sum(acc, 0)
    for k in tl.static_range(len(outs)):
        mask = (columns >= PLACES[k]) & (columns < PLACES[k + 1])
        tl.store(outs[k] + (columns - PLACES[k]), total.to(outs[k].dtype.element_ty), mask=mask)


class WeightGradients:
    """Collects the sums that make the gradients of some weights. Queue with `add`, `launch`, and at last `finish`."""

    def __init__(self, weights: dict[str, Tensor], rows: Tensor, num_graphs: int, widths: tuple[int, int]) -> None:
        """`widths` are those of the main job's left and right factor."""
        self.weights, self.num_graphs = weights, num_graphs
        self.ends = tuple(accumulate((weight.numel() for weight in weights.values()), initial=0))
        self.place = dict(zip(weights, self.ends, strict=False))
        self.stride = tiles.plane_stride(rows)
        self.tiles = dict(tiles.sums(rows.shape[0], *widths, tiles.precision(rows.dtype)))
        size = tiles.ceil_div(self.ends[-1], 16) * 16
        warps = self.tiles.pop("WARPS_PER_SM") * tiles.multiprocessors(rows.device)
        enough = tiles.ceil_div(warps, self._tiles_of(*widths) * self.tiles["num_warps"])
        runs = max(1, min(enough, rows.shape[0] // MIN_RUN, BUFFER_FLOATS // size))
        self.buffers = rows.new_empty(runs, size, dtype=torch.float32)
        self._jobs: list[tuple] = []
        self._shapes: list[int] = []

    def _tiles_of(self, left: int, right: int) -> int:
        return tiles.ceil_div(left, self.tiles["BLOCK_L"]) * tiles.ceil_div(right, self.tiles["BLOCK_R"])

    def into(self, name: str, width: int, column: int = 0, planar: bool = False, transposed: bool = False) -> Right:
        """A product's place: a weight's columns from `column`, with left's columns as its rows, or transposed."""
        steps = self.weights[name].shape[1], 1
        return Right(width, planar, self.place[name] + column, *(steps[::-1] if transposed else steps))

    def add(
        self,
        ends: Tensor,
        left: Tensor,
        rights: Sequence[tuple[Tensor, Right]],
        planar: bool = False,
        activation: tuple[Tensor | None, ...] = (),
        column_sums: str | None = None,
        group: int = 1,
    ) -> None:
        """Queue leftᵀ right for up to three rights, over the real rows that `ends`, a `ptr` or `pair_ptr`, gives.

        `activation` (statistics, scale, shift) first puts left through LayerNorm and GELU. Left's column sums go to
        the weight named by `column_sums`, and run on into the next. A row of left stands for `group` rows.
        """
        width, first = left.shape[0 if planar else 1], self._shapes[1 - RECORD.value] if self._jobs else 0
        end = first + self._tiles_of(width, max((right.width for _, right in rights), default=1))
        self._shapes += first, end, width, -1 if column_sums is None else self.place[column_sums], group
        self._shapes += [value for _, right in rights for value in right] + [0] * 5 * (3 - len(rights)) + [planar]
        self._jobs.append((ends, left, tuple(tensor for tensor, _ in rights), activation))

    def launch(self, skipped: int = 0, limit: int = 2**31 - 1) -> None:
        """Run the queue on at most `limit` rows. Its tensors start at row `skipped`; later rows add to earlier ones."""
        jobs, shapes, (runs, size) = tuple(self._jobs), tuple(self._shapes), self.buffers.shape
        self._jobs, self._shapes = [], []
        _sums_kernel[shapes[1 - RECORD.value], runs](
            jobs, self.buffers, self.num_graphs, skipped, limit, self.stride, shapes, size, **self.tiles
        )

    def finish(self) -> dict[str, Tensor]:
        if self._jobs:
            self.launch()
        found = {name: weight.new_empty(weight.shape) for name, weight in self.weights.items()}
        runs, size = self.buffers.shape
        block = tiles.finish_block()
        _finish_kernel[(tiles.ceil_div(size, block),)](
            self.buffers, (*found.values(),), runs, self.ends, size, 64, block
        )
        return found
