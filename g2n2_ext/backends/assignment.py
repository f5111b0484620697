"""Hands assignment problems and matchings to the native solvers. Arguments are already checked."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from g2n2_ext.backends import instruction_set
from g2n2_ext.devices import warn_once
from g2n2_ext.forks import use_one_thread_if_forked
from g2n2_ext.native import INSTRUCTION_SETS, C, address
from g2n2_ext.torch_internals import current_stream

DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.int64: 2, torch.uint64: 3}  # Dtype in csrc/assignment.h
MAX_SIZE: int = C.longest_assignment_side
CUDA_VECTOR_BYTES = 16
WARP_SIZE = 32  # no problem of up to this many rows and columns takes long
GAVE_UP = 5  # Status in csrc/assignment.h, which no caller sees
# On hard costs, one CPU core takes about this long for each entry. The time of a GPU's search step is an estimate.
CPU_SECONDS_AN_ENTRY, GPU_SECONDS_A_STEP = 8e-9, 1.5e-6
# A GPU is always allowed this many steps. Uniform and geometric costs of 256 rows take fewer than 4 for each row.
FEWEST_STEPS, FEWEST_STEPS_A_ROW = 512, 8


class Side(NamedTuple):
    """One side of a matching: B graphs of N nodes in all."""

    nodes: Tensor  # [N, D]
    ptr: Tensor  # [B + 1]
    max_size: int = MAX_SIZE
    partners: Tensor | None = None  # [N, graphs that each graph meets] int16: a node of the other graph, or -1

    @property
    def num_graphs(self) -> int:
        return self.ptr.shape[0] - 1

    def cpu(self) -> "Side":
        return Side(self.nodes.cpu(), self.ptr.cpu(), self.max_size, _to_cpu(self.partners))


class _BatchFields(NamedTuple):
    """`AssignmentBatch` of csrc/assignment.h, with addresses for its pointers."""

    cost: int
    dtype: int
    problems: int
    rows: int
    cols: int
    num_rows: int
    num_cols: int
    maximize: bool
    columns: int
    total: int
    status: int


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
    if tensor.is_cpu or (tensor.is_cuda and not _obstacle(tensor.get_device())):
        return True
    warn_once(f"assignments on {tensor.device} are solved by {solver_name(tensor.device)}")
    return False


def _is_few_and_large(cost: Tensor) -> bool:
    """Whether copying to the CPU is faster. Beside an H100 it took 0.5 to 0.7 of the time for one square problem of
    300 to 1,000 rows, the same for four, and longer for 2,000 rows or a 1:2 rectangle, whose searches are short."""
    rows, cols = cost.size(-2), cost.size(-1)
    if not (100 <= rows <= 1536 and abs(rows - cols) <= rows // 8):
        return False
    return cost.numel() <= rows * cols * min(torch.get_num_threads(), 2)


def _patience(problems: int, rows: int, cols: int, multiprocessors: int) -> int:
    """The steps that each problem may take on a GPU, after which the CPU would have solved the batch sooner.

    Only the CPU solver has the auction that shortens the searches on low-rank costs.
    """
    cpu_seconds = math.ceil(problems / torch.get_num_threads()) * rows * cols * CPU_SECONDS_AN_ENTRY
    gpu_rounds = math.ceil(problems / (multiprocessors * max(1, 1024 // max(rows, cols, 1))))
    steps = cpu_seconds / max(1, gpu_rounds) / GPU_SECONDS_A_STEP
    return int(min(max(steps, FEWEST_STEPS + FEWEST_STEPS_A_ROW * min(rows, cols)), 2**30))


@functools.cache
def _multiprocessors(index: int) -> int:
    return torch.cuda.get_device_properties(index).multi_processor_count


def _on_cpu() -> tuple[int, int]:
    use_one_thread_if_forked()
    return INSTRUCTION_SETS[instruction_set()], torch.get_num_threads()


def _launch(tensor: Tensor, kernel: Callable[..., Any], *arguments: object) -> Any:
    """Runs a kernel on the tensor's GPU and its current stream."""
    index = tensor.get_device()
    with torch.cuda.device(index):
        return kernel(*arguments, current_stream(index))


def _to_cpu(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.cpu()


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _address(tensor: Tensor | None, dtype: torch.dtype, device_type: str) -> int:
    if tensor is None:
        return 0
    _check_memory(tensor)
    return address(tensor, dtype, device_type)


def _check_memory(tensor: Tensor) -> None:
    """Sharded training frees a tensor's storage and leaves its shape."""
    if not tensor.untyped_storage().nbytes() and tensor.numel():
        raise ValueError(f"a tensor of shape {list(tensor.shape)} has no memory: its storage was freed")


def _total_dtype(cost: Tensor) -> torch.dtype:
    if not cost.is_floating_point():
        return torch.int64
    return torch.float32 if cost.is_mps else torch.float64  # MPS has no float64


def empty_results(cost: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Total, columns and status for `[..., R, S]` costs."""
    shape, device = cost.shape, cost.device
    batch = shape[:-2]
    return (
        torch.empty(batch, dtype=_total_dtype(cost), device=device),
        torch.empty(shape[:-1], dtype=torch.int64, device=device),
        torch.empty(batch, dtype=torch.int32, device=device),
    )


def solve(
    cost: Tensor, num_rows: Tensor | None, num_cols: Tensor | None, maximize: bool, wait: bool
) -> tuple[Tensor, Tensor, Tensor, bool]:
    """Total, columns, status, and whether a problem failed. A GPU reports a failure only if it is told to `wait`."""
    if not _has_kernel(cost) or (wait and cost.is_cuda and _is_few_and_large(cost)):
        total, columns, status, failed = solve(cost.cpu(), _to_cpu(num_rows), _to_cpu(num_cols), maximize, wait)
        total = total.to(_total_dtype(cost))
        return total.to(cost.device), columns.to(cost.device), status.to(cost.device), failed
    if cost.dtype not in DTYPE_CODES:
        cost = cost.to(torch.float32 if cost.is_floating_point() else torch.int64)  # which hold narrower types exactly
    cost, device_type = cost.contiguous(), "cpu" if cost.is_cpu else "cuda"
    num_rows, num_cols = _contiguous(num_rows), _contiguous(num_cols)
    total, columns, status = empty_results(cost)
    batch = _BatchFields(
        cost=_address(cost, cost.dtype, device_type),
        dtype=DTYPE_CODES[cost.dtype],
        problems=status.numel(),
        rows=cost.size(-2),
        cols=cost.size(-1),
        num_rows=_address(num_rows, torch.int64, device_type),
        num_cols=_address(num_cols, torch.int64, device_type),
        maximize=maximize,
        columns=columns.data_ptr(),
        total=total.data_ptr(),
        status=status.data_ptr(),
    )
    if cost.is_cpu:
        return total, columns, status, C.solve_assignments(batch, *_on_cpu())
    workspace = torch.empty_like(cost) if C.cuda_needs_workspace(batch) else None
    may_give_up = wait and max(batch.rows, batch.cols) > WARP_SIZE
    sizes = batch.problems, batch.rows, batch.cols
    patience = _patience(*sizes, _multiprocessors(cost.get_device())) if may_give_up else 0
    failed = _launch(cost, C.cuda_solve_assignments, batch, address(workspace, cost.dtype, device_type), wait, patience)
    if failed and may_give_up:
        failed = _finish_on_cpu(cost, num_rows, num_cols, maximize, (total, columns, status))
    return total, columns, status, failed


def _finish_on_cpu(
    cost: Tensor, num_rows: Tensor | None, num_cols: Tensor | None, maximize: bool, results: tuple[Tensor, ...]
) -> bool:
    """Fills in the total, columns and status of the problems that a GPU gave up. Returns whether any has failed."""
    status = results[2]
    left = (status.flatten() == GAVE_UP).nonzero()[:, 0]

    def by_problem(tensor: Tensor) -> Tensor:
        return tensor.view(status.numel(), *tensor.shape[status.dim() :])

    def those_left(tensor: Tensor) -> Tensor:
        signed = tensor.view(torch.int64) if tensor.dtype == torch.uint64 else tensor  # which a GPU can index
        return by_problem(signed)[left].cpu().view(tensor.dtype)

    rows, cols = (None if sizes is None else those_left(sizes) for sizes in (num_rows, num_cols))
    for result, found in zip(results, solve(those_left(cost), rows, cols, maximize, True)[:3], strict=True):
        by_problem(result)[left] = found.to(result.device)
    return bool(status.any())


def solve_array(cost: object, maximize: bool, limit: float | None) -> tuple[np.ndarray, np.ndarray] | int | None:
    """SciPy's result, or a status. None unless `cost` is a contiguous NumPy matrix of a type in `DTYPE_CODES`, which
    must be a float type if there is a cost limit."""
    if limit is None:
        return C.solve_array(cost, bool(maximize), INSTRUCTION_SETS[instruction_set()])
    return C.solve_limited_array(cost, bool(maximize), INSTRUCTION_SETS[instruction_set()], limit)


def _vector_bytes(nodes: Tensor) -> int:
    """How much of an embedding the matching kernels load at once."""
    return CUDA_VECTOR_BYTES if nodes.is_cuda else nodes.itemsize


def _prepared(side: Side) -> Side:
    """Contiguous, with rows of whole aligned vectors. Channels of zeros change no distance."""
    nodes, vector = side.nodes, _vector_bytes(side.nodes)
    if spare := -nodes.shape[1] % (vector // nodes.itemsize):
        nodes = torch.nn.functional.pad(nodes, (0, spare))
    nodes = nodes.contiguous()
    if nodes.data_ptr() % vector:
        nodes = nodes.clone()
    return Side(nodes, side.ptr.contiguous(), side.max_size, _contiguous(side.partners))


def _matching_fields(left: Side, right: Side, p: int, all_pairs: bool) -> tuple:
    """`Matching` of csrc/assignment.h."""
    dtype, device_type, width = left.nodes.dtype, left.nodes.device.type, left.nodes.shape[1]

    def graphs_fields(side: Side) -> tuple[int, ...]:
        nodes, ptr = _address(side.nodes, dtype, device_type), _address(side.ptr, torch.int64, device_type)
        partners = _address(side.partners, torch.int16, device_type)
        return nodes, ptr, side.num_graphs, len(side.nodes), side.max_size, partners

    return graphs_fields(left), graphs_fields(right), DTYPE_CODES[dtype], width, p, all_pairs


def match(left: Side, right: Side, p: int, distances: Tensor) -> None:
    """Fills `distances` (`[B]`, or `[B1, B2]` for all pairs), and the partners of matched nodes."""
    if not _has_kernel(distances):
        left_copy, right_copy, result = left.cpu(), right.cpu(), torch.empty_like(distances, device="cpu")
        match(left_copy, right_copy, p, result)
        distances.copy_(result)
        for side, copy in (left, left_copy), (right, right_copy):
            if side.partners is not None and copy.partners is not None:
                side.partners.copy_(copy.partners)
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
        return match_gradient(upstream.cpu(), left.cpu(), right.cpu(), p).to(upstream.device)
    width = left.nodes.shape[1]
    left, right = _prepared(left), _prepared(right)
    out = torch.empty_like(left.nodes)
    matching = _matching_fields(left, right, p, upstream.dim() == 2)
    _check_memory(upstream)
    left_stride, right_stride = upstream.stride() if upstream.dim() == 2 else (upstream.stride(0), 0)
    gradient = upstream.data_ptr(), left_stride, right_stride, out.data_ptr()
    if out.is_cpu:
        C.matching_backward(matching, gradient, *_on_cpu())
    else:
        _launch(out, C.cuda_matching_backward, matching, gradient)
    return out if out.shape[1] == width else out[:, :width].contiguous()
