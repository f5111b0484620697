"""The fused update: projections, Hadamard product, diagonal term, matrix product and MLP."""

from typing import NamedTuple

from torch import Tensor

from g2n2_ext.backends.contract import Kernels, UpdateWeights
from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.checks import Shape, free_size
from g2n2_ext.ops.fused import FusedOp
from g2n2_ext.ops.products import FORMULAS


class MlpWeights(NamedTuple):
    """The weights of an update that has no optional term."""

    hidden: Tensor  # [H, D]
    norm_scale: Tensor  # [H]
    norm_shift: Tensor  # [H]
    output: Tensor  # [O, H]


def pair_update(
    pairs: Tensor,
    layout: PairLayout,
    hidden: Tensor,
    norm_scale: Tensor,
    norm_shift: Tensor,
    output: Tensor,
    *,
    hadamard: tuple[Tensor, Tensor] | None = None,
    product: tuple[Tensor, Tensor] | None = None,
    x: Tensor | None = None,
    lift: Tensor | None = None,
) -> Tensor:
    """`MLP[pairs, L1(pairs) ⊙ L2(pairs), diag(L5(x)), L3(pairs) · L4(pairs)]`, from `[P, C]` to `[P, O]`.

    The MLP is Linear, LayerNorm, GELU, Linear, with no biases. Each term after the first is optional.

    Args:
        hidden: `[H, joined width]`, with columns for the terms that are present, in the order above.
        norm_scale, norm_shift: `[H]`, LayerNorm's weight and bias.
        output: `[O, H]`.
        hadamard: L1 and L2, each `[C, C]`.
        product: L3 and L4, each `[C, C]`.
        x, lift: node features `[N, D]`, and L5, `[F, D]`.
    """
    for name, term in (("hadamard", hadamard), ("product", product)):
        if term is not None and not (len(term) == 2 and all(isinstance(weight, Tensor) for weight in term)):
            raise TypeError(f"{name} must be two tensors, the weights of its left and right operand")
    terms = *(hadamard or (None, None)), *(product or (None, None)), lift
    return PAIR_UPDATE(layout, pairs, x, UpdateWeights(hidden, norm_scale, norm_shift, output, *terms))


def node_update(
    x: Tensor, layout: PairLayout, hidden: Tensor, norm_scale: Tensor, norm_shift: Tensor, output: Tensor
) -> Tensor:
    """The MLP of `pair_update` on node features, from `[N, D]` to `[N, O]`."""
    return NODE_UPDATE(layout, x, MlpWeights(hidden, norm_scale, norm_shift, output))


def mlp_shapes(hidden: Tensor, output: Tensor, inputs: int, prefix: str = "") -> list[Shape]:
    """The shapes of the fields of `MlpWeights`."""
    width, outputs = free_size(f"{prefix}hidden", hidden), free_size(f"{prefix}output", output)
    return [(width, inputs), (width,), (width,), (outputs, width)]


def update_shapes(weights: UpdateWeights, channels: int, node_channels: int) -> list[Shape]:
    """The shapes of the fields of `UpdateWeights`."""
    lifted = 0 if weights.lift is None else free_size("lift", weights.lift)
    terms = 1 + (weights.hadamard_left is not None) + (weights.product_left is not None)
    mlp, square = mlp_shapes(weights.hidden, weights.output, terms * channels + lifted), (channels, channels)
    return [*mlp, square, square, square, square, (lifted, node_channels)]


class PairUpdate(FusedOp):
    def check(self, layout: PairLayout, pairs: Tensor, x: Tensor | None, weights: UpdateWeights) -> None:
        if (x is None) != (weights.lift is None):
            raise ValueError("x and lift make the diagonal term together: give both or neither")
        has_one_hadamard = (weights.hadamard_left is None) != (weights.hadamard_right is None)
        if has_one_hadamard or (weights.product_left is None) != (weights.product_right is None):
            raise ValueError("a term needs the weights of both its left and its right operand")
        layout.check_pairs("pairs", pairs)
        if x is not None:
            layout.check_nodes("x", x)

    def weight_shapes(self, layout: PairLayout, pairs: Tensor, x: Tensor | None, weights: UpdateWeights) -> list[Shape]:
        return update_shapes(weights, pairs.shape[1], 0 if x is None else x.shape[1])

    def result_shapes(self, layout: PairLayout, pairs: Tensor, x: Tensor | None, weights: UpdateWeights) -> list[Shape]:
        return [(pairs.shape[0], weights.output.shape[0])]

    def formula(self, layout: PairLayout, pairs: Tensor, x: Tensor | None, weights: UpdateWeights) -> Tensor:
        return FORMULAS.update(pairs, x, weights, layout, of_pairs=True)

    def forward(
        self, kernels: Kernels, layout: PairLayout, pairs: Tensor, x: Tensor | None, weights: UpdateWeights, keep: bool
    ) -> tuple[Tensor, Tensor]:
        return kernels.update(pairs, x, weights, layout, of_pairs=True, keep=keep)

    def saved_size(
        self, kernels: Kernels, layout: PairLayout, pairs: Tensor, x: Tensor | None, weights: UpdateWeights
    ) -> int:
        return kernels.update_saved_size(pairs, x, weights, layout)

    def backward(
        self,
        kernels: Kernels,
        layout: PairLayout,
        pairs: Tensor,
        x: Tensor | None,
        weights: UpdateWeights,
        grad: Tensor,
        saved: Tensor,
    ) -> tuple[Tensor, Tensor | None, UpdateWeights]:
        return kernels.update_backward(grad, pairs, x, weights, saved, layout, of_pairs=True)


class NodeUpdate(FusedOp):
    def check(self, layout: PairLayout, x: Tensor, weights: MlpWeights) -> None:
        layout.check_nodes("x", x)

    def weight_shapes(self, layout: PairLayout, x: Tensor, weights: MlpWeights) -> list[Shape]:
        return mlp_shapes(weights.hidden, weights.output, x.shape[1])

    def result_shapes(self, layout: PairLayout, x: Tensor, weights: MlpWeights) -> list[Shape]:
        return [(x.shape[0], weights.output.shape[0])]

    def formula(self, layout: PairLayout, x: Tensor, weights: MlpWeights) -> Tensor:
        return FORMULAS.update(x, None, UpdateWeights(*weights), layout, of_pairs=False)

    def forward(
        self, kernels: Kernels, layout: PairLayout, x: Tensor, weights: MlpWeights, keep: bool
    ) -> tuple[Tensor, Tensor]:
        return kernels.update(x, None, UpdateWeights(*weights), layout, of_pairs=False, keep=keep)

    def saved_size(self, kernels: Kernels, layout: PairLayout, x: Tensor, weights: MlpWeights) -> int:
        return kernels.update_saved_size(x, None, UpdateWeights(*weights), layout)

    def backward(
        self, kernels: Kernels, layout: PairLayout, x: Tensor, weights: MlpWeights, grad: Tensor, saved: Tensor
    ) -> tuple[Tensor, MlpWeights]:
        grad_x, _, grads = kernels.update_backward(
            grad, x, None, UpdateWeights(*weights), saved, layout, of_pairs=False
        )
        return grad_x, MlpWeights(grads.hidden, grads.norm_scale, grads.norm_shift, grads.output)


PAIR_UPDATE, NODE_UPDATE = PairUpdate("pair_update"), NodeUpdate("node_update")
