"""The Edge Transformer's attention, whose n³ scores and values are never stored."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from g2n2_ext.backends import primitives
from g2n2_ext.backends.contract import Kernels
from g2n2_ext.backends.dropout import SEED_SHAPE, new_seed
from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.checks import Shape
from g2n2_ext.ops.fused import FusedOp


def pair_attention(
    query: Tensor, key: Tensor, left: Tensor, right: Tensor, layout: PairLayout, heads: int, dropout: float = 0.0
) -> Tensor:
    """out[i,j] = Σ_l weight[i,l,j] (left[i,l] ⊙ right[l,j]) in each graph and head. All tensors are `[P, C]`.

    A head has d = C / heads channels, and its weights are the softmax over l of query[i,l] · key[l,j] / √d.
    `dropout` is the share of the weights to remove. It draws on torch's generator, and applies whenever it is not 0.
    """
    check_dropout(dropout)
    seed = new_seed(query) if dropout and isinstance(query, Tensor) else None
    return ATTENTION(layout, query, key, left, right, seed, heads, float(dropout))


def check_heads(channels: int, heads: int) -> None:
    if not isinstance(heads, int) or heads < 1:
        raise ValueError(f"heads must be a positive integer, not {heads!r}")
    if channels % heads:
        raise ValueError(f"heads must divide the width, but {heads} heads do not divide {channels} channels")


def check_dropout(dropout: float) -> None:
    if not isinstance(dropout, int | float) or not 0 <= dropout < 1:
        raise ValueError(f"dropout must lie in [0, 1), not {dropout!r}")


class Attention(FusedOp):
    def check(
        self,
        layout: PairLayout,
        query: Tensor,
        key: Tensor,
        left: Tensor,
        right: Tensor,
        seed: Tensor | None,
        heads: int,
        dropout: float,
    ) -> None:
        layout.check_pairs("query", query)
        for name, pairs in ("key", key), ("left", left), ("right", right):
            layout.check_pairs(name, pairs, query.shape[1])
        check_heads(query.shape[1], heads)
        check_dropout(dropout)
        if seed is None if dropout else seed is not None:
            raise ValueError("seed must be given with dropout, and only then")
        if seed is not None and (seed.shape != SEED_SHAPE or seed.device != layout.device):
            raise ValueError(f"seed must have shape {list(SEED_SHAPE)}, on {layout.device}")

    def result_shapes(self, layout: PairLayout, query: Tensor, *others: Any) -> list[Shape]:
        return [query.shape]

    def formula(self, layout: PairLayout, *arguments: Any) -> Tensor:
        query, key, left, right, seed, heads, dropout = arguments
        return primitives.attention(query, key, left, right, seed, layout, heads, dropout)

    def forward(
        self,
        kernels: Kernels,
        layout: PairLayout,
        query: Tensor,
        key: Tensor,
        left: Tensor,
        right: Tensor,
        seed: Tensor | None,
        heads: int,
        dropout: float,
        keep: bool,
    ) -> tuple[Tensor, Tensor]:
        return kernels.attention(query, key, left, right, seed, layout, heads, dropout, keep)

    def saved_size(self, kernels: Kernels, layout: PairLayout, query: Tensor, *others: Any) -> int:
        *_, heads, _ = others
        return kernels.attention_saved_size(query, heads)

    def kept_results(self, results: Sequence[Any], options: Sequence[Any]) -> Sequence[Any]:
        return results

    def unreached(self, grads: Sequence[Tensor | None]) -> Sequence[str]:
        return ("seed",)

    def backward(
        self,
        kernels: Kernels,
        layout: PairLayout,
        query: Tensor,
        key: Tensor,
        left: Tensor,
        right: Tensor,
        seed: Tensor | None,
        heads: int,
        dropout: float,
        grad: Tensor,
        out: Tensor,
        saved: Tensor,
    ) -> tuple[Tensor | None, ...]:
        grads = kernels.attention_backward(grad, query, key, left, right, seed, out, saved, layout, heads, dropout)
        return *grads, None


ATTENTION = Attention("pair_attention")
