"""The values of MATLANG expressions on a ragged batch."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from g2n2_ext.data.conversion import to_arrays
from g2n2_ext.grammar.expression import EXACT, FUNCTIONS, Expression, MatlangError, Shape
from g2n2_ext.grammar.operations import compute, graph_of_rows, simplest_operands
from g2n2_ext.grammar.parsing import parse
from g2n2_ext.layout import Device, PairLayout

if TYPE_CHECKING:
    import networkx as nx

_ROUNDING = set(FUNCTIONS) - {"abs", "relu", "sign", "square"}
_WORKING_MATRICES = 6  # the integer adjacency, the pairs' two nodes, and a kernel's copies of its operands


class InexactError(MatlangError):
    """A step could take the integers of a batch's `graph` to where float64 rounds them."""

    def __init__(self, step: str, graph: int | str) -> None:
        super().__init__(step, graph)
        self.step, self.graph = step, graph

    def __str__(self) -> str:
        return f"{self.step} could pass 2^53 in graph {self.graph}, so it would not be exact"


def evaluate(expression: Expression | str, layout: PairLayout, adjacency: Tensor, **inputs: Tensor) -> Tensor:
    """One expression's value; see `evaluate_all`."""
    return evaluate_all([expression], layout, adjacency, **inputs)[0]


def evaluate_all(
    expressions: Sequence[Expression | str], layout: PairLayout, adjacency: Tensor, **inputs: Tensor
) -> list[Tensor]:
    """Each expression's value in float64: `[P]` for a matrix, `[N]` for a column or row, and `[B]` for a scalar.

    `adjacency` is `A`, `[P]`, as in `to_pairs(edge_index, layout)[:, 1]`, and `inputs` are the other names.
    A subexpression that occurs twice is computed once. Integer results are exact: MatlangError is raised once a step
    could reach 2⁵³.
    """
    roots = [parse(expression) if isinstance(expression, str) else expression for expression in expressions]
    return compute_all(roots, layout, {"A": adjacency} | inputs, exact=True)


def compute_all(
    roots: Sequence[Expression], layout: PairLayout, inputs: Mapping[str, Tensor], exact: bool
) -> list[Tensor]:
    """`evaluate_all`, or with `exact=False` the same in the dtype of `A`, never waiting for the device."""
    dtype = torch.float64 if exact else inputs["A"].dtype
    order, uses = _schedule(roots)
    values: dict[Expression, Tensor] = {}
    guard = _ExactnessGuard(layout)
    for part in order:
        operands = [values[operand] for operand in simplest_operands(part)]
        value = compute(part, operands, layout) if operands else _leaf(part, layout, inputs, dtype)
        if part.shape is not Shape.SCALAR:
            value = layout.mask_pairs(value) if part.shape is Shape.MATRIX else layout.mask_nodes(value)
        if exact:
            guard.check(part, value, operands, inputs)
        values[part] = value
        for operand in simplest_operands(part):
            uses[operand] -= 1
            if not uses[operand]:
                del values[operand]
    return [values[root][:, 0] for root in roots]


def _schedule(roots: Sequence[Expression]) -> tuple[list[Expression], Counter[Expression]]:
    """Each part once, after its operands, and how often its value is needed."""
    order: list[Expression] = []
    uses: Counter[Expression] = Counter()

    def plan(part: Expression) -> None:
        uses[part] += 1
        if uses[part] == 1:
            for operand in simplest_operands(part):
                plan(operand)
            order.append(part)

    for root in roots:
        plan(root)
    return order, uses


def bytes_a_pair(expression: Expression) -> int:
    """The most memory that `batch_of` and `evaluate` hold at once, for each pair of nodes."""
    order, uses = _schedule([expression])
    held = most = 0
    for part in order:
        held += part.shape is Shape.MATRIX
        most = max(most, held)
        for operand in simplest_operands(part):
            uses[operand] -= 1
            held -= operand.shape is Shape.MATRIX and not uses[operand]
    return 8 * (most + _WORKING_MATRICES)


def _leaf(part: Expression, layout: PairLayout, inputs: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
    rows = {Shape.SCALAR: layout.num_graphs, Shape.MATRIX: layout.num_pairs}.get(part.shape, layout.num_nodes)
    if part.operation != "name":
        return torch.full((rows, 1), float(part.text), dtype=dtype, device=layout.device)
    if part.text not in inputs:
        raise MatlangError(f"{part.text} has no value")
    value = inputs[part.text]
    if value.shape != (rows,) or value.device != layout.device or value.is_complex():
        raise MatlangError(
            f"the {part.shape} {part.text} must be real, of shape [{rows}] and on {layout.device}, "
            f"not {value.dtype} {list(value.shape)} on {value.device}"
        )
    return value.to(dtype)[:, None]


class _ExactnessGuard:
    """Refuses a step that could take some graph's integers to 2⁵³, where float64 starts to round them."""

    def __init__(self, layout: PairLayout) -> None:
        self.layout = layout
        self.largest: dict[Expression, float] = {}
        self.rounded: set[Expression] = set()

    def check(self, part: Expression, value: Tensor, operands: list[Tensor], inputs: Mapping[str, Tensor]) -> None:
        parts = simplest_operands(part)
        bound = self.largest[part] = _largest_finite(value.detach())
        if part.operation in _ROUNDING or self.rounded.intersection(parts):
            self.rounded.add(part)
            return
        if not parts and (part.operation != "name" or inputs[part.text].is_floating_point()):
            return
        sums = part.operation in ("product", "trace")
        if sums:  # partial sums may pass the limit and then cancel
            bound = self.layout.max_size * self.largest[parts[0]] * (self.largest[parts[1]] if parts[1:] else 1)
        if bound < EXACT:
            return
        size = compute(part, [operand.abs() for operand in operands], self.layout) if sums else value.abs()
        failing = self._graphs_with(size >= EXACT, part)
        for source, operand in zip(parts, operands, strict=True):
            failing &= ~self._graphs_with((operand != operand.round()) | (operand.abs() >= EXACT), source)
        if failing.any():
            where = f"{part}" if part.size < 30 else f"a '{part.operation}'"
            raise InexactError(where, int(failing.nonzero()[0]))

    def _graphs_with(self, mask: Tensor, part: Expression) -> Tensor:
        return graph_of_rows(part.shape, self.layout)[mask[:, 0]].bincount(minlength=self.layout.num_graphs) > 0


def _largest_finite(value: Tensor) -> float:
    low, high = map(float, value.aminmax()) if value.shape[0] else (0.0, 0.0)
    return max(-low, high) if math.isfinite(high - low) else float(value.abs().nan_to_num(0, 0).max())


def batch_of(graphs: Sequence["nx.Graph"], device: Device = None) -> tuple[PairLayout, Tensor]:
    """The layout and `[P]` adjacency of networkx graphs, in node order. Edges are counted, not weighted."""
    layout = PairLayout.from_sizes([len(graph) for graph in graphs], device)
    arrays = to_arrays(graphs)
    row_lengths = np.repeat(arrays.sizes, arrays.sizes)
    row_starts = row_lengths.cumsum() - row_lengths - arrays.first_node
    rows = torch.as_tensor(row_starts[arrays.source] + arrays.target, device=device)
    return layout, rows.bincount(minlength=int(row_lengths.sum()))
