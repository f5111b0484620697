"""A whole PPGN layer of the usual depth as one op. On small batches six ops would spend most of a step in Python."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from g2n2_ext.backends import load
from g2n2_ext.backends.contract import Kernels, PPGNWeights
from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.plan import Plan
from g2n2_ext.ops.products import FORMULAS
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


def _composed(layout: PairLayout, pairs: Tensor, *rest: Any) -> Tensor:
    return FORMULAS.ppgn_layer(pairs, PPGNWeights(*rest[:10]), layout)


def _run(kernels: Kernels, layout: PairLayout, pairs: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return kernels.ppgn_layer(pairs, PPGNWeights(*rest[:-1]), layout, rest[-1])


def _fake(backend: str, layout: PairLayout, pairs: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    size = load(backend).ppgn_layer_saved_size(pairs, PPGNWeights(*rest[:-1]), layout) if rest[-1] else 0
    return pairs.new_empty(pairs.shape[0], rest[0].shape[0]), pairs.new_empty(size)


def _run_backward(
    kernels: Kernels, layout: PairLayout, grad: Tensor, saved: Tensor, pairs: Tensor, *weights: Tensor
) -> list[Tensor]:
    grad_pairs, grad_weights = kernels.ppgn_layer_backward(grad, pairs, PPGNWeights(*weights), saved, layout)
    return [grad_pairs, *grad_weights]


_INPUTS = tensor_schema("pairs", *_WEIGHTS)
LAYER = PairOp("ppgn_layer", f"{_INPUTS}, bool keep", "(Tensor, Tensor)", _run, _fake, True)
LAYER_BACKWARD = gradient_op("ppgn_layer_backward", "Tensor grad, Tensor saved", _INPUTS, _run_backward)
LAYER.register_backward(
    lambda backend, layout, grads, arguments, kept, _: LAYER_BACKWARD(backend, layout, *grads, *kept, *arguments[:-1]),
    _composed,
    keep=lambda results: results[1:],
)
