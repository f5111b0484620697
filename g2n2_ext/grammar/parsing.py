"""From text to expressions. Every error names its line and column."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any

from lark import Lark, Token, Tree, UnexpectedInput

from g2n2_ext.grammar.expression import (
    ADJACENCY,
    ANY_FUNCTION,
    EXACT,
    FUNCTIONS,
    MAX_DEPTH,
    ONES,
    Expression,
    MatlangError,
    Shape,
    apply,
    multiply,
    name,
    number,
)

_CALLS = ("diag", "trace", "tr", ANY_FUNCTION, *FUNCTIONS)
_SYNTAX = rf"""
start: statement? (_END statement?)*
?statement: NAME "=" sum -> definition
          | NAME _ARROW sum (_BAR sum)* -> rules
          | sum
?sum: sum PLUS pointwise -> add | sum MINUS pointwise -> subtract | MINUS pointwise -> negate | pointwise
?pointwise: pointwise HADAMARD scaled -> hadamard | scaled
?scaled: scaled TIMES product -> scale | scaled SLASH product -> divide | product
?product: factor (_AT? factor)*
?factor: factor TRANSPOSE -> transpose | factor POWER -> power
       | FUNCTION "(" sum ")" -> call | "(" sum ")" -> group | NAME -> name | NUMBER -> number

FUNCTION.2: /({"|".join(_CALLS)})(?= *\()/
NAME: /[A-Za-z][A-Za-z0-9_]*/
NUMBER: /[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?|𝟙/
TRANSPOSE: /ᵀ|\^T|['’′]/
POWER: /\^[0-9]+|[⁰¹²³⁴⁵⁶⁷⁸⁹]+/
HADAMARD: /⊙|∘|\.\*/
TIMES: /[*×]/
PLUS: "+"
MINUS: /[-−]/
SLASH: "/"
_AT: /[@·]/
_ARROW.2: /->|→/
_BAR.2: /\s*\|\s*/
_END: /[;\n][;\s]*/
%ignore /[^\S\n]+/
"""
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹", "0123456789", "^")


@functools.cache
def _parser() -> Lark:
    return Lark(_SYNTAX, parser="lalr", propagate_positions=True, maybe_placeholders=False)


class Source:
    """A text's statements, which become expressions once the shapes of their names are known."""

    def __init__(self, text: str) -> None:
        self.text = re.sub(r"#[^\n]*", "", text)
        try:
            self.statements: list[Any] = _parser().parse(self.text).children
        except UnexpectedInput as error:
            token = getattr(error, "token", None)
            if token is not None and token.type == "$END":
                raise self._error_at(len(self.text.rstrip()), "the text ends too soon") from None
            place = (error.pos_in_stream if token is None else token.start_pos) or 0
            found = self.text[place] if token is None else token.strip()
            raise self._error_at(place, f"unexpected {repr(found[:20]) if found else 'end of line'}") from None

    def error(self, place: Tree | Token, message: str) -> MatlangError:
        return self._error_at((place.meta.start_pos if isinstance(place, Tree) else place.start_pos) or 0, message)

    def _error_at(self, place: int, message: str) -> MatlangError:
        before, after = self.text[:place].split("\n"), self.text[place : place + 20].split("\n")[0]
        excerpt = f"{before[-1][-20:]}▸{after}".strip()
        return MatlangError(f"line {len(before)}, column {len(before[-1]) + 1}, at {excerpt!r}: {message}")

    def build(self, tree: Tree, names: Mapping[str, Expression], depth: int = 0, brackets: int = 0) -> Expression:
        if max(depth, brackets) > MAX_DEPTH:
            raise self.error(tree, f"the nesting depth is past the limit of {MAX_DEPTH}")
        if tree.data == "group":
            return self.build(tree.children[0], names, depth, brackets + 1)
        trees = [child for child in tree.children if isinstance(child, Tree)]
        operands = [self.build(child, names, depth + 1, brackets) for child in trees]
        place: Tree | Token = next((child for child in tree.children if isinstance(child, Token)), tree)
        try:
            if isinstance(place, Token):
                return _operate(tree.data, place, operands, names, bare=bool(trees) and trees[0].data == "number")
            result = operands.pop()
            while operands:
                place = trees[len(operands)]
                result = multiply(operands.pop(), result)
            return result
        except MatlangError as error:
            raise self.error(place, str(error)) from None

    def define(self, statement: Any, names: Mapping[str, Expression]) -> tuple[str, Expression]:
        target, tree = statement.children
        self.check_new(target, names)
        return str(target), self.build(tree, names)

    def check_new(self, target: Token, names: Mapping[str, Expression]) -> None:
        if target in names or target in _CALLS:
            raise self.error(target, f"{target} is already defined")


def _operate(
    kind: str, token: str, operands: list[Expression], names: Mapping[str, Expression], bare: bool
) -> Expression:
    """`bare` says that the first operand is a numeral without brackets."""
    match kind:
        case "name" if token not in names:
            raise MatlangError(f"{token} is not defined (a product needs spaces, as in A A 1)")
        case "name":
            return names[token]
        case "number" if token in ("1", "𝟙"):
            return ONES
        case "number" if math.isinf(float(token)) or (token.isdigit() and float(token) >= EXACT):
            raise MatlangError("the number is too large: integers must be below 2^53")
        case "number":
            return number(float(token))
        case "call":
            return apply("trace" if token == "tr" else str(token), *operands)
        case "power":
            exponent = float(token.translate(_SUPERSCRIPTS))
            if not 1 <= exponent <= MAX_DEPTH:
                raise MatlangError(f"a power must be from 1 to {MAX_DEPTH}")
            return multiply(*operands * int(exponent))
        # These two have a meaning, but not the one that their writer had in mind.
        case "transpose" if bare and operands[0] is not ONES:
            raise MatlangError("a number has no transpose; the matrix of ones is 1 1ᵀ, with a space")
        case "divide" if bare and operands[0] is ONES:
            raise MatlangError("1 is the ones vector; write 1.0 / x for the number, or (1) / x for the vector")
    return apply(str(kind), *operands)


def parse_program(text: str, names: Mapping[str, Expression]) -> tuple[dict[str, Expression], Expression | None]:
    """The names after the text's definitions, and the expression that ends it, if one does."""
    source, known = Source(text), dict(names)
    for statement in source.statements:
        if statement.data == "definition":
            known.update([source.define(statement, known)])
        elif statement.data == "rules":
            raise source.error(statement, "a rule belongs in a grammar, not in an expression")
        elif statement is not source.statements[-1]:
            raise source.error(statement, "only the last statement may be an expression; write NAME = before this one")
        else:
            return known, source.build(statement, known)
    return known, None


def parse(text: str, names: Mapping[str, Shape | Expression] | None = None) -> Expression:
    """An expression in the adjacency matrix `A`, after any definitions: `D = diag(A 1); tr(D D)`.

    `names` adds inputs, by their shapes, and expressions that are already defined.
    """
    given = {key: name(key, value) if isinstance(value, Shape) else value for key, value in (names or {}).items()}
    _, expression = parse_program(text, {"A": ADJACENCY} | given)
    if expression is None:
        raise MatlangError("the text must end in an expression")
    return expression
