"""Grammar reduction: rewrite steps that keep which pairs of graphs the sentences tell apart.

Each step checks its own side conditions on the rules it is given, and does nothing if they fail. Some keep the set of
sentences, up to identities. The others keep each variable's linear span over any two graphs on which the sentences
agree, which is enough when every rule is linear in each of its variables.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from g2n2_ext.grammar.derivation import Matcher, sentence_of
from g2n2_ext.grammar.expression import (
    ADJACENCY,
    ANY_FUNCTION,
    ONES,
    Expression,
    Shape,
    apply,
    multiply,
    name,
    number,
    subexpressions,
    substitute,
)
from g2n2_ext.grammar.identities import canonical, factors, outer_parts, pull_scalars, summed, transposed
from g2n2_ext.grammar.rules import Grammar, Rule

_LINEAR = ("name", "product", "hadamard", "scale", "transpose", "diag", "trace")
_MAX_CASES = 256  # of one rule, in the check that outer products can go


class Step(NamedTuple):
    reason: str
    before: Grammar
    after: Grammar

    @property
    def removed(self) -> list[Rule]:
        return [rule for rule in self.before.rules() if rule not in set(self.after.rules())]

    @property
    def added(self) -> list[Rule]:
        return Step(self.reason, self.after, self.before).removed


class Reduction(NamedTuple):
    grammar: Grammar
    steps: list[Step]


def reduce_grammar(grammar: Grammar, directed: bool = False) -> Reduction:
    """Apply the first step that changes the grammar, until none does. With `directed`, A need not be symmetric."""
    rewrites = [(reason, rewrite) for reason, rewrite in _REWRITES if not directed or rewrite is not _drop_transposes]
    steps: list[Step] = []
    while True:
        for reason, rewrite in rewrites:
            after = rewrite(grammar)
            if after is not None and (after.start, set(after.rules())) != (grammar.start, set(grammar.rules())):
                steps.append(Step(reason, grammar, after))
                grammar = after
                break
        else:
            return Reduction(grammar, steps)


def is_linear(grammar: Grammar) -> bool:
    """Whether every rule is linear in each occurrence of a variable."""
    parts = subexpressions(side for _, side in grammar.rules())
    return all(part.operation in _LINEAR or not grammar.variables_in(part) for part in parts)


def _without(grammar: Grammar, dropped: list[Rule]) -> Grammar:
    """Unlike `with_rules`, this keeps every variable, so that the dropped rules can still be read."""
    sides = {key: tuple(side for side in sides if (key, side) not in dropped) for key, sides in grammar.sides.items()}
    return Grammar(sides, grammar.definitions)


def _tidy(grammar: Grammar) -> Grammar:
    return grammar.with_rules(grammar.rules())


def _replace(grammar: Grammar, replacements: dict[Expression, Expression]) -> Grammar:
    return grammar.with_rules((key, canonical(substitute(side, replacements))) for key, side in grammar.rules())


def _is_sentence(scalar: Expression, grammar: Grammar, matcher: Matcher) -> bool:
    """Whether the scalar is the same on any two graphs that the grammar confuses."""
    if scalar.operation == "number" or matcher.derives(sentence_of(grammar.start), scalar):
        return True
    column = summed(scalar)
    return column is not None and matcher.derives(grammar.start, column)


def _own_sums(grammar: Grammar) -> list[Rule]:
    return [
        (variable, side)
        for variable, side in grammar.rules()
        if side.operation in ("add", "subtract", "negate") and set(side.operands) == {variable}
    ]


def _functions_to_products(grammar: Grammar) -> Grammar | None:
    rules = set(grammar.rules())
    found = [(variable, side) for variable, side in grammar.rules() if side is apply(ANY_FUNCTION, variable)]
    if not found or not is_linear(_without(grammar, found + _own_sums(grammar))):
        return None
    added = []
    for variable, _ in found:
        square = apply("hadamard", variable, variable)
        # With any function, (X + Y)² − X² − Y² gives 2 X ⊙ Y.
        if rules.isdisjoint((variable, side) for side in (square, apply("add", variable, variable))):
            return None
        ones = [part for part, wanted in zip((ONES, transposed(ONES)), variable.shape.value, strict=True) if wanted]
        added += [(variable, square), (variable, multiply(*ones) if ones else number(1))]
    return grammar.with_rules([*_without(grammar, found).rules(), *added])


def _drop_sums(grammar: Grammar) -> Grammar | None:
    rest = _without(grammar, _own_sums(grammar))
    return _tidy(rest) if _own_sums(grammar) and is_linear(rest) else None


def _drop_scalars(grammar: Grammar) -> Grammar | None:
    if not is_linear(grammar):
        return None
    products = {}
    for rule in grammar.rules():
        scalars, rest = pull_scalars(canonical(rule[1]))
        if rest is None:
            rest, *scalars = scalars
        if scalars or (rest is rule[0] and rest.shape is Shape.SCALAR):
            products[rule] = scalars, rest
    while products:  # until the rules that stay justify all that go
        after = _without(grammar, list(products))
        matcher = Matcher(after, algebra=True)
        needed = [
            rule
            for rule, (scalars, rest) in products.items()
            if not (matcher.derives(rule[0], rest) and all(_is_sentence(part, after, matcher) for part in scalars))
        ]
        if not needed:
            return _tidy(after)
        for rule in needed:
            del products[rule]
    return None


def _rows_to_columns(grammar: Grammar) -> Grammar | None:
    columns = {row: name(row.text, Shape.COLUMN) for row in grammar.sides if row.shape is Shape.ROW}
    if not columns:
        return None
    rows = {row: transposed(column) for row, column in columns.items()}
    rules = []
    for variable, side in grammar.rules():
        if variable in columns or not rows.keys().isdisjoint(grammar.variables_in(side)):
            side = canonical(substitute(side, rows))
        rules.append((columns[variable], transposed(side)) if variable in columns else (variable, side))
    return grammar.with_rules(rules, columns.get(grammar.start))


def _merge_variables(grammar: Grammar) -> Grammar | None:
    matcher = Matcher(grammar, algebra=True)
    for kept, other in itertools.combinations(grammar.sides, 2):
        if matcher.derives(kept, other) and matcher.derives(other, kept):
            rules = [(kept if key is other else key, substitute(side, {other: kept})) for key, side in grammar.rules()]
            return grammar.with_rules(rule for rule in rules if rule[0] is not rule[1])
    return None


def _sentences_to_columns(grammar: Grammar) -> Grammar | None:
    start = grammar.start
    if start.shape is not Shape.SCALAR or any(start in grammar.variables_in(side) for _, side in grammar.rules()):
        return None
    columns = [summed(canonical(side)) for side in grammar.sides[start] if side.operation != "number"]
    if not columns or None in columns:
        return None
    column = name(start.text, Shape.COLUMN)
    others = [rule for rule in grammar.rules() if rule[0] is not start]
    after = grammar.with_rules([*((column, side) for side in columns if side), *others], column)
    matcher = Matcher(after, algebra=True)
    for variable in list(after.sides)[1:]:
        if matcher.derives(column, variable) and all(matcher.derives(variable, side) for side in after.sides[column]):
            return grammar.with_rules(others, variable)
    return after


def _use_identities(grammar: Grammar) -> Grammar:
    return _replace(grammar, {})


def _drop_derived(grammar: Grammar) -> Grammar:
    for rule in sorted(grammar.rules(), key=lambda rule: -rule[1].size):
        rest = _without(grammar, [rule])
        if Matcher(rest, algebra=True).derives(*rule):
            grammar = rest
    return _tidy(grammar)


def _drop_outer_products(grammar: Grammar) -> Grammar | None:
    outer = [(variable, side) for variable, side in grammar.rules() if outer_parts(side)]
    if not outer or not is_linear(grammar):
        return None
    after = _without(grammar, outer)
    matcher = Matcher(after, algebra=True)
    cases = {variable: [variable, *(side for key, side in outer if key is variable)] for variable in grammar.sides}

    def is_covered(variable: Expression, side: Expression) -> bool:
        """Whether this is sentences times something that the variable derives without, or as, an outer product."""
        scalars, rest = pull_scalars(canonical(side))
        if rest is None or not all(_is_sentence(scalar, after, matcher) for scalar in scalars):
            return False
        return any(matcher.derives(pattern, rest) for pattern in cases[variable])

    for variable, side in grammar.rules():
        choices = [cases[operand] for operand in grammar.variables_in(side)]
        if math.prod(map(len, choices)) > _MAX_CASES:
            return None
        for operands in itertools.islice(itertools.product(*choices), 1, None):  # the first is the rule itself
            if not is_covered(variable, grammar.fill(side, operands)):
                return None
    return _tidy(after) if len(cases[grammar.start]) == 1 and after.productive() == set(after.sides) else None


def _drop_transposes(grammar: Grammar) -> Grammar | None:
    def erased(matrices: set[Expression]) -> dict[Expression, Expression]:
        return {transposed(matrix): matrix for matrix in (ADJACENCY, *matrices)}

    def closed(grammar: Grammar) -> set[Expression]:
        """The matrix variables that derive the transpose of all that they derive, by induction over their rules."""
        matcher = Matcher(grammar, algebra=True)
        matrices = {variable for variable in grammar.sides if variable.shape is Shape.MATRIX}
        while broken := {
            variable
            for variable, side in grammar.rules()
            if variable in matrices
            and not matcher.derives(variable, transposed(side))
            and not matcher.derives(variable, substitute(transposed(side), erased(matrices)))
        }:
            matrices -= broken
        return matrices

    matrices = closed(grammar)
    while not matrices <= (still := closed(after := _replace(grammar, erased(matrices)))):
        matrices &= still
    return after.with_rules(rule for rule in after.rules() if rule[0] is not rule[1])


def _drop_matrices(grammar: Grammar) -> Grammar | None:
    for matrix, sides in list(grammar.sides.items())[1:]:
        if matrix.shape is not Shape.MATRIX:
            continue
        parts = [side for side in sides if side not in (multiply(matrix, matrix), transposed(matrix))]
        uses = [rule for rule in grammar.rules() if rule[0] is not matrix and matrix in grammar.variables_in(rule[1])]
        if any(matrix in grammar.variables_in(part) for part in parts):
            continue
        if all(factors(side) == [matrix, variable] for variable, side in uses):
            parts += [transposed(part) for part in parts if transposed(matrix) in sides]
            applied = [(variable, canonical(multiply(part, variable))) for variable, _ in uses for part in parts]
            return grammar.with_rules([*applied, *_without(grammar, uses).rules()])
    return None


_REWRITES: list[tuple[str, Callable[[Grammar], Grammar | None]]] = [
    ("The start variable never reaches these rules.", _tidy),
    (
        "On the entries of two graphs every function is a polynomial, so ⊙ and ones can replace f.",
        _functions_to_products,
    ),
    ("Every operation distributes over sums, so a sum differs only where one of its terms does.", _drop_sums),
    ("Scalars commute out of every operation, and these are sentences already.", _drop_scalars),
    ("A row is a transposed column: each row variable now stands for that column.", _rows_to_columns),
    ("Two variables that derive each other are one.", _merge_variables),
    (
        "A sentence is the sum of a column, since uᵀ v = 1ᵀ diag(u) v and tr(M) = 1ᵀ (M ⊙ diag(1)) 1.",
        _sentences_to_columns,
    ),
    ("Identities: u ⊙ v = diag(u) v, (X Y)ᵀ = Yᵀ Xᵀ, diag(1) X = X and diag(u) 1 = u.", _use_identities),
    ("The other rules derive these.", _drop_derived),
    (
        "Outer products go: (u vᵀ) w = u (vᵀ w), M (u vᵀ) = (M u) vᵀ and (u vᵀ) ⊙ M = diag(u) M diag(v).",
        _drop_outer_products,
    ),
    ("Transposes move to the leaves and vanish there, because A is symmetric.", _drop_transposes),
    ("Each matrix is a product that is applied to a vector, which can take one factor at a time.", _drop_matrices),
]
