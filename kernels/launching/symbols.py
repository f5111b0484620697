"""What stands for sizes and tensors while a plan is built. Each holds the source that computes it for a batch."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

import torch

ALIGNMENT = 16  # bytes; the widest vector that a thread loads


@dataclass(frozen=True)
class Size:
    """An integer that depends on the batch."""

    source: str
    multiple: int = 1  # a number that is known to divide it

    def __str__(self) -> str:
        return self.source

    def __add__(self, other: "Size | int") -> "Size":
        return self if other == 0 else Size(f"({self} + {other})", math.gcd(self.multiple, known_divisor(other)))

    def __mul__(self, other: "Size | int") -> Any:
        if other in (0, 1):
            return self if other else 0
        multiple = self.multiple * known_divisor(other)
        if isinstance(other, int) and (scaled := re.fullmatch(r"\((.*) \* (\d+)\)", self.source)):
            return Size(f"({scaled[1]} * {int(scaled[2]) * other})", multiple)
        return Size(f"({self} * {other})", multiple)

    def __floordiv__(self, other: "Size | int") -> "Size":
        return self if other == 1 else Size(f"({self} // {other})")

    def __rfloordiv__(self, other: int) -> "Size":
        return Size(f"({other} // {self})")

    __radd__, __rmul__ = __add__, __mul__


def known_divisor(size: Size | int) -> int:
    return size.multiple if isinstance(size, Size) else size


def ceil_div(count: Any, step: int | Size) -> Any:
    return (count + (step + -1)) // step


def round_up(count: Any, step: int) -> Any:
    return count if isinstance(count, Size) and count.multiple % step == 0 else ceil_div(count, step) * step


def smaller(one: Size | int, other: Size | int) -> Size:
    return Size(f"({one} if {one} < {other} else {other})")  # a call of `min` takes four times as long


def larger(one: Size | int, other: Size | int) -> Size:
    return Size(f"({one} if {one} > {other} else {other})")


def power_of_two(count: int, least: int = 1) -> int:
    return max(least, 1 << (count - 1).bit_length())


@dataclass(frozen=True)
class Buffer:
    """An argument, a result, or a part of the workspace or of the saved tensor."""

    address: str
    num_bytes: Size | int
    is_aligned: bool = True


@dataclass(frozen=True)
class Pointer:
    buffer: Buffer
    dtype: torch.dtype
    offset: Size | int = 0  # in bytes

    def at(self, elements: Size | int) -> "Pointer":
        return replace(self, offset=self.offset + elements * self.dtype.itemsize)

    @property
    def is_aligned(self) -> bool:
        return self.buffer.is_aligned and known_divisor(self.offset) % ALIGNMENT == 0

    def __str__(self) -> str:
        return self.buffer.address if self.offset == 0 else f"({self.buffer.address} + {self.offset})"


@dataclass(frozen=True)
class Symbol:
    """A tensor that a pass takes or returns."""

    name: str
    shape: tuple[Any, ...]
    dtype: torch.dtype

    @property
    def data(self) -> Pointer:
        return Pointer(Buffer(f"{self.name}_at", math.prod(self.shape) * self.dtype.itemsize), self.dtype)


@dataclass(frozen=True)
class LayoutSymbols:
    """A `PairLayout`."""

    num_graphs = Size("num_graphs")
    num_nodes = Size("num_nodes")
    num_pairs = Size("num_pairs")
    typical_size = num_pairs // num_nodes  # the size of the average node's graph
    ptr = Pointer(Buffer("layout_ptr_at", (num_graphs + 1) * 8, False), torch.int64)
    pair_ptr = Pointer(Buffer("layout_pair_ptr_at", (num_graphs + 1) * 8, False), torch.int64)
    batch = Pointer(Buffer("layout_batch_at", num_nodes * 8, False), torch.int64)
    diagonal = Pointer(Buffer("layout_diagonal_at", num_nodes * 8, False), torch.int64)
    source = Pointer(Buffer("layout_source_at", num_pairs * 4, False), torch.int32)
    real_nodes = ptr.at(num_graphs)
    real_pairs = pair_ptr.at(num_graphs)
