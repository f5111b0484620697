"""A whole network from a grammar."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from g2n2_ext.grammar.expression import IDENTITY, ONES, Expression, Shape
from g2n2_ext.grammar.layer import EDGE_FEATURES, FixedParts, GrammarLayer, check_translatable
from g2n2_ext.grammar.rules import Grammar, as_grammar
from g2n2_ext.layout import PairLayout
from g2n2_ext.nn.model import PairModel


class GrammarModel(PairModel):
    """A stack of `GrammarLayer`. After the grammar (or its text, name or path) come the arguments of `PairModel`.

    The rules without variables give the first inputs, where `A` brings the pairs' attributes along. Every column
    starts with `x` as its `1`, and every matrix with the identity, which carries `x` if the grammar has no column.
    """

    def __init__(self, grammar: Grammar | str, *arguments: Any, **options: Any) -> None:
        self.grammar = grammar = as_grammar(grammar)
        check_translatable(grammar)
        self.column_names, self.matrix_names = (
            [variable.text for variable in grammar.sides if variable.shape is shape]
            for shape in (Shape.COLUMN, Shape.MATRIX)
        )
        self.updates_nodes = bool(self.column_names)
        self.terminals: dict[str, list[Expression]] = {
            variable.text: [side for side in sides if not grammar.variables_in(side) and side not in (ONES, IDENTITY)]
            for variable, sides in grammar.sides.items()
        }
        self.widths: list[dict[str, int]] = []  # of the input, then after each layer
        super().__init__(*arguments, **options)

        layer: Any = self.layers[0]
        self.fixed = FixedParts(grammar, [*layer.fixed.parts, *chain.from_iterable(self.terminals.values())])
        self.first_inputs = {key: list(map(str, sides)) for key, sides in self.terminals.items()}
        nodes = sum(widths[key] for widths in self.widths for key in self.column_names)
        pairs = [sum(widths[key] for key in self.matrix_names) or 1 for widths in self.widths]
        if self.level in ("graph", "node"):
            nodes += 2 * sum(pairs)
        else:
            self.pair_readouts = nn.ModuleList(map(_with_inputs, self.pair_readouts, pairs))
        if nodes:
            self.readout = _with_inputs(self.readout, nodes)

    def make_layer(self, node_in: int, node_out: int, pair_in: int, pair_out: int) -> nn.Module:
        if not self.widths:
            identity = 1 if self.updates_nodes else 1 + self.in_channels
            self.edge_channels = pair_in - identity
            first = dict.fromkeys(self.column_names, node_in) | dict.fromkeys(self.matrix_names, identity)
            for key, sides in self.terminals.items():
                first[key] += sum(self.edge_channels if side in EDGE_FEATURES else 1 for side in sides)
            self.widths.append(first)
        self.widths.append(dict.fromkeys(self.column_names, node_out) | dict.fromkeys(self.matrix_names, pair_out))
        return GrammarLayer(self.grammar, self.widths[-2], self.widths[-1], self.edge_channels)

    def state_parts(self, node_channels: int, pair_channels: int) -> list[tuple[int, bool]]:
        return [(node_channels, False)] * len(self.column_names) + [(pair_channels, True)] * len(self.matrix_names)

    def states(
        self, x: Tensor | None, pairs: Tensor, layout: PairLayout, pos: Tensor | None = None
    ) -> Iterator[tuple[Tensor | None, Tensor]]:
        x, pairs = next(super().states(x, pairs, layout, pos))
        identity, edges, lifted = pairs.tensor_split([1, 1 + self.edge_channels], 1)
        fixed = self.fixed.values(edges, layout)
        given = {key: [fixed[part] for part in parts] for key, parts in self.first_inputs.items()}
        values = {key: _join([x, *given[key]]) for key in self.column_names}
        values |= {key: _join([identity, *given[key], lifted]) for key in self.matrix_names}

        def joined() -> tuple[Tensor | None, Tensor]:
            """Without a matrix variable the read-out gets the identity, which shows it nothing of the graph."""
            columns, matrices = ([values[key] for key in keys] for keys in (self.column_names, self.matrix_names))
            return _join(columns) if columns else None, _join(matrices or [identity])

        yield joined()
        for depth, layer in enumerate(self.layers):
            values = self._through_layer(depth, layer, values, fixed, layout)
            yield joined()

    def _through_layer(self, depth: int, layer: nn.Module, values: dict, fixed: dict, layout: PairLayout) -> dict:
        keys = self.column_names + self.matrix_names
        inputs = {key: self._between_layers(value, layout) for key, value in values.items()} if depth else values
        last = [(values if self.residual else inputs)[key] for key in keys]
        results = layer(inputs | fixed, layout)
        return dict(zip(keys, self._next_state(depth, last, [results[key] for key in keys], layout), strict=True))


def _join(parts: list[Any]) -> Tensor:
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def _with_inputs(linear: Any, width: int) -> nn.Linear:
    return nn.Linear(width, linear.out_features, bias=linear.bias is not None)
