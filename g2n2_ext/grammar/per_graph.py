"""An expression's value on each of many networkx graphs, in batches that fit in memory."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from g2n2_ext.grammar.evaluation import InexactError, batch_of, bytes_a_pair, evaluate
from g2n2_ext.grammar.expression import Expression
from g2n2_ext.memory import SMALL, free_memory, shortage
from g2n2_ext.offsets import MAX_NODES

if TYPE_CHECKING:
    import networkx as nx


def evaluate_each(expression: Expression, graphs: Sequence["nx.Graph"], names: Sequence[str]) -> Iterator[Tensor]:
    """`[rows, columns]` for each graph. A graph that is too large is refused before any is evaluated."""
    sizes, cost = [len(graph) for graph in graphs], bytes_a_pair(expression)
    largest, free = max(sizes), free_memory(torch.device("cpu"))
    subject = f"{names[sizes.index(largest)]} has {largest:,} nodes"
    if largest > MAX_NODES:
        raise ValueError(f"{subject}; the limit is {MAX_NODES:,}")
    if largest**2 * cost > free:
        raise ValueError(
            f"{subject}, so the expression {shortage(largest**2 * cost, free)}: "
            f"leave out graphs of more than {int((free / cost) ** 0.5):,} nodes"
        )
    for batch in _batches(sizes, SMALL // cost):
        try:
            values = evaluate(expression, *batch_of([graphs[position] for position in batch]))
        except InexactError as error:
            raise InexactError(error.step, names[batch[int(error.graph)]]) from None
        shapes = [[sizes[position] if full else 1 for full in expression.shape.value] for position in batch]
        yield from map(Tensor.view, values.split([rows * columns for rows, columns in shapes]), shapes)


def _batches(sizes: list[int], most_pairs: int) -> Iterator[range]:
    first = pairs = 0
    for position, size in enumerate(sizes):
        if pairs and pairs + size**2 > most_pairs:
            yield range(first, position)
            first, pairs = position, 0
        pairs += size**2
    yield range(first, len(sizes))
