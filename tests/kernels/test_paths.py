"""Paths that only large batches, other cards or other tiles take, on sizes that the interpreter can run."""

import copy
from functools import partial

import pytest
import torch

from g2n2_ext import PairLayout, use_backend
from g2n2_ext.nn import G2N2Layer, PPGNLayer
from tests.ops import cases
from tests.targets import TARGETS, assert_matches, outputs_and_gradients

pytest.importorskip("triton")
from g2n2_ext.kernels.launching import building, cards, tiles  # noqa: E402

pytestmark = [
    pytest.mark.parametrize("target", [t for t in TARGETS if t.values[0].backend == "triton"], indirect=True),
    pytest.mark.usefixtures("fresh_plans"),
]
SIZES = [3, 0, 13, 1]
LAYERS = {
    "narrow": (partial(G2N2Layer, 5, 7, 3, 20), (5, 3)),
    "two-chunks": (partial(G2N2Layer, 2, 3, 28, 6), (2, 28)),
    "wide": (partial(G2N2Layer, 3, 4, 34, 5), (3, 34)),
    "ppgn": (partial(PPGNLayer, 6, 4), (6,)),
}


def assert_layer_matches(name, target):
    make, widths = LAYERS[name]
    layer, layout = make().to(target.device, target.dtype), target.layout(SIZES)
    names, weights = zip(*layer.named_parameters(), strict=True)
    features = list(map(target.randn, (layout.num_nodes, layout.num_pairs)[-len(widths) :], widths))

    def step(*tensors):
        given = dict(zip(names, tensors[len(widths) :], strict=True))
        return torch.func.functional_call(copy.deepcopy(layer), given, (*tensors[: len(widths)], layout))

    assert_matches(step, step, [*features, *weights])


def force_size_class(monkeypatch, graphs, pairs):
    monkeypatch.setattr(tiles.SizeClass, "of", lambda num_nodes, num_pairs: tiles.SizeClass(graphs, pairs))


@pytest.mark.parametrize(
    ("name", "graphs", "pairs"),
    [("narrow", "huge", "many"), ("two-chunks", "small", "many"), ("wide", "medium", "many"), ("ppgn", "large", "few")],
)
def test_layers_in_other_size_classes(name, graphs, pairs, target, monkeypatch):
    force_size_class(monkeypatch, graphs, pairs)
    assert_layer_matches(name, target)


@pytest.mark.parametrize("name", ["narrow", "ppgn"])
def test_layers_with_streamed_weights(name, target, monkeypatch):
    monkeypatch.setattr(cards.Card, "keeps_weights", False)
    assert_layer_matches(name, target)


@pytest.mark.parametrize(("name", "graphs"), [("two-chunks", "small"), ("ppgn", "large")])
def test_layers_on_the_last_tiles_of_each_shortlist(name, graphs, target, monkeypatch):
    force_size_class(monkeypatch, graphs, "few")
    monkeypatch.setattr(building, "shortlist", lambda situation, card: tiles.shortlist(situation, card)[::-1])
    assert_layer_matches(name, target)


@pytest.mark.parametrize("name", ["matmul", "update"])
def test_planes_in_a_layout_with_padding(name, target, monkeypatch):
    force_size_class(monkeypatch, "medium", "few")
    case, sizes = cases.EACH_OP[name], [3, 0, 70 if name == "matmul" else 9, 1]
    exact = target.layout(sizes)
    layout = PairLayout.with_capacity(5, exact.num_nodes, exact.num_pairs + 200, 70, target.device).refill_(sizes)

    def padded(*tensors):
        spare = [t.new_full((200 if len(t) == exact.num_pairs else 0, *t.shape[1:]), torch.nan) for t in tensors]
        return case.op(layout, *map(torch.cat, zip(tensors, spare, strict=True)))[: exact.num_pairs]

    assert_matches(padded, partial(case.formula, sizes), case.inputs(target, exact))


def test_weights_that_are_not_aligned(target):
    case, layout = cases.EACH_OP["linear"], target.layout(SIZES)
    inputs = case.inputs(target, layout)
    shifted = [torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor) for tensor in inputs]
    with use_backend("triton"):
        found, expected = (outputs_and_gradients(partial(case.op, layout), given) for given in (shifted, inputs))
    assert all(map(torch.equal, found, expected))
