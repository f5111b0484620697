"""MATLANG expressions: their shapes, how they are built, and how they are printed."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum

MAX_DEPTH = 100
MAX_PRINTED = 100_000  # symbols; definitions can double an expression's length with each line
EXACT = 2**53  # float64 holds every integer below this

ANY_FUNCTION = "f"  # in a grammar, stands for every pointwise function
FUNCTIONS = ("abs", "relu", "sign", "square", "sqrt", "rsqrt", "exp", "log", "sin", "cos", "tanh", "sigmoid")


class MatlangError(ValueError):
    """A fault in an expression or a grammar."""


class Shape(Enum):
    """Whether there are n rows, and whether there are n columns."""

    SCALAR = (False, False)
    COLUMN = (True, False)
    ROW = (False, True)
    MATRIX = (True, True)

    def __str__(self) -> str:
        return self.name.lower()


@dataclass(frozen=True, eq=False, repr=False)
class Expression:
    """A shape-checked expression. Equal ones are one object, so comparing and hashing take constant time."""

    operation: str
    operands: tuple["Expression", ...]
    text: str  # of a name or a number
    shape: Shape
    size: int  # symbols, with every repeat counted
    depth: int

    def __str__(self) -> str:
        return to_text(self)

    def __repr__(self) -> str:
        return f"<{self.shape} {self if self.size <= MAX_PRINTED else f'of {self.size:,} symbols'}>"

    def __reduce__(self) -> tuple[Callable[..., "Expression"], tuple]:  # copies stay one object too
        return _intern, (self.operation, self.operands, self.text, self.shape)


_known: weakref.WeakValueDictionary[tuple, Expression] = weakref.WeakValueDictionary()
_interning = threading.Lock()


def _intern(operation: str, operands: tuple[Expression, ...], text: str, shape: Shape) -> Expression:
    depth = max((operand.depth + 1 for operand in operands), default=0)
    if depth > MAX_DEPTH:
        raise MatlangError(f"the nesting depth is past the limit of {MAX_DEPTH}")
    expression = Expression(operation, operands, text, shape, 1 + sum(operand.size for operand in operands), depth)
    with _interning:
        return _known.setdefault((operation, operands, text, shape), expression)


def name(text: str, shape: Shape) -> Expression:
    return _intern("name", (), text, shape)


def number(value: float) -> Expression:
    text = str(int(value)) if value % 1 == 0 and value != 1 and value < EXACT else repr(float(value))
    return _intern("number", (), text, Shape.SCALAR)


def apply(operation: str, *operands: Expression) -> Expression:
    """An operation on its operands, if their shapes fit."""
    return _intern(operation, operands, "", _result_shape(operation, *(operand.shape for operand in operands)))


def multiply(*factors: Expression) -> Expression:
    """Factors side by side, grouped from the right, so that `A A 1` never multiplies two matrices."""
    right = factors[-1]
    for left in reversed(factors[:-1]):
        scales = left.shape.value[1] != right.shape.value[0] and Shape.SCALAR in (left.shape, right.shape)
        right = apply("scale" if scales else "product", left, right)
    return right


def _result_shape(operation: str, first: Shape, second: Shape | None = None) -> Shape:
    hint = ""
    match operation, first, second:
        case "product", _, Shape() as right if first.value[1] == right.value[0]:
            return Shape((first.value[0], right.value[1]))
        case "add" | "subtract" | "hadamard", _, _ if first is second:
            return first
        case ("scale" | "divide", _, Shape.SCALAR) | ("diag" | "trace", Shape.SCALAR, None) | ("negate", _, None):
            return first
        case "scale", Shape.SCALAR, Shape() as right:
            return right
        case "transpose", _, None:
            return Shape(first.value[::-1])
        case "diag", Shape.COLUMN, None:
            return Shape.MATRIX
        case "trace", Shape.MATRIX, None:
            return Shape.SCALAR
        case _, _, None if operation in (ANY_FUNCTION, *FUNCTIONS):
            return first
        case "scale", _, _:
            hint = "; * needs a scalar, so write X Y for the product or X .* Y for the Hadamard product"
        case "add" | "subtract" | "divide", _, _ if Shape.COLUMN in (first, second):
            hint = "; note that 1 is the ones vector, and 1.0 the number"
    raise MatlangError(f"'{operation}' does not take a {first}{f' and a {second}' if second else ''}{hint}")


ONES = _intern("ones", (), "1", Shape.COLUMN)
ADJACENCY = name("A", Shape.MATRIX)
IDENTITY = apply("diag", ONES)


def subexpressions(roots: Iterable[Expression]) -> Iterator[Expression]:
    """Each distinct subexpression once, after its operands."""
    seen: set[Expression] = set()

    def visit(expression: Expression) -> Iterator[Expression]:
        if expression not in seen:
            seen.add(expression)
            for operand in expression.operands:
                yield from visit(operand)
            yield expression

    for root in roots:
        yield from visit(root)


def substitute(expression: Expression, replacements: Mapping[Expression, Expression]) -> Expression:
    done: dict[Expression, Expression] = {}
    for part in subexpressions([expression]):
        rebuilt = apply(part.operation, *map(done.__getitem__, part.operands)) if part.operands else part
        done[part] = replacements.get(part, rebuilt)
    return done[expression]


# Symbol, ASCII symbol, precedence, and the least precedence that the left and right operands need.
_INFIX = {
    "add": (" + ", " + ", 0, 0, 1),
    "subtract": (" − ", " - ", 0, 0, 1),
    "hadamard": (" ⊙ ", " .* ", 1, 4, 4),  # more brackets than the parser needs, for the reader
    "scale": (" × ", " * ", 2, 2, 3),
    "divide": (" / ", " / ", 2, 2, 3),
    "product": (" ", " ", 3, 4, 3),
}


def to_text(expression: Expression, ascii: bool = False) -> str:
    """Text that parses back to the same expression."""
    if expression.size > MAX_PRINTED:
        raise MatlangError(f"the expression has {expression.size:,} symbols; the limit for printing is {MAX_PRINTED:,}")

    def write(part: Expression, needed: int) -> str:
        if not part.operands:
            return part.text
        precedence, first = 4, part.operands[0]
        if part.operation in _INFIX:
            symbol, plain, precedence, left, right = _INFIX[part.operation]
            text = "(1)" if part.operation == "divide" and first is ONES else write(first, left)
            text += (plain if ascii else symbol) + write(part.operands[1], right)
        elif part.operation == "negate":
            precedence, text = 0, ("-" if ascii else "−") + write(first, 1)
        elif part.operation == "transpose":
            text = (f"({first.text})" if first.operation == "number" else write(first, 4)) + ("'" if ascii else "ᵀ")
        else:
            text = f"{'tr' if part.operation == 'trace' else part.operation}({write(first, 0)})"
        return f"({text})" if precedence < needed else text

    return write(expression, 0)
