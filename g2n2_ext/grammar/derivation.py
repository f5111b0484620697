"""What a grammar derives: its sentences by size, and the derivation of a given one."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from g2n2_ext.grammar.expression import ONES, Expression, MatlangError, Shape, apply, multiply
from g2n2_ext.grammar.identities import canonical, factors, transposed
from g2n2_ext.grammar.parsing import parse
from g2n2_ext.grammar.rules import MAX_RULE_SIZE, Grammar

MAX_LISTED = 1_000_000  # expressions held at once


class Derivation(NamedTuple):
    """`variable` derives `expression` by the rule `variable -> side`, whose variables go on to `children`."""

    variable: Expression
    side: Expression
    expression: Expression
    children: tuple["Derivation", ...]


class Matcher:
    """Finds derivations of expressions, which may hold variables, however their products are grouped.

    With `algebra` it also uses the identities of `canonical`, and lets ⊙ commute.
    """

    def __init__(self, grammar: Grammar, algebra: bool) -> None:
        self.algebra = algebra
        self.patterns = {
            variable: [(side, canonical(side) if algebra else side) for side in sides]
            for variable, sides in grammar.sides.items()
        }
        self.found: dict[tuple[Expression, Expression], tuple[Derivation, ...]] = {}
        self.failed: set[tuple[Expression, Expression]] = set()

    def match(self, pattern: Expression, target: Expression) -> tuple[Derivation, ...] | None:
        """A derivation for each variable in `pattern` that has to grow to give `target`, or None."""
        if self.algebra:
            pattern, target = canonical(pattern), canonical(target)
        while True:  # a failure inside a cycle of rules is only final once a whole pass finds nothing new
            self.failed, before = set(), len(self.found)
            result = self._match(pattern, target)
            if result is not None or len(self.found) == before:
                return result

    def derives(self, pattern: Expression, target: Expression) -> bool:
        return self.match(pattern, target) is not None

    def _match(self, pattern: Expression, target: Expression) -> tuple[Derivation, ...] | None:
        key = pattern, target
        if pattern is target:
            return ()
        if pattern.shape is target.shape and key not in self.found and key not in self.failed:
            self.failed.add(key)
            for side, goals in self._ways(pattern, target):
                children: tuple[Derivation, ...] = ()
                for goal in goals:
                    if (more := self._match(*goal)) is None:
                        break
                    children += more
                else:
                    self.found[key] = children if side is None else (Derivation(pattern, side, target, children),)
                    break
        return self.found.get(key)

    def _ways(
        self, pattern: Expression, target: Expression
    ) -> Iterator[tuple[Expression | None, list[tuple[Expression, Expression]]]]:
        """Each rule (if `pattern` is a variable) with the smaller matches that would do."""
        if pattern in self.patterns:
            yield from ((side, [(written, target)]) for side, written in self.patterns[pattern])
        elif pattern.operation == "transpose" and self.algebra:
            yield None, [(pattern.operands[0], transposed(target))]
        elif pattern.operation == "product":
            (first, *rest), chain = factors(pattern), factors(target)
            for cut in range(1, len(chain) - len(rest) + 1):
                yield None, [(first, multiply(*chain[:cut])), (multiply(*rest), multiply(*chain[cut:]))]
            if self.algebra and first.operation == "diag":  # diag(1) vanishes from canonical products
                yield None, [(first.operands[0], ONES), (multiply(*rest), target)]
        elif pattern.operands and pattern.operation == target.operation:
            yield None, list(zip(pattern.operands, target.operands, strict=True))
            if self.algebra and pattern.operation == "hadamard":
                yield None, list(zip(pattern.operands, target.operands[::-1], strict=True))


def sentence_of(expression: Expression) -> Expression:
    """The sum of the expression's entries."""
    has_rows, has_columns = expression.shape.value
    if has_columns:
        expression = multiply(expression, ONES)
    return multiply(apply("transpose", ONES), expression) if has_rows else expression


def derive(grammar: Grammar, sentence: Expression | str) -> Derivation:
    """The derivation tree of a sentence, or of an expression with the shape of the start variable."""
    if isinstance(sentence, str):
        sentence = parse(sentence, {defined.text: defined for defined in grammar.definitions})
    if sentence.size > MAX_RULE_SIZE:
        raise MatlangError(f"the sentence has {sentence.size:,} symbols; the limit for a derivation is {MAX_RULE_SIZE}")
    pattern = sentence_of(grammar.start) if sentence.shape is Shape.SCALAR else grammar.start
    try:
        found = Matcher(grammar, algebra=False).match(pattern, sentence)
    except RecursionError:
        raise MatlangError("the derivation is nested too deeply") from None
    if not found:
        raise MatlangError(f"the grammar does not derive {sentence}")
    return found[0]


def growing_sides(grammar: Grammar) -> list[tuple[Expression, Expression]]:
    """The rules, with each `X -> Y` replaced by Y's rules, so that all make their operands larger."""
    rules = []
    for variable in grammar.sides:
        sides = list(grammar.sides[variable])
        for side in sides:
            sides += [more for more in grammar.sides.get(side, ()) if more not in sides]
        rules += [(variable, side) for side in sides if side not in grammar.sides]
    return rules


def operand_sizes(
    variables: list[Expression], total: int, sizes: Mapping[Expression, Collection[int]]
) -> Iterator[tuple[int, ...]]:
    """The ways to give each variable one of its `sizes`, `total` in all."""
    if not variables:
        yield from [()] * (total == 0)
        return
    for size in sizes[variables[0]]:
        if size <= total - len(variables) + 1:
            yield from ((size, *rest) for rest in operand_sizes(variables[1:], total - size, sizes))


def sentences(grammar: Grammar, max_size: int) -> Iterator[Expression]:
    """Each sentence of at most `max_size` symbols, shortest first."""
    levels: dict[Expression, dict[int, dict[Expression, None]]] = {variable: {} for variable in grammar.sides}
    rules = [(variable, side, grammar.variables_in(side)) for variable, side in growing_sides(grammar)]
    held = 0
    if max_size > MAX_RULE_SIZE:
        raise MatlangError(f"sentences are listed up to size {MAX_RULE_SIZE}, not {max_size}")
    for size in range(1, max_size - sentence_of(grammar.start).size + 2):
        choices = [
            (variable, side, [levels[operand][part] for operand, part in zip(operands, sizes, strict=True)])
            for variable, side, operands in rules
            for sizes in operand_sizes(operands, size - side.size + len(operands), levels)
        ]
        held += sum(math.prod(map(len, pools)) for _, _, pools in choices)
        if held > MAX_LISTED:
            raise MatlangError(f"size {max_size} takes more than the limit of {MAX_LISTED:,} expressions")
        for variable, side, pools in choices:
            level = levels[variable].setdefault(size, {})
            level.update((grammar.fill(side, operands), None) for operands in itertools.product(*pools))
        yield from map(sentence_of, levels[grammar.start].get(size, ()))
