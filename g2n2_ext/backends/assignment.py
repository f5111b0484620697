"""Hands assignment problems and matchings to the native solvers. Arguments are already checked."""

import functools

import torch
from torch import Tensor

from g2n2_ext.backends import instruction_set
from g2n2_ext.native import INSTRUCTION_SETS, C, address

DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.int64: 2, torch.uint64: 3}  # Dtype in csrc/assignment.h
_CUDA_VECTOR = 16  # bytes that the CUDA matching kernels load at once

Side = tuple[Tensor, Tensor, int, Tensor | None]  # embeddings, ptr, the largest size, partners


@functools.cache
def _runs_on(index: int) -> bool:
    return C.has_cuda and not torch.version.hip and C.cuda_runs_on(index)


def solver_name(device: torch.device) -> str:
    """Which code solves assignments for tensors on `device`, in words."""
    if device.type == "cpu":
        return instruction_set()
    reason = f"no solver for {device.type}"
    if device.type == "cuda":
        if _runs_on(torch.cuda.current_device() if device.index is None else device.index):
            return "cuda"
        reason = f"the CUDA solver was {C.cuda_note}" if C.has_cuda else f"no CUDA solver: {C.cuda_note}"
    return f"{instruction_set()}, through a copy to the CPU ({reason})"


def _has_kernel(tensor: Tensor) -> bool:
    return tensor.is_cpu or (tensor.is_cuda and _runs_on(tensor.get_device()))


def _on_cpu() -> tuple[int, int]:
    return INSTRUCTION_SETS[instruction_set()], torch.get_num_threads()


def _queue(tensor: Tensor) -> tuple[int, int]:
    index = tensor.get_device()
    return index, torch._C._cuda_getCurrentRawStream(index)  # `current_stream` takes longer than a small batch


def _to_cpu(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.cpu()


def total_dtype(cost: Tensor) -> torch.dtype:
    return torch.float64 if cost.is_floating_point() else torch.int64


def empty_results(cost: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Columns, total and status for `[..., R, S]` costs."""
    shape, device = cost.shape, cost.device
    batch = shape[:-2]
    return (
        torch.empty(shape[:-1], dtype=torch.int64, device=device),
        torch.empty(batch, dtype=total_dtype(cost), device=device),
        torch.empty(batch, dtype=torch.int32, device=device),
    )


def solve(
    cost: Tensor, num_rows: Tensor | None, num_cols: Tensor | None, maximize: bool, wait: bool
) -> tuple[Tensor, Tensor, Tensor, bool]:
    """Columns, total, status, and whether a problem failed. Without `wait` the last may be a false no."""
    if not _has_kernel(cost):
        columns, total, status, failed = solve(cost.cpu(), _to_cpu(num_rows), _to_cpu(num_cols), maximize, wait)
        return columns.to(cost.device), total.to(cost.device), status.to(cost.device), failed
    if cost.dtype not in DTYPE_CODES:
        cost = cost.to(torch.float32 if cost.is_floating_point() else torch.int64)  # which hold narrower types exactly
    cost, kind = cost.contiguous(), "cpu" if cost.is_cpu else "cuda"
    columns, total, status = empty_results(cost)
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
        return columns, total, status, C.solve_assignments(batch, *_on_cpu())
    workspace = torch.empty_like(cost) if C.cuda_needs_workspace(batch) else None
    failed = C.cuda_solve_assignments(batch, address(workspace, cost.dtype, kind), wait, *_queue(cost))
    return columns, total, status, failed


def _prepared(side: Side) -> Side:
    """Contiguous, and on a GPU with rows of whole aligned vectors. Channels of zeros change no distance."""
    nodes, ptr, max_size, partners = side
    if nodes.is_cuda and (spare := -nodes.shape[1] % (_CUDA_VECTOR // nodes.itemsize)):
        nodes = torch.nn.functional.pad(nodes, (0, spare))
    nodes = nodes.contiguous()
    if nodes.is_cuda and nodes.data_ptr() % _CUDA_VECTOR:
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
        C.cuda_matching_forward(matching, distances.data_ptr(), workspace.data_ptr(), *_queue(distances))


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
        C.cuda_matching_backward(matching, gradient, *_queue(out))
    return out if out.shape[1] == width else out[:, :width].contiguous()
