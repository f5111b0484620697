"""`scipy.optimize.linear_sum_assignment` on our solver."""

from typing import Any

import numpy as np
from torch import Tensor

from g2n2_ext.backends.assignment import solve_array
from g2n2_ext.ops.assignment import AssignmentStatus, check_size

_MESSAGES: dict[int, str] = {
    AssignmentStatus.INVALID: "matrix contains invalid numeric entries",
    AssignmentStatus.INFEASIBLE: "cost matrix is infeasible",
}
_NATIVE_FLOATS = (np.dtype(np.float64), np.dtype(np.float32))


def linear_sum_assignment(cost_matrix: Any, maximize: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """SciPy's function, with its arguments, result and errors, that also takes tensors on any device.

    Returns the matched rows, in order, and their columns, as int64 arrays. Among equally good assignments the choice
    may differ from SciPy's. For many problems, `linear_assignment` is faster than a loop.
    """
    if isinstance(cost_matrix, Tensor):
        _check_shape(cost_matrix.shape)
        cost_matrix = _to_array(cost_matrix)
    cost = np.asarray(cost_matrix)
    _check_shape(cost.shape)
    if cost.dtype in _NATIVE_FLOATS:
        columns, status = solve_array(cost, maximize)
    else:
        columns, status = _solve_converted(cost, maximize, isinstance(cost_matrix, np.ndarray))
    if status:
        raise ValueError(_MESSAGES[status])
    if cost.shape[0] <= cost.shape[1]:
        return np.arange(len(columns)), columns
    rows = (columns >= 0).nonzero()[0]
    return rows, columns[rows]


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ValueError(f"expected a matrix (2-D array), got a {len(shape)} array")
    check_size(shape[0], shape[1])


def _to_array(cost: Tensor) -> np.ndarray:
    """One problem is solved fastest on the CPU. NumPy lacks some of torch's narrow floats."""
    return (cost.float() if cost.is_floating_point() and cost.itemsize < 4 else cost).numpy(force=True)


def _solve_converted(cost: np.ndarray, maximize: bool, was_array: bool) -> tuple[np.ndarray, int]:
    if cost.dtype.kind in "iu" and cost.itemsize == 8:
        columns, status = solve_array(cost.astype(cost.dtype.newbyteorder("="), copy=False), maximize)
        if status != AssignmentStatus.INTEGER_RANGE:  # past which SciPy's rounding to float64 is kept
            return columns, status
    strict = was_array or cost.dtype.kind == "c"  # as in SciPy, lists may hold anything that float() takes
    return solve_array(cost.astype(np.float64, casting="safe" if strict else "unsafe"), maximize)
