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
    """How `blocks.dot` multiplies. "split" gives float32 accuracy on tensor cores."""
    if dtype != torch.float32:
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "split"


def repays_preparing(rows: torch.Tensor) -> bool:
    return rows.shape[0] >= MANY_ROWS and rows.shape[1] > 16


MANY_ROWS = 8192


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def _tiles(warps: int, stages: int, **blocks: Any) -> Tiles:
    return blocks | {"num_warps": warps, "num_stages": stages}


@functools.cache
def projection(channels: int, precision: str) -> Tiles:
    return _tiles(4, 1, ROWS=64, BLOCK_C=fit(channels, 64), STEP=fit(channels, 64))


@functools.cache
def projection_backward(channels: int, precision: str) -> Tiles:
    return _tiles(4, 1, ROWS=64, BLOCK_C=fit(channels, 64), STEP=fit(channels, 64))


def mlp(rows: int, channels: int, hidden: int, outputs: int, joined: int, precision: str) -> Tiles:
    return _tiles(4, 2, ROWS=64, STEP=fit(channels, 32), BLOCK_H=fit(hidden, 64), BLOCK_O=fit(outputs, 64))


def mlp_backward(rows: int, channels: int, hidden: int, outputs: int, joined: int, precision: str) -> Tiles:
    return _tiles(
        4,
        2,
        ROWS=64,
        STEP_O=fit(outputs, 64),
        BLOCK_H=fit(hidden, 32),
        STEP_H=fit(hidden, 32),
        BLOCK_C=fit(channels, 64),
    )


def weight_gradients(rows: int, left: int, right: int, precision: str) -> Tiles:
    return _tiles(4, 2, ROWS=32, BLOCK_L=fit(left, 64), BLOCK_R=fit(right, 32), PRECISION=precision)


@functools.cache
def linear(inputs: int, outputs: int, precision: str) -> Tiles:
    return _tiles(4, 2, ROWS=128, STEP=fit(inputs, 32), BLOCK_O=fit(outputs, 64), PRECISION=precision)


@functools.cache
def planar_matmul(typical_size: int, precision: str) -> Tiles:
    return _tiles(1, 1, TILE=32, STEP=16, PRECISION=precision)


@functools.cache
def row_major_matmul(channels: int) -> Tiles:
    return _tiles(1, 1, TILE=8, BLOCK_C=min(1 << (channels - 1).bit_length(), 32))


@functools.cache
def matvec(channels: int, width: int, typical_size: int, precision: str) -> Tiles:
    return _tiles(2, 2, STEP=16, BLOCK_C=fit(channels, 64), BLOCK_D=fit(width, 64), PRECISION="ieee")


@functools.cache
def matvec_grad_pairs(channels: int, width: int, typical_size: int, precision: str) -> Tiles:
    return _tiles(2, 1, ROWS=32, BLOCK_C=fit(channels, 64), STEP=fit(width, 32), PRECISION=precision)


@functools.cache
def matvec_grad_x(width: int, typical_size: int, precision: str) -> Tiles:
    return _tiles(4, 3, ROWS=16, STEP=64, BLOCK_D=fit(width, 64), PRECISION=precision)


def runs(device: torch.device, warps_per_run: int) -> int:
    """Into how many runs of rows a weight's gradient is split, to fill the device."""
    return ceil_div(8 * multiprocessors(device), warps_per_run)


@functools.cache
def finish_block() -> int:
    return 4096 if triton.knobs.runtime.interpret else 32  # the interpreter's time goes by programs
