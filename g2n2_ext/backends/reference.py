"""`contract.Kernels` in plain PyTorch, for every device and dtype.

A forward pass saves nothing: its backward pass computes the formula again and differentiates it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from g2n2_ext.backends import formulas, primitives
from g2n2_ext.backends.contract import G2N2Weights, PPGNWeights, TriangleWeights, UpdateWeights
from g2n2_ext.layout import PairLayout
from g2n2_ext.precision import cast, without_autocast

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_PLAIN = formulas.Formulas(primitives.matmul, primitives.matvec)


def _kernel(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Like a compiled kernel, `function` then ignores autocast and records no graph."""

    @functools.wraps(function)
    def run(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        layout = next(value for value in (*arguments, *named.values()) if isinstance(value, PairLayout))
        with torch.no_grad(), without_autocast(layout.device):
            return function(*arguments, **named)

    return run


def _gradients(
    formula: Callable, grads: Sequence[Tensor | None], inputs: Sequence[Tensor | None], dtype: torch.dtype
) -> list[Any]:
    """The gradient of each input of `formula(*inputs)`, computed in `dtype`, or None if no result in use needs it."""
    # Leaving inference mode also turns autograd back on inside a registered op. The hooks hide this graph from any
    # outer ones, such as checkpointing's.
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), hooks:
        leaves = [None if tensor is None else _leaf(tensor) for tensor in inputs]
        results = formula(*[cast(leaf, dtype) for leaf in leaves])
        results = [results] if isinstance(results, Tensor) else results
        outputs = [result for result, grad in zip(results, grads, strict=True) if grad is not None]
        seeds = [grad for grad in grads if grad is not None]
        given = [leaf for leaf in leaves if leaf is not None]
        found = iter(torch.autograd.grad(outputs, given, seeds, allow_unused=True))
    gradients = [None if leaf is None else next(found) for leaf in leaves]
    return [None if gradient is None else gradient.contiguous() for gradient in gradients]


def _leaf(tensor: Tensor) -> Tensor:
    return (tensor.clone() if tensor.is_inference() else tensor).detach().requires_grad_()


matmul = _kernel(primitives.matmul)
matvec = _kernel(primitives.matvec)
matvec_grad_pairs = _kernel(primitives.matvec_grad_pairs)
matvec_grad_x = _kernel(primitives.matvec_grad_x)
pool = _kernel(primitives.pool)


@_kernel
def pool_backward(
    grad: Tensor, rows: Tensor, pooled: Tensor, layout: PairLayout, of_pairs: bool, reduce: str
) -> Tensor:
    (grad_rows,) = _gradients(lambda rows: primitives.pool(rows, layout, of_pairs, reduce), [grad], [rows], rows.dtype)
    return grad_rows


@_kernel
def aggregate(pairs: Tensor, x: Tensor, weight: Tensor, layout: PairLayout) -> Tensor:
    return _PLAIN.aggregate(pairs, x, cast(weight, x.dtype), layout)


@_kernel
def aggregate_backward(
    grad: Tensor, pairs: Tensor, x: Tensor, weight: Tensor, layout: PairLayout
) -> tuple[Tensor, Tensor, Tensor]:
    formula = functools.partial(_PLAIN.aggregate, layout=layout)
    grad_pairs, grad_x, grad_weight = _gradients(formula, [grad], [pairs, x, weight], x.dtype)
    return grad_pairs, grad_x, grad_weight


@_kernel
def linear(
    first: Tensor, second: Tensor | None, weight: Tensor, bias: Tensor, layout: PairLayout, relu: bool
) -> Tensor:
    return formulas.linear(first, second, cast(weight, first.dtype), cast(bias, first.dtype), layout, relu)


@_kernel
def linear_backward(
    grad: Tensor, first: Tensor, second: Tensor | None, weight: Tensor, activated: Tensor | None, layout: PairLayout
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    gated = grad if activated is None else grad.masked_fill(activated <= 0, 0)
    formula = functools.partial(formulas.linear, layout=layout, relu=False)
    inputs = [first, second, weight, weight.new_zeros(weight.shape[0])]  # no gradient depends on the bias's value
    grad_first, grad_second, grad_weight, grad_bias = _gradients(formula, [gated], inputs, first.dtype)
    return grad_first, grad_second, grad_weight, grad_bias


@_kernel
def update(
    rows: Tensor, x: Tensor | None, weights: UpdateWeights, layout: PairLayout, of_pairs: bool, keep: bool
) -> tuple[Tensor, Tensor]:
    return _PLAIN.update(rows, x, cast(weights, rows.dtype), layout, of_pairs), rows.new_empty(0)


@_kernel
def update_backward(
    grad: Tensor,
    rows: Tensor,
    x: Tensor | None,
    weights: UpdateWeights,
    saved: Tensor,
    layout: PairLayout,
    of_pairs: bool,
) -> tuple[Tensor, Tensor | None, UpdateWeights]:
    def formula(rows: Tensor, x: Tensor | None, *weights: Any) -> Tensor:
        return _PLAIN.update(rows, x, UpdateWeights(*weights), layout, of_pairs)

    grad_rows, grad_x, *grad_weights = _gradients(formula, [grad], [rows, x, *weights], rows.dtype)
    return grad_rows, grad_x, UpdateWeights(*grad_weights)


def update_saved_size(rows: Tensor, x: Tensor | None, weights: UpdateWeights, layout: PairLayout) -> int:
    return 0


@_kernel
def g2n2_layer(
    x: Tensor, pairs: Tensor, weights: G2N2Weights, layout: PairLayout, keep: bool
) -> tuple[Tensor, Tensor, Tensor]:
    return *_PLAIN.g2n2_layer(x, pairs, cast(weights, pairs.dtype), layout), pairs.new_empty(0)


@_kernel
def g2n2_layer_backward(
    grad_x: Tensor | None,
    grad_pairs: Tensor | None,
    x: Tensor,
    pairs: Tensor,
    weights: G2N2Weights,
    new_pairs: Tensor,
    saved: Tensor,
    layout: PairLayout,
) -> tuple[Tensor, Tensor, G2N2Weights]:
    def formula(x: Tensor, pairs: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
        return _PLAIN.g2n2_layer(x, pairs, G2N2Weights(*weights), layout)

    for_x, for_pairs, *for_weights = _gradients(formula, [grad_x, grad_pairs], [x, pairs, *weights], pairs.dtype)
    return for_x, for_pairs, G2N2Weights(*for_weights)


def g2n2_layer_saved_size(x: Tensor, pairs: Tensor, weights: G2N2Weights, layout: PairLayout) -> int:
    return 0


@_kernel
def ppgn_layer(pairs: Tensor, weights: PPGNWeights, layout: PairLayout, keep: bool) -> tuple[Tensor, Tensor]:
    return _PLAIN.ppgn_layer(pairs, cast(weights, pairs.dtype), layout), pairs.new_empty(0)


@_kernel
def ppgn_layer_backward(
    grad: Tensor, pairs: Tensor, weights: PPGNWeights, saved: Tensor, layout: PairLayout
) -> tuple[Tensor, PPGNWeights]:
    def formula(pairs: Tensor, *weights: Tensor) -> Tensor:
        return _PLAIN.ppgn_layer(pairs, PPGNWeights(*weights), layout)

    grad_pairs, *grad_weights = _gradients(formula, [grad], [pairs, *weights], pairs.dtype)
    return grad_pairs, PPGNWeights(*grad_weights)


def ppgn_layer_saved_size(pairs: Tensor, weights: PPGNWeights, layout: PairLayout) -> int:
    return 0


@_kernel
def attention(
    query: Tensor,
    key: Tensor,
    left: Tensor,
    right: Tensor,
    seed: Tensor | None,
    layout: PairLayout,
    heads: int,
    dropout: float,
    keep: bool,
) -> tuple[Tensor, Tensor]:
    return primitives.attention(query, key, left, right, seed, layout, heads, dropout), query.new_empty(0)


@_kernel
def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    left: Tensor,
    right: Tensor,
    seed: Tensor | None,
    out: Tensor,
    saved: Tensor,
    layout: PairLayout,
    heads: int,
    dropout: float,
) -> tuple[Tensor, ...]:
    formula = functools.partial(primitives.attention, seed=seed, layout=layout, heads=heads, dropout=dropout)
    return tuple(_gradients(formula, [grad], [query, key, left, right], query.dtype))


def attention_saved_size(query: Tensor, heads: int) -> int:
    return 0


@_kernel
def triangle(
    pairs: Tensor, weights: TriangleWeights, layout: PairLayout, incoming: bool, keep: bool
) -> tuple[Tensor, Tensor]:
    return _PLAIN.triangle(pairs, cast(weights, pairs.dtype), layout, incoming), pairs.new_empty(0)


@_kernel
def triangle_backward(
    grad: Tensor, pairs: Tensor, weights: TriangleWeights, saved: Tensor, layout: PairLayout, incoming: bool
) -> tuple[Tensor, TriangleWeights]:
    def formula(pairs: Tensor, *weights: Tensor) -> Tensor:
        return _PLAIN.triangle(pairs, TriangleWeights(*weights), layout, incoming)

    grad_pairs, *grad_weights = _gradients(formula, [grad], [pairs, *weights], pairs.dtype)
    return grad_pairs, TriangleWeights(*grad_weights)


def triangle_saved_size(pairs: Tensor) -> int:
    return 0
