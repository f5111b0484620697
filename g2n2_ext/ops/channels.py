"""Dense batches `[B, C, n, n]` from one memory format to the other, which PyTorch's CPU copy does slowly."""

import torch
from torch import Tensor

from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.plan import cpu_backend
from g2n2_ext.ops.registry import PairOp

SMALLEST_SWAP = 2**13  # numbers; below it, the call costs more than the copy


def with_channels(dense: Tensor, layout: PairLayout, last: bool) -> Tensor:
    """`dense`, which has a matrix per graph of `layout`, contiguous with its channels last or else first."""
    wanted, other = (torch.channels_last, torch.contiguous_format)[:: 1 if last else -1]
    swaps = dense.is_contiguous(memory_format=other) and not dense.is_contiguous(memory_format=wanted)
    worth_it = swaps and (torch.compiler.is_compiling() or dense.numel() >= SMALLEST_SWAP)
    if not (worth_it and (backend := cpu_backend(dense))):
        return dense.contiguous(memory_format=wanted)
    blocks = dense.flatten(2) if last else dense.flatten(2).mT
    swapped = SWAP_AXES(backend, layout, blocks)
    return (swapped.mT if last else swapped).unflatten(2, dense.shape[2:])


SWAP_AXES = PairOp(
    "swap_axes",
    "Tensor blocks",
    "Tensor",
    run=lambda kernels, layout, blocks: kernels.swap_axes(blocks, layout),
    fake=lambda layout, blocks: blocks.new_empty(blocks.mT.shape),
)
SWAP_AXES.register_backward(lambda backend, layout, grads, *_: [SWAP_AXES(backend, layout, *grads)])
