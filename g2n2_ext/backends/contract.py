"""What a back end computes. `formulas.py` gives each fused op's formula.

Arguments arrive checked and contiguous, with their CUDA device current, and any of B, N and P may be 0. Triton gets
them with autocast off, and may get float32 weights with half features; a weight's gradient has the weight's dtype.
In a fixed-capacity layout the padding rows of inputs are never read, and those of outputs are zero.
Results are new tensors, and repeat bit for bit.

`saved` is all that a forward pass keeps for its backward pass: a 1-D tensor of the features' dtype, whose contents are
the back end's business. It has no elements unless `keep` is true. Then its length is what the op's `*_saved_size` gives
from shapes alone, which may be symbolic. The backward pass does not change it.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from g2n2_ext.layout import PairLayout

NORM_EPS = 1e-5


class UpdateWeights(NamedTuple):
    """The weights of `MLP[rows, L1(rows) ⊙ L2(rows), diag(L5(x)), L3(rows) · L4(rows)]`, or their gradients.

    A term whose weights are None is left out, and so are its columns of `hidden`.
    """

    hidden: Tensor  # [H, C + C + F + C]
    norm_scale: Tensor  # [H]
    norm_shift: Tensor  # [H]
    output: Tensor  # [O, H]
    hadamard_left: Tensor | None = None  # L1, [C, C]
    hadamard_right: Tensor | None = None  # L2, [C, C]
    product_left: Tensor | None = None  # L3, [C, C]
    product_right: Tensor | None = None  # L4, [C, C]
    lift: Tensor | None = None  # L5, [F, D]


class G2N2Weights(NamedTuple):
    """The weights of a G²N² layer on `[N, D]` and `[P, C]`, or their gradients."""

    hidden: Tensor  # [H, C + C + F + C]
    norm_scale: Tensor  # [H]
    norm_shift: Tensor  # [H]
    output: Tensor  # [O, H]
    hadamard_left: Tensor  # L1, [C, C]
    hadamard_right: Tensor  # L2, [C, C]
    product_left: Tensor  # L3, [C, C]
    product_right: Tensor  # L4, [C, C]
    lift: Tensor  # L5, [F, D]
    mixing: Tensor  # [O, D, D]
    node_hidden: Tensor  # [G, D]
    node_norm_scale: Tensor  # [G]
    node_norm_shift: Tensor  # [G]
    node_output: Tensor  # [E, G]

    @property
    def on_pairs(self) -> UpdateWeights:
        return UpdateWeights(*[getattr(self, name) for name in UpdateWeights._fields])

    @property
    def on_nodes(self) -> UpdateWeights:
        return UpdateWeights(self.node_hidden, self.node_norm_scale, self.node_norm_shift, self.node_output)


class PPGNWeights(NamedTuple):
    """The weights of a PPGN layer from `[P, C]` to `[P, O]`, or their gradients.

    A matrix may have two further dimensions of size 1, as a 1×1 convolution's weight does.
    """

    left_inner_weight: Tensor  # [O, C]
    left_inner_bias: Tensor  # [O], as every bias
    left_outer_weight: Tensor  # [O, O]
    left_outer_bias: Tensor
    right_inner_weight: Tensor  # [O, C]
    right_inner_bias: Tensor
    right_outer_weight: Tensor  # [O, O]
    right_outer_bias: Tensor
    skip_weight: Tensor  # [O, C + O]
    skip_bias: Tensor


class TriangleWeights(NamedTuple):
    """The weights of a triangle multiplication on `[P, C]`, or their gradients. Boltz's names are beside them."""

    in_scale: Tensor  # norm_in, [C], as every scale and shift
    in_shift: Tensor
    in_values: Tensor  # p_in, [2C, C]
    in_gates: Tensor  # g_in, [2C, C]
    out_scale: Tensor  # norm_out
    out_shift: Tensor
    out_values: Tensor  # p_out, [C, C]
    out_gates: Tensor  # g_out, [C, C]


class Kernels(Protocol):
    """The functions of a back end."""

    def matmul(self, a: Tensor, b: Tensor, layout: PairLayout, transpose_a: bool, transpose_b: bool) -> Tensor:
        """out[i,j,c] = Σ_k a[i,k,c] b[k,j,c], `[P, C]`."""

    def matvec(self, pairs: Tensor, x: Tensor, layout: PairLayout) -> Tensor:
        """out[i,c,d] = Σ_j pairs[i,j,c] x[j,d], `[N, C, D]`."""

    def matvec_grad_pairs(self, grad: Tensor, x: Tensor, layout: PairLayout) -> Tensor:
        """out[i,j,c] = Σ_d grad[i,c,d] x[j,d], `[P, C]`."""

    def matvec_grad_x(self, grad: Tensor, pairs: Tensor, layout: PairLayout) -> Tensor:
        """out[j,d] = Σ_i,c grad[i,c,d] pairs[i,j,c], `[N, D]`."""

    def pool(self, rows: Tensor, layout: PairLayout, of_pairs: bool, reduce: str) -> Tensor:
        """Pairs to `[N, 2C]` (entry (i, i), then the rest of matrix row i reduced), or else nodes to `[B, D]`.

        `reduce` is "sum", "mean" or "max". Reducing nothing gives 0, and the maximum passes NaN on.
        """

    def pool_backward(
        self, grad: Tensor, rows: Tensor, pooled: Tensor, layout: PairLayout, of_pairs: bool, reduce: str
    ) -> Tensor:
        """The gradient of `rows`. Entries that tie for a maximum share its gradient evenly."""

    def aggregate(self, pairs: Tensor, x: Tensor, weight: Tensor, layout: PairLayout) -> Tensor:
        """out[i,e] = Σ_j,c,d pairs[i,j,c] x[j,d] weight[c,d,e], `[N, E]`."""

    def aggregate_backward(
        self, grad: Tensor, pairs: Tensor, x: Tensor, weight: Tensor, layout: PairLayout
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of `pairs`, `x` and `weight`."""

    def linear(
        self, first: Tensor, second: Tensor | None, weight: Tensor, bias: Tensor, layout: PairLayout, relu: bool
    ) -> Tensor:
        """`[first, second] weightᵀ + bias` on pairs, `[P, O]`, through a ReLU that passes NaN on if `relu`.

        `weight` may have further dimensions of size 1, as a 1×1 convolution's does.
        """

    def linear_backward(
        self,
        grad: Tensor,
        first: Tensor,
        second: Tensor | None,
        weight: Tensor,
        activated: Tensor | None,
        layout: PairLayout,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        """The gradients of `first`, `second`, `weight` and the bias. `activated` is the output, if it had a ReLU."""

    def update(
        self, rows: Tensor, x: Tensor | None, weights: UpdateWeights, layout: PairLayout, of_pairs: bool, keep: bool
    ) -> tuple[Tensor, Tensor]:
        """`[R, O]` and `saved`. Rows that are nodes come with no optional term."""

    def update_backward(
        self,
        grad: Tensor,
        rows: Tensor,
        x: Tensor | None,
        weights: UpdateWeights,
        saved: Tensor,
        layout: PairLayout,
        of_pairs: bool,
    ) -> tuple[Tensor, Tensor | None, UpdateWeights]:
        """The gradients of `rows`, `x` and `weights`."""

    def update_saved_size(self, rows: Tensor, x: Tensor | None, weights: UpdateWeights, layout: PairLayout) -> int: ...

    def g2n2_layer(
        self, x: Tensor, pairs: Tensor, weights: G2N2Weights, layout: PairLayout, keep: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The new x `[N, E]`, the new pairs `[P, O]` and `saved`."""

    def g2n2_layer_backward(
        self,
        grad_x: Tensor | None,
        grad_pairs: Tensor | None,
        x: Tensor,
        pairs: Tensor,
        weights: G2N2Weights,
        new_pairs: Tensor,
        saved: Tensor,
        layout: PairLayout,
    ) -> tuple[Tensor, Tensor, G2N2Weights]:
        """The gradients of `x`, `pairs` and `weights`, from those of the results, of which one may be None.

        Without `grad_x` the node side is skipped, and `mixing` and the four node weights get None.
        """

    def g2n2_layer_saved_size(self, x: Tensor, pairs: Tensor, weights: G2N2Weights, layout: PairLayout) -> int: ...

    def ppgn_layer(self, pairs: Tensor, weights: PPGNWeights, layout: PairLayout, keep: bool) -> tuple[Tensor, Tensor]:
        """`[P, O]` and `saved`."""

    def ppgn_layer_backward(
        self, grad: Tensor, pairs: Tensor, weights: PPGNWeights, saved: Tensor, layout: PairLayout
    ) -> tuple[Tensor, PPGNWeights]:
        """The gradients of `pairs` and `weights`."""

    def ppgn_layer_saved_size(self, pairs: Tensor, weights: PPGNWeights, layout: PairLayout) -> int: ...

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        left: Tensor,
        right: Tensor,
        seed: Tensor | None,
        layout: PairLayout,
        heads: int,
        dropout: float,
        keep: bool,
    ) -> tuple[Tensor, Tensor]:
        """`[P, C]` and `saved`. `seed` is from `dropout.new_seed`, or None if `dropout` is 0."""

    def attention_backward(
        self,
        grad: Tensor,
        query: Tensor,
        key: Tensor,
        left: Tensor,
        right: Tensor,
        seed: Tensor | None,
        out: Tensor,
        saved: Tensor,
        layout: PairLayout,
        heads: int,
        dropout: float,
    ) -> tuple[Tensor, ...]:
        """The gradients of `query`, `key`, `left` and `right`."""

    def attention_saved_size(self, query: Tensor, heads: int) -> int: ...

    def triangle(
        self, pairs: Tensor, weights: TriangleWeights, layout: PairLayout, incoming: bool, keep: bool
    ) -> tuple[Tensor, Tensor]:
        """`[P, C]` and `saved`."""

    def triangle_backward(
        self, grad: Tensor, pairs: Tensor, weights: TriangleWeights, saved: Tensor, layout: PairLayout, incoming: bool
    ) -> tuple[Tensor, TriangleWeights]:
        """The gradients of `pairs` and `weights`."""

    def triangle_saved_size(self, pairs: Tensor) -> int: ...
