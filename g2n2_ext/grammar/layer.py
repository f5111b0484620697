"""From a grammar to a layer: variables are its inputs, and rules are its terms."""

from collections.abc import Mapping
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from g2n2_ext.backends.contract import G2N2Weights, UpdateWeights
from g2n2_ext.grammar.evaluation import compute_all
from g2n2_ext.grammar.expression import ADJACENCY, ANY_FUNCTION, Expression, MatlangError, Shape, apply, subexpressions
from g2n2_ext.grammar.operations import compute, simplest_operands
from g2n2_ext.grammar.rules import Grammar, as_grammar
from g2n2_ext.layout import PairLayout
from g2n2_ext.nn.fusion import check_widths, try_fused
from g2n2_ext.nn.g2n2 import EXPANSION, Aggregation, G2N2Layer, map_weights, mlp_weights, update_mlp
from g2n2_ext.ops.g2n2_layer import G2N2_LAYER
from g2n2_ext.ops.structure import pair_transpose
from g2n2_ext.ops.update import NODE_UPDATE, PAIR_UPDATE, MlpWeights
from g2n2_ext.torch_internals import plain_parameters, submodules

EDGE_FEATURES = (ADJACENCY, apply("transpose", ADJACENCY))  # fixed parts that carry the edges' attributes too

Values = Mapping[str, Tensor]


class FixedParts:
    """Parts of rules that hold no variable."""

    def __init__(self, grammar: Grammar, parts: list[Expression]) -> None:
        self.parts = parts
        self.edges = {str(part): part is not ADJACENCY for part in parts if part in EDGE_FEATURES}
        self.others = {str(part): grammar.expand(part) for part in parts if part not in EDGE_FEATURES}

    def values(self, edges: Tensor, layout: PairLayout) -> dict[str, Tensor]:
        """From `[P, 1 + F]`: the adjacency, then any attributes."""
        values = {key: pair_transpose(edges, layout) if flip else edges for key, flip in self.edges.items()}
        if self.others:
            with torch.autocast(edges.device.type, enabled=False):
                found = compute_all(list(self.others.values()), layout, {"A": edges[:, 0]}, exact=False)
            values |= {key: value[:, None] for key, value in zip(self.others, found, strict=True)}
        return values


class Input(nn.Module):
    """A variable, or a part of a rule that holds none, through a learned linear map to `width` channels if given."""

    def __init__(self, part: Expression, widths: Mapping[str, int], width: int | None) -> None:
        super().__init__()
        self.part, self.key = part, str(part)
        self.width = width or widths.get(self.key, 1)
        self.map = nn.Linear(widths.get(self.key, 1), width, bias=False) if width else nn.Identity()

    def forward(self, values: Values, layout: PairLayout) -> Tensor:
        value = values[self.key]
        if self.part.shape is not Shape.SCALAR:
            value = layout.mask_pairs(value) if self.part.shape is Shape.MATRIX else layout.mask_nodes(value)
        return self.map(value)


class Term(nn.Module):
    """An operation on `width` channels. A matrix times a column mixes them, as Σ_c M_c x W_c; no other does."""

    def __init__(self, part: Expression, grammar: Grammar, widths: Mapping[str, int], width: int) -> None:
        super().__init__()
        self.part, self.width = part, width
        operands = simplest_operands(part)
        mixes = [operand.shape for operand in operands] == [Shape.MATRIX, Shape.COLUMN]
        children = [_translate(operand, grammar, widths, width, mapped=not mixes) for operand in operands]
        self.operands = nn.ModuleList(children)
        self.mix = Aggregation(children[0].width, children[1].width, width) if mixes else None

    def forward(self, values: Values, layout: PairLayout) -> Tensor:
        operands = [operand(values, layout) for operand in self.operands]
        if self.mix is not None:
            return self.mix(*operands, layout)
        return F.gelu(*operands) if self.part.operation == ANY_FUNCTION else compute(self.part, operands, layout)


def _translate(part: Expression, grammar: Grammar, widths: Mapping[str, int], width: int, mapped: bool) -> Input | Term:
    if part in grammar.sides or not grammar.variables_in(part):
        return Input(part, widths, width if mapped and part.shape is not Shape.SCALAR else None)
    return Term(part, grammar, widths, width)


class Update(nn.Module):
    """One variable's next value: an MLP on its terms, joined after its old value."""

    def __init__(self, variable: Expression, grammar: Grammar, widths: Mapping[str, int], outputs: int) -> None:
        super().__init__()
        self.key, self.of_pairs = variable.text, variable.shape is Shape.MATRIX
        sides = [side for side in grammar.sides[variable] if grammar.variables_in(side)]
        # The terms that the pair kernel fuses come first, in its order.
        lift = next((side for side in sides if side.operation == "diag" and side.operands[0] in grammar.sides), None)
        slots = (
            [apply("hadamard", variable, variable), lift, apply("product", variable, variable)] if self.of_pairs else []
        )
        sides.sort(key=[*slots, *sides].index)
        self.slots = [slots.index(side) for side in sides] if self.of_pairs and set(sides) <= set(slots) else None
        self.lifted = lift and lift.operands[0].text

        # A matrix variable has a diagonal of its own, so M x already holds x.
        self.keeps_old = self.of_pairs or not any(
            side.operation == "product" and side.operands[0] in grammar.sides and side.operands[1] is variable
            for side in sides
        )
        width = widths[self.key]
        terms = [
            _translate(
                side, grammar, widths, max(width, widths[side.operands[0].text]) if side is lift else width, True
            )
            for side in sides
        ]
        self.terms = nn.ModuleList(terms)
        self.mlp = update_mlp(width * self.keeps_old + sum(term.width for term in terms), EXPANSION * width, outputs)

    def fused_weights(self) -> UpdateWeights | None:
        """The weights of the pair kernel, if it computes this whole update."""
        if self.slots is None or (mlp := mlp_weights(self.mlp)) is None:
            return None
        by_slot: list[list[Any]] = [[None, None], [None], [None, None]]
        for slot, term in zip(self.slots, _members(self, "terms"), strict=True):
            if not plain_parameters([term], [Term]) or not plain_parameters(
                operands := _members(term, "operands"), [Input, Input]
            ):
                return None
            if not (weights := map_weights([submodules(part)["map"] for part in operands], [nn.Linear, nn.Linear])):
                return None
            by_slot[slot] = weights
        hadamard, lift, product = by_slot
        return UpdateWeights(*mlp, *hadamard, *product, *lift)

    def forward(self, values: Values, layout: PairLayout) -> Tensor:
        rows = values[self.key]
        if weights := self.fused_weights():
            x = values[self.lifted] if self.lifted else None
            if (out := try_fused(PAIR_UPDATE, layout, rows, x, weights)) is not None:
                return out
        joined = ([rows] if self.keeps_old else []) + [term(values, layout) for term in self.terms]
        rows = torch.cat(joined, 1) if len(joined) > 1 else joined[0]
        if mlp := mlp_weights(self.mlp):
            if self.of_pairs:
                return PAIR_UPDATE(layout, rows, None, UpdateWeights(*mlp))
            return NODE_UPDATE(layout, rows, MlpWeights(*mlp))
        mask = layout.mask_pairs if self.of_pairs else layout.mask_nodes
        return mask(self.mlp(mask(rows)))


class GrammarLayer(nn.Module):
    """The translation of a grammar whose variables are matrices, `[P, C]`, and columns, `[N, D]`.

    It maps a dictionary of the variables' values, by name, to their next values. Matrices are updated first, and
    columns see the new ones. Where rules hold fixed parts, as in `A Vc`, add `layer.fixed_values(edges, layout)`.

    Args:
        grammar: a `Grammar`, its text, or anything that `load_grammar` takes.
        in_channels, out_channels: the width of each variable by name, or one width for all.
        edge_channels: the width of `A`, which is the adjacency and then any attributes.
    """

    def __init__(
        self,
        grammar: Grammar | str,
        in_channels: Mapping[str, int] | int,
        out_channels: Mapping[str, int] | int,
        edge_channels: int = 1,
    ) -> None:
        super().__init__()
        self.grammar = grammar = as_grammar(grammar)
        check_translatable(grammar)
        self.in_channels = _widths("in_channels", in_channels, grammar)
        self.out_channels = _widths("out_channels", out_channels, grammar)
        check_widths(edge_channels=edge_channels)
        widths = dict.fromkeys(map(str, EDGE_FEATURES), edge_channels) | self.in_channels
        stages = []
        for shape in (Shape.MATRIX, Shape.COLUMN):
            names = {variable.text: variable for variable in grammar.sides if variable.shape is shape}
            stages.append(
                [Update(variable, grammar, widths, self.out_channels[key]) for key, variable in names.items()]
            )
            widths = widths | {key: self.out_channels[key] for key in names}
        self.matrices, self.columns = map(nn.ModuleList, stages)
        inputs = {module.part: None for module in self.modules() if isinstance(module, Input)}
        self.fixed = FixedParts(grammar, [part for part in inputs if part not in grammar.sides])
        self._needs = [(str(part), part.shape, widths.get(str(part), 1)) for part in self.fixed.parts]
        self._needs += [(part.text, part.shape, self.in_channels[part.text]) for part in grammar.sides]

        # One op serves a matrix with all three terms and a column that only multiplies by it.
        self._one_op = False
        if len(stages[0]) == len(stages[1]) == 1 and stages[0][0].slots == [0, 1, 2]:
            matrix, column = sorted(grammar.sides, key=lambda variable: variable.shape is Shape.COLUMN)
            self._one_op = [term.part for term in stages[1][0].terms] == [apply("product", matrix, column)]

    @classmethod
    def from_g2n2(cls, layer: G2N2Layer, grammar: Grammar | str = "g2n2") -> Self:
        """The translation of r-G_L3, under any names, with a copy of a `G2N2Layer`'s weights."""
        grammar = as_grammar(grammar)
        sides = [(layer.node_in, layer.pair_in), (layer.node_out, layer.pair_out)]
        widths = [{part.text: side[part.shape is Shape.MATRIX] for part in grammar.sides} for side in sides]
        translated = cls(grammar, widths[0], widths[1]).to(layer.L1.weight)
        if not translated._one_op:
            raise ValueError("the grammar is not r-G_L3, so its layer has other weights than a G2N2Layer")
        order = (layer.L1, layer.L2, layer.L5, layer.L3, layer.L4, layer.mlp_edge, layer.agg, layer.mlp_node)
        weights = [weight for module in order for weight in module.parameters()]
        translated.load_state_dict(dict(zip(translated.state_dict(), weights, strict=True)))
        return translated

    def reset_parameters(self) -> None:
        for module in self.modules():
            if module is not self and (reset := getattr(module, "reset_parameters", None)):
                reset()

    def fixed_values(self, edges: Tensor, layout: PairLayout) -> dict[str, Tensor]:
        """What the layer needs besides its variables, from `to_pairs(...)[:, 1:]`. One result serves every layer."""
        return self.fixed.values(edges, layout)

    def forward(self, values: Values, layout: PairLayout) -> dict[str, Tensor]:
        for key, shape, width in self._needs:
            if key not in values:
                raise ValueError(f"values lacks {key!r}; it needs each variable, and the layer's fixed_values")
            if shape is not Shape.SCALAR:
                (layout.check_pairs if shape is Shape.MATRIX else layout.check_nodes)(key, values[key], width)
        if self._one_op and (result := self._in_one_op(values, layout)):
            return result
        stages: Any = self.matrices, self.columns
        for stage in stages:
            values = {**values, **{update.key: update(values, layout) for update in stage}}
        return {key: values[key] for key in self.out_channels}

    def _in_one_op(self, values: Values, layout: PairLayout) -> dict[str, Tensor] | None:
        (matrix,), (column,) = _members(self, "matrices"), _members(self, "columns")
        if not plain_parameters((matrix, column), (Update, Update)):
            return None
        (term,) = _members(column, "terms")
        if not plain_parameters([term], [Term]) or not plain_parameters(_members(term, "operands"), (Input, Input)):
            return None
        on_pairs, on_nodes = matrix.fused_weights(), mlp_weights(submodules(column)["mlp"])
        mixing = map_weights([submodules(term)["mix"]], [Aggregation])
        if not (on_pairs and on_nodes and mixing):
            return None
        weights = G2N2Weights._make((*on_pairs, *mixing, *on_nodes))
        if not (results := try_fused(G2N2_LAYER, layout, values[column.key], values[matrix.key], weights)):
            return None
        x, pairs = results
        return {column.key: x, matrix.key: pairs}


def _members(module: Any, name: str) -> list[Any]:
    """The modules in the ModuleList of that name, found faster than through attributes."""
    return list(submodules(submodules(module)[name]).values())


def check_translatable(grammar: Grammar) -> None:
    for variable, side in grammar.rules():
        cause = ""
        if variable.shape not in (Shape.MATRIX, Shape.COLUMN):
            cause = f"{variable} is a {variable.shape}; reduce the grammar first (g2n2 grammar reduce)"
        for part in subexpressions([grammar.expand(side)]):
            if part.operation == ANY_FUNCTION and not grammar.variables_in(part):
                cause = f"{part} is fixed, so it must name its function"
            if part.operation in ("sqrt", "rsqrt", "log", "divide") and grammar.variables_in(part.operands[-1]):
                cause = f"'{part.operation}' is not defined for every value that a variable may learn"
        if cause:
            raise MatlangError(f"the rule {variable} -> {side} has no translation: {cause}")


def _widths(argument: str, given: Mapping[str, int] | int, grammar: Grammar) -> dict[str, int]:
    names = [variable.text for variable in grammar.sides]
    widths = dict(given) if isinstance(given, Mapping) else dict.fromkeys(names, given)
    if widths.keys() != set(names):
        raise ValueError(f"{argument} must give a width for each of {', '.join(names)}, not for {', '.join(widths)}")
    check_widths(**{f"{argument}[{key!r}]": width for key, width in widths.items()})
    return widths
