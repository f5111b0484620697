"""The fused update: projections, Hadamard product, diagonal term, matrix product and MLP."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from g2n2_ext.backends import load
from g2n2_ext.backends.contract import Kernels, UpdateWeights
from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.plan import Plan, free_size
from g2n2_ext.ops.products import FORMULAS
from g2n2_ext.ops.registry import PairOp, gradient_op, needs_backward, tensor_schema

MAX_FUSED_ON_GPU = 512  # wider maps are bound by their GEMMs, which cuBLAS does well


def pair_update(
    pairs: Tensor,
    layout: PairLayout,
    hidden: Tensor,
    norm_scale: Tensor,
    norm_shift: Tensor,
    output: Tensor,
    *,
    hadamard: tuple[Tensor, Tensor] | None = None,
    product: tuple[Tensor, Tensor] | None = None,
    x: Tensor | None = None,
    lift: Tensor | None = None,
) -> Tensor:
    """`MLP[pairs, L1(pairs) ⊙ L2(pairs), diag(L5(x)), L3(pairs) · L4(pairs)]`, from `[P, C]` to `[P, O]`.

    The MLP is Linear, LayerNorm, GELU, Linear, with no biases. Each term after the first is optional.

    Args:
        hidden: `[H, joined width]`, with columns for the terms that are present, in the order above.
        norm_scale, norm_shift: `[H]`, LayerNorm's weight and bias.
        output: `[O, H]`.
        hadamard: L1 and L2, each `[C, C]`.
        product: L3 and L4, each `[C, C]`.
        x, lift: node features `[N, D]`, and L5, `[F, D]`.
    """
    if (x is None) != (lift is None):
        raise ValueError("x and lift make the diagonal term together: give both or neither")
    for name, term in (("hadamard", hadamard), ("product", product)):
        if term is not None and not (len(term) == 2 and all(isinstance(weight, Tensor) for weight in term)):
            raise TypeError(f"{name} must be two tensors, the weights of its left and right operand")
    plan = Plan(layout, {"pairs": pairs}, {} if x is None else {"x": x})
    terms = (*(hadamard or (None, None)), *(product or (None, None)), lift)
    return planned_update(plan, pairs, x, UpdateWeights(hidden, norm_scale, norm_shift, output, *terms), layout, True)


def node_update(
    x: Tensor, layout: PairLayout, hidden: Tensor, norm_scale: Tensor, norm_shift: Tensor, output: Tensor
) -> Tensor:
    """The MLP of `pair_update` on node features, from `[N, D]` to `[N, O]`."""
    weights = UpdateWeights(hidden, norm_scale, norm_shift, output)
    return planned_update(Plan(layout, {}, {"x": x}), x, None, weights, layout, False)


def planned_update(
    plan: Plan, rows: Tensor, x: Tensor | None, weights: UpdateWeights, layout: PairLayout, of_pairs: bool
) -> Tensor:
    check_update_weights(plan, weights, rows.shape[1], 0 if x is None else x.shape[1])
    if not is_fused(plan, weights):
        return FORMULAS.update(rows, x, weights, layout, of_pairs)
    tensors = [plan.feature(rows), None if x is None else plan.feature(x), *plan.weights(weights)]
    return plan.result(UPDATE(plan.backend, layout, *tensors, of_pairs, needs_backward(tensors))[0])


def check_update_weights(plan: Plan, w: UpdateWeights, channels: int, node_channels: int, prefix: str = "") -> None:
    width, outputs = free_size(f"{prefix}hidden", w.hidden), free_size(f"{prefix}output", w.output)
    lifted = 0 if w.lift is None else free_size("lift", w.lift)
    joined = channels * (1 + (w.hadamard_left is not None) + (w.product_left is not None)) + lifted
    if w.norm_scale is None or w.norm_shift is None:
        raise TypeError(f"{prefix}norm_{'scale' if w.norm_scale is None else 'shift'} must be a tensor, not None")
    square = (channels, channels)
    shapes = ((width, joined), (width,), (width,), (outputs, width), *[square] * 4, (lifted, node_channels))
    plan.check_weights(w._fields, w, shapes, prefix)


def is_fused(plan: Plan, weights: UpdateWeights) -> bool:
    if plan.backend == "triton":
        return max(*weights.hidden.shape, weights.output.shape[0]) <= MAX_FUSED_ON_GPU
    return plan.backend != "reference"


def _run(kernels: Kernels, layout: PairLayout, rows: Tensor, x: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    weights, (of_pairs, keep) = UpdateWeights(*rest[:-2]), rest[-2:]
    return kernels.update(rows, x, weights, layout, of_pairs, keep)


def _fake(backend: str, layout: PairLayout, rows: Tensor, x: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    weights = UpdateWeights(*rest[:-2])
    return rows.new_empty(rows.shape[0], weights.output.shape[0]), rows.new_empty(
        load(backend).update_saved_size(rows, x, weights, layout) if rest[-1] else 0
    )


def _run_backward(
    kernels: Kernels, layout: PairLayout, grad: Tensor, *rest: Any
) -> list[Tensor]:  # one for each argument of the update that is not None
    saved, (rows, x), weights, of_pairs = rest[0], rest[1:3], UpdateWeights(*rest[3:-1]), rest[-1]
    grad_rows, grad_x, grad_weights = kernels.update_backward(grad, rows, x, weights, saved, layout, of_pairs)
    return [found for found in (grad_rows, grad_x, *grad_weights) if found is not None]


def _backward(
    backend: str, layout: PairLayout, grads: Sequence[Tensor], arguments: list, saved: tuple, needed: Sequence[bool]
) -> list[Tensor | None]:
    found = iter(UPDATE_BACKWARD(backend, layout, *grads, *saved, *arguments[:-1]))
    return [None if argument is None else next(found) for argument in arguments[:-2]]


_TENSORS = "Tensor rows, Tensor? x, " + ", ".join(
    f"Tensor{'?' if name in UpdateWeights._field_defaults else ''} {name}" for name in UpdateWeights._fields
)
UPDATE = PairOp("update", f"{_TENSORS}, bool of_pairs, bool keep", "(Tensor, Tensor)", _run, _fake, True)
_GIVEN = tensor_schema("grad", "saved")
UPDATE_BACKWARD = gradient_op("update_backward", _GIVEN, f"{_TENSORS}, bool of_pairs", _run_backward)
UPDATE.register_backward(
    _backward,
    composed=lambda layout, rows, x, *rest: FORMULAS.update(rows, x, UpdateWeights(*rest[:-2]), layout, rest[-2]),
    keep=lambda results: results[1:],
)
