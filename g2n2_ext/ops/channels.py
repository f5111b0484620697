"""Dense batches `[B, C, n, n]` from one memory format to the other, which PyTorch's CPU copy does slowly."""

import torch
from torch import Tensor

from g2n2_ext.backends.cpu import CpuKernels
from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.base import PairOp, cpu_backend
from g2n2_ext.ops.checks import Shape

SMALLEST_SWAP = 2**13  # numbers; below it, the call costs more than the copy


def with_channels(dense: Tensor, layout: PairLayout, last: bool) -> Tensor:
    """`dense`, which has a matrix per graph of `layout`, contiguous with its channels last or else first."""
    wanted = torch.channels_last if last else torch.contiguous_format
    is_large = torch.compiler.is_compiling() or dense.numel() >= SMALLEST_SWAP
    other = torch.contiguous_format if last else torch.channels_last
    swaps = is_large and dense.is_contiguous(memory_format=other) and not dense.is_contiguous(memory_format=wanted)
    if not (swaps and (backend := cpu_backend(dense))):
        return dense.contiguous(memory_format=wanted)
    blocks = dense.flatten(2) if last else dense.flatten(2).mT
    swapped = SWAP_AXES.apply(backend, layout, blocks)
    return (swapped.mT if last else swapped).unflatten(2, dense.shape[2:])


class SwapAxes(PairOp):
    """From `[B, R, S]` to a contiguous `[B, S, R]`."""

    is_cpu_only = True

    def check(self, layout: PairLayout, blocks: Tensor) -> None:
        if blocks.dim() != 3 or blocks.shape[0] != layout.num_graphs or blocks.device != layout.device:
            found = f"{list(blocks.shape)} on {blocks.device}"
            raise ValueError(f"blocks must be [{layout.num_graphs}, R, S] on {layout.device}, not {found}")

    def result_shapes(self, layout: PairLayout, blocks: Tensor) -> list[Shape]:
        graphs, rows, columns = blocks.shape
        return [(graphs, columns, rows)]

    def formula(self, layout: PairLayout, blocks: Tensor) -> Tensor:
        return blocks.mT.contiguous()

    def forward(self, kernels: CpuKernels, layout: PairLayout, blocks: Tensor) -> Tensor:
        return kernels.swap_axes(blocks, layout)

    def gradients(self, backend: str, layout: PairLayout, blocks: Tensor, grad: Tensor) -> tuple[Tensor]:
        return (self.apply(backend, layout, grad),)


SWAP_AXES = SwapAxes("swap_axes")
