"""MATLANG's operations on a ragged batch, channel by channel. The evaluator and the layers share them.

A matrix is `[P, C]`, a column or row `[N, C]`, and a scalar `[B, C]`. An operand with one channel serves all.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from g2n2_ext.grammar.expression import ANY_FUNCTION, FUNCTIONS, Expression, MatlangError, Shape
from g2n2_ext.indexing import take_rows
from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.pool import node_pool, pair_pool
from g2n2_ext.ops.products import pair_matmul, pair_matvec
from g2n2_ext.ops.structure import pair_diag, pair_transpose

_POINTWISE: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "subtract": torch.sub,
    "negate": torch.neg,
    "hadamard": torch.mul,
}
_POINTWISE |= {"scale": torch.mul, "divide": torch.div, **{name: getattr(torch, name) for name in FUNCTIONS}}


def graph_of_rows(shape: Shape, layout: PairLayout) -> Tensor:
    """The graph that each row of a value belongs to."""
    if shape is Shape.SCALAR:
        return torch.arange(layout.num_graphs, device=layout.device)
    return layout.batch[layout.source] if shape is Shape.MATRIX else layout.batch


def simplest_operands(expression: Expression) -> tuple[Expression, ...]:
    """The operands that `compute` wants: for diag(u) v they are u and v, so that no matrix is built."""
    if _scales_column(expression):
        return expression.operands[0].operands[0], expression.operands[1]
    return expression.operands


def _scales_column(expression: Expression) -> bool:
    if expression.operation != "product":
        return False
    left, right = expression.operands
    return left.operation == "diag" and left.shape is Shape.MATRIX and right.shape is Shape.COLUMN


def compute(expression: Expression, values: list[Tensor], layout: PairLayout) -> Tensor:
    """The expression's outermost operation, on the values of its `simplest_operands`."""
    shapes = [operand.shape for operand in expression.operands]
    if _scales_column(expression):
        return values[0] * values[1]
    match expression.operation, *shapes:
        case "product", Shape.MATRIX, Shape.MATRIX:
            left, right = torch.broadcast_tensors(*values)
            return pair_matmul(left, right, layout)
        case "product", Shape.MATRIX, Shape.COLUMN:
            return _matrix_times_column(values[0], values[1], layout)
        case "product", Shape.ROW, Shape.MATRIX:
            return _matrix_times_column(pair_transpose(values[1], layout), values[0], layout)
        case "product", Shape.ROW, Shape.COLUMN:
            return node_pool(values[0] * values[1], layout, "sum")
        case "product", Shape.COLUMN, Shape.ROW:
            source, target = layout.pair_nodes()
            return take_rows(values[0], source) * take_rows(values[1], target)
        case "transpose", Shape.MATRIX:
            return pair_transpose(values[0], layout)
        case "diag", Shape.COLUMN:
            return pair_diag(values[0], layout)
        case "trace", Shape.MATRIX:
            return node_pool(take_rows(values[0], layout.diagonal), layout, "sum")
        case "transpose" | "diag" | "trace", _:
            return values[0]
    refuse_any_function(expression.operation)
    spread = [
        value if shape is expression.shape else take_rows(value, graph_of_rows(expression.shape, layout))
        for shape, value in zip(shapes, values, strict=True)
    ]
    return _POINTWISE.get(expression.operation, torch.mul)(*spread)  # what is left of products has a scalar factor


def refuse_any_function(operation: str) -> None:
    if operation == ANY_FUNCTION:
        raise MatlangError(
            f"{ANY_FUNCTION} stands for any function; to get a value, name one of {', '.join(FUNCTIONS)}"
        )


def _matrix_times_column(matrix: Tensor, column: Tensor, layout: PairLayout) -> Tensor:
    if 1 in (matrix.shape[1], column.shape[1]):
        return pair_matvec(matrix, column, layout).flatten(1)
    diagonal, rest = pair_pool(matrix * take_rows(column, layout.pair_nodes()[1]), layout, "node").chunk(2, dim=1)
    return diagonal + rest
