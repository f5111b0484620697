"""A whole G²N² layer as one op. At the papers' batch sizes, three ops would spend much of a step in Python."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from g2n2_ext.backends import load
from g2n2_ext.backends.contract import G2N2Weights, Kernels, UpdateWeights
from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.aggregate import pair_aggregate
from g2n2_ext.ops.plan import Plan
from g2n2_ext.ops.products import FORMULAS
from g2n2_ext.ops.registry import PairOp, gradient_op, needs_backward, tensor_schema
from g2n2_ext.ops.update import check_update_weights, is_fused, planned_update


def g2n2_layer(
    x: Tensor, pairs: Tensor, layout: PairLayout, on_pairs: UpdateWeights, mixing: Tensor, on_nodes: UpdateWeights
) -> tuple[Tensor, Tensor]:
    """`pair_update` with every term, `pair_aggregate` by `mixing`, then `node_update`. Returns x and pairs."""
    plan = Plan(layout, {"pairs": pairs}, {"x": x})
    width = x.shape[1]
    check_update_weights(plan, on_pairs, pairs.shape[1], width, "the pair update's ")
    check_update_weights(plan, on_nodes, width, 0, "the node update's ")
    plan.check_weights(["the aggregation's weight"], [mixing], [(on_pairs.output.shape[0], width, width)])
    if not (is_fused(plan, on_pairs) and is_fused(plan, on_nodes)):
        pairs = planned_update(plan, pairs, x, on_pairs, layout, True)
        return planned_update(plan, pair_aggregate(pairs, x, mixing, layout), None, on_nodes, layout, False), pairs
    tensors = [plan.feature(x), plan.feature(pairs), *plan.weights((*on_pairs, mixing, *on_nodes[:4]))]
    x, pairs, *_ = LAYER(plan.backend, layout, *tensors, needs_backward(tensors))
    return plan.result(x), plan.result(pairs)


def _composed(layout: PairLayout, x: Tensor, pairs: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return FORMULAS.g2n2_layer(x, pairs, G2N2Weights(*rest[:-1]), layout)


def _run(kernels: Kernels, layout: PairLayout, x: Tensor, pairs: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return kernels.g2n2_layer(x, pairs, G2N2Weights(*rest[:-1]), layout, rest[-1])


def _fake(backend: str, layout: PairLayout, x: Tensor, pairs: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    weights = G2N2Weights(*rest[:-1])
    return (
        x.new_empty(x.shape[0], weights.node_output.shape[0]),
        pairs.new_empty(pairs.shape[0], weights.output.shape[0]),
        x.new_empty(load(backend).g2n2_layer_saved_size(x, pairs, weights, layout) if rest[-1] else 0),
    )


def _run_backward(
    kernels: Kernels, layout: PairLayout, grad_x: Tensor, grad_pairs: Tensor | None, *rest: Tensor
) -> list[Any]:
    new_pairs, saved, x, pairs, *weights = rest
    *features, for_weights = kernels.g2n2_layer_backward(
        grad_x, grad_pairs, x, pairs, G2N2Weights(*weights), new_pairs, saved, layout
    )
    return [*features, *for_weights]


def _backward(
    backend: str, layout: PairLayout, grads: Sequence[Tensor | None], arguments: list, kept: tuple, needed: tuple
) -> list[Tensor]:
    grad_x, grad_pairs = grads
    if grad_x is None:
        grad_x = torch.zeros(layout.num_nodes, arguments[-2].shape[0], dtype=kept[0].dtype, device=layout.device)
    return LAYER_BACKWARD(backend, layout, grad_x, grad_pairs, *kept, *arguments[:-1])


_INPUTS = tensor_schema("x", "pairs", *G2N2Weights._fields)
LAYER = PairOp("g2n2_layer", f"{_INPUTS}, bool keep", "(Tensor, Tensor, Tensor)", _run, _fake, True)
LAYER_BACKWARD = gradient_op(
    "g2n2_layer_backward", "Tensor grad_x, Tensor? grad_pairs, Tensor new_pairs, Tensor saved", _INPUTS, _run_backward
)
LAYER.register_backward(_backward, _composed, keep=lambda results: results[1:], differentiable=2)
