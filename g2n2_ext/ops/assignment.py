"""Exact linear assignment on batches of ragged cost matrices."""

import enum
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from g2n2_ext.backends import assignment as backend
from g2n2_ext.backends.assignment import MAX_SIZE
from g2n2_ext.forks import use_one_thread_if_forked
from g2n2_ext.native import C, are_ordinary
from g2n2_ext.torch_internals import is_transformed

Sizes = Tensor | Sequence[int] | int | None


class AssignmentStatus(enum.IntEnum):
    """The values of `Assignment.status`."""

    SOLVED = 0
    INVALID = 1  # NaN, or an infinity that would be chosen at any price
    INFEASIBLE = 2
    INTEGER_RANGE = 3
    BAD_SIZE = 4


class Assignment(NamedTuple):
    """The result of `linear_assignment`.

    Attributes:
        columns: `[..., R]` int64, each row's column, or -1 if it has none.
        total: `[...]`, the sum of the chosen entries: float64 for floats (float32 on MPS), int64 for integers.
        status: `[...]` int32, an `AssignmentStatus`. A failed problem has no columns, and a total of NaN (integers: 0).
    """

    columns: Tensor
    total: Tensor
    status: Tensor

    def indices(self) -> Any:
        """Each problem's matched rows, in order, and their columns, as SciPy gives them but in int64 CPU tensors.

        One matrix gives `(rows, columns)`, and each batch axis adds a list around that. It waits for a GPU once.
        """
        *batch, length = self.columns.shape
        columns = self.columns.cpu().reshape(math.prod(batch), length)
        matched = columns >= 0
        counts = matched.sum(1).tolist()
        found = zip(matched.nonzero()[:, 1].contiguous().split(counts), columns[matched].split(counts), strict=True)

        def nested(shape: list[int]) -> Any:
            return [nested(shape[1:]) for _ in range(shape[0])] if shape else next(found)

        return nested(batch)


def linear_assignment(
    cost: Tensor,
    num_rows: Sizes = None,
    num_cols: Sizes = None,
    maximize: bool = False,
    check: bool = True,
    cost_limit: float | None = None,
) -> Assignment:
    """Match rows to distinct columns, as many as the shorter side has, at the least total cost.

    Args:
        cost: `[..., R, S]`, of any real dtype. `inf` forbids an entry (`-inf` with `maximize`).
        num_rows, num_cols: `[...]`, or a shape that broadcasts to it. Problem b is
            `cost[b, :num_rows[b], :num_cols[b]]`, and the rest may hold anything.
        maximize: find the greatest total instead.
        check: raise a `ValueError` if a problem fails. Without it nothing waits for a GPU, and `status` tells.
        cost_limit: let rows and columns stay unmatched, and minimise Σ(cost − limit) over the matches, each of which
            then costs less than the limit. With `maximize`, each exceeds it.

    Example:
        >>> linear_assignment(torch.tensor([[4.0, 1.0, 3.0], [2.0, 0.0, 5.0]])).columns
        tensor([1, 0])
    """
    if not isinstance(cost, Tensor):
        raise TypeError(f"cost must be a tensor, not {type(cost).__name__}")
    use_one_thread_if_forked()
    if num_rows is not None:
        num_rows = _sizes("num_rows", num_rows, cost)
    if num_cols is not None:
        num_cols = _sizes("num_cols", num_cols, cost)
    is_differentiated = cost.is_floating_point() and (
        (cost.requires_grad and torch.is_grad_enabled()) or is_transformed() or torch.compiler.is_exporting()
    )
    # The dispatcher takes as long as 4,096 small problems on an H100.
    solve = _solve if are_ordinary((cost, num_rows, num_cols)) and not cost.is_meta else _solve_op
    values = cost.detach() if is_differentiated else cost
    limited = values if cost_limit is None else _limited(values, cost_limit, maximize)
    total, columns, status = solve(limited, num_rows, num_cols, bool(maximize), bool(check))
    if cost_limit is not None and limited.shape[-1]:  # A match at the limit stands for none.
        chosen = limited.gather(-1, columns.clamp(min=0).unsqueeze(-1)).squeeze(-1)
        columns = columns.masked_fill(chosen == (float if limited.is_floating_point() else int)(cost_limit), -1)
        sums = chosen.masked_fill(columns < 0, 0).sum(-1)
        total = total.where(status.bool(), sums) if cost.is_floating_point() else sums
    if cost_limit is not None and not cost.is_floating_point():
        total = total.long()
    if is_differentiated:  # Adding zeros leaves the solver's sum as it is, and gives it every kind of derivative.
        chosen = _chosen_entries(cost, columns).to(total.dtype)
        total = total + (chosen - chosen.detach()).sum(-1)
    return Assignment(columns, total, status)


def check_size(rows: int, cols: int, on_cuda: bool = False) -> None:
    if rows <= MAX_SIZE and cols <= MAX_SIZE:
        return
    subject, (longest, entries) = f"cost has {rows:,} rows and {cols:,} columns", C.cpu_assignment_limits
    if max(rows, cols) > longest or rows * cols > entries:
        raise ValueError(f"{subject}; the limit is {longest:,} of each, and {entries:,} entries")
    if on_cuda:
        raise ValueError(f"{subject}; on a GPU the limit is {MAX_SIZE:,} of each, so move it to the CPU")


def check_cost_limit(limit: float) -> None:
    if type(limit) is not float and (isinstance(limit, bool) or not isinstance(limit, numbers.Real)):
        raise TypeError(f"cost_limit must be a number, not {type(limit).__name__}")
    if not -math.inf < limit < math.inf:
        raise ValueError(f"cost_limit must be finite, not {limit}; leave it out to match all that can be")


def _limited(cost: Tensor, limit: float, maximize: bool) -> Tensor:
    """The costs, with the limit in place of any that is worse, in a dtype that holds both."""
    check_cost_limit(limit)
    _check_arguments(cost, None, None)
    if cost.is_floating_point() or cost.dtype == torch.uint64 or limit != int(limit) or abs(limit) >= 2**63:
        cost, limit = cost.to(torch.float32 if cost.is_mps else torch.float64), float(limit)
    else:
        cost, limit = cost.long(), int(limit)
    return cost.clamp(min=limit) if maximize else cost.clamp(max=limit)


def _chosen_entries(cost: Tensor, columns: Tensor) -> Tensor:
    """`[..., R]`, each row's entry in its column, or 0. Unlike `gather`, this does not keep `cost` for backward."""
    if cost.shape[-1] == 0:
        return cost.sum(-1)
    row_starts = torch.arange(columns.numel(), device=cost.device) * cost.shape[-1]
    entries = cost.flatten().index_select(0, row_starts + columns.flatten().clamp(min=0))
    return torch.where(columns >= 0, entries.view(columns.shape), 0)


def _sizes(name: str, sizes: Tensor | Sequence[int] | int, cost: Tensor) -> Tensor:
    sizes = torch.as_tensor(sizes)
    if sizes.numel() and (sizes.is_floating_point() or sizes.is_complex() or sizes.dtype == torch.bool):
        raise TypeError(f"{name} must hold integers, not {sizes.dtype}")
    sizes, batch = sizes.to(cost.device, torch.int64), cost.shape[:-2]
    if sizes.shape == batch or sizes.dim() > len(batch):
        return sizes
    fits = all(size == full or size == 1 for size, full in zip(sizes.shape[::-1], batch[::-1], strict=False))
    return sizes.expand(batch) if fits else sizes  # `_check_arguments` refuses what does not fit


def _check_arguments(cost: Tensor, num_rows: Tensor | None, num_cols: Tensor | None) -> None:
    if cost.dim() < 2:
        raise ValueError(f"cost must have shape [..., rows, columns], not {list(cost.shape)}")
    if cost.is_complex():
        raise TypeError(f"cost must be real, not {cost.dtype}")
    if cost.layout != torch.strided or cost.is_quantized:
        raise TypeError("cost must be a dense tensor that is not quantized")
    check_size(cost.size(-2), cost.size(-1), cost.is_cuda)
    for name, sizes in ("num_rows", num_rows), ("num_cols", num_cols):
        if sizes is None:
            continue
        if sizes.dtype != torch.int64 or sizes.device != cost.device:
            raise TypeError(f"{name} must be int64 on {cost.device}, not {sizes.dtype} on {sizes.device}")
        if sizes.shape != cost.shape[:-2]:
            raise ValueError(
                f"{name} must have shape {list(cost.shape[:-2])}, one per problem, or a shape that broadcasts to it, "
                f"not {list(sizes.shape)}"
            )


def _failure(cost: Tensor, num_rows: Tensor | None, num_cols: Tensor | None, maximize: bool, status: Tensor) -> str:
    """Names the first problem that failed, and why."""
    index = tuple(status.nonzero()[0].tolist())
    most_rows, most_cols = cost.shape[-2:]
    rows = most_rows if num_rows is None else int(num_rows[index])
    cols = most_cols if num_cols is None else int(num_cols[index])
    problem = f"problem {index if len(index) > 1 else sum(index)}"
    forbidden, wrong = (-torch.inf, torch.inf) if maximize else (torch.inf, -torch.inf)
    match int(status[index]):
        case AssignmentStatus.INVALID:
            matrix = cost[index][:rows, :cols].detach().cpu().double()
            row, col = divmod(int((matrix.isnan() | (matrix == wrong)).byte().argmax()), cols)
            entry = "NaN" if matrix[row, col].isnan() else f"{wrong:+}, but only {forbidden:+} can forbid an entry"
            return f"{problem} is invalid: its cost at row {row}, column {col} is {entry}"
        case AssignmentStatus.INFEASIBLE:
            return f"{problem} is infeasible: every full assignment uses a forbidden ({forbidden:+}) entry"
        case AssignmentStatus.INTEGER_RANGE:
            return (
                f"{problem} has integers too large to solve exactly: (largest - smallest) × min(rows, columns) must be "
                "at most 2**51, and the total must fit int64. Use float64 costs, with inf for forbidden entries"
            )
    return f"{problem} has num_rows={rows} and num_cols={cols}, outside the {most_rows} × {most_cols} of cost"


def _solve(
    cost: Tensor, num_rows: Tensor | None, num_cols: Tensor | None, maximize: bool, check: bool
) -> tuple[Tensor, Tensor, Tensor]:
    _check_arguments(cost, num_rows, num_cols)
    if check and cost.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError("check=True waits for the GPU, which a CUDA graph cannot hold: pass check=False")
    total, columns, status, failed = backend.solve(cost, num_rows, num_cols, maximize, check)
    if check and failed:
        raise ValueError(_failure(cost, num_rows, num_cols, maximize, status))
    return total, columns, status


def _fake(
    cost: Tensor, num_rows: Tensor | None, num_cols: Tensor | None, maximize: bool, check: bool
) -> tuple[Tensor, Tensor, Tensor]:
    _check_arguments(cost, num_rows, num_cols)
    return backend.empty_results(cost)


def _solve_samples(
    info: Any,
    in_dims: tuple[int | None, ...],
    cost: Tensor,
    num_rows: Tensor | None,
    num_cols: Tensor | None,
    maximize: bool,
    check: bool,
) -> tuple[tuple[Tensor, Tensor, Tensor], tuple[int, int, int]]:
    """The rule for `vmap`: its samples become the first batch axis."""

    def samples_first(tensor: Tensor | None, dim: int | None) -> Tensor | None:
        if tensor is None:
            return None
        return tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

    if (dims := cost.dim() - (in_dims[0] is not None)) < 2:
        raise ValueError(f"each sample of cost must have shape [..., rows, columns], not {dims} axes")
    return _solve_op(*map(samples_first, (cost, num_rows, num_cols), in_dims), maximize, check), (0, 0, 0)


_library = torch.library.Library("g2n2_ext", "FRAGMENT")
_library.define(
    "linear_assignment(Tensor cost, Tensor? num_rows, Tensor? num_cols, bool maximize, bool check)"
    " -> (Tensor total, Tensor columns, Tensor status)"
)
_library.impl("linear_assignment", _solve, "CompositeExplicitAutograd")
_library.impl("linear_assignment", torch.library.fallthrough_kernel, "Autograd")  # its results are constants
_solve_op = torch.ops.g2n2_ext.linear_assignment.default
torch.library.register_fake(_solve_op, _fake, lib=_library)
torch.library.register_vmap(_solve_op, _solve_samples, lib=_library)
