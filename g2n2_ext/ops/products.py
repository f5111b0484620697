"""Per-graph matrix products. Their gradients are products of the same kinds, so every derivative uses the kernels."""

from collections.abc import Sequence

from torch import Tensor

from g2n2_ext.backends import primitives
from g2n2_ext.backends.formulas import Formulas
from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.plan import Plan
from g2n2_ext.ops.registry import PairOp


def pair_matmul(a: Tensor, b: Tensor, layout: PairLayout) -> Tensor:
    """out[i,j,c] = Σ_k a[i,k,c] b[k,j,c] in each graph. `a`, `b` and the result are `[P, C]`."""
    plan = Plan(layout, {"a": a, "b": b}, {})
    if a.shape[1] != b.shape[1]:
        raise ValueError(f"b has {b.shape[1]} channels, but a has {a.shape[1]}")
    a, b = plan.feature(a), plan.feature(b)
    if plan.transformed:
        return primitives.matmul(a, b, layout, False, False)
    return plan.result(MATMUL(plan.backend, layout, a, b, False, False))


def pair_matvec(pairs: Tensor, x: Tensor, layout: PairLayout) -> Tensor:
    """out[i,c,d] = Σ_j pairs[i,j,c] x[j,d] in each graph. From `[P, C]` and `[N, D]` to `[N, C, D]`."""
    plan = Plan(layout, {"pairs": pairs}, {"x": x})
    pairs, x = plan.feature(pairs), plan.feature(x)
    if plan.transformed:
        return primitives.matvec(pairs, x, layout)
    return plan.result(MATVEC(plan.backend, layout, pairs, x))


FORMULAS = Formulas(pair_matmul, pair_matvec)
MATMUL = PairOp(
    "pair_matmul",
    "Tensor a, Tensor b, bool transpose_a, bool transpose_b",
    "Tensor",
    run=lambda kernels, layout, a, b, *transposes: kernels.matmul(a, b, layout, *transposes),
    fake=lambda layout, a, *_: a.new_empty(a.shape),
)
MATVEC = PairOp(
    "pair_matvec",
    "Tensor pairs, Tensor x",
    "Tensor",
    run=lambda kernels, layout, pairs, x: kernels.matvec(pairs, x, layout),
    fake=lambda layout, pairs, x: x.new_empty(x.shape[0], pairs.shape[1], x.shape[1]),
)
MATVEC_GRAD_PAIRS = PairOp(
    "pair_matvec_grad_pairs",
    "Tensor mixed, Tensor x",
    "Tensor",
    run=lambda kernels, layout, mixed, x: kernels.matvec_grad_pairs(mixed, x, layout),
    fake=lambda layout, mixed, x: x.new_empty(layout.num_pairs, mixed.shape[1]),
)
MATVEC_GRAD_X = PairOp(
    "pair_matvec_grad_x",
    "Tensor mixed, Tensor pairs",
    "Tensor",
    run=lambda kernels, layout, mixed, pairs: kernels.matvec_grad_x(mixed, pairs, layout),
    fake=lambda layout, mixed, pairs: mixed.new_empty(mixed.shape[0], mixed.shape[2]),
)


def _matmul_backward(
    backend: str, layout: PairLayout, grads: Sequence[Tensor], arguments: list, kept: tuple, needed: Sequence[bool]
) -> list[Tensor | None]:
    (grad,), (a, b, transpose_a, transpose_b) = grads, arguments
    for_a = (b, grad, transpose_b, True) if transpose_a else (grad, b, False, not transpose_b)
    for_b = (grad, a, True, transpose_a) if transpose_b else (a, grad, not transpose_a, False)
    return [
        MATMUL(backend, layout, *call) if need else None for call, need in zip((for_a, for_b), needed, strict=False)
    ]


# The three matvec ops are the partial derivatives of one sum, Σ mixed[i,c,d] pairs[i,j,c] x[j,d]. Each takes two of
# these tensors and returns the gradient of the third.
_MATVEC_FAMILY = {
    "mixed": (MATVEC, ("pairs", "x")),
    "pairs": (MATVEC_GRAD_PAIRS, ("mixed", "x")),
    "x": (MATVEC_GRAD_X, ("mixed", "pairs")),
}


def _register_matvec_backward(result: str) -> None:
    op, names = _MATVEC_FAMILY[result]

    def backward(
        backend: str, layout: PairLayout, grads: Sequence[Tensor], arguments: list, kept: tuple, needed: Sequence[bool]
    ) -> list[Tensor | None]:
        known = dict(zip((*names, result), (*arguments, *grads), strict=True))
        return [
            sibling(backend, layout, known[first], known[second]) if need else None
            for (sibling, (first, second)), need in zip(map(_MATVEC_FAMILY.__getitem__, names), needed, strict=True)
        ]

    op.register_backward(backward)


MATMUL.register_backward(_matmul_backward)
for _result in _MATVEC_FAMILY:
    _register_matvec_backward(_result)
