"""A linear map on pairs, with its bias and ReLU."""

import triton
import triton.language as tl
from torch import Tensor

from g2n2_ext.kernels import tiles
from g2n2_ext.kernels.blocks import load, load_vector, real_count, store
from g2n2_ext.kernels.weight_gradients import WeightGradients
from g2n2_ext.kernels.weights import apply_weight, prepare, project
from g2n2_ext.layout import PairLayout


@triton.jit
def _own_tile(OUTS: tl.constexpr, ROWS: tl.constexpr, BLOCK_O: tl.constexpr):
    """This program's first row and first column. Programs that read the same rows run together."""
    across: tl.constexpr = (OUTS + BLOCK_O - 1) // BLOCK_O
    return tl.program_id(0) // across * ROWS, tl.program_id(0) % across * BLOCK_O


@triton.jit(do_not_specialize=["num_graphs", "num_rows"])
def _linear_kernel(
    first_ptr, second_ptr, weight_ptr, bias_ptr, out_ptr, ends_ptr, num_graphs, num_rows,
    FIRST: tl.constexpr, JOINED: tl.constexpr, OUTS: tl.constexpr, RELU: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, BLOCK_O: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    row, column = _own_tile(OUTS, ROWS, BLOCK_O)
    outs, count = column + tl.arange(0, BLOCK_O), real_count(ends_ptr, num_graphs)
    acc = tl.zeros((ROWS, BLOCK_O), tl.float32)
    acc = project(acc, first_ptr, None, row, count, weight_ptr, outs, FIRST, OUTS, JOINED, 0, False, STEP, PRECISION)
    if second_ptr is not None:
        acc = project(
            acc, second_ptr, None, row, count, weight_ptr, outs, JOINED - FIRST, OUTS, JOINED, FIRST, False, STEP,
            PRECISION,
        )  # fmt: skip
    acc += load_vector(bias_ptr, outs, OUTS)
    if RELU:
        acc = tl.where(acc < 0, 0.0, acc)
    store(out_ptr, None, row, num_rows, outs, tl.where((tl.arange(0, ROWS) < count - row)[:, None], acc, 0.0), OUTS)


@triton.jit(do_not_specialize=["num_graphs", "num_rows"])
def _linear_backward_kernel(
    grad_ptr, activated_ptr, weight_ptr, gated_ptr, out_ptr, ends_ptr, num_graphs, num_rows,
    INS: tl.constexpr, JOINED: tl.constexpr, COLUMN: tl.constexpr, OUTS: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, BLOCK_O: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The gradient of the input that owns `OUTS` columns of the weight, and `gated`, the gradient before the ReLU."""
    row, column = _own_tile(OUTS, ROWS, BLOCK_O)
    outs, count = column + tl.arange(0, BLOCK_O), real_count(ends_ptr, num_graphs)
    acc = tl.zeros((ROWS, BLOCK_O), tl.float32)
    for start in range(0, INS, STEP):
        ins = start + tl.arange(0, STEP)
        grad = load(grad_ptr, None, row, count, ins, INS, ROWS)
        if activated_ptr is not None:
            grad = tl.where(load(activated_ptr, None, row, count, ins, INS, ROWS) <= 0, tl.zeros_like(grad), grad)
            store(gated_ptr, None, row, tl.where(column == 0, count, 0), ins, grad, INS)
        acc = apply_weight(acc, grad, weight_ptr, ins, outs, INS, OUTS, JOINED, COLUMN, True, PRECISION)
    store(out_ptr, None, row, num_rows, outs, acc, OUTS)


def _launch(rows: Tensor, inputs: int, outputs: int, precision: str) -> tuple[tuple[int], tiles.Tiles]:
    chosen: tiles.Tiles = tiles.linear(inputs, outputs, precision) | {"PRECISION": precision}
    return (tiles.ceil_div(rows.shape[0], chosen["ROWS"]) * tiles.ceil_div(outputs, chosen["BLOCK_O"]),), chosen


def linear(
    first: Tensor, second: Tensor | None, weight: Tensor, bias: Tensor, layout: PairLayout, relu: bool
) -> Tensor:
    weight = weight.flatten(1)
    (num_rows, width), (outputs, joined) = first.shape, weight.shape
    out = first.new_empty(num_rows, outputs)
    if num_rows:
        (prepared,), precision = prepare([weight], first)
        grid, chosen = _launch(first, joined, outputs, precision)
        _linear_kernel[grid](
            first, second, prepared, bias, out, layout.pair_ptr, layout.num_graphs, num_rows, width, joined, outputs,
            relu, **chosen,
        )  # fmt: skip
    return out


def linear_backward(
    grad: Tensor, first: Tensor, second: Tensor | None, weight: Tensor, activated: Tensor | None, layout: PairLayout
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    shape, weight = weight.shape, weight.flatten(1)
    (num_rows, width), (outputs, joined) = first.shape, weight.shape
    grad_first, grad_second = first.new_empty(first.shape), None if second is None else second.new_empty(second.shape)
    if not num_rows:
        return grad_first, grad_second, weight.new_zeros(shape), weight.new_zeros(outputs)
    sums = WeightGradients({"weight": weight, "bias": weight[:, 0]}, first, layout.num_graphs, (outputs, width))
    ((prepared,), precision), rights = prepare([weight], first), []
    for rows, out, column in ((first, grad_first, 0), (second, grad_second, width)):
        if rows is not None:
            gated = grad if activated is None else grad.new_empty(grad.shape)
            grid, chosen = _launch(rows, outputs, rows.shape[1], precision)
            _linear_backward_kernel[grid](
                grad, activated, prepared, gated, out, layout.pair_ptr, layout.num_graphs, num_rows, outputs, joined,
                column, rows.shape[1], **chosen,
            )  # fmt: skip
            grad, activated = gated, None
            rights.append((rows, sums.into("weight", rows.shape[1], column)))
    sums.add(layout.pair_ptr, grad, rights, column_sums="bias")
    found = sums.finish()
    return grad_first, grad_second, found["weight"].view(shape), found["bias"]
