"""A whole PPGN layer of the usual depth as one op. On small batches six ops would spend most of a step in Python."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from g2n2_ext.backends.contract import Kernels
from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.linear import pair_linear
from g2n2_ext.ops.plan import Plan
from g2n2_ext.ops.products import pair_matmul
from g2n2_ext.ops.registry import PairOp, gradient_op, needs_backward, tensor_schema

DEPTH = 2
_MAPS = ("left_inner", "left_outer", "right_inner", "right_outer", "skip")
_WEIGHTS = tuple(f"{name}_{part}" for name in _MAPS for part in ("weight", "bias"))


def ppgn_layer(pairs: Tensor, layout: PairLayout, weights: Sequence[Tensor]) -> Tensor:
    """`weights` has a 1×1 convolution's weight and bias for each map of the two MLPs, then for the skip connection."""
    plan = Plan(layout, {"pairs": pairs}, {})
    inputs, outputs = pairs.shape[1], weights[0].shape[0]
    mlp = (outputs, inputs, 1, 1), (outputs,), (outputs, outputs, 1, 1), (outputs,)
    plan.check_weights(_WEIGHTS, weights, (*mlp, *mlp, (outputs, inputs + outputs, 1, 1), (outputs,)))
    if plan.prefers_library(outputs, outputs):
        return _composed(layout, pairs, *weights)
    tensors = [plan.feature(pairs), *plan.weights(weights)]
    return plan.result(LAYER(plan.backend, layout, *tensors, needs_backward(tensors))[0])


def _maps(weights: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    return [(weights[k], weights[k + 1]) for k in range(0, len(_WEIGHTS), 2)]


def _composed(layout: PairLayout, pairs: Tensor, *rest: Any) -> Tensor:
    *maps, skip = [(weight.flatten(1), bias) for weight, bias in _maps(rest)]
    left, right = (
        pair_linear(pair_linear(pairs, layout, *inner, relu=True), layout, *outer, relu=True)
        for inner, outer in (maps[:2], maps[2:])
    )
    return pair_linear(pairs, layout, *skip, joined=pair_matmul(left, right, layout))


def _run(kernels: Kernels, layout: PairLayout, pairs: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    (*maps, skip), keep, factors, hidden = _maps(rest), rest[-1], [], []
    for inner, outer in (maps[:2], maps[2:]):
        hidden.append(kernels.linear(pairs, None, *inner, layout, True))
        factors.append(kernels.linear(hidden[-1] if keep else hidden.pop(), None, *outer, layout, True))
    product = kernels.matmul(factors[0], factors[1], layout, False, False)
    kept = [*hidden, *factors, product] if keep else [pairs.new_empty(0) for _ in range(5)]
    del factors
    return kernels.linear(pairs, product, *skip, layout, False), *kept


def _fake(layout: PairLayout, pairs: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    shape = pairs.shape[0], rest[0].shape[0]
    return pairs.new_empty(shape), *[pairs.new_empty(shape if rest[-1] else 0) for _ in range(5)]


def _run_backward(kernels: Kernels, layout: PairLayout, grad: Tensor, *rest: Tensor) -> list[Tensor]:
    hidden, factors, product, pairs, maps = rest[:2], rest[2:4], rest[4], rest[5], rest[6::2]
    grad_pairs, grad_product, *for_skip = kernels.linear_backward(grad, pairs, product, maps[4], None, layout)
    assert grad_product is not None
    products = (grad_product, factors[1], layout, False, True), (factors[0], grad_product, layout, True, False)
    found: list[Tensor] = []
    for side, operands in enumerate(products):
        inner, outer = maps[2 * side : 2 * side + 2]
        grad, _, *for_outer = kernels.linear_backward(
            kernels.matmul(*operands), hidden[side], None, outer, factors[side], layout
        )
        grad, _, *for_inner = kernels.linear_backward(grad, pairs, None, inner, hidden[side], layout)
        grad_pairs += grad
        found += for_inner + for_outer
    return [grad_pairs, *found, *for_skip]


_INPUTS = tensor_schema("pairs", *_WEIGHTS)
_KEPT = tensor_schema("left_hidden", "right_hidden", "left", "right", "product")
LAYER = PairOp("ppgn_layer", f"{_INPUTS}, bool keep", f"({', '.join(['Tensor'] * 6)})", _run, _fake)
LAYER_BACKWARD = gradient_op("ppgn_layer_backward", f"Tensor grad, {_KEPT}", _INPUTS, _run_backward)
LAYER.register_backward(
    lambda backend, layout, grads, arguments, kept, _: LAYER_BACKWARD(backend, layout, *grads, *kept, *arguments[:-1]),
    _composed,
    keep=lambda results: results[1:],
)
