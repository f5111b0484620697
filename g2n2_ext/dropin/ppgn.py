"""The PPGN block with its authors' constructor and call signature."""

import functools
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor

from g2n2_ext import nn
from g2n2_ext.layout import PairLayout
from g2n2_ext.native import is_unwatched
from g2n2_ext.offsets import MAX_NODES, MAX_PAIRS
from g2n2_ext.ops.channels import with_channels

_CPU = torch.device("cpu")


class RegularBlock(nn.PPGNLayer):
    """`nn.PPGNLayer` on `[B, C, n, n]`, with its depth in `config.architecture.depth_of_mlp`."""

    def __init__(self, config: Any, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, config.architecture.depth_of_mlp)

    @classmethod
    def from_published(cls, state_dict: Mapping[str, Tensor]) -> Self:
        plain = nn.PPGNLayer.from_published(state_dict)
        config = SimpleNamespace(architecture=SimpleNamespace(depth_of_mlp=len(plain.mlp1.convs)))
        block = cls(config, plain.pair_in, plain.pair_out).to(plain.skip.conv.weight)
        block.load_state_dict(state_dict)
        return block

    def forward(self, inputs: Tensor, sizes: Sequence[int] | Tensor | None = None) -> Tensor:  # type: ignore[override]
        """`[B, out_features, n, n]`. As in a convolution, a channels-last input gives a channels-last result.

        Every entry counts as real, unless `sizes` gives each graph's node count. Then padding is not read, costs
        nothing, and comes out as zero.
        """
        shape = inputs.shape
        if len(shape) != 4 or shape[1] != self.pair_in or shape[2] != shape[3]:
            raise ValueError(f"inputs must have shape [B, {self.pair_in}, n, n], not {list(shape)}")
        graphs, channels, size, _ = shape
        if sizes is None:  # with the channels last, the entries already lie as pair features do
            layout = equal_layout(graphs, size, inputs.device)
            pairs = with_channels(inputs, layout, last=True).permute(0, 2, 3, 1).view(graphs * size * size, channels)
            out = super().forward(pairs, layout)
            out = out.view(graphs, size, size, out.shape[1]).permute(0, 3, 1, 2)
        else:
            layout = PairLayout.from_sizes(sizes, inputs.device)
            if layout.num_graphs != graphs or layout.max_size > size:
                raise ValueError(f"sizes must hold {graphs} node counts of at most {size}, to fit inputs")
            pairs = layout.from_dense(with_channels(inputs, layout, last=True), channels_last=False)
            out = layout.to_dense(super().forward(pairs, layout), size=size)
        return with_channels(out, layout, last=not inputs.is_contiguous() and inputs.stride(1) == 1)


@functools.lru_cache(maxsize=1)  # a model's blocks all ask for the same one
def _equal_on_cpu(graphs: int, size: int) -> PairLayout:
    return PairLayout.from_sizes(torch.full((graphs,), size, device="cpu"))


def equal_layout(graphs: int, size: int, device: torch.device) -> PairLayout:
    """It neither waits for the device nor stops a compilation or a capture."""
    if size > MAX_NODES or graphs * size * size > MAX_PAIRS:
        raise ValueError(f"inputs is past the limit of {MAX_NODES:,} nodes in a graph or {MAX_PAIRS:,} pairs")
    if device == _CPU and is_unwatched():
        return _equal_on_cpu(graphs, size)
    ptr, node = torch.arange(graphs + 1, device=device) * size, torch.arange(graphs * size, device=device)
    source = node.int()[:, None].repeat(1, size).flatten()
    return PairLayout(ptr, ptr * size, node // size, node * size + node % size, source, size, False)
