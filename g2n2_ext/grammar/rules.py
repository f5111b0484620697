"""Grammars: their text, their presets, and the exhaustive grammar of a set of operations."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib.resources import files
from os import PathLike
from pathlib import Path

from lark import Token, Tree

from g2n2_ext.grammar.expression import (
    ADJACENCY,
    ANY_FUNCTION,
    ONES,
    Expression,
    MatlangError,
    Shape,
    apply,
    name,
    subexpressions,
    substitute,
    to_text,
)
from g2n2_ext.grammar.parsing import Source

Rule = tuple[Expression, Expression]  # a variable and its right side

PRESETS = ("gcn", "gnnml1", "ppgn", "g2n2")
OPERATIONS = ("product", "add", "transpose", "diag", "trace", "ones", "hadamard", "scale", "function")
_L1 = ("product", "transpose", "ones", "diag")
LANGUAGES = {"L1": _L1, "L2": (*_L1, "trace"), "L3": (*_L1, "hadamard"), "MATLANG": OPERATIONS}
MAX_RULE_SIZE = 200  # symbols


@dataclass(frozen=True)
class Grammar:
    """Each variable's right sides, the start variable first, and the fixed matrices or vectors that they name.

    Where the start is no scalar, a sentence is the sum of its entries.
    """

    sides: Mapping[Expression, tuple[Expression, ...]]
    definitions: Mapping[Expression, Expression] = field(default_factory=dict)

    @property
    def start(self) -> Expression:
        return next(iter(self.sides))

    def rules(self) -> Iterator[Rule]:
        return ((variable, side) for variable, sides in self.sides.items() for side in sides)

    def variables_in(self, side: Expression) -> list[Expression]:
        """Every occurrence of a variable, left to right."""
        if side in self.sides:
            return [side]
        return [variable for operand in side.operands for variable in self.variables_in(operand)]

    def productive(self) -> set[Expression]:
        """The variables that derive something."""
        known: set[Expression] = set()
        while known != (more := {key for key, side in self.rules() if known.issuperset(self.variables_in(side))}):
            known = more
        return known

    def fill(self, side: Expression, values: Iterable[Expression]) -> Expression:
        """`side` with a value in place of each of its `variables_in`."""
        remaining = iter(values)

        def rebuild(part: Expression) -> Expression:
            if part in self.sides:
                return next(remaining)
            return apply(part.operation, *map(rebuild, part.operands)) if part.operands else part

        return rebuild(side)

    def expand(self, expression: Expression) -> Expression:
        """The expression with the grammar's definitions written out."""
        for defined, value in reversed(list(self.definitions.items())):
            expression = substitute(expression, {defined: value})
        return expression

    def with_rules(self, rules: Iterable[Rule], start: Expression | None = None) -> "Grammar":
        """Other rules over the same definitions, less repeats and variables that the start never reaches."""
        start = start or self.start
        sides: dict[Expression, dict[Expression, None]] = {start: {}}
        for variable, side in rules:
            sides.setdefault(variable, {})[side] = None
        reached = [start]
        for variable in reached:
            reached += [part for part in subexpressions(sides[variable]) if part in sides and part not in reached]
        return dataclasses.replace(self, sides={key: tuple(value) for key, value in sides.items() if key in reached})

    def to_text(self, ascii: bool = False) -> str:
        """Text that `parse_grammar` reads back."""
        lines = [f"{defined} = {to_text(value, ascii)}" for defined, value in self.definitions.items()]
        width = max(len(variable.text) for variable in self.sides)
        for variable, sides in self.sides.items():
            lines.append(f"{variable.text:{width}} -> {' | '.join(to_text(side, ascii) for side in sides)}")
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.to_text()


def parse_grammar(text: str) -> Grammar:
    """Lines such as `Vc -> M Vc | 1` and `C = A + diag(1)`. The variables' shapes follow from their rules."""
    source = Source(text)
    names, definitions = {"A": ADJACENCY}, {}
    pending: list[tuple[Token, Tree]] = []
    for statement in source.statements:
        if statement.data == "definition":
            target, value = source.define(statement, names)
            names[target] = name(target, value.shape)
            definitions[names[target]] = value
        elif statement.data == "rules":
            pending += [(statement.children[0], tree) for tree in statement.children[1:]]
        else:
            raise source.error(statement, "expected rules such as Vc -> A Vc | 1; start a title with #")
    if not pending:
        raise MatlangError("the grammar has no rules")
    variables = {str(variable) for variable, _ in pending}
    for variable, _ in pending:
        source.check_new(variable, names)

    # A rule's shape is known once those of its variables are.
    needs = [{str(leaf.children[0]) for leaf in tree.find_data("name")} & variables for _, tree in pending]
    built: dict[int, Expression] = {}
    while ready := [place for place, needed in enumerate(needs) if place not in built and needed <= names.keys()]:
        for place in ready:
            variable, tree = pending[place]
            side = built[place] = source.build(tree, names)
            shape = names.setdefault(str(variable), name(str(variable), side.shape)).shape
            if side.size > MAX_RULE_SIZE:
                raise source.error(tree, f"the rule has {side.size:,} symbols; the limit is {MAX_RULE_SIZE}")
            if shape is not side.shape:
                raise source.error(tree, f"this is a {side.shape}, but another rule makes {variable} a {shape}")
    for variable, tree in pending:
        if variable not in names:
            raise source.error(tree, f"{variable} derives nothing: it needs a rule that ends, such as 1 or A")
    sides: dict[Expression, dict[Expression, None]] = {}
    for place, (variable, _) in enumerate(pending):
        sides.setdefault(names[variable], {})[built[place]] = None
    return Grammar({variable: tuple(value) for variable, value in sides.items()}, definitions)


def exhaustive_grammar(operations: Iterable[str]) -> Grammar:
    """The grammar of every sentence made of some of `OPERATIONS`: a variable per shape, and each rule that fits."""
    chosen = set(operations)
    if unknown := chosen.difference(OPERATIONS):
        raise MatlangError(f"{min(unknown)!r} is not one of the operations: {', '.join(OPERATIONS)}")
    variables = {shape: name(text, shape) for text, shape in zip(("S", "Vc", "Vr", "M"), Shape, strict=True)}
    scalar = variables[Shape.SCALAR]
    sides = []
    for operation in ("hadamard", "product", "transpose", "diag", "trace", "add", "scale", "function"):
        count = 2 if operation in ("hadamard", "product", "add", "scale") else 1
        for operands in itertools.product(variables.values(), repeat=count):
            says_nothing = operation in ("transpose", "trace") and operands == (scalar,)
            if operation in chosen and not says_nothing and (operation != "scale" or operands[0] is scalar):
                with contextlib.suppress(MatlangError):
                    sides.append(apply(ANY_FUNCTION if operation == "function" else operation, *operands))
    sides += [ONES] * ("ones" in chosen) + [ADJACENCY]
    every = Grammar({variables[shape]: tuple(side for side in sides if side.shape is shape) for shape in Shape})
    known = every.productive()
    if scalar not in known:
        raise MatlangError("these operations make no sentence: add trace, or product, transpose and ones")
    return every.with_rules(rule for rule in every.rules() if known.issuperset(every.variables_in(rule[1])))


def load_grammar(source: str | PathLike[str]) -> Grammar:
    """A grammar file; else one of `PRESETS`, a language (L1, L2, L3, MATLANG), or operations joined by commas."""
    key = str(source).lower()
    if Path(source).is_file():
        try:
            return parse_grammar(Path(source).read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError:
            raise MatlangError(f"{source} is not UTF-8 text") from None
        except MatlangError as error:
            raise MatlangError(f"{source}: {error}") from None
    if key in PRESETS:
        return parse_grammar(files(__package__).joinpath("presets", f"{key}.grammar").read_text(encoding="utf-8"))
    if key.upper() in LANGUAGES:
        return exhaustive_grammar(LANGUAGES[key.upper()])
    if "," in key or key in OPERATIONS:
        return exhaustive_grammar(key.replace(",", " ").split())
    raise MatlangError(
        f"{source} is neither a file, nor a list of operations, nor one of {', '.join((*PRESETS, *LANGUAGES))}"
    )


def as_grammar(source: Grammar | str | PathLike[str]) -> Grammar:
    """A grammar, its text, or anything that `load_grammar` takes."""
    if isinstance(source, Grammar):
        return source
    return parse_grammar(source) if isinstance(source, str) and re.search("->|→|\n", source) else load_grammar(source)
