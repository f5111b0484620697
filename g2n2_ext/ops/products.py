"""Per-graph matrix products. Their gradients are products of the same kinds, so every derivative uses the kernels."""

from torch import Tensor

from g2n2_ext.backends import primitives
from g2n2_ext.backends.contract import Kernels
from g2n2_ext.backends.formulas import Formulas
from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.base import PairOp
from g2n2_ext.ops.checks import Shape

Gradients = tuple[Tensor | None, Tensor | None]


def pair_matmul(
    a: Tensor, b: Tensor, layout: PairLayout, transpose_a: bool = False, transpose_b: bool = False
) -> Tensor:
    """out[i,j,c] = Σ_k a[i,k,c] b[k,j,c] in each graph. `a`, `b` and the result are `[P, C]`.

    With `transpose_a` it reads a[k,i,c], and with `transpose_b` b[j,k,c].
    """
    return MATMUL(layout, a, b, bool(transpose_a), bool(transpose_b))


def pair_matvec(pairs: Tensor, x: Tensor, layout: PairLayout) -> Tensor:
    """out[i,c,d] = Σ_j pairs[i,j,c] x[j,d] in each graph. From `[P, C]` and `[N, D]` to `[N, C, D]`."""
    return MATVEC(layout, pairs, x)


class Matmul(PairOp):
    def check(self, layout: PairLayout, a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> None:
        layout.check_pairs("a", a)
        layout.check_pairs("b", b)
        if a.shape[1] != b.shape[1]:
            raise ValueError(f"b has {b.shape[1]} channels, but a has {a.shape[1]}")

    def result_shapes(
        self, layout: PairLayout, a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool
    ) -> list[Shape]:
        return [a.shape]

    def formula(self, layout: PairLayout, a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
        return primitives.matmul(a, b, layout, transpose_a, transpose_b)

    def forward(
        self, kernels: Kernels, layout: PairLayout, a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool
    ) -> Tensor:
        return kernels.matmul(a, b, layout, transpose_a, transpose_b)

    def gradients(
        self, backend: str, layout: PairLayout, a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool, grad: Tensor
    ) -> Gradients:
        for_a = (b, grad, transpose_b, True) if transpose_a else (grad, b, False, not transpose_b)
        for_b = (grad, a, True, transpose_a) if transpose_b else (a, grad, not transpose_a, False)
        return (
            self.apply(backend, layout, *for_a) if a.requires_grad else None,
            self.apply(backend, layout, *for_b) if b.requires_grad else None,
        )


# The next three ops are the partial derivatives of one sum, Σ mixed[i,c,d] pairs[i,j,c] x[j,d]. Each takes two of these
# tensors and returns the gradient of the third, so each one's gradients are the other two ops.


class Matvec(PairOp):
    def check(self, layout: PairLayout, pairs: Tensor, x: Tensor) -> None:
        layout.check_pairs("pairs", pairs)
        layout.check_nodes("x", x)

    def result_shapes(self, layout: PairLayout, pairs: Tensor, x: Tensor) -> list[Shape]:
        return [(x.shape[0], pairs.shape[1], x.shape[1])]

    def formula(self, layout: PairLayout, pairs: Tensor, x: Tensor) -> Tensor:
        return primitives.matvec(pairs, x, layout)

    def forward(self, kernels: Kernels, layout: PairLayout, pairs: Tensor, x: Tensor) -> Tensor:
        return kernels.matvec(pairs, x, layout)

    def gradients(self, backend: str, layout: PairLayout, pairs: Tensor, x: Tensor, grad: Tensor) -> Gradients:
        return (
            MATVEC_GRAD_PAIRS.apply(backend, layout, grad, x) if pairs.requires_grad else None,
            MATVEC_GRAD_X.apply(backend, layout, grad, pairs) if x.requires_grad else None,
        )


def _check_mixed(layout: PairLayout, mixed: Tensor) -> None:
    if mixed.dim() != 3 or mixed.shape[0] != layout.num_nodes or mixed.shape[2] == 0:
        raise ValueError(f"mixed must have shape [{layout.num_nodes}, C, D], not {list(mixed.shape)}")
    if mixed.device != layout.device:
        raise ValueError(f"mixed is on {mixed.device}, but the layout is on {layout.device}")


class MatvecGradPairs(PairOp):
    def check(self, layout: PairLayout, mixed: Tensor, x: Tensor) -> None:
        _check_mixed(layout, mixed)
        layout.check_nodes("x", x, mixed.shape[2])

    def result_shapes(self, layout: PairLayout, mixed: Tensor, x: Tensor) -> list[Shape]:
        return [(layout.num_pairs, mixed.shape[1])]

    def formula(self, layout: PairLayout, mixed: Tensor, x: Tensor) -> Tensor:
        return primitives.matvec_grad_pairs(mixed, x, layout)

    def forward(self, kernels: Kernels, layout: PairLayout, mixed: Tensor, x: Tensor) -> Tensor:
        return kernels.matvec_grad_pairs(mixed, x, layout)

    def gradients(self, backend: str, layout: PairLayout, mixed: Tensor, x: Tensor, grad: Tensor) -> Gradients:
        return (
            MATVEC.apply(backend, layout, grad, x) if mixed.requires_grad else None,
            MATVEC_GRAD_X.apply(backend, layout, mixed, grad) if x.requires_grad else None,
        )


class MatvecGradX(PairOp):
    def check(self, layout: PairLayout, mixed: Tensor, pairs: Tensor) -> None:
        _check_mixed(layout, mixed)
        layout.check_pairs("pairs", pairs, mixed.shape[1])

    def result_shapes(self, layout: PairLayout, mixed: Tensor, pairs: Tensor) -> list[Shape]:
        return [(mixed.shape[0], mixed.shape[2])]

    def formula(self, layout: PairLayout, mixed: Tensor, pairs: Tensor) -> Tensor:
        return primitives.matvec_grad_x(mixed, pairs, layout)

    def forward(self, kernels: Kernels, layout: PairLayout, mixed: Tensor, pairs: Tensor) -> Tensor:
        return kernels.matvec_grad_x(mixed, pairs, layout)

    def gradients(self, backend: str, layout: PairLayout, mixed: Tensor, pairs: Tensor, grad: Tensor) -> Gradients:
        return (
            MATVEC.apply(backend, layout, pairs, grad) if mixed.requires_grad else None,
            MATVEC_GRAD_PAIRS.apply(backend, layout, mixed, grad) if pairs.requires_grad else None,
        )


MATMUL, MATVEC = Matmul("pair_matmul"), Matvec("pair_matvec")
MATVEC_GRAD_PAIRS, MATVEC_GRAD_X = MatvecGradPairs("pair_matvec_grad_pairs"), MatvecGradX("pair_matvec_grad_x")
FORMULAS = Formulas(pair_matmul, pair_matvec)
