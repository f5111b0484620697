"""A sentence on which two graphs differ, or a proof that a grammar has none.

A variable's values on both graphs at once lie in a space of finite dimension. Where the rules are linear in each
operand, it is enough to apply them to a basis of what has been derived, shortest expressions first, until nothing new
appears. That runs modulo a prime; `_holds_over_integers` then checks that the result does not depend on it.
"""

import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from g2n2_ext.grammar.derivation import growing_sides, operand_sizes, sentence_of, sentences
from g2n2_ext.grammar.enclosure import encloser
from g2n2_ext.grammar.evaluation import batch_of
from g2n2_ext.grammar.expression import (
    ADJACENCY,
    ONES,
    Expression,
    MatlangError,
    Shape,
    subexpressions,
)
from g2n2_ext.grammar.reduction import reduce_grammar
from g2n2_ext.grammar.rules import Grammar, as_grammar

if TYPE_CHECKING:
    import networkx as nx

LARGEST_DENSE = 4096  # entries of a basis
PRIME = 1_048_573  # below 2²⁰, so that float64 adds up 2¹³ products exactly
MAX_NODES = 128
MAX_NODES_WITH_MATRICES = 32  # a matrix variable's span has up to n² dimensions, and closing it costs up to n⁸
MAX_CANDIDATES = 2**23  # applications of a rule
MAX_EXPANDED = 2000  # symbols of a rule with its definitions written out, which bounds the digits of its values
_CHUNK = 2**19  # entries computed at once
_COUNTING = {"name", "ones", "product", "hadamard", "transpose", "diag", "trace"}


class Witness(NamedTuple):
    """A `sentence` and its two `values`. None means none at all if `proved`, else none up to `searched` symbols."""

    sentence: Expression | None
    values: tuple[float, float] | None = None
    proved: bool = False
    searched: int = 0


def find_witness(g: "nx.Graph", h: "nx.Graph", grammar: Grammar | str = "L3", max_size: int = 14) -> Witness:
    """A short sentence that tells two small undirected graphs apart.

    The grammar (or its text, name or path) is reduced first, so the sentence and the sizes are those of
    the reduced grammar. For L1 and L3 the answer is always a sentence or a proof. Where no proof is found, every
    sentence of up to `max_size` symbols is tried, and counts only if its values differ by more than their rounding.
    """
    if g.is_directed() or h.is_directed():
        raise ValueError("a witness needs undirected graphs, but one is directed")
    grammar = reduce_grammar(as_grammar(grammar)).grammar
    matrices = any(variable.shape is Shape.MATRIX for variable in grammar.sides)
    if (nodes := max(len(g), len(h))) > (limit := MAX_NODES_WITH_MATRICES if matrices else MAX_NODES):
        raise ValueError(f"a graph has {nodes:,} nodes; the limit for a witness in this grammar is {limit}")
    found = closed_witness(g, h, grammar)
    return found if found.proved else _try_sentences(g, h, grammar, max_size)


def closed_witness(g: "nx.Graph", h: "nx.Graph", grammar: Grammar) -> Witness:
    """What closing the spans of this very grammar shows. Unless that is `proved`, it may have missed a sentence."""
    expanded = grammar.with_rules((variable, grammar.expand(side)) for variable, side in grammar.rules())
    if any(part.operation not in _COUNTING for part in subexpressions(side for _, side in expanded.rules())):
        return Witness(None)
    if (size := max(side.size for _, side in expanded.rules())) > MAX_EXPANDED:
        raise MatlangError(
            f"with its definitions written out, a rule has {size:,} symbols; "
            f"the limit for a witness is {MAX_EXPANDED:,}"
        )
    both = _BothGraphs(g, h)
    spans = {variable: _Span(both.dimensions(variable.shape)) for variable in expanded.sides}
    if sentence := _close(expanded, spans, both):
        return Witness(sentence, tuple(both.exact(sentence).ravel()), proved=True)
    return Witness(None, proved=_holds_over_integers(expanded, spans, both))


class _BothGraphs:
    """Values on two graphs at once, `[..., 2, rows, columns]`. Zeros pad the smaller graph, and stay zero."""

    def __init__(self, g: "nx.Graph", h: "nx.Graph") -> None:
        layout, adjacency = batch_of([g, h])
        self.size = layout.max_size
        self.leaves = {
            ADJACENCY: layout.to_dense(adjacency[:, None])[:, 0].numpy(),
            ONES: (np.arange(self.size)[:, None] < layout.sizes.numpy()[:, None, None]).astype(np.int64),
        }

    def dimensions(self, shape: Shape) -> tuple[int, ...]:
        return 2, *(self.size if full else 1 for full in shape.value)

    def modular(self, side: Expression, operands: Iterator[np.ndarray]) -> np.ndarray:
        """`operands` gives each variable's values, left to right."""
        if not side.operands:
            return _modulo(self.leaves[side].astype(float)) if side in self.leaves else next(operands)
        value = _operate(side.operation, *(self.modular(operand, operands) for operand in side.operands))
        return _modulo(value) if len(side.operands) == 2 or side.operation == "trace" else value

    def exact(self, expression: Expression) -> np.ndarray:
        """In Python's integers, with every entry of a variable set to 1."""
        values: dict[Expression, np.ndarray] = {}
        for part in subexpressions([expression]):
            if part.operands:
                values[part] = _operate(part.operation, *map(values.__getitem__, part.operands))
            else:
                values[part] = self.leaves.get(part, np.ones(self.dimensions(part.shape), int)).astype(object)
        return values[expression]


def _operate(operation: str, first: np.ndarray, second: np.ndarray | None = None) -> np.ndarray:
    if second is not None:
        return first @ second if operation == "product" else first * second
    if operation == "diag":
        return first * np.eye(first.shape[-2], dtype=first.dtype)
    return first.swapaxes(-1, -2) if operation == "transpose" else first.trace(axis1=-2, axis2=-1)[..., None, None]


def _modulo(values: np.ndarray) -> np.ndarray:
    return values - np.floor(values / PRIME) * PRIME  # exact below 2⁵¹, and much quicker than fmod


class _Span:
    """What a variable has derived: a basis by expression size, and the same space in reduced echelon form."""

    def __init__(self, dimensions: tuple[int, ...]) -> None:
        self.levels: dict[int, list[tuple[Expression, np.ndarray]]] = {}
        self.echelon = self.sparse = np.zeros((0, math.prod(dimensions)))
        self.pivots: list[int] = []
        self.indicators = True  # whether the rows are the indicators of disjoint sets

    def extend(self, candidates: np.ndarray) -> Iterator[int]:
        """Take in each row that is independent of those before it, and yield its place."""
        rest = _modulo(candidates - candidates[:, self.pivots] @ self.sparse)
        places = np.arange(len(rest))
        while (new := rest.any(axis=1)).any():
            rest, places = rest[new], places[new]
            pivot = int(rest[0].argmax())
            row = _modulo(rest[0] * pow(int(rest[0, pivot]), -1, PRIME))
            self.echelon = np.vstack([_modulo(self.echelon - np.outer(self.echelon[:, pivot], row)), row])
            self.pivots.append(pivot)
            rest = _modulo(rest - np.outer(rest[:, pivot], row))
            yield int(places[0])
        if len(self.pivots) > self.sparse.shape[0]:  # most of the work comes once the rows are indicators
            self.indicators, self.sparse = self.echelon.sum(axis=0).max() <= 1, self.echelon
            if self.indicators and self.echelon.size > LARGEST_DENSE:
                from scipy.sparse import csr_array  # which takes longer to import than a small search does

                self.sparse = csr_array(self.echelon)


def _close(grammar: Grammar, spans: dict[Expression, _Span], both: _BothGraphs) -> Expression | None:
    """Grow the spans until they are closed under the rules, or a sentence differs."""
    rules = [(variable, side, grammar.variables_in(side)) for variable, side in growing_sides(grammar)]
    levels = {variable: span.levels for variable, span in spans.items()}
    tried = 0
    for size in itertools.count(1):
        reach = (side.size + sum(max(levels[part], default=1) - 1 for part in parts) for _, side, parts in rules)
        if size > max(reach) or not both.size:
            break
        for variable, side, parts in rules:
            for sizes in list(operand_sizes(parts, size - side.size + len(parts), levels)):
                pools = [levels[part][level] for part, level in zip(parts, sizes, strict=True)]
                if (tried := tried + math.prod(map(len, pools))) > MAX_CANDIDATES:
                    raise MatlangError(f"the search applies rules more often than the limit of {MAX_CANDIDATES:,}")
                for operands, value in _new_values(side, pools, spans[variable], both):
                    expression = grammar.fill(side, operands)
                    levels[variable].setdefault(size, []).append((expression, value))
                    if variable is grammar.start and (value[0].sum() - value[1].sum()) % PRIME:
                        return sentence_of(expression)
    return None


def _new_values(
    side: Expression, pools: list[list[tuple[Expression, np.ndarray]]], span: _Span, both: _BothGraphs
) -> Iterator[tuple[list[Expression], np.ndarray]]:
    """Apply a rule to each choice from the pools. Yield the operands and value of each result that the span lacked."""
    stacks = [np.stack([value for _, value in pool]) for pool in pools]
    counts = [1, *map(len, pools)]  # the leading 1 serves rules without variables
    step = max(1, _CHUNK // (2 * both.size**2))
    for first in range(0, math.prod(counts), step):
        _, *choices = np.unravel_index(np.arange(first, min(first + step, math.prod(counts))), counts)
        values = both.modular(side, (stack[choice] for stack, choice in zip(stacks, choices, strict=True)))
        values = values.reshape(-1, *both.dimensions(side.shape))
        for place in span.extend(values.reshape(len(values), -1)):
            yield [pool[choice[place]][0] for pool, choice in zip(pools, choices, strict=True)], values[place].copy()


def _holds_over_integers(grammar: Grammar, spans: dict[Expression, _Span], both: _BothGraphs) -> bool:
    """Whether closure modulo the prime proves closure over the integers.

    It does if each span has a basis of indicators of disjoint sets, and no rule or sum takes indicators as far as the
    prime: then all that was compared are counts, which are equal if they are congruent. L1 and L3 always pass.
    """
    results = [sentence_of(grammar.start), *(side for _, side in grammar.rules())]
    return all(span.indicators for span in spans.values()) and all(
        both.exact(result).max(initial=0) < PRIME for result in results
    )


def _try_sentences(g: "nx.Graph", h: "nx.Graph", grammar: Grammar, max_size: int) -> Witness:
    enclosers = [encloser(batch_of([graph])[1].view(len(graph), len(graph)).numpy()) for graph in (g, h)]
    for sentence in sentences(grammar, max_size):
        expanded = grammar.expand(sentence)
        first, second = (enclose(expanded) for enclose in enclosers)
        if first.is_apart_from(second):
            return Witness(sentence, (first.middle.item(), second.middle.item()), proved=True)
    return Witness(None, searched=max_size)
