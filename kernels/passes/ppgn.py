"""A linear map on pairs with its bias and ReLU, and the PPGN layer that is five of them around a product."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from g2n2_ext.backends.contract import PPGNWeights
from g2n2_ext.kernels.jobs.copies import add_clear_padding, add_copy
from g2n2_ext.kernels.jobs.linear import Output, add_linear
from g2n2_ext.kernels.jobs.matrices import Matrix
from g2n2_ext.kernels.jobs.products import add_pair_product
from g2n2_ext.kernels.jobs.sums import add_finish, add_sums
from g2n2_ext.kernels.jobs.weights import Weight
from g2n2_ext.kernels.launching.plan import Launch, Plan
from g2n2_ext.kernels.launching.planned import planned
from g2n2_ext.kernels.launching.symbols import Symbol
from g2n2_ext.kernels.passes.buffers import PAIRS, Region, Saved, as_matrix, new_matrix, saved_size, uses_planes
from g2n2_ext.layout import PairLayout

SIDES = ("left", "right")


def _by_input(weight: Symbol, inputs: Sequence[Matrix]) -> tuple[Weight, ...]:
    """The columns of a weight that each of the joined inputs meets."""
    return tuple(
        Weight.of(weight, sum(before.width for before in inputs[:k]), matrix.width) for k, matrix in enumerate(inputs)
    )


def _add_weight_gradients(
    sums: Launch, finish: Launch, grad: Matrix, inputs: Sequence[Matrix], grad_weight: Symbol, grad_bias: Symbol
) -> None:
    targets = *_by_input(grad_weight, inputs), Weight.of(grad_bias)
    for partials, target in zip(add_sums(sums, grad, inputs, PAIRS, of_columns=True), targets, strict=True):
        add_finish(finish, partials, target)


@planned(dict(first="pairs", second="pairs"))
def linear(plan: Plan, first: Symbol, second: Symbol | None, weight: Symbol, bias: Symbol, relu: bool) -> Symbol:
    inputs, out = [as_matrix(each) for each in (first, second) if each], plan.result(first.shape[0], weight.shape[0])
    output = Output(as_matrix(out), _by_input(weight, inputs), bias=bias.data, relu=relu)
    add_linear(plan.launch("linear", "linear", max(weight.shape)), inputs, [output], PAIRS)
    return out


@planned(dict(grad="pairs", first="pairs", second="pairs", activated="pairs"))
def linear_backward(
    plan: Plan, grad: Symbol, first: Symbol, second: Symbol | None, weight: Symbol, activated: Symbol | None
) -> tuple:
    grad_first, grad_second = plan.gradient_of(first), second and plan.gradient_of(second)
    grad_weight, grad_bias = plan.gradient_of(weight), plan.result(weight.shape[0], dtype=weight.dtype)
    inputs, gated = [as_matrix(each) for each in (first, second) if each], as_matrix(grad)
    if activated is not None:
        gated = new_matrix(plan, PAIRS, gated.width)
        add_copy(plan.launch("gate", "rows"), as_matrix(grad), gated, PAIRS, as_matrix(activated))
    launch = plan.launch("grad_inputs", "linear", max(weight.shape))
    for target, columns in zip(filter(None, (grad_first, grad_second)), _by_input(weight, inputs), strict=True):
        add_linear(launch, [gated], [Output(as_matrix(target), (columns.backward,))], PAIRS)
    sums, finish = plan.launch("sums", "sums", gated.width), plan.launch("finish", "finish")
    _add_weight_gradients(sums, finish, gated, inputs, grad_weight, grad_bias)
    return grad_first, grad_second, grad_weight, grad_bias


def _regions(weights: Any) -> list[Region]:
    return [
        Region(name, True, weights.skip_bias.shape[0]) for name in ("left_hidden", "right_hidden", *SIDES, "product")
    ]


def _map(weights: Any, name: str) -> tuple[Symbol, Symbol]:
    return getattr(weights, f"{name}_weight"), getattr(weights, f"{name}_bias")


def ppgn_layer_saved_size(pairs: Tensor, weights: PPGNWeights, layout: PairLayout) -> int:
    return saved_size(_regions(weights), pairs.dtype, 0, pairs.shape[0])


@planned(dict(pairs="pairs"), saved_size=ppgn_layer_saved_size)
def ppgn_layer(plan: Plan, pairs: Symbol, weights: Any, keep: bool) -> tuple:
    width, planar = weights.skip_bias.shape[0], uses_planes(plan)
    out, saved = plan.result(pairs.shape[0], width), Saved(plan, _regions(weights), keep=keep)
    left, right, product = (saved.matrix(name, planar) for name in (*SIDES, "product"))

    def with_relu(target: Matrix, name: str) -> Output:
        weight, bias = _map(weights, name)
        return Output(target, (Weight.of(weight),), bias=bias.data, relu=True)

    inner = [with_relu(saved.matrix(f"{side}_hidden"), f"{side}_inner") for side in SIDES]
    add_linear(plan.launch("inner", "linear", width), [as_matrix(pairs)], inner, PAIRS)
    launch = plan.launch("outer", "linear", width)
    for side, factor in zip(SIDES, (left, right), strict=True):
        add_linear(launch, [saved.matrix(f"{side}_hidden")], [with_relu(factor, f"{side}_outer")], PAIRS)
    launch = plan.launch("product", "product", width)
    add_pair_product(launch, left, right, product)
    if planar:
        add_clear_padding(launch, product, PAIRS)
    inputs = [as_matrix(pairs), product]
    skip = Output(as_matrix(out), _by_input(weights.skip_weight, inputs), bias=weights.skip_bias.data)
    add_linear(plan.launch("skip", "linear", width), inputs, [skip], PAIRS)
    return out, saved.tensor


@planned(dict(grad="pairs", pairs="pairs", saved="saved"), ppgn_layer, takes=("out", "saved"))
def ppgn_layer_backward(plan: Plan, grad: Symbol, pairs: Symbol, weights: Any, saved: Symbol) -> tuple:
    width, planar, regions = weights.skip_bias.shape[0], uses_planes(plan), Saved(plan, _regions(weights), saved)
    grad_pairs, grads = plan.gradient_of(pairs), PPGNWeights._make(map(plan.gradient_of, weights))
    left, right, product = (regions.matrix(name, planar) for name in (*SIDES, "product"))
    hidden = [regions.matrix(f"{side}_hidden") for side in SIDES]
    skip_inputs = [as_matrix(pairs), product]
    on_pairs, on_product = _by_input(weights.skip_weight, skip_inputs)

    # Each gradient is stored as it is in front of its ReLU.
    grad_product, grad_left, grad_right = (new_matrix(plan, PAIRS, width, planar) for _ in range(3))
    add_linear(
        plan.launch("grad_product", "linear", width),
        [as_matrix(grad)],
        [Output(grad_product, (on_product.backward,))],
        PAIRS,
    )
    product_launch = plan.launch("product_backward", "product", width)
    outer_launch = plan.launch("grad_hidden", "linear", width)
    add_pair_product(product_launch, grad_product, right, grad_left, transpose_right=True, gate=left)
    add_pair_product(product_launch, left, grad_product, grad_right, transpose_left=True, gate=right)
    pairs_launch = plan.launch("grad_pairs", "linear", width)
    sums = plan.launch("sums", "sums", width)
    finish = plan.launch("finish", "finish", 2 * width)
    _add_weight_gradients(sums, finish, as_matrix(grad), skip_inputs, *_map(grads, "skip"))
    terms, backward = [as_matrix(grad)], [on_pairs.backward]
    for side, grad_factor, activated in zip(SIDES, (grad_left, grad_right), hidden, strict=True):
        if planar:
            add_clear_padding(product_launch, grad_factor, PAIRS)
        grad_hidden, outer = new_matrix(plan, PAIRS, width), Weight.of(_map(weights, f"{side}_outer")[0])
        add_linear(outer_launch, [grad_factor], [Output(grad_hidden, (outer.backward,), gate=activated)], PAIRS)
        _add_weight_gradients(sums, finish, grad_factor, [activated], *_map(grads, f"{side}_outer"))
        _add_weight_gradients(sums, finish, grad_hidden, [as_matrix(pairs)], *_map(grads, f"{side}_inner"))
        terms.append(grad_hidden)
        backward.append(Weight.of(_map(weights, f"{side}_inner")[0]).backward)
    add_linear(pairs_launch, terms, [Output(as_matrix(grad_pairs), tuple(backward))], PAIRS)
    return grad_pairs, grads
