"""Each fused op's one formula, from linear maps and the two per-graph products.

The reference back end uses the products in plain PyTorch. Second derivatives use the product kernels.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from g2n2_ext.backends.contract import NORM_EPS, G2N2Weights, PPGNWeights, TriangleWeights, UpdateWeights
from g2n2_ext.layout import PairLayout


def linear(
    first: Tensor, second: Tensor | None, weight: Tensor, bias: Tensor, layout: PairLayout, relu: bool
) -> Tensor:
    rows = layout.mask_pairs(first if second is None else torch.cat([first, second], 1))
    out = F.linear(rows, weight.flatten(1), bias)
    return layout.mask_pairs(out.relu_() if relu else out)


def layer_norm(hidden: Tensor, scale: Tensor | None, shift: Tensor | None, eps: float = NORM_EPS) -> Tensor:
    """Over the last dimension. torch gives zeros where a variance overflows, so huge rows are scaled down first."""
    limit = torch.finfo(torch.promote_types(hidden.dtype, torch.float32)).max ** 0.25
    if hidden.dtype != torch.float16:  # which holds no number that large
        hidden = hidden / (hidden.detach().abs().amax(-1, keepdim=True) / limit).clamp(min=1)
    return F.layer_norm(hidden, hidden.shape[-1:], scale, shift, eps)


class Formulas(NamedTuple):
    """The formulas that hold a product. Each product takes two tensors and the layout."""

    matmul: Callable[..., Tensor]  # and perhaps whether to transpose each
    matvec: Callable[[Tensor, Tensor, PairLayout], Tensor]

    def aggregate(self, pairs: Tensor, x: Tensor, weight: Tensor, layout: PairLayout) -> Tensor:
        return layout.mask_nodes(self.matvec(pairs, x, layout).flatten(1) @ weight.flatten(0, 1))

    def update(self, rows: Tensor, x: Tensor | None, w: UpdateWeights, layout: PairLayout, of_pairs: bool) -> Tensor:
        mask = layout.mask_pairs if of_pairs else layout.mask_nodes
        rows = mask(rows)
        terms = [rows]
        if w.hadamard_left is not None and w.hadamard_right is not None:
            terms.append(F.linear(rows, w.hadamard_left) * F.linear(rows, w.hadamard_right))
        lifted_from = len(terms) * rows.shape[1]
        if w.product_left is not None and w.product_right is not None:
            terms.append(self.matmul(F.linear(rows, w.product_left), F.linear(rows, w.product_right), layout))
        if x is None or w.lift is None:
            hidden = F.linear(torch.cat(terms, 1), w.hidden)
        else:  # the diagonal term touches N rows, not P
            before, on_lifted, after = w.hidden.tensor_split([lifted_from, lifted_from + w.lift.shape[0]], 1)
            lifted = F.linear(F.linear(layout.mask_nodes(x), w.lift), on_lifted)
            hidden = F.linear(torch.cat(terms, 1), torch.cat([before, after], 1)).index_add(0, layout.diagonal, lifted)
        return mask(F.linear(F.gelu(layer_norm(hidden, w.norm_scale, w.norm_shift)), w.output))

    def g2n2_layer(self, x: Tensor, pairs: Tensor, w: G2N2Weights, layout: PairLayout) -> tuple[Tensor, Tensor]:
        new_pairs = self.update(pairs, x, w.on_pairs, layout, of_pairs=True)
        messages = self.aggregate(new_pairs, x, w.mixing, layout)
        return self.update(messages, None, w.on_nodes, layout, of_pairs=False), new_pairs

    def ppgn_layer(self, pairs: Tensor, w: PPGNWeights, layout: PairLayout) -> Tensor:
        left = linear(pairs, None, w.left_inner_weight, w.left_inner_bias, layout, relu=True)
        left = linear(left, None, w.left_outer_weight, w.left_outer_bias, layout, relu=True)
        right = linear(pairs, None, w.right_inner_weight, w.right_inner_bias, layout, relu=True)
        right = linear(right, None, w.right_outer_weight, w.right_outer_bias, layout, relu=True)
        return linear(pairs, self.matmul(left, right, layout), w.skip_weight, w.skip_bias, layout, relu=False)

    def triangle(self, pairs: Tensor, w: TriangleWeights, layout: PairLayout, incoming: bool) -> Tensor:
        normed = layer_norm(layout.mask_pairs(pairs), w.in_scale, w.in_shift)
        a, b = (F.linear(normed, w.in_values) * F.linear(normed, w.in_gates).sigmoid()).chunk(2, 1)
        product = layer_norm(self.matmul(a, b, layout, incoming, not incoming), w.out_scale, w.out_shift)
        return layout.mask_pairs(F.linear(product, w.out_values) * F.linear(normed, w.out_gates).sigmoid())
