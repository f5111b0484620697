"""Identities of matrix algebra, which hold whatever values the variables take."""

from g2n2_ext.grammar.expression import IDENTITY, ONES, Expression, Shape, apply, multiply


def factors(expression: Expression) -> list[Expression]:
    """A product's factors, however they are grouped."""
    if expression.operation != "product":
        return [expression]
    return [factor for operand in expression.operands for factor in factors(operand)]


def transposed(expression: Expression) -> Expression:
    """The transpose of a canonical expression, canonical again."""
    operation, operands = expression.operation, expression.operands
    if expression.shape is Shape.SCALAR or operation == "diag":
        return expression
    if operation == "transpose":
        return operands[0]
    if operation == "product":
        return _product(*map(transposed, reversed(factors(expression))))
    return _build(operation, *map(transposed, operands)) if operands else apply("transpose", expression)


def canonical(expression: Expression) -> Expression:
    """An equal expression with transposes on names only, diag(u) v for u ⊙ v, and no idle diag(1) or 1."""
    return _build(expression.operation, *map(canonical, expression.operands)) if expression.operands else expression


def _build(operation: str, *operands: Expression) -> Expression:
    match operation, operands[0].shape:
        case "transpose", _:
            return transposed(operands[0])
        case "diag" | "trace", Shape.SCALAR:
            return operands[0]
        case ("product", _) | ("hadamard", Shape.SCALAR):
            return _product(*operands)
        case "hadamard", Shape.COLUMN:
            return _product(apply("diag", operands[0]), operands[1])
        case "hadamard", Shape.ROW:
            return _product(operands[1], apply("diag", transposed(operands[0])))
    return apply(operation, *operands)


def _product(*operands: Expression) -> Expression:
    chain = [factor for operand in operands for factor in factors(operand) if factor is not IDENTITY]
    if len(chain) > 1 and chain[-1] is ONES and chain[-2].operation == "diag":
        return _product(*chain[:-2], chain[-2].operands[0])
    return multiply(*chain) if chain else IDENTITY


def summed(expression: Expression) -> Expression | None:
    """A column whose entries add up to this scalar, if it is a product or a trace."""
    if expression.operation == "trace":
        return _product(apply("hadamard", expression.operands[0], IDENTITY), ONES)
    row, *rest = factors(expression)
    return _product(apply("diag", transposed(row)), *rest) if row.shape is Shape.ROW else None


def outer_parts(matrix: Expression) -> tuple[Expression, Expression] | None:
    """The columns u and v, if the matrix is a product u vᵀ."""
    chain = factors(matrix)
    for end, factor in enumerate(chain[:-1], start=1):
        if matrix.shape is Shape.MATRIX and factor.shape is Shape.COLUMN:
            return multiply(*chain[:end]), transposed(multiply(*chain[end:]))
    return None


def pull_scalars(expression: Expression) -> tuple[list[Expression], Expression | None]:
    """A canonical expression as scalar factors times a rest (None for a scalar), with outer products moved out."""
    operation = expression.operation
    if operation not in ("product", "scale", "hadamard", "diag", "trace"):
        return ([expression], None) if expression.shape is Shape.SCALAR else ([], expression)
    pulled = [pull_scalars(operand) for operand in expression.operands]
    scalars = [scalar for found, _ in pulled for scalar in found]
    rests = [rest for _, rest in pulled if rest is not None]
    if operation == "diag":
        return scalars, apply("diag", *rests)
    if operation == "trace":
        outer = outer_parts(rests[0])
        return [*scalars, _product(transposed(outer[1]), outer[0]) if outer else apply("trace", *rests)], None
    if operation == "hadamard":
        for one, other in (rests, rests[::-1]):
            if outer := outer_parts(one):  # (u vᵀ) ⊙ M = diag(u) M diag(v)
                return scalars, _product(apply("diag", outer[0]), other, apply("diag", outer[1]))
        return scalars, apply("hadamard", *rests)
    chain: list[Expression] = []
    for factor in (factor for rest in rests for factor in factors(rest)):
        chain.append(factor)
        rows = [place for place, part in enumerate(chain) if part.shape is Shape.ROW]
        if rows and factor.shape is Shape.COLUMN:
            scalars.append(_product(*chain[rows[-1] :]))
            del chain[rows[-1] :]
    return scalars, _product(*chain) if chain else None
