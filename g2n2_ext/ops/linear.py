"""A linear map on pairs with its bias, its ReLU and the joining of two inputs fused in: PPGN's 1×1 convolution."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from g2n2_ext.backends import formulas
from g2n2_ext.backends.contract import Kernels
from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.checks import Shape, free_size
from g2n2_ext.ops.fused import FusedOp, leaves_maps_to_torch


def pair_linear(
    pairs: Tensor, layout: PairLayout, weight: Tensor, bias: Tensor, *, joined: Tensor | None = None, relu: bool = False
) -> Tensor:
    """`[pairs, joined] weightᵀ + bias`, then a ReLU if asked. `weight` is `[O, joined width]`, the result `[P, O]`."""
    return LINEAR(layout, pairs, joined, LinearWeights(weight, bias), bool(relu))


class LinearWeights(NamedTuple):
    weight: Tensor  # [O, joined width]
    bias: Tensor  # [O]


class Linear(FusedOp):
    def check(
        self, layout: PairLayout, pairs: Tensor, joined: Tensor | None, weights: LinearWeights, relu: bool
    ) -> None:
        layout.check_pairs("pairs", pairs)
        if joined is not None:
            layout.check_pairs("joined", joined)

    def weight_shapes(
        self, layout: PairLayout, pairs: Tensor, joined: Tensor | None, weights: LinearWeights, relu: bool
    ) -> list[Shape]:
        inputs, outputs = (
            pairs.shape[1] + (0 if joined is None else joined.shape[1]),
            free_size("weight", weights.weight),
        )
        return [(outputs, inputs), (outputs,)]

    def result_shapes(
        self, layout: PairLayout, pairs: Tensor, joined: Tensor | None, weights: LinearWeights, relu: bool
    ) -> list[Shape]:
        return [(pairs.shape[0], weights.bias.shape[0])]

    def prefers_formula(self, backend: str, dtype: torch.dtype, arguments: Sequence[Any]) -> bool:
        outputs, inputs = self.signature.weights(arguments).weight.shape
        return backend == "reference" or leaves_maps_to_torch(backend, dtype, min(outputs, inputs))

    def formula(
        self, layout: PairLayout, pairs: Tensor, joined: Tensor | None, weights: LinearWeights, relu: bool
    ) -> Tensor:
        return formulas.linear(pairs, joined, weights.weight, weights.bias, layout, relu)

    def forward(
        self,
        kernels: Kernels,
        layout: PairLayout,
        pairs: Tensor,
        joined: Tensor | None,
        weights: LinearWeights,
        relu: bool,
    ) -> Tensor:
        return kernels.linear(pairs, joined, weights.weight, weights.bias, layout, relu)

    def kept_results(self, results: Sequence[Any], options: Sequence[Any]) -> Sequence[Any]:
        (relu,) = options
        return results if relu else (None,)

    def backward(
        self,
        kernels: Kernels,
        layout: PairLayout,
        pairs: Tensor,
        joined: Tensor | None,
        weights: LinearWeights,
        relu: bool,
        grad: Tensor,
        activated: Tensor | None,
    ) -> tuple[Tensor, Tensor | None, LinearWeights]:
        if relu and activated is None:
            raise TypeError("activated must be the result, because relu is true")
        found = kernels.linear_backward(grad, pairs, joined, weights.weight, activated, layout)
        grad_pairs, grad_joined, grad_weight, grad_bias = found
        return grad_pairs, grad_joined, LinearWeights(grad_weight, grad_bias)


LINEAR = Linear("pair_linear")
