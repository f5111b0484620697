"""`scipy.optimize.linear_sum_assignment` on our solver."""

from typing import Any

import numpy as np
from torch import Tensor

from g2n2_ext.backends.assignment import solve_array
from g2n2_ext.forks import use_one_thread_if_forked
from g2n2_ext.ops.assignment import AssignmentStatus, check_cost_limit, check_size

_MESSAGES: dict[int, str] = {
    AssignmentStatus.INVALID: "matrix contains invalid numeric entries",
    AssignmentStatus.INFEASIBLE: "cost matrix is infeasible",
}


def linear_sum_assignment(
    cost_matrix: Any, maximize: bool = False, *, cost_limit: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """SciPy's function, with its arguments, result and errors, that also takes tensors on any device.

    Returns the matched rows, in order, and their columns, as int64 arrays. Among equally good assignments the choice
    may differ from SciPy's. For many problems, `linear_assignment` is faster than a loop. `cost_limit`, which SciPy
    lacks, is that of `linear_assignment`, and compares in float64.
    """
    if cost_limit is not None:
        check_cost_limit(cost_limit)
    result = solve_array(cost_matrix, maximize, cost_limit)
    if type(result) is tuple:
        return result
    if result is None:
        cost = _to_array(cost_matrix)
        result = solve_array(cost, maximize, cost_limit)
    else:
        cost = cost_matrix
    # Integers are rounded to float64, as in SciPy, if they are past the exact range or have a limit.
    if result is None or result == AssignmentStatus.INTEGER_RANGE:
        result = solve_array(cost.astype(np.float64), maximize, cost_limit)
    if isinstance(result, int):
        raise ValueError(_MESSAGES[result])
    assert result is not None
    return result


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ValueError(f"expected a matrix (2-D array), got a {len(shape)} array")
    check_size(shape[0], shape[1])


def _to_array(cost_matrix: Any) -> np.ndarray:
    """A matrix that the solver can read. One problem is solved fastest on the CPU."""
    use_one_thread_if_forked()
    cost = cost_matrix if isinstance(cost_matrix, Tensor) else np.asarray(cost_matrix)
    _check_shape(cost.shape)
    if isinstance(cost, Tensor):  # NumPy lacks some of torch's narrow floats
        cost = (cost.float() if cost.is_floating_point() and cost.itemsize < 4 else cost).numpy(force=True)
    dtype = cost.dtype.newbyteorder("=") if cost.dtype.str[1:] in ("f4", "i8", "u8") else np.float64
    strict = isinstance(cost_matrix, np.ndarray) or cost.dtype.kind == "c"  # as in SciPy, lists take what float() does
    cost = cost.astype(dtype, order="C", casting="safe" if strict else "unsafe", copy=False)
    return cost if cost.flags.aligned else cost.copy()
