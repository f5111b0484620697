"""The published layers that `patch` knows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from g2n2_ext.dropin import dense
from g2n2_ext.dropin.g2n2 import G2N2Layer
from g2n2_ext.dropin.ppgn import RegularBlock
from g2n2_ext.layout import PairLayout


class KnownLayer(NamedTuple):
    title: str
    marks: tuple[str, ...]  # names of parameters, which make a module a candidate
    build: Callable[[Any], nn.Module]  # a drop-in of the candidate's shape, with any weights
    example: Callable[[Any], tuple[Any, ...]]  # small arguments for the drop-in, on the CPU
    attributes: tuple[str, ...] = ()  # a candidate also has these, where the parameters' names are common ones


def _g2n2_example(layer: G2N2Layer) -> tuple[Any, ...]:
    layout = PairLayout.from_sizes([3, 4])
    first, ends = layout.ptr[layout.batch], layout.pair_nodes()
    edge_index, node_index = torch.cat([first[ends[:1]], ends]), torch.stack([first, torch.arange(layout.num_nodes)])
    x, pairs = torch.randn(layout.num_nodes, layer.node_in), torch.randn(layout.num_pairs, layer.pair_in)
    return x, edge_index, node_index, pairs, layout.batch, layout.batch[ends[0]], layout.sizes


def _attention(kind: type[dense.EdgeAttention], marks: tuple[str, ...]) -> KnownLayer:
    def build(module: Any) -> nn.Module:
        width = module.get_parameter(marks[0]).shape[1]
        return kind(width, width // module.d_k, float(getattr(module.dropout, "p", module.dropout)))

    def example(layer: dense.EdgeAttention) -> tuple[Any, ...]:
        # No padding, because the published layer leaves arbitrary values there. The mask still shows its polarity.
        query, key, value = torch.randn(3, 2, 4, 4, layer.channels)
        return query, key, value, torch.zeros(2, 4, 4, 4, dtype=torch.bool)

    return KnownLayer(f"the Edge Transformer's {kind.__name__}", marks, build, example, ("d_k", "dropout"))


def _triangle(kind: Callable[[int], nn.Module]) -> KnownLayer:
    """Both directions have the same parameters, so only the trial tells them apart."""

    def example(layer: Any) -> tuple[Any, ...]:
        nodes = (torch.arange(4) < torch.tensor([[4], [3]])).float()
        return torch.randn(2, 4, 4, layer.channels), nodes[:, :, None] * nodes[:, None]

    marks = ("norm_in.weight", "p_in.weight", "g_in.weight", "p_out.weight", "g_out.weight")
    return KnownLayer("Boltz's triangle multiplication", marks, lambda module: kind(len(module.p_out.weight)), example)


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
    _attention(dense.EdgeAttention, tuple(f"linears.{place}.weight" for place in range(5))),
    _attention(dense.FastEdgeAttention, ("qlin.weight", "klin.weight", "v1lin.weight", "v2lin.weight", "olin.weight")),
    _triangle(dense.TriangleMultiplicationOutgoing),
    _triangle(dense.TriangleMultiplicationIncoming),
)
