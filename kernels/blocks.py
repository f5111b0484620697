"""Device functions that the kernels share.

A matrix with a row per pair or node is stored in one of two ways. Row-major, `[R, W]`, has `stride=None`. Planar,
`[W, stride]`, makes each channel of a graph one contiguous n×n matrix, which is what tensor cores multiply. Planes
are written up to the next multiple of 16 rows, with zeros, so that their loads vectorise.
"""

import triton
import triton.language as tl


@triton.jit
def _places(stride, first, count, columns, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    local = tl.arange(0, ROWS)
    if stride is None:
        offsets = first.to(tl.int64) * WIDTH + (local[:, None] * WIDTH + columns[None, :])
        inside = local < count - first
    else:
        offsets = columns[None, :].to(tl.int64) * stride + (first + local[:, None])
        inside = local < ((count - first + 15) >> 4) * 16
    return offsets, inside[:, None] & (columns < WIDTH)[None, :]


@triton.jit
def load(ptr, stride, first, count, columns, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    """`[ROWS, len(columns)]` from row `first`, with zeros from row `count` and from column `WIDTH`."""
    offsets, mask = _places(stride, first, count, columns, WIDTH, ROWS)
    return tl.load(ptr + offsets, mask=mask, other=0.0)


@triton.jit
def store(ptr, stride, first, count, columns, tile, WIDTH: tl.constexpr):
    offsets, mask = _places(stride, first, count, columns, WIDTH, tile.shape[0])
    tl.store(ptr + offsets, tile.to(ptr.dtype.element_ty), mask=mask)


@triton.jit
def load_vector(ptr, columns, WIDTH: tl.constexpr):
    return tl.load(ptr + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)[None, :]


@triton.jit
def split(values):
    """float32 as its nearest TF32 value and the rest."""
    high = ((values.to(tl.uint32, bitcast=True) + 0x1000) & 0xFFFFE000).to(tl.float32, bitcast=True)
    return high, values - high


@triton.jit
def dot_split(a, b_high, b_low, acc):
    """acc + a b to float32 accuracy, from three TF32 products.

    Tensor cores round their sums toward zero, so `acc` is added outside them; inside, errors were up to 5× larger.
    """
    a_high, a_low = split(a)
    small = tl.dot(a_high, b_low, tl.dot(a_low, b_high, input_precision="tf32"), input_precision="tf32")
    return acc + tl.dot(a_high, b_high, small, input_precision="tf32")


@triton.jit
def dot(a, b, acc, PRECISION: tl.constexpr):
    if PRECISION == "split":
        b_high, b_low = split(b)
        acc = dot_split(a, b_high, b_low, acc)
    else:
        acc = tl.dot(a, b, acc, input_precision=PRECISION)
    return acc


@triton.jit
def gelu_and_slope(z):
    """Exact GELU and its derivative. Abramowitz and Stegun's erf (7.1.26, error 1.5e-7) shares their exponential."""
    t = 1.0 / (1.0 + 0.2316418883 * tl.abs(z))
    bell = tl.exp2(z * z * -0.7213475204)
    tail = ((((0.5307027145 * t - 0.7265760135) * t + 0.7107068705) * t - 0.142248368) * t + 0.127414796) * t * bell
    cdf = tl.where(z > 0, 1.0 - tail, tail)
    return z * cdf, cdf + z * bell * 0.3989422804


@triton.jit
def load_statistics(ptr, first, count, ROWS: tl.constexpr):
    """LayerNorm's mean and inverse deviation of each row, as columns."""
    rows = first.to(tl.int64) + tl.arange(0, ROWS)
    mean = tl.load(ptr + 2 * rows, mask=rows < count, other=0.0)
    return mean[:, None], tl.load(ptr + 2 * rows + 1, mask=rows < count, other=0.0)[:, None]


@triton.jit
def real_count(ends_ptr, num_graphs):
    """The number of real nodes or pairs, from a layout's `ptr` or `pair_ptr`."""
    return tl.load(ends_ptr + num_graphs).to(tl.int32)


@triton.jit
def locate(node, batch_ptr, ptr_ptr, pair_ptr_ptr, num_graphs):
    """A node's place in its graph, and the graph's size, first node and first pair. A spare node's size is 0."""
    graph = tl.load(batch_ptr + node)
    first_node = tl.load(ptr_ptr + graph)
    size = tl.where(node < real_count(ptr_ptr, num_graphs), tl.load(ptr_ptr + graph + 1) - first_node, 0)
    return (node - first_node).to(tl.int32), size.to(tl.int32), first_node, tl.load(pair_ptr_ptr + graph)


@triton.jit
def zero_spare_rows(ptr, count, num_rows, WIDTH: tl.constexpr):
    """Rows `count` to `num_rows` of a row-major matrix, shared among the programs of grid axis 0."""
    if tl.program_id(1) == 0:
        end = num_rows.to(tl.int64) * WIDTH
        step = tl.num_programs(0).to(tl.int64) * 256
        for start in range(count.to(tl.int64) * WIDTH + tl.program_id(0).to(tl.int64) * 256, end, step):
            places = start + tl.arange(0, 256)
            tl.store(ptr + places, 0.0, mask=places < end)
