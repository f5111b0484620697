"""Messages weighted by pair features, without keeping the `[N, C, D]` tensor between."""

from typing import NamedTuple

from torch import Tensor

from g2n2_ext.backends.contract import Kernels
from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.checks import Shape, free_size
from g2n2_ext.ops.fused import FusedOp
from g2n2_ext.ops.products import FORMULAS


def pair_aggregate(pairs: Tensor, x: Tensor, weight: Tensor, layout: PairLayout) -> Tensor:
    """Σ_c pairs_c x weight_c in each graph. From `[P, C]`, `[N, D]` and `[C, D, E]` to `[N, E]`."""
    return AGGREGATE(layout, pairs, x, Mixing(weight))


class Mixing(NamedTuple):
    weight: Tensor  # [C, D, E]


class Aggregate(FusedOp):
    def check(self, layout: PairLayout, pairs: Tensor, x: Tensor, weights: Mixing) -> None:
        layout.check_pairs("pairs", pairs)
        layout.check_nodes("x", x)

    def weight_shapes(self, layout: PairLayout, pairs: Tensor, x: Tensor, weights: Mixing) -> list[Shape]:
        return [(pairs.shape[1], x.shape[1], free_size("weight", weights.weight, dims=3, axis=2))]

    def result_shapes(self, layout: PairLayout, pairs: Tensor, x: Tensor, weights: Mixing) -> list[Shape]:
        return [(x.shape[0], weights.weight.shape[2])]

    def formula(self, layout: PairLayout, pairs: Tensor, x: Tensor, weights: Mixing) -> Tensor:
        return FORMULAS.aggregate(pairs, x, weights.weight, layout)

    def forward(self, kernels: Kernels, layout: PairLayout, pairs: Tensor, x: Tensor, weights: Mixing) -> Tensor:
        return kernels.aggregate(pairs, x, weights.weight, layout)

    def backward(
        self, kernels: Kernels, layout: PairLayout, pairs: Tensor, x: Tensor, weights: Mixing, grad: Tensor
    ) -> tuple[Tensor, Tensor, Mixing]:
        grad_pairs, grad_x, grad_weight = kernels.aggregate_backward(grad, pairs, x, weights.weight, layout)
        return grad_pairs, grad_x, Mixing(grad_weight)


AGGREGATE = Aggregate("pair_aggregate")
