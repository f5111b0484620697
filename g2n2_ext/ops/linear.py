"""A linear map on pairs with its bias, its ReLU and the joining of two inputs fused in: PPGN's 1×1 convolution."""

from collections.abc import Sequence

from torch import Tensor

from g2n2_ext.backends import formulas
from g2n2_ext.backends.contract import Kernels
from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.plan import Plan, free_size
from g2n2_ext.ops.registry import PairOp, gradient_op


def pair_linear(
    pairs: Tensor, layout: PairLayout, weight: Tensor, bias: Tensor, *, joined: Tensor | None = None, relu: bool = False
) -> Tensor:
    """`[pairs, joined] weightᵀ + bias`, then a ReLU if asked. `weight` is `[O, joined width]`, the result `[P, O]`."""
    plan = Plan(layout, {"pairs": pairs} if joined is None else {"pairs": pairs, "joined": joined}, {})
    outputs, inputs = free_size("weight", weight), pairs.shape[1] + (0 if joined is None else joined.shape[1])
    free_size("bias", bias, dims=1)
    plan.check_weights(("weight", "bias"), (weight, bias), ((outputs, inputs), (outputs,)))
    if plan.prefers_library(inputs, outputs):
        return _composed(layout, pairs, joined, weight, bias, relu)
    features = plan.feature(pairs), None if joined is None else plan.feature(joined)
    op = LINEAR_RELU if relu else LINEAR
    return plan.result(op(plan.backend, layout, *features, *plan.weights((weight, bias))))


def _composed(
    layout: PairLayout, first: Tensor, second: Tensor | None, weight: Tensor, bias: Tensor, relu: bool
) -> Tensor:
    return formulas.linear(first, second, weight, bias, layout, relu)


def _run_backward(
    kernels: Kernels,
    layout: PairLayout,
    grad: Tensor,
    activated: Tensor | None,
    first: Tensor,
    second: Tensor | None,
    weight: Tensor,
    bias: Tensor,
) -> list[Tensor]:
    found = kernels.linear_backward(grad, first, second, weight, activated, layout)
    return [tensor for tensor in found if tensor is not None]


def _backward(
    backend: str, layout: PairLayout, grads: Sequence[Tensor], arguments: list, kept: tuple, needed: Sequence[bool]
) -> list[Tensor | None]:
    found = iter(LINEAR_BACKWARD(backend, layout, *grads, kept[0] if kept else None, *arguments))
    return [None if argument is None else next(found) for argument in arguments]


def _define(name: str, relu: bool) -> PairOp:
    op = PairOp(
        name,
        _TENSORS,
        "Tensor",
        run=lambda kernels, layout, *tensors: kernels.linear(*tensors, layout, relu),
        fake=lambda layout, first, second, weight, bias: first.new_empty(first.shape[0], weight.shape[0]),
    )
    op.register_backward(
        _backward,
        composed=lambda layout, first, second, weight, bias: _composed(layout, first, second, weight, bias, relu),
        keep=lambda out: [out] if relu else [],  # without a ReLU, callers may change the result in place
    )
    return op


_TENSORS = "Tensor first, Tensor? second, Tensor weight, Tensor bias"
LINEAR, LINEAR_RELU = _define("pair_linear", relu=False), _define("pair_linear_relu", relu=True)
LINEAR_BACKWARD = gradient_op("pair_linear_backward", "Tensor grad, Tensor? activated", _TENSORS, _run_backward)
