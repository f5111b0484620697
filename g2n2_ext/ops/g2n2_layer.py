"""A whole G²N² layer as one op, from x `[N, D]` and pairs `[P, C]` to x `[N, E]` and pairs `[P, O]`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from g2n2_ext.backends.contract import G2N2Weights, Kernels, UpdateWeights
from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.checks import Shape
from g2n2_ext.ops.fused import FusedOp
from g2n2_ext.ops.products import FORMULAS
from g2n2_ext.ops.update import mlp_shapes, update_shapes

_NODE_SIDE = [name for name in G2N2Weights._fields if name not in UpdateWeights._fields]


class G2N2LayerOp(FusedOp):
    result_count = 2

    def check(self, layout: PairLayout, x: Tensor, pairs: Tensor, weights: G2N2Weights) -> None:
        layout.check_nodes("x", x)
        layout.check_pairs("pairs", pairs)

    def weight_shapes(self, layout: PairLayout, x: Tensor, pairs: Tensor, weights: G2N2Weights) -> list[Shape]:
        node_channels = x.shape[1]
        on_pairs = update_shapes(weights.on_pairs, pairs.shape[1], node_channels)
        mixing = weights.output.shape[0], node_channels, node_channels
        return [*on_pairs, mixing, *mlp_shapes(weights.node_hidden, weights.node_output, node_channels, "node_")]

    def result_shapes(self, layout: PairLayout, x: Tensor, pairs: Tensor, weights: G2N2Weights) -> list[Shape]:
        return [(x.shape[0], weights.node_output.shape[0]), (pairs.shape[0], weights.output.shape[0])]

    def formula(self, layout: PairLayout, x: Tensor, pairs: Tensor, weights: G2N2Weights) -> tuple[Tensor, Tensor]:
        return FORMULAS.g2n2_layer(x, pairs, weights, layout)

    def forward(
        self, kernels: Kernels, layout: PairLayout, x: Tensor, pairs: Tensor, weights: G2N2Weights, keep: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        return kernels.g2n2_layer(x, pairs, weights, layout, keep)

    def saved_size(self, kernels: Kernels, layout: PairLayout, x: Tensor, pairs: Tensor, weights: G2N2Weights) -> int:
        return kernels.g2n2_layer_saved_size(x, pairs, weights, layout)

    def kept_results(self, results: Sequence[Any], options: Sequence[Any]) -> Sequence[Any]:
        _, new_pairs = results
        return (new_pairs,)

    def unreached(self, grads: Sequence[Tensor | None]) -> Sequence[str]:
        grad_x, _ = grads
        return _NODE_SIDE if grad_x is None else ()

    def backward(
        self,
        kernels: Kernels,
        layout: PairLayout,
        x: Tensor,
        pairs: Tensor,
        weights: G2N2Weights,
        grad_x: Tensor | None,
        grad_pairs: Tensor | None,
        new_pairs: Tensor,
        saved: Tensor,
    ) -> tuple[Tensor, Tensor, G2N2Weights]:
        if grad_x is None and grad_pairs is None:
            raise TypeError("grad_x and grad_pairs must not both be None")
        return kernels.g2n2_layer_backward(grad_x, grad_pairs, x, pairs, weights, new_pairs, saved, layout)


G2N2_LAYER = G2N2LayerOp("g2n2_layer")
