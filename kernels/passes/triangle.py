"""Triangle multiplication: linear maps with gates as their epilogues, two LayerNorms, and the product."""

from typing import Any

from torch import Tensor

from g2n2_ext.backends.contract import TriangleWeights
from g2n2_ext.kernels.jobs.copies import add_clear_padding
from g2n2_ext.kernels.jobs.linear import Logits, Output, add_linear
from g2n2_ext.kernels.jobs.norms import Norm
from g2n2_ext.kernels.jobs.products import add_pair_product
from g2n2_ext.kernels.jobs.row_norm import add_row_norm, add_row_norm_backward
from g2n2_ext.kernels.jobs.sums import Partials, add_finish, add_sums
from g2n2_ext.kernels.jobs.weights import Axis, Weight
from g2n2_ext.kernels.launching.plan import Plan
from g2n2_ext.kernels.launching.planned import planned
from g2n2_ext.kernels.launching.symbols import Symbol
from g2n2_ext.kernels.passes.buffers import PAIRS, Region, Saved, as_matrix, new_matrix, saved_size, uses_planes

_SAVED = ("a", "b", "product")


def _regions(width: int) -> list[Region]:
    return [Region(name, True, width) for name in _SAVED]


def _halves(weight: Symbol) -> list[Weight]:
    """The maps to a and to b."""
    width = weight.shape[1]
    return [Weight(weight.data.at(half * width * width), Axis(width, 1), Axis(width, width)) for half in range(2)]


def _norms(weights: Any) -> tuple[Norm, Norm]:
    width = weights.in_scale.shape[0]
    return Norm(weights.in_scale.data, weights.in_shift.data, width), Norm(
        weights.out_scale.data, weights.out_shift.data, width
    )


def triangle_saved_size(pairs: Tensor) -> int:
    return saved_size(_regions(pairs.shape[1]), pairs.dtype, 0, pairs.shape[0])


@planned(dict(pairs="pairs"), saved_size=triangle_saved_size)
def triangle(plan: Plan, pairs: Symbol, weights: Any, incoming: bool, keep: bool) -> tuple:
    plan.keeps_infinity = False
    width, planar, (norm_in, norm_out) = pairs.shape[1], uses_planes(plan), _norms(weights)
    out, saved = plan.gradient_of(pairs), Saved(plan, _regions(width), keep=keep)
    a, b, product = (saved.matrix(name, planar) for name in _SAVED)
    normed, gates, normed_product = (new_matrix(plan, PAIRS, width) for _ in range(3))

    add_row_norm(plan.launch("norm_in", "row_norm", width), as_matrix(pairs), normed, norm_in, PAIRS)
    launch = plan.launch("factors", "linear", width)
    for factor, values, logits in zip((a, b), _halves(weights.in_values), _halves(weights.in_gates), strict=True):
        add_linear(launch, [normed], [Output(factor, (values,), (logits,), sigmoid=True)], PAIRS)
    add_linear(launch, [normed], [Output(gates, (Weight.of(weights.out_gates),), sigmoid=True)], PAIRS)
    launch = plan.launch("product", "product", width)
    add_pair_product(launch, a, b, product, incoming, not incoming)
    if planar:
        add_clear_padding(launch, product, PAIRS)
    add_row_norm(plan.launch("norm_out", "row_norm", width), product, normed_product, norm_out, PAIRS)
    result = Output(as_matrix(out), (Weight.of(weights.out_values),), factor=gates)
    add_linear(plan.launch("result", "linear", width), [normed_product], [result], PAIRS)
    return out, saved.tensor


@planned(dict(grad="pairs", pairs="pairs", saved="saved"), triangle, takes=("out", "saved"))
def triangle_backward(plan: Plan, grad: Symbol, pairs: Symbol, weights: Any, saved: Symbol, incoming: bool) -> tuple:
    plan.keeps_infinity = False
    width, planar, (norm_in, norm_out) = pairs.shape[1], uses_planes(plan), _norms(weights)
    grad_pairs = plan.gradient_of(pairs)
    grads: Any = TriangleWeights._make(map(plan.gradient_of, weights))
    regions = Saved(plan, _regions(width), saved)
    a, b, product = (regions.matrix(name, planar) for name in _SAVED)
    grad_a, grad_b, grad_product = (new_matrix(plan, PAIRS, width, planar) for _ in range(3))
    normed, normed_product, values, grad_values, grad_normed, grad_normed_product = (
        new_matrix(plan, PAIRS, width) for _ in range(6)
    )
    # The gradients of all maps of the normalised input, in the order of `_maps_of_input`.
    mapped = [new_matrix(plan, PAIRS, width) for _ in range(5)]

    launch = plan.launch("norms", "row_norm", width)
    add_row_norm(launch, as_matrix(pairs), normed, norm_in, PAIRS)
    add_row_norm(launch, product, normed_product, norm_out, PAIRS)
    out_values, out_gates = Weight.of(weights.out_values), Weight.of(weights.out_gates)
    add_linear(plan.launch("values", "linear", width), [normed_product], [Output(values, (out_values,))], PAIRS)
    output = Output(grad_values, (out_gates,), factor=as_matrix(grad), sigmoid=True, logits=Logits(mapped[4], values))
    add_linear(plan.launch("grad_values", "linear", width), [normed], [output], PAIRS)
    output = Output(grad_normed_product, (out_values.backward,))
    add_linear(plan.launch("grad_normed_product", "linear", width), [grad_values], [output], PAIRS)
    launch = plan.launch("grad_product", "row_norm", width)
    out_sums = add_row_norm_backward(launch, grad_normed_product, product, grad_product, norm_out, PAIRS)

    launch = plan.launch("product_backward", "product", width)
    if incoming:
        add_pair_product(launch, b, grad_product, grad_a, transpose_right=True)
        add_pair_product(launch, a, grad_product, grad_b)
    else:
        add_pair_product(launch, grad_product, b, grad_a)
        add_pair_product(launch, grad_product, a, grad_b, transpose_left=True)
    gates = plan.launch("grad_gates", "linear", width)
    for half, (factor, grad_factor) in enumerate([(a, grad_a), (b, grad_b)]):
        if planar:
            add_clear_padding(launch, grad_factor, PAIRS)
        logits, weight = Logits(mapped[2 + half], factor, is_gated=True), _halves(weights.in_gates)[half]
        add_linear(
            gates, [normed], [Output(mapped[half], (weight,), factor=grad_factor, sigmoid=True, logits=logits)], PAIRS
        )
    output = Output(grad_normed, tuple(weight.backward for weight in _maps_of_input(weights)))
    add_linear(plan.launch("grad_normed", "linear", width), mapped, [output], PAIRS)
    launch = plan.launch("grad_pairs", "row_norm", width)
    in_sums = add_row_norm_backward(launch, grad_normed, as_matrix(pairs), as_matrix(grad_pairs), norm_in, PAIRS)

    sums, finish = plan.launch("sums", "sums", width), plan.launch("finish", "finish")
    for group in slice(0, 2), slice(2, 5):  # as many as share a program's registers
        found = add_sums(sums, normed, mapped[group], PAIRS)
        for partials, target in zip(found, _maps_of_input(grads)[group], strict=True):
            add_finish(finish, partials, target.backward)
    add_finish(finish, add_sums(sums, grad_values, [normed_product], PAIRS)[0], Weight.of(grads.out_values))
    for norm_sums, scale, shift in (
        (in_sums, grads.in_scale, grads.in_shift),
        (out_sums, grads.out_scale, grads.out_shift),
    ):
        add_finish(finish, Partials(norm_sums.scale, norm_sums.runs, width), Weight.of(scale))
        add_finish(finish, Partials(norm_sums.shift, norm_sums.runs, width), Weight.of(shift))
    return grad_pairs, grads


def _maps_of_input(weights: Any) -> list[Weight]:
    return [*_halves(weights.in_values), *_halves(weights.in_gates), Weight.of(weights.out_gates)]
