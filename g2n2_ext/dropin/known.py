"""The published layers that `patch` knows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from g2n2_ext.dropin.g2n2 import G2N2Layer
from g2n2_ext.dropin.ppgn import RegularBlock
from g2n2_ext.layout import PairLayout


class KnownLayer(NamedTuple):
    title: str
    marks: tuple[str, ...]  # names of parameters, which make a module a candidate
    build: Callable[[Any], nn.Module]  # a drop-in of the candidate's shape, with any weights
    example: Callable[[Any], tuple[Any, ...]]  # small arguments for the drop-in, on the CPU


def _g2n2_example(layer: G2N2Layer) -> tuple[Any, ...]:
    layout = PairLayout.from_sizes([3, 4])
    first, ends = layout.ptr[layout.batch], layout.pair_nodes()
    edge_index, node_index = torch.cat([first[ends[:1]], ends]), torch.stack([first, torch.arange(layout.num_nodes)])
    x, pairs = torch.randn(layout.num_nodes, layer.node_in), torch.randn(layout.num_pairs, layer.pair_in)
    return x, edge_index, node_index, pairs, layout.batch, layout.batch[ends[0]], layout.sizes


KNOWN_LAYERS = (
    KnownLayer(
        "G²N²'s G2N2Layer",
        ("L5.weight", "mlp_edge.0.weight", "agg.weight"),
        lambda module: G2N2Layer.from_published(module.state_dict()),
        _g2n2_example,
    ),
    KnownLayer(
        "PPGN's RegularBlock",
        ("mlp1.convs.0.weight", "mlp2.convs.0.weight", "skip.conv.weight"),
        lambda module: RegularBlock.from_published(module.state_dict()),
        lambda block: (torch.randn(2, block.pair_in, 4, 4),),
    ),
)
