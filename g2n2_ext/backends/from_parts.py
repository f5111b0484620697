"""The contract's updates and layers, for a back end that has kernels only for their parts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from g2n2_ext.backends import reference
from g2n2_ext.backends.contract import G2N2Weights, PPGNWeights, UpdateWeights
from g2n2_ext.layout import PairLayout

MAX_FUSED = 512  # wider maps are bound by their GEMMs, which cuBLAS does well


class Saved(NamedTuple):
    """An update's part of the saved buffer."""

    hidden: Tensor  # [R, H]
    statistics: Tensor  # [R, 2] in float32 or wider, for LayerNorm
    product: Tensor  # [C, R rounded up to 16], or [0, ...] without that term


def _is_wide(weights: UpdateWeights) -> bool:
    return max(*weights.hidden.shape, weights.output.shape[0]) > MAX_FUSED


def _aligned(count: int) -> int:
    return (count + 15) // 16 * 16


def _sizes(rows: Tensor, weights: UpdateWeights, count: int) -> list[int]:
    widths = weights.hidden.shape[0], 4, 0 if weights.product_left is None else rows.shape[1]
    return [_aligned(count) * width for width in widths]


def _split(saved: Tensor, rows: Tensor, weights: UpdateWeights, count: int) -> Saved:
    hidden, statistics, product = saved.split(_sizes(rows, weights, count))
    width, channels = weights.hidden.shape[0], 0 if weights.product_left is None else rows.shape[1]
    statistics = statistics.view(torch.promote_types(rows.dtype, torch.float32))[: 2 * count].view(count, 2)
    return Saved(hidden[: count * width].view(count, width), statistics, product.view(channels, _aligned(count)))


class FromParts:
    """`parts` has the contract's products and linear maps, and an update and aggregation of its own signatures."""

    def __init__(self, parts: Any) -> None:
        self.parts = parts

    def __getattr__(self, name: str) -> Any:
        return getattr(self.parts, name)

    def aggregate_backward(self, grad: Tensor, pairs: Tensor, x: Tensor, weight: Tensor, layout: PairLayout) -> Any:
        return self.parts.aggregate_backward(grad, None, pairs, x, weight, layout)

    def update_saved_size(self, rows: Tensor, x: Tensor | None, weights: UpdateWeights, layout: PairLayout) -> int:
        return 0 if _is_wide(weights) else sum(_sizes(rows, weights, rows.shape[0]))

    def update(self, rows: Tensor, x: Any, weights: Any, layout: PairLayout, of_pairs: bool, keep: bool) -> Any:
        if _is_wide(weights):
            return reference.update(rows, x, weights, layout, of_pairs, keep)
        count = rows.shape[0] * keep
        saved = rows.new_zeros(sum(_sizes(rows, weights, count)))
        return self.parts.update(rows, x, weights, _split(saved, rows, weights, count), layout, of_pairs), saved

    def update_backward(
        self, grad: Tensor, rows: Tensor, x: Any, weights: Any, saved: Tensor, layout: PairLayout, of_pairs: bool
    ) -> Any:
        if _is_wide(weights):
            return reference.update_backward(grad, rows, x, weights, saved, layout, of_pairs)
        kept = _split(saved, rows, weights, rows.shape[0])
        return self.parts.update_backward(grad, rows, x, weights, kept, layout, of_pairs)

    def _g2n2_sizes(self, x: Tensor, pairs: Tensor, w: G2N2Weights, layout: PairLayout) -> list[int]:
        on_pairs = self.update_saved_size(pairs, x, w.on_pairs, layout)
        return [on_pairs, self.update_saved_size(x, None, w.on_nodes, layout), x.numel()]

    def g2n2_layer_saved_size(self, x: Tensor, pairs: Tensor, weights: G2N2Weights, layout: PairLayout) -> int:
        return sum(self._g2n2_sizes(x, pairs, weights, layout))

    def g2n2_layer(self, x: Tensor, pairs: Tensor, w: G2N2Weights, layout: PairLayout, keep: bool) -> Any:
        pairs, on_pairs = self.update(pairs, x, w.on_pairs, layout, True, keep)
        messages = self.parts.aggregate(pairs, x, w.mixing, layout)
        x, on_nodes = self.update(messages, None, w.on_nodes, layout, False, keep)
        return x, pairs, torch.cat([on_pairs, on_nodes, messages.flatten()]) if keep else on_pairs

    def g2n2_layer_backward(
        self, grad_x: Any, grad: Any, x: Tensor, pairs: Tensor, w: Any, new_pairs: Tensor, saved: Tensor, layout: Any
    ) -> Any:
        on_pairs, on_nodes, messages = saved.split(self._g2n2_sizes(x, pairs, w, layout))
        for_mixing, for_nodes = None, [None] * 4
        if grad_x is not None:
            grad_x, _, for_nodes = self.update_backward(
                grad_x, messages.view(x.shape), None, w.on_nodes, on_nodes, layout, False
            )
            grad, grad_x, for_mixing = self.parts.aggregate_backward(grad_x, grad, new_pairs, x, w.mixing, layout)
        grad, through_lift, for_pairs = self.update_backward(grad, pairs, x, w.on_pairs, on_pairs, layout, True)
        grad_x = through_lift if grad_x is None else grad_x.add_(through_lift)
        return grad_x, grad, G2N2Weights._make([*for_pairs, for_mixing, *for_nodes[:4]])

    def ppgn_layer_saved_size(self, pairs: Tensor, weights: PPGNWeights, layout: PairLayout) -> int:
        return 5 * pairs.shape[0] * weights.skip_bias.shape[0]

    def ppgn_layer(self, pairs: Tensor, w: PPGNWeights, layout: PairLayout, keep: bool) -> Any:
        linear = self.parts.linear
        hidden_l = linear(pairs, None, w.left_inner_weight, w.left_inner_bias, layout, True)
        left = linear(hidden_l, None, w.left_outer_weight, w.left_outer_bias, layout, True)
        hidden_r = linear(pairs, None, w.right_inner_weight, w.right_inner_bias, layout, True)
        right = linear(hidden_r, None, w.right_outer_weight, w.right_outer_bias, layout, True)
        product = self.parts.matmul(left, right, layout, False, False)
        kept = [part.flatten() for part in (hidden_l, hidden_r, left, right, product)]
        saved = torch.cat(kept) if keep else pairs.new_empty(0)
        return linear(pairs, product, w.skip_weight, w.skip_bias, layout, False), saved

    def ppgn_layer_backward(self, grad: Tensor, pairs: Tensor, w: PPGNWeights, saved: Tensor, layout: Any) -> Any:
        hidden_l, hidden_r, left, right, product = saved.view(5, *grad.shape)
        matmul, backward = self.parts.matmul, self.parts.linear_backward
        grad_pairs, grad_product, *for_skip = backward(grad, pairs, product, w.skip_weight, None, layout)
        found = []
        for operands, inner, hidden, outer, factor in (
            ((grad_product, right, layout, False, True), w.left_inner_weight, hidden_l, w.left_outer_weight, left),
            (
                (left, grad_product, layout, True, False),
                w.right_inner_weight,
                hidden_r,
                w.right_outer_weight,
                right,
            ),
        ):
            grad, _, *for_outer = backward(matmul(*operands), hidden, None, outer, factor, layout)
            grad, _, *for_inner = backward(grad, pairs, None, inner, hidden, layout)
            grad_pairs += grad
            found += for_inner + for_outer
        return grad_pairs, PPGNWeights(*found, *for_skip)
