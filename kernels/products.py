"""The channel-wise n×n product.

The grid has a program per node, and a graph's programs share its tiles, so a ragged batch needs no schedule.
"""

import triton
import triton.language as tl
from torch import Tensor

from g2n2_ext.kernels import tiles
from g2n2_ext.kernels.blocks import dot, locate, real_count, zero_spare_rows
from g2n2_ext.layout import PairLayout

ROW_MAJOR_UP_TO = 64  # nodes; larger graphs repay the copies to planes and back


@triton.jit
def _load_block(ptr, rows, height, columns, width, n):
    """Loaded with the contiguous axis first. The other way, Triton's pipeline stages it with 32-way bank conflicts."""
    inside = (columns < width)[:, None] & (rows < height)[None, :]
    return tl.trans(tl.load(ptr + (columns[:, None] + rows[None, :] * n), mask=inside, other=0.0))


@triton.jit
def _multiply_planes(
    a_ptr, b_ptr, out_ptr, batch_ptr, ptr_ptr, pair_ptr_ptr, num_graphs, stride, CHANNELS: tl.constexpr,
    TRANSPOSE_A: tl.constexpr, TRANSPOSE_B: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    local, n, _, first_pair = locate(tl.program_id(0), batch_ptr, ptr_ptr, pair_ptr_ptr, num_graphs)
    across, k = tl.cdiv(n, TILE), tl.arange(0, STEP)
    for item in range(local + n * tl.program_id(1), across * across * CHANNELS, tl.maximum(n, 1) * tl.num_programs(1)):
        plane = (item // (across * across)).to(tl.int64) * stride + first_pair
        i, j = item // across % across * TILE + tl.arange(0, TILE), item % across * TILE + tl.arange(0, TILE)
        acc = tl.zeros((TILE, TILE), tl.float32)
        for start in range(0, n, STEP):
            if TRANSPOSE_A:
                a = tl.trans(_load_block(a_ptr + plane + start * n, k, n - start, i, n, n))
            else:
                a = _load_block(a_ptr + plane + start, i, n, k, n - start, n)
            if TRANSPOSE_B:
                b = tl.trans(_load_block(b_ptr + plane + start, j, n, k, n - start, n))
            else:
                b = _load_block(b_ptr + plane + start * n, k, n - start, j, n, n)
            acc = dot(a, b, acc, PRECISION)
        inside = (i < n)[:, None] & (j < n)[None, :]
        tl.store(out_ptr + plane + (i[:, None] * n + j[None, :]), acc.to(out_ptr.dtype.element_ty), mask=inside)

    if tl.program_id(1) == 0:
        for channel in range(tl.program_id(0), CHANNELS, tl.num_programs(0)):
            for spare in range(real_count(pair_ptr_ptr, num_graphs), stride, 128):
                rows = spare + tl.arange(0, 128)
                tl.store(out_ptr + tl.cast(channel, tl.int64) * stride + rows, 0.0, mask=rows < stride)


@triton.jit(do_not_specialize=["num_graphs"])
def _planar_kernel(
    factors_ptr, out_ptr, batch_ptr, ptr_ptr, pair_ptr_ptr, num_graphs, stride, CHANNELS: tl.constexpr,
    TRANSPOSE_A: tl.constexpr, TRANSPOSE_B: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    _multiply_planes(
        factors_ptr, factors_ptr + stride.to(tl.int64) * CHANNELS, out_ptr, batch_ptr, ptr_ptr, pair_ptr_ptr,
        num_graphs, stride, CHANNELS, TRANSPOSE_A, TRANSPOSE_B, TILE, STEP, PRECISION,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_graphs"])
def _planar_backward_kernel(
    grad_ptr, planes_ptr, batch_ptr, ptr_ptr, pair_ptr_ptr, num_graphs, stride,
    CHANNELS: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    term = stride.to(tl.int64) * CHANNELS
    if tl.program_id(2) == 0:
        _multiply_planes(
            grad_ptr, planes_ptr + term, planes_ptr + 2 * term, batch_ptr, ptr_ptr, pair_ptr_ptr, num_graphs, stride,
            CHANNELS, False, True, TILE, STEP, PRECISION,
        )  # fmt: skip
    else:
        _multiply_planes(
            planes_ptr, grad_ptr, planes_ptr + 3 * term, batch_ptr, ptr_ptr, pair_ptr_ptr, num_graphs, stride,
            CHANNELS, True, False, TILE, STEP, PRECISION,
        )  # fmt: skip


@triton.jit(do_not_specialize=["num_graphs", "num_pairs"])
def _row_major_kernel(
    a_ptr, b_ptr, out_ptr, batch_ptr, ptr_ptr, pair_ptr_ptr, num_graphs, num_pairs, CHANNELS: tl.constexpr,
    TRANSPOSE_A: tl.constexpr, TRANSPOSE_B: tl.constexpr, TILE: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Without tensor cores: lanes run along the channels, and each holds a block of (i, j) in registers."""
    local, n, _, first_pair = locate(tl.program_id(0), batch_ptr, ptr_ptr, pair_ptr_ptr, num_graphs)
    c = (tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C))[None, None, :]
    across = tl.cdiv(n, TILE)
    for item in range(local, across * across, tl.maximum(n, 1)):
        i = (item // across * TILE + tl.arange(0, TILE))[:, None, None]
        j = (item % across * TILE + tl.arange(0, TILE))[None, :, None]
        a_at = a_ptr + (first_pair + (i if TRANSPOSE_A else i * n)) * CHANNELS + c
        b_at = b_ptr + (first_pair + (j * n if TRANSPOSE_B else j)) * CHANNELS + c
        acc = tl.zeros((TILE, TILE, BLOCK_C), tl.float32)
        for _k in range(n):
            a = tl.load(a_at, mask=(i < n) & (c < CHANNELS), other=0.0)
            b = tl.load(b_at, mask=(j < n) & (c < CHANNELS), other=0.0)
            acc += a.to(tl.float32) * b.to(tl.float32)
            a_at += n * CHANNELS if TRANSPOSE_A else CHANNELS
            b_at += CHANNELS if TRANSPOSE_B else n * CHANNELS
        out_at = out_ptr + (first_pair + (i * n + j)) * CHANNELS + c
        tl.store(out_at, acc.to(out_ptr.dtype.element_ty), mask=(i < n) & (j < n) & (c < CHANNELS))
    zero_spare_rows(out_ptr, real_count(pair_ptr_ptr, num_graphs), num_pairs, CHANNELS)


def graph_arguments(layout: PairLayout) -> tuple[Tensor, Tensor, Tensor, int]:
    """What `locate` reads."""
    return layout.batch, layout.ptr, layout.pair_ptr, layout.num_graphs


def typical_size(layout: PairLayout) -> int:
    """The size of the average node's graph."""
    return layout.num_pairs // layout.num_nodes


def _planar_launch(product: Tensor, layout: PairLayout) -> tuple[int, tiles.Tiles]:
    """Programs per node, so that each has about one tile, and the tiles."""
    size = typical_size(layout)
    chosen = tiles.planar(size, tiles.precision(product.dtype))
    work = tiles.ceil_div(size, chosen["TILE"]) ** 2 * product.shape[0]
    return min(max(1, work // max(size, 1)), 1024), chosen


def planar_matmul(factors: Tensor, out: Tensor, layout: PairLayout, transposes: tuple[bool, bool]) -> None:
    """`factors` holds the planes of the left factor, then those of the right."""
    (share, chosen), (channels, stride) = _planar_launch(out, layout), out.shape
    _planar_kernel[layout.num_nodes, share](
        factors, out, *graph_arguments(layout), stride, channels, *transposes, **chosen
    )


def planar_matmul_backward(grad: Tensor, planes: Tensor, layout: PairLayout) -> None:
    """`planes` holds the two factors, then room for their gradients."""
    (share, chosen), (channels, stride) = _planar_launch(grad, layout), grad.shape
    _planar_backward_kernel[layout.num_nodes, share, 2](
        grad, planes, *graph_arguments(layout), stride, channels, **chosen
    )


def matmul(a: Tensor, b: Tensor, layout: PairLayout, transpose_a: bool, transpose_b: bool) -> Tensor:
    num_pairs, channels = a.shape
    if not num_pairs:
        return a.new_empty(a.shape)
    if typical_size(layout) > ROW_MAJOR_UP_TO:
        factors, product = (a.new_empty(terms * channels, tiles.plane_stride(a)) for terms in (2, 1))
        factors[:channels, :num_pairs], factors[channels:, :num_pairs] = a.T, b.T
        planar_matmul(factors, product, layout, (transpose_a, transpose_b))
        return a.new_empty(a.shape).copy_(product[:, :num_pairs].T)
    out, chosen = a.new_empty(a.shape), tiles.row_major(channels)
    _row_major_kernel[layout.num_nodes, tiles.ceil_div(channels, chosen["BLOCK_C"])](
        a, b, out, *graph_arguments(layout), num_pairs, channels, transpose_a, transpose_b, **chosen
    )
    return out
