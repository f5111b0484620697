"""Products of pair features with node features. `mixed` is `[N, C, D]`, a matrix per node."""

import triton
import triton.language as tl
from torch import Tensor

from g2n2_ext.kernels import tiles
from g2n2_ext.kernels.blocks import dot, load, locate, real_count, store, zero_spare_rows
from g2n2_ext.kernels.products import graph_arguments
from g2n2_ext.kernels.weights import project
from g2n2_ext.layout import PairLayout


@triton.jit(do_not_specialize=["num_graphs"])
def _matvec_kernel(
    pairs_ptr, x_ptr, mixed_ptr, batch_ptr, ptr_ptr, pair_ptr_ptr, num_graphs, C: tl.constexpr, D: tl.constexpr,
    STEP: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_D: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    node = tl.program_id(0)
    local, n, first_node, first_pair = locate(node, batch_ptr, ptr_ptr, pair_ptr_ptr, num_graphs)
    first_c = tl.program_id(1) * BLOCK_C
    d = tl.program_id(2) * BLOCK_D + tl.arange(0, BLOCK_D)
    row = first_pair + local * n
    acc = tl.zeros((BLOCK_C, BLOCK_D), tl.float32)
    for j in range(0, n, STEP):
        pairs = load(pairs_ptr, None, row + j, row + n, first_c + tl.arange(0, BLOCK_C), C, STEP)
        x = load(x_ptr, None, first_node + j, first_node + n, d, D, STEP)
        acc = dot(tl.trans(pairs), x, acc, PRECISION)
    store(mixed_ptr + node.to(tl.int64) * (C * D), None, first_c, C, d, acc, D)


@triton.jit(do_not_specialize=["num_graphs", "num_pairs"])
def _grad_pairs_kernel(
    mixed_ptr, x_ptr, added_ptr, out_ptr, batch_ptr, ptr_ptr, pair_ptr_ptr, num_graphs, num_pairs,
    C: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, BLOCK_C: tl.constexpr, STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    node = tl.program_id(0)
    local, n, first_node, first_pair = locate(node, batch_ptr, ptr_ptr, pair_ptr_ptr, num_graphs)
    c = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    row = first_pair + local * n
    own_ptr = mixed_ptr + node.to(tl.int64) * (C * D)
    for j in range(0, n, ROWS):
        acc = tl.zeros((ROWS, BLOCK_C), tl.float32)
        acc = project(acc, x_ptr, None, first_node + j, first_node + n, own_ptr, c, D, C, D, 0, False, STEP, PRECISION)
        if added_ptr is not None:
            acc += load(added_ptr, None, row + j, row + n, c, C, ROWS)
        store(out_ptr, None, row + j, row + n, c, acc, C)
    zero_spare_rows(out_ptr, real_count(pair_ptr_ptr, num_graphs), num_pairs, C)


@triton.jit(do_not_specialize=["num_graphs", "num_nodes"])
def _grad_x_kernel(
    mixed_ptr, pairs_ptr, out_ptr, batch_ptr, ptr_ptr, pair_ptr_ptr, num_graphs, num_nodes,
    C: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr, BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """One product per graph, `[n, (i, c)]` by `[(i, c), D]`. A graph's first programs each take a tile of nodes."""
    local, n, first_node, first_pair = locate(tl.program_id(0), batch_ptr, ptr_ptr, pair_ptr_ptr, num_graphs)
    if local < tl.cdiv(n, ROWS):
        d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
        j = (local * ROWS + tl.arange(0, ROWS))[:, None]
        acc = tl.zeros((ROWS, BLOCK_D), tl.float32)
        for start in range(0, n * C, STEP):
            k = (start + tl.arange(0, STEP))[None, :]
            places = (first_pair + (k // C * n + j)) * C + k % C
            pairs = tl.load(pairs_ptr + places, mask=(j < n) & (k < n * C), other=0.0)
            mixed = load(mixed_ptr, None, first_node * C + start, (first_node + n) * C, d, D, STEP)
            acc = dot(pairs, mixed, acc, PRECISION)
        store(out_ptr, None, first_node + local * ROWS, first_node + n, d, acc, D)
    zero_spare_rows(out_ptr, real_count(ptr_ptr, num_graphs), num_nodes, D)


def matvec(pairs: Tensor, x: Tensor, layout: PairLayout) -> Tensor:
    channels, (num_nodes, width) = pairs.shape[1], x.shape
    mixed = x.new_empty(num_nodes, channels, width)
    if num_nodes:
        chosen = tiles.matvec(channels, width, tiles.precision(x.dtype))
        grid = num_nodes, tiles.ceil_div(channels, chosen["BLOCK_C"]), tiles.ceil_div(width, chosen["BLOCK_D"])
        _matvec_kernel[grid](pairs, x, mixed, *graph_arguments(layout), channels, width, **chosen)
    return mixed


def matvec_grad_pairs(grad: Tensor, x: Tensor, layout: PairLayout, added: Tensor | None = None) -> Tensor:
    num_nodes, channels, width = grad.shape
    out = x.new_empty(layout.num_pairs, channels)
    if num_nodes:
        chosen = tiles.grad_pairs(channels, width, tiles.precision(x.dtype))
        _grad_pairs_kernel[num_nodes, tiles.ceil_div(channels, chosen["BLOCK_C"])](
            grad, x, added, out, *graph_arguments(layout), layout.num_pairs, channels, width, **chosen
        )
    return out


def matvec_grad_x(grad: Tensor, pairs: Tensor, layout: PairLayout) -> Tensor:
    num_nodes, channels, width = grad.shape
    out = grad.new_empty(num_nodes, width)
    if num_nodes:
        chosen = tiles.grad_x(channels, width, tiles.precision(grad.dtype))
        _grad_x_kernel[num_nodes, tiles.ceil_div(width, chosen["BLOCK_D"])](
            grad, pairs, out, *graph_arguments(layout), num_nodes, channels, width, **chosen
        )
    return out


def aggregate(pairs: Tensor, x: Tensor, weight: Tensor, layout: PairLayout) -> Tensor:
    # The sum over (c, d) is long and has only N rows; cuBLAS splits it among programs.
    return matvec(pairs, x, layout).flatten(1).mm(weight.flatten(0, 1).to(x.dtype))


def aggregate_backward(
    grad: Tensor, grad_pairs: Tensor | None, pairs: Tensor, x: Tensor, weight: Tensor, layout: PairLayout
) -> tuple[Tensor, Tensor, Tensor]:
    grad_weight = matvec(pairs, x, layout).flatten(1).T.mm(layout.mask_nodes(grad)).view(weight.shape)
    grad_mixed = grad.mm(weight.flatten(0, 1).T.to(x.dtype)).view(x.shape[0], *weight.shape[:2])
    return (
        matvec_grad_pairs(grad_mixed, x, layout, grad_pairs),
        matvec_grad_x(grad_mixed, pairs, layout),
        grad_weight.to(weight.dtype),
    )
