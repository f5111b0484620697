"""Linear, LayerNorm, GELU and Linear: one job for each pass if it is narrow, and otherwise a chain of linear maps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from g2n2_ext.backends.contract import UpdateWeights
from g2n2_ext.kernels.jobs.linear import Output, add_linear, new_moments
from g2n2_ext.kernels.jobs.matrices import Diagonal, Matrix, Rows
from g2n2_ext.kernels.jobs.mlp import Gradients, Mlp, add_mlp_backward, add_mlp_forward, is_narrow
from g2n2_ext.kernels.jobs.norm_backward import add_norm_backward
from g2n2_ext.kernels.jobs.norms import Norm, NormSums, add_combine_moments
from g2n2_ext.kernels.jobs.sums import Partials, add_finish, add_sums
from g2n2_ext.kernels.jobs.weights import Weight
from g2n2_ext.kernels.launching.cards import Card
from g2n2_ext.kernels.launching.plan import Launch, Plan
from g2n2_ext.kernels.passes.buffers import PAIRS, Region, Saved, new_matrix


def saves_hidden(card: Card, inputs: int, weights: UpdateWeights) -> bool:
    return not (card.keeps_weights and is_narrow(inputs, weights.hidden.shape[0], weights.output.shape[0]))


def saved_regions(card: Card, inputs: int, weights: UpdateWeights, of_pairs: bool) -> list[Region]:
    unit = "pair" if of_pairs else "node"
    regions = (
        Region(f"{unit}_hidden", of_pairs, weights.hidden.shape[0]),
        Region(f"{unit}_statistics", of_pairs, 2, True),
    )
    return list(regions) if saves_hidden(card, inputs, weights) else []


class MlpPasses(NamedTuple):
    """`columns` has the first column of `weights.hidden` for each term."""

    plan: Plan
    rows: Rows
    terms: Sequence[Matrix]
    columns: Sequence[int]
    diagonal: Diagonal | None
    weights: Any  # UpdateWeights of symbols
    saved: Saved

    @property
    def unit(self) -> str:
        return "pair" if self.rows is PAIRS else "node"

    def _hidden_weights(self, weights: Any) -> tuple[Weight, ...]:
        return tuple(Weight.of(weights.hidden, column, self.terms[0].width) for column in self.columns)

    @property
    def mlp(self) -> Mlp:
        weights, is_saved = self.weights, f"{self.unit}_hidden" in self.saved
        statistics = self.saved.matrix(f"{self.unit}_statistics").data if is_saved else None
        return Mlp(
            terms=tuple(self.terms),
            hidden_weights=self._hidden_weights(weights),
            diagonal=self.diagonal,
            norm=Norm(weights.norm_scale.data, weights.norm_shift.data, weights.hidden.shape[0], statistics),
            output_weight=Weight.of(weights.output),
            rows=self.rows,
            hidden=self.saved.matrix(f"{self.unit}_hidden") if is_saved else None,
        )

    def _launch(self, name: str, kind: str, width: int) -> Launch:
        return self.plan.launch(f"{self.unit}_{name}", kind, width, on_nodes=self.rows is not PAIRS)

    def forward(self, out: Matrix) -> Launch:
        """Returns its first launch."""
        mlp, width = self.mlp, self.terms[0].width
        if mlp.hidden is None:
            launch = self._launch("mlp", "mlp", mlp.norm.width)
            add_mlp_forward(launch, mlp, out)
            return launch
        launch = self._launch("hidden", "linear", width)
        moments = new_moments(launch, mlp.norm.width, self.rows)
        add_linear(
            launch,
            mlp.terms,
            [Output(mlp.hidden, mlp.hidden_weights, diagonal=mlp.diagonal, moments=moments)],
            self.rows,
        )
        add_combine_moments(self._launch("statistics", "rows", 0), moments, mlp.norm, self.rows)
        output = Output(out, (mlp.output_weight,))
        add_linear(self._launch("output", "linear", mlp.norm.width), [mlp.hidden], [output], self.rows, mlp.norm)
        return launch

    def backward(self, grad: Matrix, grad_terms: Sequence[Matrix], grad_diagonal: Diagonal | None) -> "MlpSums":
        """Fills the gradients of the terms, and returns what those of the weights are summed from."""
        mlp, plan, rows = self.mlp, self.plan, self.rows
        grad_hidden = new_matrix(plan, rows, mlp.norm.width)
        if mlp.hidden is None:
            active = new_matrix(plan, rows, mlp.norm.width)
            first = self._launch("mlp_backward", "mlp_backward", mlp.norm.width)
            norm_sums = add_mlp_backward(
                first, mlp, Gradients(grad, grad_hidden, grad_diagonal, tuple(grad_terms), active)
            )
            return MlpSums(self, first, grad, grad_hidden, active, norm_sums)
        first = self._launch("norm_backward", "norm_backward", mlp.norm.width)
        norm_sums = add_norm_backward(
            first, grad, mlp.output_weight, mlp.hidden, mlp.norm, grad_hidden, grad_diagonal, rows
        )
        outputs = [
            Output(target, (weight.backward,)) for target, weight in zip(grad_terms, mlp.hidden_weights, strict=True)
        ]
        add_linear(self._launch("grad_terms", "linear", mlp.norm.width), [grad_hidden], outputs, rows)
        return MlpSums(self, first, grad, grad_hidden, mlp.hidden, norm_sums)


class MlpSums(NamedTuple):
    """The end of an MLP's backward pass, whose launches other jobs share."""

    passes: MlpPasses
    first_launch: Launch
    grad: Matrix
    grad_hidden: Matrix
    active: Matrix  # or the saved hidden layer, which then goes through LayerNorm and GELU again
    norm_sums: NormSums

    def add(self, sums: Launch, finish: Launch, grads: Any) -> None:
        mlp, norm_sums = self.passes.mlp, self.norm_sums
        products = add_sums(sums, self.grad_hidden, mlp.terms, mlp.rows)
        for partials, target in zip(products, self.passes._hidden_weights(grads), strict=True):
            add_finish(finish, partials, target)
        norm = None if mlp.hidden is None else mlp.norm  # no LayerNorm stands between `grad` and this sum
        (partials,) = add_sums(sums, self.active, [self.grad], mlp.rows, norm, right_keeps_infinity=True)
        add_finish(finish, partials, Weight.of(grads.output).backward)
        add_finish(finish, Partials(norm_sums.scale, norm_sums.runs, mlp.norm.width), Weight.of(grads.norm_scale))
        add_finish(finish, Partials(norm_sums.shift, norm_sums.runs, mlp.norm.width), Weight.of(grads.norm_shift))
