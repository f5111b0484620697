"""Linear, LayerNorm, GELU and Linear on a tile of rows, whose input is joined from up to four terms.

A hidden layer of one block stays in registers. A wider one goes block by block through the buffer that backward needs
anyway, and is read again while it is still in the cache.
"""

import triton
import triton.language as tl

from g2n2_ext.kernels.blocks import gelu_and_slope, load, load_statistics, load_vector, real_count, store
from g2n2_ext.kernels.weights import apply_weight, project


@triton.jit
def _diagonal_places(source_ptr, diagonal_ptr, skipped, first, count, ROWS: tl.constexpr):
    """Each row's node, and whether the row is that node's diagonal entry, as columns."""
    local = tl.arange(0, ROWS)
    real = local < count - first
    node = tl.load(source_ptr + skipped + first + local, mask=real, other=0)
    on = real & (tl.load(diagonal_ptr + node, mask=real, other=0) == skipped + first + local)
    return node.to(tl.int64)[:, None], on[:, None]


@triton.jit(do_not_specialize=["num_graphs", "num_rows", "kept_rows"])
def mlp_kernel(
    rows_ptr, hadamard_ptr, product_ptr, on_diagonal_ptr, source_ptr, diagonal_ptr, w1_ptr, scale_ptr, shift_ptr,
    w2_ptr, hidden_ptr, statistics_ptr, out_ptr, ends_ptr, num_graphs, num_rows, kept_rows, stride, EPS: tl.constexpr,
    C: tl.constexpr, H: tl.constexpr, OUTS: tl.constexpr, JOINED: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_O: tl.constexpr,
):  # fmt: skip
    """`kept_rows` is 0 in inference. As a run-time value it leaves one kernel, and so one rounding, for both."""
    first, count = tl.program_id(0) * ROWS, real_count(ends_ptr, num_graphs)
    local = tl.arange(0, ROWS)
    if on_diagonal_ptr is not None:
        node, on = _diagonal_places(source_ptr, diagonal_ptr, 0, first, count, ROWS)
    mean, squares = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    acc = tl.zeros((ROWS, BLOCK_H), tl.float32)
    for start in range(0, H, BLOCK_H):
        h = start + tl.arange(0, BLOCK_H)
        acc = tl.zeros((ROWS, BLOCK_H), tl.float32)
        acc = project(acc, rows_ptr, None, first, count, w1_ptr, h, C, H, JOINED, 0, False, STEP, PRECISION)
        if hadamard_ptr is not None:
            acc = project(acc, hadamard_ptr, stride, first, count, w1_ptr, h, C, H, JOINED, C, False, STEP, PRECISION)
        if product_ptr is not None:
            acc = project(
                acc, product_ptr, stride, first, count, w1_ptr, h, C, H, JOINED, JOINED - C, False, STEP, PRECISION
            )
        if on_diagonal_ptr is not None:
            acc += tl.load(on_diagonal_ptr + node * H + h[None, :], mask=on & (h < H)[None, :], other=0.0)
        store(hidden_ptr, None, first, num_rows if H > BLOCK_H else kept_rows, h, acc, H)
        # Chan's update of the mean and the squared deviations, which a large mean does not spoil.
        width = tl.minimum(H - start, BLOCK_H)
        block_mean = tl.sum(acc, 1) / width
        centred = tl.where((h < H)[None, :], acc - block_mean[:, None], 0.0)
        shift, weight = block_mean - mean, width / (start + width)
        squares += tl.sum(centred * centred, 1) + shift * shift * (start * weight)
        mean += shift * weight
    inverse = tl.div_rn(1.0, tl.sqrt_rn(squares / H + EPS))
    places = 2 * (first.to(tl.int64) + local)
    tl.store(statistics_ptr + places, mean, mask=local < kept_rows - first)
    tl.store(statistics_ptr + places + 1, inverse, mask=local < kept_rows - first)

    if H > BLOCK_H:
        tl.debug_barrier()
    STEP_H: tl.constexpr = STEP if H > BLOCK_H else BLOCK_H
    for out_start in range(0, OUTS, BLOCK_O):
        outs = out_start + tl.arange(0, BLOCK_O)
        out = tl.zeros((ROWS, BLOCK_O), tl.float32)
        for start in range(0, H, STEP_H):
            h = start + tl.arange(0, STEP_H)
            hidden = load(hidden_ptr, None, first, count, h, H, ROWS) if H > BLOCK_H else acc
            normed = (hidden - mean[:, None]) * inverse[:, None]
            active = gelu_and_slope(normed * load_vector(scale_ptr, h, H) + load_vector(shift_ptr, h, H))[0]
            out = apply_weight(
                out, active.to(out_ptr.dtype.element_ty), w2_ptr, h, outs, H, OUTS, H, 0, False, PRECISION
            )
        store(out_ptr, None, first, num_rows, outs, tl.where((local < count - first)[:, None], out, 0.0), OUTS)


@triton.jit(do_not_specialize=["num_graphs", "skipped", "num_rows"])
def mlp_backward_kernel(
    grad_ptr, hidden_ptr, statistics_ptr, w1_ptr, scale_ptr, shift_ptr, w2_ptr, source_ptr, diagonal_ptr,
    grad_hidden_ptr, norm_sums_ptr, grad_rows_ptr, grad_hadamard_ptr, grad_product_ptr, grad_diagonal_ptr, ends_ptr,
    num_graphs, skipped, num_rows, stride,
    C: tl.constexpr, H: tl.constexpr, OUTS: tl.constexpr, JOINED: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, STEP_O: tl.constexpr, BLOCK_H: tl.constexpr, STEP_H: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Takes `num_rows` rows; all tensors but the layout's start at row `skipped`. `norm_sums` is `[tiles, 2H]`."""
    first = tl.program_id(0) * ROWS
    count = tl.maximum(tl.minimum(real_count(ends_ptr, num_graphs) - skipped, num_rows), 0)
    mean, inverse = load_statistics(statistics_ptr, first, count, ROWS)

    # Back through the last map and GELU, collecting the two means that LayerNorm's gradient needs.
    grad_mean, grad_slope = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    normed, grad = tl.zeros((ROWS, BLOCK_H), tl.float32), tl.zeros((ROWS, BLOCK_H), tl.float32)
    for start in range(0, H, BLOCK_H):
        h = start + tl.arange(0, BLOCK_H)
        grad = tl.zeros((ROWS, BLOCK_H), tl.float32)
        grad = project(grad, grad_ptr, None, first, count, w2_ptr, h, OUTS, H, H, 0, True, STEP_O, PRECISION)
        normed = (load(hidden_ptr, None, first, count, h, H, ROWS) - mean) * inverse
        scale = load_vector(scale_ptr, h, H)
        grad *= gelu_and_slope(normed * scale + load_vector(shift_ptr, h, H))[1]
        sums_ptr = norm_sums_ptr + tl.program_id(0).to(tl.int64) * (2 * H) + h
        tl.store(sums_ptr, tl.sum(grad * normed, 0), mask=h < H)
        tl.store(sums_ptr + H, tl.sum(grad, 0), mask=h < H)
        grad *= scale
        grad_mean += tl.sum(grad, 1) / H
        grad_slope += tl.sum(grad * normed, 1) / H
        if H > BLOCK_H:
            store(grad_hidden_ptr, None, first, count, h, grad, H)

    # Back through LayerNorm, in place.
    if grad_diagonal_ptr is not None:
        node, on = _diagonal_places(source_ptr, diagonal_ptr, skipped, first, count, ROWS)
    tl.debug_barrier()
    for start in range(0, H, BLOCK_H):
        h = start + tl.arange(0, BLOCK_H)
        if H > BLOCK_H:
            change = (load(hidden_ptr, None, first, count, h, H, ROWS) - mean) * inverse * grad_slope[:, None]
            change = load(grad_hidden_ptr, None, first, count, h, H, ROWS) - change
        else:
            change = grad - normed * grad_slope[:, None]
        change = ((change - grad_mean[:, None]) * inverse).to(grad_ptr.dtype.element_ty)
        store(grad_hidden_ptr, None, first, count, h, change, H)
        if grad_diagonal_ptr is not None:
            tl.store(grad_diagonal_ptr + node * H + h[None, :], change, mask=on & (h < H)[None, :])
    tl.debug_barrier()

    # Back through the first map, to each term.
    for out_start in range(0, C, BLOCK_C):
        outs = out_start + tl.arange(0, BLOCK_C)
        for_rows = tl.zeros((ROWS, BLOCK_C), tl.float32)
        for_hadamard = tl.zeros((ROWS, BLOCK_C), tl.float32)
        for_product = tl.zeros((ROWS, BLOCK_C), tl.float32)
        for start in range(0, H, STEP_H):
            h = start + tl.arange(0, STEP_H)
            tile = load(grad_hidden_ptr, None, first, count, h, H, ROWS)
            for_rows = apply_weight(for_rows, tile, w1_ptr, h, outs, H, C, JOINED, 0, True, PRECISION)
            if grad_hadamard_ptr is not None:
                for_hadamard = apply_weight(for_hadamard, tile, w1_ptr, h, outs, H, C, JOINED, C, True, PRECISION)
            if grad_product_ptr is not None:
                for_product = apply_weight(
                    for_product, tile, w1_ptr, h, outs, H, C, JOINED, JOINED - C, True, PRECISION
                )
        store(grad_rows_ptr, None, first, num_rows, outs, for_rows, C)
        if grad_hadamard_ptr is not None:
            store(grad_hadamard_ptr, stride, first, count, outs, for_hadamard, C)
        if grad_product_ptr is not None:
            store(grad_product_ptr, stride, first, count, outs, for_product, C)
