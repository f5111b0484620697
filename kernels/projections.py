"""The linear maps in front of the update's MLP: L1 to L4 on pairs, and the diagonal term on nodes.

One launch serves both. Its first programs take tiles of nodes, and the rest tiles of pairs.
"""

import triton
import triton.language as tl

from g2n2_ext.kernels.blocks import load, real_count, store
from g2n2_ext.kernels.weights import apply_weight, project


@triton.jit
def _map_rows(
    in_ptr, weight_ptr, out_ptr, first, count, limit, INS: tl.constexpr, OUTS: tl.constexpr, ROW_LENGTH: tl.constexpr,
    COLUMN: tl.constexpr, BACKWARD: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    for start in range(0, OUTS, BLOCK):
        outs = start + tl.arange(0, BLOCK)
        acc = tl.zeros((ROWS, BLOCK), tl.float32)
        acc = project(
            acc, in_ptr, None, first, count, weight_ptr, outs, INS, OUTS, ROW_LENGTH, COLUMN, BACKWARD, STEP, PRECISION
        )
        store(out_ptr, None, first, limit, outs, acc, OUTS)


@triton.jit
def _projected(
    rows_ptr, weight_ptr, first, count, outs,
    C: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    acc = tl.zeros((ROWS, outs.shape[0]), tl.float32)
    return project(acc, rows_ptr, None, first, count, weight_ptr, outs, C, C, C, 0, False, STEP, PRECISION)


@triton.jit(do_not_specialize=["num_graphs", "node_programs"])
def projection_kernel(
    rows_ptr, l1_ptr, l2_ptr, l3_ptr, l4_ptr, hadamard_ptr, factors_ptr, x_ptr, lift_ptr, hidden_weight_ptr, lifted_ptr,
    on_diagonal_ptr, ptr_ptr, pair_ptr_ptr, num_graphs, node_programs, stride,
    C: tl.constexpr, D: tl.constexpr, F: tl.constexpr, H: tl.constexpr, JOINED: tl.constexpr, LIFTED_AT: tl.constexpr,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, BLOCK_C: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Writes the planes of L1 ⊙ L2, and of L3 then L4; L5(x), `[N, F]`; and its share of the hidden layer, `[N, H]`."""
    if tl.program_id(0) < node_programs:
        if x_ptr is not None:
            node, nodes = tl.program_id(0) * ROWS, real_count(ptr_ptr, num_graphs)
            _map_rows(
                x_ptr, lift_ptr, lifted_ptr, node, nodes, nodes, D, F, D, 0, False, ROWS, BLOCK_C, STEP, PRECISION
            )
            if on_diagonal_ptr is not None:
                tl.debug_barrier()
                _map_rows(
                    lifted_ptr, hidden_weight_ptr, on_diagonal_ptr, node, nodes, nodes, F, H, JOINED, LIFTED_AT,
                    False, ROWS, BLOCK_C, STEP, PRECISION,
                )  # fmt: skip
    else:
        first, count = (tl.program_id(0) - node_programs) * ROWS, real_count(pair_ptr_ptr, num_graphs)
        for start in range(0, C, BLOCK_C):
            outs = start + tl.arange(0, BLOCK_C)
            if l1_ptr is not None:
                hadamard = _projected(rows_ptr, l1_ptr, first, count, outs, C, ROWS, STEP, PRECISION)
                hadamard *= _projected(rows_ptr, l2_ptr, first, count, outs, C, ROWS, STEP, PRECISION)
                store(hadamard_ptr, stride, first, count, outs, hadamard, C)
            if l3_ptr is not None:
                left = _projected(rows_ptr, l3_ptr, first, count, outs, C, ROWS, STEP, PRECISION)
                store(factors_ptr, stride, first, count, outs, left, C)
                right = _projected(rows_ptr, l4_ptr, first, count, outs, C, ROWS, STEP, PRECISION)
                store(factors_ptr + stride.to(tl.int64) * C, stride, first, count, outs, right, C)


@triton.jit(do_not_specialize=["num_graphs", "node_programs", "num_nodes"])
def projection_backward_kernel(
    rows_ptr, l1_ptr, l2_ptr, l3_ptr, l4_ptr, grad_hadamard_ptr, grads_ptr, grad_rows_ptr, grad_diagonal_ptr, lift_ptr,
    hidden_weight_ptr, grad_lifted_ptr, grad_x_ptr, ptr_ptr, pair_ptr_ptr, num_graphs, node_programs, num_nodes, stride,
    C: tl.constexpr, D: tl.constexpr, F: tl.constexpr, H: tl.constexpr, JOINED: tl.constexpr, LIFTED_AT: tl.constexpr,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, BLOCK_C: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Adds to `grad_rows`, and writes the gradients of x and of L5(x).

    `grads` holds the planes of the gradients of L1(rows) to L4(rows). The first two are written, the others read.
    """
    if tl.program_id(0) < node_programs:
        if grad_x_ptr is not None:
            node, nodes = tl.program_id(0) * ROWS, real_count(ptr_ptr, num_graphs)
            _map_rows(
                grad_diagonal_ptr, hidden_weight_ptr, grad_lifted_ptr, node, nodes, nodes, H, F, JOINED, LIFTED_AT,
                True, ROWS, BLOCK_C, STEP, PRECISION,
            )  # fmt: skip
            tl.debug_barrier()
            _map_rows(
                grad_lifted_ptr, lift_ptr, grad_x_ptr, node, nodes, num_nodes, F, D, D, 0,
                True, ROWS, BLOCK_C, STEP, PRECISION,
            )  # fmt: skip
    else:
        first, count = (tl.program_id(0) - node_programs) * ROWS, real_count(pair_ptr_ptr, num_graphs)
        term = stride.to(tl.int64) * C
        for start in range(0, C, BLOCK_C):
            outs = start + tl.arange(0, BLOCK_C)
            acc = tl.zeros((ROWS, BLOCK_C), tl.float32)
            if l1_ptr is not None:
                kept = tl.where(start == 0, count, 0)  # every block of outputs computes these; the first stores
                for inner in range(0, C, STEP):
                    ins = inner + tl.arange(0, STEP)
                    grad = load(grad_hadamard_ptr, stride, first, count, ins, C, ROWS)
                    for_1 = grad * _projected(rows_ptr, l2_ptr, first, count, ins, C, ROWS, STEP, PRECISION)
                    store(grads_ptr, stride, first, kept, ins, for_1, C)
                    acc = apply_weight(acc, for_1.to(grad.dtype), l1_ptr, ins, outs, C, C, C, 0, True, PRECISION)
                    for_2 = grad * _projected(rows_ptr, l1_ptr, first, count, ins, C, ROWS, STEP, PRECISION)
                    store(grads_ptr + term, stride, first, kept, ins, for_2, C)
                    acc = apply_weight(acc, for_2.to(grad.dtype), l2_ptr, ins, outs, C, C, C, 0, True, PRECISION)
            if l3_ptr is not None:
                for_3_ptr, for_4_ptr = grads_ptr + 2 * term, grads_ptr + 3 * term
                acc = project(acc, for_3_ptr, stride, first, count, l3_ptr, outs, C, C, C, 0, True, STEP, PRECISION)
                acc = project(acc, for_4_ptr, stride, first, count, l4_ptr, outs, C, C, C, 0, True, STEP, PRECISION)
            acc += load(grad_rows_ptr, None, first, count, outs, C, ROWS)
            store(grad_rows_ptr, None, first, count, outs, acc, C)
