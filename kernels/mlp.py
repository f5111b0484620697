"""Linear, LayerNorm, GELU and Linear on a tile of rows, whose input is joined from up to four terms.

A hidden layer of one block stays in registers. A wider one goes block by block through the buffer that backward needs
anyway, and is read again while it is still in the cache.
"""

import triton
import triton.language as tl

from g2n2_ext.kernels.blocks import (
    apply_weight,
    gelu_and_slope,
    load,
    load_statistics,
    load_vector,
    project,
    real_count,
    store,
)


@triton.jit
def _diagonal_places(source_ptr, diagonal_ptr, skipped, first, count, ROWS: tl.constexpr):
    """Each row's node, and whether the row is that node's diagonal entry, as columns."""
    local = tl.arange(0, ROWS)
    real = local < count - first
    node = tl.load(source_ptr + skipped + first + local, mask=real, other=0)
    on = real & (tl.load(diagonal_ptr + node, mask=real, other=0) == skipped + first + local)
    return node.to(tl.int64)[:, None], on[:, None]


@triton.jit(do_not_specialize=["num_graphs", "num_rows"])
def mlp_kernel(
    rows_ptr, hadamard_ptr, product_ptr, on_diagonal_ptr, source_ptr, diagonal_ptr, first_weight_ptr, scale_ptr,
    shift_ptr, last_weight_ptr, hidden_ptr, statistics_ptr, out_ptr, ends_ptr, num_graphs, num_rows, stride,
    C: tl.constexpr, H: tl.constexpr, OUTS: tl.constexpr, JOINED: tl.constexpr, EPS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_O: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    first, count = tl.program_id(0) * ROWS, real_count(ends_ptr, num_graphs)
    local = tl.arange(0, ROWS)
    if on_diagonal_ptr is not None:
        node, on = _diagonal_places(source_ptr, diagonal_ptr, 0, first, count, ROWS)
    mean, squares = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    hidden = tl.zeros((ROWS, BLOCK_H), tl.float32)
    for start in range(0, H, BLOCK_H):
        h = start + tl.arange(0, BLOCK_H)
        hidden = tl.zeros((ROWS, BLOCK_H), tl.float32)
        hidden = project(
            hidden, rows_ptr, None, first, count, first_weight_ptr, h, C, H, JOINED, False, BLOCK_C, PRECISION
        )
        if hadamard_ptr is not None:
            hidden = project(
                hidden,
                hadamard_ptr,
                stride,
                first,
                count,
                first_weight_ptr + C,
                h,
                C,
                H,
                JOINED,
                False,
                BLOCK_C,
                PRECISION,
            )
        if product_ptr is not None:
            weight_ptr = first_weight_ptr + (JOINED - C)
            hidden = project(
                hidden, product_ptr, stride, first, count, weight_ptr, h, C, H, JOINED, False, BLOCK_C, PRECISION
            )
        if on_diagonal_ptr is not None:
            hidden += tl.load(on_diagonal_ptr + node * H + h[None, :], mask=on & (h < H)[None, :], other=0.0)
        if hidden_ptr is not None:
            store(hidden_ptr, None, first, num_rows, h, hidden, H)
        # Chan's update of the mean and the squared deviations, which a large mean does not spoil.
        width = tl.minimum(H - start, BLOCK_H)
        block_mean = tl.sum(hidden, 1) / width
        centred = tl.where((h < H)[None, :], hidden - block_mean[:, None], 0.0)
        shift, weight = block_mean - mean, width / (start + width)
        squares += tl.sum(centred * centred, 1) + shift * shift * (start * weight)
        mean += shift * weight
    inverse = tl.div_rn(1.0, tl.sqrt_rn(squares / H + EPS))
    if statistics_ptr is not None:
        places = 2 * (first.to(tl.int64) + local)
        tl.store(statistics_ptr + places, mean, mask=local < num_rows - first)
        tl.store(statistics_ptr + places + 1, inverse, mask=local < num_rows - first)

    if H > BLOCK_H:
        tl.debug_barrier()
    for out_start in range(0, OUTS, BLOCK_O):
        outs = out_start + tl.arange(0, BLOCK_O)
        acc = tl.zeros((ROWS, BLOCK_O), tl.float32)
        for start in range(0, H, BLOCK_H):
            h = start + tl.arange(0, BLOCK_H)
            block = load(hidden_ptr, None, first, count, h, H, ROWS) if H > BLOCK_H else hidden
            z = (block - mean[:, None]) * inverse[:, None] * load_vector(scale_ptr, h, H) + load_vector(shift_ptr, h, H)
            active = gelu_and_slope(z)[0].to(out_ptr.dtype.element_ty)
            acc = apply_weight(acc, active, last_weight_ptr, h, outs, H, OUTS, H, False, PRECISION)
        store(out_ptr, None, first, num_rows, outs, tl.where((local < count - first)[:, None], acc, 0.0), OUTS)


@triton.jit(do_not_specialize=["num_graphs", "skipped", "num_rows"])
def mlp_backward_kernel(
    grad_ptr, hidden_ptr, statistics_ptr, first_weight_ptr, scale_ptr, shift_ptr, last_weight_ptr, source_ptr,
    diagonal_ptr, grad_hidden_ptr, norm_sums_ptr, grad_rows_ptr, grad_hadamard_ptr, grad_product_ptr,
    grad_diagonal_ptr, ends_ptr, num_graphs, skipped, num_rows, stride, C: tl.constexpr, H: tl.constexpr,
    OUTS: tl.constexpr, JOINED: tl.constexpr, ROWS: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_H: tl.constexpr,
    BLOCK_O: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Takes `num_rows` rows; all tensors but the layout's start at row `skipped`. `norm_sums` is `[tiles, 2H]`."""
    first = tl.program_id(0) * ROWS
    count = tl.maximum(tl.minimum(real_count(ends_ptr, num_graphs) - skipped, num_rows), 0)
    mean, inverse = load_statistics(statistics_ptr, first, count, ROWS)
    grad_mean, grad_slope = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    normed, grad_normed = tl.zeros((ROWS, BLOCK_H), tl.float32), tl.zeros((ROWS, BLOCK_H), tl.float32)
    for start in range(0, H, BLOCK_H):
        h = start + tl.arange(0, BLOCK_H)
        grad_z = tl.zeros((ROWS, BLOCK_H), tl.float32)
        grad_z = project(grad_z, grad_ptr, None, first, count, last_weight_ptr, h, OUTS, H, H, True, BLOCK_O, PRECISION)
        normed = (load(hidden_ptr, None, first, count, h, H, ROWS) - mean) * inverse
        scale = load_vector(scale_ptr, h, H)
        grad_z *= gelu_and_slope(normed * scale + load_vector(shift_ptr, h, H))[1]
        sums_ptr = norm_sums_ptr + tl.program_id(0).to(tl.int64) * (2 * H) + h
        tl.store(sums_ptr, tl.sum(grad_z * normed, 0), mask=h < H)
        tl.store(sums_ptr + H, tl.sum(grad_z, 0), mask=h < H)
        grad_normed = grad_z * scale
        grad_mean += tl.sum(grad_normed, 1) / H
        grad_slope += tl.sum(grad_normed * normed, 1) / H
        if H > BLOCK_H:
            store(grad_hidden_ptr, None, first, count, h, grad_normed, H)

    if grad_diagonal_ptr is not None:
        node, on = _diagonal_places(source_ptr, diagonal_ptr, skipped, first, count, ROWS)
    if H > BLOCK_H:
        tl.debug_barrier()
    for out_start in range(0, C, BLOCK_C):
        outs = out_start + tl.arange(0, BLOCK_C)
        last = out_start + BLOCK_C >= C  # only the last pass may overwrite what every pass reads
        for_rows = tl.zeros((ROWS, BLOCK_C), tl.float32)
        for_hadamard = tl.zeros((ROWS, BLOCK_C), tl.float32)
        for_product = tl.zeros((ROWS, BLOCK_C), tl.float32)
        for start in range(0, H, BLOCK_H):
            h = start + tl.arange(0, BLOCK_H)
            if H > BLOCK_H:
                grad = load(grad_hidden_ptr, None, first, count, h, H, ROWS) - grad_mean[:, None]
                grad -= (load(hidden_ptr, None, first, count, h, H, ROWS) - mean) * inverse * grad_slope[:, None]
                tl.debug_barrier()
            else:
                grad = grad_normed - grad_mean[:, None] - normed * grad_slope[:, None]
            grad = (grad * inverse).to(grad_ptr.dtype.element_ty)
            store(grad_hidden_ptr, None, first, tl.where(last, count, 0), h, grad, H)
            if grad_diagonal_ptr is not None:
                tl.store(grad_diagonal_ptr + node * H + h[None, :], grad, mask=on & (h < H)[None, :])
            for_rows = apply_weight(for_rows, grad, first_weight_ptr, h, outs, H, C, JOINED, True, PRECISION)
            if grad_hadamard_ptr is not None:
                for_hadamard = apply_weight(
                    for_hadamard, grad, first_weight_ptr + C, h, outs, H, C, JOINED, True, PRECISION
                )
            if grad_product_ptr is not None:
                weight_ptr = first_weight_ptr + (JOINED - C)
                for_product = apply_weight(for_product, grad, weight_ptr, h, outs, H, C, JOINED, True, PRECISION)
        store(grad_rows_ptr, None, first, num_rows, outs, for_rows, C)
        if grad_hadamard_ptr is not None:
            store(grad_hadamard_ptr, stride, first, count, outs, for_hadamard, C)
        if grad_product_ptr is not None:
            store(grad_product_ptr, stride, first, count, outs, for_product, C)
