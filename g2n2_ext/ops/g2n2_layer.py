"""A whole G²N² layer as one op. At the papers' batch sizes, three ops would spend much of a step in Python."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from g2n2_ext.backends.contract import Kernels, Saved, UpdateWeights
from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.aggregate import pair_aggregate
from g2n2_ext.ops.plan import Plan
from g2n2_ext.ops.registry import PairOp, gradient_op, needs_backward, tensor_schema
from g2n2_ext.ops.update import check_update_weights, composed_update, is_fused, planned_update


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


def _unpack(weights: Sequence[Any]) -> tuple[UpdateWeights, Tensor, UpdateWeights]:
    return UpdateWeights(*weights[:9]), weights[9], UpdateWeights(*weights[10:14])


def _composed(layout: PairLayout, x: Tensor, pairs: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    on_pairs, mixing, on_nodes = _unpack(rest)
    pairs = composed_update(pairs, x, on_pairs, layout, True)
    return composed_update(pair_aggregate(pairs, x, mixing, layout), None, on_nodes, layout, False), pairs


def _run(kernels: Kernels, layout: PairLayout, x: Tensor, pairs: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    (on_pairs, mixing, on_nodes), keep = _unpack(rest), rest[-1]
    pairs_saved, nodes_saved = Saved.empty(pairs, on_pairs, keep), Saved.empty(x, on_nodes, keep)
    pairs = kernels.update(pairs, x, on_pairs, pairs_saved, layout, True)
    messages = kernels.aggregate(pairs, x, mixing, layout)
    x = kernels.update(messages, None, on_nodes, nodes_saved, layout, False)
    return x, pairs, messages, *pairs_saved, *nodes_saved


def _fake(layout: PairLayout, x: Tensor, pairs: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    (on_pairs, _, on_nodes), keep = _unpack(rest), rest[-1]
    return (
        x.new_empty(x.shape[0], on_nodes.output.shape[0]),
        pairs.new_empty(pairs.shape[0], on_pairs.output.shape[0]),
        x.new_empty(x.shape),
        *Saved.empty(pairs, on_pairs, keep),
        *Saved.empty(x, on_nodes, keep),
    )


def _run_backward(
    kernels: Kernels, layout: PairLayout, grad_x: Tensor, grad_pairs: Tensor | None, *rest: Tensor
) -> list[Any]:
    (new_pairs, messages), pairs_saved, nodes_saved = rest[:2], Saved(*rest[2:5]), Saved(*rest[5:8])
    (x, pairs), (on_pairs, mixing, on_nodes) = rest[8:10], _unpack(rest[10:])
    grad, _, for_nodes = kernels.update_backward(grad_x, messages, None, on_nodes, nodes_saved, layout, False)
    grad, grad_x, for_mixing = kernels.aggregate_backward(grad, grad_pairs, new_pairs, x, mixing, layout)
    grad, through_lift, for_pairs = kernels.update_backward(grad, pairs, x, on_pairs, pairs_saved, layout, True)
    assert through_lift is not None
    return [grad_x.add_(through_lift), grad, *for_pairs, for_mixing, *for_nodes[:4]]


def _backward(
    backend: str, layout: PairLayout, grads: Sequence[Tensor | None], arguments: list, kept: tuple, needed: tuple
) -> list[Tensor]:
    grad_x, grad_pairs = grads
    if grad_x is None:
        grad_x = torch.zeros(layout.num_nodes, arguments[-2].shape[0], dtype=kept[0].dtype, device=layout.device)
    return LAYER_BACKWARD(backend, layout, grad_x, grad_pairs, *kept, *arguments[:-1])


_INPUTS = tensor_schema(
    "x", "pairs", *UpdateWeights._fields, "mixing", *[f"node_{n}" for n in UpdateWeights._fields[:4]]
)
_KEPT = tensor_schema(
    "new_pairs", "messages", *[f"{unit}_saved_{n}" for unit in ("pair", "node") for n in Saved._fields]
)
LAYER = PairOp("g2n2_layer", f"{_INPUTS}, bool keep", f"({', '.join(['Tensor'] * 9)})", _run, _fake)
LAYER_BACKWARD = gradient_op(
    "g2n2_layer_backward", f"Tensor grad_x, Tensor? grad_pairs, {_KEPT}", _INPUTS, _run_backward
)
LAYER.register_backward(_backward, _composed, keep=lambda results: results[1:], differentiable=2)
