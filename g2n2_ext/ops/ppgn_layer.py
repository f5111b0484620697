"""A whole PPGN layer of the usual depth as one op, from pairs `[P, C]` to `[P, O]`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from g2n2_ext.backends.contract import Kernels, PPGNWeights
from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.checks import Shape, free_size
from g2n2_ext.ops.fused import FusedOp, leaves_maps_to_torch
from g2n2_ext.ops.products import FORMULAS

DEPTH = 2


class PPGNLayerOp(FusedOp):
    def check(self, layout: PairLayout, pairs: Tensor, weights: PPGNWeights) -> None:
        layout.check_pairs("pairs", pairs)

    def weight_shapes(self, layout: PairLayout, pairs: Tensor, weights: PPGNWeights) -> list[Shape]:
        inputs, outputs = pairs.shape[1], free_size("skip_bias", weights.skip_bias, dims=1)
        kernel = (1, 1) if weights.skip_weight.dim() == 4 else ()  # a 1×1 convolution's weight serves as it is
        mlp = (outputs, inputs, *kernel), (outputs,), (outputs, outputs, *kernel), (outputs,)
        return [*mlp, *mlp, (outputs, inputs + outputs, *kernel), (outputs,)]

    def result_shapes(self, layout: PairLayout, pairs: Tensor, weights: PPGNWeights) -> list[Shape]:
        return [(pairs.shape[0], weights.skip_bias.shape[0])]

    def prefers_formula(self, backend: str, dtype: torch.dtype, arguments: Sequence[Any]) -> bool:
        _, weights = arguments
        return backend == "reference" or leaves_maps_to_torch(backend, dtype, weights.skip_bias.shape[0])

    def formula(self, layout: PairLayout, pairs: Tensor, weights: PPGNWeights) -> Tensor:
        return FORMULAS.ppgn_layer(pairs, weights, layout)

    def forward(
        self, kernels: Kernels, layout: PairLayout, pairs: Tensor, weights: PPGNWeights, keep: bool
    ) -> tuple[Tensor, Tensor]:
        return kernels.ppgn_layer(pairs, weights, layout, keep)

    def saved_size(self, kernels: Kernels, layout: PairLayout, pairs: Tensor, weights: PPGNWeights) -> int:
        return kernels.ppgn_layer_saved_size(pairs, weights, layout)

    def backward(
        self, kernels: Kernels, layout: PairLayout, pairs: Tensor, weights: PPGNWeights, grad: Tensor, saved: Tensor
    ) -> tuple[Tensor, PPGNWeights]:
        return kernels.ppgn_layer_backward(grad, pairs, weights, saved, layout)


PPGN_LAYER = PPGNLayerOp("ppgn_layer")
