"""What a back end computes.

Arguments arrive checked and contiguous, and any of B, N and P may be 0. In a fixed-capacity layout the spare nodes
and rows of inputs are never read, and those of outputs are zero. Results repeat bit for bit.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from g2n2_ext.backends.buffers import new_result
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


class Saved(NamedTuple):
    """What an update keeps for its backward pass. A back end fills every element, in an order of its own."""

    hidden: Tensor  # [R, H]
    statistics: Tensor  # [R, 2] in float32 or wider, for LayerNorm
    product: Tensor  # [C, R rounded up to 16], or [0, ...] without that term

    @staticmethod
    def empty(rows: Tensor, weights: UpdateWeights, keep: bool) -> "Saved":
        """Room for `rows`, or for no rows at all if there will be no backward pass."""
        count = rows.shape[0] if keep else 0
        channels = 0 if weights.product_left is None else rows.shape[1]
        return Saved(
            new_result(rows, count, weights.hidden.shape[0]),
            rows.new_empty(count, 2, dtype=torch.float32) if rows.itemsize < 4 else new_result(rows, count, 2),
            new_result(rows, channels, (count + 15) // 16 * 16),
        )


class Primitives(Protocol):
    """The products and reductions, which every back end has."""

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


class Kernels(Primitives, Protocol):
    """The fused passes, which the compiled back ends add."""

    def pool_backward(
        self, grad: Tensor, rows: Tensor, pooled: Tensor, layout: PairLayout, of_pairs: bool, reduce: str
    ) -> Tensor:
        """The gradient of `rows`. Entries that tie for a maximum share its gradient evenly."""

    def update(
        self, rows: Tensor, x: Tensor | None, weights: UpdateWeights, saved: Saved, layout: PairLayout, of_pairs: bool
    ) -> Tensor:
        """`[R, O]`, filling `saved` unless it has no rows. Rows that are nodes come with no optional term."""

    def update_backward(
        self,
        grad: Tensor,
        rows: Tensor,
        x: Tensor | None,
        weights: UpdateWeights,
        saved: Saved,
        layout: PairLayout,
        of_pairs: bool,
    ) -> tuple[Tensor, Tensor | None, UpdateWeights]:
        """The gradients of `rows`, `x` and `weights`."""

    def aggregate(self, pairs: Tensor, x: Tensor, weight: Tensor, layout: PairLayout) -> Tensor:
        """out[i,e] = Σ_j,c,d pairs[i,j,c] x[j,d] weight[c,d,e], `[N, E]`."""

    def aggregate_backward(
        self, grad: Tensor, grad_pairs: Tensor | None, pairs: Tensor, x: Tensor, weight: Tensor, layout: PairLayout
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of `pairs` (a new tensor, with `grad_pairs` added in), `x` and `weight`."""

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
