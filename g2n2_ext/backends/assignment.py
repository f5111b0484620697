"""Hands assignment problems and matchings to the native solvers. Arguments are already checked."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from g2n2_ext.backends import instruction_set
from g2n2_ext.native import INSTRUCTION_SETS, C, address

DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.int64: 2, torch.uint64: 3}  # Dtype in csrc/assignment.h
MAX_SIZE: int = C.longest_assignment_side
CUDA_VECTOR_BYTES = 16

Side = tuple[Tensor, Tensor, int, Tensor | None]  # embeddings, ptr, the largest size, partners


@functools.cache
def _obstacle(index: int) -> str | None:
    """Why a GPU cannot run the CUDA solver."""
    if not C.has_cuda:
        return f"no CUDA solver: {C.cuda_note}"
    with torch.cuda.device(index):
        error = C.cuda_obstacle()
    return error and f"the CUDA solver was {C.cuda_note}: {error}"


def solver_name(device: torch.device) -> str:
    """Which code solves assignments for tensors on `device`, in words."""
    if device.type == "cpu":
        return instruction_set()
    reason: str | None = f"no solver for {device.type}"
    if device.type == "cuda":
        reason = _obstacle(torch.cuda.current_device() if device.index is None else device.index)
    return f"{instruction_set()}, through a copy to the CPU ({reason})" if reason else "cuda"


def _has_kernel(tensor: Tensor) -> bool:
    return tensor.is_cpu or (tensor.is_cuda and not _obstacle(tensor.get_device()))


def _is_few_and_large(cost: Tensor) -> bool:
    """Whether copying to the CPU is faster. Beside an H100 it took 0.5 to 0.7 of the time for one square problem of
    300 to 1,000 rows, the same for four, and longer for 2,000 rows or a 1:2 rectangle, whose searches are short."""
    rows, cols = cost.size(-2), cost.size(-1)
    if not (100 <= rows <= 1536 and abs(rows - cols) <= rows // 8):
        return False
    return cost.numel() <= rows * cols * min(torch.get_num_threads(), 2)


def _on_cpu() -> tuple[int, int]:
    return INSTRUCTION_SETS[instruction_set()], torch.get_num_threads()


def _launch(tensor: Tensor, kernel: Callable[..., Any], *arguments: object) -> Any:
    """Runs a kernel on the tensor's GPU and its current stream."""
    index = tensor.get_device()
    with torch.cuda.device(index):
        return kernel(*arguments, torch._C._cuda_getCurrentRawStream(index))  # `current_stream` costs microseconds


def _to_cpu(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.cpu()


def empty_results(cost: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Total, columns and status for `[..., R, S]` costs."""
    shape, device = cost.shape, cost.device
    batch = shape[:-2]
    return (
        torch.empty(batch, dtype=torch.float64 if cost.is_floating_point() else torch.int64, device=device),
        torch.empty(shape[:-1], dtype=torch.int64, device=device),
        torch.empty(batch, dtype=torch.int32, device=device),
    )


def solve(
    cost: Tensor, num_rows: Tensor | None, num_cols: Tensor | None, maximize: bool, wait: bool
) -> tuple[Tensor, Tensor, Tensor, bool]:
    """Total, columns, status, and whether a problem failed. Without `wait` the last may be a false no."""
    if not _has_kernel(cost) or (wait and cost.is_cuda and _is_few_and_large(cost)):
        total, columns, status, failed = solve(cost.cpu(), _to_cpu(num_rows), _to_cpu(num_cols), maximize, wait)
        return total.to(cost.device), columns.to(cost.device), status.to(cost.device), failed
    if cost.dtype not in DTYPE_CODES:
        cost = cost.to(torch.float32 if cost.is_floating_point() else torch.int64)  # which hold narrower types exactly
    cost, kind = cost.contiguous(), "cpu" if cost.is_cpu else "cuda"
    total, columns, status = empty_results(cost)
    batch = (
        cost.data_ptr(),
        DTYPE_CODES[cost.dtype],
        status.numel(),
        cost.size(-2),
        cost.size(-1),
        address(num_rows, torch.int64, kind),
        address(num_cols, torch.int64, kind),
        maximize,
        columns.data_ptr(),
        total.data_ptr(),
        status.data_ptr(),
    )
    if kind == "cpu":
        return total, columns, status, C.solve_assignments(batch, *_on_cpu())
    workspace = torch.empty_like(cost) if C.cuda_needs_workspace(batch) else None
    failed = _launch(cost, C.cuda_solve_assignments, batch, address(workspace, cost.dtype, kind), wait)
    return total, columns, status, failed


def solve_array(cost: object, maximize: bool) -> tuple[np.ndarray, np.ndarray] | int | None:
    """SciPy's result, or a status. None unless `cost` is a contiguous NumPy matrix of a type in `DTYPE_CODES`."""
    return C.solve_array(cost, bool(maximize), INSTRUCTION_SETS[instruction_set()])


def _vector_bytes(nodes: Tensor) -> int:
    """How much of an embedding the matching kernels load at once."""
    return CUDA_VECTOR_BYTES if nodes.is_cuda else nodes.itemsize


def _prepared(side: Side) -> Side:
    """Contiguous, with rows of whole aligned vectors. Channels of zeros change no distance."""
    nodes, ptr, max_size, partners = side
    vector = _vector_bytes(nodes)
    if spare := -nodes.shape[1] % (vector // nodes.itemsize):
        nodes = torch.nn.functional.pad(nodes, (0, spare))
    nodes = nodes.contiguous()
    if nodes.data_ptr() % vector:
        nodes = nodes.clone()
    return nodes, ptr.contiguous(), max_size, None if partners is None else partners.contiguous()


def _matching_fields(left: Side, right: Side, p: int, all_pairs: bool) -> tuple:
    dtype, kind = left[0].dtype, left[0].device.type
    sides = [
        (address(h, dtype, kind), address(ptr, torch.int64, kind), len(ptr) - 1, len(h), size)
        + (address(partners, torch.int16, kind),)
        for h, ptr, size, partners in (left, right)
    ]
    return *sides, DTYPE_CODES[dtype], left[0].shape[1], p, all_pairs


def _side_on_cpu(side: Side) -> Side:
    return side[0].cpu(), side[1].cpu(), side[2], _to_cpu(side[3])


def match(left: Side, right: Side, p: int, distances: Tensor) -> None:
    """Fills `distances` (`[B]`, or `[B1, B2]` for all pairs), and the partners of matched nodes."""
    if not _has_kernel(distances):
        sides, result = (_side_on_cpu(left), _side_on_cpu(right)), torch.empty_like(distances, device="cpu")
        match(*sides, p, result)
        for there, here in (distances, result), (left[3], sides[0][3]), (right[3], sides[1][3]):
            if there is not None and here is not None:
                there.copy_(here)
        return
    left, right = _prepared(left), _prepared(right)
    matching = _matching_fields(left, right, p, distances.dim() == 2)
    if distances.is_cpu:
        C.matching_forward(matching, distances.data_ptr(), *_on_cpu())
    else:
        workspace = distances.new_empty(C.cuda_matching_workspace(matching), dtype=torch.float64)
        _launch(distances, C.cuda_matching_forward, matching, distances.data_ptr(), workspace.data_ptr())


def match_gradient(upstream: Tensor, left: Side, right: Side, p: int) -> Tensor:
    """The gradient of the left embeddings. `upstream` is `[B]` or `[B1, B2]`, with any strides."""
    if not _has_kernel(upstream):
        return match_gradient(upstream.cpu(), _side_on_cpu(left), _side_on_cpu(right), p).to(upstream.device)
    width = left[0].shape[1]
    left, right = _prepared(left), _prepared(right)
    out = torch.empty_like(left[0])
    matching = _matching_fields(left, right, p, upstream.dim() == 2)
    gradient = (upstream.data_ptr(), *(*upstream.stride(), 0)[:2], out.data_ptr())
    if out.is_cpu:
        C.matching_backward(matching, gradient, *_on_cpu())
    else:
        _launch(out, C.cuda_matching_backward, matching, gradient)
    return out if out.shape[1] == width else out[:, :width].contiguous()
