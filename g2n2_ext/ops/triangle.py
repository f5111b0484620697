"""AlphaFold's triangle multiplication as one op, from pairs `[P, C]` to `[P, C]`."""

from torch import Tensor

from g2n2_ext.backends.contract import Kernels, TriangleWeights
from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.checks import Shape
from g2n2_ext.ops.fused import FusedOp
from g2n2_ext.ops.products import FORMULAS


class Triangle(FusedOp):
    def check(self, layout: PairLayout, pairs: Tensor, weights: TriangleWeights, incoming: bool) -> None:
        layout.check_pairs("pairs", pairs)

    def weight_shapes(self, layout: PairLayout, pairs: Tensor, weights: TriangleWeights, incoming: bool) -> list[Shape]:
        c = pairs.shape[1]
        return [(c,), (c,), (2 * c, c), (2 * c, c), (c,), (c,), (c, c), (c, c)]

    def result_shapes(self, layout: PairLayout, pairs: Tensor, weights: TriangleWeights, incoming: bool) -> list[Shape]:
        return [pairs.shape]

    def formula(self, layout: PairLayout, pairs: Tensor, weights: TriangleWeights, incoming: bool) -> Tensor:
        return FORMULAS.triangle(pairs, weights, layout, incoming)

    def forward(
        self, kernels: Kernels, layout: PairLayout, pairs: Tensor, weights: TriangleWeights, incoming: bool, keep: bool
    ) -> tuple[Tensor, Tensor]:
        return kernels.triangle(pairs, weights, layout, incoming, keep)

    def saved_size(
        self, kernels: Kernels, layout: PairLayout, pairs: Tensor, weights: TriangleWeights, incoming: bool
    ) -> int:
        return kernels.triangle_saved_size(pairs)

    def backward(
        self,
        kernels: Kernels,
        layout: PairLayout,
        pairs: Tensor,
        weights: TriangleWeights,
        incoming: bool,
        grad: Tensor,
        saved: Tensor,
    ) -> tuple[Tensor, TriangleWeights]:
        return kernels.triangle_backward(grad, pairs, weights, saved, layout, incoming)


TRIANGLE = Triangle("triangle")
