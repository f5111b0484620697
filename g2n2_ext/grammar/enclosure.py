"""Values with a bound on their rounding error (ball arithmetic), so that a difference between two is real."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from g2n2_ext.grammar.expression import EXACT, ONES, Expression
from g2n2_ext.grammar.operations import refuse_any_function

_EPSILON = 2.0**-52  # twice the relative error of one operation
_TINY = 2.0**-1000  # more than underflow can lose
_FUNCTION_ERROR = 16 * _EPSILON  # numpy's functions are within 4 ulps
_REMEMBERED = 2048  # subexpressions, which neighbouring sentences share

_MONOTONE: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "relu": lambda x: np.maximum(x, 0),
    "sign": np.sign,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


class Ball(NamedTuple):
    """Each true entry lies within `radius` of `middle`. Where either is not finite, nothing is known."""

    middle: np.ndarray
    radius: np.ndarray

    def is_apart_from(self, other: "Ball") -> bool:
        """Whether two scalars certainly differ."""
        gap = abs(self.middle.item() - other.middle.item())
        return (self.radius.item() + other.radius.item()) * (1 + 4 * _EPSILON) < gap < np.inf


def encloser(adjacency: np.ndarray) -> Callable[[Expression], Ball]:
    """A function from expressions in `A` to their values on one graph, each `[rows, columns]`."""

    @functools.lru_cache(_REMEMBERED)
    def enclose(part: Expression) -> Ball:
        if part.operands:
            with np.errstate(all="ignore"):
                return _operate(part.operation, *map(enclose, part.operands))
        if part.operation == "number":
            value = np.full((1, 1), float(part.text))
            return Ball(value, np.where((value % 1 == 0) & (value < EXACT), 0, _EPSILON * value + _TINY))
        value = np.ones((len(adjacency), 1)) if part is ONES else adjacency.astype(float)
        return Ball(value, np.zeros_like(value))

    return enclose


def _operate(operation: str, first: Ball, second: Ball | None = None) -> Ball:
    refuse_any_function(operation)
    middle, radius = first
    if second is None:
        match operation:
            case "transpose":
                return Ball(middle.T, radius.T)
            case "diag":
                return Ball(np.diagflat(middle), np.diagflat(radius))
            case "negate" | "abs":
                return Ball(-middle if operation == "negate" else abs(middle), radius)
            case "square":
                return _multiply(np.multiply, first, first, terms=1)
            case "trace":
                diagonal, ones = Ball(middle.diagonal()[None], radius.diagonal()[None]), np.ones((len(middle), 1))
                return _operate("product", diagonal, Ball(ones, 0 * ones))
        return _function(operation, first)
    match operation:
        case "add" | "subtract":
            total = middle + second.middle if operation == "add" else middle - second.middle
            size = abs(middle) + abs(second.middle)
            rounding = np.where(_is_whole(first) & _is_whole(second) & (size < EXACT), 0, _EPSILON * size)
            return Ball(total, (radius + second.radius + rounding) * (1 + 2 * _EPSILON))
        case "divide":
            return _multiply(np.multiply, first, _function("reciprocal", second), terms=1)
        case "product":
            return _multiply(np.matmul, first, second, terms=middle.shape[1])
    return _multiply(np.multiply, first, second, terms=1)


def _is_whole(ball: Ball) -> np.ndarray:
    return (ball.radius == 0) & (ball.middle == np.floor(ball.middle))


def _multiply(times: np.ufunc, first: Ball, second: Ball, terms: int) -> Ball:
    """Each entry of the result is a sum of `terms` products, added in any order."""
    middle, size = times(first.middle, second.middle), times(abs(first.middle), abs(second.middle))
    if _is_whole(first).all() and _is_whole(second).all() and size.max(initial=0) < EXACT:
        return Ball(middle, np.zeros_like(middle))
    inherited = times(abs(first.middle), second.radius) + times(first.radius, abs(second.middle) + second.radius)
    # An entry that only zeros reach is exactly zero, which `sign` needs to know.
    reached = times(*(np.sign(abs(ball.middle) + ball.radius) for ball in (first, second))) != 0
    error = (terms + 4) * _EPSILON
    return Ball(middle, inherited * (1 + error) + error * size + _TINY * reached)


def _function(name: str, ball: Ball) -> Ball:
    middle, radius = ball
    at_zero = (middle == 0) & (radius == 0)  # where every function has an exact value, or none
    if name in ("sin", "cos"):  # their slope is at most 1
        value = getattr(np, name)(middle)
        return Ball(value, np.where(at_zero, 0, radius * (1 + _EPSILON) + _FUNCTION_ERROR))
    function = np.reciprocal if name == "reciprocal" else _MONOTONE[name]
    reach = np.where(radius == 0, 0, (radius + _EPSILON * abs(middle)) * (1 + 4 * _EPSILON))
    value, low, high = function(middle), function(middle - reach), function(middle + reach)
    spread = np.maximum(abs(low - value), abs(high - value)) * (1 + 2 * _EPSILON)
    if name == "reciprocal":
        spread[abs(middle) <= reach] = np.inf
    if name not in ("relu", "sign"):
        spread += np.where(at_zero, 0, _FUNCTION_ERROR * (abs(value) + spread) + _TINY)
    return Ball(value, np.where(np.isfinite(middle + radius + value), spread, np.inf))
