"""The linear maps in front of the update's MLP: L1 to L4 on pairs, and the diagonal term on nodes.

One launch serves both. Its first programs take tiles of nodes, and the rest tiles of pairs.
"""

import triton
import triton.language as tl

from g2n2_ext.kernels.blocks import apply_weight, load, project, real_count, store


@triton.jit
def _map_rows(
    in_ptr, weight_ptr, out_ptr, first, count, limit, INS: tl.constexpr, OUTS: tl.constexpr, ROW_LENGTH: tl.constexpr,
    BACKWARD: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    for start in range(0, OUTS, BLOCK):
        outs = start + tl.arange(0, BLOCK)
        acc = tl.zeros((ROWS, BLOCK), tl.float32)
        acc = project(
            acc, in_ptr, None, first, count, weight_ptr, outs, INS, OUTS, ROW_LENGTH, BACKWARD, STEP, PRECISION
        )
        store(out_ptr, None, first, limit, outs, acc, OUTS)


@triton.jit
def _projected(
    rows_ptr, weight_ptr, first, count, outs,
    C: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    acc = tl.zeros((ROWS, outs.shape[0]), tl.float32)
    return project(acc, rows_ptr, None, first, count, weight_ptr, outs, C, C, C, False, STEP, PRECISION)


@triton.jit(do_not_specialize=["num_graphs", "node_programs"])
def projection_kernel(
    rows_ptr, l1_ptr, l2_ptr, l3_ptr, l4_ptr, hadamard_ptr, left_ptr, right_ptr,
    x_ptr, lift_ptr, hidden_weight_ptr, lifted_ptr, on_diagonal_ptr, ptr_ptr, pair_ptr_ptr, num_graphs, node_programs,
    stride, C: tl.constexpr, D: tl.constexpr, F: tl.constexpr, H: tl.constexpr, JOINED: tl.constexpr,
    LIFTED_AT: tl.constexpr, ROWS: tl.constexpr, BLOCK_C: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Writes planes L1 ⊙ L2, L3 and L4; `lifted` = L5(x), `[N, F]`; and its share of the hidden layer, `[N, H]`."""
    if tl.program_id(0) < node_programs:
        if x_ptr is not None:
            node, nodes = tl.program_id(0) * ROWS, real_count(ptr_ptr, num_graphs)
            _map_rows(x_ptr, lift_ptr, lifted_ptr, node, nodes, nodes, D, F, D, False, ROWS, BLOCK_C, STEP, PRECISION)
            if on_diagonal_ptr is not None:
                tl.debug_barrier()
                _map_rows(
                    lifted_ptr, hidden_weight_ptr + LIFTED_AT, on_diagonal_ptr, node, nodes, nodes, F, H, JOINED,
                    False, ROWS, BLOCK_C, STEP, PRECISION,
                )  # fmt: skip
    else:
        first, count = (tl.program_id(0) - node_programs) * ROWS, real_count(pair_ptr_ptr, num_graphs)
        for start in range(0, C, BLOCK_C):
            outs = start + tl.arange(0, BLOCK_C)
            if hadamard_ptr is not None:
                hadamard = _projected(rows_ptr, l1_ptr, first, count, outs, C, ROWS, STEP, PRECISION)
                hadamard *= _projected(rows_ptr, l2_ptr, first, count, outs, C, ROWS, STEP, PRECISION)
                store(hadamard_ptr, stride, first, count, outs, hadamard, C)
            if left_ptr is not None:
                left = _projected(rows_ptr, l3_ptr, first, count, outs, C, ROWS, STEP, PRECISION)
                store(left_ptr, stride, first, count, outs, left, C)
                right = _projected(rows_ptr, l4_ptr, first, count, outs, C, ROWS, STEP, PRECISION)
                store(right_ptr, stride, first, count, outs, right, C)


@triton.jit(do_not_specialize=["num_graphs", "node_programs", "num_nodes"])
def projection_backward_kernel(
    rows_ptr, l1_ptr, l2_ptr, l3_ptr, l4_ptr, grad_hadamard_ptr, grad_left_ptr, grad_right_ptr, grad_1_ptr, grad_2_ptr,
    grad_rows_ptr, grad_diagonal_ptr, lift_ptr, hidden_weight_ptr, grad_lifted_ptr, grad_x_ptr, ptr_ptr, pair_ptr_ptr,
    num_graphs, node_programs, num_nodes, stride, C: tl.constexpr, D: tl.constexpr, F: tl.constexpr, H: tl.constexpr,
    JOINED: tl.constexpr, LIFTED_AT: tl.constexpr, ROWS: tl.constexpr, BLOCK_C: tl.constexpr, STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """Adds to `grad_rows`, and writes the gradients of x, of L5(x), and of L1(rows) and L2(rows) as planes."""
    if tl.program_id(0) < node_programs:
        if grad_x_ptr is not None:
            node, nodes = tl.program_id(0) * ROWS, real_count(ptr_ptr, num_graphs)
            _map_rows(
                grad_diagonal_ptr, hidden_weight_ptr + LIFTED_AT, grad_lifted_ptr, node, nodes, nodes, H, F, JOINED,
                True, ROWS, BLOCK_C, STEP, PRECISION,
            )  # fmt: skip
            tl.debug_barrier()
            _map_rows(
                grad_lifted_ptr,
                lift_ptr,
                grad_x_ptr,
                node,
                nodes,
                num_nodes,
                F,
                D,
                D,
                True,
                ROWS,
                BLOCK_C,
                STEP,
                PRECISION,
            )
    else:
        first, count = (tl.program_id(0) - node_programs) * ROWS, real_count(pair_ptr_ptr, num_graphs)
        dtype: tl.constexpr = rows_ptr.dtype.element_ty
        for start in range(0, C, BLOCK_C):
            outs = start + tl.arange(0, BLOCK_C)
            acc = tl.zeros((ROWS, BLOCK_C), tl.float32)
            if grad_hadamard_ptr is not None:
                for inner in range(0, C, STEP):
                    ins = inner + tl.arange(0, STEP)
                    grad = load(grad_hadamard_ptr, stride, first, count, ins, C, ROWS)
                    kept = tl.where(start == 0, count, 0)  # every block of outputs computes these; the first stores
                    grad_1 = (grad * _projected(rows_ptr, l2_ptr, first, count, ins, C, ROWS, STEP, PRECISION)).to(
                        dtype
                    )
                    store(grad_1_ptr, stride, first, kept, ins, grad_1, C)
                    acc = apply_weight(acc, grad_1, l1_ptr, ins, outs, C, C, C, True, PRECISION)
                    grad_2 = (grad * _projected(rows_ptr, l1_ptr, first, count, ins, C, ROWS, STEP, PRECISION)).to(
                        dtype
                    )
                    store(grad_2_ptr, stride, first, kept, ins, grad_2, C)
                    acc = apply_weight(acc, grad_2, l2_ptr, ins, outs, C, C, C, True, PRECISION)
            if grad_left_ptr is not None:
                acc = project(acc, grad_left_ptr, stride, first, count, l3_ptr, outs, C, C, C, True, STEP, PRECISION)
                acc = project(acc, grad_right_ptr, stride, first, count, l4_ptr, outs, C, C, C, True, STEP, PRECISION)
            acc += load(grad_rows_ptr, None, first, count, outs, C, ROWS)
            store(grad_rows_ptr, None, first, count, outs, acc, C)
