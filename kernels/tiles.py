"""The rules that pick each kernel's tiles, from widths, dtype and a coarse size class. Never from exact sizes."""

import functools
from typing import Any

import torch
import triton

from g2n2_ext.kernels.tile_table import TABLE

Tiles = dict[str, Any]

MANY_ROWS = 8192  # fewer leave most of a GPU idle, so that latency counts and not throughput

# What the numbers in a row of the table mean, before its warps and stages. SIMT: do without tensor cores.
COLUMNS = {
    "projection": ("ROWS", "BLOCK_C", "STEP"),
    "projection_backward": ("ROWS", "BLOCK_C", "STEP"),
    "mlp": ("ROWS", "STEP", "BLOCK_H", "BLOCK_O"),
    "mlp_backward": ("ROWS", "STEP_O", "BLOCK_H", "STEP_H", "BLOCK_C"),
    "sums": ("ROWS", "BLOCK_L", "BLOCK_R", "SIMT", "WARPS_PER_SM"),
    "linear": ("ROWS", "STEP", "BLOCK_O"),
    "planar": ("TILE", "STEP", "SIMT"),
    "row_major": ("TILE", "BLOCK_C"),
    "matvec": ("STEP", "BLOCK_C", "BLOCK_D", "SIMT"),
    "grad_pairs": ("ROWS", "BLOCK_C", "STEP", "SIMT"),
    "grad_x": ("ROWS", "STEP", "BLOCK_D", "SIMT"),
}


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def plane_stride(rows: torch.Tensor) -> int:
    return ceil_div(rows.shape[0], 16) * 16


def precision(dtype: torch.dtype) -> str:
    """How `blocks.dot` multiplies. "split" gives float32 accuracy on tensor cores, and "ieee" suits half types."""
    if dtype != torch.float32:
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "split"


def repays_preparing(rows: torch.Tensor) -> bool:
    return rows.shape[0] >= MANY_ROWS and rows.shape[1] > 16


@functools.cache
def choose(kernel: str, kind: str, precision: str, **widths: int) -> Tiles:
    """A row of the table as a launch's keywords, with each block that `widths` names cut down to that width."""
    tiles: Tiles = dict(zip((*COLUMNS[kernel], "num_warps", "num_stages"), TABLE[kernel][kind], strict=True))
    least = 1 if kernel == "row_major" else 16  # what `tl.dot` takes
    for name, width in widths.items():
        tiles[name] = min(tiles[name], max(least, 1 << (width - 1).bit_length()))
    if shared_memory() < 160 * 1024:  # pipeline stages multiply the need, past what consumer cards have
        tiles["num_stages"] = 1
    if "SIMT" in tiles:
        tiles["PRECISION"] = "ieee" if tiles.pop("SIMT") else precision
    return tiles


def _kind(width: int, precision: str, rows: int = MANY_ROWS) -> str:
    if precision == "ieee":
        kind = "half, up to 32" if width <= 32 else "half, wide"
    else:
        kind = "up to 8" if width <= 8 else "up to 16" if width <= 16 else "up to 32" if width <= 32 else "wide"
    return kind if rows >= MANY_ROWS else f"{kind}, few rows"


def projection(kernel: str, channels: int, precision: str) -> Tiles:
    return choose(kernel, _kind(channels, precision), precision, BLOCK_C=channels, STEP=channels)


def mlp(rows: int, channels: int, hidden: int, outputs: int, precision: str) -> Tiles:
    kind = _kind(max(channels, outputs // 2), precision, rows)
    return choose("mlp", kind, precision, STEP=channels, BLOCK_H=hidden, BLOCK_O=outputs)


def mlp_backward(rows: int, channels: int, hidden: int, outputs: int, precision: str) -> Tiles:
    kind = _kind(channels, precision, rows)
    return choose("mlp_backward", kind, precision, STEP_O=outputs, BLOCK_H=hidden, STEP_H=hidden, BLOCK_C=channels)


def sums(rows: int, left: int, right: int, precision: str) -> Tiles:
    return choose("sums", _kind(right, precision, rows), precision, BLOCK_L=left, BLOCK_R=right)


def linear(inputs: int, outputs: int, precision: str) -> Tiles:
    return choose("linear", "wide" if outputs > 64 else "up to 64", precision, STEP=inputs, BLOCK_O=outputs)


def planar(typical_size: int, precision: str) -> Tiles:
    kind = "small graphs" if typical_size < 48 else "medium graphs" if typical_size < 256 else "large graphs"
    return choose("planar", kind, precision)


def row_major(channels: int) -> Tiles:
    return choose("row_major", "any", "ieee", BLOCK_C=channels)


def matvec(channels: int, width: int, precision: str) -> Tiles:
    return choose("matvec", _kind(max(channels, width), precision), precision, BLOCK_C=channels, BLOCK_D=width)


def grad_pairs(channels: int, width: int, precision: str) -> Tiles:
    return choose("grad_pairs", _kind(max(channels, width), precision), precision, BLOCK_C=channels, STEP=width)


def grad_x(channels: int, width: int, precision: str) -> Tiles:
    return choose("grad_x", _kind(max(channels, width), precision), precision, BLOCK_D=width)


def shared_memory() -> int:
    """The bytes that a program may use on each of this machine's GPUs."""
    devices: Any = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return min((device.shared_memory_per_block_optin for device in devices if device.major >= 8), default=0)


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


@functools.cache
def finish_block() -> int:
    return 4096 if triton.knobs.runtime.interpret else 32  # the interpreter's time goes by programs
