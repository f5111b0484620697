"""Messages weighted by pair features, without keeping the `[N, C, D]` tensor between."""

from torch import Tensor

from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.plan import Plan, free_size
from g2n2_ext.ops.products import FORMULAS
from g2n2_ext.ops.registry import PairOp


def pair_aggregate(pairs: Tensor, x: Tensor, weight: Tensor, layout: PairLayout) -> Tensor:
    """Σ_c pairs_c x weight_c in each graph. From `[P, C]`, `[N, D]` and `[C, D, E]` to `[N, E]`."""
    plan = Plan(layout, {"pairs": pairs}, {"x": x})
    outputs = free_size("weight", weight, dims=3, axis=2)
    plan.check_weights(["weight"], [weight], [(pairs.shape[1], x.shape[1], outputs)])
    if plan.backend == "reference":
        return _composed(layout, pairs, x, weight)
    return plan.result(AGGREGATE(plan.backend, layout, plan.feature(pairs), plan.feature(x), *plan.weights([weight])))


def _composed(layout: PairLayout, pairs: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return FORMULAS.aggregate(pairs, x, weight, layout)


AGGREGATE = PairOp(
    "pair_aggregate",
    "Tensor pairs, Tensor x, Tensor weight",
    "Tensor",
    run=lambda kernels, layout, *tensors: kernels.aggregate(*tensors, layout),
    fake=lambda layout, pairs, x, weight: x.new_empty(x.shape[0], weight.shape[2]),
)
AGGREGATE_BACKWARD = PairOp(
    "pair_aggregate_backward",
    "Tensor grad, Tensor pairs, Tensor x, Tensor weight",
    "(Tensor, Tensor, Tensor)",
    run=lambda kernels, layout, grad, *tensors: kernels.aggregate_backward(grad, *tensors, layout),
    fake=lambda layout, grad, *tensors: tuple(tensor.new_empty(tensor.shape) for tensor in tensors),
)
AGGREGATE.register_backward(
    lambda backend, layout, grads, arguments, *_: AGGREGATE_BACKWARD(backend, layout, *grads, *arguments), _composed
)
