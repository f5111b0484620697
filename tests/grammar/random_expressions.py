"""Random well-shaped expressions, and their values by plain dense algebra."""

import contextlib
import random

import numpy as np
from hypothesis import strategies as st

from g2n2_ext.grammar import MatlangError, parse
from g2n2_ext.grammar.expression import apply

DENSE = {
    "product": lambda a, b: a @ b,
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "hadamard": lambda a, b: a * b,
    "scale": lambda a, b: a * b,
    "negate": lambda a: -a,
    "transpose": lambda a: a.T,
    "diag": lambda a: np.diag(a[:, 0]),
    "trace": lambda a: np.array([[a.trace()]]),
    "relu": lambda a: np.maximum(a, 0),
}


def random_expression(seed):
    rng = random.Random(seed)
    pool = [parse(text) for text in ("A", "1", "1ᵀ", "2", "1.0", "A / 2", "(1) / 4")]
    while len(pool) < 20:
        operation = rng.choice([*DENSE, "product", "product", "product"])
        operands = [rng.choice(pool[-6:]), rng.choice(pool)][: DENSE[operation].__code__.co_argcount]
        with contextlib.suppress(MatlangError):
            pool += (
                [result] if (result := apply(operation, *rng.sample(operands, len(operands)))).size < 25 else pool[:1]
            )
    return max(pool, key=lambda expression: expression.size)


def expressions():
    return st.integers(0, 10**6).map(random_expression)


def dense_value(expression, adjacency):
    if expression.operands:
        operation = DENSE.get(expression.operation) or {"divide": np.divide}[expression.operation]
        return operation(*(dense_value(operand, adjacency) for operand in expression.operands))
    if expression.operation == "name":
        return adjacency
    return np.full((len(adjacency) if expression.operation == "ones" else 1, 1), float(expression.text))
