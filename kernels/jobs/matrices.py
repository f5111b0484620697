"""Matrices with a row per pair or node, and how a tile of one reaches the tensor cores.

A tensor-core operand gives each thread two rows that are 8 apart, and two pairs of columns that are 8 apart. We hold
the rows and columns of a tile in a shuffled order in which those are neighbours in memory. A thread then loads and
stores its own elements as whole vectors, with no trip through shared memory and no barrier. `row_order` and
`column_order` say where each position comes from. Results are right for any number of warps, and the shortcut applies
when a tile has 16 rows for each.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from g2n2_ext.kernels.jobs.arithmetic import end_of_stretch
from g2n2_ext.kernels.launching.symbols import Pointer, Size


class Matrix(NamedTuple):
    """Row-major, or planar: column by column, which makes each channel of a graph one contiguous n×n matrix.

    Planes are read and written up to the next multiple of 16 rows, with zeros, so that their accesses vectorise.
    """

    data: Pointer
    width: int
    pitch: int | Size  # from one row to the next, or from one plane to the next
    planar: bool = False
    parts: int = 1  # a row holds this many partial sums of `width` columns each, which `load` adds up

    def columns(self, first: int, width: int) -> "Matrix":
        return self._replace(data=self.data.at(first * self.pitch if self.planar else first), width=width)


class Rows(NamedTuple):
    """The rows of a batch's pairs or nodes. In a fixed-capacity layout, padding follows the real ones."""

    real: Pointer  # to the number of real rows, which is the last entry of the layout's `pair_ptr` or `ptr`
    capacity: Size


class Diagonal(NamedTuple):
    """A matrix with a row per node, which stands for the pairs (i, i), and the layout's tensors that find those."""

    matrix: Matrix
    source: Pointer
    diagonal: Pointer


@triton.jit
def real_count(rows):
    return tl.load(rows.real).to(tl.int32)


@triton.jit
def row_order(ROWS: tl.constexpr):
    position = tl.arange(0, ROWS)
    return (position & -16) + 2 * (position & 7) + (position >> 3 & 1)


@triton.jit
def column_order(COLUMNS: tl.constexpr):
    position = tl.arange(0, COLUMNS)
    column = (position & -15) + 2 * (position & 6) + (position >> 2 & 2)
    return tl.max_contiguous(tl.multiple_of(column, 2), 2)


@triton.jit
def in_column_order(tile, ROWS_TOO: tl.constexpr, COLUMNS_TOO: tl.constexpr):
    """A tile in natural order, with its rows or columns or both put in `column_order`."""
    if ROWS_TOO:
        tile = tile.reshape(tile.shape[0] // 16, 4, 2, 2, tile.shape[1]).permute(0, 2, 1, 3, 4).reshape(tile.shape)
    if COLUMNS_TOO:
        tile = tile.reshape(tile.shape[0], tile.shape[1] // 16, 4, 2, 2).permute(0, 1, 3, 2, 4).reshape(tile.shape)
    return tile


@triton.jit
def in_blocks(tile, BLOCK: tl.constexpr):
    """A tuple of tiles with at most `BLOCK` columns each. No value changes its thread."""
    if tile.shape[1] <= BLOCK:
        return (tile,)
    else:
        low, high = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()
        return in_blocks(low, BLOCK) + in_blocks(high, BLOCK)


@triton.jit
def side_by_side(low, high):
    return tl.join(low, high).permute(0, 2, 1).reshape(low.shape[0], 2 * low.shape[1])


@triton.jit
def _vectors(ROWS: tl.constexpr, COLUMNS: tl.constexpr, DOWN: tl.constexpr):
    """The rows and columns of a tile's vectors, in the order of the threads that hold them.

    A vector is two elements of a column if memory runs `DOWN` the tile, and otherwise four of a row.
    """
    vector = tl.arange(0, ROWS * COLUMNS // (2 if DOWN else 4))[:, None]
    row, column, turn = vector // 4 % (ROWS // 2) * 2, vector % 4 * 4, vector // (2 * ROWS)
    if DOWN:
        row, column = row + tl.arange(0, 2)[None, :], column + turn // 4 * 16 + turn % 4
    else:
        row, column = row + turn % 2, column + turn // 2 * 16 + tl.arange(0, 4)[None, :]
    return row, column


@triton.jit
def _to_tile(vectors, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DOWN: tl.constexpr):
    if DOWN:
        tile = vectors.reshape(COLUMNS // 16, 2, 2, ROWS // 16, 8, 4, 2).permute(3, 6, 4, 0, 1, 5, 2)
    else:
        tile = vectors.reshape(COLUMNS // 16, 2, ROWS // 16, 8, 4, 2, 2).permute(2, 1, 3, 0, 5, 4, 6)
    return tile.reshape(ROWS, COLUMNS)


@triton.jit
def _to_vectors(tile, DOWN: tl.constexpr):
    parted = tile.reshape(tile.shape[0] // 16, 2, 8, tile.shape[1] // 16, 2, 4, 2)
    if DOWN:
        vectors = parted.permute(3, 4, 6, 0, 2, 5, 1).reshape(tile.shape[0] * tile.shape[1] // 2, 2)
    else:
        vectors = parted.permute(3, 1, 0, 2, 5, 4, 6).reshape(tile.shape[0] * tile.shape[1] // 4, 4)
    return vectors


@triton.jit
def places(matrix, first, count, first_column, row, column, COLUMNS: tl.constexpr):
    """The addresses of (`first + row`, `first_column + column`), and which of them lie inside the matrix."""
    if matrix.planar:
        # A thread's columns share two bits. Were the pitch a constant of the loop, each would keep two registers.
        # So it differs in tiles past the end, which are masked.
        of_thread, pitch = (column & 12) * matrix.pitch + row, matrix.pitch + ((count - first) >> 31) * 16
        at = matrix.data + (first_column * pitch + first) + of_thread + (column & -13) * pitch
        inside = row < ((count - first + 15) >> 4) * 16
    else:
        at = matrix.data + (tl.cast(first, tl.int64) * matrix.pitch + first_column) + (row * matrix.pitch + column)
        inside = row < count - first
    if tl.constexpr(matrix.width) % COLUMNS != 0:
        inside &= column < matrix.width - first_column
    return at, inside


@triton.jit
def _load_at(matrix, first, count, first_column, row, column, COLUMNS: tl.constexpr):
    at, inside = places(matrix, first, count, first_column, row, column, COLUMNS)
    values = tl.load(at, mask=inside, other=0.0)
    for part in tl.static_range(1, matrix.parts):
        if COLUMNS > 32 and part % 3 == 0:
            end_of_stretch(count)
        values += tl.load(at + part * matrix.width, mask=inside, other=0.0)
    return values


@triton.jit
def load(matrix, first, count, first_column, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """`[ROWS, COLUMNS]` from row `first`, with zeros from row `count` and past the matrix's width."""
    row, column = _vectors(ROWS, COLUMNS, matrix.planar)
    return _to_tile(_load_at(matrix, first, count, first_column, row, column, COLUMNS), ROWS, COLUMNS, matrix.planar)


@triton.jit
def load_folded(
    matrix, first, count, first_column, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, FOLD: tl.constexpr
):
    """From a view that sets `FOLD` runs of `ROWS` rows side by side, so that a narrow matrix fills a tile."""
    if FOLD > 1:
        row, column = row + column // (COLUMNS // FOLD) * ROWS, column % (COLUMNS // FOLD)
    return _load_at(matrix, first, count, first_column, row, column, COLUMNS // FOLD)


@triton.jit
def load_transposed(matrix, first, count, first_column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, FOLD: tl.constexpr):
    """`[COLUMNS, ROWS]` of that view, with its columns in `row_order` and its rows in `column_order`."""
    column, row = _vectors(COLUMNS, ROWS, not matrix.planar)
    vectors = load_folded(matrix, first, count, first_column, row, column, ROWS, COLUMNS, FOLD)
    return _to_tile(vectors, COLUMNS, ROWS, not matrix.planar)


@triton.jit
def store(matrix, first, count, first_column, tile, part=0):
    row, column = _vectors(tile.shape[0], tile.shape[1], matrix.planar)
    at, inside = places(matrix, first, count, first_column, row, column, tile.shape[1])
    tl.store(at + part * matrix.width, _to_vectors(tile.to(matrix.data.dtype.element_ty), matrix.planar), mask=inside)


@triton.jit
def load_vector(data, first, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """A bias or a scale, as `[1, COLUMNS]` in float32."""
    column = first + column_order(COLUMNS)[None, :]
    values = (
        tl.load(data + column) if tl.constexpr(WIDTH) % COLUMNS == 0 else tl.load(data + column, column < WIDTH, 0.0)
    )
    return values.to(tl.float32)


@triton.jit
def load_sources(term, first, count, ROWS: tl.constexpr):
    """The node i of each row (i, j) of a tile, in natural order."""
    return tl.load(term.source + first + tl.arange(0, ROWS), mask=tl.arange(0, ROWS) < count - first, other=-1)


@triton.jit
def diagonal_nodes(term, first, sources):
    """The sources of the rows (i, i), and -1 for the others."""
    diagonal = tl.load(term.diagonal + sources, mask=sources >= 0, other=0).to(tl.int32)
    return tl.where(diagonal - first == tl.arange(0, sources.shape[0]), sources, -1)


@triton.jit
def _diagonal_places(matrix, nodes, first_column, COLUMNS: tl.constexpr):
    ROWS: tl.constexpr = nodes.shape[0]
    by_thread = tl.trans(nodes.reshape(ROWS // 2, 2))[None, :, :, None]
    node = by_thread.broadcast_to(COLUMNS // 16, 2, ROWS // 2, 4).reshape(ROWS * COLUMNS // 4)[:, None]
    column = first_column + _vectors(ROWS, COLUMNS, False)[1]
    return matrix.data + (node.to(tl.int64) * matrix.pitch + column), (node >= 0) & (column < matrix.width)


@triton.jit
def load_diagonal(term, nodes, first_column, COLUMNS: tl.constexpr):
    at, inside = _diagonal_places(term.matrix, nodes, first_column, COLUMNS)
    return _to_tile(tl.load(at, mask=inside, other=0.0), nodes.shape[0], COLUMNS, False)


@triton.jit
def store_diagonal(term, nodes, first_column, tile):
    at, inside = _diagonal_places(term.matrix, nodes, first_column, tile.shape[1])
    tl.store(at, _to_vectors(tile.to(term.matrix.data.dtype.element_ty), False), mask=inside)
