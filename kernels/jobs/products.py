"""Matrix products within each graph of a ragged batch.

The host knows no graph's size, so it cannot list the tiles. Instead each node stands for `SLOTS` slots, a program takes
a run of slots, and a graph spreads its tiles evenly over its own slots. Larger graphs thus get more programs.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from g2n2_ext.kernels.jobs.arithmetic import dot, split
from g2n2_ext.kernels.jobs.matrices import Matrix
from g2n2_ext.kernels.launching.plan import Launch
from g2n2_ext.kernels.launching.symbols import Pointer, Size, ceil_div, larger, power_of_two

SLOTS = tl.constexpr(64)


class Graphs(NamedTuple):
    """A layout's tensors."""

    ptr: Pointer
    pair_ptr: Pointer
    batch: Pointer
    real_nodes: Pointer


class Extent(NamedTuple):
    """A length or a step in a graph of n nodes: `per_node * n + fixed`."""

    per_node: int = 0
    fixed: int = 0


class GraphAxis(NamedTuple):
    """Index k lies at `k * step`, or with groups at `k // group * step + k % group`."""

    step: Extent
    group: int = 0


class GraphMatrix(NamedTuple):
    """A matrix for each graph and channel. Graph g's starts at `pair_ptr[g] * per_pair + ptr[g] * per_node`."""

    data: Pointer
    down: GraphAxis
    across: GraphAxis
    per_pair: int = 0
    per_node: int = 0
    channel_step: int | Size = 0

    @property
    def transposed(self) -> "GraphMatrix":
        return self._replace(down=self.across, across=self.down)


class Product(NamedTuple):
    """out = left right, `[height, depth]` by `[depth, width]`, for each of `channels`."""

    left: GraphMatrix
    right: GraphMatrix
    out: GraphMatrix
    height: Extent
    depth: Extent
    width: Extent
    channels: int = 1
    splits_depth: bool = False  # each channel takes a share of the depth, so that the results are partial sums
    added: GraphMatrix | None = None
    gate: GraphMatrix | None = None  # the output of a ReLU, whose gradient this is


class Tiled(NamedTuple):
    product: Product
    height: int
    step: int
    width: int
    of_planes: bool
    precision: str
    keeps_infinity: bool


class SmallProduct(NamedTuple):
    left: Matrix
    right: Matrix
    out: Matrix
    gate: Matrix | None
    transpose_left: bool
    transpose_right: bool
    tile: int
    step: int  # terms of the sum that are loaded at once
    threads: int


class ByGraph(NamedTuple):
    """A job made of items.

    `count(n, work)` is their number in a graph, and `run(item, n, first_node, first_pair, work)` does one.
    """

    count: Any
    run: Any
    work: Any
    graphs: Graphs
    span: Size  # slots for each program


@triton.jit
def by_graph(program, programs, job):
    start = program.to(tl.int64) * job.span
    end = tl.minimum(start + job.span, tl.load(job.graphs.real_nodes) * SLOTS)
    first_graph = tl.load(job.graphs.batch + start // SLOTS).to(tl.int32)
    last_graph = tl.load(job.graphs.batch + (end - 1) // SLOTS, mask=start < end, other=-1).to(tl.int32)
    for graph in tl.range(first_graph, last_graph + 1, num_stages=1, disable_licm=True):
        first_node, first_pair = tl.load(job.graphs.ptr + graph), tl.load(job.graphs.pair_ptr + graph)
        n = (tl.load(job.graphs.ptr + graph + 1) - first_node).to(tl.int32)
        items, slots = tl.maximum(job.count(n, job.work), 1), tl.maximum(n, 1) * SLOTS
        per_slot, apart = tl.cdiv(items, slots), tl.maximum(slots // items, 1)
        low = tl.maximum(start - first_node * SLOTS, 0).to(tl.int32)
        high = tl.minimum(end - first_node * SLOTS, n * SLOTS).to(tl.int32)
        last_item = tl.minimum(tl.cdiv(high * per_slot, apart), items) - 1
        for item in tl.range(tl.cdiv(low * per_slot, apart), last_item + 1, num_stages=1, disable_licm=True):
            job.run(item, n, first_node, first_pair, job.work)


def graphs_of(launch: Launch) -> Graphs:
    layout = launch.plan.layout
    return Graphs(layout.ptr, layout.pair_ptr, layout.batch, layout.real_nodes)


def add_by_graph(launch: Launch, count: Any, run: Any, work: Any, typical_items: Size) -> None:
    """`typical_items` is the count for the size of the average node's graph. A program gets about one item of those."""
    layout = launch.plan.layout
    spread = 1 if launch.plan.size_class.pairs == "many" else 2  # an idle GPU waits for any program that has two items
    span = larger(1, layout.typical_size * (SLOTS.value // spread) // typical_items)
    programs = ceil_div(layout.num_nodes * SLOTS.value, span)
    launch.add(by_graph, programs, ByGraph(count, run, work, graphs_of(launch), span))


@triton.jit
def _extent(extent, n):
    return extent.per_node * n + extent.fixed


@triton.jit
def _offsets(axis, index, n):
    if axis.group == 0:
        return index * _extent(axis.step, n)
    else:
        return (index // axis.group).to(tl.int64) * _extent(axis.step, n) + index % axis.group


@triton.jit
def _tile(matrix, origin, first_row, rows, first_column, columns):
    """Addresses. `origin` is (n, the graph's first node, its first pair, the channel)."""
    n, first_node, first_pair, channel = origin
    at = matrix.data + first_pair * matrix.per_pair + first_node * matrix.per_node + channel * matrix.channel_step
    if matrix.down.group == 0 and matrix.across.group == 0:  # then only the tile's corner needs 64 bits
        at += _offsets(matrix.down, tl.cast(first_row, tl.int64), n) + _offsets(
            matrix.across, tl.cast(first_column, tl.int64), n
        )
        return at + (_offsets(matrix.down, rows, n) + _offsets(matrix.across, columns, n))
    else:
        rows, columns = (first_row + rows).to(tl.int64), (first_column + columns).to(tl.int64)
        return at + _offsets(matrix.down, rows, n) + _offsets(matrix.across, columns, n)


@triton.jit
def _load_elements(matrix, origin, first_row, rows, height, first_column, columns, width):
    inside = (rows < height - first_row) & (columns < width - first_column)
    return tl.load(_tile(matrix, origin, first_row, rows, first_column, columns), inside, 0.0)


@triton.jit
def _load_factor(job, matrix, origin, row, height, column, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The lines of a plane are unaligned, so a thread loads single elements: two from each of eight neighbouring lines.

    Triton then lays shared memory out across the lines, and the eight go there as one vector.
    """
    if job.of_planes:
        BY_ROWS: tl.constexpr = matrix.across.step.per_node == 0
        LINES: tl.constexpr = ROWS if BY_ROWS else COLUMNS
        LENGTH: tl.constexpr = COLUMNS if BY_ROWS else ROWS
        LANES: tl.constexpr = min(32, LENGTH // 2)
        element = tl.arange(0, ROWS * COLUMNS)
        turn, group = element // (ROWS * COLUMNS // 16), element // LANES % (ROWS * COLUMNS // 16 // LANES)
        line, place = (
            group % (LINES // 8) * 8 + turn % 8,
            (group // (LINES // 8) * 2 + turn // 8) * LANES + element % LANES,
        )
        rows, columns = (line, place) if BY_ROWS else (place, line)
        tile = _load_elements(matrix, origin, row, rows, height, column, columns, width)
        tile = tile.reshape(2, 8, LENGTH // (2 * LANES), LINES // 8, LANES)
        tile = (tile.permute(3, 1, 2, 0, 4) if BY_ROWS else tile.permute(2, 0, 4, 3, 1)).reshape(ROWS, COLUMNS)
    else:
        rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
        tile = _load_elements(matrix, origin, row, rows, height, column, columns, width)
    return tile


@triton.jit
def _load_step(job, origin, row, column, first, end):
    # Were n the same in every step, the compiler would keep each element's offset and mask in a register of its own.
    origin = tl.where(first < end, origin[0], 0), origin[1], origin[2], origin[3]
    height, width = _extent(job.product.height, origin[0]), _extent(job.product.width, origin[0])
    left = _load_factor(job, job.product.left, origin, row, height, first, end, job.height, job.step)
    return left, _load_factor(job, job.product.right, origin, first, end, column, width, job.step, job.width)


@triton.jit
def _split_factors(job, factors):
    return [split(factor, job.precision, job.keeps_infinity) for factor in factors]


@triton.jit
def _count_tiles(n, job):
    down, across = (
        tl.cdiv(_extent(job.product.height, n), job.height),
        tl.cdiv(_extent(job.product.width, n), job.width),
    )
    return down * across * job.product.channels


@triton.jit
def _multiply_tile(item, n, first_node, first_pair, job):
    height, depth, width = _extent(job.product.height, n), _extent(job.product.depth, n), _extent(job.product.width, n)
    down, across = tl.cdiv(height, job.height), tl.cdiv(width, job.width)
    channel, row, column = item // (down * across), item // across % down * job.height, item % across * job.width
    origin, start, end = (n, first_node, first_pair, channel.to(tl.int64)), 0, depth
    if job.product.splits_depth:
        share = tl.cdiv(tl.cdiv(depth, job.step), job.product.channels) * job.step
        start, end = channel * share, tl.minimum((channel + 1) * share, depth)
    factors = _load_step(job, origin, row, column, start, end)
    if job.product.depth.per_node == 0 and job.product.depth.fixed <= job.step:
        lefts, rights = _split_factors(job, factors)
        total = dot((lefts,), (rights,))
    else:
        total = tl.zeros((job.height, job.width), tl.float32)
        for first in tl.range(start, end, job.step, num_stages=1, disable_licm=True):
            lefts, rights = _split_factors(job, factors)
            factors = _load_step(job, origin, row, column, first + job.step, end)
            total += dot((lefts,), (rights,))
    rows, columns = tl.arange(0, job.height)[:, None], tl.arange(0, job.width)[None, :]
    inside = (rows < height - row) & (columns < width - column)
    if job.product.added is not None:
        total += tl.load(_tile(job.product.added, origin, row, rows, column, columns), inside, 0.0).to(tl.float32)
    if job.product.gate is not None:
        gate = tl.load(_tile(job.product.gate, origin, row, rows, column, columns), inside, 0.0)
        total = tl.where(gate.to(tl.float32) <= 0, 0.0, total)
    at = _tile(job.product.out, origin, row, rows, column, columns)
    tl.store(at, total.to(job.product.out.data.dtype.element_ty), mask=inside)


def add_product(launch: Launch, product: Product, height: int, step: int, width: int) -> None:
    """On tensor cores, in tiles of at most these sizes."""
    height, step, width = (
        most if extent.per_node else min(most, power_of_two(extent.fixed, 16))
        for most, extent in ((height, product.height), (step, product.depth), (width, product.width))
    )
    plan, n, of_planes = launch.plan, launch.plan.layout.typical_size, product.left.channel_step != 0
    job = Tiled(product, height, step, width, of_planes, plan.precision, plan.keeps_infinity)
    down = ceil_div(n * product.height.per_node + product.height.fixed, job.height)
    across = ceil_div(n * product.width.per_node + product.width.fixed, job.width)
    add_by_graph(launch, _count_tiles, _multiply_tile, job, down * across * product.channels)


@triton.jit
def _count_small_tiles(n, job):
    across = tl.cdiv(n, job.tile)
    return tl.cdiv(across * across * job.out.width, job.threads)


@triton.jit
def _square(matrix, pair, channel):
    """The hints make threads run along the last axis, and rule out vectors, so that each stays on one channel."""
    return matrix.data + tl.multiple_of(tl.max_contiguous(pair * matrix.pitch + channel, (1, 1, 2)), (1, 1, 1))


@triton.jit
def _multiply_small_tile(item, n, first_node, first_pair, job):
    """Without tensor cores: threads run along the channels, and each holds a square of (i, j) in its registers."""
    thread, across = item * job.threads + tl.arange(0, job.threads)[None, None, :], tl.cdiv(n, job.tile)
    channel, square = thread % job.out.width, thread // job.out.width
    i, j = square // across * job.tile, square % across * job.tile
    rows, columns = tl.arange(0, job.tile)[:, None, None], tl.arange(0, job.tile)[None, :, None]
    height, width = n - i, tl.where(i < n, n - j, 0)
    left_down, left_along = (1, n) if job.transpose_left else (n, 1)
    right_along, right_across = (1, n) if job.transpose_right else (n, 1)
    left = _square(job.left, first_pair + i * left_down, channel)
    right = _square(job.right, first_pair + j * right_across, channel)
    total = tl.zeros((job.tile, job.tile, job.threads), tl.float32)
    for first in tl.range(0, n, job.step, num_stages=1, disable_licm=True):
        for k in tl.static_range(job.step):
            lefts = tl.load(left + rows * (left_down * job.left.pitch), rows < tl.where(first + k < n, height, 0), 0.0)
            rights = tl.load(
                right + columns * (right_across * job.right.pitch), columns < tl.where(first + k < n, width, 0), 0.0
            )
            total += lefts.to(tl.float32) * rights.to(tl.float32)
            left, right = left + left_along * job.left.pitch, right + right_along * job.right.pitch
    corner, inside = first_pair + i * n + j, (rows < height) & (columns < width)
    if job.gate is not None:
        gate = tl.load(
            _square(job.gate, corner, channel) + rows * n * job.gate.pitch + columns * job.gate.pitch, inside
        )
        total = tl.where(gate.to(tl.float32) <= 0, 0.0, total)
    at = _square(job.out, corner, channel) + rows * n * job.out.pitch + columns * job.out.pitch
    tl.store(at, total.to(job.out.data.dtype.element_ty), mask=inside)


def _as_planes(matrix: Matrix, transposed: bool = False) -> GraphMatrix:
    planes = GraphMatrix(matrix.data, GraphAxis(Extent(per_node=1)), GraphAxis(Extent(fixed=1)), 1, 0, matrix.pitch)
    return planes.transposed if transposed else planes


def add_pair_product(
    launch: Launch,
    left: Matrix,
    right: Matrix,
    out: Matrix,
    transpose_left: bool = False,
    transpose_right: bool = False,
    gate: Matrix | None = None,
) -> None:
    """The n×n product of each channel: of planes on tensor cores, or of row-major matrices without them."""
    tiles, n = launch.tiles, Extent(per_node=1)
    if out.planar:
        factors = _as_planes(left, transpose_left), _as_planes(right, transpose_right)
        product = Product(*factors, _as_planes(out), n, n, n, out.width, gate=gate and _as_planes(gate))
        add_product(launch, product, 16 * tiles.warps, tiles.step, tiles.block)
    else:
        job = SmallProduct(
            left, right, out, gate, transpose_left, transpose_right, tiles.block, tiles.step, 32 * tiles.warps
        )
        across = ceil_div(launch.plan.layout.typical_size, job.tile)
        items = ceil_div(across * across * out.width, job.threads)
        add_by_graph(launch, _count_small_tiles, _multiply_small_tile, job, items)
