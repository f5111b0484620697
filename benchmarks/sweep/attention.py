"""Edge attention and triangle multiplication: the op, the layers, the model and the drop-ins."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

import g2n2_ext as ours
from benchmarks.sweep.cells import Cell, Feature
from benchmarks.sweep.layers import layer_case
from benchmarks.sweep.tensors import Inputs, function_form, module_form
from g2n2_ext import dropin
from g2n2_ext.bench import Case, baselines
from g2n2_ext.bench.plain import PlainLayer

SHAPES = ("tiny", "usual", "5 nodes")  # on larger ones the peers' n³ scores take too much memory


def attention_case(cell: Cell) -> Case:
    given = Inputs(cell)
    heads = baselines.heads_for(given.C)

    def attend(blocks: Iterable[Tensor]) -> Tensor:
        query, key, left, right = (block.unflatten(2, (heads, -1)) for block in blocks)
        weights = (torch.einsum("ilhd,ljhd->iljh", query, key) / query.shape[3] ** 0.5).softmax(1)
        return (weights[..., None] * left[:, :, None] * right).sum(1).reshape(-1, given.C)

    def looped(*inputs: Tensor) -> Tensor:
        return torch.cat([attend(blocks) for blocks in zip(*map(given.index.split_pairs, inputs), strict=True)])

    fused = function_form(lambda *inputs: ours.pair_attention(*inputs, given.layout, heads))
    return given.case([given.pairs() for _ in range(4)], {"ours": fused, "looped": function_form(looped)})


def transformer_case(cell: Cell) -> Case:
    given = Inputs(cell)
    width, edges = max(given.C, 4), given.edge_index()  # a LayerNorm over one or two channels leaves only rounding
    model = ours.nn.EdgeTransformer(given.D, width, 2, 2, heads=baselines.heads_for(width), reduce="mean")

    def plain() -> nn.Module:
        copied: Any = copy.deepcopy(model)
        for layer in copied.layers:
            layer.attention = PlainLayer(layer.attention, "looped", given.index)
        return copied

    def call(module: nn.Module, x: Tensor) -> Tensor:
        return module(x, edges, None, given.layout.batch)

    forms = {"ours": module_form(lambda: copy.deepcopy(model), call), "looped": module_form(plain, call)}
    return given.case([given.nodes()], forms)


def variant_case(make: Callable[[int], nn.Module], call: Callable[..., Tensor]) -> Callable[[Cell], Case]:
    """A drop-in that `g2n2 bench` has no baseline for, on graphs of one size, beside itself on plain PyTorch."""

    def case(cell: Cell) -> Case:
        size = round((cell.pairs / len(cell.sizes)) ** 0.5)
        given = Inputs(dataclasses.replace(cell, sizes=(size,) * len(cell.sizes)))
        module = make(given.C)
        for weight in module.parameters():  # some start at zero
            weight.data = given.weight(*weight.shape)

        def on_reference(*arguments: Any) -> Tensor:
            with ours.use_backend("reference"):
                return call(*arguments)

        calls = {"ours": call, "reference": on_reference}
        forms = {name: module_form(lambda: copy.deepcopy(module), function) for name, function in calls.items()}
        return given.case([given.pairs().view(-1, size, size, given.C)], forms)

    return case


_CASES = {
    "EdgeAttention": layer_case("attention", dropin=False),
    "TriangleMultiplication": layer_case("triangle", dropin=False),
    "EdgeTransformer": transformer_case,
    "dropin.EdgeAttention": layer_case("attention", dropin=True),
    "dropin.TriangleMultiplicationOutgoing": layer_case("triangle", dropin=True),
    "dropin.FastEdgeAttention": variant_case(
        lambda width: dropin.FastEdgeAttention(width, baselines.heads_for(width), 0.0), lambda m, x: m(x, x, x)
    ),
    "dropin.TriangleMultiplicationIncoming": variant_case(
        dropin.TriangleMultiplicationIncoming, lambda m, x: m(x, None)
    ),
}
FEATURES = [
    Feature("pair_attention", "op", attention_case, SHAPES, variants=()),
    *(Feature(name, "layer", case, SHAPES, variants=()) for name, case in _CASES.items()),
]
