"""Path and cycle counts as MATLANG expressions. They hold for simple undirected graphs."""

import functools
from collections.abc import Mapping
from importlib.resources import files
from types import MappingProxyType

from g2n2_ext.grammar.expression import ADJACENCY, Expression, name, subexpressions, substitute
from g2n2_ext.grammar.parsing import Source, parse, parse_program


@functools.cache
def count_names() -> Mapping[str, Expression]:
    """J, P2 to P5 and C3 to C6, to pass to `parse`."""
    text = files(__package__).joinpath("counts.matlang").read_text(encoding="utf-8")
    return MappingProxyType(parse_program(text, {"A": ADJACENCY})[0])


def parse_with_counts(text: str) -> tuple[Expression, list[str]]:
    """An expression that may use `count_names`, unless it defines them itself, and the counts that it does use."""
    own = {statement.children[0] for statement in Source(text).statements if statement.data == "definition"}
    standing = {key: name(key, value.shape) for key, value in count_names().items() if key not in own}
    expression = parse(text, standing)
    used = [part for part in subexpressions([expression]) if part in standing.values()]
    expanded = substitute(expression, {part: count_names()[part.text] for part in used})
    return expanded, [part.text for part in used if part.text not in ("A", "J")]


def path_counts(length: int) -> Expression:
    """The matrix of how many paths of `length` edges (1 to 5) join each pair of nodes."""
    if length not in range(1, 6):
        raise ValueError(f"paths are counted for lengths 1 to 5, not {length}")
    return ADJACENCY if length == 1 else count_names()[f"P{length}"]


def cycle_counts(length: int, level: str = "graph") -> Expression:
    """How many cycles of `length` edges (3 to 6) there are in each "graph", or through each "node" or "edge"."""
    if length not in range(3, 7):
        raise ValueError(f"cycles are counted for lengths 3 to 6, not {length}")
    levels = {"graph": f"1ᵀ C 1 / {2 * length}", "node": "C 1 / 2", "edge": "C"}
    if level not in levels:
        raise ValueError(f"level must be one of {', '.join(levels)}, not {level!r}")
    return parse(levels[level], {"C": count_names()[f"C{length}"]})
