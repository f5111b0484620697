"""Gathers and scatters that repeat bit for bit, gradients included.

PyTorch's `index_add` uses atomics on a GPU and `index_put` does on a CPU, so each device gets the other one.
"""

from torch import Tensor


def take_rows(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]` for a 1-D index."""
    return rows.index_select(0, index) if rows.is_cpu else rows[index]


def add_rows_(total: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    """Add to row r of `total` the sum of `rows[index == r]`."""
    return total.index_add_(0, index, rows) if rows.is_cpu else total.index_put_((index,), rows, accumulate=True)


def sum_rows(rows: Tensor, index: Tensor, count: int) -> Tensor:
    """`count` rows, of which row r is the sum of `rows[index == r]`."""
    return add_rows_(rows.new_zeros(count, *rows.shape[1:]), index, rows)
