"""The rules that pick each kernel's tiles, from widths, dtype and a coarse size class. Never from exact sizes."""

import functools
from typing import Any

import torch
import triton

Tiles = dict[str, Any]


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def fit(width: int, most: int) -> int:
    """The power of two that covers `width`, from 16, the least that `tl.dot` takes, up to `most`."""
    return min(max(16, 1 << (width - 1).bit_length()), most)


def plane_stride(rows: torch.Tensor) -> int:
    return ceil_div(rows.shape[0], 16) * 16


def precision(dtype: torch.dtype) -> str:
    """`tl.dot`'s input precision. Three TF32 products give float32 accuracy on tensor cores."""
    if dtype != torch.float32:
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def projection(channels: int, precision: str) -> Tiles:
    return dict(
        ROWS=64, BLOCK_C=fit(channels, 64), STEP=fit(channels, 32), PRECISION=precision, num_warps=4, num_stages=2
    )


def projection_backward(channels: int, precision: str) -> Tiles:
    return dict(
        ROWS=64, BLOCK_C=fit(channels, 64), STEP=fit(channels, 32), PRECISION=precision, num_warps=4, num_stages=1
    )


def mlp(channels: int, hidden: int, outputs: int, precision: str) -> Tiles:
    return dict(
        ROWS=64, BLOCK_C=fit(channels, 32), BLOCK_H=fit(hidden, 64), BLOCK_O=fit(outputs, 64),
        PRECISION=precision, num_warps=4, num_stages=1,
    )  # fmt: skip


def mlp_backward(channels: int, hidden: int, outputs: int, precision: str) -> Tiles:
    return dict(
        ROWS=64, BLOCK_C=fit(channels, 64), BLOCK_H=fit(hidden, 32), BLOCK_O=fit(outputs, 32),
        PRECISION=precision, num_warps=4, num_stages=1,
    )  # fmt: skip


def weight_gradients(left: int, right: int, precision: str) -> Tiles:
    return dict(ROWS=32, BLOCK_L=fit(left, 64), BLOCK_R=fit(right, 32), PRECISION=precision, num_warps=4, num_stages=2)


def linear(inputs: int, outputs: int, precision: str) -> Tiles:
    return dict(
        ROWS=128, STEP=fit(inputs, 32), BLOCK_O=fit(outputs, 64), PRECISION=precision, num_warps=4, num_stages=2
    )


def planar_matmul(typical_size: int, precision: str) -> Tiles:
    if typical_size < 48:
        return dict(TILE=32, STEP=32, PRECISION=precision, num_warps=2, num_stages=1)
    return dict(TILE=64, STEP=32, PRECISION=precision, num_warps=4, num_stages=2)


def row_major_matmul(channels: int) -> Tiles:
    return dict(TILE=8, BLOCK_C=min(1 << (channels - 1).bit_length(), 32), num_warps=1, num_stages=1)


def matvec(channels: int, width: int, typical_size: int, precision: str) -> Tiles:
    return dict(
        STEP=32, BLOCK_C=fit(channels, 64), BLOCK_D=fit(width, 64), PRECISION=precision, num_warps=2, num_stages=1
    )


def matvec_grad_pairs(channels: int, width: int, typical_size: int, precision: str) -> Tiles:
    return dict(ROWS=32, BLOCK_C=fit(channels, 64), STEP=fit(width, 32), PRECISION=precision, num_warps=2, num_stages=1)


def matvec_grad_x(width: int, typical_size: int, precision: str) -> Tiles:
    return dict(ROWS=32, STEP=64, BLOCK_D=fit(width, 64), PRECISION=precision, num_warps=4, num_stages=2)


def runs(device: torch.device, tiles_per_run: int) -> int:
    """Into how many runs of rows a weight's gradient is split, to fill the device."""
    return ceil_div(2 * multiprocessors(device), tiles_per_run)


def finish_block() -> int:
    return 4096 if triton.knobs.runtime.interpret else 32  # the interpreter's time goes by programs
