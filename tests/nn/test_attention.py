"""The layers of the Edge Transformer and of AlphaFold: their formulas, and what they keep for the backward pass."""

import pytest
import torch

from g2n2_ext import PairLayout, nn
from tests import formulas

SIZES = [7, 0, 12, 1]


def test_edge_attention_is_its_formula():
    layer, pairs = nn.EdgeAttention(6, 2).double(), torch.randn(194, 6, dtype=torch.float64)
    expected = layer.linears[4](formulas.attention(*[linear(pairs) for linear in layer.linears[:4]], SIZES, 2))
    torch.testing.assert_close(layer(pairs, PairLayout.from_sizes(SIZES)), expected)


@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
@pytest.mark.parametrize("hooked", [False, True])
def test_triangle_multiplication_is_its_formula(direction, hooked):
    layer, pairs = nn.TriangleMultiplication(6, direction).double(), torch.randn(194, 6, dtype=torch.float64)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    if hooked:
        layer.p_in.register_forward_hook(lambda *_: None)
    expected = formulas.triangle(pairs, SIZES, *layer.parameters(), direction == "incoming")
    torch.testing.assert_close(layer(pairs, PairLayout.from_sizes(SIZES)), expected)


@pytest.mark.parametrize(
    ("layer", "numbers"), [(nn.EdgeAttention(32, 4, 0.1), 6.3), (nn.TriangleMultiplication(32), 4)]
)
def test_few_numbers_are_saved_for_each_pair_and_channel(layer, numbers):
    layout, saved = PairLayout.from_sizes([40, 9]), {}
    pairs = torch.randn(layout.num_pairs, 32, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.setdefault(t.data_ptr(), t), lambda t: t):
        layer(pairs, layout)
    weights = {parameter.data_ptr() for parameter in layer.parameters()}
    assert sum(tensor.numel() for at, tensor in saved.items() if at not in weights) <= numbers * pairs.numel()


def test_bad_arguments():
    with pytest.raises(ValueError, match="direction must be 'outgoing' or 'incoming'"):
        nn.TriangleMultiplication(4, "out")
    with pytest.raises(ValueError, match="8 heads do not divide 12 channels"):
        nn.EdgeTransformer(3, 12, 2, 1)
    for layer in nn.EdgeAttention(4, 2), nn.TriangleMultiplication(4):
        with pytest.raises(ValueError, match="pairs must have 4 channels, not 3"):
            layer(torch.ones(4, 3), PairLayout.from_sizes([2]))
